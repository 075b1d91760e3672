//! The add-ons of each platform that use the node's role, by their projects' own manifests.

use std::{collections::BTreeSet, sync::Arc};

use clap::ValueEnum;

use super::{AccessRule, AllowList, NodeSecret, Policy, RuleName, Selector, rules::TextPattern};
use crate::model::Pod;

/// Who made the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Platform {
    Eks,
    Kops,
}

/// How an add-on's pods are known. Its namespace is one that only administrators write to.
#[derive(Clone, Copy)]
pub enum AddOn {
    Account(&'static str, &'static str),
    /// In `kube-system`, for one that has no account of its own.
    Label(&'static str, &'static str),
    /// The static pods of `kube-system`.
    Static,
}

const SYSTEM: &str = Platform::SYSTEM;
const EKS: &[AddOn] = &[
    AddOn::Account(SYSTEM, "aws-node"),
    AddOn::Label("app.kubernetes.io/name", "eks-pod-identity-agent"),
    AddOn::Account(SYSTEM, "ebs-csi-controller-sa"),
    AddOn::Account(SYSTEM, "efs-csi-controller-sa"),
    AddOn::Account(SYSTEM, "efs-csi-node-sa"),
    AddOn::Account(SYSTEM, "cilium-operator"),
    AddOn::Account(SYSTEM, "aws-node-termination-handler"),
    AddOn::Account("amazon-cloudwatch", "cloudwatch-agent"),
    // Mountpoint's driver runs a pod there for each volume.
    AddOn::Account("mount-s3", "default"),
];
const KOPS: &[AddOn] = &[
    AddOn::Static,
    AddOn::Account(SYSTEM, "kops-controller"),
    AddOn::Account(SYSTEM, "dns-controller"),
    AddOn::Account(SYSTEM, "aws-cloud-controller-manager"),
    AddOn::Account(SYSTEM, "ebs-csi-controller-sa"),
    AddOn::Account(SYSTEM, "aws-load-balancer-controller"),
    AddOn::Account(SYSTEM, "cluster-autoscaler"),
    AddOn::Account(SYSTEM, "aws-node-termination-handler"),
    AddOn::Account(SYSTEM, "aws-node"),
    AddOn::Account(SYSTEM, "cilium-operator"),
    AddOn::Account(SYSTEM, "external-dns"),
    // These turn off EC2's source and destination check at their start, so no audit sees them call.
    AddOn::Account(SYSTEM, "calico-node"),
    AddOn::Account(SYSTEM, "kube-router"),
    AddOn::Account(SYSTEM, "kindnet"),
];
/// It signs as the instance, and needs no role. GuardDuty can install it at any time.
const GUARD_DUTY: AddOn = AddOn::Account("amazon-guardduty", "aws-guardduty-agent");

/// Those of kOps's static pods that call AWS. Every other installer's static pods look alike.
const KOPS_ETCD: &[AddOn] = &[
    AddOn::Label("k8s-app", "etcd-manager-main"),
    AddOn::Label("k8s-app", "etcd-manager-events"),
];

impl Policy {
    /// The name of the rules that [`Self::spare_add_ons`] adds.
    pub fn sparing() -> RuleName {
        RuleName::Flag("the grace for add-ons until `platform` is set".into())
    }

    /// Exempts the add-ons of any platform, if their cgroups have these UIDs.
    pub fn spare_add_ons(&mut self, cgroup_uids: BTreeSet<String>) {
        let cgroup_uids = Some(Arc::new(cgroup_uids));
        let add_ons = EKS.iter().chain(KOPS).chain(KOPS_ETCD);
        for add_on in add_ons.filter(|add_on| !matches!(add_on, AddOn::Static)) {
            let selector = Selector {
                cgroup_uids: cgroup_uids.clone(),
                ..add_on.selector()
            };
            self.keys.keep_pod_labels(selector.pod_label_keys());
            self.flag_rules
                .push(AccessRule::last_resort(Self::sparing(), selector));
        }
    }
}

impl Platform {
    /// Where most add-ons run. Only administrators run pods there.
    pub const SYSTEM: &str = "kube-system";

    /// The audience that its OIDC provider in IAM expects, or EKS's if there is no platform.
    pub fn token_audience(platform: Option<Self>) -> &'static str {
        match platform {
            Some(Self::Kops) => "amazonaws.com",
            Some(Self::Eks) | None => "sts.amazonaws.com",
        }
    }

    /// The label keys that its rules read.
    pub fn label_keys(self) -> impl Iterator<Item = String> {
        self.add_ons().iter().filter_map(|add_on| {
            if let AddOn::Label(key, _) = add_on {
                Some((*key).into())
            } else {
                None
            }
        })
    }

    /// They exempt each add-on that has no other source of credentials, and give GuardDuty its one secret.
    pub fn rules(self) -> impl Iterator<Item = Arc<AccessRule>> {
        let name = self
            .to_possible_value()
            .map(|value| format!("--platform={}", value.get_name()))
            .unwrap_or_default();
        let name = RuleName::Flag(name);
        let identity = AllowList::of(&[], vec![NodeSecret::IdentityCredentials]);
        let guard_duty = (self == Self::Eks)
            .then(|| AccessRule::opening(name.clone(), GUARD_DUTY.selector(), identity));
        let exempting =
            move |add_on: &AddOn| AccessRule::last_resort(name.clone(), add_on.selector());
        self.add_ons().iter().map(exempting).chain(guard_duty)
    }

    /// The namespaces that its add-ons run in.
    pub fn namespaces(self) -> BTreeSet<&'static str> {
        let namespace = |add_on: &AddOn| match *add_on {
            AddOn::Account(namespace, _) => namespace,
            AddOn::Label(..) | AddOn::Static => SYSTEM,
        };
        self.add_ons().iter().map(namespace).collect()
    }

    /// Whether the pod is an add-on of any platform.
    pub fn any_has(pod: &Pod) -> bool {
        let (label, is_static) = (pod.app_label.as_ref(), pod.mirror_of.is_some());
        Self::has_add_on(&pod.namespace, &pod.service_account, label, is_static)
    }

    /// Whether a workload is an add-on of any platform.
    pub fn has_add_on(
        namespace: &str,
        account: &str,
        label: Option<&(String, String)>,
        is_static: bool,
    ) -> bool {
        EKS.iter().chain(KOPS).any(|add_on| match *add_on {
            AddOn::Account(theirs, name) => (theirs, name) == (namespace, account),
            AddOn::Label(key, value) => {
                namespace == SYSTEM
                    && label.is_some_and(|label| (&*label.0, &*label.1) == (key, value))
            }
            AddOn::Static => namespace == SYSTEM && is_static,
        })
    }

    fn add_ons(self) -> &'static [AddOn] {
        match self {
            Self::Eks => EKS,
            Self::Kops => KOPS,
        }
    }
}

impl AddOn {
    fn selector(self) -> Selector {
        let exact = |text: &str| TextPattern::Exact(text.into());
        let in_system = Selector {
            namespace: Some(exact(SYSTEM)),
            ..Selector::default()
        };
        match self {
            Self::Account(namespace, account) => Selector {
                namespace: Some(exact(namespace)),
                service_account: Some(exact(account)),
                ..in_system
            },
            Self::Label(key, value) => Selector {
                pod_labels: vec![(key.into(), exact(value))],
                ..in_system
            },
            Self::Static => Selector {
                static_pods: true,
                ..in_system
            },
        }
    }
}
