//! One listener: accepts calls, and asks the kernel whose each is.

use std::{
    collections::HashMap,
    io::{self, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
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
        accepting::wait_after,
        connection::{Connection, tune_listener},
    },
    kernel::{CgroupId, Diag, Maps, Readable, set_tcp_repair},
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
            known: HashMap::new(),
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
    /// A cgroup's ID and path never change, and the ID is never reused.
    known: HashMap<CgroupId, Arc<Caller>>,
    /// It is in repair mode, which each accepted socket inherits.
    is_forced: bool,
}

impl Bound {
    /// Hands the next queued call over to be answered.
    fn admit(&mut self, parts: &IngressParts) -> io::Result<()> {
        let (stream, client) = SockRef::from(self.socket.source())
            .accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?;
        let client = client.as_socket().ok_or(ErrorKind::InvalidData)?;
        if self.is_forced {
            set_tcp_repair(&stream, false)?;
        }
        if self.known.len() >= REMEMBERED_CALLERS {
            self.known.clear();
        }
        let caller = match self.diag.cgroup_of(client, self.address) {
            Ok(id) => self.known.get(&id).cloned().unwrap_or_else(|| {
                let caller = Arc::new(parts.callers.identify(id));
                // A failure to identify may pass, so it is not remembered.
                if caller.pod.is_some() {
                    self.known.insert(id, caller.clone());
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
    last_call: Mutex<Instant>,
    closing: CancellationToken,
}

impl Listener {
    /// It closes when `closing` is cancelled.
    pub fn new(closing: CancellationToken) -> Self {
        Self {
            last_call: Mutex::new(Instant::now()),
            closing,
        }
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
    pub async fn run(&self, mut bound: Bound, parts: &IngressParts) -> io::Result<()> {
        self.closing
            .run_until_cancelled(self.accept(&mut bound, parts))
            .await
            .transpose()?;

        // Closing would reset the calls in the queue, so hold new ones first, and then empty it.
        parts.maps.unmark(bound.socket.source());
        sleep(SETTLE).await;
        let _until_empty = (0..BACKLOG).try_for_each(|_| bound.admit(parts));
        Ok(())
    }

    async fn accept(&self, bound: &mut Bound, parts: &IngressParts) -> io::Result<()> {
        loop {
            match bound.admit(parts) {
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
