//! Explains one pod: first whether its calls reach the agent, and then what becomes of them.

use anyhow::{Context, Result};

use super::{Inspector, steps::Steps};
use crate::{
    broker::{
        Entry,
        diagnosis::{Evidence, prospect, worst_prospect},
    },
    formats::{
        Cause, Finding,
        history::History,
        readiness,
        report::{Explanation, Mode},
    },
    model::Pod,
};

impl Inspector {
    /// `name` is a pod's, or a workload's as `Kind/name`. Fails if nothing is known of it.
    pub(super) fn explain(
        &self,
        namespace: &str,
        name: &str,
        uid: Option<&str>,
        container: Option<&str>,
    ) -> Result<Explanation> {
        let is_meant = |pod: &Pod| {
            // A static pod's mirror can be replaced while the pod runs on.
            let has_uid = uid.is_none_or(|uid| pod.uid == uid || pod.mirror_of.is_some());
            pod.namespace == namespace
                && (pod.name == name && has_uid || pod.controller.as_deref() == Some(name))
        };
        let mut entries = self.roster().select(is_meant);
        if entries.iter().any(|entry| !entry.pod.finished) {
            entries.retain(|entry| !entry.pod.finished);
        }
        if let Some(name) = container {
            entries
                .iter()
                .try_for_each(|entry| entry.pod.check_container(name))?;
        }
        let explained = entries
            .iter()
            .map(|entry| self.explain_known(entry, container));
        match Explanation::worst(explained.collect()) {
            Some(explanation) => Ok(explanation),
            None => self.explain_unknown(namespace, name, uid, container),
        }
    }

    fn explain_known(&self, entry: &Entry, container: Option<&str>) -> Explanation {
        let pod = &entry.pod;
        let uid = pod.cgroup_uid();
        let cgroups = self.datapath.kernel.callers.pods();
        let cgroup = cgroups.into_iter().find(|(cgroup, _)| cgroup.uid == uid);
        // The record of a pod that has ended may have made way for others.
        let unwatched = || History {
            is_partial: pod.finished,
            ..History::default()
        };
        let history = self
            .broker
            .records
            .history(uid)
            .unwrap_or_else(unwatched)
            .of(container);
        let has_ended = pod.finished || cgroup.is_none() && history.ended.is_some();

        let policy = &self.roster().policy;
        let worst = match container.and_then(|name| entry.assignment_named(name)) {
            Some(assignment) => Some(prospect(policy, entry, assignment)),
            None => worst_prospect(policy, entry, &history),
        };
        let evidence = Evidence {
            entry: Some(entry),
            prospect: worst.filter(|_| !has_ended),
            bypass: pod.bypasses.iter().find_map(Cause::of_bypass),
            history: &history,
        };
        let not_intercepted = self.why_not_intercepted(pod);
        let mut steps = Steps::new(self);
        steps.node(not_intercepted.as_ref());
        steps.cgroup(cgroup.as_ref(), has_ended);
        steps.pod(entry);
        steps.calls(&evidence);

        let of_calls = evidence.conclude();
        let is_silent = matches!(of_calls.cause, Cause::NeverCalled | Cause::NotKnown);
        let finding = if has_ended {
            not_intercepted.filter(|_| is_silent).unwrap_or(of_calls)
        } else if cgroup.is_none() && is_silent {
            not_intercepted.unwrap_or(Cause::NotStarted.into())
        } else {
            not_intercepted
                .or_else(|| self.why_unreachable(pod, &history, is_silent))
                .unwrap_or(of_calls)
        };
        let finding = match finding.cause {
            Cause::Exempt if self.metadata.is_made_up() => Finding::new(
                Cause::NoRole,
                "it is exempt, and off EC2 the node has no role to give it",
            )
            .fixed_by("take it out of `exempt`, and give it a role"),
            _ => finding,
        };
        Explanation {
            calls: history.calls.iter().cloned().collect(),
            ..Explanation::new(pod.title(), self.node.clone(), finding, steps.into_list())
        }
    }

    /// A pod that has been deleted, or that the agent has not heard of yet.
    fn explain_unknown(
        &self,
        namespace: &str,
        name: &str,
        uid: Option<&str>,
        container: Option<&str>,
    ) -> Result<Explanation> {
        let title = format!("{namespace}/{name}");
        let mut steps = Steps::new(self);
        if uid.is_none()
            && let Some(history) = self.broker.records.history_named(namespace, name)
        {
            let history = history.of(container);
            let evidence = Evidence {
                entry: None,
                prospect: None,
                bypass: None,
                history: &history,
            };
            let title = format!("{namespace}/{}", history.name);
            steps.deleted();
            steps.calls(&evidence);
            return Ok(Explanation {
                calls: history.calls.iter().cloned().collect(),
                ..Explanation::new(
                    title,
                    self.node.clone(),
                    evidence.conclude(),
                    steps.into_list(),
                )
            });
        }
        let trouble = self.broker.resolver.pods.health().error;
        let trouble = trouble.map(|error| format!(", and its watch fails: {error}"));
        let unknown = format!(
            "the agent on {} knows no pod {title}{}",
            self.node,
            trouble.unwrap_or_default()
        );
        // Only the UID shows that there is such a pod.
        let history = self
            .broker
            .records
            .history(uid.context(unknown.clone())?)
            .unwrap_or_default();
        Ok(Explanation {
            calls: history.calls.into(),
            ..Explanation::new(
                title,
                self.node.clone(),
                Finding::new(Cause::PodUnknown, unknown),
                steps.into_list(),
            )
        })
    }

    fn why_not_intercepted(&self, pod: &Pod) -> Option<Finding> {
        let duty = self.duty.now();
        let outstanding = self.outstanding();
        let is_standing_by = self.mode() == Mode::Standby;
        match &self.flags.takeover_label {
            _ if is_standing_by && outstanding.is_empty() && self.flags.audit => {
                Some(Cause::Audit.into())
            }
            Some(label) if is_standing_by && outstanding.is_empty() => {
                let fix = format!("kubectl label node {} {label}=true --overwrite", self.node);
                Some(Finding::from(Cause::Standby).fixed_by(fix))
            }
            _ if is_standing_by || duty.hooks_fail() => Some(Finding::new(
                Cause::NodeNotReady,
                readiness::describe(&outstanding),
            )),
            _ if pod.host_network && duty.host_listener_fails() => Some(Finding::new(
                Cause::PortTaken,
                readiness::describe(&outstanding),
            )),
            _ => None,
        }
    }

    /// What keeps this pod's calls, and no other's, from the agent.
    fn why_unreachable(&self, pod: &Pod, history: &History, is_silent: bool) -> Option<Finding> {
        let uid = pod.cgroup_uid();
        if let Some(why) = self.broker.records.cannot_listen(uid) {
            return Some(Finding::new(Cause::PortTaken, why));
        }
        let relies_on_wire = pod.sandbox().is_some() || history.used_wire;
        let may_rely = relies_on_wire || is_silent && pod.needs_wire();
        if self.datapath.offers_wire() {
            let why = self
                .datapath
                .wire_faults()
                .remove(uid)
                .filter(|_| may_rely)?;
            return Some(Finding::new(Cause::NoWire, why));
        }
        if relies_on_wire {
            return Some(Cause::WireOff.into());
        }
        let unheard = "no call has come, and one from a sandbox or a nested container could not, since the wire is off";
        may_rely.then(|| {
            Finding::new(Cause::NotKnown, unheard)
                .fixed_by("if it has those, upgrade with --set wire=true")
        })
    }
}
