//! What the pods do to earn their causes.

use anyhow::{Result, ensure};
use interceptor_tests::{
    client::{Dial, ROLES, TOKEN, request},
    order::Order,
};

use crate::{
    process::{eventually, fails, sh, until},
    seal,
    world::{agent::LISTENER_PORT, cluster::Cluster, pod::Pod},
};

/// Metadata that pods may not read by default.
pub const TEAM_TAG: &str = "/latest/meta-data/tags/instance/team";

/// What a pod does. It fails if the pod does not get what it asks for.
pub type Deed = fn(&Cluster, &Pod) -> Result<()>;

/// It makes no call.
pub fn nothing(_: &Cluster, _: &Pod) -> Result<()> {
    Ok(())
}

/// As an SDK does.
pub fn fetch(_: &Cluster, pod: &Pod) -> Result<()> {
    pod.fetch().map(drop)
}

/// It has its credentials, and then asks for more.
pub fn read_tag(_: &Cluster, pod: &Pod) -> Result<()> {
    pod.fetch()?;
    pod.get_with(&pod.token()?, TEAM_TAG)?.text().map(drop)
}

/// As an old SDK does.
pub fn fetch_without_token(_: &Cluster, pod: &Pod) -> Result<()> {
    pod.get(&format!("{ROLES}app"))?.text().map(drop)
}

/// As a client does that cannot hold the token.
pub fn take_token(_: &Cluster, pod: &Pod) -> Result<()> {
    pod.token().map(drop)
}

/// After a fetch that works.
pub fn present_stale_token(_: &Cluster, pod: &Pod) -> Result<()> {
    pod.fetch()?;
    pod.get_with("stale", ROLES)?.text().map(drop)
}

/// As if through a proxy.
pub fn forward(_: &Cluster, pod: &Pod) -> Result<()> {
    let token = pod.token()?;
    let forwarded = request(
        "GET",
        ROLES,
        &[(TOKEN, &token), ("X-Forwarded-For", "203.0.113.1")],
    );
    pod.send(Dial::default(), forwarded)?.text().map(drop)
}

/// Without listing its own first.
pub fn name_other_role(_: &Cluster, pod: &Pod) -> Result<()> {
    pod.get_with(&pod.token()?, &format!("{ROLES}admin"))?
        .text()
        .map(drop)
}

/// Far past its rate.
pub fn flood(_: &Cluster, pod: &Pod) -> Result<()> {
    pod.fetch_times(Dial::default(), 2000)?.ensure_all("app")
}

/// More often than a pod may. Each change comes in the middle of a fetch, which then names the old role.
pub fn change_roles(cluster: &Cluster, pod: &Pod) -> Result<()> {
    let token = pod.token()?;
    let listed = || pod.get_with(&token, ROLES)?.text();
    (0..40).try_for_each(|index| {
        let (old, new) = (listed()?, format!("role{index}"));
        pod.annotate(&cluster.api, "role", &new)?;
        until(20, || Ok(!listed().is_ok_and(|role| role == old)))?;
        // Past the limit, this is refused.
        listed()?;
        fails(
            pod.get_with(&token, &format!("{ROLES}{old}"))?.text(),
            &[&new],
        )?;
        pod.gets(&new).map(drop)
    })
}

/// Runs a script in a real pod's network namespace, with the node's tools.
fn in_network_of(pod: &Pod, script: &str) -> Result<String> {
    let cgroup = seal::cgroup_root().join(format!("kubepods/besteffort/pod{}", pod.uid));
    let process = sh(&format!(
        "cat {}/*/cgroup.procs | head -n 1",
        cgroup.display()
    ))?;
    sh(&format!(
        "nsenter --target {process} --net sh -e <<'END'\n{script}\nEND"
    ))
}

/// By IPv6, where no listener is opened ahead.
pub fn squat(_: &Cluster, pod: &Pod) -> Result<()> {
    pod.order::<()>(Order::Squat(
        (std::net::Ipv6Addr::LOCALHOST, LISTENER_PORT).into(),
    ))?;
    pod.fetch_by(Dial::to(interceptor_tests::client::METADATA_V6).impatient())
        .map(drop)
}

/// The node sends a call to the pod, which sends it out again.
pub fn pass_on_call(cluster: &Cluster, pod: &Pod) -> Result<()> {
    let mac = in_network_of(
        pod,
        "echo 1 > /proc/sys/net/ipv4/ip_forward
        iptables-legacy -w -t nat -A POSTROUTING -o eth0 -j MASQUERADE
        ip -brief link show eth0 | awk '{print $3}'",
    )?;
    let reply = sh(&format!(
        "link=$(ip route get {} | grep -o 'veth[^ ]*')
        ip neighbour add 169.254.169.254 lladdr {mac} dev $link
        curl --silent --max-time 5 --interface $link http://169.254.169.254{ROLES}app",
        cluster.address_of(pod)?
    ))?;
    ensure!(reply.contains("AccessKeyId"), "{reply}");
    Ok(())
}

/// Another interface takes the index that the wire must have.
pub fn obstruct_wire(_: &Cluster, pod: &Pod) -> Result<()> {
    let script = "index=$(ip -oneline link show interceptor | cut -d: -f1)
        ip link delete interceptor
        ip link add obstacle index $index type bridge";
    eventually(10, || in_network_of(pod, script)).map(drop)
}
