//! IMDSv2 tokens: an expiry and a MAC over it and the pod's UID.
//!
//! Nothing is stored for a token, so no pod can fill a table, and any agent with the node's key
//! accepts it. The format must last: an SDK keeps its token for up to six hours, through upgrades.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use ring::hmac;

use crate::support::clock;

const PREFIX: &str = "interceptor1-";

/// Issues and checks tokens with the node's key.
pub struct Tokens(hmac::Key);

/// What a presented token is worth.
#[derive(Debug, PartialEq, Eq)]
pub enum Token {
    Valid,
    /// Ours by its look, but expired, altered or another pod's.
    Invalid,
    /// The real service's, perhaps.
    Foreign,
}

impl Tokens {
    /// Every agent on the node must have the same `key`.
    pub fn new(key: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, key))
    }

    /// `pod` is the UID in the caller's cgroup.
    pub fn issue(&self, pod: &str, seconds: u32) -> String {
        let expiry = (clock::now().as_millisecond() + i64::from(seconds) * 1000).to_be_bytes();
        let mac = hmac::sign(&self.0, &[&expiry, pod.as_bytes()].concat());
        PREFIX.to_owned() + &URL_SAFE_NO_PAD.encode([&expiry, mac.as_ref()].concat())
    }

    /// Only the pod that it was issued to passes.
    pub fn check(&self, token: &[u8], pod: &str) -> Token {
        let Some(encoded) = token.strip_prefix(PREFIX.as_bytes()) else {
            return Token::Foreign;
        };
        let decoded = URL_SAFE_NO_PAD.decode(encoded).unwrap_or_default();
        let valid = decoded.split_first_chunk().is_some_and(|(expiry, mac)| {
            i64::from_be_bytes(*expiry) > clock::now().as_millisecond()
                && hmac::verify(&self.0, &[expiry, pod.as_bytes()].concat(), mac).is_ok()
        });
        if valid { Token::Valid } else { Token::Invalid }
    }
}
