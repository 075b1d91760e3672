//! Real pods get their own role, from their first instruction to their last.

use std::{fs, time::Duration};

use anyhow::Result;
use interceptor_tests::client::{Dial, NODE_ROLE, request};
use rustix::process::Signal;
use serde_json::json;

use crate::{
    aws,
    http::{self, reply},
    process::{self, eventually, fails, has, pause, sh},
    stage,
    world::{
        agent::{self, LISTENER_PORT},
        cluster::{Cluster, tool},
        daemon,
        holdings::Holdings,
        pod::{IMAGE, SOCKETS, Spec, pod},
    },
};

fn of_each_class() -> [Spec; 3] {
    let amounts = json!({"cpu": "200m", "memory": "64Mi"});
    [
        ("besteffort", json!({})),
        ("burstable", json!({"requests": amounts})),
        ("guaranteed", json!({"limits": amounts})),
    ]
    .map(|(class, resources)| {
        pod(&format!("shop/{class}"))
            .role(class)
            .with("spec.containers.0.resources", resources)
    })
}

/// Each of these pods has a role of its own name.
fn first_calls(cluster: &Cluster, specs: impl IntoIterator<Item = Spec>) -> Result<()> {
    for pod in cluster.run_all(specs.into_iter().map(Spec::fetching_first))? {
        assert_eq!(format!("shop/{}", pod.first()?.role), pod.title);
    }
    Ok(())
}

/// In every QoS class, in init containers, and for 100 pods at once.
pub fn first_call() -> Result<()> {
    let cluster = Cluster::start(&[])?;
    cluster.sts.controls.lock().delay = Duration::from_millis(100);
    first_calls(&cluster, of_each_class())?;

    let init = json!({
        "name": "init", "image": IMAGE, "command": ["sh", "-c", format!("probe fetch > {SOCKETS}/init")],
        "volumeMounts": [{"name": "probes", "mountPath": SOCKETS}],
    });
    cluster.run(
        pod("shop/init")
            .role("init")
            .with("spec.initContainers.+", init)
            .with("spec.restartPolicy", "Never"),
    )?;
    assert_eq!(fs::read_to_string(format!("{SOCKETS}/init"))?, "init\n");

    let leaving = cluster.run(
        pod("shop/leaving")
            .role("leaving")
            .with("spec.containers.0.command.+", "--linger"),
    )?;
    cluster.api.delete(&leaving.path)?;
    pause(2);
    assert!(cluster.api.get(&leaving.path)?["metadata"]["deletionTimestamp"].is_string());
    leaving.gets("leaving")?;

    assert_eq!(
        cluster.nodes[0]
            .run_static(pod("shop/static").role("static").fetching_first())?
            .first()?
            .role,
        "static"
    );
    first_calls(
        &cluster,
        (0..100).map(|index| pod(&format!("shop/app{index}")).role(&format!("app{index}"))),
    )
}

/// Pods reuse one name and address, and the agent keeps nothing of them.
pub fn churn() -> Result<()> {
    let cluster = Cluster::start(&[])?;
    let steady = cluster.run(pod("shop/steady").role("steady"))?;
    steady.gets("steady")?;
    let baseline = Holdings::now()?;
    cluster.nodes[0].limit_addresses(1)?;
    for round in 0..stage::size(10, 300) {
        let role = format!("role{}", round % 7);
        let pod = cluster.run(pod("shop/app").role(&role).fetching_first())?;
        assert_eq!(pod.first()?.role, role, "in round {round}");
        has(pod.sh("ip address")?, &["198.51.100.200"])?;
        cluster.remove(&pod)?;
    }
    // In a long run its listener has closed from idleness.
    steady.gets("steady")?;
    baseline.are_back()
}

/// What shares the node with ordinary pods: the host, exempt pods and other ways to credentials.
pub fn neighbours() -> Result<()> {
    let cluster = Cluster::bare()?;
    let specs = [
        pod("shop/app").role("app"),
        pod("shop/on-host").role("on-host").on_host_network(),
    ];
    let guarded = cluster.run_all(specs)?;
    assert!(guarded.iter().all(|pod| pod.open_routes().len() >= 4));
    cluster.upgrade(&["exempt[0].namespace=shop", "exempt[0].labels.app=cni"])?;
    let cni = cluster.run(
        pod("shop/cni")
            .with("metadata.labels.app", "cni")
            .on_host_network()
            .fetching_first(),
    )?;
    assert_eq!(cni.first()?.role, NODE_ROLE);
    guarded[0].gets("app")?;
    guarded[1].gets("on-host")?;

    let _forward = daemon(
        "port-forward",
        &mut tool(&format!(
            "kubectl -n shop port-forward app 18080:{LISTENER_PORT}"
        )),
    )?;
    eventually(15, || {
        fails(
            Dial::to(([127, 0, 0, 1], 18080).into()).fetch(),
            &["404", "not in a pod"],
        )
    })?;

    // EKS Pod Identity's agent has this address, and IRSA goes straight to STS.
    sh("ip address add 169.254.170.23 dev lo")?;
    let identity = "169.254.170.23:80".parse()?;
    http::listen(identity, |stream| {
        http::serve(stream, |_| async { Some(reply(200, "pod identity")) })
    })?;
    assert_eq!(
        guarded[0]
            .send(Dial::to(identity), request("GET", "/v1/credentials", &[]))?
            .text()?,
        "pod identity"
    );
    cluster.sts.controls.lock().cluster_keys = cluster.api.get("/openid/v1/jwks")?;
    let token = cluster
        .api
        .token(&cluster.api.get(&guarded[0].path)?, "sts.amazonaws.com")?;
    let form = format!(
        "Action=AssumeRoleWithWebIdentity&RoleArn={}irsa&RoleSessionName=own&WebIdentityToken={token}",
        aws::BASE
    );
    has(
        guarded[0].sh(&format!("curl --silent --data '{form}' {}", aws::STS))?,
        &["assumed-role/irsa/own"],
    )?;

    for _ in 0..3 {
        process::signal(eventually(30, agent::id)?, Signal::KILL)?;
        assert!(guarded.iter().all(|pod| pod.open_routes().is_empty()));
        cni.gets(NODE_ROLE)?;
        assert_eq!(
            Dial::default().fetch()?.role,
            NODE_ROLE,
            "the host and the kubelet share this cgroup"
        );
    }
    eventually(30, || guarded[0].gets("app")).map(drop)
}

/// The systemd cgroup driver, and the boot guard's unit.
pub fn systemd() -> Result<()> {
    let cluster = Cluster::of(1, "systemd")?;
    cluster.api.namespace("shop", &["*"])?;
    cluster.upgrade(&[])?;
    first_calls(&cluster, of_each_class())?;
    has(
        agent::json(&mut agent::cli("explain shop/burstable"))?,
        &["/kubepods.slice/kubepods-burstable.slice/"],
    )?;
    assert!(!cluster.run(pod("shop/on-host").on_host_network())?.leaks());
    assert_eq!(
        Dial::default().fetch()?.role,
        NODE_ROLE,
        "system.slice is the host's"
    );

    let unit = stage::checkout("deploy/boot-guard/interceptor-guard.service");
    fs::copy(stage::built("interceptor"), "/usr/local/bin/interceptor")?;
    sh(&format!("systemctl enable --now {}", unit.display()))?;
    // The unit ran on the VM's own network, not the harness's.
    has(
        sh("nsenter --target 1 --net ip xfrm policy")?,
        &["dst 169.254.169.254/32", "action block"],
    )
}
