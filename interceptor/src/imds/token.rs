//! IMDSv2 tokens: an expiry and a MAC over it and the pod's UID.
//!
//! Nothing is stored for a token, so no pod can fill a table, and any agent with the node's key
//! accepts it. The format must last: an SDK keeps its token for up to six hours, through upgrades.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use ring::hmac;
use subtle::ConstantTimeEq;

use crate::support::clock;

const PREFIX: &str = "interceptor1-";
/// With the prefix and the expiry, these make EC2's 56 characters. AWS's C runtime holds only 64.
const MAC_BYTES: usize = 24;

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
        let mac = self.mac(expiry, pod);
        PREFIX.to_owned() + &URL_SAFE_NO_PAD.encode([&expiry, &mac.as_ref()[..MAC_BYTES]].concat())
    }

    /// Only the pod that it was issued to passes.
    pub fn check(&self, token: &[u8], pod: &str) -> Token {
        let Some(encoded) = token.strip_prefix(PREFIX.as_bytes()) else {
            return Token::Foreign;
        };
        let decoded = URL_SAFE_NO_PAD.decode(encoded).unwrap_or_default();
        let valid = decoded.split_first_chunk().is_some_and(|(&expiry, shown)| {
            let mac = self.mac(expiry, pod);
            let begins_mac = mac
                .as_ref()
                .get(..shown.len())
                .is_some_and(|start| start.ct_eq(shown).into());
            i64::from_be_bytes(expiry) > clock::now().as_millisecond()
                && shown.len() >= MAC_BYTES
                && begins_mac
        });
        if valid { Token::Valid } else { Token::Invalid }
    }

    fn mac(&self, expiry: [u8; 8], pod: &str) -> hmac::Tag {
        hmac::sign(&self.0, &[&expiry, pod.as_bytes()].concat())
    }
}
