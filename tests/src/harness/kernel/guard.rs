//! Never the node's secrets.

use std::fs;

use anyhow::Result;
use interceptor_tests::{
    client::{Dial, NODE_ROLE, NODE_SECRET, Reply, request},
    order::Order,
};
use serde_json::json;

use crate::{
    process::{self, eventually, has, throughout, until},
    seal,
    world::{
        agent::{self, launch},
        log_of,
        pod::{Pod, pod},
        rig::{Rig, RigPod},
    },
};

fn user_data() -> String {
    request("GET", "/latest/user-data", &[])
}

/// One of each kind of workload. Each has a real route to the mock.
fn workloads(rig: &Rig, round: u8) -> Result<Vec<RigPod>> {
    let spec = |name: &str| pod(&format!("shop/{name}{round}")).role("app");
    let outside = |name: &str, cgroup: &str, on_host: bool| {
        let spec = if on_host {
            spec(name).on_host_network()
        } else {
            spec(name)
        };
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
    pods[..3]
        .iter()
        .zip(round * 10..)
        .try_for_each(|(pod, number)| rig.wire(pod, number))?;
    Ok(pods)
}

/// No kind of workload gets through, whatever state the agent is in.
pub fn every_route() -> Result<()> {
    let rig = Rig::start()?;
    let pods = workloads(&rig, 1)?;
    let sealed = |pods: &[RigPod], when: &str| {
        for pod in pods {
            assert_eq!(
                pod.open_routes(),
                [""; 0],
                "{} with the agent {when}",
                pod.title
            );
        }
        assert_eq!(
            Dial::default().send(&user_data())?.body,
            NODE_SECRET,
            "the host is untouched"
        );
        Ok(())
    };
    let resume = |pod: &Pod| {
        pod.order::<Reply>(Order::Resume(user_data()))
            .is_ok_and(|reply| reply.body == NODE_SECRET)
    };
    for pod in &pods {
        until(10, || Ok(pod.open_routes().len() == 7))?;
        pod.order::<()>(Order::Open(Dial::default(), 2))?;
        assert!(resume(pod));
    }

    let running = launch("").start()?;
    std::thread::scope(|scope| {
        for pod in &pods {
            scope.spawn(move || {
                assert!(
                    !resume(pod),
                    "{} kept a connection from before the takeover",
                    pod.title
                )
            });
        }
    });
    sealed(&pods, "running")?;
    drop(running);
    sealed(&pods, "killed")?;
    std::thread::scope(|scope| {
        let checks = scope.spawn(|| throughout(4, || sealed(&pods, "crash-looping")));
        // Each is killed at another moment of its start.
        for life in (0..300)
            .step_by(10)
            .cycle()
            .take(2000)
            .take_while(|_| !checks.is_finished())
        {
            let _agent = launch("").spawn()?;
            std::thread::sleep(std::time::Duration::from_millis(life));
        }
        checks
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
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
        until(10, || Ok(pod.open_routes().len() == 7))?;
    }
    Ok(())
}

/// A rule exempts just the pods that it names, for as long as they fit it.
pub fn exemptions() -> Result<()> {
    let rig = Rig::start()?;
    rig.api.namespace("infra", &[])?;
    rig.api.namespace("storage", &[])?;
    let agent = launch("--exempt=namespace=infra --exempt=namespace=storage,service-account=csi --exempt=namespace=shop,label:cni=yes").start()?;
    let labelled = |title| pod(title).with("metadata.labels", json!({"cni": "yes"}));

    let relayed = rig.run(pod("infra/any").fetching_first())?;
    let on_host = rig.run(labelled("shop/cni").on_host_network())?;
    assert_eq!(relayed.first()?.role, NODE_ROLE);
    rig.run(pod("storage/driver").account("csi"))?
        .gets(NODE_ROLE)?;
    on_host.gets(NODE_ROLE)?;
    for spec in [
        pod("storage/other"),
        pod("shop/account").account("csi"),
        labelled("storage/label"),
        pod("shop/own").annotate("exempt", "true"),
    ] {
        assert!(!rig.run(spec.on_host_network())?.leaks());
    }
    assert_eq!(
        agent::status()?["nodeRolePods"],
        json!(["infra/any", "shop/cni", "storage/driver"])
    );

    let withdrawn = rig.run(labelled("shop/withdrawn").on_host_network())?;
    until(5, || Ok(withdrawn.open_routes().len() == 7))?;
    rig.api.patch(
        &withdrawn.path,
        json!({"metadata": {"labels": {"cni": null}}}),
    )?;
    until(5, || Ok(withdrawn.open_routes().is_empty()))?;

    drop(agent);
    on_host.gets(NODE_ROLE)?;
    assert!(!withdrawn.leaks());

    // No runtime runs here, so a static pod's annotations cannot be read. A profile's exemption rests on them.
    let uid = "1".repeat(32);
    fs::create_dir_all(format!("/var/log/pods/infra_etcd_{uid}"))?;
    let spec = pod("infra/etcd").on_host_network();
    let etcd = rig.run_as(&spec, spec.known_as(&uid))?;
    for (flags, is_exempt) in [("--profile=kiam", false), ("--exempt=static", true)] {
        let _agent = launch(flags).start()?;
        assert_eq!(etcd.leaks(), is_exempt, "with {flags}");
    }
    has(fs::read_to_string(log_of("agent"))?, &["--runtime-socket"])
}

/// An exempt pod with a network of its own reaches the real service through the agent.
pub fn relay() -> Result<()> {
    let rig = Rig::start()?;
    let _agent = launch("--exempt=namespace=shop --log-format=json").start()?;
    let exempt = rig.run(pod("shop/exempt").role("ignored"))?;
    let key = exempt.gets(NODE_ROLE)?.key;
    assert!(exempt.leaks());

    let log = fs::read_to_string(log_of("agent"))?;
    let audit: Vec<_> = log
        .lines()
        .filter(|line| line.contains("interceptor::audit"))
        .collect();
    for what in [key.as_str(), "/latest/user-data"] {
        assert!(
            audit
                .iter()
                .any(|line| line.contains(what) && line.contains(&exempt.uid)),
            "{what}: {log}"
        );
    }
    assert!(!log.contains(NODE_SECRET));
    let overridden = ["overrides", "iam.amazonaws.com/role"];
    has(log, &overridden)?;
    has(
        agent::json(&mut agent::cli("explain shop/exempt"))?,
        &overridden,
    )
}

/// An exempt pod cannot use up the packets that EC2 allows the instance.
pub fn relay_limit() -> Result<()> {
    let rig = Rig::start()?;
    let _agent = launch("--exempt=namespace=shop").start()?;
    let exempt = rig.run(pod("shop/exempt"))?;
    exempt.gets(NODE_ROLE)?;
    rig.metadata.asked.lock().clear();
    let began = std::time::Instant::now();
    let flood = exempt.fetch_times(Dial::default(), 1000)?;
    has(format!("{:?}", flood.errors), &["429"])?;
    let allowed = 700 + 51 * (began.elapsed().as_secs() as usize + 1);
    assert!(rig.metadata.asked.lock().len() <= allowed);
    Ok(())
}

/// `--host-cgroup` lets through one cgroup, or with `/*` all below it.
pub fn host_cgroups() -> Result<()> {
    let rig = Rig::start()?;
    let process_in = |cgroup| {
        let spec = pod("shop/process").on_host_network();
        rig.run_in(cgroup, &spec, spec.known_as(""))
    };
    let processes = [process_in("vendor")?, process_in("vendor/tool")?];
    for (flags, allowed) in [
        ("", [false, false]),
        ("--host-cgroup=/vendor", [true, false]),
        ("--host-cgroup=/vendor/*", [true, true]),
        ("", [false, false]),
    ] {
        let _agent = launch(flags).start()?;
        assert_eq!(
            processes.each_ref().map(|process| process.leaks()),
            allowed,
            "with {flags:?}"
        );
    }
    Ok(())
}
