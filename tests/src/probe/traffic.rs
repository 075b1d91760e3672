//! Traffic that has nothing to do with metadata. One thread plays both ends, so that the scheduler
//! adds no noise, and both ends' sockets belong to this pod's cgroup.

use std::{
    fs::File,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    os::fd::AsFd,
    time::{Duration, Instant},
};

use anyhow::Result;
use interceptor_tests::order::{Peer, Traffic};
use rustix::thread::move_into_link_name_space;

/// How long a fixed amount of it takes.
pub fn time(kind: Traffic, peer: &Peer) -> Result<Duration> {
    let listener = listen_as(peer)?;
    let connect = || {
        anyhow::Ok((
            TcpStream::connect(listener.local_addr()?)?,
            listener.accept()?.0,
        ))
    };
    let (mut client, mut server) = connect()?;
    client.set_nodelay(true)?;
    let mut pass = |buffer: &mut [u8]| {
        client
            .write_all(buffer)
            .and_then(|()| server.read_exact(buffer))
    };
    let mut buffer = vec![0; 32 * 1024];
    let began = Instant::now();
    match kind {
        // A reset leaves nothing in TIME_WAIT to slow the next round.
        Traffic::Connects => (0..200).try_for_each(|_| {
            anyhow::Ok(socket2::SockRef::from(&connect()?.0).set_linger(Some(Duration::ZERO))?)
        })?,
        Traffic::SmallRequests => (0..1000).try_for_each(|_| pass(&mut buffer[..100]))?,
        Traffic::Bulk => (0..400).try_for_each(|_| pass(&mut buffer))?,
    }
    Ok(began.elapsed())
}

fn listen_as(peer: &Peer) -> Result<TcpListener> {
    let home = File::open("/proc/self/ns/net")?;
    move_into_link_name_space(File::open(&peer.netns)?.as_fd(), None)?;
    let listener = TcpListener::bind((peer.address, 0));
    move_into_link_name_space(home.as_fd(), None)?;
    Ok(listener?)
}
