//! Measures the instance's metadata options. EC2's API would tell them, but nodes may not ask it.

use std::{
    io::Read,
    net::{Ipv4Addr, SocketAddrV4},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, ensure};
use hyper::{Method, StatusCode, Uri};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tracing::info;

use super::{MetadataService, TTL_HEADER};
use crate::formats::boot::MetadataOptions;

/// CloudWatch counts each measurement as a call without a token, so they are rare.
const LONGEST_GAP: Duration = Duration::from_hours(1);
const SHORTEST_GAP: Duration = Duration::from_mins(1);
const RETRY: Duration = Duration::from_secs(2);
/// Where an IPv4 header has the time to live.
const TTL_FIELD: usize = 8;
/// More than the socket's buffer holds of other callers' replies.
const MOST_PACKETS: usize = 1024;

/// The instance's options as they were last measured. They can change while it runs.
pub struct InstanceOptions {
    known: watch::Sender<Option<MetadataOptions>>,
    wanted: Notify,
}

impl InstanceOptions {
    /// With what an earlier process has `measured`.
    pub fn new(measured: Option<MetadataOptions>) -> Arc<Self> {
        Arc::new(Self {
            known: watch::Sender::new(measured),
            wanted: Notify::new(),
        })
    }

    /// `None` if the real service has never answered.
    pub fn known(&self) -> Option<MetadataOptions> {
        *self.known.borrow()
    }

    /// Signals each measurement that differs from the last.
    pub fn changes(&self) -> watch::Receiver<Option<MetadataOptions>> {
        self.known.subscribe()
    }

    /// Has them measured again soon, since something rests on them.
    pub fn doubt(&self) {
        self.wanted.notify_one();
    }

    /// Measures once, and tells whether that worked.
    pub async fn refresh(&self, metadata: &MetadataService) -> bool {
        let Ok(options) = metadata.measure_options().await else {
            return false;
        };
        if self.known() != Some(options) {
            info!("{options}");
            self.known.send_replace(Some(options));
        }
        true
    }

    /// Keeps them fresh for ever, after a first try that `has_worked` or not.
    pub async fn follow(&self, metadata: &MetadataService, mut has_worked: bool) {
        loop {
            if has_worked {
                sleep(SHORTEST_GAP).await;
                let _ = timeout(LONGEST_GAP, self.wanted.notified()).await;
            } else {
                sleep(RETRY).await;
            }
            has_worked = self.refresh(metadata).await;
        }
    }
}

impl MetadataService {
    /// Makes one request without a token, and one for a token.
    pub async fn measure_options(&self) -> Result<MetadataOptions> {
        if self.is_made_up() {
            return Ok(MetadataOptions::OFF_EC2);
        }
        let tokenless = self.send(Method::GET, "/latest/meta-data/instance-id", None);
        let status = tokenless.await?.status();
        ensure!(
            [StatusCode::OK, StatusCode::UNAUTHORIZED].contains(&status),
            "the metadata service answered {status}"
        );
        Ok(MetadataOptions {
            requires_tokens: status == StatusCode::UNAUTHORIZED,
            hop_limit: self.hop_limit().await,
            off_ec2: false,
        })
    }

    /// It is the time to live of the packet that carries a token, which only a raw socket shows.
    async fn hop_limit(&self) -> Option<u8> {
        let service: Ipv4Addr = self.endpoint.parse::<Uri>().ok()?.host()?.parse().ok()?;
        let mut copies =
            Socket::new(Domain::IPV4, Type::RAW.nonblocking(), Some(Protocol::TCP)).ok()?;
        copies.connect(&SocketAddrV4::new(service, 0).into()).ok()?;
        let for_a_second = Some((TTL_HEADER, 1.into()));
        let reply = self
            .send(Method::PUT, "/latest/api/token", for_a_second)
            .await
            .ok()?;
        let token = reply.body();
        if !reply.status().is_success() || token.is_empty() {
            return None;
        }
        let mut packet = [0; 2048];
        for _ in 0..MOST_PACKETS {
            let length = copies.read(&mut packet).ok()?;
            if packet[..length]
                .windows(token.len())
                .any(|part| part == token)
            {
                return Some(packet[TTL_FIELD]);
            }
        }
        None
    }
}
