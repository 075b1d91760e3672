//! One pod's wire: accepts calls, and finds out where each began.

use std::{collections::HashMap, fs::File, io, sync::Arc, time::Duration};

use futures::future::try_join_all;
use socket2::{SockRef, Socket};
use tokio::{task::yield_now, time::Instant};
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use crate::{
    identity::{Caller, PodCgroup},
    ingress::{
        IngressParts,
        accepting::{stop_listening, wait_after},
        connection::{Connection, tune_listener},
        hand_over::{Spare, SpareKind},
    },
    kernel::{
        Readable,
        namespaces::NetnsThread,
        wire::{CameBy, Origin},
    },
};

/// How long it is remembered where an interface leads. A bridge can be given a tunnel at any time.
const ORIGIN_MEMORY: Duration = Duration::from_secs(1);

/// Whatever reaches its listeners is this pod's.
pub struct Wire {
    pub pod: PodCgroup,
    /// The pod's namespace.
    pub netns: Arc<File>,
    /// One for each way out of the pod.
    pub listeners: Vec<Readable>,
    closing: CancellationToken,
}

/// The callers that have come by each interface lately, and when that was looked at.
type Origins = HashMap<CameBy, (Instant, Arc<Caller>)>;

impl Wire {
    pub fn new(pod: PodCgroup, netns: Arc<File>, sockets: Vec<Socket>) -> io::Result<Self> {
        let listener = |socket: Socket| {
            tune_listener(&socket)?;
            Readable::owning(socket.into())
        };
        Ok(Self {
            pod,
            netns,
            listeners: sockets
                .into_iter()
                .map(listener)
                .collect::<io::Result<_>>()?,
            closing: CancellationToken::new(),
        })
    }

    /// A copy of each listener.
    pub fn spares(&self) -> Vec<io::Result<Spare>> {
        let spare = |listener: &Readable| {
            let uid = self.pod.uid.clone();
            Spare::of(SpareKind::Wire { uid }, listener.source(), &self.netns)
        };
        self.listeners.iter().map(spare).collect()
    }

    /// Ends [`Self::accept`].
    pub fn close(&self) {
        self.closing.cancel();
        self.listeners.iter().for_each(stop_listening);
    }

    /// False once it is closed, or has failed.
    pub fn is_open(&self) -> bool {
        !self.closing.is_cancelled()
    }

    /// Has calls answered until it is closed.
    pub async fn accept(&self, parts: &IngressParts) {
        let accept_at = |listener| self.accept_for_ever(listener, parts);
        let accepting = try_join_all(self.listeners.iter().map(accept_at));
        if let Some(Err(error)) = self.closing.run_until_cancelled(accepting).await
            && self.is_open()
        {
            warn!(pod_uid = self.pod.uid, %error, "a wire failed; the next check lays another");
            self.close();
        }
    }

    async fn accept_for_ever(&self, listener: &Readable, parts: &IngressParts) -> io::Result<()> {
        let mut origins = Origins::new();
        loop {
            let accepted =
                SockRef::from(listener.source()).accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
            match accepted {
                Ok((stream, _)) => {
                    match self
                        .caller_of(&stream, &mut origins, &parts.wire_thread)
                        .await
                    {
                        Ok(caller) => parts.imds.answer(Connection::Direct(stream.into()), caller),
                        Err(error) => debug!(%error, "closed a call whose origin is not known"),
                    }
                    // The reply, and other pods' calls, come before this pod's next one.
                    yield_now().await;
                }
                Err(error) => wait_after(error, listener).await?,
            }
        }
    }

    async fn caller_of(
        &self,
        stream: &Socket,
        origins: &mut Origins,
        thread: &NetnsThread,
    ) -> io::Result<Arc<Caller>> {
        let came_by = CameBy::of(stream)?;
        origins.retain(|_, (looked, _)| looked.elapsed() < ORIGIN_MEMORY);
        if let Some((_, caller)) = origins.get(&came_by) {
            return Ok(caller.clone());
        }
        let origin = if came_by == CameBy::NONE {
            Origin::Inside
        } else {
            thread
                .inside(self.netns.clone(), move || came_by.origin())
                .await??
        };
        let caller = Arc::new(Caller {
            cgroup: 0,
            pod: Some(self.pod.clone()),
            wire: Some(origin),
        });
        origins.insert(came_by, (Instant::now(), caller.clone()));
        Ok(caller)
    }
}
