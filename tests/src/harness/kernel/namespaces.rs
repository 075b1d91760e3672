//! An agent keeps only the namespaces of its own pods.

use std::time::Duration;

use anyhow::Result;

use crate::{
    process::{eventually, fails},
    world::{
        agent::{self, launch},
        fault_proxy::Fault,
        pod::pod,
        rig::Rig,
    },
};

/// That costs no first call, and hides no change.
pub fn only_its_own() -> Result<()> {
    let rig = Rig::start()?;
    let team = |index: usize| format!("team{index}");
    (0..50).try_for_each(|index| rig.api.namespace(&team(index), &["old"]))?;
    let app = rig.run(pod("shop/app").role("app"))?;
    let _agent = launch("--watch-period=5s").start()?;
    (0..50).try_for_each(|index| rig.api.allow(&team(index), &["new"]))?;
    app.gets("app")?;
    assert_eq!(agent::status()?["namespaces"], 1);

    let first_pod_of = |index, role: &str| {
        rig.run(
            pod(&format!("{}/app", team(index)))
                .role(role)
                .fetching_first(),
        )
    };
    let newcomer = first_pod_of(0, "new")?;
    assert_eq!(newcomer.first()?.role, "new");
    fails(first_pod_of(1, "old")?.first(), &["does not allow"])?;
    rig.api.allow(&team(0), &["other"])?;
    eventually(5, || fails(newcomer.fetch(), &["does not allow"]))?;

    // The request for a token stops waiting for this namespace, and the one for the role must not.
    *rig.proxy.delay.lock() = Duration::from_millis(1500);
    assert_eq!(first_pod_of(3, "new")?.first()?.role, "new");
    *rig.proxy.delay.lock() = Duration::ZERO;

    rig.proxy.silence();
    assert_eq!(first_pod_of(2, "new")?.first()?.role, "new");

    // A list after an outage reads them again, and still no others.
    rig.proxy.set(Some(Fault::Down));
    rig.api.allow(&team(0), &["new"])?;
    rig.api.allow("shop", &["other"])?;
    rig.proxy.set(None);
    eventually(30, || newcomer.gets("new"))?;
    eventually(30, || fails(app.fetch(), &["does not allow"]))?;
    assert_eq!(agent::status()?["namespaces"], 5);
    Ok(())
}
