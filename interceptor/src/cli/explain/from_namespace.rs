//! Explains a pod without its agent, from what the reader of one namespace can see.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::{Event, Namespace};
use kube::{Api, Client, ResourceExt, api::ListParams};

use super::found::Found;
use crate::{
    cluster::{self, BEFORE_FIX, EVENT_SOURCE},
    formats::{
        Cause, Finding,
        report::{Explanation, Step},
    },
    model::{Pod, quote},
    policy::{EXTERNAL_ID, Keys, ROLE},
    support::clock,
};

/// An agent repeats an Event every five minutes, for as long as calls fail.
const EVENT_HOLDS: Duration = Duration::from_secs(6 * 60);
/// Of the annotations that we read by default.
const OUR_PREFIX: &str = "iam.amazonaws.com/";

/// `unasked` is why the agent could not be asked. That can be the `certain` cause itself.
pub async fn explain(
    client: &Client,
    found: &Found,
    unasked: &anyhow::Error,
    certain: Option<Finding>,
) -> Explanation {
    let pod = &found.pod;
    let mut not_known = vec![format!(
        "its calls, its session and the access rules, which only the agent has: {unasked:#}"
    )];
    let mut steps = annotation_steps("annotation", &pod.annotations);
    if !pod.annotations.contains_key(ROLE) {
        steps.push(Step::new(
            true,
            "annotation",
            format!("{ROLE} is not set, so a role can come only from the administrator's settings"),
        ));
    }
    match Api::<Namespace>::all(client.clone())
        .get(&pod.namespace)
        .await
    {
        Ok(namespace) => steps.extend(annotation_steps("namespace", namespace.annotations())),
        Err(error) => not_known.push(format!(
            "the roles that its namespace allows: {:#}",
            cluster::describe(error)
        )),
    }
    steps.extend(found.steps());
    let events = our_events(client, pod).await.unwrap_or_else(|error| {
        not_known.push(format!("its Events: {error:#}"));
        Vec::new()
    });
    steps.extend(events.iter().map(event_step));

    let finding = certain
        .or(found.is_waiting_to_start().then(|| found.not_started()))
        .or(events.iter().rev().find_map(|event| told_by(event, pod)))
        .unwrap_or_else(|| no_evidence(pod));
    Explanation {
        not_known,
        ..Explanation::new(pod.title(), pod.node.clone(), finding, steps)
    }
}

fn annotation_steps<'a>(
    name: &str,
    annotations: impl IntoIterator<Item = (&'a String, &'a String)>,
) -> Vec<Step> {
    let keys = Keys::by_default();
    let step = |(key, value): (&String, &String)| match keys.misspelling(key) {
        Some(meant) => Some(Step::new(
            false,
            name,
            format!("{key} looks like a misspelling of {meant}"),
        )),
        None if key.starts_with(OUR_PREFIX) && key != EXTERNAL_ID => {
            Some(Step::new(true, name, format!("{key} is {}", quote(value))))
        }
        None => None,
    };
    annotations.into_iter().filter_map(step).collect()
}

/// Oldest first.
async fn our_events(client: &Client, pod: &Pod) -> Result<Vec<Event>> {
    let wanted = ListParams::default().fields(&format!(
        "involvedObject.uid={},source={EVENT_SOURCE}",
        pod.uid
    ));
    let listed = Api::<Event>::namespaced(client.clone(), &pod.namespace)
        .list(&wanted)
        .await;
    let mut events = listed.map_err(cluster::describe)?.items;
    events.sort_by_key(|event| event.last_timestamp.clone());
    Ok(events)
}

fn event_step(event: &Event) -> Step {
    let time = event
        .last_timestamp
        .as_ref()
        .map(|time| time.0)
        .unwrap_or_default();
    let message = event.message.as_deref().unwrap_or_default();
    let fault = message
        .rsplit_once(BEFORE_FIX)
        .map_or(message, |(fault, _)| fault);
    Step::new(false, "event", format!("at {time:.0}: {fault}"))
}

/// The cause in an Event, unless a running pod may have been served since.
fn told_by(event: &Event, pod: &Pod) -> Option<Finding> {
    let time = event.last_timestamp.as_ref()?.0;
    if !pod.finished && time + EVENT_HOLDS < clock::now() {
        return None;
    }
    let cause = serde_json::from_value(event.action.as_deref()?.into()).ok()?;
    let message = event.message.as_deref()?;
    let told = |fault| Finding::new(cause, format!("by its Event of {time:.0}: {fault}"));
    Some(match message.rsplit_once(BEFORE_FIX) {
        Some((fault, fix)) => told(fault).fixed_by(fix),
        None => told(message),
    })
}

fn no_evidence(pod: &Pod) -> Finding {
    let ask = format!(
        "ask the pod itself: kubectl -n {} exec {} -- curl -s 169.254.169.254/interceptor/explain",
        pod.namespace, pod.name
    );
    Finding::new(
        Cause::NotKnown,
        "no recent Event names a failure, and a call that works leaves none",
    )
    .fixed_by(ask)
}
