//! Lets pods onto a new node once the agent can serve them.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;
use tracing::{info, warn};

use super::duty::{Duty, DutyCell};
use crate::{
    cluster::{Api, node},
    support::backoff::Backoff,
};

/// A new Node changes often, so a first conflict is normal.
const RETRY: Backoff = Backoff {
    first: Duration::from_millis(200),
    longest: Duration::from_secs(5),
};

/// Removes the taint with this key, once.
pub async fn remove_when_ready(api: Arc<Api>, node: String, key: String, duty: DutyCell) {
    for failures in 1.. {
        duty.until(Duty::can_take_new_pods).await;
        match node::remove_taint(&api, &node, &key).await {
            Ok(found) => return info!(taint = key, found, "the node has no start-up taint now"),
            Err(error) => warn!(
                error = format!("{error:#}"),
                "cannot remove the start-up taint"
            ),
        }
        sleep(RETRY.after(failures)).await;
    }
}
