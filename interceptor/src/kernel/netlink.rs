//! A netlink socket for requests that the kernel answers within the call.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_MULTIPART, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader,
    NetlinkMessage, NetlinkPayload, NetlinkSerializable, NlasIterator,
};
use netlink_sys::Socket;

/// Bound for life to the network namespace that it was opened in.
pub struct Netlink(Socket);

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Netlink {
    /// `protocol` is one of `netlink_sys::protocols`.
    pub fn open(protocol: isize) -> io::Result<Self> {
        let socket = Socket::new(protocol)?;
        // Replies are queued before `send` returns, so there is never a reason to wait.
        socket.set_non_blocking(true)?;
        Ok(Self(socket))
    }

    /// One that another process has opened. It may have died before it read a reply, which is dropped.
    pub fn adopt(socket: OwnedFd) -> Self {
        let socket = super::sys::as_netlink(socket);
        while socket
            .recv(&mut Vec::with_capacity(1), libc::MSG_DONTWAIT)
            .is_ok_and(|size| size > 0)
        {}
        Self(socket)
    }

    /// The cookie of its network namespace.
    pub fn netns(&self) -> io::Result<u64> {
        super::sys::netns_cookie(self.0.as_fd())
    }

    /// Sends one request, and returns its replies.
    pub fn ask<R: NetlinkDeserializable>(
        &self,
        request: impl NetlinkSerializable,
        flags: u16,
    ) -> io::Result<Vec<R>> {
        self.ask_as(request.message_type(), request, flags)
    }

    /// Sends `request` under a message type that its crate does not know.
    pub fn ask_as<R: NetlinkDeserializable>(
        &self,
        kind: u16,
        request: impl NetlinkSerializable,
        flags: u16,
    ) -> io::Result<Vec<R>> {
        let mut request = NetlinkMessage::new(
            NetlinkHeader::default(),
            NetlinkPayload::InnerMessage(request),
        );
        request.finalize();
        request.header.message_type = kind;
        request.header.flags = NLM_F_REQUEST | flags;
        // A dump comes in large pieces. Any other reply is small, and so is quick to allocate for.
        let mut buffer = Vec::with_capacity(if flags & NLM_F_DUMP == NLM_F_DUMP {
            32 * 1024
        } else {
            1024
        });
        buffer.resize(request.buffer_len(), 0);
        request.serialize(&mut buffer);
        self.0.send(&buffer, 0)?;

        let mut replies = Vec::new();
        loop {
            buffer.clear();
            self.0.recv(&mut buffer, 0)?;
            let mut rest = &buffer[..];
            while !rest.is_empty() {
                let (header, payload) = NetlinkMessage::deserialize(rest)
                    .map_err(io::Error::other)?
                    .into_parts();
                match payload {
                    NetlinkPayload::InnerMessage(reply) => replies.push(reply),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    _ => return Ok(replies),
                }
                if header.flags & NLM_F_MULTIPART == 0 {
                    return Ok(replies);
                }
                rest = rest
                    .get((header.length as usize).next_multiple_of(4)..)
                    .unwrap_or_default();
            }
        }
    }
}

/// A reply, read only as far as it is needed. A full parser fails on what a newer kernel adds.
pub struct Unparsed(pub Vec<u8>);

impl NetlinkDeserializable for Unparsed {
    type Error = std::convert::Infallible;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, Self::Error> {
        Ok(Self(payload.into()))
    }
}

/// The value of the attribute of this `kind`, among those that `attributes` holds.
pub fn attribute(attributes: &[u8], kind: u16) -> Option<Vec<u8>> {
    let found = NlasIterator::new(attributes)
        .flatten()
        .find(|attribute| attribute.kind() == kind);
    found.map(|attribute| attribute.value().into())
}

/// An attribute that is a number.
pub fn number(attributes: &[u8], kind: u16) -> Option<u32> {
    Some(u32::from_ne_bytes(
        attribute(attributes, kind)?.try_into().ok()?,
    ))
}

/// An attribute that is a name.
pub fn name(attributes: &[u8], kind: u16) -> Option<String> {
    Some(
        String::from_utf8_lossy(&attribute(attributes, kind)?)
            .trim_end_matches('\0')
            .into(),
    )
}
