//! `explain`, `tail` and `flush`.

use anyhow::{Context, Result, bail};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;

use super::{
    daemons::{Reach, Way, ask_all},
    output::{self, BAD, GOOD, NOTE, PLAIN, STRONG, mark, paint, table},
};
use crate::{
    cluster::describe,
    formats::{
        Call, Outcome,
        admin::Command,
        report::{Diagnosis, Explanation, Flushed, Step, Tailed},
    },
    support::admin,
};

/// Each node that is followed keeps a stream open through the API server.
const MOST_TAILED: usize = 100;

/// `pod` is `NAMESPACE/POD`, or a name alone.
pub async fn explain(reach: &Reach, pod: &str) -> Result<()> {
    let way = reach.place.way().await?;
    let current = if let Way::Cluster(client) = &way {
        client.default_namespace()
    } else {
        "default"
    };
    let (namespace, name) = pod
        .split_once('/')
        .unwrap_or((reach.namespace.as_deref().unwrap_or(current), pod));
    let node = match &way {
        Way::Socket(_) => None,
        // A static pod may have no object.
        Way::Cluster(_) if reach.place.node.is_some() => reach.place.node.clone(),
        Way::Cluster(client) => {
            let pod = kube::Api::<Pod>::namespaced(client.clone(), namespace)
                .get_opt(name)
                .await
                .map_err(describe)?;
            let pod = pod
                .with_context(|| format!("there is no pod {name} in the namespace {namespace} (for a static pod, give --node)"))?;
            Some(
                pod.spec
                    .and_then(|spec| spec.node_name)
                    .context("the pod is not scheduled yet")?,
            )
        }
    };
    let command = Command::Explain {
        namespace: namespace.into(),
        pod: name.into(),
    };
    reach.output.show(
        &way.agents(node.as_deref()).await?[0].ask(&command).await?,
        explanation_text,
    );
    Ok(())
}

fn explanation_text(explanation: &Explanation) -> String {
    let (style, headline) = match explanation.verdict {
        Diagnosis::Fine => (GOOD, "The credentials are fine"),
        Diagnosis::Exempt => (NOTE, "The pod is exempt"),
        Diagnosis::NoRole => (NOTE, "The pod has no role"),
        Diagnosis::NeverCalled => (NOTE, "The pod never called us"),
        Diagnosis::NotIntercepted => (NOTE, "The pod is not intercepted"),
        Diagnosis::Refused => (BAD, "We refused"),
        Diagnosis::StsRefused => (BAD, "STS refused"),
        Diagnosis::Unavailable => (BAD, "There are no credentials to give"),
    };
    let detail = |step: &Step| paint(PLAIN, step.detail.replace(&explanation.cause, "see below"));
    let steps = explanation
        .steps
        .iter()
        .map(|step| [mark(step.ok), paint(PLAIN, &step.name), detail(step)]);
    let mut parts = vec![
        paint(
            STRONG,
            format_args!("{} on {}", explanation.pod, explanation.node),
        ),
        table(None, steps),
    ];
    if !explanation.calls.is_empty() {
        parts.push(table(
            Some(["RECENT CALLS", "IMDS", "ROUTE", "STATUS", "OUTCOME"]),
            explanation.calls.iter().map(call_cells),
        ));
    }
    let mut ending = format!(
        "{}: {}",
        paint(style, headline),
        paint(PLAIN, &explanation.cause)
    );
    if let Some(fix) = &explanation.fix {
        ending += &format!(
            "\n{}: {}",
            paint(
                STRONG,
                if explanation.verdict == Diagnosis::Fine {
                    "Note"
                } else {
                    "Fix"
                }
            ),
            paint(PLAIN, fix)
        );
    }
    parts.push(ending);
    parts.extend(
        explanation
            .trust_policy
            .as_ref()
            .map(|policy| format!("{policy:#}")),
    );
    parts.join("\n\n")
}

fn call_cells(call: &Call) -> [String; 5] {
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
    let agents = reach
        .place
        .way()
        .await?
        .agents(reach.place.node.as_deref())
        .await?;
    anyhow::ensure!(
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
        filter.is_none_or(|filter| pod == filter || pod.split('/').next() == Some(filter))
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
pub async fn flush(reach: &Reach, role: String) -> Result<bool> {
    let way = reach.place.way().await?;
    let command = Command::Flush { role: role.clone() };
    // Servers first, or agents would fetch the old session again.
    let mut answers = ask_all::<Flushed>(&way.servers().await?, &command).await;
    answers.extend(ask_all(&way.agents(reach.place.node.as_deref()).await?, &command).await);
    let complete = answers.iter().all(Result::is_ok);
    let flushed: Vec<_> = answers
        .into_iter()
        .filter_map(|answer| answer.inspect_err(output::error).ok())
        .collect();
    let row = |flushed: &Flushed| [paint(PLAIN, &flushed.place), flushed.sessions.to_string()];
    reach.output.show(&flushed, |all| {
        table(Some(["WHERE", "SESSIONS DROPPED"]), all.iter().map(row))
    });
    if flushed.iter().all(|flushed| flushed.sessions == 0) {
        output::warning(&format!("no session of {role} was cached"));
    }
    for Flushed { place, failure, .. } in &flushed {
        if let Some(failure) = failure {
            output::warning(&format!(
                "{place} has no new session yet, so its pods get none: {failure}"
            ));
        }
    }
    Ok(complete)
}
