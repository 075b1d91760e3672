//! `revoke`: what cuts a workload off in an incident. It prints that, and changes nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    daemons::{Reach, Way, ask_all},
    output::{self, PLAIN, STRONG, paint},
};
use crate::{
    formats::{
        admin::Command,
        report::{Holder, RulesHealth},
    },
    model::{is_object_name, quote},
    support::clock,
};

/// Time to apply the rule. Until then the workload gets new keys, which must be void too.
const MARGIN: Duration = Duration::from_secs(120);

/// With `-o json`, this is the output.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Revocation {
    /// For the chart's `rules`.
    rule: Value,
    /// Every running pod that the rule cuts off.
    pods: BTreeSet<String>,
    /// Those of them that hold the node's keys.
    exempt_pods: BTreeSet<String>,
    issued_before: String,
    roles: Vec<RoleRevocation>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct RoleRevocation {
    role: String,
    policy: Value,
    /// Other pods whose keys the policy voids too.
    shared_with: BTreeSet<String>,
}

/// `target` is `NAMESPACE` or `NAMESPACE/POD`. Returns whether every agent said what its pods hold.
pub async fn run(reach: &Reach, target: &str) -> Result<bool> {
    let (namespace, pod) = target
        .split_once('/')
        .map_or((target, None), |(namespace, pod)| (namespace, Some(pod)));
    ensure!(
        is_object_name(namespace),
        "{} is no namespace's name",
        quote(namespace)
    );
    let way = reach.place.way().await?;
    if matches!(way, Way::Socket(_)) || reach.place.node.is_some() {
        output::warning("only one node is asked, and pods on others may hold other sessions");
    }
    let agents = way.agents(reach.place.node.as_deref()).await?;
    let mut holders = Vec::new();
    let mut is_complete = true;
    for (agent, answer) in agents
        .iter()
        .zip(ask_all::<Vec<Holder>>(&agents, &Command::Holders).await)
    {
        match answer {
            Ok(theirs) => holders.extend(theirs),
            Err(error) => {
                is_complete = false;
                output::warning(&format!(
                    "what the pods on {} hold is not known: {error:#}",
                    agent.node()
                ));
            }
        }
    }
    let account = pod.map(|pod| {
        let holder = holders
            .iter()
            .find(|holder| holder.namespace == namespace && holder.pod == pod);
        holder
            .map(|holder| holder.service_account.as_str())
            .with_context(|| format!("no agent knows the pod {target}: give the namespace alone"))
    });
    let revocation = plan(
        &holders,
        namespace,
        account.transpose()?,
        clock::now() + MARGIN,
    );
    if revocation.pods.is_empty() {
        output::warning(&format!("no pod of the namespace {namespace} is known"));
    }
    let rules = ask_all::<RulesHealth>(&agents, &Command::Rules).await;
    if let Some(fault) = rules.into_iter().find_map(|health| health.ok()?.error) {
        output::warning(&format!(
            "an agent's rules are not the newest, so check that the denial takes effect: {fault}"
        ));
    }
    reach.output.show(&revocation, text);
    Ok(is_complete)
}

/// By namespace and account, since a tenant can change a pod's name and labels.
fn plan(
    holders: &[Holder],
    namespace: &str,
    account: Option<&str>,
    issued_before: Timestamp,
) -> Revocation {
    let is_cut_off = |holder: &&Holder| {
        holder.namespace == namespace
            && account.is_none_or(|account| holder.service_account == account)
    };
    let (cut_off, others): (Vec<_>, Vec<_>) = holders.iter().partition(is_cut_off);
    let title = |holder: &&Holder| format!("{}/{}", holder.namespace, holder.pod);
    let issued_before = format!("{issued_before:.0}");

    let mut names_by_role = BTreeMap::<_, BTreeSet<_>>::new();
    for session in cut_off.iter().flat_map(|holder| &holder.sessions) {
        names_by_role
            .entry(session.role.as_str())
            .or_default()
            .insert(session.name.as_str());
    }
    let of_role = |(role, names): (&str, BTreeSet<&str>)| {
        let shares = |holder: &&&Holder| {
            holder
                .sessions
                .iter()
                .any(|session| session.role == role && names.contains(session.name.as_str()))
        };
        RoleRevocation {
            role: role.into(),
            policy: voiding_policy(&names, &issued_before),
            shared_with: others.iter().filter(shares).map(title).collect(),
        }
    };
    let rule = match account {
        Some(account) => {
            json!({"name": format!("revoke.{namespace}.{account}"), "match": {"namespace": namespace, "serviceAccount": account}, "deny": true})
        }
        None => {
            json!({"name": format!("revoke.{namespace}"), "match": {"namespace": namespace}, "deny": true})
        }
    };
    Revocation {
        rule,
        pods: cut_off.iter().map(title).collect(),
        exempt_pods: cut_off
            .iter()
            .filter(|holder| holder.exempt)
            .map(title)
            .collect(),
        roles: names_by_role.into_iter().map(of_role).collect(),
        issued_before,
    }
}

/// A session's `aws:userid` is its role's ID, a colon and its name. No name holds a wildcard.
fn voiding_policy(session_names: &BTreeSet<&str>, issued_before: &str) -> Value {
    let users: Vec<_> = session_names
        .iter()
        .map(|name| format!("*:{name}"))
        .collect();
    let condition = json!({"StringLike": {"aws:userid": users}, "DateLessThan": {"aws:TokenIssueTime": issued_before}});
    json!({"Version": "2012-10-17", "Statement": [{"Effect": "Deny", "Action": "*", "Resource": "*", "Condition": condition}]})
}

fn text(revocation: &Revocation) -> String {
    let Revocation {
        rule,
        pods,
        exempt_pods,
        issued_before,
        roles,
    } = revocation;
    let list = |pods: &BTreeSet<String>| {
        paint(
            PLAIN,
            Vec::from_iter(pods.iter().map(String::as_str)).join(", "),
        )
    };
    let mut parts = vec![
        paint(
            STRONG,
            format_args!("Add this to the chart's rules, and upgrade before {issued_before}:"),
        ),
        // JSON's strings are YAML's too, so a name such as `no` stays text.
        format!(
            "  - name: {}\n    match: {}\n    deny: true",
            rule["name"], rule["match"]
        ),
        format!("It cuts off {} running pod(s): {}", pods.len(), list(pods)),
    ];
    if rule["match"]["serviceAccount"].is_string() {
        parts.push("Whoever can make another service account there gets round it: then revoke the namespace.".into());
    }
    for RoleRevocation {
        role,
        policy,
        shared_with,
    } in roles
    {
        parts.push(paint(
            STRONG,
            format_args!("Put this policy on {role}, to void the keys that they hold:"),
        ));
        parts.push(format!("{policy:#}"));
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
    parts.push("Sessions of pods that have gone are in the agents' audit records. Nothing has been changed.".into());
    parts.join("\n\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{formats::report::SessionName, policy::AccessRules};

    #[test]
    fn it_names_who_shares_a_session_and_prints_a_rule_that_parses() {
        let holder = |namespace: &str, pod: &str, account: &str, session: &str| Holder {
            namespace: namespace.into(),
            pod: pod.into(),
            service_account: account.into(),
            exempt: false,
            sessions: [SessionName {
                role: "arn".into(),
                name: session.into(),
            }]
            .into(),
        };
        let holders = [
            holder("no", "a", "123", "kiam"),
            holder("no", "b", "123", "own"),
            holder("no", "c", "other", "kiam"),
            holder("shop", "d", "123", "apart"),
        ];
        let revocation = plan(&holders, "no", Some("123"), Timestamp::UNIX_EPOCH);
        assert_eq!(Vec::from_iter(&revocation.pods), ["no/a", "no/b"]);
        assert_eq!(Vec::from_iter(&revocation.roles[0].shared_with), ["no/c"]);
        let condition = &revocation.roles[0].policy["Statement"][0]["Condition"];
        assert_eq!(
            condition["StringLike"]["aws:userid"],
            json!(["*:kiam", "*:own"])
        );
        assert_eq!(
            condition["DateLessThan"]["aws:TokenIssueTime"],
            "1970-01-01T00:00:00Z"
        );
        let printed = text(&revocation);
        assert_eq!(
            AccessRules::parse(printed.split("\n\n").nth(1).unwrap())
                .unwrap()
                .names()
                .len(),
            1
        );
    }
}
