//! The agent's end of the ring by which the hooks show what goes past it.

use std::{io, mem::offset_of};

use aya::maps::{MapData, RingBuf};
use interceptor_ebpf::Sighting as Record;

use super::{CgroupId, Readable};

/// More than any client of the metadata service sends.
const MOST_HEADERS: usize = 32;

/// What was seen of one cgroup.
#[derive(Debug, PartialEq)]
pub enum Sighting {
    Request {
        cgroup: CgroupId,
        path: String,
        token: TokenUse,
    },
    /// The guard dropped a packet from outside any pod.
    Blocked(CgroupId),
}

/// Whether a request asked for an IMDSv2 token or had one. The token itself is never read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TokenUse {
    With,
    Without,
    /// Its headers did not end in the first packet.
    Unknown,
}

/// This agent's own ring. Only hooks that it has attached write there.
pub struct Sightings {
    ring: RingBuf<MapData>,
}

impl Sightings {
    pub(super) fn new(ring: RingBuf<MapData>) -> Self {
        Self { ring }
    }

    /// Calls `take` with each, for the life of the process.
    pub async fn follow(mut self, mut take: impl FnMut(Sighting)) -> io::Result<()> {
        let written = Readable::new(&self.ring)?;
        loop {
            // The record is let go first, so that the kernel has its place back.
            match self.ring.next().map(|record| read(&record)) {
                Some(sighting) => sighting.into_iter().for_each(&mut take),
                None => written.wait().await?,
            }
            tokio::task::consume_budget().await;
        }
    }
}

/// `None` for a packet that begins no request.
fn read(record: &[u8]) -> Option<Sighting> {
    let word = |offset: usize| Some(u64::from_ne_bytes(*record.get(offset..)?.first_chunk()?));
    let cgroup = word(offset_of!(Record, cgroup))?;
    let start = match word(offset_of!(Record, length))? {
        0 => return Some(Sighting::Blocked(cgroup)),
        length => record
            .get(offset_of!(Record, start)..)?
            .get(..length as usize)?,
    };
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let is_whole = request
        .parse(start)
        .is_ok_and(|status| status.is_complete());
    let target: hyper::Uri = request
        .path
        .filter(|_| request.version.is_some())?
        .parse()
        .ok()?;
    let has_token = request
        .headers
        .iter()
        .any(|header| header.name.eq_ignore_ascii_case("x-aws-ec2-metadata-token"));
    let token = match request.method {
        Some("PUT") => TokenUse::With,
        _ if has_token => TokenUse::With,
        _ if is_whole => TokenUse::Without,
        _ => TokenUse::Unknown,
    };
    Some(Sighting::Request {
        cgroup,
        path: target.path().into(),
        token,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_path_and_the_use_of_a_token_are_read() {
        let seen = |start: &str| {
            read(
                &[
                    &7u64.to_ne_bytes()[..],
                    &(start.len() as u64).to_ne_bytes(),
                    start.as_bytes(),
                    b"stale",
                ]
                .concat(),
            )
        };
        for (start, token) in [
            (
                "GET /latest/a?b HTTP/1.1\r\nHost: c\r\n\r\n",
                TokenUse::Without,
            ),
            (
                "GET http://169.254.169.254/latest/a HTTP/1.1\r\nX-AWS-ec2-metadata-token: t\r\nMore",
                TokenUse::With,
            ),
            ("PUT /latest/a HTTP/1.0\r\n\r\n", TokenUse::With),
            (
                "GET /latest/a HTTP/1.1\r\nUser-Agent: lo",
                TokenUse::Unknown,
            ),
        ] {
            assert_eq!(
                seen(start),
                Some(Sighting::Request {
                    cgroup: 7,
                    path: "/latest/a".into(),
                    token
                })
            );
        }
        assert_eq!(seen(""), Some(Sighting::Blocked(7)));
        assert_eq!(seen("X-aws-ec2-metadata-token: t\r\n\r\n"), None);
        assert_eq!(seen("rest /of-a-token\r\n"), None);
    }
}
