//! An outage of the API server or of STS changes nothing until it must.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use interceptor_tests::client::Dial;
use serde_json::Value;

use crate::{
    aws::{self, REGION},
    process::{attempt, eventually, fails, has, pause, throughout, until},
    world::{
        agent::{self, status},
        api::items,
        cluster::Cluster,
        fault_proxy::Fault,
        pod::pod,
    },
};

fn pod_watch() -> Result<Value> {
    items(&status()?["watches"])
        .iter()
        .find(|watch| watch["resource"] == "pods")
        .cloned()
        .context("no watch")
}

/// A watch that stops hearing is noticed and replaced.
pub fn silent_watch() -> Result<()> {
    let cluster = Cluster::start(&[])?;
    cluster.api.namespace("trusted", &["rich"])?;
    let trusted = cluster.run(pod("trusted/app").role("rich"))?;
    let changing = cluster.run(pod("shop/changing").role("old"))?;
    let lists = || pod_watch()?["lists"].as_u64().context("no count");
    let listed = lists()?;
    throughout(26, || {
        let watch = pod_watch()?;
        ensure!(
            watch["failures"] == 0 && watch["lists"] == listed,
            "a quiet node raised an alarm: {watch}"
        );
        Ok(())
    })?;

    // An old watch would be replaced before the next pod calls, so this one is new when it falls silent.
    cluster.proxy.silence();
    cluster
        .run(pod("shop/fresh").role("fresh"))?
        .gets("fresh")?;
    pause(1);
    let listed = lists()?;
    cluster.proxy.silence();
    let workers = cluster.run(pod("shop/workers").role("workers"))?;
    assert_eq!(
        workers.sh("for one in $(seq 20); do probe fetch & done; wait")?,
        ["workers"; 20].join("\n")
    );
    assert_eq!(lists()?, listed + 1, "twenty callers share one list");

    cluster.proxy.silence();
    assert_eq!(
        cluster
            .run(pod("shop/new").role("new").fetching_first())?
            .first()?
            .role,
        "new"
    );

    pause(1);
    cluster.proxy.silence();
    cluster.api.allow("trusted", &["other"])?;
    changing.annotate(&cluster.api, "role", "changed")?;
    pause(1);
    changing
        .gets("old")
        .context("the watch should be deaf now")?;
    eventually(29, || {
        fails(trusted.fetch(), &["403"]).and(changing.gets("changed"))
    })?;
    has(cluster.logs(), &["the watch went silent"])
}

/// Pods that reuse names and addresses while the agent is deaf get no old role.
pub fn control_plane_roll() -> Result<()> {
    let cluster = Cluster::start(&[])?;
    cluster.nodes[0].limit_addresses(2)?;
    let generation = |role: &str| {
        cluster.run_all(
            (0..2).map(|index| pod(&format!("shop/app{index}")).role(&format!("{role}{index}"))),
        )
    };
    let old = generation("old")?;
    old[0].gets("old0")?;

    // The agent hears nothing of the deletions, and the history that held them is gone.
    cluster.proxy.set(Some(Fault::Down));
    old.iter().try_for_each(|pod| cluster.remove(pod))?;
    let new = generation("new")?;
    assert!(["198.51.100.200", "198.51.100.201"].contains(&cluster.address_of(&new[0])?.as_str()));
    fails(new[0].fetch(), &["404", "not known"])?;
    {
        let mut control_plane = cluster.control_plane.lock();
        control_plane.kill_api();
        control_plane.compact()?;
        cluster.proxy.set(None);
        control_plane.start_api()?;
    }
    new[0].gets("new0")?;
    new[1].gets("new1")?;
    agent::status_becomes(5, "sessions", 2)?;
    agent::status_becomes(5, "pods", 3)?;
    assert_eq!(cluster.agent_restarts()?, 0);
    Ok(())
}

/// Known pods are served, whatever the API server answers.
pub fn api_denied() -> Result<()> {
    let cluster = Cluster::start(&[])?;
    let app = cluster.run(pod("shop/app").role("app"))?;
    app.keep_fetching(Dial::default(), 100)?;
    let began = Instant::now();
    let before = cluster.proxy.connections();
    for (fault, cause) in [
        (Fault::Answer(403), "403 Forbidden"),
        (Fault::Answer(401), "401 Unauthorized"),
        (Fault::Answer(500), "500 Internal Server Error"),
        (Fault::Hang, "no answer within"),
    ] {
        cluster.proxy.set(Some(fault));
        eventually(40, || has(&pod_watch()?["error"], &[cause]))?;
        pause(3);
        assert_eq!(status()?["pods"], 2, "during {fault:?}");
        // The agent stays ready, and `status` does not vouch for rules that it cannot hear of.
        assert_eq!(agent::page(agent::METRICS_PORT, "/readyz")?.trim(), "ready");
        eventually(40, || has(&status()?["waitingFor"]["rules"], &["unheard"]))?;
    }
    let attempts = cluster.proxy.connections() - before;
    assert!(
        attempts <= 14 + began.elapsed().as_secs() as usize * 2 / 7,
        "{attempts} attempts in {:?}",
        began.elapsed()
    );

    cluster.proxy.set(None);
    assert_eq!(
        cluster
            .run(pod("shop/new").role("new").fetching_first())?
            .first()?
            .role,
        "new"
    );
    until(20, || {
        Ok(items(&status()?["watches"])
            .iter()
            .all(|watch| watch["error"].is_null()))
    })?;
    assert_eq!(cluster.agent_restarts()?, 0);
    app.tally()?.ensure_all("app")
}

/// Sessions are served until they expire, and retries back off.
pub fn sts_outage() -> Result<()> {
    let cluster = Cluster::start(&[])?;
    let run = |role: &str| cluster.run(pod(&format!("shop/{role}")).role(role));
    let bystander = run("bystander")?;
    bystander.keep_fetching(Dial::default(), 200)?;

    let denied = run("denied")?;
    fails(denied.fetch(), &["403", "STS refuses"])?;
    assert_eq!(status()?["ready"], true);
    cluster.sts.trust(|_| true);
    eventually(30, || denied.gets("denied"))?;

    let patient = run("early")?;
    cluster.sts.controls.lock().delay = Duration::from_secs(6);
    patient.annotate(&cluster.api, "role", "slow")?;
    eventually(2, || fails(patient.fetch(), &["503"]))?;
    pause(3);
    patient.gets("slow")?;
    assert_eq!(
        cluster.sts.calls("slow").len(),
        1,
        "the fetch outlived its caller"
    );
    cluster.sts.controls.lock().delay = Duration::ZERO;

    cluster
        .sts
        .expire_keys_of(interceptor_tests::client::NODE_ROLE);
    eventually(10, {
        let pod = run("renewed")?;
        move || pod.gets("renewed")
    })?;
    assert_eq!(cluster.sts.calls("renewed")[0].code, "ExpiredToken");

    cluster.metadata.down.store(true, Relaxed);
    assert_eq!(
        bystander
            .get("/latest/meta-data/placement/region")?
            .text()?,
        REGION
    );
    assert_eq!(bystander.get("/latest/meta-data/hostname")?.status, 503);
    run("unaffected")?.gets("unaffected")?;
    cluster.metadata.down.store(false, Relaxed);

    sessions_run_out(&cluster)?;
    bystander.tally()?.ensure_all("bystander")
}

fn sessions_run_out(cluster: &Cluster) -> Result<()> {
    cluster.sts.controls.lock().lifetime = Some(30);
    let pods =
        cluster.run_all(["left", "right"].map(|role| pod(&format!("shop/{role}")).role(role)))?;
    let held = pods[0].gets("left")?;
    let _ = pods[1].gets("right")?;
    let left = || {
        held.expires
            .duration_since(jiff::Timestamp::now())
            .as_secs()
    };
    cluster.sts.controls.lock().fault = Some(aws::Fault::Throttled);
    pods[0].keep_fetching(Dial::default(), 100)?;
    while left() > 7 {
        assert_eq!(
            pods[0].fetch()?.key,
            held.key,
            "valid credentials are served through the outage"
        );
        if cluster.sts.calls("left").len() > 3 {
            cluster.sts.controls.lock().fault = Some(aws::Fault::Down);
        }
        std::thread::sleep(Duration::from_millis(300));
    }
    pause(7);
    fails(pods[0].fetch(), &["503"])?;
    has(
        attempt(&mut agent::cli("status"))?.out,
        &["cannot fetch", "role/left"],
    )?;
    assert_eq!(pods[0].tally()?.expired, 0);

    let gaps = |role| {
        cluster.sts.calls(role)[1..]
            .windows(2)
            .map(|pair| pair[1].at - pair[0].at)
            .collect::<Vec<_>>()
    };
    let left = gaps("left");
    let right = gaps("right");
    assert!(
        (4..12).contains(&left.len()) && left[left.len() - 1] > left[0] * 2,
        "retries back off: {left:?}"
    );
    assert!(
        left.iter()
            .zip(&right)
            .any(|(left, right)| left.abs_diff(*right).as_millis() > 20),
        "with jitter"
    );
    cluster.sts.controls.lock().fault = None;
    eventually(30, || pods[0].gets("left")).map(drop)
}
