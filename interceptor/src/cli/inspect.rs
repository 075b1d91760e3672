//! `tail` and `flush`.

use anyhow::{Result, bail, ensure};
use futures::{StreamExt, stream};

use super::{
    daemons::{Daemon, ask_all},
    output::{self, BAD, GOOD, NOTE, Output, PLAIN, paint, table},
    reach::{Fleet, Reach},
};
use crate::{
    formats::{
        Call, Outcome,
        admin::Command,
        report::{Flushed, Tailed},
    },
    support::admin,
};

/// Each node that is followed keeps a stream open through the API server.
const MOST_TAILED: usize = 100;

/// Its time, IMDS version, route, status and outcome.
pub fn call_cells(call: &Call) -> [String; 5] {
    let style = match call.outcome {
        Outcome::Served | Outcome::Relayed => GOOD,
        Outcome::NoRole | Outcome::Blocked => NOTE,
        _ => BAD,
    };
    let imds = if call.imdsv2 { "v2" } else { "v1" };
    [
        format!("{:.3}", call.time),
        imds.into(),
        call.route.to_string(),
        call.status.to_string(),
        paint(style, call.outcome),
    ]
}

/// Ends only with an error.
pub async fn tail(reach: &Reach, filter: Option<&str>) -> Result<()> {
    // Beside a namespace, a name alone is a pod's.
    let filter = match (&reach.scope.namespace, filter) {
        (Some(namespace), Some(typed)) if let Some((named, _)) = typed.split_once('/') => {
            ensure!(
                named == namespace,
                "{typed} is not in the namespace {namespace} that -n names"
            );
            Some(typed.into())
        }
        (Some(namespace), Some(pod)) if pod != namespace => Some(format!("{namespace}/{pod}")),
        (namespace, filter) => filter.map(String::from).or(namespace.clone()),
    };
    let agents = reach
        .place
        .way()
        .await?
        .agents(reach.place.node.as_deref())
        .await?;
    ensure!(
        agents.len() <= MOST_TAILED,
        "there are more than {MOST_TAILED} nodes: choose one with --node"
    );
    let mut streams = Vec::new();
    for agent in &agents {
        match agent.send(&Command::Tail).await {
            Ok(answers) => streams.push(Box::pin(admin::answers::<Tailed>(answers))),
            Err(error) => output::warning(&format!("{}: {error:#}", agent.node())),
        }
    }
    let wanted = |pod: &str| {
        filter
            .as_deref()
            .is_none_or(|filter| pod == filter || pod.split('/').next() == Some(filter))
    };
    let mut calls = stream::select_all(streams);
    while let Some(tailed) = calls.next().await {
        match tailed {
            Ok(tailed) if wanted(tailed.pod.as_deref().unwrap_or_default()) => {
                reach.output.show_line(&tailed, tailed_text)
            }
            Ok(_) => {}
            Err(error) => output::warning(&format!("{error:#}")),
        }
    }
    bail!("every agent has ended its stream")
}

fn tailed_text(Tailed { node, pod, call }: &Tailed) -> String {
    let [time, imds, route, status, outcome] = call_cells(call);
    let pod = pod.as_deref().unwrap_or("(unknown)");
    let reason = call.reason.as_deref().unwrap_or_default();
    let who = paint(PLAIN, format_args!("{node}  {pod:<40}"));
    format!(
        "{time}  {who}  {imds}  {route:<11}  {status}  {outcome}  {}",
        paint(PLAIN, reason)
    )
    .trim_end()
    .into()
}

/// Returns whether every daemon obeyed.
pub async fn flush(fleet: &Fleet, output: &Output, role: String) -> Result<bool> {
    let chosen = fleet.choose().await?;
    let command = Command::Flush { role: role.clone() };
    // Servers first, or agents would fetch the old session again.
    let mut answers = flush_each(&chosen.servers().await?, &command).await;
    answers.extend(flush_each(&chosen.agents, &command).await);
    let complete = answers.iter().all(Result::is_ok);
    let (names, flushed): (Vec<_>, Vec<_>) = answers
        .into_iter()
        .filter_map(|answer| answer.inspect_err(output::error).ok())
        .unzip();
    ensure!(!flushed.is_empty(), "nothing was flushed");
    let row = |(name, flushed): (_, &Flushed)| {
        [
            paint(PLAIN, &flushed.place),
            flushed.sessions.to_string(),
            paint(PLAIN, name),
        ]
    };
    output.show(&flushed, |all| {
        table(
            Some(["WHERE", "SESSIONS DROPPED", "ANSWERED BY"]),
            names.iter().zip(all).map(row),
        )
    });
    if flushed.iter().all(|flushed| flushed.sessions == 0) {
        output::warning(&format!("no session of {role} was cached"));
    }
    for (name, Flushed { place, failure, .. }) in names.iter().zip(&flushed) {
        if let Some(failure) = failure {
            output::warning(&format!(
                "{place} has no new session yet, so its pods get none: {failure} ({name})"
            ));
        }
    }
    Ok(complete)
}

/// With each one's name, since every server gives its place as `server`.
async fn flush_each(daemons: &[Daemon], command: &Command) -> Vec<Result<(String, Flushed)>> {
    let answers = ask_all(daemons, command).await;
    let named = |(daemon, answer): (&Daemon, Result<Flushed>)| Ok((daemon.name(), answer?));
    daemons.iter().zip(answers).map(named).collect()
}
