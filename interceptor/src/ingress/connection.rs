//! A call's socket. Its request has mostly arrived once the caller is known, and a reply fits the
//! socket's buffer, so it is registered with the runtime only if it has to wait.

use std::{
    io::{self, ErrorKind, Read, Write},
    net,
    pin::Pin,
    task::{Context, Poll},
};

use socket2::Socket;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

/// The kernel doubles it, which leaves room for the longest request.
const UNREAD_BYTES: usize = 16 * 1024;

/// Sets the options that each connection inherits from its listener.
pub fn tune_listener(listener: &Socket) -> io::Result<()> {
    // The kernel charges the agent for what a client sends and nobody has read.
    listener.set_recv_buffer_size(UNREAD_BYTES)?;
    // A connection closes after its one reply, so the two can share a packet.
    listener.set_tcp_cork(true)
}

/// The stream that a call is read from, and answered on.
pub enum Connection {
    /// It must be non-blocking.
    Direct(net::TcpStream),
    Registered(TcpStream),
    /// Registering it failed.
    Lost,
}

impl Connection {
    fn poll<T, A>(
        &mut self,
        mut argument: A,
        direct: impl FnOnce(&mut net::TcpStream, &mut A) -> io::Result<T>,
        registered: impl FnOnce(Pin<&mut TcpStream>, A) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if let Self::Direct(stream) = self {
            match direct(stream, &mut argument) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.register()?,
                outcome => return Poll::Ready(outcome),
            }
        }
        match self {
            Self::Registered(stream) => registered(Pin::new(stream), argument),
            _ => Poll::Ready(Err(ErrorKind::NotConnected.into())),
        }
    }

    fn register(&mut self) -> io::Result<()> {
        if let Self::Direct(stream) = std::mem::replace(self, Self::Lost) {
            *self = Self::Registered(TcpStream::from_std(stream)?);
        }
        Ok(())
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.get_mut().poll(
            buffer,
            |stream, buffer| {
                stream
                    .read(buffer.initialize_unfilled())
                    .map(|count| buffer.advance(count))
            },
            |stream, buffer| stream.poll_read(cx, buffer),
        )
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.get_mut().poll(
            (),
            |stream, ()| stream.write(bytes),
            |stream, ()| stream.poll_write(cx, bytes),
        )
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let direct =
            |stream: &mut net::TcpStream, (): &mut ()| stream.shutdown(net::Shutdown::Write);
        self.get_mut()
            .poll((), direct, |stream, ()| stream.poll_shutdown(cx))
    }
}
