//! A platform's preset is a last resort.

use super::case;
use crate::model::{Bypass, ServiceAccount};

const NODE_ROLE: &str = "the node's role";
const EBS: &str = "kube-system/ebs-csi-controller-sa";
const NARROW: &str = "[{name: ebs, match: {namespace: kube-system}, role: narrow}]";

fn add_on(rules: &str) -> super::Case {
    let mut add_on = case(rules, EBS).flags("--platform=eks --default-role=low");
    add_on.account = Some(ServiceAccount::default());
    add_on
}

#[test]
fn it_yields_to_every_source_but_the_default_role() {
    assert_eq!(add_on("[]").gets(), NODE_ROLE);
    assert_eq!(add_on(NARROW).gets(), "narrow");
    assert_eq!(add_on("[]").annotate("role", "listed").gets(), "listed");
    assert_eq!(add_on("[]").with_web_identity().gets(), "irsa");
    for (bypass, gets) in [
        (Bypass::WebIdentity, "low"),
        (Bypass::ContainerCredentials, "low"),
        (Bypass::StaticKeys, "low"),
        (Bypass::HttpProxy, NODE_ROLE),
    ] {
        let mut add_on = add_on("[]");
        add_on.pod.bypasses.insert(bypass);
        assert_eq!(add_on.gets(), gets);
    }
}

#[test]
fn only_the_nodes_network_gets_it_before_those_are_known() {
    let [mut without_rules, mut without_account] = [add_on(NARROW), add_on("[]")];
    without_rules.rules = Default::default();
    without_account.account = None;
    for mut add_on in [without_rules, without_account] {
        add_on.is_refused("not been read yet");
        add_on.pod.host_network = true;
        assert_eq!(add_on.gets(), NODE_ROLE);
    }
}

#[test]
fn falling_back_on_it_counts_as_the_loss_of_a_role() {
    let [before, after] = [NARROW, "[]"].map(|rules| {
        let add_on = add_on(rules);
        add_on.policy.own_decisions(add_on.facts()).remove(0)
    });
    assert!(before.loses_role(&after));
}
