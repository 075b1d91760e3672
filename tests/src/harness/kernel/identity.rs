//! Never the wrong role.

use std::{fs, net::SocketAddr};

use anyhow::Result;
use interceptor_tests::{
    client::{Dial, ROLES, Reply, request},
    order::Order,
};

use crate::{
    process::{eventually, fails, pause},
    seal, stage,
    world::{
        agent::{self, LISTENER_PORT, launch},
        holdings::Holdings,
        pod::pod,
        rig::{Rig, container_id},
    },
};

/// Pods reuse one name and address, and the agent keeps nothing of them.
pub fn churn() -> Result<()> {
    let rig = Rig::start()?;
    let _agent = launch("").start()?;
    let steady = rig.run(pod("shop/steady").role("steady"))?;
    steady.gets("steady")?;
    let baseline = Holdings::now()?;
    for round in 0..stage::size(100, 10_000) {
        let role = format!("role{}", round % 7);
        let pod = rig.run(pod("shop/app").role(&role).fetching_first())?;
        assert_eq!(pod.first()?.role, role, "in round {round}");
        rig.wire(&pod, 2)?;
        pod.gets(&role)?;
        rig.remove(pod)?;
    }
    // In a long run its listener has closed from idleness.
    steady.gets("steady")?;
    baseline.are_back()
}

/// Each cgroup driver and runtime.
pub fn layouts() -> Result<()> {
    let rig = Rig::start()?;
    fs::remove_dir(seal::cgroup_root().join("kubepods"))?;
    let kind = "kubelet.slice/kubelet-kubepods.slice";
    let layouts: [(&str, &str, &[&str]); 4] = [
        (
            "kubepods",
            "",
            &[
                "podUID/ID",
                "burstable/podUID/ID",
                "besteffort/podUID/crio-ID/container",
            ],
        ),
        (
            "kubepods.slice",
            "",
            &[
                "kubepods-podU_D.slice/cri-containerd-ID.scope",
                "kubepods-burstable.slice/kubepods-burstable-podU_D.slice/crio-ID.scope/container",
            ],
        ),
        (
            kind,
            "",
            &[
                "kubelet-kubepods-besteffort.slice/kubelet-kubepods-besteffort-podU_D.slice/cri-containerd-ID.scope",
            ],
        ),
        (
            "custom/root/kubepods",
            "--kubepods=/custom/root/kubepods",
            &["burstable/podUID/ID"],
        ),
    ];
    let mut roles = (0..).map(|index| format!("role{index}"));
    for (kubepods, flags, places) in layouts {
        fs::create_dir_all(seal::cgroup_root().join(kubepods))?;
        let agent = launch(flags).start()?;
        for (place, role) in places.iter().zip(&mut roles) {
            let spec = pod(&format!("shop/{role}")).role(&role);
            let pod = spec.create(&rig.api)?;
            let place = place
                .replace("UID", &pod.uid)
                .replace("U_D", &pod.uid.replace('-', "_"))
                .replace("ID", &container_id());
            rig.run_in(&format!("{kubepods}/{place}"), &spec, pod)?
                .gets(&role)?;
        }
        agent.terminate()?;
        seal::remove_cgroup(&seal::cgroup_root().join(kubepods))?;
    }
    Ok(())
}

/// Pods that share a network namespace are told apart.
pub fn host_network() -> Result<()> {
    let rig = Rig::start()?;
    let _agent = launch("--default-role=fallback").start()?;
    let listener = SocketAddr::from(([127, 0, 0, 1], LISTENER_PORT));
    let run = |role: &'static str| {
        anyhow::Ok((
            role,
            rig.run(pod(&format!("shop/{role}")).role(role).on_host_network())?,
        ))
    };
    let pods = [run("left")?, run("right")?];

    for port in 20_000..20_050 {
        // Both are connected at once, from one port of two addresses.
        for (index, (_, pod)) in pods.iter().enumerate() {
            let from = Some(([127, 0, 0, 2 + index as u8], port).into());
            pod.order::<()>(Order::Open(
                Dial {
                    from,
                    ..Dial::default()
                },
                1,
            ))?;
        }
        for (role, pod) in &pods {
            let resume = Order::Resume(request("GET", ROLES, &[]));
            assert_eq!(pod.order::<Reply>(resume)?.text()?, *role);
        }
    }
    pods.iter()
        .try_for_each(|(_, pod)| pod.keep_fetching(Dial::default(), 2))?;
    pause(1);
    for (role, pod) in &pods {
        pod.tally()?.ensure_all(role)?;
        assert_eq!(pod.fetch_by(Dial::to(listener))?.role, *role);
    }
    fails(Dial::to(listener).fetch(), &["404", "not in a pod"])
}

/// No name, token or mirror claim gets a pod another's role.
pub fn impostors() -> Result<()> {
    let rig = Rig::start()?;
    let running = launch("--default-role=fallback --exempt=static").start()?;
    let victim = rig.run(pod("shop/victim").role("rich"))?;
    let thief = rig.run(pod("shop/thief").role("poor"))?;
    rig.run(pod("shop/plain"))?.gets("fallback")?;

    let unheard_of = pod("shop/unheard-of");
    let unheard_of = rig.run_as(
        &unheard_of,
        unheard_of.known_as("00000000-0000-0000-0000-000000000000"),
    )?;
    fails(unheard_of.fetch(), &["404", "not known"])?;

    let child = thief.cgroup.join(format!(
        "kubepods/besteffort/pod{}/{}",
        victim.uid,
        container_id()
    ));
    let from_child = format!(
        "mkdir -p {0}; echo 0 > {0}/cgroup.procs; exec $PROBE fetch",
        child.display()
    );
    assert_eq!(thief.sh(&from_child)?, "poor");

    assert_eq!(thief.get_with(&victim.token()?, ROLES)?.status, 401);
    for name in [
        "rich",
        "arn:aws:iam::123456789012:role/rich",
        "poor/../rich",
    ] {
        assert_eq!(thief.get(&format!("{ROLES}{name}"))?.status, 404, "{name}");
    }

    // It claims to mirror a static pod, which would be exempt, or the victim, whose role it would set.
    for (name, uid) in [
        ("static", "0123456789abcdef0123456789abcdef"),
        ("double", &victim.uid),
    ] {
        let forger = rig.run(
            pod(&format!("shop/{name}"))
                .role("forged")
                .annotate("kubernetes.io/config.mirror", uid),
        )?;
        fails(forger.fetch(), &["404"])?;
        assert!(!forger.leaks());
    }
    // A pod's process outlives its object, and another object of its name claims to mirror it.
    let lingering = rig.run(pod("shop/lingering"))?;
    fs::create_dir_all(format!("/var/log/pods/shop_lingering_{}", lingering.uid))?;
    rig.api
        .delete(&format!("{}?gracePeriodSeconds=0", lingering.path))?;
    pod("shop/lingering")
        .annotate("kubernetes.io/config.mirror", &lingering.uid)
        .create(&rig.api)?;
    // The watch brings pods in order, so the agent has heard of that claim by now.
    rig.run(pod("shop/later").role("later"))?.gets("later")?;
    assert!(!lingering.leaks());
    assert_eq!(agent::status()?["nodeRolePods"], serde_json::json!([]));
    assert_eq!(rig.sts.calls("forged").len(), 0);

    // The claims do not come back through the checkpoint either.
    drop(running);
    rig.proxy.set(Some(crate::world::fault_proxy::Fault::Down));
    let _agent = launch("--default-role=fallback --exempt=static").spawn()?;
    eventually(10, || victim.gets("rich"))?;
    assert!(!lingering.leaks());
    Ok(())
}

/// An edit of a pod or its namespace applies at once.
pub fn policy_changes() -> Result<()> {
    let rig = Rig::start()?;
    let _agent = launch("").start()?;
    rig.api.namespace("new", &[])?;
    let app = rig.run(pod("new/app").role("first"))?;
    fails(
        app.fetch(),
        &[
            "403",
            "kubectl annotate namespace new 'iam.amazonaws.com/allowed-roles=[\"first\"]'",
        ],
    )?;
    assert_eq!(
        rig.sts.calls("").len(),
        0,
        "nothing is fetched before it is allowed"
    );

    // The wait is only for the API server to deliver the change.
    rig.api.allow("new", &["first", "second"])?;
    eventually(1, || app.gets("first"))?;
    app.annotate(&rig.api, "role", "second")?;
    eventually(1, || app.gets("second"))?;
    assert_eq!(app.get(&format!("{ROLES}first"))?.status, 404);
    rig.api.allow("new", &["first"])?;
    eventually(1, || {
        fails(app.fetch(), &["403", "does not allow the role"])
    })?;
    agent::status_becomes(1, "sessions", 0).map(drop)
}
