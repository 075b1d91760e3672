//! `revoke`: cuts a workload off in an incident, or prints what would.

mod config_maps;
mod confirmation;
mod cut_off;
mod subject;

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};
use serde::Serialize;

pub use self::config_maps::Revocations;
use self::{
    confirmation::{Wanted, unconfirmed},
    cut_off::CutOff,
    subject::{Subject, Target},
};
use super::{
    daemons::{Daemon, Way, ask_all},
    output::{self, BAD, GOOD, Output, PLAIN, paint},
    reach::Place,
    trace::Trace,
};
use crate::{
    formats::{
        admin::Command,
        record::{GivenKey, KeyQuery},
        report::{Holder, SessionName},
    },
    policy::Sessions,
    support::clock,
};

/// For `--help`.
pub const EXAMPLES: &str = "Examples:
  interceptor revoke shop/cart-7d9f8-x2x4b
  interceptor revoke shop --apply
  interceptor revoke shop --lift";

/// Time to apply the rule, and for clocks that differ. Until then the workload gets new keys, which must be void too.
const MARGIN: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Flags {
    /// NAMESPACE, or NAMESPACE/POD for the pods that have that one's service account; with -n, POD
    target: String,
    /// Cut it off now, apart from Helm, and wait until every node confirms that
    #[arg(long, group = "change", conflicts_with = "node")]
    apply: bool,
    /// Undo --apply
    #[arg(long, group = "change", conflicts_with = "node")]
    lift: bool,
    /// How long to wait for the nodes
    #[arg(long, value_name = "TIME", default_value = "60s", requires = "change", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// The pod's namespace
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    place: Place,
}

/// With `-o json`, this is the output.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    #[serde(flatten)]
    cut_off: Option<CutOff>,
    /// After `--apply` or `--lift`: the nodes and servers that have not confirmed it, with the reason.
    #[serde(skip_serializing_if = "Option::is_none")]
    unconfirmed: Option<BTreeMap<String, String>>,
    /// The nodes that have not said what their pods hold.
    unanswered: Vec<String>,
    /// What the nodes' records lack, of the time in which a valid key could have been given.
    gaps: Vec<String>,
}

/// Returns whether every node has answered, and has confirmed the change.
pub async fn run(flags: &Flags) -> Result<bool> {
    let Flags { place, timeout, .. } = flags;
    let target = Target::read(&flags.target, flags.namespace.as_deref())?;
    let way = place.way().await?;
    let agents = way.agents(place.node.as_deref()).await?;
    let report = match &way {
        Way::Cluster(client) if flags.apply => {
            let subject = target.subject(&way, &agents).await?;
            check_namespace(client, &subject.namespace).await?;
            Revocations::of(client)
                .await?
                .write(&subject, &target.title())
                .await?;
            let unconfirmed = Some(unconfirmed(&way, &subject, Wanted::Revoked, *timeout).await);
            Report {
                unconfirmed,
                ..held_keys(&way.agents(None).await.unwrap_or(agents), &subject).await
            }
        }
        Way::Cluster(client) if flags.lift => {
            let revocations = Revocations::of(client).await?;
            let subject = revoked_subject(&revocations, &target, &way, &agents).await?;
            revocations.delete(&subject).await?;
            for other in revocations.written().await.unwrap_or_default() {
                if other.namespace == subject.namespace
                    && (other.service_account.is_none() || subject.account.is_none())
                {
                    output::warning(&format!("{} is still revoked", other.target));
                }
            }
            let unconfirmed = Some(unconfirmed(&way, &subject, Wanted::Lifted, *timeout).await);
            Report {
                cut_off: None,
                unconfirmed,
                unanswered: Vec::new(),
                gaps: Vec::new(),
            }
        }
        Way::Socket(_) if flags.apply || flags.lift => {
            bail!("a revocation is for the whole cluster: name a kubeconfig")
        }
        _ => {
            if matches!(way, Way::Socket(_)) || place.node.is_some() {
                output::warning(
                    "only one node is asked, and pods on others may hold other sessions",
                );
            }
            let mut report = held_keys(&agents, &target.subject(&way, &agents).await?).await;
            if place.node.is_none() {
                let bare = way.nodes_without(&agents).await?.into_iter();
                report.unanswered.extend(bare.map(|node| {
                    format!("No agent runs on {node}, so its pods and their keys are left out.")
                }));
            }
            report
        }
    };
    flags
        .output
        .show(&report, |report| text(report, &target.title()));
    Ok(report.unanswered.is_empty() && report.unconfirmed.is_none_or(|doubts| doubts.is_empty()))
}

/// A slip in its name would be confirmed by every node, and cut nobody off.
async fn check_namespace(client: &Client, name: &str) -> Result<()> {
    let found = Api::<Namespace>::all(client.clone())
        .get_metadata_opt(name)
        .await;
    ensure!(
        !matches!(found, Ok(None)),
        "there is no namespace {name}; for a pod, give NAMESPACE/POD"
    );
    Ok(())
}

/// The pod that was typed at the time may be long gone, so its name alone is enough.
async fn revoked_subject(
    revocations: &Revocations,
    target: &Target,
    way: &Way,
    agents: &[Daemon],
) -> Result<Subject> {
    let written = revocations.written().await?;
    let as_typed = written
        .iter()
        .find(|revocation| revocation.target == target.title());
    let subject = match as_typed {
        Some(revocation) => Some(Subject::of(revocation)),
        None => target.subject(way, agents).await.ok(),
    };
    let is_written = |subject: &Subject| {
        written
            .iter()
            .any(|revocation| Subject::of(revocation) == *subject)
    };
    subject.filter(is_written).with_context(|| {
        let targets = Vec::from_iter(written.iter().map(|revocation| revocation.target.as_str()));
        format!(
            "{} is not revoked; these are: [{}]",
            target.title(),
            targets.join(", ")
        )
    })
}

/// What running pods hold, and what those that have gone were given.
async fn held_keys(agents: &[Daemon], subject: &Subject) -> Report {
    let query = KeyQuery {
        namespace: Some(subject.namespace.clone()),
        since: Some(clock::now() - MARGIN),
        ..KeyQuery::default()
    };
    let trace = Trace::of(agents, &query).await;
    let gaps = trace.gaps(
        Some(clock::now() - *Sessions::DURATIONS.end()),
        Some(&subject.namespace),
    );
    let Trace {
        keys,
        mut unanswered,
        ..
    } = trace;
    let mut running = Vec::new();
    for (agent, answer) in agents
        .iter()
        .zip(ask_all::<Vec<Holder>>(agents, &Command::Holders).await)
    {
        match answer {
            Ok(theirs) => running.extend(theirs),
            Err(error) => unanswered.push(format!("{} did not answer: {error:#}", agent.node())),
        }
    }
    unanswered.sort();
    unanswered.dedup();
    let recorded: Vec<_> = keys.into_iter().map(holder_of).collect();
    let cut_off = cut_off::plan(&running, &recorded, subject, clock::now() + MARGIN);
    if cut_off.pods.is_empty() {
        output::warning(&format!(
            "no such pod of the namespace {} is running",
            subject.namespace
        ));
    }
    Report {
        cut_off: Some(cut_off),
        unconfirmed: None,
        unanswered,
        gaps,
    }
}

fn holder_of(key: GivenKey) -> Holder {
    let session = key.session_name.map(|name| SessionName {
        role: key.role,
        name,
    });
    Holder {
        namespace: key.namespace,
        pod: key.pod,
        service_account: key.service_account,
        exempt: session.is_none(),
        sessions: session.into_iter().collect(),
    }
}

fn text(report: &Report, target: &str) -> String {
    let mut parts = Vec::new();
    if let Some(cut_off) = &report.cut_off {
        parts.extend(report.unconfirmed.is_none().then(|| cut_off.rule_as_text()));
        parts.push(cut_off.as_text());
        let gone = "Keys that were given on a node that no longer exists. Those are in the audit log, if you keep that.";
        parts.push(output::not_known(
            &[&report.unanswered[..], &report.gaps, &[gone.into()]].concat(),
        ));
    }
    let done = match report.cut_off {
        Some(_) => format!("{target} is revoked until `interceptor revoke {target} --lift`"),
        None => format!("The revocation of {target} is lifted"),
    };
    parts.push(match &report.unconfirmed {
        None => "Nothing has been changed.".into(),
        Some(doubts) if doubts.is_empty() => paint(
            GOOD,
            format_args!("{done}, and every node has confirmed that."),
        ),
        Some(doubts) => {
            let lines = doubts
                .iter()
                .map(|(node, why)| format!("\n- {}", paint(PLAIN, format_args!("{node}: {why}"))));
            paint(
                BAD,
                format_args!("{done}, but these have not confirmed that:"),
            ) + &String::from_iter(lines)
        }
    });
    parts.join("\n\n")
}
