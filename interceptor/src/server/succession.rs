//! A new replica joins the directory only if it would serve every pod that the others do.

use std::{
    collections::{BTreeSet, HashSet},
    fs,
    sync::Arc,
};

use anyhow::{Context, Result};
use tracing::info;

use super::served::ServedPods;
use crate::{
    broker::Roster,
    formats::{
        server::{Replicas, SERVING_ROUTE},
        serving::Serving,
    },
    gate::Gate,
    replicas::{Connections, Trust},
};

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
        // Without a token, every replica would seem to be out of reach.
        fs::metadata(&self.trust.token_file).context("reading --peer-token")?;
        let connections = Connections::new(others, &self.trust)?;
        let mut inherited = Vec::new();
        let mut spent = Vec::new();
        for replica in connections.replicas.values() {
            let ask = async || {
                connections
                    .post::<Serving>(replica.address, SERVING_ROUTE, &())
                    .await
            };
            match ask().await {
                Ok(answer) => {
                    let serving = answer.context("a replica does not say whom it serves")?;
                    withdrawn.extend(
                        self.prove_against(&serving, async || Ok(ask().await??))
                            .await?,
                    );
                    inherited.extend(serving.pods);
                    spent.extend(serving.accepted);
                }
                Err(error) => info!(
                    error = format!("{error:#}"),
                    "a listed replica cannot be reached, and so serves nobody"
                ),
            }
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
}
