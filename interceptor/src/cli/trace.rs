//! `trace`: who was given a key or a role, from the nodes' records.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::Serialize;

use super::{
    coverage,
    daemons::{Daemon, Way, ask_all},
    output::{self, PLAIN, paint, table},
    reach::Reach,
};
use crate::{
    formats::{
        admin::Command,
        record::{Coverage, FoundKeys, GivenKey, KeyQuery},
    },
    support::clock,
};

/// For `--help`.
pub const EXAMPLES: &str = "Examples:
  interceptor trace ASIAXXXXXXXXXXXXXXXX
  interceptor trace --role payments-writer --since 24h -o json";

#[derive(clap::Args)]
pub struct Flags {
    /// As in CloudTrail's userIdentity.accessKeyId
    #[arg(required_unless_present = "role")]
    access_key_id: Option<String>,
    /// Instead, every key of this role, by its name or its ARN
    #[arg(long, conflicts_with = "access_key_id")]
    role: Option<String>,
    /// Only keys that were given or still valid this long ago or later, such as 24h
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
    #[command(flatten)]
    reach: Reach,
}

/// What the nodes' records say. With `-o json`, this is the output.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Trace {
    /// Oldest first, each once for each pod.
    pub keys: Vec<GivenKey>,
    /// By node.
    pub coverage: BTreeMap<String, Coverage>,
    /// Each says which node has not told all, and why.
    pub unanswered: Vec<String>,
    pub not_known: Vec<String>,
}

/// Returns whether something was found, and every node answered.
pub async fn run(flags: &Flags) -> Result<bool> {
    let Flags {
        access_key_id,
        role,
        since,
        reach,
    } = flags;
    let access_key_id = access_key_id
        .as_ref()
        .map(|typed| typed.trim().to_uppercase());
    if let Some(id) = &access_key_id {
        let is_id =
            (16..=32).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        // What was typed may be the secret key, so it is not repeated.
        ensure!(
            is_id,
            "that is no access key ID, which has 20 letters and digits; for a role, use --role"
        );
    }
    let role = role.as_deref().map(role_in);
    ensure!(role != Some(""), "--role is empty");
    let query = KeyQuery {
        access_key_id,
        role: role.map(Into::into),
        namespace: reach.scope.namespace.clone(),
        pod: None,
        since: since.and_then(|span| clock::now().checked_sub(span).ok()),
    };
    let way = reach.place.way().await?;
    let agents = way.agents(reach.place.node.as_deref()).await?;
    let mut trace = Trace::of(&agents, &query).await;
    if matches!(way, Way::Socket(_)) || reach.place.node.is_some() {
        trace.not_known.push("Only one node was asked.".into());
    } else {
        let bare = way.nodes_without(&agents).await?;
        let bare =
            (!bare.is_empty()).then(|| format!("No agent runs on {}.", coverage::some_of(&bare)));
        trace.not_known.extend(bare);
    }
    let only = reach.scope.namespace.iter();
    trace
        .not_known
        .extend(only.map(|name| format!("Only the namespace {name} was searched.")));
    trace.not_known.extend([
        "A node that no longer exists has taken its record with it. Its keys are in the audit log, if you keep that.".into(),
        "Keys that did not come through an agent: those of IRSA and Pod Identity, of roles that a pod assumes itself, \
         and the node's own for exempt hostNetwork pods.".into(),
    ]);
    reach.output.show(&trace, |trace| text(trace, role));
    Ok(!trace.keys.is_empty() && trace.unanswered.is_empty())
}

/// CloudTrail shows a session's ARN, which has the role's name in it.
fn role_in(typed: &str) -> &str {
    let of_session = typed
        .split_once(":assumed-role/")
        .and_then(|(_, rest)| rest.split('/').next());
    of_session.unwrap_or(typed).trim().trim_start_matches('/')
}

impl Trace {
    /// Asks each of these agents.
    pub async fn of(agents: &[Daemon], query: &KeyQuery) -> Self {
        let mut trace = Self::default();
        let answers = ask_all::<FoundKeys>(agents, &Command::Trace(query.clone())).await;
        for (agent, answer) in agents.iter().zip(answers) {
            trace.add(agent.node(), answer);
        }
        // An agent that restarts records the keys again that it gives again.
        trace.keys.sort_by_key(|key| key.time);
        let mut seen = HashSet::new();
        trace
            .keys
            .retain(|key| seen.insert((key.access_key_id.clone(), key.pod_uid.clone())));

        let gaps = trace.gaps(query.since, query.namespace.as_deref());
        trace.not_known.extend(gaps);
        trace
    }

    /// What the records lack from that time on, one sentence for each.
    pub fn gaps(&self, since: Option<Timestamp>, namespace: Option<&str>) -> Vec<String> {
        let late = coverage::beginning(&self.coverage).filter(|&(start, _)| Some(start) > since);
        let late = late.map(|(start, node)| {
            format!("Before {start:.0}, the records are not whole: that of {node} begins then.")
        });
        late.into_iter()
            .chain(coverage::limits(&self.coverage, since, namespace))
            .collect()
    }

    fn add(&mut self, node: &str, answer: Result<FoundKeys>) {
        let found = match answer {
            Ok(found) => found,
            Err(error) => {
                return self
                    .unanswered
                    .push(format!("{node} did not answer: {error:#}"));
            }
        };
        if found.left_out > 0 {
            self.unanswered.push(format!(
                "{node} left out its oldest {} keys: narrow --since or -n",
                found.left_out
            ));
        }
        if found.stands_by {
            self.not_known.push(format!(
                "{node} stands by, so its pods get their keys elsewhere."
            ));
        }
        self.keys.extend(found.keys);
        self.coverage.insert(node.into(), found.coverage);
    }
}

fn text(trace: &Trace, role: Option<&str>) -> String {
    let mut by_pod = BTreeMap::<_, Vec<&GivenKey>>::new();
    for key in &trace.keys {
        by_pod
            .entry((&key.pod_uid, &key.role, &key.by))
            .or_default()
            .push(key);
    }
    let mut groups: Vec<_> = by_pod.into_values().collect();
    groups.sort_by_key(|keys| keys[0].time);
    let row = |keys: Vec<&GivenKey>| {
        let first = keys[0];
        let ids = match keys.len() {
            1 => first.access_key_id.clone(),
            count => format!("{count} keys"),
        };
        let valid_until = keys.iter().filter_map(|key| key.expires).max();
        [
            format!("{:.0}", first.time),
            valid_until.map_or("-".into(), |time| format!("{time:.0}")),
            ids,
            format!("{}/{}", first.namespace, first.pod),
            first.workload.clone(),
            first.node.clone(),
            first.role.clone(),
            first.by.clone(),
        ]
        .map(|cell| paint(PLAIN, cell))
    };
    let header = [
        "GIVEN",
        "VALID UNTIL",
        "KEY",
        "POD",
        "WORKLOAD",
        "NODE",
        "ROLE",
        "BY",
    ];
    let found = match groups.len() {
        0 if let Some(role) = role => {
            paint(PLAIN, format_args!("No node's record has a key of {role}."))
        }
        0 => "No node's record has such a key.".into(),
        _ => table(Some(header), groups.into_iter().map(row)),
    };
    let limits = [&trace.unanswered[..], &trace.not_known].concat();
    format!("{found}\n\n{}", output::not_known(&limits))
}
