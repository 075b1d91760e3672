//! What the operator wants of this node, by its takeover label.

use std::sync::Arc;

use tracing::warn;

use super::{DutyCell, Event};
use crate::{
    cluster::{Api, Change, Everything, Resource, Watch, node::Node},
    settings::AgentFlags,
};

/// Whether, and how, the node is to be taken over.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TakeoverIntent {
    /// There is no takeover label, and so no previous tool to wait for.
    Always,
    /// The label is off, or this is an audit. A node that is active opens only for a stored cause.
    StandBy,
    OnceProven,
    AtOnce,
    /// The label has a value that is none of ours. This is the warning about it.
    NotUnderstood(String),
}

impl TakeoverIntent {
    fn of_label(key: &str, value: Option<&str>) -> Self {
        match value {
            None | Some("false") => Self::StandBy,
            Some("true") => Self::OnceProven,
            Some("force") => Self::AtOnce,
            Some(other) => Self::NotUnderstood(format!(
                "the node's label {key} is {other:?}, which is none of true, false and force, \
                 so the mode stays as it is"
            )),
        }
    }

    /// What is wrong with the label's value.
    pub fn warning(&self) -> Option<&str> {
        match self {
            Self::NotUnderstood(warning) => Some(warning),
            _ => None,
        }
    }
}

/// Reports the intent now and whenever it changes. Returns the Node's watch, if one is needed.
pub fn follow_label(
    flags: &AgentFlags,
    node: &str,
    api: &Arc<Api>,
    duty: &DutyCell,
) -> Option<Arc<Watch>> {
    let Some(key) = flags.label().map(String::from) else {
        duty.report(Event::IntentIs(if flags.audit {
            TakeoverIntent::StandBy
        } else {
            TakeoverIntent::Always
        }));
        return None;
    };
    let duty = duty.clone();
    let report = move |change: Change<Node>| {
        // A Node that is missing or deleted says nothing, and must not drop the guard.
        let node = match &change {
            Change::All(nodes, ..) => nodes.first(),
            Change::Put(node) => Some(node),
            Change::Gone(_) => None,
        };
        let Some(node) = node else { return };
        let intent = TakeoverIntent::of_label(&key, node.labels.get(&key).map(String::as_str));
        if let Some(warning) = intent
            .warning()
            .filter(|_| duty.now().intent.as_ref() != Some(&intent))
        {
            warn!("{warning}");
        }
        duty.report(Event::IntentIs(intent));
    };
    let this_node = Resource::with_field::<Node>("metadata.name", node);
    Some(Watch::start(
        api,
        this_node,
        flags.common.api.watch_period,
        Arc::new(Everything),
        move |change| {
            report(change);
            std::future::ready(())
        },
    ))
}
