//! All that the roster can be told, and which of two copies of a fact wins.

use std::collections::HashSet;

use crate::{
    cluster::Change,
    model::{Namespace, Pod, ServiceAccount, Versioned},
    policy::RulesInForce,
    support::clock::Moment,
};

/// One input of the roster's writer.
pub(super) enum News {
    Pods(Vec<Versioned<Pod>>, Origin),
    /// By its object's UID, with the version of the deletion.
    PodGone(Versioned<String>),
    /// The list that was asked for then is complete, so the pods that it did not bring are gone.
    EndOfPods(Moment),
    /// Every static pod that the node has proven. This is their only way in.
    StaticPods(Vec<Pod>),
    Namespaces(Change<Versioned<Namespace>>),
    /// They are forgotten, unless a pod has come into them meanwhile.
    IdleNamespaces(HashSet<String>),
    /// From the watch of one namespace's accounts, or of all.
    Accounts(Option<&'static str>, Change<ServiceAccount>),
    /// With when the ConfigMap was last asked for.
    Rules(RulesInForce, Moment),
    Checkpoint(StoredFacts),
    /// The policy has become complete.
    Discovery,
}

/// What an agent leaves for the next, and all that the next needs to make the same decisions.
#[derive(Default)]
pub struct StoredFacts {
    pub rules: RulesInForce,
    pub namespaces: Vec<Versioned<Namespace>>,
    pub pods: Vec<Versioned<Pod>>,
}

/// Where a copy of an object comes from.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    /// A watch, or a read by name.
    Event,
    /// A list that was asked for at that moment.
    List(Moment),
    /// A checkpoint, or the container runtime.
    Node,
}

/// How fresh the roster's copy of an object is.
#[derive(Clone, Copy, Default)]
pub(super) struct Stamp {
    /// Zero if it is not known. Any other copy then wins.
    pub version: u64,
    pub heard: Moment,
}

impl Stamp {
    /// Whether a copy of that `version` replaces this one.
    pub fn yields_to(self, version: u64, origin: Origin) -> bool {
        match origin {
            Origin::Event => version >= self.version,
            // Versions go back when etcd is restored, so a later question always gets the truer answer.
            Origin::List(asked) => version >= self.version || asked > self.heard,
            // Of the same version we keep ours, since an agent with other flags keeps other annotations.
            Origin::Node => version > self.version || self.version == 0,
        }
    }

    /// Whether the object is gone, now that the list that was `asked` for then has been taken.
    pub fn is_missing_from_list(self, asked: Moment) -> bool {
        self.heard < asked || self.version == 0
    }
}
