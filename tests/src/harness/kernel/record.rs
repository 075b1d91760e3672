//! The node's record on disk.

use std::{fs, os::unix::fs::PermissionsExt};

use anyhow::Result;
use interceptor_tests::client::NODE_ROLE;
use serde_json::Value;

use crate::{
    process::{self, eventually, has, sh},
    world::{
        agent::{self, RECORD_DIR, RUN_DIR, launch},
        pod::pod,
        rig::Rig,
    },
};

/// It outlives the run folder, as at a reboot, holds no secret, and says what it covers.
pub fn outlives_a_reboot() -> Result<()> {
    let rig = Rig::start()?;
    let flags = "--exempt=namespace=shop,service-account=trusted";
    let first = launch(flags).start()?;
    let job = rig.run(
        pod("shop/job")
            .role("cart")
            .annotate("external-id", "not-for-the-disk"),
    )?;
    let exempt = rig.run(pod("shop/exempt").account("trusted"))?;
    let keys = [job.gets("cart")?.key, exempt.gets(NODE_ROLE)?.key];
    let stored = || sh(&format!("cat {RECORD_DIR}/*"));
    let file = format!("{RECORD_DIR}/inventory-v1.json");
    eventually(15, || {
        has(fs::read_to_string(&file)?, &["security-credentials/cart"])
    })?;
    let since = |inventory: &Value| inventory["coverage"]["node1"]["since"].clone();
    let began = since(&agent::json(&mut agent::cli("inventory"))?);
    assert!(began.is_string());
    println!("{}", stored()?);
    for secret in ["SECRET", "not-for-the-disk"] {
        assert!(!stored()?.contains(secret), "{secret}");
    }
    assert_eq!(
        fs::metadata(RECORD_DIR)?.permissions().mode() & 0o777,
        0o700
    );

    rig.remove(job)?;
    drop(first);
    fs::remove_dir_all(RUN_DIR)?;
    let _second = launch(flags).start()?;
    for (key, whose) in keys
        .iter()
        .zip([["shop/job", "allowed-roles"], ["shop/exempt", "--exempt"]])
    {
        has(
            process::run(&mut agent::cli(&format!("trace {key}")))?,
            &whose,
        )?;
    }
    has(
        process::run(&mut agent::cli("revoke shop/job"))?,
        &["role/cart", "*:shop@default"],
    )?;
    let inventory = eventually(5, || {
        let inventory = agent::json(&mut agent::cli("inventory"))?;
        has(&inventory, &["Pod/job", "since"]).map(|()| inventory)
    })?;
    assert_eq!(since(&inventory), began);
    Ok(())
}

/// Pods are served all the same, `status` warns, and `trace` does not vouch for that time.
pub fn on_a_full_disk() -> Result<()> {
    let rig = Rig::start()?;
    sh(&format!(
        "mkdir -p {RECORD_DIR}; mount -t tmpfs -o size=64k small {RECORD_DIR}"
    ))?;
    let _agent = launch("").start()?;
    let fetch = |name: &str| rig.run(pod(&format!("shop/{name}")).role(name))?.gets(name);
    let trace = |name: &str| process::run(&mut agent::cli(&format!("trace --role {name}")));
    fetch("before")?;
    eventually(5, || trace("before"))?;
    // The file's last page has room still, so it is filled up too.
    sh(&format!(
        "cd {RECORD_DIR}; truncate -s 4096 keys-v1.jsonl; ! cat /dev/zero > filler"
    ))?;
    fetch("meanwhile")?;
    eventually(5, || {
        has(&agent::status()?["warnings"], &["`trace` will miss keys"])
    })?;
    fs::remove_file(format!("{RECORD_DIR}/filler"))?;
    fetch("after")?;
    has(
        eventually(5, || trace("after"))?,
        &["Nothing was recorded on"],
    )
}
