//! Which of the node's metadata a pod may read. The tree grows without notice, so whatever is not
//! listed is blocked.

use clap::ValueEnum;
use regex_lite::Regex;
use wildmatch::WildMatch;

use super::path::MetadataPath;

/// Facts that cannot change while the instance runs, so they are asked for once.
const LASTING: &[&str] = &[
    "dynamic/instance-identity/document",
    "meta-data/ami-id",
    "meta-data/instance-id",
    "meta-data/instance-life-cycle",
    "meta-data/instance-type",
    "meta-data/local-ipv4",
    "meta-data/placement/availability-zone",
    "meta-data/placement/availability-zone-id",
    "meta-data/placement/region",
    "meta-data/services/domain",
    "meta-data/services/partition",
];

const LISTINGS: &[&str] = &["", "dynamic", "dynamic/instance-identity", "meta-data"];

/// Items of `meta-data`, each with everything below it.
const HARMLESS: &[&str] = &[
    "ami-launch-index",
    "ami-manifest-path",
    "ancestor-ami-ids",
    "autoscaling",
    "block-device-mapping",
    "events",
    "hostname",
    "instance-action",
    "ipv6",
    "kernel-id",
    "local-hostname",
    "mac",
    "metrics",
    "network",
    "outpost-arn",
    "placement",
    "product-codes",
    "profile",
    "public-hostname",
    "public-ipv4",
    "ramdisk-id",
    "reservation-id",
    "security-groups",
    "services",
    "spot",
    "system",
];

/// What exposes the node. No pattern opens these: each must be named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum NodeSecret {
    UserData,
    /// pkcs7, signature and rsa2048, which prove "I am this instance"
    IdentitySignatures,
    /// The keys that Instance Connect and Systems Manager use
    IdentityCredentials,
    ManagedSshKeys,
}

/// The administrator's choice of what pods may read.
#[derive(Clone)]
pub struct AllowList {
    pub built_in: bool,
    pub globs: Vec<WildMatch>,
    pub expression: Option<Regex>,
    pub secrets: Vec<NodeSecret>,
}

impl AllowList {
    /// Just these patterns, as people type them, and these secrets.
    pub fn of(globs: &[String], secrets: Vec<NodeSecret>) -> Self {
        let glob = |typed: &String| WildMatch::new(typed.trim().trim_matches('/'));
        Self {
            built_in: false,
            globs: globs.iter().map(glob).collect(),
            expression: None,
            secrets,
        }
    }

    /// Its patterns and its secrets, as people type them.
    pub fn items(&self) -> impl Iterator<Item = String> {
        self.globs
            .iter()
            .map(ToString::to_string)
            .chain(self.secret_names())
    }

    /// As people type them.
    pub fn secret_names(&self) -> impl Iterator<Item = String> {
        let name = |secret: &NodeSecret| Some(secret.to_possible_value()?.get_name().into());
        self.secrets.iter().filter_map(name)
    }

    /// A client that walks the tree must be able to reach what it was granted.
    fn has_pattern_below(&self, folder: &str) -> bool {
        let start = format!("{folder}/");
        self.globs
            .iter()
            .any(|glob| glob.to_string().starts_with(&start))
    }

    /// The path to ask the real service for, if the pod may read it.
    pub fn upstream_path(&self, path: &MetadataPath) -> Option<String> {
        // Whether the real service minds case is not documented, so a secret is one in any case.
        let lower = path.item.to_ascii_lowercase();
        if lower.starts_with("meta-data/iam") || lower.starts_with("api") {
            return None;
        }
        let allowed = match secret(&lower) {
            Some(secret) => self.secrets.contains(&secret),
            None => {
                self.built_in && is_harmless(&path.item)
                    || self.globs.iter().any(|glob| glob.matches(&path.item))
                    || path.is_mixed_folder() && self.has_pattern_below(&path.item)
                    || self
                        .expression
                        .as_ref()
                        .is_some_and(|expression| expression.is_match(&path.rebuilt()))
            }
        };
        let lasting = || format!("/latest/{}", path.item);
        allowed.then(|| {
            if LASTING.contains(&path.item.as_str()) {
                lasting()
            } else {
                path.rebuilt_as_latest()
            }
        })
    }
}

/// Whether an answer for this path may be kept for good.
pub fn is_lasting(upstream_path: &str) -> bool {
    upstream_path
        .strip_prefix("/latest/")
        .is_some_and(|item| LASTING.contains(&item))
}

fn is_harmless(item: &str) -> bool {
    let top = item
        .strip_prefix("meta-data/")
        .and_then(|rest| rest.split('/').next());
    LASTING.contains(&item)
        || LISTINGS.contains(&item)
        || top.is_some_and(|top| HARMLESS.contains(&top))
}

/// The secret that an item in lower case is, or is a part of.
pub fn secret(item: &str) -> Option<NodeSecret> {
    let public = [
        "dynamic/instance-identity",
        "dynamic/instance-identity/document",
    ]
    .contains(&item);
    [
        ("user-data", NodeSecret::UserData),
        ("dynamic/instance-identity", NodeSecret::IdentitySignatures),
        (
            "meta-data/identity-credentials",
            NodeSecret::IdentityCredentials,
        ),
        ("meta-data/managed-ssh-keys", NodeSecret::ManagedSshKeys),
    ]
    .into_iter()
    .find_map(|(start, secret)| (item.starts_with(start) && !public).then_some(secret))
}
