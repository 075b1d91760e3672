//! `explain`: finds the pods that are meant, and asks their agents. What cannot be asked is explained
//! from the pod's own namespace.

mod found;
mod from_namespace;
mod no_agent;
mod target;
mod text;

use anyhow::{Context, Result, anyhow, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{Api, Client, ResourceExt};

use self::{found::Found, target::Target};
use super::{
    daemons::{DAEMONS_AT_ONCE, NoAgent, Way, ask_all},
    reach::{Reach, Scope},
};
use crate::{
    formats::{
        Cause, Finding,
        admin::Command,
        report::{Diagnosis, Explanation},
    },
    policy::ROLE,
};

/// A deleted pod has no node, so every agent is asked, if there are no more than this.
const MOST_SEARCHED: usize = 100;

/// For `--help`.
pub const EXAMPLES: &str = "Examples:
  interceptor explain shop/cart-7d9f8-x2x4b
  interceptor explain deploy/cart -n shop --exit-code
  interceptor explain -l app=report -A -c worker -o json";

#[derive(clap::Args)]
pub struct Flags {
    /// NAMESPACE/POD, a pod in the current namespace, or a workload such as deploy/NAME or job/NAME
    #[arg(required_unless_present = "selector")]
    pod: Option<String>,
    /// The name, if the first word is a kind alone
    name: Option<String>,
    /// Instead, the pods with these labels, as in app=cart
    #[arg(short = 'l', long, value_name = "LABELS", conflicts_with_all = ["pod", "node"])]
    selector: Option<String>,
    /// Only this container
    #[arg(short, long, value_name = "NAME")]
    container: Option<String>,
    /// Exit 1 unless the verdict is `fine`
    #[arg(long)]
    exit_code: bool,
    #[command(flatten)]
    reach: Reach,
}

/// Returns false only if `--exit-code` asks for that.
pub async fn run(flags: &Flags) -> Result<bool> {
    let reach = &flags.reach;
    let way = reach.place.way().await?;
    let inquiry = Inquiry {
        way: &way,
        container: flags.container.as_deref(),
    };
    let readings = flags.readings(&way)?;
    let explanation = match (&way, reach.place.node.as_deref()) {
        (Way::Cluster(client), None) => inquiry.in_cluster(client, &readings).await?,
        // A static pod may have no object.
        (_, node) => inquiry.of_agents(node, &readings).await?,
    };
    reach.output.show(&explanation, text::of);
    Ok(!flags.exit_code || explanation.verdict == Diagnosis::Fine)
}

impl Flags {
    fn readings(&self, way: &Way) -> Result<Vec<Target>> {
        let Scope {
            namespace,
            all_namespaces,
        } = &self.reach.scope;
        let current = match way {
            Way::Cluster(client) => client.default_namespace(),
            Way::Socket(_) => "default",
        };
        let meant = namespace.as_deref().unwrap_or(current);
        let mut readings = match (&self.pod, &self.name) {
            (Some(kind), Some(name)) => Target::readings(&format!("{meant}/{kind}/{name}"), meant)?,
            (Some(typed), None) => Target::readings(typed, meant)?,
            (None, _) => Vec::from_iter(
                self.selector
                    .as_deref()
                    .map(|labels| Target::labelled(labels, meant)),
            ),
        };
        if namespace.is_some() || *all_namespaces {
            readings.retain(|target| target.namespace.as_deref() == Some(meant));
            ensure!(
                !readings.is_empty(),
                "the pod's name has another namespace in it than -n or -A gives"
            );
        }
        if *all_namespaces {
            readings
                .iter_mut()
                .for_each(|target| target.namespace = None);
        }
        Ok(readings)
    }
}

/// What is the same for each pod that is explained.
struct Inquiry<'a> {
    way: &'a Way,
    container: Option<&'a str>,
}

impl Inquiry<'_> {
    async fn in_cluster(&self, client: &Client, readings: &[Target]) -> Result<Explanation> {
        let pods = Target::first_found(client, readings).await?;
        if let Some(name) = self.container {
            pods.iter()
                .try_for_each(|found| found.pod.check_container(name))?;
        }
        let explained = stream::iter(&pods)
            .map(async |found| with_account(self.of_pod(client, found).await, client, found).await);
        match Explanation::worst(explained.buffered(DAEMONS_AT_ONCE).collect().await) {
            Some(explanation) => Ok(explanation),
            None => self
                .of_agents(None, readings)
                .await
                .ok()
                .with_context(|| Target::missing(readings)),
        }
    }

    /// By the agents' own knowledge, which includes pods that have been deleted.
    async fn of_agents(&self, node: Option<&str>, readings: &[Target]) -> Result<Explanation> {
        let agents = self.way.agents(node).await?;
        ensure!(agents.len() <= MOST_SEARCHED, "choose a node with --node");
        let mut last_error =
            anyhow!("-l and -A search the cluster: name a kubeconfig, and no --node");
        for (namespace, name) in readings.iter().filter_map(Target::as_agents_name_it) {
            for answer in ask_all(&agents, &self.question(namespace, name, None)).await {
                match answer {
                    Ok(explanation) => return Ok(explanation),
                    Err(error) => last_error = error,
                }
            }
        }
        Err(last_error)
    }

    async fn of_pod(&self, client: &Client, found: &Found) -> Explanation {
        let pod = &found.pod;
        if pod.node.is_empty() {
            return Explanation::new(pod.title(), String::new(), found.not_started(), Vec::new());
        }
        let agent = match self.way.agents(Some(&pod.node)).await {
            Ok(mut agents) => agents.remove(0),
            Err(error) if error.is::<NoAgent>() => {
                let certain = no_agent::why(client, &error).await;
                return from_namespace::explain(client, found, &error, Some(certain)).await;
            }
            Err(error) => {
                return from_namespace::explain(client, found, &error, None).await;
            }
        };
        let asked = self.question(&pod.namespace, pod.name.clone(), Some(pod.uid.clone()));
        match agent.ask::<Explanation>(&asked).await {
            Ok(explanation) => with_object(explanation, found),
            Err(error) => {
                let why =
                    || format!("its node's agent is not ready, and does not answer: {error:#}");
                let certain = (!agent.is_ready()).then(|| Finding::new(Cause::AgentSilent, why()));
                from_namespace::explain(client, found, &error, certain).await
            }
        }
    }

    fn question(&self, namespace: &str, pod: String, uid: Option<String>) -> Command {
        Command::Explain {
            namespace: namespace.into(),
            pod,
            uid,
            container: self.container.map(Into::into),
            reads_any_verdict: true,
        }
    }
}

/// A role that was put on the service account, as for IRSA, is no pod's. The agents do not read that.
async fn with_account(
    explanation: Explanation,
    client: &Client,
    Found { pod, .. }: &Found,
) -> Explanation {
    if explanation.code != Cause::NoRole {
        return explanation;
    }
    let accounts = Api::<ServiceAccount>::namespaced(client.clone(), &pod.namespace);
    let account = accounts.get(&pod.service_account).await;
    if !account.is_ok_and(|account| account.annotations().contains_key(ROLE)) {
        return explanation;
    }
    Explanation {
        code: Cause::RoleOnAccount,
        cause: format!(
            "{ROLE} is on its service account {}, where it does not count",
            pod.service_account
        ),
        fix: Cause::RoleOnAccount.usual_fix().map(Into::into),
        ..explanation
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
