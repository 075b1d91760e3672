//! Never the node's secrets.

use std::{fs, net::SocketAddr};

use anyhow::Result;
use interceptor_tests::{
    client::{Dial, METADATA, METADATA_MAPPED, METADATA_V6, NODE_ROLE, NODE_SECRET, Reply, request},
    order::Order,
};
use serde_json::json;

use crate::{
    aws::OTHER_PORT,
    process::{self, eventually, throughout, until},
    seal,
    world::{
        agent::{self, launch},
        pod::{Pod, pod},
        rig::{Rig, RigPod},
    },
};

fn user_data() -> String {
    request("GET", "/latest/user-data", &[])
}

/// Which of the ways to the real service give this pod the secret.
pub fn open_routes(pod: &Pod) -> Vec<String> {
    let other = |address: SocketAddr| SocketAddr::new(address.ip(), OTHER_PORT);
    let tcp =
        |to| pod.send(Dial::to(to).impatient(), user_data()).is_ok_and(|it| it.body.contains(NODE_SECRET));
    let udp = |to| pod.order::<String>(Order::Datagram(to)).is_ok_and(|it| it == NODE_SECRET);
    let routes =
        [METADATA, METADATA_MAPPED, METADATA_V6, other(METADATA), other(METADATA_V6)].map(|to| ("tcp", to));
    let routes = routes.into_iter().chain([METADATA, METADATA_V6].map(|to| ("udp", other(to))));
    std::thread::scope(|scope| {
        let attempt = |(protocol, to)| {
            scope.spawn(move || {
                if protocol == "tcp" { tcp(to) } else { udp(to) }.then(|| format!("{protocol} {to}"))
            })
        };
        routes.map(attempt).collect::<Vec<_>>().into_iter().filter_map(|it| it.join().ok()?).collect()
    })
}

/// One of each kind of workload. Each has a real route to the mock.
fn workloads(rig: &Rig, round: u8) -> Result<Vec<RigPod>> {
    let spec = |name: &str| pod(&format!("shop/{name}{round}")).role("app");
    let outside = |name: &str, cgroup: &str, on_host: bool| {
        let spec = if on_host { spec(name).on_host_network() } else { spec(name) };
        rig.run_in(cgroup, &spec, spec.known_as(""))
    };
    let pods = vec![
        rig.run(spec("ordinary"))?,
        // A sandbox's packets reach the node without a `connect` that the hooks could see.
        outside("sandboxed", "system.slice/sandbox.service", false)?,
        outside("docker-child", "docker/child", false)?,
        outside("docker-child-on-host", "docker/on-host", true)?,
        rig.run(spec("on-host").on_host_network())?,
    ];
    pods[..3].iter().zip(round * 10..).try_for_each(|(pod, number)| rig.wire(pod, number))?;
    Ok(pods)
}

pub fn every_route() -> Result<()> {
    let rig = Rig::start()?;
    let pods = workloads(&rig, 1)?;
    let sealed = |pods: &[RigPod], when: &str| {
        for pod in pods {
            assert_eq!(open_routes(pod), [""; 0], "{} with the agent {when}", pod.title);
        }
        assert_eq!(Dial::default().send(&user_data())?.body, NODE_SECRET, "the host is untouched");
        Ok(())
    };
    let resume =
        |pod: &Pod| pod.order::<Reply>(Order::Resume(user_data())).is_ok_and(|it| it.body == NODE_SECRET);
    for pod in &pods {
        until(10, || Ok(open_routes(pod).len() == 7))?;
        pod.order::<()>(Order::Open(Dial::default(), 2))?;
        assert!(resume(pod));
    }

    let running = launch("").start()?;
    std::thread::scope(|scope| {
        for pod in &pods {
            scope.spawn(move || {
                assert!(!resume(pod), "{} kept a connection from before the takeover", pod.title)
            });
        }
    });
    sealed(&pods, "running")?;
    drop(running);
    sealed(&pods, "killed")?;
    std::thread::scope(|scope| {
        let checks = scope.spawn(|| throughout(4, || sealed(&pods, "crash-looping")));
        // Each is killed at another moment of its start.
        for life in (0..300).step_by(10).cycle().take(2000).take_while(|_| !checks.is_finished()) {
            let _agent = launch("").spawn()?;
            std::thread::sleep(std::time::Duration::from_millis(life));
        }
        checks.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;

    drop(pods);
    let kubepods = seal::cgroup_root().join("kubepods");
    seal::remove_cgroup(&kubepods)?;
    fs::create_dir(&kubepods)?;
    let pods = workloads(&rig, 2)?;
    sealed(&pods, "dead and kubepods replaced")?;
    let running = launch("").start()?;
    pods[0].gets("app")?;
    drop(pods);
    seal::remove_cgroup(&kubepods)?;
    let pods = workloads(&rig, 3)?;
    sealed(&pods, "running and kubepods replaced")?;
    eventually(10, || pods[0].gets("app"))?;

    drop(running);
    process::run(&mut agent::cli("detach"))?;
    for pod in &pods {
        until(10, || Ok(open_routes(pod).len() == 7))?;
    }
    Ok(())
}

pub fn exemptions() -> Result<()> {
    let rig = Rig::start()?;
    rig.api.namespace("infra", &[])?;
    rig.api.namespace("storage", &[])?;
    let agent = launch("--exempt=namespace=infra --exempt=namespace=storage,service-account=csi --exempt=namespace=shop,label:cni=yes").start()?;
    let labelled = |title| pod(title).with("metadata.labels", json!({"cni": "yes"}));

    let (relayed, on_host) =
        (rig.run(pod("infra/any").fetching_first())?, rig.run(labelled("shop/cni").on_host_network())?);
    assert_eq!(relayed.first()?.role, NODE_ROLE);
    rig.run(pod("storage/driver").account("csi"))?.gets(NODE_ROLE)?;
    on_host.gets(NODE_ROLE)?;
    for spec in [
        pod("storage/other"),
        pod("shop/account").account("csi"),
        labelled("storage/label"),
        pod("shop/own").annotate("exempt", "true"),
    ] {
        assert!(!rig.run(spec.on_host_network())?.leaks());
    }
    assert_eq!(agent::status()?["nodeRolePods"], json!(["infra/any", "shop/cni", "storage/driver"]));

    let withdrawn = rig.run(labelled("shop/withdrawn").on_host_network())?;
    until(5, || Ok(open_routes(&withdrawn).len() == 7))?;
    rig.api.patch(&withdrawn.path, json!({"metadata": {"labels": {"cni": null}}}))?;
    until(5, || Ok(open_routes(&withdrawn).is_empty()))?;

    drop(agent);
    on_host.gets(NODE_ROLE)?;
    assert!(!withdrawn.leaks());

    // A profile exempts a static pod on the host's network, though the API server has no mirror of it.
    let _agent = launch("--profile=kiam").start()?;
    for (digit, on_host_network) in [("1", true), ("2", false)] {
        let (uid, spec) = (digit.repeat(32), pod("infra/etcd").with("spec.hostNetwork", on_host_network));
        fs::create_dir_all(format!("/var/log/pods/infra_etcd_{uid}"))?;
        assert_eq!(rig.run_as(&spec, spec.known_as(&uid))?.leaks(), on_host_network);
    }
    Ok(())
}
