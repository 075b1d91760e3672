//! `explain`: finds the pods that are meant, and asks their agents. What cannot be asked is explained
//! from the pod's own namespace.

mod found;
mod from_namespace;
mod target;
mod text;

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream};
use kube::Client;

use self::{found::Found, target::Target};
use super::daemons::{DAEMONS_AT_ONCE, NoAgent, Reach, Way, ask_all};
use crate::formats::{
    Cause, Finding,
    admin::Command,
    report::{Diagnosis, Explanation},
};

/// A deleted pod has no node, so every agent is asked, if there are no more than this.
const MOST_SEARCHED: usize = 100;

/// For `--help`.
pub const EXAMPLES: &str = "Examples:
  interceptor explain shop/cart-7d9f8-x2x4b
  interceptor explain deploy/cart -n shop --exit-code
  interceptor explain job/report -n batch -o json";

#[derive(clap::Args)]
pub struct Flags {
    /// NAMESPACE/POD, a pod in the current namespace, or a workload such as deploy/NAME or job/NAME
    pod: String,
    /// The name, if the first word is a kind alone
    name: Option<String>,
    /// Exit 1 unless the verdict is `fine`
    #[arg(long)]
    exit_code: bool,
    #[command(flatten)]
    reach: Reach,
}

/// Returns false only if `--exit-code` asks for that.
pub async fn run(flags: &Flags) -> Result<bool> {
    let Flags {
        pod, name, reach, ..
    } = flags;
    let way = reach.place.way().await?;
    let current = match &way {
        Way::Cluster(client) => client.default_namespace(),
        Way::Socket(_) => "default",
    };
    let namespace = reach.namespace.as_deref().unwrap_or(current);
    let typed = name
        .as_ref()
        .map_or(pod.clone(), |name| format!("{namespace}/{pod}/{name}"));
    let readings = Target::readings(&typed, namespace)?;
    let explanation = match (&way, reach.place.node.as_deref()) {
        (Way::Cluster(client), None) => in_cluster(&way, client, &readings).await?,
        // A static pod may have no object.
        (_, node) => of_agents(&way, node, &readings).await?,
    };
    reach.output.show(&explanation, text::of);
    Ok(!flags.exit_code || explanation.verdict == Diagnosis::Fine)
}

async fn in_cluster(way: &Way, client: &Client, readings: &[Target]) -> Result<Explanation> {
    let pods = Target::first_found(client, readings).await?;
    let explained = stream::iter(&pods).map(|found| of_pod(way, client, found));
    match Explanation::worst(explained.buffered(DAEMONS_AT_ONCE).collect().await) {
        Some(explanation) => Ok(explanation),
        None => of_agents(way, None, readings)
            .await
            .ok()
            .with_context(|| Target::missing(readings)),
    }
}

/// By the agents' own knowledge, which includes pods that have been deleted.
async fn of_agents(way: &Way, node: Option<&str>, readings: &[Target]) -> Result<Explanation> {
    let agents = way.agents(node).await?;
    ensure!(agents.len() <= MOST_SEARCHED, "choose a node with --node");
    let mut last_error = None;
    for target in readings {
        for answer in ask_all(
            &agents,
            &question(&target.namespace, target.as_agents_name_it(), None),
        )
        .await
        {
            match answer {
                Ok(explanation) => return Ok(explanation),
                Err(error) => last_error = Some(error),
            }
        }
    }
    match last_error {
        Some(error) => Err(error),
        None => bail!(Target::missing(readings)),
    }
}

async fn of_pod(way: &Way, client: &Client, found: &Found) -> Explanation {
    let pod = &found.pod;
    if pod.node.is_empty() {
        return Explanation::new(pod.title(), String::new(), found.not_started(), Vec::new());
    }
    let agent = match way.agents(Some(&pod.node)).await {
        Ok(mut agents) => agents.remove(0),
        Err(error) => {
            let certain = error
                .is::<NoAgent>()
                .then(|| Finding::new(Cause::NoAgent, error.to_string()));
            return from_namespace::explain(client, found, &error, certain).await;
        }
    };
    let asked = question(&pod.namespace, pod.name.clone(), Some(pod.uid.clone()));
    match agent.ask::<Explanation>(&asked).await {
        Ok(explanation) => with_object(explanation, found),
        Err(error) => {
            let why = || format!("its node's agent is not ready, and does not answer: {error:#}");
            let certain = (!agent.is_ready()).then(|| Finding::new(Cause::AgentSilent, why()));
            from_namespace::explain(client, found, &error, certain).await
        }
    }
}

/// Adds what the pod's object says, and the agent does not keep.
fn with_object(mut explanation: Explanation, found: &Found) -> Explanation {
    explanation.steps.extend(found.steps());
    let is_silent = matches!(
        explanation.code,
        Cause::NeverCalled | Cause::NotKnown | Cause::NotStarted
    );
    if is_silent && found.is_waiting_to_start() {
        return Explanation::new(
            explanation.pod,
            explanation.node,
            found.not_started(),
            explanation.steps,
        );
    }
    explanation
}

fn question(namespace: &str, pod: String, uid: Option<String>) -> Command {
    Command::Explain {
        namespace: namespace.into(),
        pod,
        uid,
        reads_any_verdict: true,
    }
}
