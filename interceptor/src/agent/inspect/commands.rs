//! The agent's answers on its admin socket.

use std::sync::{Arc, OnceLock};

use futures::{FutureExt, StreamExt};
use tokio::sync::broadcast::error::RecvError;

use super::Inspector;
use crate::{
    agent::{
        duty::{DutyCell, Event},
        early_pods,
    },
    broker::{Entry, Lease},
    formats::{
        admin::Command,
        readiness,
        record::FoundKeys,
        report::{Holder, Mode, SessionName, Status, Tailed},
        serving::Serving,
    },
    support::admin::{Answers, answer, answer_later, refuse},
};

/// `inspector` is empty while the agent loads, and it answers what it can meanwhile.
pub fn handler(
    duty: DutyCell,
    inspector: Arc<OnceLock<Arc<Inspector>>>,
) -> impl Fn(Command) -> Answers + Clone {
    move |command| match inspector.get() {
        Some(inspector) => inspector.obey(command),
        None => while_loading(&duty, command),
    }
}

fn while_loading(duty: &DutyCell, command: Command) -> Answers {
    let waiting_for = duty.now().outstanding();
    match command {
        Command::Alive => answer(Ok(())),
        Command::Ready => answer(Ok(waiting_for)),
        Command::Status => answer(Ok(Status {
            waiting_for,
            ..Status::default()
        })),
        _ => refuse(readiness::describe(&waiting_for)),
    }
}

impl Inspector {
    fn obey(self: &Arc<Self>, command: Command) -> Answers {
        match command {
            // Liveness is that the event loop turns. It never rests on the API server or STS.
            Command::Alive => answer(Ok(())),
            Command::Ready => answer(Ok(self.outstanding())),
            Command::Yield {
                takes_listeners, ..
            } => {
                if takes_listeners && let Some(ingress) = self.datapath.ingress() {
                    ingress.expect_successor();
                }
                self.duty.report(Event::AskedToYield);
                answer(Ok(()))
            }
            Command::Serving => {
                let gate = self.gate.clone();
                let wired = self.wired_pods();
                let rates = self.broker.records.rates();
                gate.inherit(self.ledger.spent());
                answer_later(async move {
                    let mut serving = gate
                        .serving(|_, assignment| {
                            assignment.leased().and_then(Lease::session).is_some()
                        })
                        .await;
                    for pod in &mut serving.pods {
                        pod.wired = wired.contains(&pod.uid);
                    }
                    Serving { rates, ..serving }
                })
            }
            Command::Status => answer(Ok(self.status())),
            Command::Acknowledge if self.duty.now().is_on_duty() => {
                let before = self.status();
                early_pods::acknowledge(&self.ledger);
                answer(Ok(before))
            }
            Command::Acknowledge => refuse("this agent is not on duty"),
            Command::Inventory => {
                let inspector = self.clone();
                answer_later(async move { inspector.inventory().await })
            }
            Command::Rules => answer(Ok(self.rules.health())),
            Command::Holders => answer(Ok(self.holders())),
            Command::Explain {
                namespace,
                pod,
                uid,
                container,
                ..
            } => answer(self.explain(&namespace, &pod, uid.as_deref(), container.as_deref())),
            Command::Trace(query) => {
                let (record, stands_by) = (self.record.clone(), self.mode() == Mode::Standby);
                let found = async move {
                    answer(
                        record
                            .find(query)
                            .await
                            .map(|found| FoundKeys { stands_by, ..found }),
                    )
                };
                found.flatten_stream().take(1).boxed()
            }
            Command::Tail => self.clone().tail(),
            Command::Flush { role } => {
                answer_later(self.roster().cache.flush(&role, self.node.clone()))
            }
        }
    }

    fn holders(&self) -> Vec<Holder> {
        let holder = |entry: &Arc<Entry>| {
            let ready = entry
                .leases()
                .filter_map(Lease::session)
                .map(|session| SessionName::from(&*session));
            let given = self
                .broker
                .records
                .history(entry.pod.cgroup_uid())
                .unwrap_or_default()
                .given;
            Holder {
                namespace: entry.pod.namespace.clone(),
                pod: entry.pod.name.clone(),
                service_account: entry.pod.service_account.clone(),
                exempt: entry.exemption().is_some(),
                sessions: ready.chain(given).collect(),
            }
        };
        self.roster().select(|_| true).iter().map(holder).collect()
    }

    fn tail(self: Arc<Self>) -> Answers {
        let calls = futures::stream::unfold(self.broker.tail(), async |mut calls| {
            match calls.recv().await {
                Err(RecvError::Closed) => None,
                Err(RecvError::Lagged(missed)) => Some((Err(missed), calls)),
                Ok(call) => Some((Ok(call), calls)),
            }
        });
        calls
            .map(move |received| {
                let (caller, call) =
                    received.map_err(|missed| format!("{missed} calls came too fast to show"))?;
                let entry = caller
                    .pod
                    .as_ref()
                    .and_then(|pod| self.broker.resolver.find(pod));
                let pod = entry.map(|entry| entry.pod.title());
                Ok(serde_json::json!(Tailed {
                    node: self.node.clone(),
                    pod,
                    call
                }))
            })
            .boxed()
    }
}
