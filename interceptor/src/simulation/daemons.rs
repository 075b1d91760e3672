//! The real agent core and the real server's decisions, each in a process.

use std::{path::Path, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    task::JoinHandle,
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{api_server::Link, process::Process};
use crate::{
    agent::{Core, Surroundings, checkpoint},
    aws::{InstanceOptions, MetadataService},
    broker::{Cache, Fetch, Roster},
    cluster::Watch,
    identity::{Caller, Callers, PodCgroup, runtime::Runtime},
    kernel::Cgroups,
    model::{Failure, Request, Session, Source},
    policy::{Discovered, Policy},
    replicas::KnownReplicas,
    server::{self, Grants, ServedPods},
    settings::{AgentFlags, CommonFlags, ServerFlags},
    startup,
    support::background::Threads,
};

pub const NODE: &str = "node";
const SERVER_PATIENCE: Duration = Duration::from_secs(10);

pub struct Agent {
    pub core: Core,
    /// On duty: how to end the writing of checkpoints, and the task that writes them.
    duty: Option<(CancellationToken, JoinHandle<()>)>,
    pub process: Process,
}

/// What each agent of one node is started with.
pub struct AgentImage {
    pub flags: AgentFlags,
    pub source: Arc<dyn Source>,
}

impl Agent {
    /// It is not on duty yet.
    pub fn start(image: &AgentImage, link: &Arc<Link>, now: Instant) -> Self {
        let run_dir = image.flags.on_node.run_dir();
        // The node has no static pods, so it needs no cgroups and no container runtime.
        let no_pods = Some(Path::new("/none").into());
        let callers = Callers::new(Cgroups::at(&run_dir.0).unwrap(), no_pods, 0);
        let process = Process::start(now);
        let core = process.runtime.block_on(async {
            let around = Surroundings {
                api: link.api(),
                source: image.source.clone(),
                callers: Arc::new(callers),
                runtime: Arc::new(Runtime { sockets: vec![] }),
                // The runtime has no network, and the core only reads what this has cached.
                metadata: Arc::new(MetadataService::new(String::new(), [].into())),
                instance: InstanceOptions::new(None),
                replicas: KnownReplicas::default(),
                threads: Threads::here(),
            };
            let checkpoint = checkpoint::read(&run_dir);
            let policy = Policy {
                delegate: image.flags.server_directory.is_some(),
                ..policy(&image.flags.common)
            };
            let core = Core::start(&image.flags, policy, checkpoint, &around).await;
            let mut core = core.unwrap();
            core.restored_sessions.clear();
            core
        });
        Self {
            core,
            duty: None,
            process,
        }
    }

    /// What the duty's driver has the core do, once it has the node's lock.
    pub fn begin(&mut self) {
        let checkpoints = self.core.checkpoints.clone();
        let runtime = &self.process.runtime;
        runtime.block_on(checkpoints.read_again());
        let over = CancellationToken::new();
        let storing = runtime.block_on(async { checkpoints.begin() });
        let writing = runtime.spawn(checkpoints.write_until(storing, over.clone()));
        self.duty = Some((over, writing));
    }

    /// The same before it lets go of the lock.
    pub fn leave(mut self) {
        let (over, writing) = self.duty.take().unwrap();
        over.cancel();
        self.process.runtime.block_on(writing).unwrap();
    }

    pub fn roster(&self) -> &Roster {
        &self.core.broker.resolver.roster
    }

    pub fn flush(&self, role: &str) {
        let _inside = self.process.runtime.enter();
        drop(self.roster().cache.flush(role, NODE.into()));
    }

    /// The session that a call of this pod gets without waiting.
    pub fn call(&self, uid: &str) -> Option<Arc<Session>> {
        let pod = PodCgroup::at("/".as_ref(), format!("/pod{uid}").as_ref());
        let _inside = self.process.runtime.enter();
        let visit = self.core.broker.visit(Arc::new(Caller {
            pod,
            ..Caller::default()
        }));
        let call = async {
            let entry = visit.entry(Duration::ZERO).await;
            visit.session(entry, Instant::now(), |_| Ok(())).await
        };
        call.now_or_never()?.ok()
    }
}

/// As it is once the real metadata service has answered.
fn policy(flags: &CommonFlags) -> Policy {
    let policy = startup::policy(flags).unwrap();
    policy.discovered.get_or_init(Discovered::default);
    policy
}

/// The way from agents to the server that is ready, if one is.
#[derive(Default)]
pub struct Directory(Mutex<Option<(Handle, Arc<Grants>)>>);

impl Directory {
    /// Starts a server, which lists itself once it has read everything.
    pub fn start_server(
        self: &Arc<Self>,
        flags: &ServerFlags,
        sts: Arc<dyn Source>,
        link: &Arc<Link>,
        now: Instant,
    ) -> Process {
        let process = Process::start(now);
        let inside = process.runtime.enter();
        let api = link.api();
        let (policy, cache) = (policy(&flags.common), Cache::new(sts));
        let roster = Roster::start(policy, cache, Fetch::OnDemand, &Handle::current());
        let (watches, rules) = server::watch(flags, &api, &roster, "server", &Threads::here());
        let served = ServedPods::new(roster.policy.sessions.duration);
        let grants = Grants::new(api, roster, Arc::new(served));
        let directory = self.clone();
        tokio::spawn(async move {
            Watch::all_listed(&watches).await;
            rules.settled().await;
            *directory.0.lock() = Some((Handle::current(), Arc::new(grants)));
        });
        drop(inside);
        process
    }
}

impl Source for Directory {
    fn fetch(
        self: Arc<Self>,
        request: Arc<Request>,
    ) -> BoxFuture<'static, Result<Session, Failure>> {
        let Request::Delegated(ask) = Request::clone(&request) else {
            panic!("only the server may decide");
        };
        let no_answer = || Failure::unavailable("no server answers");
        let listed = self.0.lock().clone();
        Box::pin(async move {
            let (server, grants) = listed.ok_or_else(no_answer)?;
            let answer = server.spawn(async move { grants.session(NODE, &ask).await });
            match timeout(SERVER_PATIENCE, answer).await {
                Ok(Ok(answer)) => answer.map(Arc::unwrap_or_clone),
                _ => Err(no_answer()),
            }
        })
    }

    fn capacity(&self) -> usize {
        4
    }

    fn principal(self: Arc<Self>) -> BoxFuture<'static, Result<String, Failure>> {
        Box::pin(async { Ok("the server".into()) })
    }
}
