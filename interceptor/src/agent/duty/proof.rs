//! Shows that a change would take credentials from no pod.

use std::{collections::HashSet, time::Duration};

use anyhow::{Context, Result, bail};
use futures::future::join_all;

use crate::{
    broker::Roster,
    formats::admin::Command,
    model::{FailureKind, Pod},
    support::admin::{self, RunDir},
};

/// For a session that is being fetched.
const PATIENCE: Duration = Duration::from_secs(5);

/// This agent can serve every pod that the one on duty does.
pub async fn of_succession(roster: &Roster, run_dir: &RunDir) -> Result<()> {
    // An agent that does not answer serves nobody.
    let Ok(served) = admin::ask::<HashSet<String>>(&run_dir.socket(), &Command::Served).await
    else {
        return Ok(());
    };
    prove(roster, |pod| served.contains(&pod.uid))
        .await
        .context("the previous agent stays until its pod is deleted")
}

/// This agent can serve every pod that the previous tool may be serving.
pub async fn of_takeover(roster: &Roster) -> Result<()> {
    prove(roster, |_| true).await
}

/// Every role that is granted to these pods has a session.
async fn prove(roster: &Roster, pods: impl Fn(&Pod) -> bool) -> Result<()> {
    let entries = roster.select(pods);
    let leases = entries
        .iter()
        .flat_map(|entry| entry.leases().map(move |lease| (entry, lease)));
    let outcomes = join_all(
        leases.map(async |(entry, lease)| (entry.pod.title(), lease.wait(PATIENCE).await)),
    )
    .await;
    let failed: Vec<_> = outcomes
        .into_iter()
        .filter_map(|(pod, outcome)| Some((pod, outcome.err()?)))
        .filter(|(_, failure)| {
            matches!(failure.kind, FailureKind::Denied | FailureKind::Unavailable)
        })
        .collect();
    if let Some((pod, failure)) = failed.iter().min_by_key(|(pod, _)| pod) {
        bail!(
            "{} pod(s) would get no credentials; for {pod}: {failure}",
            failed.len()
        );
    }
    Ok(())
}
