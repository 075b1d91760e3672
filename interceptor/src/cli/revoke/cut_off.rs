//! Whom a denial cuts off, and the IAM policies that void the keys which they hold.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::Subject;
use crate::{
    cli::output::{PLAIN, STRONG, paint},
    formats::report::{Holder, SessionName},
};

/// IAM's limit on a role's inline policies, all together.
const LONGEST_POLICY: usize = 10_240;

/// What follows from denying one [`Subject`].
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CutOff {
    /// For the chart's `rules`.
    rule: Value,
    /// Every running pod that the rule cuts off.
    pub pods: BTreeSet<String>,
    /// Those pods, running or not, that hold the node's keys.
    exempt_pods: BTreeSet<String>,
    issued_before: String,
    roles: Vec<RoleRevocation>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct RoleRevocation {
    role: String,
    policy: Value,
    /// Their sessions' names are too many for one policy, so it goes by the time alone.
    voids_every_session: bool,
    /// Other pods whose keys the policy voids too.
    shared_with: BTreeSet<String>,
}

/// `running` are all of the cluster's pods. `recorded` are those that were given keys, and may have gone.
pub fn plan(
    running: &[Holder],
    recorded: &[Holder],
    subject: &Subject,
    issued_before: Timestamp,
) -> CutOff {
    let Subject { namespace, account } = subject;
    let is_cut_off = |holder: &&Holder| {
        holder.namespace == *namespace
            && account
                .as_ref()
                .is_none_or(|account| holder.service_account == *account)
    };
    let (cut_off, others): (Vec<_>, Vec<_>) = running.iter().partition(is_cut_off);
    let mut ever = cut_off.clone();
    ever.extend(recorded.iter().filter(is_cut_off));
    let title = |holder: &&Holder| format!("{}/{}", holder.namespace, holder.pod);
    let issued_before = format!("{issued_before:.0}");

    let mut names_by_role = BTreeMap::<_, BTreeSet<_>>::new();
    for session in ever.iter().flat_map(|holder| &holder.sessions) {
        names_by_role
            .entry(session.role.as_str())
            .or_default()
            .insert(session.name.as_str());
    }
    let of_role = |(role, names): (&str, BTreeSet<&str>)| {
        let fits = voiding_policy(Some(&names), &issued_before)
            .to_string()
            .len()
            <= LONGEST_POLICY;
        let names = fits.then_some(&names);
        let is_voided = |session: &SessionName| {
            session.role == role && names.is_none_or(|names| names.contains(session.name.as_str()))
        };
        let shares = |holder: &&&Holder| holder.sessions.iter().any(is_voided);
        RoleRevocation {
            role: role.into(),
            policy: voiding_policy(names, &issued_before),
            voids_every_session: !fits,
            shared_with: others.iter().filter(shares).map(title).collect(),
        }
    };
    CutOff {
        rule: subject.rule(&format!("revoke.{}", subject.dotted())),
        pods: cut_off.iter().map(title).collect(),
        exempt_pods: ever
            .iter()
            .filter(|holder| holder.exempt)
            .map(title)
            .collect(),
        roles: names_by_role.into_iter().map(of_role).collect(),
        issued_before,
    }
}

/// A session's `aws:userid` is its role's ID, a colon and its name. No name holds a wildcard.
fn voiding_policy(session_names: Option<&BTreeSet<&str>>, issued_before: &str) -> Value {
    let mut condition = json!({"DateLessThan": {"aws:TokenIssueTime": issued_before}});
    if let Some(names) = session_names {
        let users: Vec<_> = names.iter().map(|name| format!("*:{name}")).collect();
        condition["StringLike"] = json!({"aws:userid": users});
    }
    json!({"Version": "2012-10-17", "Statement": [{"Effect": "Deny", "Action": "*", "Resource": "*", "Condition": condition}]})
}

impl CutOff {
    /// The rule, for the chart's values.
    pub fn rule_as_text(&self) -> String {
        let Self {
            rule,
            issued_before,
            ..
        } = self;
        let heading = format!(
            "Add this to the chart's rules and upgrade before {issued_before}, or repeat this with --apply:"
        );
        // JSON's strings are YAML's too, so a name such as `no` stays text.
        format!(
            "{}\n\n  - name: {}\n    match: {}\n    deny: true",
            paint(STRONG, heading),
            rule["name"],
            rule["match"]
        )
    }

    /// Who is cut off, and what is left to do in IAM.
    pub fn as_text(&self) -> String {
        let Self {
            rule,
            pods,
            exempt_pods,
            issued_before,
            roles,
        } = self;
        let list = |pods: &BTreeSet<String>| {
            paint(
                PLAIN,
                Vec::from_iter(pods.iter().map(String::as_str)).join(", "),
            )
        };
        let mut parts = vec![format!(
            "It cuts off {} running pod(s): {}",
            pods.len(),
            list(pods)
        )];
        if rule["match"]["serviceAccount"].is_string() {
            parts.push("Whoever can make another service account there gets round it: then revoke the namespace.".into());
        }
        for RoleRevocation {
            role,
            policy,
            voids_every_session,
            shared_with,
        } in roles
        {
            parts.push(paint(
                STRONG,
                format_args!("Put this policy on {role}, to void the keys that they hold:"),
            ));
            parts.push(format!("{policy:#}"));
            if *voids_every_session {
                parts.push("IAM has no room for all their sessions' names, so it voids every earlier session of the role.".into());
            }
            parts.push(match shared_with.len() {
            0 => "No other pod shares those sessions.".into(),
            _ => format!("It also voids the keys of {}. After {issued_before}, run `interceptor flush` for that role and restart them.", list(shared_with)),
        });
        }
        if !exempt_pods.is_empty() {
            parts.push(format!(
                "{} hold their nodes' own keys: revoke the sessions of the nodes' role in IAM.",
                list(exempt_pods)
            ));
        }
        if roles.is_empty() && exempt_pods.is_empty() {
            parts.push("No key of theirs is known to be valid still.".into());
        }
        parts.join("\n\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{AccessRules, RulesInForce};

    fn holder(namespace: &str, pod: &str, account: &str, session: &str) -> Holder {
        Holder {
            namespace: namespace.into(),
            pod: pod.into(),
            service_account: account.into(),
            exempt: false,
            sessions: [SessionName {
                role: "arn".into(),
                name: session.into(),
            }]
            .into(),
        }
    }

    #[test]
    fn a_policy_that_iam_would_refuse_goes_by_the_time_alone() {
        let of_shop = (0..200).map(|index| holder("shop", "a", "a", &format!("{index:064}")));
        let holders: Vec<_> = of_shop.chain([holder("bank", "b", "b", "apart")]).collect();
        let subject = Subject {
            namespace: "shop".into(),
            account: None,
        };
        let role = plan(&holders, &[], &subject, Timestamp::UNIX_EPOCH)
            .roles
            .remove(0);
        let condition = json!({"DateLessThan": {"aws:TokenIssueTime": "1970-01-01T00:00:00Z"}});
        assert_eq!(role.policy["Statement"][0]["Condition"], condition);
        assert_eq!(Vec::from_iter(&role.shared_with), ["bank/b"]);
    }

    #[test]
    fn it_names_who_shares_a_session_and_prints_a_rule_that_parses() {
        let holders = [
            holder("no", "a", "123", "kiam"),
            holder("no", "b", "123", "own"),
            holder("no", "c", "other", "kiam"),
            holder("shop", "d", "123", "apart"),
        ];
        let subject = Subject {
            namespace: "no".into(),
            account: Some("123".into()),
        };
        let gone = [
            holder("no", "job", "123", "gone"),
            holder("no", "other", "other", "spared"),
        ];
        let revocation = plan(&holders, &gone, &subject, Timestamp::UNIX_EPOCH);
        assert_eq!(Vec::from_iter(&revocation.pods), ["no/a", "no/b"]);
        assert_eq!(Vec::from_iter(&revocation.roles[0].shared_with), ["no/c"]);
        let condition = &revocation.roles[0].policy["Statement"][0]["Condition"];
        assert_eq!(
            condition["StringLike"]["aws:userid"],
            json!(["*:gone", "*:kiam", "*:own"])
        );
        assert_eq!(
            condition["DateLessThan"]["aws:TokenIssueTime"],
            "1970-01-01T00:00:00Z"
        );
        let printed = revocation.rule_as_text();
        let rules = AccessRules::parse(printed.split("\n\n").nth(1).unwrap()).unwrap();
        assert_eq!(RulesInForce::of(rules.into(), 0).all().count(), 1);
    }
}
