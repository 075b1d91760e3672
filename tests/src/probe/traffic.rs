//! Traffic on the pod's loopback, where the hooks' share of the cost is largest. One thread plays
//! both ends, so that the scheduler adds no noise.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    time::{Duration, Instant},
};

use anyhow::Result;
use interceptor_tests::order::Traffic;

/// How long a fixed amount of it takes.
pub fn time(kind: Traffic) -> Result<Duration> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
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
