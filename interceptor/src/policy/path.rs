//! A request's path, normalised once. Decisions are made on the result, and only a path rebuilt
//! from it goes upstream, so the real service cannot read a request differently than we did.

use bytes::Bytes;
use percent_encoding::percent_decode_str;

/// The item that lists a role. Its credentials are below it.
pub const ROLES: &str = "meta-data/iam/security-credentials";
/// Real paths have under 200 bytes.
const LONGEST: usize = 4096;

/// The folders in which a pod may be allowed some items and not others.
const MIXED_FOLDERS: [&str; 11] = [
    "",
    "dynamic",
    "dynamic/fws",
    "dynamic/instance-identity",
    "meta-data",
    "meta-data/events",
    "meta-data/network",
    "meta-data/placement",
    "meta-data/services",
    "meta-data/tags",
    "meta-data/tags/instance",
];

/// Only [`Self::parse`] makes one.
#[derive(Debug, PartialEq, Eq)]
pub struct MetadataPath {
    /// `latest`, `1.0` or a date. Empty for `/`.
    version: String,
    /// What follows the version, with no slash at either end.
    pub item: String,
    pub ends_in_slash: bool,
}

impl MetadataPath {
    /// Takes the path alone: hyper has already split off the scheme, the host and the query.
    pub fn parse(raw: &str) -> Option<Self> {
        let decoded = percent_decode_str(raw.strip_prefix('/').filter(|_| raw.len() <= LONGEST)?)
            .decode_utf8()
            .ok()?;
        // No `%`, `\`, `;`, `?`, `#`, space or control character: nothing that could be decoded again.
        if !decoded
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"/_+=,.@:-".contains(&byte))
        {
            return None;
        }
        let mut segments = Vec::with_capacity(8);
        for segment in decoded.split('/') {
            match segment {
                "" | "." => {}
                ".." => drop(segments.pop()),
                _ if segment.starts_with('.') && segment.bytes().all(|byte| byte == b'.') => {
                    return None;
                }
                _ => segments.push(segment),
            }
        }
        let (version, item) = segments.split_first().unwrap_or((&"", &[]));
        (version.is_empty() || is_version(version)).then(|| Self {
            version: (*version).into(),
            item: item.join("/"),
            ends_in_slash: decoded.ends_with('/'),
        })
    }

    /// Whether it begins with `/latest`.
    pub fn is_latest(&self) -> bool {
        self.version == "latest"
    }

    /// Whether its listing shows a pod only what it may read.
    pub fn is_mixed_folder(&self) -> bool {
        !self.version.is_empty() && MIXED_FOLDERS.contains(&self.item.as_str())
    }

    /// Of a listing, only the names that the pod `may_read`. Any other `body` is left whole.
    pub fn readable_part(&self, body: Bytes, may_read: impl Fn(&Self) -> bool) -> Bytes {
        if !self.is_mixed_folder() {
            return body;
        }
        let folder = self.rebuilt();
        let is_readable = |name: &&str| {
            Self::parse(&format!("{folder}/{name}")).is_some_and(|child| may_read(&child))
        };
        Vec::from_iter(String::from_utf8_lossy(&body).lines().filter(is_readable))
            .join("\n")
            .into()
    }

    /// In its plain spelling, with the version that was asked for.
    pub fn rebuilt(&self) -> String {
        self.under(&self.version)
    }

    /// One spelling for all versions, which keeps the cache small.
    pub fn rebuilt_as_latest(&self) -> String {
        self.under(if self.version.is_empty() {
            ""
        } else {
            "latest"
        })
    }

    fn under(&self, version: &str) -> String {
        let slash = if self.ends_in_slash { "/" } else { "" };
        match (version, self.item.as_str()) {
            ("", _) => "/".into(),
            (_, "") => format!("/{version}{slash}"),
            (_, item) => format!("/{version}/{item}{slash}"),
        }
    }
}

fn is_version(segment: &str) -> bool {
    let fits = |(place, byte): (usize, u8)| {
        if place == 4 || place == 7 {
            byte == b'-'
        } else {
            byte.is_ascii_digit()
        }
    };
    matches!(segment, "latest" | "1.0")
        || segment.len() == 10 && segment.bytes().enumerate().all(fits)
}
