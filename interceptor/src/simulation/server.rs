//! The real server's decisions, in a process.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    time::{Instant, timeout},
};

use super::{NODE, api_server::Link, policy, process::Process};
use crate::{
    broker::{Cache, Fetch, Roster},
    cluster::Watch,
    model::{Failure, Request, Session, Source},
    server::{self, Grants, ServedPods},
    settings::ServerFlags,
    support::background::Threads,
};

const SERVER_PATIENCE: Duration = Duration::from_secs(10);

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
