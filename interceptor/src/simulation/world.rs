//! One node with its agents, a server and the cluster, and how each step changes them.

use std::{fs, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tokio::time::Instant;

use super::{
    api_server::{Fault, Kind, Link},
    cluster::{Change, Cluster},
    daemons::{Agent, AgentImage, Directory, NODE},
    process::Process,
    promises::Promises,
    step::{Daemon, Step},
};
use crate::{
    agent::checkpoint,
    broker::tests::FakeSource,
    model::Source,
    settings::{ServerFlags, tests as settings},
};

/// Processes take this many turns in each wait, and the promises are checked after each.
const TURNS: u32 = 4;
/// Enough for every daemon to have read everything, after its longest back-off.
const RECOVERY: [Step; 8] = [Step::Wait(30_000); 8];

/// Where the agents get theirs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sessions {
    FromSts,
    FromServer,
}

pub struct World {
    sessions: Sessions,
    now: Instant,
    cluster: Cluster,
    promises: Promises,
    sts: Arc<FakeSource>,
    /// By [`Daemon`].
    links: [Arc<Link>; 3],
    agent_image: AgentImage,
    on_duty: Option<Agent>,
    successor: Option<Agent>,
    server_flags: ServerFlags,
    directory: Arc<Directory>,
    server: Option<Process>,
    run_folder: TempDir,
}

impl World {
    /// Takes these steps from a node where every pod is served. Then all faults end, and all must be well.
    pub fn play(sessions: Sessions, steps: &[Step]) -> Result<()> {
        let mut world = Self::new(sessions);
        world.take_all(&[Step::Wait(2000); 3])?;
        world.is_well().context("at the start")?;
        for (done, &step) in steps.iter().enumerate() {
            let story = || format!("with sessions {sessions:?}, after {:?}", &steps[..=done]);
            world.take(step).with_context(story)?;
        }
        let recovery = world.recover().and_then(|()| world.is_well());
        recovery.with_context(|| format!("when the faults had ended, after {steps:?}"))
    }

    fn new(sessions: Sessions) -> Self {
        let run_folder = tempfile::tempdir().unwrap();
        let run_dir = format!("--run-dir={}", run_folder.path().display());
        let common = [
            "--rules-config-map=kube-system/rules",
            "--base-role-arn",
            settings::BASE,
        ];
        let mut agent_flags = [
            &common[..],
            &[&run_dir, "--node", NODE, "--startup-spread=0s"],
        ]
        .concat();
        let (cluster, sts) = (Cluster::new(), FakeSource::new());
        let directory = Arc::new(Directory::default());
        let source: Arc<dyn Source> = match sessions {
            Sessions::FromSts => sts.clone(),
            Sessions::FromServer => {
                agent_flags.push("--server-directory=kube-system/servers");
                directory.clone()
            }
        };
        let mut world = Self {
            sessions,
            now: Instant::now() + Duration::from_hours(1),
            links: std::array::from_fn(|_| Link::to(&cluster.api)),
            cluster,
            promises: Promises::default(),
            sts,
            agent_image: AgentImage {
                flags: settings::agent(&agent_flags),
                source,
            },
            on_duty: None,
            successor: None,
            server_flags: settings::server(&common),
            directory,
            server: None,
            run_folder,
        };
        world.start_server();
        world.fill_duty();
        world
    }

    fn take_all(&mut self, steps: &[Step]) -> Result<()> {
        steps.iter().try_for_each(|&step| self.take(step))
    }

    fn take(&mut self, step: Step) -> Result<()> {
        let now = self.now;
        match step {
            Step::Wait(0) => {}
            Step::Wait(millis) => return self.wait(Duration::from_millis(millis)),
            Step::Edit(change) => self.cluster.change(change),
            Step::Break(daemon, kind, fault) => {
                self.link(daemon).faults.lock().insert(kind, fault);
            }
            Step::CutOff(daemon) => {
                *self.link(daemon).faults.lock() =
                    Kind::ALL.map(|kind| (kind, Fault::Silent)).into()
            }
            Step::Heal(daemon) => self.link(daemon).faults.lock().clear(),
            Step::Freeze(daemon) => {
                if daemon == Daemon::OnDuty {
                    self.promises.agent_stopped(now);
                }
                if let Some(process) = self.process(daemon) {
                    process.is_frozen = true;
                }
            }
            Step::Thaw(daemon) => {
                if let Some(process) = self.process(daemon) {
                    process.thaw(now);
                }
            }
            Step::Kill(Daemon::Server) => self.start_server(),
            Step::Kill(Daemon::Successor) => self.successor = None,
            Step::Kill(Daemon::OnDuty) => {
                self.promises.agent_stopped(now);
                self.on_duty = None;
                self.fill_duty();
            }
            Step::StartSuccessor => self.successor = Some(self.start_agent(Daemon::Successor)),
            Step::Flush(place) => self.flush(place),
            Step::HandOver => self.hand_over(),
            Step::StsIsDown(is_down) => self.sts.set_down(is_down),
            Step::DiskIsFull(is_full) => self.fill_disk(is_full),
        }
        Ok(())
    }

    fn wait(&mut self, span: Duration) -> Result<()> {
        for _ in 0..TURNS {
            self.now += span / TURNS;
            let agents = self.on_duty.iter().chain(&self.successor);
            for process in agents.map(|agent| &agent.process).chain(&self.server) {
                process.run_until(self.now);
            }
            if let Some(agent) = self.on_duty.as_ref().filter(|_| self.is_answering()) {
                let heard = *self.link(Daemon::OnDuty).rules_heard.lock();
                self.promises.check(&self.cluster, agent, heard, self.now)?;
            }
        }
        Ok(())
    }

    fn is_answering(&self) -> bool {
        let agent = self.on_duty.as_ref();
        agent.is_some_and(|agent| !agent.process.is_frozen)
    }

    fn link(&self, daemon: Daemon) -> &Arc<Link> {
        &self.links[daemon as usize]
    }

    fn process(&mut self, daemon: Daemon) -> Option<&mut Process> {
        match daemon {
            Daemon::OnDuty => Some(&mut self.on_duty.as_mut()?.process),
            Daemon::Successor => Some(&mut self.successor.as_mut()?.process),
            Daemon::Server => self.server.as_mut(),
        }
    }

    fn start_agent(&self, place: Daemon) -> Agent {
        Agent::start(&self.agent_image, self.link(place), self.now)
    }

    fn start_server(&mut self) {
        let (sts, link) = (self.sts.clone(), self.link(Daemon::Server));
        let start = || (self.directory).start_server(&self.server_flags, sts, link, self.now);
        self.server = (self.sessions == Sessions::FromServer).then(start);
    }

    /// The server would only give the same session again.
    fn flush(&mut self, place: usize) {
        if self.is_answering() && self.sessions == Sessions::FromSts {
            let pod = &self.cluster.pods[place];
            self.on_duty.as_ref().unwrap().flush(&pod.role);
            self.promises.flushed(pod);
        }
    }

    fn hand_over(&mut self) {
        if self.is_answering() && self.successor.is_some() {
            self.on_duty.take().unwrap().leave();
            self.fill_duty();
        }
    }

    fn fill_duty(&mut self) {
        let mut agent = match self.successor.take() {
            Some(successor) => {
                self.links.swap(Daemon::OnDuty as _, Daemon::Successor as _);
                successor
            }
            None => self.start_agent(Daemon::OnDuty),
        };
        agent.process.thaw(self.now);
        agent.begin();
        self.on_duty = Some(agent);
        if self.sessions == Sessions::FromServer {
            self.promises.forget_sessions();
        }
    }

    /// No new checkpoint can be made while a folder has its name.
    fn fill_disk(&self, is_full: bool) {
        let obstacle = self.run_folder.path().join(checkpoint::UNFINISHED);
        match (is_full, obstacle.exists()) {
            (true, false) => fs::create_dir(obstacle).unwrap(),
            (false, true) => fs::remove_dir(obstacle).unwrap(),
            _ => {}
        }
    }

    fn recover(&mut self) -> Result<()> {
        for daemon in [Daemon::OnDuty, Daemon::Successor, Daemon::Server] {
            self.take_all(&[Step::Heal(daemon), Step::Thaw(daemon)])?;
        }
        self.take_all(&[Step::StsIsDown(false), Step::Edit(Change::MendRules)])?;
        self.take_all(&RECOVERY)
    }

    fn is_well(&self) -> Result<()> {
        let agent = self.on_duty.as_ref().unwrap();
        let rules_fault = agent.core.rules.health().error;
        ensure!(rules_fault.is_none(), "status says {rules_fault:?}");
        for pod in &self.cluster.pods {
            let is_served = agent.call(&pod.uid).is_some();
            let is_right = is_served != self.cluster.refuses(pod);
            ensure!(is_right, "{} is served: {is_served}", pod.uid);
        }
        Ok(())
    }
}
