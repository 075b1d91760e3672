//! The mock of the real metadata service. It reads paths as loosely as it can, so that a spelling
//! that slips past the agent does find a secret.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
};
use std::{collections::BTreeSet, net::IpAddr, os::fd::AsFd, time::Duration};

use bytes::Bytes;
use hyper::{Method, Request};
use interceptor_tests::client::{NODE_ROLE, NODE_SECRET, TOKEN, TTL};
use parking_lot::Mutex;
use serde_json::json;
use tokio::net::TcpStream;

use super::{ACCOUNT, Instance, Mark, REGION, Sts};
use crate::http::{self, Reply, header, reply};

/// As long as EC2's.
const REAL_TOKEN: &str = "token-of-the-real-service-000000000000000000000000000000";
/// Far enough for every pod.
const USUAL_HOP_LIMIT: u32 = 64;
const SECRETS: [&str; 6] = [
    "user-data",
    "identity-credentials",
    "managed-ssh-keys",
    "pkcs7",
    "signature",
    "rsa2048",
];

/// What has the metadata address.
#[derive(Clone, Copy, PartialEq)]
pub enum Occupant {
    Ec2,
    Google,
    OpenStack,
    /// Nothing answers HTTP.
    Dns,
}

/// One mock for every node.
pub struct Metadata {
    sts: Arc<Sts>,
    pub down: AtomicBool,
    pub occupant: Mutex<Occupant>,
    /// The role of the instance's profile, if it has one.
    pub role: Mutex<Option<&'static str>>,
    /// Each connection waits so long.
    pub delay: Mutex<Duration>,
    requires_tokens: AtomicBool,
    hop_limit: AtomicU32,
    /// The target of each request, as it arrived.
    pub asked: Mutex<Vec<String>>,
}

impl Metadata {
    /// The node's credentials come from `sts`.
    pub(super) fn new(sts: Arc<Sts>) -> Self {
        Self {
            sts,
            down: false.into(),
            occupant: Occupant::Ec2.into(),
            role: Some(NODE_ROLE).into(),
            delay: Mutex::default(),
            requires_tokens: false.into(),
            hop_limit: USUAL_HOP_LIMIT.into(),
            asked: Mutex::default(),
        }
    }

    /// As `HttpTokens=required` does, with this `HttpPutResponseHopLimit`.
    pub fn require_tokens(&self, hop_limit: u32) {
        self.requires_tokens.store(true, Relaxed);
        self.hop_limit.store(hop_limit, Relaxed);
    }

    /// Answers one connection.
    pub(super) async fn serve(self: Arc<Self>, stream: TcpStream) -> std::io::Result<()> {
        let from = stream.peer_addr()?.ip();
        let socket = std::net::TcpStream::from(stream.as_fd().try_clone_to_owned()?);
        let delay = *self.delay.lock();
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        http::serve(stream, |request| {
            if request.method() == Method::PUT {
                let _not_for_ipv6 = socket.set_ttl(self.hop_limit.load(Relaxed));
            }
            std::future::ready(match *self.occupant.lock() {
                Occupant::Ec2 => (!self.down.load(Relaxed)).then(|| self.respond(from, &request)),
                Occupant::Google => Some(reply(403, "Missing Metadata-Flavor:Google header.")),
                Occupant::OpenStack => Some(reply(200, "i-0000002a")),
                Occupant::Dns => None,
            })
        })
        .await;
        Ok(())
    }

    /// Even while it is down, for the old agent's stand-in.
    pub fn respond(&self, from: IpAddr, request: &Request<Bytes>) -> Reply {
        self.asked.lock().push(request.uri().to_string());
        request
            .uri()
            .query()
            .inspect(|mark| Mark::note_arrival(mark));
        if request.method() == Method::PUT {
            let Some(ttl) = request.headers().get(TTL) else {
                return reply(400, "");
            };
            let mut reply = reply(200, REAL_TOKEN);
            reply
                .headers_mut()
                .insert("x-aws-ec2-metadata-token-ttl-seconds", ttl.clone());
            return reply;
        }
        let is_refused = match header(request, TOKEN) {
            Some(token) => token != REAL_TOKEN,
            None => self.requires_tokens.load(Relaxed),
        };
        if is_refused {
            return reply(401, "");
        }
        let decoded = |text: &str| {
            percent_encoding::percent_decode_str(text)
                .decode_utf8_lossy()
                .to_lowercase()
        };
        let target = decoded(&decoded(&request.uri().to_string()));
        let segments = target.split('/').filter(|segment| !segment.is_empty());
        let segments: Vec<_> = segments.collect();
        let body = match segments.split_first() {
            _ if SECRETS.iter().any(|secret| target.contains(secret)) => Some(NODE_SECRET.into()),
            None => Some("1.0\n2021-03-23\nlatest".into()),
            Some((_version, item)) => self.item(Instance::of_caller(from), &item.join("/")),
        };
        body.map_or_else(|| reply(404, ""), |body| reply(200, body))
    }

    fn item(&self, instance: &Instance, item: &str) -> Option<String> {
        if item == "meta-data/iam/security-credentials" {
            return self.role.lock().map(Into::into);
        }
        if item.contains("security-credentials") {
            return Some(self.sts.document(NODE_ROLE, instance.id));
        }
        let items = items(instance);
        let found = items.iter().find(|(path, _)| *path == item);
        found
            .map(|(_, body)| body.clone())
            .or_else(|| listing(&items, item))
    }
}

/// The whole tree. Listings are made from it, so every name that is listed answers.
fn items(instance: &Instance) -> Vec<(&'static str, String)> {
    let zone = format!("{REGION}a");
    let profile = format!("arn:aws:iam::{ACCOUNT}:instance-profile/{NODE_ROLE}");
    let info = json!({"Code": "Success", "InstanceProfileArn": profile});
    let document = json!({
        "accountId": ACCOUNT, "region": REGION, "availabilityZone": zone, "instanceId": instance.id,
    });
    vec![
        ("dynamic/instance-identity/document", document.to_string()),
        ("dynamic/instance-identity/pkcs7", NODE_SECRET.into()),
        ("meta-data/hostname", format!("{}.internal", instance.name)),
        ("meta-data/iam/info", info.to_string()),
        (
            "meta-data/iam/security-credentials/node",
            NODE_SECRET.into(),
        ),
        ("meta-data/instance-id", instance.id.into()),
        ("meta-data/instance-type", "m7g.large".into()),
        ("meta-data/local-ipv4", instance.address.into()),
        (
            "meta-data/outpost-arn",
            format!("arn:aws:outposts:{REGION}:{ACCOUNT}:outpost/op-0"),
        ),
        ("meta-data/placement/availability-zone", zone),
        ("meta-data/placement/region", REGION.into()),
        ("meta-data/tags/instance/team", "shop".into()),
        ("user-data", NODE_SECRET.into()),
    ]
}

/// The names directly below `folder`, with a slash after each that is a folder itself.
fn listing(items: &[(&str, String)], folder: &str) -> Option<String> {
    let prefix = if folder.is_empty() {
        String::new()
    } else {
        format!("{folder}/")
    };
    let below = items
        .iter()
        .filter_map(|(path, _)| path.strip_prefix(&prefix));
    let names: BTreeSet<_> = below
        .filter_map(|rest| rest.split_inclusive('/').next())
        .collect();
    (!names.is_empty()).then(|| Vec::from_iter(names).join("\n"))
}
