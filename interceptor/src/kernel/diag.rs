//! Asks the kernel which cgroup a TCP socket belongs to.
//!
//! The answer is about the socket itself. A table keyed by port or tuple would be wrong for pods
//! that share a network namespace.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use interceptor_ebpf::{METADATA_V4, METADATA_V6};
use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, Nla as _};
use netlink_packet_sock_diag::{
    SOCK_DESTROY, SockDiagMessage,
    constants::{
        AF_INET, AF_INET6, IPPROTO_TCP, TCP_ESTABLISHED, TCP_FIN_WAIT1, TCP_FIN_WAIT2, TCP_LISTEN,
    },
    inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags, nlas::Nla},
};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;

use super::{CgroupId, netlink::Netlink};

/// As in `linux/inet_diag.h`.
const INET_DIAG_CGROUP_ID: u16 = 21;

/// Sees the sockets of the network namespace that it was opened in.
pub struct Diag(Netlink);

impl AsFd for Diag {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Diag {
    /// One that another process has opened, and uses no more.
    pub fn adopt(socket: OwnedFd) -> Self {
        Self(Netlink::adopt(socket))
    }
    /// In the calling thread's network namespace.
    pub fn open() -> io::Result<Self> {
        Netlink::open(NETLINK_SOCK_DIAG).map(Self)
    }

    /// The cookie of its network namespace.
    pub fn netns(&self) -> io::Result<u64> {
        self.0.netns()
    }

    /// The cgroup of the socket at `client` that is connected to `server`.
    pub fn cgroup_of(&self, client: SocketAddr, server: SocketAddr) -> io::Result<CgroupId> {
        // Without an exact match, the kernel answers with a listener on the client's port.
        let is_client = |found: &InetResponse| {
            let id = &found.header.socket_id;
            matches!(
                found.header.state,
                TCP_ESTABLISHED | TCP_FIN_WAIT1 | TCP_FIN_WAIT2
            ) && SocketAddr::new(id.source_address.to_canonical(), id.source_port) == client
                && SocketAddr::new(id.destination_address.to_canonical(), id.destination_port)
                    == server
        };
        let found = self.sockets(between(client, server), 0)?.find(is_client);
        found
            .as_ref()
            .and_then(cgroup)
            .ok_or(io::ErrorKind::NotFound.into())
    }

    /// Whether a connection to this address would find a listener.
    pub fn has_listener(&self, address: SocketAddr) -> io::Result<bool> {
        // No connection comes from port zero, so only a listener can match.
        match self.sockets(between(address, SocketAddr::new(address.ip(), 0)), 0) {
            Ok(mut found) => Ok(found.any(|socket| socket.header.state == TCP_LISTEN)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Resets the connections to a metadata address whose cgroup is `doomed`, and counts them.
    pub fn reset_metadata_connections(
        &self,
        doomed: impl Fn(CgroupId) -> bool,
    ) -> io::Result<usize> {
        let mut count = 0;
        for everything in [SocketId::new_v4(), SocketId::new_v6()] {
            for socket in self.sockets(everything, NLM_F_DUMP)? {
                let to = socket.header.socket_id.destination_address.to_canonical();
                let to_metadata = to == IpAddr::V4(METADATA_V4) || to == IpAddr::V6(METADATA_V6);
                if to_metadata && cgroup(&socket).is_some_and(&doomed) {
                    match self.0.ask_as::<SockDiagMessage>(
                        SOCK_DESTROY,
                        request(socket.header.socket_id),
                        NLM_F_ACK,
                    ) {
                        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                        _ => count += 1,
                    }
                }
            }
        }
        Ok(count)
    }

    fn sockets(&self, id: SocketId, flags: u16) -> io::Result<impl Iterator<Item = InetResponse>> {
        Ok(self
            .0
            .ask(request(id), flags)?
            .into_iter()
            .filter_map(|reply| match reply {
                SockDiagMessage::InetResponse(socket) => Some(*socket),
                _ => None,
            }))
    }
}

fn between(local: SocketAddr, peer: SocketAddr) -> SocketId {
    SocketId {
        source_address: local.ip(),
        source_port: local.port(),
        destination_address: peer.ip(),
        destination_port: peer.port(),
        interface_id: 0,
        cookie: [0xff; 8],
    }
}

fn request(socket_id: SocketId) -> SockDiagMessage {
    SockDiagMessage::InetRequest(InetRequest {
        family: if socket_id.source_address.is_ipv4() {
            AF_INET
        } else {
            AF_INET6
        },
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::empty(),
        states: StateFlags::ESTABLISHED | StateFlags::SYN_SENT,
        socket_id,
    })
}

fn cgroup(socket: &InetResponse) -> Option<CgroupId> {
    socket.nlas.iter().find_map(|attribute| match attribute {
        Nla::Other(other)
            if other.kind() == INET_DIAG_CGROUP_ID
                && other.value_len() == size_of::<CgroupId>() =>
        {
            let mut id = [0; size_of::<CgroupId>()];
            other.emit_value(&mut id);
            Some(CgroupId::from_ne_bytes(id))
        }
        _ => None,
    })
}
