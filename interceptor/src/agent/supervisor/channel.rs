//! The socket by which the agent shows its supervisor that it is alive, and gives it copies of its listeners.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    os::unix::net,
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};
use tokio::{io::Interest, net::UnixDatagram};

use crate::ingress::{
    Deposit,
    hand_over::{Spare, SpareKind},
};

/// Room for a spare's two descriptors.
const DESCRIPTORS_SPACE: usize = rustix::cmsg_space!(ScmRights(2));
/// A pod's UID is the longest thing in one.
const LONGEST_MESSAGE: usize = 512;

/// A [`Deposit`] without its descriptors, or none.
#[derive(Serialize, Deserialize)]
enum Message {
    Alive,
    Keep(SpareKind),
    ForgetAll,
}

/// One end.
pub struct Channel(UnixDatagram);

impl Channel {
    /// The supervisor's end, and the agent's standard output.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (near, far) = net::UnixDatagram::pair()?;
        Ok((Self::at(near.into())?, far.into()))
    }

    /// The agent's end.
    pub fn of_agent() -> io::Result<Self> {
        Self::at(io::stdout().as_fd().try_clone_to_owned()?)
    }

    fn at(socket: OwnedFd) -> io::Result<Self> {
        let socket = net::UnixDatagram::from(socket);
        socket.set_nonblocking(true)?;
        UnixDatagram::from_std(socket).map(Self)
    }

    /// Without a `deposit`, it is only a heartbeat.
    pub async fn send(&self, deposit: Option<Deposit>) -> io::Result<()> {
        let (message, descriptors) = match &deposit {
            None => (Message::Alive, Vec::new()),
            Some(Deposit::ForgetAll) => (Message::ForgetAll, Vec::new()),
            Some(Deposit::Keep(spare)) => (
                Message::Keep(spare.kind.clone()),
                vec![spare.listener.as_fd(), spare.companion.as_fd()],
            ),
        };
        let text = serde_json::to_vec(&message)?;
        let send = || {
            let mut space = [MaybeUninit::uninit(); DESCRIPTORS_SPACE];
            let mut beside = SendAncillaryBuffer::new(&mut space);
            beside.push(SendAncillaryMessage::ScmRights(&descriptors));
            sendmsg(
                &self.0,
                &[IoSlice::new(&text)],
                &mut beside,
                SendFlags::empty(),
            )?;
            Ok(())
        };
        self.0.async_io(Interest::WRITABLE, send).await
    }

    /// `None` for a mere heartbeat.
    pub async fn receive(&self) -> io::Result<Option<Deposit>> {
        self.0
            .async_io(Interest::READABLE, || self.try_receive())
            .await
    }

    fn try_receive(&self) -> io::Result<Option<Deposit>> {
        let mut text = [0; LONGEST_MESSAGE];
        let mut space = [MaybeUninit::uninit(); DESCRIPTORS_SPACE];
        let mut beside = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut text)];
        let size = recvmsg(&self.0, parts, &mut beside, RecvFlags::CMSG_CLOEXEC)?.bytes;
        let descriptors = match beside.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
            _ => Vec::new(),
        };
        Ok(
            match (
                serde_json::from_slice(&text[..size]),
                <[_; 2]>::try_from(descriptors),
            ) {
                (Ok(Message::Keep(kind)), Ok([listener, companion])) => {
                    Some(Deposit::Keep(Spare {
                        kind,
                        listener,
                        companion,
                    }))
                }
                (Ok(Message::ForgetAll), _) => Some(Deposit::ForgetAll),
                _ => None,
            },
        )
    }
}
