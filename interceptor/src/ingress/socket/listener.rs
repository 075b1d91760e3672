//! One listener: accepts calls, and asks the kernel whose each is.

use std::{
    collections::HashMap,
    io::{self, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::{
    task::yield_now,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use crate::{
    identity::Caller,
    ingress::{
        IngressParts,
        accepting::{stop_listening, wait_after},
        connection::{Connection, tune_listener},
        hand_over::{Spare, SpareKind},
    },
    kernel::{CgroupId, Diag, Maps, Readable, netns_cookie, set_tcp_repair},
};

/// Linux's default limit.
const BACKLOG: i32 = 4096;
/// Time for a SYN that the hold has just let through to reach the accept queue.
const SETTLE: Duration = Duration::from_millis(3);
/// More than the containers that share a network namespace, even the host's.
const REMEMBERED_CALLERS: usize = 256;

/// There is at most one listener in each.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place {
    pub netns: u64,
    pub ipv6: bool,
    pub port: u16,
}

/// The two sockets that must be made inside the namespace.
pub struct Sockets {
    pub place: Place,
    socket: Socket,
    diag: Diag,
}

impl Sockets {
    /// Opens them in the current namespace, unless another is `wanted`: a cgroup can hold several.
    pub fn open(wanted: Option<u64>, ipv6: bool, port: u16) -> io::Result<Option<Self>> {
        let diag = Diag::open()?;
        let netns = diag.netns()?;
        if wanted.is_some_and(|wanted| wanted != netns) {
            return Ok(None);
        }
        let socket = Socket::new(
            if ipv6 { Domain::IPV6 } else { Domain::IPV4 },
            Type::STREAM.nonblocking(),
            None,
        )?;
        Ok(Some(Self {
            place: Place { netns, ipv6, port },
            socket,
            diag,
        }))
    }

    /// From here on, the kernel lets calls through to it.
    pub fn bind(self, maps: &Maps) -> Result<Bound> {
        let loopback: IpAddr = if self.place.ipv6 {
            Ipv6Addr::LOCALHOST.into()
        } else {
            Ipv4Addr::LOCALHOST.into()
        };
        let address = SocketAddr::new(loopback, self.place.port);
        self.socket.set_reuse_address(true)?;
        tune_listener(&self.socket)?;
        let is_forced = self
            .listen(address)
            .with_context(|| format!("listening on {address}"))?;
        maps.mark_listener(&self.socket)?;
        let socket = Readable::owning(self.socket.into())?;
        Ok(Bound {
            socket,
            address,
            diag: self.diag,

            is_forced,
        })
    }

    /// The port may be one that the kernel gave to a connection of the pod's own. A listener does that
    /// connection no harm, so it is bound by force. Returns whether it was.
    fn listen(&self, address: SocketAddr) -> io::Result<bool> {
        let is_forced = match self.socket.bind(&address.into()) {
            Err(error)
                if error.kind() == ErrorKind::AddrInUse && !self.diag.has_listener(address)? =>
            {
                set_tcp_repair(&self.socket, true)?;
                self.socket.bind(&address.into())?;
                true
            }
            outcome => outcome.map(|()| false)?,
        };
        self.socket.listen(BACKLOG).map(|()| is_forced)
    }
}

/// A listening socket, and the means to identify its callers.
pub struct Bound {
    socket: Readable,
    address: SocketAddr,
    diag: Diag,
    /// It is in repair mode, which each accepted socket inherits.
    is_forced: bool,
}

/// A cgroup's ID and path never change, and the ID is never reused.
type KnownCallers = HashMap<CgroupId, Arc<Caller>>;

impl Bound {
    /// One that another agent has bound.
    pub fn adopt(spare: Spare, is_forced: bool, maps: &Maps) -> Result<(Place, Self)> {
        // That agent may have died while it was closing it.
        maps.mark_listener(&spare.listener)?;
        let address = SockRef::from(&spare.listener)
            .local_addr()?
            .as_socket()
            .context("it has no address")?;
        let place = Place {
            netns: netns_cookie(&spare.listener)?,
            ipv6: address.is_ipv6(),
            port: address.port(),
        };
        let bound = Self {
            socket: Readable::owning(spare.listener)?,
            address,
            diag: Diag::adopt(spare.companion),
            is_forced,
        };
        Ok((place, bound))
    }

    /// Hands the next queued call over to be answered.
    fn admit(&self, known: &mut KnownCallers, parts: &IngressParts) -> io::Result<()> {
        let (stream, client) = SockRef::from(self.socket.source())
            .accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?;
        let client = client.as_socket().ok_or(ErrorKind::InvalidData)?;
        if self.is_forced {
            set_tcp_repair(&stream, false)?;
        }
        if known.len() >= REMEMBERED_CALLERS {
            known.clear();
        }
        let caller = match self.diag.cgroup_of(client, self.address) {
            Ok(id) => known.get(&id).cloned().unwrap_or_else(|| {
                let caller = Arc::new(parts.callers.identify(id));
                // A failure to identify may pass, so it is not remembered.
                if caller.pod.is_some() {
                    known.insert(id, caller.clone());
                }
                caller
            }),
            Err(error) => {
                debug!(%client, %error, "the calling socket is gone");
                Arc::default()
            }
        };
        parts.imds.answer(Connection::Direct(stream.into()), caller);
        Ok(())
    }
}

/// What others know of a listener while its task runs.
pub struct Listener {
    /// Its pod's. The host's has none.
    uid: Option<String>,
    /// `None` once it has closed, so that no handle keeps its namespace alive.
    bound: Mutex<Option<Arc<Bound>>>,
    last_call: Mutex<Instant>,
    closing: CancellationToken,
    is_given_away: AtomicBool,
}

impl Listener {
    /// It closes when `closing` is cancelled.
    pub fn new(uid: Option<String>, bound: Bound, closing: CancellationToken) -> Self {
        Self {
            uid,
            bound: Mutex::new(Some(bound.into())),
            last_call: Mutex::new(Instant::now()),
            closing,
            is_given_away: AtomicBool::new(false),
        }
    }

    /// A copy of it.
    pub fn spare(&self) -> io::Result<Spare> {
        let bound = self.bound.lock().clone().ok_or(ErrorKind::NotFound)?;
        let kind = SpareKind::Loopback {
            uid: self.uid.clone(),
            is_forced: bound.is_forced,
        };
        Spare::of(kind, bound.socket.source(), &bound.diag)
    }

    /// A copy that goes on listening when this one is closed.
    pub fn give_away(&self) -> Option<Spare> {
        let spare = self.spare().ok().filter(|_| self.is_open())?;
        self.is_given_away.store(true, Relaxed);
        Some(spare)
    }

    /// The time since its last call.
    pub fn idle(&self) -> Duration {
        self.last_call.lock().elapsed()
    }

    /// Closes the listener, once it has accepted what is queued.
    pub fn close(&self) {
        self.closing.cancel();
    }

    /// False once it has been told to close.
    pub fn is_open(&self) -> bool {
        !self.closing.is_cancelled()
    }

    /// Accepts calls until it is closed.
    pub async fn run(&self, parts: &IngressParts) -> io::Result<()> {
        let bound = self.bound.lock().clone().ok_or(ErrorKind::NotFound)?;
        let mut known = KnownCallers::new();
        let accepting = self.accept(&bound, &mut known, parts);
        let outcome = self.closing.run_until_cancelled(accepting).await;
        self.bound.lock().take();
        if !self.is_given_away.load(Relaxed) {
            // Closing would reset the calls in the queue, so hold new ones first, and then empty it.
            parts.maps.unmark(bound.socket.source());
            sleep(SETTLE).await;
            let _until_empty = (0..BACKLOG).try_for_each(|_| bound.admit(&mut known, parts));
            stop_listening(&bound.socket);
        }
        outcome.unwrap_or(Ok(()))
    }

    async fn accept(
        &self,
        bound: &Bound,
        known: &mut KnownCallers,
        parts: &IngressParts,
    ) -> io::Result<()> {
        loop {
            match bound.admit(known, parts) {
                Ok(()) => {
                    *self.last_call.lock() = Instant::now();
                    // The reply, and other pods' calls, come before this pod's next one.
                    yield_now().await;
                }
                Err(error) => wait_after(error, &bound.socket).await?,
            }
        }
    }
}
