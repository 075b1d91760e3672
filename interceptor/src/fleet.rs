//! Many nodes' watches of their pods in one process, for the fleet benchmark.

use std::{future::ready, path::Path, sync::Arc, time::Duration};

use anyhow::Result;
use kube::config::KubeConfigOptions;

use crate::{
    cluster::{Api, Change, Everything, Resource, Watch, kubeconfig},
    model::Pod,
};

/// The default of `--watch-period`.
const PERIOD: Duration = Duration::from_secs(20);

/// Watches as the agents of `worker0` and so on would, and calls `on_list` for each list.
pub async fn watch(kubeconfig: &Path, nodes: usize, on_list: fn()) -> Result<()> {
    let file = kubeconfig::read(Some(kubeconfig))?;
    let api =
        Api::new(kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?);
    for node in 0..nodes {
        let pods = Resource::with_field::<Pod>("spec.nodeName", &format!("worker{node}"));
        let report = move |change: Change<Pod>| {
            if let Change::All(..) = change {
                on_list();
            }
            ready(())
        };
        Watch::all_listed(&[Watch::start(
            &api,
            pods,
            PERIOD,
            Arc::new(Everything),
            report,
        )])
        .await;
    }
    Ok(())
}
