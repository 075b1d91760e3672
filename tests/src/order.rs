//! What the harness can have a probe do. Each order is one line of JSON on a Unix socket, so it
//! needs neither the pod's network nor the API server.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::client::{Credentials, Dial};

/// What a probe answers. A failure crosses the socket as its message.
pub type Outcome<T> = Result<T, String>;

/// Each is answered with one [`Outcome`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Ping,
    /// The outcome of the fetch that was the probe's first instruction.
    First,
    Fetch(Dial),
    Send(Dial, String),
    Datagram(SocketAddr, String),
    /// Opens this many connections and keeps them.
    Open(Dial, usize),
    /// Sends a request on the newest connection that was kept.
    Resume(String),
    /// Sends these bytes on each kept connection that is still open.
    Drip(String),
    /// Closes the kept connections.
    HangUp,
    /// Asks for the node's secret by UDP through a packet socket, which no cgroup hook sees.
    Frame(Frame),
    /// Binds a port, and never answers on it.
    Squat(SocketAddr),
    /// Begins to fetch in the background.
    Repeat(Repeat),
    /// Waits for the fetches to end, or ends them.
    Tally {
        stop: bool,
    },
    Run(Vec<String>),
    /// Times traffic that has nothing to do with metadata.
    Traffic(Traffic, Peer),
}

/// A hand-made Ethernet frame with a datagram for the metadata address.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Frame {
    /// The index of the interface to send it on.
    pub interface: i32,
    pub gateway: [u8; 6],
    pub from: std::net::Ipv4Addr,
    pub to: std::net::SocketAddrV4,
    /// How many VLAN tags hide the IP header. VLAN 0 is the untagged network.
    pub tags: usize,
}

/// Fetches to make in the background.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Repeat {
    pub dial: Dial,
    pub count: usize,
    pub pause: Duration,
    /// When to begin, so that many pods can begin at once.
    pub at: Option<jiff::Timestamp>,
}

/// A kind of load that has nothing to do with metadata.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Traffic {
    Connects,
    SmallRequests,
    Bulk,
}

/// Where the other end of that load is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    /// The file of its network namespace.
    pub netns: PathBuf,
    pub address: std::net::Ipv4Addr,
}

/// What many fetches brought.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub roles: BTreeMap<String, usize>,
    pub sessions: BTreeMap<String, usize>,
    pub errors: BTreeMap<String, usize>,
    /// Credentials that had expired when they arrived.
    pub expired: usize,
    pub micros: Vec<u64>,
}

impl Tally {
    /// Counts one.
    pub fn record(&mut self, outcome: Result<Credentials>) {
        match outcome {
            Ok(credentials) => {
                self.expired += usize::from(credentials.expires < jiff::Timestamp::now());
                self.micros.push(credentials.took.as_micros() as u64);
                *self.roles.entry(credentials.role).or_default() += 1;
                *self.sessions.entry(credentials.session).or_default() += 1;
            }
            Err(error) => *self.errors.entry(format!("{error:#}")).or_default() += 1,
        }
    }

    /// How many brought nothing.
    pub fn failed(&self) -> usize {
        self.errors.values().sum()
    }

    /// How many brought another role.
    pub fn other_than(&self, role: &str) -> usize {
        self.roles
            .iter()
            .filter(|(got, _)| *got != role)
            .map(|(_, count)| count)
            .sum()
    }

    /// Every fetch worked, and gave valid credentials of `role`.
    pub fn ensure_all(&self, role: &str) -> Result<()> {
        let Self {
            roles,
            errors,
            expired,
            ..
        } = self;
        anyhow::ensure!(
            roles.keys().eq([role]) && errors.is_empty() && *expired == 0,
            "wanted only {role}, and got {roles:?} ({expired} expired), with the errors {errors:?}"
        );
        Ok(())
    }
}
