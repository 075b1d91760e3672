//! Walks one pod's path, from the hooks to STS, and finds the first thing that is wrong.

use anyhow::{Context, Result};

use super::{Inspector, bypass};
use crate::{
    broker::{Assignment, CallHistory, Entry, Lease},
    formats::{
        Outcome, readiness,
        report::{Diagnosis, Explanation, Mode, Step},
    },
    model::{Bypass, FailureKind, Pod, RoleArn, quote},
    policy::{Decision, Refusal, Unfilled},
    support::clock::{self, spoken},
};

struct Finding {
    verdict: Diagnosis,
    cause: String,
    fix: Option<String>,
    trust_policy: Option<serde_json::Value>,
}

fn finding(verdict: Diagnosis, cause: impl Into<String>, fix: Option<String>) -> Finding {
    Finding {
        verdict,
        cause: cause.into(),
        fix,
        trust_policy: None,
    }
}

struct Walk<'a> {
    inspector: &'a Inspector,
    pod: &'a Pod,
    steps: Vec<Step>,
}

impl Inspector {
    /// Fails if this agent does not know the pod.
    pub(super) fn explain(&self, namespace: &str, name: &str) -> Result<Explanation> {
        let entry = self
            .roster()
            .select(|pod| pod.namespace == namespace && pod.name == name)
            .pop();
        let entry = entry.with_context(|| {
            let trouble = self
                .broker
                .resolver
                .pods
                .health()
                .error
                .map(|error| format!(", and its watch fails: {error}"));
            format!(
                "the agent on {} knows no pod {namespace}/{name}{}",
                self.node,
                trouble.unwrap_or_default()
            )
        })?;
        let mut walk = Walk {
            inspector: self,
            pod: &entry.pod,
            steps: Vec::new(),
        };
        let history = self
            .broker
            .history(entry.pod.cgroup_uid())
            .unwrap_or_default();
        let not_intercepted = walk.interception();
        walk.cgroup();
        walk.rules(&entry);
        let findings = entry
            .assignments()
            .map(|(container, assignment)| walk.assignment(container, assignment));
        let worst = findings
            .max_by_key(|finding| finding.verdict)
            .context("the pod has no containers")?;
        let finding = not_intercepted.unwrap_or_else(|| walk.calls(&history, worst));
        Ok(Explanation {
            pod: entry.pod.title(),
            node: self.node.clone(),
            verdict: finding.verdict,
            cause: finding.cause,
            fix: finding.fix,
            trust_policy: finding.trust_policy,
            steps: walk.steps,
            calls: history.calls.into(),
        })
    }
}

impl Walk<'_> {
    fn step(&mut self, ok: bool, name: &str, detail: impl Into<String>) {
        self.steps.push(Step {
            ok,
            name: name.into(),
            detail: detail.into(),
        });
    }

    fn interception(&mut self) -> Option<Finding> {
        let Inspector {
            node, flags, duty, ..
        } = self.inspector;
        let mode = self.inspector.mode();
        let duty = duty.now();
        let is_broken = duty.hooks_fail() || self.pod.host_network && duty.host_listener_fails();
        if mode != Mode::Standby && !is_broken {
            self.step(
                true,
                "node",
                format!("{node} is {mode}, and its hooks work"),
            );
            return None;
        }
        let outstanding = self.inspector.outstanding();
        let (cause, fix) = match &flags.takeover_label {
            _ if flags.audit && outstanding.is_empty() => (
                "the agent only audits".into(),
                "read `interceptor inventory`, and then upgrade with audit=false".into(),
            ),
            Some(label) if outstanding.is_empty() => (
                "the node is in standby".into(),
                format!("kubectl label node {node} {label}=true"),
            ),
            _ => (
                readiness::describe(&outstanding),
                "run `interceptor preflight` in the agent's pod".into(),
            ),
        };
        self.step(false, "node", &cause);
        Some(finding(Diagnosis::NotIntercepted, cause, Some(fix)))
    }

    fn cgroup(&mut self) {
        match self
            .inspector
            .datapath
            .kernel
            .callers
            .pods()
            .into_iter()
            .find(|(cgroup, _)| cgroup.uid == self.pod.cgroup_uid())
        {
            Some((cgroup, id)) => self.step(
                true,
                "cgroup",
                format!("{} (ID {id})", cgroup.path.display()),
            ),
            None => self.step(
                false,
                "cgroup",
                "there is none: the pod has not started, or has finished",
            ),
        }
    }

    fn assignment(&mut self, container: Option<&str>, assignment: &Assignment) -> Finding {
        let roster = self.inspector.roster();
        let pod = self.pod;
        let policy = &roster.policy;
        if let Decision::Exempt(rule) = &assignment.decision {
            self.step(true, "exempt", rule.to_string());
            let overridden = policy.overridden_role(pod, rule);
            overridden
                .as_ref()
                .inspect(|warning| self.step(false, "annotation", *warning));
            let fix = overridden.map(|_| "narrow the exemption, or remove the annotation".into());
            return finding(
                Diagnosis::Exempt,
                format!("it uses the node's role, by {rule}"),
                fix,
            );
        }
        container.inspect(|name| self.step(true, "container", *name));
        let flags = &self.inspector.flags.common.policy;
        if let Some(warning) = flags.replaced_base() {
            self.step(true, "base ARN", warning);
        }
        if flags.discover_default_role && !pod.annotations.contains_key(&policy.role_key) {
            self.step(
                true,
                "default",
                "it gets the node's role, by --discover-default-role",
            );
        }
        let asked = roster.with_facts(pod, |facts| policy.asked_role(facts, container));
        let annotation = pod.annotations.get(&policy.role_key);
        let detail = annotation.map_or("is not set".into(), |role| format!("is {}", quote(role)));
        self.step(
            !matches!(
                asked,
                Err(Refusal::BadAnnotation { .. } | Refusal::NotEnabled { .. })
            ),
            "annotation",
            format!("{} {detail}", policy.role_key),
        );
        match asked {
            Ok(Some((role, Some(rule)))) if policy.delegate => self.step(
                true,
                "role",
                format!("{role}, by {rule}, unless it has a web identity"),
            ),
            Ok(Some((role, Some(rule)))) => self.step(true, "role", format!("{role}, by {rule}")),
            Ok(Some((role, None))) => self.permission(&role),
            _ => {}
        }
        match (&assignment.decision, assignment.leased()) {
            (Decision::Refused(unread @ Refusal::RulesUnread), _) => finding(
                Diagnosis::Unavailable,
                unread.cause(),
                Some(self.fix(unread)),
            ),
            (Decision::Refused(refusal), _) => {
                finding(Diagnosis::Refused, refusal.cause(), Some(self.fix(refusal)))
            }
            (Decision::Granted(_), Some(lease)) if !lease.has_no_role() => self.session(lease),
            (Decision::Granted(_), None) => finding(
                Diagnosis::Refused,
                "it has finished, or changes its role too often",
                None,
            ),
            _ => self.no_role(),
        }
    }

    /// Which named rules match, and what they set besides the role.
    fn rules(&mut self, entry: &Entry) {
        if let Some(fault) = self.inspector.rules.health().error {
            self.step(false, "rule book", fault);
        }
        let roster = self.inspector.roster();
        let (names, terms) = roster.with_facts(self.pod, |facts| {
            let matched = roster.policy.matched(facts);
            (
                Vec::from_iter(matched.names()).join(", "),
                matched.session_terms(),
            )
        });
        if names.is_empty() {
            return;
        }
        self.step(entry.denial().is_none(), "rules", names);
        if let Some((rule, _)) = terms.ok().and_then(|terms| terms.narrowing) {
            self.step(
                true,
                "policy",
                format!("the rule {rule} narrows its session, which can cause an AccessDenied"),
            );
        }
        let metadata = Vec::from_iter(entry.metadata.items());
        if !metadata.is_empty() {
            self.step(
                true,
                "metadata",
                format!("it may also read {}", metadata.join(", ")),
            );
        }
    }

    fn permission(&mut self, role: &RoleArn) {
        let roster = self.inspector.roster();
        let (is_by_rule, permission) = roster.with_facts(self.pod, |facts| {
            (
                roster.policy.matched(facts).permission(role).is_ok(),
                roster.policy.permit(facts, role),
            )
        });
        // The server judges namespaces' annotations, with settings of its own.
        if roster.policy.delegate && !is_by_rule {
            return;
        }
        self.step(true, "role", role.as_str());
        match permission {
            Ok(how) => self.step(true, if is_by_rule { "rule" } else { "namespace" }, how),
            Err(refusal) => self.step(false, "namespace", refusal.cause()),
        }
    }

    fn fix(&self, refusal: &Refusal) -> String {
        match refusal {
            Refusal::NoRule { fix, .. } => fix.clone(),
            Refusal::NotAllowed { namespace, .. } => {
                format!("add the role to that annotation: kubectl edit namespace {namespace}")
            }
            Refusal::NotEnabled { flag, .. } => {
                format!("start the agent with {flag}, or remove the annotation")
            }
            Refusal::BadAnnotation { key, .. } => {
                format!("correct {key} in the workload's pod template")
            }
            Refusal::Misspelt { key, meant } => format!("rename the annotation {key} to {meant}"),
            Refusal::Denied(rule) => format!(
                "remove {rule} from the chart's `rules`, once the pod may have credentials again"
            ),
            Refusal::NoAccessRule { .. } => {
                "add the role to the `allow` of a rule that matches the pod, or name another".into()
            }
            Refusal::Unfilled {
                why: Unfilled::MissingLabel(key),
                ..
            } => format!("kubectl label namespace {} {key}=VALUE", self.pod.namespace),
            Refusal::BadRole { rule, .. } => format!("correct the role of {rule}"),
            Refusal::TwoPolicies { .. } => "let only one rule with a policy match the pod".into(),
            Refusal::OwnPolicy { key, .. } => {
                format!("remove {key} from the workload's pod template")
            }
            Refusal::StaticPod => "let it use its node's role, with an `exempt` entry".into(),
            _ => "see `interceptor status`".into(),
        }
    }

    fn no_role(&self) -> Finding {
        let policy = &self.inspector.roster().policy;
        let misspelt = self
            .pod
            .annotations
            .keys()
            .find_map(|key| Some((key, policy.keys.misspelling(key)?)));
        let fix = match misspelt {
            Some((key, meant)) => format!("rename the annotation {key} to {meant}"),
            None => format!(
                "put {} on the pod template (one on the Deployment itself does not count)",
                policy.role_key
            ),
        };
        finding(Diagnosis::NoRole, "it asks for no role", Some(fix))
    }

    fn session(&mut self, lease: &Lease) -> Finding {
        let source = if self.inspector.roster().policy.delegate {
            "server"
        } else {
            "STS"
        };
        let session = lease.session();
        let failure = lease.failure();
        if let Some(session) = &session {
            let id = session.request_id.as_deref().unwrap_or("unknown");
            self.step(
                true,
                source,
                format!(
                    "gave {} as session {} (request ID {id})",
                    session.access_key_id, session.name
                ),
            );
            self.step(
                true,
                "expiry",
                format!(
                    "{:.0}, in {}",
                    session.expires,
                    spoken(clock::until(session.expires))
                ),
            );
        }
        if let Some((failure, at)) = &failure {
            self.step(false, source, format!("at {at:.0}: {failure}"));
        }
        let (failure, verdict, fix) = match (session, failure) {
            (Some(session), _) => {
                let fix = format!(
                    "an AccessDenied from another service comes from the permissions of {}",
                    session.role.name()
                );
                return finding(
                    Diagnosis::Fine,
                    format!("it is served valid credentials for {}", session.role),
                    Some(fix),
                );
            }
            (None, None) => {
                return finding(
                    Diagnosis::Unavailable,
                    "its first session is still being fetched",
                    None,
                );
            }
            (None, Some((failure, _))) => match failure.kind {
                FailureKind::Denied if failure.trust_policy.is_some() => (
                    failure,
                    Diagnosis::StsRefused,
                    "check that the role exists, and give it this trust policy",
                ),
                FailureKind::Denied => (failure, Diagnosis::StsRefused, "correct what STS names"),
                FailureKind::Unavailable => (
                    failure,
                    Diagnosis::Unavailable,
                    "it is retried; restore what the cause names",
                ),
                _ => (
                    failure,
                    Diagnosis::Refused,
                    "correct the annotation that the cause names",
                ),
            },
        };
        Finding {
            trust_policy: failure.trust_policy,
            ..finding(verdict, failure.message, Some(fix.into()))
        }
    }

    /// What the pod actually did can matter more than what it would get.
    fn calls(&mut self, history: &CallHistory, otherwise: Finding) -> Finding {
        if let Some(why) = &history.cannot_listen {
            self.step(false, "listener", why);
            let fix = "free that port in the pod, or choose another --listener-port";
            return finding(Diagnosis::Unavailable, why, Some(fix.into()));
        }
        let turned_away = history
            .calls
            .back()
            .filter(|call| matches!(call.outcome, Outcome::BadToken | Outcome::Limited));
        if let Some(reason) = turned_away.and_then(|call| call.reason.clone()) {
            return finding(
                Diagnosis::Refused,
                reason,
                Some("update or slow down the pod's SDK".into()),
            );
        }
        if history.asked_for_role || otherwise.verdict == Diagnosis::Exempt {
            return otherwise;
        }
        let never = format!(
            "it has not asked for a role since the agent started, {} ago",
            spoken(self.inspector.started.elapsed())
        );
        self.step(false, "calls", &never);
        let applies = |bypass: &&Bypass| {
            !matches!(bypass, Bypass::Sandbox(_)) || !self.inspector.datapath.offers_wire()
        };
        match self.pod.bypasses.iter().find(applies).map(bypass::describe) {
            Some((cause, fix)) => finding(Diagnosis::NeverCalled, cause, Some(fix.into())),
            None if otherwise.verdict == Diagnosis::Fine => {
                let fix = "look for keys in envFrom, ~/.aws or the code; an SDK asks only when it first needs credentials";
                finding(
                    Diagnosis::NeverCalled,
                    format!("its credentials are ready, but {never}"),
                    Some(fix.into()),
                )
            }
            None => otherwise,
        }
    }
}
