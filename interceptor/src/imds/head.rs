//! Waits for a request's line and headers. hyper would hold 24 KiB for each client that is slow to send them.

use std::io;

use memchr::memmem;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::support::http::HEADER_BYTES;

/// Room for any SDK's request.
const FIRST_BYTES: usize = 1024;
/// A blank line, in either spelling.
const ENDINGS: [&[u8]; 2] = [b"\n\r\n", b"\n\n"];
/// Of an ending, this much may have come with the read before.
const OVERLAP: usize = 2;

/// Reads until there is enough to answer or to refuse. `on_growth` is told the length after each read.
pub async fn read(
    stream: &mut (impl AsyncRead + Unpin),
    mut on_growth: impl FnMut(usize),
) -> io::Result<Vec<u8>> {
    let mut head = Vec::with_capacity(FIRST_BYTES);
    loop {
        let is_first = head.is_empty();
        let unsearched = head.len().saturating_sub(OVERLAP);
        let is_closed = stream.read_buf(&mut head).await? == 0;
        on_growth(head.len());
        let has = |ending: &&[u8]| memmem::find(&head[unsearched..], ending).is_some();
        if is_closed || head.len() >= HEADER_BYTES || ENDINGS.iter().any(has) {
            return Ok(head);
        }
        // Only once, or a client that sends a byte at a time would have its head parsed for each.
        if is_first && is_not_http(&head) {
            return Ok(head);
        }
    }
}

fn is_not_http(start: &[u8]) -> bool {
    let parsed = httparse::Request::new(&mut []).parse(start);
    parsed.is_err_and(|error| error != httparse::Error::TooManyHeaders)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::{io::AsyncWriteExt, time::timeout};

    use super::*;

    /// What is read of `sent`, which arrives a byte at a time on a connection that stays open.
    async fn dripped(sent: &[u8]) -> Option<Vec<u8>> {
        let (mut client, mut server) = tokio::io::duplex(1);
        let drip = async {
            client.write_all(sent).await.unwrap();
            std::future::pending().await
        };
        tokio::select! {
            head = timeout(Duration::from_secs(1), read(&mut server, drop)) => head.ok()?.ok(),
            never = drip => never,
        }
    }

    #[tokio::test(start_paused = true)]
    async fn it_waits_for_the_blank_line_and_no_longer() {
        for whole in ["GET / HTTP/1.1\r\nHost: a\r\n\r\n", "GET / HTTP/1.0\n\n"] {
            let whole = whole.as_bytes();
            assert_eq!(dripped(whole).await.as_deref(), Some(whole));
            assert_eq!(dripped(&whole[..whole.len() - 1]).await, None);
        }
        let endless = dripped(&[b'x'; 2 * HEADER_BYTES]).await;
        assert_eq!(endless.unwrap().len(), HEADER_BYTES);
    }

    #[tokio::test(start_paused = true)]
    async fn it_does_not_wait_for_more_of_what_is_not_http() {
        for (start, is_refused) in [
            ("\x16\x03\x01\0", true),
            ("hello\r\n", true),
            ("GET /latest\r\n", true),
            ("GET /latest HTTP/1.1\r\nHost: a\r\n", false),
        ] {
            let (mut client, mut server) = tokio::io::duplex(FIRST_BYTES);
            client.write_all(start.as_bytes()).await.unwrap();
            let head = timeout(Duration::from_secs(1), read(&mut server, drop)).await;
            assert_eq!(head.is_ok(), is_refused, "{start:?}");
        }
    }
}
