//! The real agent's core, gate and driver, in a process.

use std::{future::pending, path::Path, rc::Rc, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use tokio::time::Instant;

use super::{
    NODE,
    api_server::Link,
    node::{Machine, NodeAccess},
    policy,
    process::Process,
};
use crate::{
    agent::{
        Core, Surroundings, checkpoint,
        duty::{Driver, Event, Proofs, TakeoverIntent},
        ledger::Ledger,
    },
    aws::{InstanceOptions, MetadataService},
    broker::Roster,
    cluster::{Events, Watch},
    gate::Gate,
    identity::{Caller, Callers, PodCgroup, runtime::Runtime},
    imds::Admission,
    kernel::Cgroups,
    model::{Failure, FailureKind, Request, Session, Source},
    policy::Policy,
    replicas::KnownReplicas,
    settings::AgentFlags,
    support::background::Threads,
};

pub struct Agent {
    pub image: AgentImage,
    pub core: Core,
    pub node: Rc<NodeAccess>,
    pub process: Process,
}

/// What an agent is started with, and started with again after a crash.
#[derive(Clone)]
pub struct AgentImage {
    pub flags: AgentFlags,
    pub source: Arc<dyn Source>,
    /// It may not assume the roles of this namespace.
    pub is_worse_for: Option<&'static str>,
}

impl Source for AgentImage {
    fn fetch(
        self: Arc<Self>,
        request: Arc<Request>,
    ) -> BoxFuture<'static, Result<Session, Failure>> {
        match self.is_worse_for.zip(request.role()) {
            Some((namespace, role)) if role.name().starts_with(namespace) => {
                Box::pin(async { Err(Failure::new(FailureKind::Denied, "it is not trusted")) })
            }
            _ => self.source.clone().fetch(request),
        }
    }

    fn capacity(&self) -> usize {
        self.source.capacity()
    }

    fn principal(self: Arc<Self>) -> BoxFuture<'static, Result<String, Failure>> {
        let own = self
            .is_worse_for
            .map(|_| self.flags.on_node.instance.clone());
        Box::pin(async move { Ok(own.unwrap_or("the node".into())) })
    }
}

impl Agent {
    /// It goes on duty by itself, when its driver finds that it may.
    pub fn start(image: AgentImage, machine: &Rc<Machine>, link: &Arc<Link>, now: Instant) -> Self {
        let process = Process::start(now);
        let flags = Arc::new(image.flags.clone());
        let run_dir = flags.on_node.run_dir();
        let inside = process.runtime.enter();
        let around = surroundings(&image, link);
        let policy = Policy {
            delegate: flags.server_directory.is_some(),
            ..policy(&flags.common)
        };
        let core = Core::start(&flags, policy, checkpoint::read(&run_dir), &around);
        let mut core = process.runtime.block_on(core).unwrap();
        core.restored_sessions.clear();

        let roster = core.broker.resolver.roster.clone();
        let events = Events::new(around.api.clone(), NODE.into());
        let gate = Gate::new(roster.clone(), Vec::new(), events, String::new());
        let node = NodeAccess::start(machine, flags.on_node.own_socket(), gate.clone(), roster);
        let proofs = Proofs {
            ledger: Ledger::open(flags.clone()),
            admission: Admission::new(&flags.imds, around.instance.clone()),
            broker: core.broker.clone(),
            flags,
            gate,
            around,
        };
        let duty = node.duty.clone();
        duty.report(Event::IntentIs(TakeoverIntent::Always));
        duty.report(Event::Loaded);
        let driver = Driver::new(node.clone(), duty.clone(), core.checkpoints.clone(), proofs);
        process.local.spawn_local(driver.run(pending()));
        let (watches, rules) = (core.watches.clone(), core.rules.clone());
        tokio::spawn(async move {
            tokio::join!(Watch::all_listed(&watches), rules.settled());
            duty.report(Event::Listed);
        });
        drop(inside);
        Self {
            image,
            core,
            node,
            process,
        }
    }

    pub fn is_on_duty(&self) -> bool {
        self.node.duty.now().is_on_duty()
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

/// The node has no static pods, so it needs no cgroups and no container runtime.
fn surroundings(image: &AgentImage, link: &Arc<Link>) -> Surroundings {
    let cgroups = Cgroups::at(&image.flags.on_node.run_dir).unwrap();
    let no_pods = Some(Path::new("/none").into());
    Surroundings {
        api: link.api(),
        source: Arc::new(image.clone()),
        callers: Arc::new(Callers::new(cgroups, no_pods, 0)),
        runtime: Arc::new(Runtime::new(Vec::new(), "agent")),
        // The runtime has no network, and the core only reads what this has cached.
        metadata: Arc::new(MetadataService::new(String::new(), [].into())),
        instance: InstanceOptions::new(None),
        replicas: KnownReplicas::default(),
        threads: Threads::here(),
    }
}
