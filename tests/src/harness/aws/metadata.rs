//! The mock of the real metadata service. It reads paths as loosely as it can, so that a spelling
//! that slips past the agent does find a secret.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use bytes::Bytes;
use hyper::{Method, Request};
use interceptor_tests::client::{NODE_ROLE, NODE_SECRET, TOKEN, TTL};
use parking_lot::Mutex;
use serde_json::json;
use tokio::net::TcpStream;

use super::{ACCOUNT, REGION, Sts};
use crate::http::{self, Reply, header, reply};

const REAL_TOKEN: &str = "token-of-the-real-service";
const INSTANCE: &str = "i-0123456789abcdef0";
const SECRETS: [&str; 6] = [
    "user-data",
    "identity-credentials",
    "managed-ssh-keys",
    "pkcs7",
    "signature",
    "rsa2048",
];

/// One mock for every node.
pub struct Metadata {
    sts: Arc<Sts>,
    pub down: AtomicBool,
    /// The target of each request, as it arrived.
    pub asked: Mutex<Vec<String>>,
}

impl Metadata {
    /// The node's credentials come from `sts`.
    pub(super) fn new(sts: Arc<Sts>) -> Self {
        Self {
            sts,
            down: false.into(),
            asked: Mutex::default(),
        }
    }

    /// Answers one connection.
    pub(super) async fn serve(self: Arc<Self>, stream: TcpStream) {
        http::serve(stream, |request| {
            std::future::ready((!self.down.load(Relaxed)).then(|| self.respond(&request)))
        })
        .await;
    }

    /// Even while it is down, for the old agent's stand-in.
    pub fn respond(&self, request: &Request<Bytes>) -> Reply {
        self.asked.lock().push(request.uri().to_string());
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
        if header(request, TOKEN).is_some_and(|token| token != REAL_TOKEN) {
            return reply(401, "");
        }
        let decoded = |text: &str| {
            percent_encoding::percent_decode_str(text)
                .decode_utf8_lossy()
                .to_lowercase()
        };
        let target = decoded(&decoded(&request.uri().to_string()));
        if SECRETS.iter().any(|secret| target.contains(secret)) {
            return reply(200, NODE_SECRET);
        }
        let segments: Vec<_> = target
            .split('/')
            .filter(|segment| !segment.is_empty())
            .skip(1)
            .collect();
        self.item(&segments.join("/"))
            .map_or_else(|| reply(404, ""), |body| reply(200, body))
    }

    fn item(&self, item: &str) -> Option<String> {
        let zone = format!("{REGION}a");
        Some(match item {
            "" => "dynamic\nmeta-data\nuser-data".into(),
            "meta-data" => "iam/\ninstance-id\nplacement/".into(),
            "meta-data/instance-id" => INSTANCE.into(),
            "meta-data/instance-type" => "m7g.large".into(),
            "meta-data/local-ipv4" => "192.0.2.10".into(),
            "meta-data/hostname" => "node1.internal".into(),
            "meta-data/tags/instance/team" => "shop".into(),
            "meta-data/placement/region" => REGION.into(),
            "meta-data/placement/availability-zone" => zone,
            "meta-data/iam/security-credentials" => NODE_ROLE.into(),
            "meta-data/iam/info" => json!({
                "Code": "Success",
                "InstanceProfileArn": format!("arn:aws:iam::{ACCOUNT}:instance-profile/{NODE_ROLE}"),
            })
            .to_string(),
            "dynamic/instance-identity/document" => {
                json!({"accountId": ACCOUNT, "region": REGION, "availabilityZone": zone, "instanceId": INSTANCE}).to_string()
            }
            _ if item.contains("security-credentials") => self.sts.document(NODE_ROLE, INSTANCE),
            _ => return None,
        })
    }
}
