//! What a pod's whole object says, of which its agent keeps only a part.

use std::sync::Arc;

use anyhow::Result;
use k8s_openapi::api::core::v1 as api;
use kube::ResourceExt;

use crate::{
    cluster::{Everything, Object, SharedInterest},
    formats::{Cause, Finding, report::Step},
    model::Pod,
    policy::Keys,
};

/// A pod that the API server knows.
pub struct Found {
    pub pod: Pod,
    pub object: api::Pod,
}

impl Found {
    /// With every label and annotation.
    pub fn new(object: api::Pod) -> Result<Self> {
        Ok(Self {
            pod: slim(&object)?,
            object,
        })
    }

    /// Whether none of its containers has run yet.
    pub fn is_waiting_to_start(&self) -> bool {
        let phase = self
            .object
            .status
            .as_ref()
            .and_then(|status| status.phase.as_deref());
        phase == Some("Pending")
            && self.waiting().is_some()
            && self.pod.containers.values().all(Option::is_none)
    }

    /// In the words of the kubelet, or of the scheduler.
    pub fn not_started(&self) -> Finding {
        let conditions = self
            .object
            .status
            .iter()
            .flat_map(|status| &status.conditions);
        let held_up = conditions
            .flatten()
            .find_map(|condition| condition.message.clone());
        let state = if self.pod.node.is_empty() {
            "it is not scheduled yet"
        } else {
            "it has not started"
        };
        let why = self
            .waiting()
            .or(held_up)
            .map(|why| format!(": {why}"))
            .unwrap_or_default();
        Finding::new(Cause::NotStarted, format!("{state}{why}")).fixed_by(format!(
            "see kubectl -n {} describe pod {}",
            self.pod.namespace, self.pod.name
        ))
    }

    /// What only its object says.
    pub fn steps(&self) -> Vec<Step> {
        let mut steps = self.label_steps();
        steps.extend(self.environment_steps());
        steps.extend(self.restart_steps());
        steps
    }

    /// One for each annotation that was written as a label.
    fn label_steps(&self) -> Vec<Step> {
        let keys = Keys::by_default();
        let labels = self.object.labels().keys();
        labels
            .filter(|key| keys.is_read(key) && !self.object.annotations().contains_key(*key))
            .map(|key| format!("{key} is a label, and counts only as an annotation"))
            .map(|detail| Step::new(false, "label", detail))
            .collect()
    }

    fn restart_steps(&self) -> Vec<Step> {
        let restarted = self
            .statuses()
            .filter(|container| container.restart_count > 0);
        let step = |container: &api::ContainerStatus| {
            let detail = format!(
                "{} has restarted {} time(s)",
                container.name, container.restart_count
            );
            Step::new(container.ready, "restarts", detail)
        };
        restarted.map(step).collect()
    }

    /// One for each thing in a container's environment that keeps its SDK from asking us.
    fn environment_steps(&self) -> Vec<Step> {
        let spec = self.object.spec.iter();
        let containers = spec.flat_map(|spec| {
            spec.init_containers
                .iter()
                .flatten()
                .chain(&spec.containers)
        });
        let steps_of = |container: &api::Container| {
            let spec = api::PodSpec {
                containers: vec![container.clone()],
                ..api::PodSpec::default()
            };
            let alone = slim(&api::Pod {
                spec: Some(spec),
                ..api::Pod::default()
            })
            .unwrap_or_default();
            let step = |cause: Cause| {
                Step::new(
                    false,
                    "environment",
                    format!("in {}, {}", container.name, cause.summary()),
                )
            };
            Vec::from_iter(alone.bypasses.iter().filter_map(Cause::of_bypass).map(step))
        };
        containers.flat_map(steps_of).collect()
    }

    fn waiting(&self) -> Option<String> {
        self.statuses()
            .find_map(|container| container.state.as_ref()?.waiting.as_ref()?.reason.clone())
    }

    fn statuses(&self) -> impl Iterator<Item = &api::ContainerStatus> {
        let status = self.object.status.iter();
        status
            .flat_map(|status| {
                status
                    .init_container_statuses
                    .iter()
                    .chain(&status.container_statuses)
            })
            .flatten()
    }
}

fn slim(object: &api::Pod) -> Result<Pod> {
    let everything: SharedInterest = Arc::new(Everything);
    Ok(Pod::from_raw(
        serde_json::from_value(serde_json::to_value(object)?)?,
        &everything,
    ))
}
