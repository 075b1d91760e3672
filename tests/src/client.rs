//! A metadata client that sends exactly the bytes that it is given, and never retries.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

const V4: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);
/// Inside the seal, these three lead to the mock.
pub const METADATA: SocketAddr = SocketAddr::new(IpAddr::V4(V4), 80);
/// As Java dials it.
pub const METADATA_MAPPED: SocketAddr = SocketAddr::new(IpAddr::V6(V4.to_ipv6_mapped()), 80);
/// The IPv6 endpoint.
pub const METADATA_V6: SocketAddr = SocketAddr::new(
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    80,
);

/// Lists the role. Its credentials are below it.
pub const ROLES: &str = "/latest/meta-data/iam/security-credentials/";
/// The header that presents an IMDSv2 token.
pub const TOKEN: &str = "X-aws-ec2-metadata-token";
/// The header that asks for one.
pub const TTL: &str = "X-aws-ec2-metadata-token-ttl-seconds";
/// It is part of every secret of the mock metadata service.
pub const NODE_SECRET: &str = "NODE-SECRET";
/// What [`Credentials::role`] is for the node's own credentials.
pub const NODE_ROLE: &str = "node";

/// Twice as long as the agent holds a call. A patient dial waits longer.
const ANSWER: Duration = Duration::from_secs(8);

/// How to connect.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Dial {
    pub to: SocketAddr,
    pub from: Option<SocketAddr>,
    pub timeout: Duration,
}

/// A whole HTTP response.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reply {
    pub status: u16,
    /// With names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

/// What a fetch brought.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Credentials {
    /// The role that STS issued them for, whatever the listing said.
    pub role: String,
    pub session: String,
    pub key: String,
    pub expires: jiff::Timestamp,
    pub took: Duration,
}

/// The text of a request, with the path exactly as it is given.
pub fn request(method: &str, path: &str, headers: &[(&str, &str)]) -> String {
    let headers: String = headers
        .iter()
        .map(|(name, value)| format!("{name}: {value}\r\n"))
        .collect();
    format!(
        "{method} {path} HTTP/1.1\r\nHost: 169.254.169.254\r\nConnection: close\r\n{headers}\r\n"
    )
}

/// For the longest life, as SDKs ask.
pub fn token_request() -> String {
    request(
        "PUT",
        "/latest/api/token",
        &[(TTL, "21600"), ("Content-Length", "0")],
    )
}

impl Default for Dial {
    fn default() -> Self {
        Self::to(METADATA)
    }
}

impl Dial {
    /// From any local address, with time to spare.
    pub fn to(to: SocketAddr) -> Self {
        Self {
            to,
            from: None,
            timeout: Duration::from_secs(5),
        }
    }

    /// With the dial timeout of Go's SDK, the shortest of all.
    pub fn impatient(self) -> Self {
        Self {
            timeout: Duration::from_millis(250),
            ..self
        }
    }

    /// With time for a hung agent to be replaced.
    pub fn patient(self) -> Self {
        Self {
            timeout: Duration::from_secs(20),
            ..self
        }
    }

    /// Connects, and sends nothing.
    pub fn open(&self) -> Result<TcpStream> {
        let socket = Socket::new(Domain::for_address(self.to), Type::STREAM, None)?;
        if let Some(from) = self.from {
            socket.set_reuse_address(true)?;
            socket.bind(&from.into())?;
        }
        socket
            .connect_timeout(&self.to.into(), self.timeout)
            .context("dialling")?;
        socket.set_read_timeout(Some(ANSWER.max(self.timeout)))?;
        Ok(socket.into())
    }

    /// On a connection of its own.
    pub fn send(&self, request: &str) -> Result<Reply> {
        exchange(self.open()?, request)
    }

    /// Token, list and credentials, each on a new connection, as SDKs do.
    pub fn fetch(&self) -> Result<Credentials> {
        let began = Instant::now();
        let token = self.send(&token_request())?.text()?;
        let get = |path: &str| self.send(&request("GET", path, &[(TOKEN, &token)]))?.text();
        let document = get(&format!("{ROLES}{}", get(ROLES)?))?;
        Credentials::read(&document, began.elapsed())
    }
}

/// Sends a request, and reads until the server closes.
pub fn exchange(mut stream: TcpStream, request: &str) -> Result<Reply> {
    stream.write_all(request.as_bytes()).context("sending")?;
    let mut bytes = Vec::with_capacity(2048);
    // A server that refuses a request may reset the connection after its reply.
    if let Err(error) = stream.read_to_end(&mut bytes) {
        ensure!(!bytes.is_empty(), "reading: {error}");
    }
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut head = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(length) = head.parse(&bytes)? else {
        anyhow::bail!("no reply")
    };
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ok(Reply {
        status: head.code.unwrap_or_default(),
        headers: head
            .headers
            .iter()
            .map(|header| (header.name.to_lowercase(), text(header.value)))
            .collect(),
        body: text(&bytes[length..]),
    })
}

impl Reply {
    /// What the agent gave as the cause of a failure.
    pub fn reason(&self) -> &str {
        self.headers
            .get("x-interceptor-reason")
            .map_or("", String::as_str)
    }

    /// The body of a 200.
    pub fn text(self) -> Result<String> {
        let why = if self.reason().is_empty() {
            self.body.trim()
        } else {
            self.reason()
        };
        ensure!(self.status == 200, "{}: {why}", self.status);
        Ok(self.body)
    }
}

impl Credentials {
    /// The fake STS writes `MARK/ROLE/SESSION/...` into each token.
    pub fn read(document: &str, took: Duration) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Document {
            access_key_id: String,
            token: String,
            expiration: jiff::Timestamp,
        }
        let document: Document =
            serde_json::from_str(document).context("reading the credentials")?;
        let part = |index| {
            document
                .token
                .split('/')
                .nth(index)
                .unwrap_or_default()
                .to_owned()
        };
        Ok(Self {
            role: part(1),
            session: part(2),
            key: document.access_key_id,
            expires: document.expiration,
            took,
        })
    }
}
