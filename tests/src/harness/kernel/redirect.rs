//! A call reaches the agent, however it is dialled.

use anyhow::Result;
use interceptor_tests::{
    client::{Dial, METADATA, METADATA_MAPPED, METADATA_V6},
    order::Order,
};

use crate::{
    process::{eventually, fails, has},
    world::{
        agent::{self, LISTENER_PORT, launch},
        pod::pod,
        rig::Rig,
    },
};

/// By IPv4, by IPv6, and by IPv4 through an IPv6 socket.
pub fn addresses() -> Result<()> {
    let rig = Rig::start()?;
    let _agent = launch("").start()?;
    for (index, address) in [METADATA, METADATA_MAPPED, METADATA_V6]
        .into_iter()
        .enumerate()
    {
        // It has no link but its loopback, and no listener yet.
        let pod = rig.run_unexpected(pod(&format!("shop/app{index}")).role("app"))?;
        let held = agent::status()?["kernel"]["held"].as_u64();
        assert_eq!(pod.fetch_by(Dial::to(address))?.role, "app", "by {address}");
        assert!(
            agent::status()?["kernel"]["held"].as_u64() > held,
            "the first SYN waits for its listener"
        );
    }

    let squatter = rig.run_unexpected(pod("shop/squatter").role("app"))?;
    squatter.order::<()>(Order::Squat(([127, 0, 0, 1], LISTENER_PORT).into()))?;
    fails(
        squatter.fetch_by(Dial::default().impatient()),
        &["dialling"],
    )?;
    eventually(5, || {
        has(
            agent::json(&mut agent::cli("explain shop/squatter"))?,
            &["Address already in use"],
        )
    })
}

/// A mesh's or a pod's own iptables rules do not stop a call.
pub fn pod_firewalls() -> Result<()> {
    // Istio sends everything to its proxy, except what is for 127.0.0.1.
    const ISTIO: &str = "
        nat() { iptables-legacy -w -t nat \"$@\"; }
        nat -N ISTIO_OUTPUT
        nat -A OUTPUT -p tcp -j ISTIO_OUTPUT
        nat -A ISTIO_OUTPUT -o lo -s 127.0.0.6/32 -j RETURN
        nat -A ISTIO_OUTPUT -m owner --uid-owner 1337 -j RETURN
        nat -A ISTIO_OUTPUT -d 127.0.0.1/32 -j RETURN
        nat -A ISTIO_OUTPUT -p tcp -j REDIRECT --to-ports 15001
        nat -A PREROUTING -p tcp -j REDIRECT --to-ports 15006";
    const ONLY_LOOPBACK: &str = "
        iptables-legacy -w -A OUTPUT ! -o lo -j DROP
        iptables-legacy -w -A INPUT ! -i lo -j DROP";

    let rig = Rig::start()?;
    let mut pods = Vec::new();
    for (number, role, rules) in [(2, "meshed", ISTIO), (3, "isolated", ONLY_LOOPBACK)] {
        let pod = rig.run(pod(&format!("shop/{role}")).role(role))?;
        rig.wire(&pod, number)?;
        assert!(pod.leaks());
        pod.sh(rules)?;
        assert!(!pod.leaks(), "the rules of {role} stop an ordinary call");
        pods.push((pod, role));
    }
    let _agent = launch("").start()?;
    pods.iter()
        .try_for_each(|(pod, role)| pod.gets(role).map(drop))
}
