//! What real clusters have: add-ons, daemons in odd cgroups, and a previous tool.

use std::fs;

use anyhow::{Result, ensure};
use interceptor_tests::client::{NODE_ROLE, ROLES};
use serde_json::json;

use super::hand_over::waiting_for;
use crate::{
    e2e::audit::row,
    process::{self, Daemon, eventually, has},
    seal, stage,
    world::{
        FILES, NODE_IP,
        agent::{self, launch},
        daemon, old_agent,
        pod::pod,
        rig::{self, Rig},
    },
};

/// Each platform's add-ons keep the node's role, and no pod that only looks like one does.
pub fn add_ons() -> Result<()> {
    let rig = Rig::start()?;
    rig.api.namespace("amazon-cloudwatch", &[])?;
    rig.api.allow("kube-system", &["own"])?;
    let add_on = |name: &str| {
        pod(&format!("kube-system/{name}"))
            .account(name)
            .on_host_network()
    };
    let identity = |title| {
        pod(title)
            .with(
                "metadata.labels",
                json!({"app.kubernetes.io/name": "eks-pod-identity-agent"}),
            )
            .on_host_network()
    };
    let specs = [
        (add_on("aws-node"), [true, true]),
        (identity("kube-system/identity"), [true, false]),
        (
            pod("amazon-cloudwatch/agent")
                .account("cloudwatch-agent")
                .on_host_network(),
            [true, false],
        ),
        (
            pod("kube-system/ebs").account("ebs-csi-controller-sa"),
            [true, true],
        ),
        (add_on("kops-controller"), [false, true]),
        (add_on("dns-controller"), [false, true]),
        (add_on("calico-node"), [false, true]),
        (add_on("cilium-operator"), [true, true]),
        (add_on("kube-proxy"), [false, false]),
        (add_on("cluster-autoscaler").role("own"), [false, false]),
        (pod("shop/aws-node").account("aws-node"), [false, false]),
        (identity("shop/identity"), [false, false]),
    ];
    let pods: Vec<_> = specs
        .into_iter()
        .map(|(spec, exempt)| Ok((rig.run(spec)?, exempt)))
        .collect::<Result<_>>()?;
    rig.api.namespace("amazon-guardduty", &[])?;
    let guard_duty = rig.run(
        pod("amazon-guardduty/agent")
            .account("aws-guardduty-agent")
            .on_host_network(),
    )?;
    for (index, platform) in ["eks", "kops"].into_iter().enumerate() {
        let _agent = launch(&format!("--platform={platform}")).start()?;
        let keys = guard_duty
            .get("/latest/meta-data/identity-credentials/ec2/security-credentials/ec2-instance")?;
        assert_eq!(keys.status, [200, 404][index], "on {platform}");
        assert!(guard_duty.fetch().is_err() && guard_duty.get("/latest/user-data")?.status == 404);
        let explained = process::attempt(&mut agent::cli("explain amazon-guardduty/agent"))?.out;
        let shows_grant = explained.contains("it may also read identity-credentials");
        assert_eq!(shows_grant, platform == "eks", "{explained}");
        has(&explained, &["for role_name: the pod has no role"])?;
        for (pod, exempt) in &pods {
            eventually(5, || {
                ensure!(
                    pod.fetch().is_ok_and(|got| got.role == NODE_ROLE) == exempt[index],
                    "{} on {platform}",
                    pod.title
                );
                Ok(())
            })?;
            assert_eq!(
                pod.get("/latest/meta-data/placement/availability-zone")?
                    .status,
                200
            );
        }
    }
    Ok(())
}

/// A role that a pod has only asked for is not the inventory's.
pub fn inventory_of_refused() -> Result<()> {
    let rig = Rig::start()?;
    let _agent = launch("").start()?;
    let app = rig.run(pod("shop/app").role("app"))?;
    app.gets("app")?;
    assert_eq!(app.get(&format!("{ROLES}admin"))?.status, 404);
    let inventory = agent::json(&mut agent::cli("inventory"))?;
    let seen = row(&inventory, "Pod/app")?.to_string();
    ensure!(seen.contains("/app") && !seen.contains("admin"), "{seen}");
    Ok(())
}

/// A process in `cgroup` that listens at this socket, as a kubelet or a runtime does.
fn listening(cgroup: &str, socket: &str) -> Result<Daemon> {
    fs::create_dir_all(
        std::path::Path::new(socket)
            .parent()
            .unwrap_or(FILES.as_ref()),
    )?;
    let mut probe = rig::in_cgroup(&seal::cgroup_root().join(cgroup))?;
    let probe = daemon(
        "pods",
        probe.arg(stage::built("probe")).args(["serve", socket]),
    )?;
    eventually(10, || Ok(fs::metadata(socket)?)).map(|_| probe)
}

/// The kubelet and the runtime are known by their sockets. Others are blocked, and named.
pub fn node_daemons() -> Result<()> {
    let rig = Rig::start()?;
    let process_in = |cgroup| {
        let spec = pod("shop/process").on_host_network();
        rig.run_in(cgroup, &spec, spec.known_as(""))
    };
    let in_pod = rig.run(pod("shop/plugin").on_host_network())?;
    let pod_cgroup = in_pod
        .cgroup
        .strip_prefix(seal::cgroup_root())?
        .display()
        .to_string();
    let _daemons = [
        listening(
            "kube.slice/kubelet",
            &format!("{FILES}/kubelet/pod-resources/kubelet.sock"),
        )?,
        listening(
            &pod_cgroup,
            &format!("{FILES}/kubelet/device-plugins/kubelet.sock"),
        )?,
        listening("kube.slice/runtime", &format!("{FILES}/runtime.sock"))?,
    ];
    let processes = [
        process_in("kube.slice/kubelet")?,
        process_in("kube.slice/runtime")?,
        process_in("kube.slice/runtime/container")?,
        process_in("vendor")?,
        in_pod,
    ];
    let _agent = launch(&format!(
        "--kubelet-dir={FILES}/kubelet --runtime-socket={FILES}/runtime.sock"
    ))
    .start()?;
    assert_eq!(
        processes.each_ref().map(|process| process.leaks()),
        [true, true, false, false, false]
    );
    agent::status_becomes(
        5,
        "blockedHostCgroups",
        ["/kube.slice/runtime/container", "/vendor"],
    )?;
    has(
        fs::read_to_string(crate::world::log_of("agent"))?,
        &["--host-cgroup", "/vendor"],
    )
}

/// Standby records too, and tells the previous tool's answers from the real service's.
pub fn standby_records() -> Result<()> {
    let rig = Rig::start()?;
    rig.add_node()?;
    rig.api.namespace("kiam", &[])?;
    let flags = format!("--profile=kiam --takeover-label=take --host-ip={NODE_IP}");
    let _agent = launch(&flags).start()?;
    has(
        &agent::status()?["warnings"],
        &["no kube2iam or kiam agent listens"],
    )?;
    let usual = rig.run(pod("kube-system/kiam-server").account("kiam-server"))?;
    let elsewhere = rig.run(pod("kiam/server").account("my-kiam-server"))?;
    rig.wire(&usual, 2)?;
    rig.wire(&elsewhere, 3)?;
    // The label comes by another watch than the pods.
    agent::status_becomes(10, "pods", 2)?;

    rig.label_node(Some("true"))?;
    eventually(20, || {
        has(waiting_for("agent")?, &["1 pod(s)", "kiam/server"])
    })?;
    rig.remove(elsewhere)?;
    agent::status_becomes(20, "mode", "active")?;
    usual.gets(NODE_ROLE)?;

    rig.label_node(None)?;
    agent::status_becomes(10, "mode", "standby")?;
    old_agent::start_stand_in(&rig)?;
    assert_eq!(agent::status()?["warnings"], json!([]));
    let guessing = rig.run(pod("shop/guessing"))?;
    let served = rig.run(pod("shop/served").role("app"))?;
    rig.wire(&guessing, 4)?;
    rig.wire(&served, 5)?;
    assert_eq!(guessing.get(&format!("{ROLES}{NODE_ROLE}"))?.status, 404);
    served.gets("app")?;
    eventually(5, || {
        has(
            &row(&agent::json(&mut agent::cli("inventory"))?, "Pod/served")?["rolesNow"],
            &["app"],
        )
    })?;
    let guessed = row(&agent::json(&mut agent::cli("inventory"))?, "Pod/guessing")?;
    assert!(guessed["usesNodeRole"] == false && guessed["lastCall"].is_string());
    let suggested = process::run(&mut agent::cli("inventory --suggest --trust shop"))?;
    has(&suggested, &[r#""allow":["app"]"#])?;
    assert!(!suggested.contains("guessing"), "{suggested}");
    Ok(())
}

/// A preset never applies to an add-on that has another source of credentials.
pub fn last_resort() -> Result<()> {
    let rig = Rig::start()?;
    let narrow = json!([{"name": "ebs", "role": "ebs", "match": {"namespace": "kube-system", "serviceAccount": "ebs-csi-controller-sa"}}]);
    rig.api.create(
        "/api/v1/namespaces/kube-system/configmaps",
        json!({"metadata": {"name": "rules"}, "data": {"rules.yaml": narrow.to_string()}}),
    )?;
    let flags = "--platform=eks --default-role=low --rules-config-map=kube-system/rules";
    let _agent = launch(flags).start()?;
    let ebs = rig.run(pod("kube-system/ebs").account("ebs-csi-controller-sa"))?;
    ebs.gets("ebs")?;
    assert!(!ebs.leaks());

    let cni = |name: &str| {
        pod(&format!("kube-system/{name}"))
            .account("aws-node")
            .on_host_network()
    };
    rig.run(cni("bare"))?.gets(NODE_ROLE)?;
    for (name, variable) in [
        ("irsa", "AWS_WEB_IDENTITY_TOKEN_FILE"),
        ("pod-identity", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
        ("keys", "AWS_ACCESS_KEY_ID"),
    ] {
        let add_on = rig.run(cni(name).env(variable, "set"))?;
        assert!(!add_on.leaks(), "{name}");
        add_on.get("/latest/meta-data/local-ipv4")?.text()?;
    }
    Ok(())
}
