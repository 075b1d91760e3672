//! Lists each thing that was looked at on a pod's path, from the node to STS.

use super::Inspector;
use crate::{
    broker::{Assignment, Entry, diagnosis::Evidence},
    formats::{Cause, Finding, Route, report::Step},
    identity::PodCgroup,
    kernel::CgroupId,
    model::{Pod, RoleArn, quote},
    policy::{CONTAINER_ROLES, Decision, Refusal},
    support::clock::{self, spoken},
};

/// In the order in which they are added.
pub struct Steps<'a> {
    inspector: &'a Inspector,
    list: Vec<Step>,
}

impl<'a> Steps<'a> {
    pub fn new(inspector: &'a Inspector) -> Self {
        Self {
            inspector,
            list: Vec::new(),
        }
    }

    /// The steps, in the order in which they were added.
    pub fn into_list(self) -> Vec<Step> {
        self.list
    }

    fn add(&mut self, ok: bool, name: &str, detail: impl Into<String>) {
        self.list.push(Step::new(ok, name, detail));
    }

    /// Whether calls are redirected there.
    pub fn node(&mut self, fault: Option<&Finding>) {
        let working = || {
            format!(
                "{} is {}, and its hooks work",
                self.inspector.node,
                self.inspector.mode()
            )
        };
        self.add(
            fault.is_none(),
            "node",
            fault.map_or_else(working, |fault| fault.detail.clone()),
        );
    }

    /// What the pod is known by.
    pub fn cgroup(&mut self, cgroup: Option<&(PodCgroup, CgroupId)>, has_ended: bool) {
        match cgroup {
            _ if has_ended => self.add(true, "cgroup", "the pod has ended"),
            Some((cgroup, id)) => self.add(
                true,
                "cgroup",
                format!("{} (ID {id})", cgroup.path.display()),
            ),
            None => self.add(false, "cgroup", "there is none: the pod has not started"),
        }
    }

    /// In place of all that rests on the pod's object.
    pub fn deleted(&mut self) {
        self.add(
            true,
            "pod",
            "it has been deleted, so only its calls are known",
        );
    }

    /// Its wire, its rules, and the way to each container's session.
    pub fn pod(&mut self, entry: &Entry) {
        let datapath = &self.inspector.datapath;
        let uid = entry.pod.cgroup_uid();
        if let Some(why) = datapath.wire_faults().remove(uid) {
            self.add(false, "wire", why);
        } else if datapath.has_wire(uid) {
            let refusal = entry.refusal_on_wire.as_ref().map(ToString::to_string);
            self.add(
                refusal.is_none(),
                "wire",
                refusal.unwrap_or("sandboxes and nested containers are served".into()),
            );
        } else if entry.pod.needs_wire() && !datapath.offers_wire() {
            self.add(
                false,
                "wire",
                "it is off, so sandboxes and nested containers are blocked",
            );
        } else if entry.pod.privileged && entry.pod.host_network && entry.exemption().is_none() {
            self.add(
                true,
                "wire",
                "a pod on the host's network has none, so containers nested in it are blocked",
            );
        }
        self.rules(entry);
        self.metadata(entry);
        for (container, assignment) in entry.assignments() {
            container.inspect(|name| self.add(true, "container", *name));
            if let Decision::Exempt(rule) = &assignment.decision {
                self.add(true, "exempt", rule.to_string());
                let overridden = self
                    .inspector
                    .roster()
                    .policy
                    .overridden_role(&entry.pod, rule);
                overridden
                    .into_iter()
                    .for_each(|warning| self.add(false, "annotation", warning));
            } else {
                self.role(&entry.pod, container);
                self.session(assignment);
            }
        }
    }

    /// What has become of its calls.
    pub fn calls(&mut self, evidence: &Evidence) {
        let mut groups: Vec<_> = evidence.history.groups.iter().collect();
        groups.sort_by_key(|group| group.last);
        for group in groups {
            let Finding {
                cause, detail, fix, ..
            } = &group.finding;
            let by = group
                .container
                .as_ref()
                .map(|name| format!("in {name}, "))
                .unwrap_or_default();
            let when = format!("{by}{} time(s), last at {:.0}", group.count, group.last);
            match cause {
                Cause::Served if group.route == Route::Credentials => {
                    self.add(true, "fetched", when)
                }
                Cause::PathBlocked if evidence.is_still_blocked(group) => {
                    let fix = fix
                        .as_ref()
                        .map(|fix| format!("; {fix}"))
                        .unwrap_or_default();
                    self.add(
                        false,
                        "blocked",
                        format!("{when}: {}{fix}", group.path.as_deref().unwrap_or_default()),
                    );
                }
                Cause::Served | Cause::PathBlocked | Cause::NoRoleByChoice => {}
                _ => {
                    let name = if group.is_mended {
                        "earlier call"
                    } else {
                        "call"
                    };
                    let detail = format!("{when}, for {}: {detail}", group.route);
                    self.add(group.is_mended, name, detail);
                }
            }
        }
    }

    fn role(&mut self, pod: &Pod, container: Option<&str>) {
        let roster = self.inspector.roster();
        let policy = &roster.policy;
        let flags = &self.inspector.flags.common.policy;
        if let Some(warning) = flags.replaced_base() {
            self.add(true, "base ARN", warning);
        }
        let asked = roster.with_facts(pod, |facts| policy.asked_role(facts, container));
        let is_valid = !matches!(
            asked,
            Err(Refusal::BadAnnotation { .. } | Refusal::NotEnabled { .. })
        );
        let said = |key: &str| match pod.annotations.get(key) {
            Some(value) => format!("{key} is {}", quote(value)),
            None => format!("{key} is not set"),
        };
        match container {
            Some(_) => self.add(
                is_valid,
                "annotation",
                format!("{}, and {}", said(CONTAINER_ROLES), said(&policy.role_key)),
            ),
            None => self.add(is_valid, "annotation", said(&policy.role_key)),
        }
        match asked {
            Ok(Some((role, Some(rule)))) if policy.delegate => {
                self.add(
                    true,
                    "role",
                    format!("{role}, by {rule}, unless it has a web identity"),
                );
            }
            Ok(Some((role, Some(rule)))) => self.add(true, "role", format!("{role}, by {rule}")),
            Ok(Some((role, None))) => self.permission(pod, &role),
            Ok(None) if container.is_some() => self.add(true, "role", "none"),
            _ => {}
        }
    }

    /// Which named rules match, and what they set besides the role.
    fn rules(&mut self, entry: &Entry) {
        let pod = &entry.pod;
        if let Some(fault) = self.inspector.rules.health().error {
            self.add(false, "rules' ConfigMap", fault);
        }
        let roster = self.inspector.roster();
        let (names, terms) = roster.with_facts(pod, |facts| {
            let matched = roster.policy.matched(facts);
            (
                Vec::from_iter(matched.names()).join(", "),
                matched.session_terms(),
            )
        });
        if names.is_empty() {
            return;
        }
        self.add(entry.denial().is_none(), "rules", names);
        if let Some((rule, _)) = terms.ok().and_then(|terms| terms.narrowing) {
            self.add(
                true,
                "policy",
                format!("the rule {rule} narrows its session, which can cause an AccessDenied"),
            );
        }
    }

    /// What is opened to it, by rules and by flags alike.
    fn metadata(&mut self, entry: &Entry) {
        let metadata = Vec::from_iter(entry.metadata.items());
        if !metadata.is_empty() {
            self.add(
                true,
                "metadata",
                format!("it may also read {}", metadata.join(", ")),
            );
        }
    }

    fn permission(&mut self, pod: &Pod, role: &RoleArn) {
        let roster = self.inspector.roster();
        let (is_by_rule, permission) = roster.with_facts(pod, |facts| {
            (
                roster.policy.matched(facts).permission(role).is_ok(),
                roster.policy.permit(facts, role),
            )
        });
        // The server judges namespaces' annotations, with settings of its own.
        if roster.policy.delegate && !is_by_rule {
            return;
        }
        self.add(true, "role", role.as_str());
        match permission {
            Ok(how) => self.add(true, if is_by_rule { "rule" } else { "namespace" }, how),
            Err(refusal) => self.add(false, "namespace", refusal.cause()),
        }
    }

    fn session(&mut self, assignment: &Assignment) {
        let source = if self.inspector.roster().policy.delegate {
            "server"
        } else {
            "STS"
        };
        let session = assignment.leased().and_then(|lease| lease.session());
        let own_reading = assignment.own.as_ref().map(|own| &own.decision);
        let terms = match (&session, own_reading, &assignment.decision) {
            (Some(session), ..) if !session.terms.is_empty() => session.terms.clone(),
            (_, Some(Decision::Granted(request)), _) | (_, None, Decision::Granted(request)) => {
                request.terms()
            }
            _ => Vec::new(),
        };
        terms
            .into_iter()
            .for_each(|(name, detail)| self.add(true, &name, detail));
        if let Some(session) = session {
            let id = session.request_id.as_deref().unwrap_or("unknown");
            self.add(
                true,
                source,
                format!(
                    "gave {} as session {} (request ID {id})",
                    session.access_key_id, session.name
                ),
            );
            self.add(
                true,
                "expiry",
                format!(
                    "{:.0}, in {}",
                    session.expires,
                    spoken(clock::until(session.expires))
                ),
            );
        }
        let lease = assignment.leased().filter(|lease| !lease.has_no_role());
        if let Some((failure, at)) = lease.and_then(|lease| lease.failure()) {
            self.add(false, source, format!("at {at:.0}: {failure}"));
        }
    }
}
