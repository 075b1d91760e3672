//! The chart's `helm test`: shows from inside an ordinary pod that its calls come to us.

use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::Empty;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use interceptor_ebpf::METADATA_V4;

use crate::{cli::output, policy::ROLES};

/// Longer than a call is ever held.
const TIMEOUT: Duration = Duration::from_secs(10);

/// It asks for a role that no pod has. Only we say why there is none.
pub async fn run() -> Result<()> {
    let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
    let call =
        client.get(format!("http://{METADATA_V4}/latest/{ROLES}/interceptor-self-test").parse()?);
    let reply = tokio::time::timeout(TIMEOUT, call)
        .await
        .context("no answer came at the metadata address")??;
    reply
        .headers()
        .get("x-interceptor-reason")
        .context("something else answers at the metadata address: this node is not active")?;
    output::print("This pod's calls are answered by Interceptor.");
    Ok(())
}
