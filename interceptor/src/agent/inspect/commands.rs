//! The agent's answers on its admin socket.

use std::sync::{Arc, OnceLock};

use anyhow::anyhow;
use futures::StreamExt;
use tokio::sync::broadcast::error::RecvError;

use super::{explain, status};
use crate::{
    agent::Agent,
    formats::report::{Flushed, Status, Tailed},
    support::{
        admin::{Answers, Command, answer},
        readiness,
        readiness::Readiness,
    },
};

/// `agent` is empty while it starts.
pub fn handler(
    readiness: Arc<Readiness>,
    agent: Arc<OnceLock<Arc<Agent>>>,
) -> impl Fn(Command) -> Answers + Clone {
    move |command| match (command, agent.get()) {
        // Liveness is that the event loop turns. It never rests on the API server or STS.
        (Command::Alive, _) => answer(Ok(())),
        (Command::Ready, agent) => {
            answer(Ok(agent.map_or_else(|| readiness.outstanding(&[]), |it| it.outstanding())))
        }
        (Command::Status, None) => {
            answer(Ok(Status { waiting_for: readiness.outstanding(&[]), ..Status::default() }))
        }
        (_, None) => answer(Err::<(), _>(anyhow!(readiness::describe(&readiness.outstanding(&[]))))),
        (Command::Yield { keeps_filters }, Some(agent)) => {
            agent.asked_to_yield.send_replace(keeps_filters);
            answer(Ok(()))
        }
        (Command::Served, Some(agent)) => {
            let entries = agent.resolver.roster.select(|_| true);
            answer(Ok(entries.iter().filter(|it| it.is_served()).map(|it| &it.pod.uid).collect::<Vec<_>>()))
        }
        (Command::Status, Some(agent)) => answer(Ok(status::read(agent))),
        (Command::Explain { namespace, pod }, Some(agent)) => answer(explain::pod(agent, &namespace, &pod)),
        (Command::Tail, Some(agent)) => tail(agent.clone()),
        (Command::Flush { role }, Some(agent)) => answer(Ok(Flushed {
            place: agent.node.clone(),
            sessions: agent.resolver.roster.cache.flush(&role),
        })),
    }
}

fn tail(agent: Arc<Agent>) -> Answers {
    let next = async |(agent, mut calls): (Arc<Agent>, tokio::sync::broadcast::Receiver<_>)| {
        let answer = match calls.recv().await {
            Ok::<(Arc<crate::identity::Caller>, _), _>((caller, call)) => {
                let pod = caller
                    .pod
                    .as_ref()
                    .and_then(|pod| agent.resolver.find(pod))
                    .map(|entry| entry.pod.title());
                Ok(serde_json::json!(Tailed { node: agent.node.clone(), pod, call }))
            }
            Err(RecvError::Lagged(count)) => Err(format!("{count} calls came too fast to show")),
            Err(RecvError::Closed) => return None,
        };
        Some((answer, (agent, calls)))
    };
    let calls = agent.imds.tail();
    futures::stream::unfold((agent, calls), next).boxed()
}
