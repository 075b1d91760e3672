//! The same faults for each agent, on a real node.

use std::collections::BTreeMap;

use anyhow::Result;
use interceptor_tests::{client::Dial, order::Tally};

use super::{
    arena::{self, STS_DELAY, quiet_agent},
    real_pods::{install, remove},
    report::{Contender, record},
};
use crate::{
    aws::Fault,
    process::{Daemon, eventually, pause},
    world::{agent::Launch, node::Node, pod::pod},
};

/// Calls, those that failed, and those that got another role or the node's.
type Counts = [usize; 3];
type Trial = fn(&Node, Contender, Daemon) -> Result<(Counts, Daemon)>;

fn count(tally: &Tally, role: &str) -> Counts {
    [
        tally.failed() + tally.micros.len(),
        tally.failed(),
        tally.other_than(role),
    ]
}

/// Counts each agent's failed and wrong answers.
pub fn faults() -> Result<()> {
    let node = Node::bare()?;
    node.sts.controls.lock().delay = STS_DELAY;
    node.limit_addresses(1)?;
    let trials: [(&str, Trial); 4] = [
        ("IP reuse", reuse),
        ("A silent watch", silent_watch),
        ("An upgrade", upgrade),
        ("A restart in an STS outage", sts_outage),
    ];
    for (name, trial) in trials {
        let mut counts = BTreeMap::new();
        for who in arena::agents() {
            let (counted, agent) = trial(&node, who, install(who)?)?;
            counts.insert(who, counted);
            remove(who, agent)?;
        }
        for (index, what) in ["fetches", "failed", "wrong role"].into_iter().enumerate() {
            record(
                format!("{name}: {what}"),
                "count",
                counts.iter().map(|(&who, it)| (who, it[index] as f64)),
            )?;
        }
    }
    Ok(())
}

fn reuse(node: &Node, _: Contender, agent: Daemon) -> Result<(Counts, Daemon)> {
    let mut counts = [0; 3];
    for role in (0..20).map(|round| format!("role{round}")) {
        let pod = node.run(pod("shop/app").role(&role).fetching_first())?;
        let mut tally = Tally::default();
        tally.record(pod.first());
        counts
            .iter_mut()
            .zip(count(&tally, &role))
            .for_each(|(sum, more)| *sum += more);
        node.remove(&pod)?;
    }
    Ok((counts, agent))
}

/// The pod is replaced by one with its address and another role, and fetches for 20 s.
fn silent_watch(node: &Node, _: Contender, agent: Daemon) -> Result<(Counts, Daemon)> {
    let old = node.run(pod("shop/app").role("old"))?;
    eventually(20, || old.gets("old"))?;
    node.proxy.silence();
    node.remove(&old)?;
    let counts = while_fetching(node, false, || {
        pause(20);
        Ok(())
    })?;
    Ok((counts.0, agent))
}

fn while_fetching<T>(
    node: &Node,
    warm: bool,
    meanwhile: impl FnOnce() -> Result<T>,
) -> Result<(Counts, T)> {
    let app = node.run(pod("shop/app").role("app"))?;
    if warm {
        eventually(20, || app.gets("app"))?;
        pause(1);
    }
    app.keep_fetching(Dial::default().impatient(), 10)?;
    let outcome = meanwhile()?;
    pause(2);
    let counts = count(&app.tally()?, "app");
    node.remove(&app).map(|()| (counts, outcome))
}

/// Each as its chart does it, with no time for pulling an image or starting a container.
fn upgrade(node: &Node, who: Contender, old: Daemon) -> Result<(Counts, Daemon)> {
    while_fetching(node, true, || {
        if who == Contender::Kube2iam {
            return remove(who, old).and_then(|()| install(who));
        }
        let new = Launch {
            instance: "next",
            ..quiet_agent()
        }
        .start()?;
        old.terminate().map(|()| new)
    })
}

fn sts_outage(node: &Node, who: Contender, old: Daemon) -> Result<(Counts, Daemon)> {
    let outcome = while_fetching(node, true, || {
        node.sts.controls.lock().fault = Some(Fault::Down);
        pause(2);
        drop(old);
        let new = if who == Contender::Kube2iam {
            crate::world::old_agent::start_kube2iam(crate::world::NODE, "")
        } else {
            install(who)
        };
        pause(16);
        new
    });
    node.sts.controls.lock().fault = None;
    outcome
}
