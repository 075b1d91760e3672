//! Whether a NetworkPolicy keeps a pod from the metadata address today.

use std::net::IpAddr;

use interceptor_ebpf::{METADATA_PORT, METADATA_V4};
use ipnet::IpNet;
use k8s_openapi::{
    api::networking::v1::{
        NetworkPolicy, NetworkPolicyEgressRule, NetworkPolicyPeer, NetworkPolicyPort,
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::core::{Selector, SelectorExt};

use crate::model::Pod;

/// A warning, if one does. A served call never leaves the pod, so the policy would no longer stop it.
pub fn denying_policy(policies: &[NetworkPolicy], pod: &Pod) -> Option<String> {
    let limiting: Vec<_> = policies
        .iter()
        .filter(|policy| limits_egress_of(policy, pod))
        .collect();
    let specs = limiting.iter().filter_map(|policy| policy.spec.as_ref());
    if specs
        .flat_map(|spec| spec.egress.iter().flatten())
        .any(reaches_metadata)
    {
        return None;
    }
    let name = limiting
        .iter()
        .find_map(|policy| policy.metadata.name.as_deref())?;
    Some(format!(
        "the NetworkPolicy {name} denies the metadata address, \
         and would no longer stop the pod's calls"
    ))
}

fn limits_egress_of(policy: &NetworkPolicy, pod: &Pod) -> bool {
    let Some(spec) = &policy.spec else {
        return false;
    };
    let namespace = policy.metadata.namespace.as_deref().unwrap_or("default");
    let limits_egress = match &spec.policy_types {
        Some(kinds) => kinds.iter().any(|kind| kind == "Egress"),
        None => spec.egress.is_some(),
    };
    let selector = Selector::try_from(spec.pod_selector.clone().unwrap_or_default());
    let labels = pod.labels.clone().into_iter().collect();
    let selects = selector.is_ok_and(|selector| selector.matches(&labels));
    limits_egress && selects && namespace == pod.namespace && !pod.host_network
}

/// An empty list of peers or of ports means all.
fn reaches_metadata(rule: &NetworkPolicyEgressRule) -> bool {
    let peers = rule.to.as_deref().unwrap_or_default();
    let ports = rule.ports.as_deref().unwrap_or_default();
    (peers.is_empty() || peers.iter().any(has_metadata_address))
        && (ports.is_empty() || ports.iter().any(has_metadata_port))
}

fn has_metadata_address(peer: &NetworkPolicyPeer) -> bool {
    let Some(block) = &peer.ip_block else {
        return false;
    };
    let contains = |cidr: &String| {
        cidr.parse::<IpNet>()
            .is_ok_and(|net| net.contains(&IpAddr::V4(METADATA_V4)))
    };
    contains(&block.cidr) && !block.except.iter().flatten().any(contains)
}

fn has_metadata_port(ports: &NetworkPolicyPort) -> bool {
    let is_tcp = ports
        .protocol
        .as_deref()
        .is_none_or(|protocol| protocol == "TCP");
    let has_port = match ports.port {
        Some(IntOrString::Int(first)) => {
            (first..=ports.end_port.unwrap_or(first)).contains(&METADATA_PORT.into())
        }
        Some(IntOrString::String(_)) => false,
        None => true,
    };
    is_tcp && has_port
}
