//! Nodes as kOps and AL2023 make them: tokens are required, and travel one hop.

use anyhow::Result;
use interceptor_tests::client::{Dial, NODE_ROLE};
use serde_json::json;

use super::{audit::row, server};
use crate::{
    process::{self, eventually, has},
    world::{
        agent,
        cluster::{Cluster, laptop},
        pod::pod,
    },
};

/// An audit with the server, and then enforcement, with a CNI that calls only at its start.
pub fn audit_then_enforce() -> Result<()> {
    let cluster = Cluster::bare()?;
    cluster.metadata.require_tokens(1);
    cluster
        .api
        .account("kube-system", "calico-node", json!({}))?;
    let calico = |name: &str| {
        let spec = pod(&format!("kube-system/{name}")).account("calico-node");
        cluster.run(spec.on_host_network().fetching_first())
    };
    assert_eq!(calico("calico-early")?.first()?.role, NODE_ROLE);
    let app = cluster.run(pod("shop/app").role("app"))?;
    assert!(app.fetch_by(Dial::default().impatient()).is_err());

    cluster.upgrade(&["server.enabled=true", "audit=true"])?;
    assert_eq!(server::replicas(&cluster)?.len(), 1);
    let inventory = agent::json(&mut laptop("inventory"))?;
    assert_eq!(row(&inventory, "Pod/calico-early")?["startUnseen"], true);
    assert_eq!(row(&inventory, "Pod/app")?["startUnseen"], false);
    has(
        process::run(&mut laptop("inventory --suggest"))?,
        &["kube-system/Pod/calico-early started before"],
    )?;

    cluster.upgrade(&["server.enabled=true", "platform=kops"])?;
    server::rolled_out(&cluster)?;
    assert!(
        cluster
            .pods_of("server")?
            .iter()
            .all(|server| server["spec"]["hostNetwork"] != true)
    );
    app.gets("app")?;
    assert_eq!(cluster.sts.calls("app")[0].caller, NODE_ROLE);
    assert_eq!(calico("calico-late")?.first()?.role, NODE_ROLE);
    eventually(30, || process::run(&mut laptop("status")))?;
    assert_eq!(agent::status()?["bootGap"], "none");

    // The agents' lists wait beside other accounts', and not beside the scheduler.
    let metrics = cluster.api.text("/metrics")?;
    has(
        metrics,
        &[r#"flow_schema="interceptor",priority_level="workload-low""#],
    )
}
