//! One node with its agents, a server and the cluster, and how each step changes them.

use std::{fs, mem, rc::Rc, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tokio::time::Instant;

use super::{
    NODE,
    agent::{Agent, AgentImage},
    api_server::{Fault, Kind, Link},
    cluster::{Change, Cluster},
    node::Machine,
    process::Process,
    promises::{self, Promises},
    server::Directory,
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
    machine: Rc<Machine>,
    agent_image: AgentImage,
    /// How many agents' pods there have been.
    instances: usize,
    /// The one that is on duty, or was last.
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
        let folder = run_folder.path().display();
        let (run_dir, no_pins) = (
            format!("--run-dir={folder}"),
            format!("--bpf-mount={folder}"),
        );
        let common = [
            "--rules-config-map=kube-system/rules",
            "--rule-sources",
            "--base-role-arn",
            settings::BASE,
        ];
        let mut agent_flags = [
            &common[..],
            &[&run_dir, &no_pins, "--node", NODE, "--startup-spread=0s"],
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
            machine: Rc::default(),
            agent_image: AgentImage {
                flags: settings::agent(&agent_flags),
                source,
                is_worse_for: None,
            },
            instances: 0,
            on_duty: None,
            successor: None,
            server_flags: settings::server(&common),
            directory,
            server: None,
            run_folder,
        };
        world.agent_image.flags.on_node.run_dir().create().unwrap();
        world.start_server();
        world.start_on_duty(world.agent_image.clone());
        world
    }

    fn take_all(&mut self, steps: &[Step]) -> Result<()> {
        steps.iter().try_for_each(|&step| self.take(step))
    }

    fn take(&mut self, step: Step) -> Result<()> {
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
            Step::Freeze(daemon) => self.freeze(daemon, true),
            Step::Thaw(daemon) => self.freeze(daemon, false),
            Step::Kill(Daemon::Server) => self.start_server(),
            Step::Kill(Daemon::Successor) if self.on_duty.is_none() => {}
            Step::Kill(Daemon::Successor) => self.successor = None,
            Step::Kill(Daemon::OnDuty) => self.kill_on_duty(),
            Step::StartSuccessor => self.start_successor(None),
            // With the server, no agent has rights of its own.
            Step::StartWorseSuccessor(_) if self.sessions == Sessions::FromServer => {}
            Step::StartWorseSuccessor(namespace) => self.start_successor(Some(namespace)),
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
            self.follow_duty();
            for agent in self.on_duty.iter().chain(&self.successor) {
                promises::a_change_is_proven(&self.cluster, agent)?;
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
        agent.is_some_and(|agent| agent.is_on_duty() && !agent.process.is_frozen)
    }

    fn link(&self, daemon: Daemon) -> &Arc<Link> {
        &self.links[daemon as usize]
    }

    fn freeze(&mut self, daemon: Daemon, is_frozen: bool) {
        if daemon == Daemon::OnDuty && is_frozen {
            self.promises.agent_stopped(self.now);
        }
        let agent = match daemon {
            Daemon::OnDuty => self.on_duty.as_mut(),
            Daemon::Successor => self.successor.as_mut(),
            Daemon::Server => None,
        };
        let process = match agent {
            Some(agent) => {
                agent.node.is_frozen.set(is_frozen);
                Some(&mut agent.process)
            }
            None => self.server.as_mut().filter(|_| daemon == Daemon::Server),
        };
        match process {
            Some(process) if is_frozen => process.is_frozen = true,
            Some(process) => process.thaw(self.now),
            None => {}
        }
    }

    fn start_on_duty(&mut self, image: AgentImage) {
        let link = self.link(Daemon::OnDuty);
        self.on_duty = Some(Agent::start(image, &self.machine, link, self.now));
        self.forget_delegated_sessions();
    }

    fn start_successor(&mut self, is_worse_for: Option<&'static str>) {
        self.instances += 1;
        let mut image = self.agent_image.clone();
        image.flags.on_node.instance = format!("successor{}", self.instances);
        image.is_worse_for = is_worse_for;
        self.successor = None;
        let agent = Agent::start(image, &self.machine, self.link(Daemon::Successor), self.now);
        agent.node.is_held_back.set(true);
        self.successor = Some(agent);
    }

    fn kill_on_duty(&mut self) {
        self.promises.agent_stopped(self.now);
        let image = self.on_duty.take().map(|agent| agent.image);
        if let (Some(image), None) = (image, &self.successor) {
            self.start_on_duty(image);
        }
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

    fn hand_over(&self) {
        if let Some(successor) = &self.successor {
            successor.node.is_held_back.set(false);
        }
    }

    /// An agent that has been relieved stays, in the successor's place.
    fn follow_duty(&mut self) {
        if self.successor.as_ref().is_some_and(Agent::is_on_duty) {
            mem::swap(&mut self.on_duty, &mut self.successor);
            self.links.swap(Daemon::OnDuty as _, Daemon::Successor as _);
            self.forget_delegated_sessions();
        }
    }

    fn forget_delegated_sessions(&mut self) {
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
        let mut agents = self.on_duty.iter().chain(&self.successor);
        if agents.any(|agent| agent.image.is_worse_for.is_some()) {
            self.take_all(&[Step::StartSuccessor, Step::HandOver])?;
        }
        self.take_all(&RECOVERY)
    }

    fn is_well(&self) -> Result<()> {
        let agent = self.on_duty.as_ref().unwrap();
        ensure!(agent.is_on_duty(), "nobody is on duty");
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
