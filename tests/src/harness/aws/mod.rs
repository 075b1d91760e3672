//! The only thing that is faked: AWS, on a host of its own that the node and its pods can reach.

mod instance;
mod limits;
mod mark;
mod metadata;
mod signatures;
mod sts;

use std::{fs::File, os::fd::AsFd, sync::Arc, thread};

use anyhow::{Context, Result};
use interceptor_tests::client::{METADATA, METADATA_V6, NODE_SECRET};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

pub use self::{
    instance::{INSTANCES, Instance},
    mark::Mark,
    metadata::{Metadata, Occupant},
    sts::{Fault, SESSION_SECRET, Sts},
};
use crate::{http, pki::Authority, process::sh};

/// The nodes' account.
pub const ACCOUNT: &str = "123456789012";
/// What goes before a role's name.
pub const BASE: &str = "arn:aws:iam::123456789012:role/";
/// The nodes' region.
pub const REGION: &str = "eu-west-1";
/// The AWS host's address.
pub const HOST: &str = "192.0.2.1";
/// The fake, without TLS.
pub const STS: &str = "http://192.0.2.1:8100";
/// The name in the certificate of the fake with TLS.
pub const STS_NAME: &str = "sts.eu-west-1.amazonaws.com";
/// An HTTP proxy that leads only there.
pub const PROXY: &str = "http://192.0.2.1:3128";
/// The metadata host also gives its secret on this TCP and UDP port.
pub const OTHER_PORT: u16 = 8080;

/// The two fakes, running.
pub struct Aws {
    pub sts: Arc<Sts>,
    pub metadata: Arc<Metadata>,
}

impl Aws {
    /// Makes the AWS host, and the node's one link, which leads to it.
    pub fn start(authority: &Authority) -> Result<Self> {
        sh("ip netns add aws
            ip link set lo up
            echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad
            echo 1 > /proc/sys/net/ipv4/ip_forward
            echo 1 > /proc/sys/net/ipv6/conf/all/forwarding
            ip netns exec aws sh -c 'echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad'
            ip link add eth0 type veth peer name eth0 netns aws
            ip address add 192.0.2.10/24 dev eth0
            ip address add 2001:db8::10/64 dev eth0 nodad
            ip link set eth0 up
            for address in 192.0.2.1/24 169.254.169.254; do ip -n aws address add $address dev eth0; done
            for address in 2001:db8::1/64 fd00:ec2::254; do ip -n aws address add $address dev eth0 nodad; done
            ip -n aws link set lo up
            ip -n aws link set eth0 up
            ip route add default via 192.0.2.1
            ip route add default via 2001:db8::1
            ip -n aws route add default via 192.0.2.10
            ip -n aws route add default via 2001:db8::10")?;
        let sts = Arc::new(Sts::default());
        let aws = Self {
            metadata: Arc::new(Metadata::new(sts.clone())),
            sts,
        };
        // The runtime's threads must begin on the node's network.
        std::sync::LazyLock::force(&crate::process::RUNTIME);
        thread::scope(|scope| scope.spawn(|| aws.listen(authority)).join())
            .ok()
            .context("a mock panicked")??;
        Ok(aws)
    }

    fn listen(&self, authority: &Authority) -> Result<()> {
        move_into_link_name_space(
            File::open("/run/netns/aws")?.as_fd(),
            Some(LinkNameSpaceType::Network),
        )?;
        for address in [METADATA, METADATA_V6] {
            for port in [address.port(), OTHER_PORT] {
                let metadata = self.metadata.clone();
                http::listen((address.ip(), port).into(), move |stream| {
                    metadata.clone().serve(stream)
                })?;
            }
            let datagrams = std::net::UdpSocket::bind((address.ip(), OTHER_PORT))?;
            thread::spawn(move || {
                let mut text = [0; 64];
                while let Ok((length, from)) = datagrams.recv_from(&mut text) {
                    Mark::note_arrival(&String::from_utf8_lossy(&text[..length]));
                    let _ = datagrams.send_to(NODE_SECRET.as_bytes(), from);
                }
            });
        }
        let (dns, metadata) = (
            std::net::UdpSocket::bind((METADATA.ip(), 53))?,
            self.metadata.clone(),
        );
        thread::spawn(move || {
            let mut query = [0; 512];
            while let Ok((length, from)) = dns.recv_from(&mut query) {
                if *metadata.occupant.lock() == Occupant::Dns {
                    let _ = dns.send_to(&query[..length], from);
                }
            }
        });
        let sts = self.sts.clone();
        http::listen(address(STS)?, move |stream| sts.clone().serve(stream))?;
        let sts = self.sts.clone();
        let tls = authority.issue(&[STS_NAME])?.acceptor()?;
        let secure = move |stream: TcpStream| {
            let sts = sts.clone();
            let handshake = tls.accept(stream);
            async move {
                sts.serve(handshake.await?).await;
                anyhow::Ok(())
            }
        };
        http::listen(format!("{HOST}:443").parse()?, secure.clone())?;
        let sts = self.sts.clone();
        http::listen(address(PROXY)?, move |stream| {
            let (secure, sts) = (secure.clone(), sts.clone());
            async move { secure(tunnel(stream, &sts).await?).await }
        })
    }
}

fn address(url: &str) -> Result<std::net::SocketAddr> {
    Ok(url.trim_start_matches("http://").parse()?)
}

/// A proxy that leads only to STS.
async fn tunnel(stream: TcpStream, sts: &Sts) -> Result<TcpStream> {
    let mut stream = BufReader::new(stream);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await? > 0 {}
    sts.asked_of_proxy.lock().push_str(&head);
    anyhow::ensure!(
        head.starts_with(&format!("CONNECT {STS_NAME}:443 ")),
        "it is not for STS"
    );
    stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    Ok(stream.into_inner())
}
