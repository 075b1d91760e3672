//! `fleet KUBECONFIG NODES`: watches pods as that many agents would, and prints a line for each list.

use std::{env, time::Duration};

use anyhow::{Result, bail};

/// Far longer than the benchmark needs it.
const LIFE: Duration = Duration::from_secs(600);

#[tokio::main]
async fn main() -> Result<()> {
    let [_, kubeconfig, nodes] = &Vec::from_iter(env::args())[..] else {
        bail!("give a kubeconfig, and a number of nodes");
    };
    interceptor::fleet::watch(kubeconfig.as_ref(), nodes.parse()?, || println!("listed")).await?;
    tokio::time::sleep(LIFE).await;
    Ok(())
}
