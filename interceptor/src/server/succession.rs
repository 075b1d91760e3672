//! A new replica joins the directory only if it would serve every pod that the others do.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
};

use anyhow::{Context, Result};
use tracing::info;

use super::served::ServedPods;
use crate::{
    broker::Roster,
    formats::{
        server::{Replicas, SERVING_ROUTE},
        serving::{Served, Serving},
    },
    gate::Gate,
    policy::Decision,
    replicas::{Connections, Trust},
};

/// How many pods are tried when no other replica says whom it serves.
const SAMPLE: usize = 20;

/// This replica as a successor.
pub struct Succession {
    pub gate: Arc<Gate>,
    pub roster: Arc<Roster>,
    pub served: Arc<ServedPods>,
    pub trust: Trust,
    /// It has a role to assume first, without which it could serve no new pod either.
    pub assumes_role: bool,
}

impl Succession {
    /// Returns the namespaces whose pods lose by it. With no `others`, it can take nothing from anyone.
    pub async fn prove(&self, others: Replicas) -> Result<BTreeSet<String>> {
        let mut withdrawn = BTreeSet::new();
        if others.is_empty() {
            return Ok(withdrawn);
        }
        let connections = Connections::new(others, &self.trust)?;
        let mut inherited = Vec::new();
        let mut spent = Vec::new();
        let mut has_heard = false;
        for replica in connections.replicas.values() {
            let ask = async || {
                let answer = connections
                    .post::<Serving>(replica.address, SERVING_ROUTE, &())
                    .await;
                answer.and_then(|answer| Ok(answer?))
            };
            match ask().await {
                Ok(serving) => {
                    withdrawn.extend(self.prove_against(&serving, ask).await?);
                    inherited.extend(serving.pods);
                    spent.extend(serving.accepted);
                    has_heard = true;
                }
                Err(error) => info!(
                    error = format!("{error:#}"),
                    "a replica does not say whom it serves"
                ),
            }
        }
        if !has_heard {
            self.prove_by_sample().await?;
        }
        if self.assumes_role {
            self.roster
                .cache
                .source()
                .principal()
                .await
                .context("no new pod would be served")?;
        }
        self.gate.inherit(spent);
        // Their agents will not ask before the next renewal, and the next change may come sooner.
        inherited
            .iter()
            .for_each(|pod| self.served.note(&pod.uid, pod.container.as_deref(), true));
        Ok(withdrawn)
    }

    async fn prove_against(
        &self,
        serving: &Serving,
        ask_again: impl AsyncFn() -> Result<Serving>,
    ) -> Result<BTreeSet<String>> {
        let mut losses = self.gate.losses(serving).await;
        if !losses.is_empty()
            && let Ok(still) = ask_again().await
        {
            let still: HashSet<_> = still.pods.into_iter().collect();
            losses.retain(|loss| still.contains(&loss.served));
        }
        Ok(self.gate.judge(losses, &serving.accepted)?)
    }

    /// Any one pod may be failing already. That all of them fail is this replica's fault.
    async fn prove_by_sample(&self) -> Result<()> {
        let mut entries = self.roster.select(|pod| !pod.finished);
        entries.retain(|entry| {
            entry
                .assignments()
                .any(|(_, assignment)| matches!(assignment.decision, Decision::Granted(_)))
        });
        // So that one tenant's many pods cannot be the whole sample.
        entries.sort_by(|left, right| left.pod.namespace.cmp(&right.pod.namespace));
        entries.dedup_by(|left, right| left.pod.namespace == right.pod.namespace);
        let sample = entries.iter().take(SAMPLE).map(|entry| Served {
            uid: entry.pod.uid.clone(),
            ..Served::default()
        });
        let sample = Serving {
            pods: sample.collect(),
            ..Serving::default()
        };
        let losses = self.gate.losses(&sample).await;
        let all_fail = losses.len() == sample.pods.len();
        self.gate
            .judge(if all_fail { losses } else { Vec::new() }, &[])?;
        Ok(())
    }
}
