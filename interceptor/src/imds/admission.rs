//! What the settings refuse of a pod's requests, whatever its role is.
//!
//! The responder has no other way to read those settings. The gate asks the same questions about
//! past calls, so it knows every refusal that a change would bring.

use std::{num::NonZeroU32, sync::Arc};

use crate::{
    aws::InstanceOptions,
    broker::{Denial, Entry},
    formats::Cause,
    policy::{AllowList, MetadataPath},
    settings::ImdsFlags,
};

/// Decides which calls may be answered, for live calls and for the gate's replay alike.
pub struct Admission {
    /// Without a word from the administrator, the instance decides.
    require_imdsv2: Option<bool>,
    instance: Arc<InstanceOptions>,
    /// What flags open to every pod, and so to one that is not known yet.
    allow_list: AllowList,
    pod_rate: NonZeroU32,
}

/// What one pod has done, and was answered.
pub struct Habits {
    pub paths: Vec<MetadataPath>,
    pub uses_imdsv1: bool,
    pub requests_per_second: u32,
}

impl Admission {
    /// A new flag does not compile until it is here, or it is said why it refuses nothing.
    pub fn new(flags: &ImdsFlags, instance: Arc<InstanceOptions>) -> Arc<Self> {
        let ImdsFlags {
            require_imdsv2,
            pod_rate,
            // These make the allow-list.
            harmless_metadata: _,
            allow_metadata: _,
            allow_metadata_regexp: _,
            allow_node_secret: _,
            // A token that the real service confirms always passes.
            foreign_tokens: _,
            // A role's name passes in every spelling.
            role_listing: _,
            // It is for people, and no workload rests on it.
            pod_explain: _,
        } = *flags;
        Arc::new(Self {
            require_imdsv2,
            instance,
            allow_list: flags.allow_list(),
            pod_rate,
        })
    }

    /// `None` while that rests on an instance which has not answered.
    pub fn requires_tokens(&self) -> Option<bool> {
        let of_instance = || Some(self.instance.known()?.requires_tokens);
        self.require_imdsv2.or_else(of_instance)
    }

    /// Waits until [`Self::requires_tokens`] has an answer.
    pub(super) async fn until_decided(&self) {
        let mut changes = self.instance.changes();
        let _ = changes.wait_for(|_| self.requires_tokens().is_some()).await;
    }

    /// Refuses a request that has no token, unless those are allowed.
    pub(super) fn check_tokenless(&self) -> Result<(), Denial> {
        self.instance.doubt();
        match self.requires_tokens() {
            Some(false) => Ok(()),
            Some(true) => Err(Denial::new(
                Cause::TokenRequired,
                "IMDSv2 is required: PUT /latest/api/token first",
            )),
            None => Err(Denial::new(
                Cause::MetadataDown,
                "the real metadata service has not said whether the instance allows IMDSv1",
            )),
        }
    }

    /// The path to ask the real service for, if this pod may read it, or else if every pod may.
    pub(super) fn upstream_path(
        &self,
        entry: Option<&Entry>,
        path: &MetadataPath,
    ) -> Option<String> {
        match entry {
            Some(entry) => entry.metadata.upstream_path(path),
            None => self.allow_list.upstream_path(path),
        }
    }

    /// Why a pod with these habits would be refused here. Its role is the gate's own business.
    pub fn objection(&self, entry: &Entry, habits: &Habits) -> Option<String> {
        let pod_rate = self.pod_rate;
        let is_exempt = entry.exemption().is_some();
        // Those calls go past the agent.
        if is_exempt && entry.pod.host_network {
            return None;
        }
        if habits.requests_per_second > pod_rate.get() {
            return Some(format!("it makes more than {pod_rate} requests a second"));
        }
        if is_exempt {
            return None;
        }
        if habits.uses_imdsv1 && self.check_tokenless().is_err() {
            return Some(
                "it uses IMDSv1, which would be refused unless requireImdsv2 is false".into(),
            );
        }
        let mut paths = habits.paths.iter();
        let blocked = paths.find(|path| self.upstream_path(Some(entry), path).is_none())?;
        Some(format!("it reads {}, which would be blocked", blocked.item))
    }
}
