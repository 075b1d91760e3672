//! The AWS SDK for Rust, with its default chains.
//!
//! It prints the region and each new key, and ends after the second, or with `--once` after the first.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result};
use aws_config::BehaviorVersion;
use aws_credential_types::provider::ProvideCredentials;
use aws_smithy_http_client::Builder;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    // This workspace builds the SDK without its default HTTP client.
    let config = aws_config::defaults(BehaviorVersion::latest())
        .http_client(Builder::new().build_http())
        .load()
        .await;
    let region = config.region().context("no region")?;
    let provider = config.credentials_provider().context("no chain")?;
    let mut seen = BTreeSet::new();
    for _ in 0..720 {
        let key = provider
            .provide_credentials()
            .await?
            .access_key_id()
            .to_owned();
        if seen.insert(key.clone()) {
            println!("{region} {key}");
        }
        if seen.len() == 2 || std::env::args().any(|word| word == "--once") {
            break;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}
