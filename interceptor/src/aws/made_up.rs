//! Off EC2: an instance that has just what SDKs need to find their region. Nothing in it is signed.

use std::collections::BTreeSet;

use bytes::Bytes;
use hyper::{Method, Response, StatusCode};
use parking_lot::Mutex;
use serde_json::json;

use crate::{
    model::Base,
    policy::{MetadataPath, digest},
};

/// The digits after `i-`.
const ID_DIGITS: usize = 17;
const NOT_FOUND: &str = "<html><head><title>404 - Not Found</title></head><body><h1>404 - Not Found</h1></body></html>\n";

/// It answers in the real service's place.
pub struct MadeUpInstance {
    region: String,
    id: String,
    address: Option<String>,
    /// That of Interceptor's own credentials.
    pub(super) account: Mutex<Option<Base>>,
}

impl MadeUpInstance {
    /// For the `node` of this name, at this `address`.
    pub fn new(region: &str, node: &str, address: Option<String>) -> Self {
        Self {
            region: region.into(),
            id: format!("i-{}", &digest(node.as_bytes())[..ID_DIGITS]),
            address,
            account: Mutex::default(),
        }
    }

    /// It gives no token and accepts none, so the only ones that count are the agent's.
    pub(super) fn answer(&self, method: &Method, path: &str, has_token: bool) -> Response<Bytes> {
        let item = MetadataPath::parse(path).map(|path| path.item);
        let (status, body) = match item.and_then(|item| self.read(&item)) {
            _ if method == Method::PUT => (StatusCode::FORBIDDEN, String::new()),
            _ if has_token => (StatusCode::UNAUTHORIZED, String::new()),
            Some(Some(body)) => (StatusCode::OK, body),
            Some(None) => (StatusCode::SERVICE_UNAVAILABLE, String::new()),
            None => (StatusCode::NOT_FOUND, NOT_FOUND.into()),
        };
        let mut reply = Response::new(body.into());
        *reply.status_mut() = status;
        reply
    }

    /// The inner `None` is for an item that names the account, while that is not known.
    fn read(&self, item: &str) -> Option<Option<String>> {
        let items = self.items();
        if let Some((_, body)) = items.iter().find(|(path, _)| *path == item) {
            return Some(body.clone());
        }
        let below = items.iter().filter_map(|(path, _)| match item {
            "" => Some(*path),
            folder => path.strip_prefix(folder)?.strip_prefix('/'),
        });
        let names: BTreeSet<_> = below
            .filter_map(|rest| rest.split_inclusive('/').next())
            .collect();
        (!names.is_empty()).then(|| Some(Vec::from_iter(names).join("\n")))
    }

    fn items(&self) -> [(&'static str, Option<String>); 5] {
        // botocore takes the region from the zone, less its last letter.
        let zone = format!("{}a", self.region);
        let document = |account: &Base| {
            let fields = json!({
                "accountId": account.account_id(),
                "availabilityZone": zone,
                "instanceId": self.id,
                "privateIp": self.address,
                "region": self.region,
                "version": "2017-09-30",
            });
            // Scripts read it with `grep` and `cut`, and EC2 has a space on both sides of the colon.
            format!("{fields:#}").replace("\": ", "\" : ")
        };
        let info = |account: &Base| {
            let profile = account
                .as_str()
                .replacen(":role/", ":instance-profile/interceptor", 1);
            json!({"Code": "Success", "InstanceProfileArn": profile}).to_string()
        };
        let account = self.account.lock().clone();
        let account = account.as_ref();
        [
            ("dynamic/instance-identity/document", account.map(document)),
            ("meta-data/iam/info", account.map(info)),
            ("meta-data/instance-id", Some(self.id.clone())),
            ("meta-data/placement/availability-zone", Some(zone.clone())),
            ("meta-data/placement/region", Some(self.region.clone())),
        ]
    }
}
