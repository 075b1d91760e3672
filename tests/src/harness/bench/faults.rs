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
    world::{agent::Launch, cluster::Cluster, pod::pod},
};

/// Calls, those that failed, and those that got another role or the node's.
type Counts = [usize; 3];
type Trial = fn(&Cluster, Contender, Daemon) -> Result<(Counts, Daemon)>;

/// The benchmark's log gets the cause of each failure.
fn count(tally: &Tally, role: &str) -> Counts {
    println!("{:?}", tally.errors);
    [
        tally.failed() + tally.micros.len(),
        tally.failed(),
        tally.other_than(role),
    ]
}

/// Counts each agent's failed and wrong answers.
pub fn faults() -> Result<()> {
    let cluster = Cluster::bare()?;
    cluster.sts.controls.lock().delay = STS_DELAY;
    cluster.nodes[0].limit_addresses(1)?;
    let trials: [(&str, Trial); 4] = [
        ("IP reuse", reuse),
        ("A silent watch", silent_watch),
        ("An upgrade", upgrade),
        ("A restart in an STS outage", sts_outage),
    ];
    for (name, trial) in trials {
        let mut counts = BTreeMap::new();
        for who in arena::agents() {
            let (counted, agent) = trial(&cluster, who, install(who)?)?;
            counts.insert(who, counted);
            remove(who, agent)?;
        }
        for (index, what) in ["fetches", "failed", "wrong role"].into_iter().enumerate() {
            record(
                format!("{name}: {what}"),
                "count",
                counts
                    .iter()
                    .map(|(&who, counts)| (who, counts[index] as f64)),
            )?;
        }
    }
    Ok(())
}

fn reuse(cluster: &Cluster, _: Contender, agent: Daemon) -> Result<(Counts, Daemon)> {
    let mut counts = [0; 3];
    for role in (0..20).map(|round| format!("role{round}")) {
        let pod = cluster.run(pod("shop/app").role(&role).fetching_first())?;
        let mut tally = Tally::default();
        tally.record(pod.first());
        counts
            .iter_mut()
            .zip(count(&tally, &role))
            .for_each(|(sum, more)| *sum += more);
        cluster.remove(&pod)?;
    }
    Ok((counts, agent))
}

/// The pod is replaced by one with its address and another role, and fetches for 20 s.
fn silent_watch(cluster: &Cluster, _: Contender, agent: Daemon) -> Result<(Counts, Daemon)> {
    let old = cluster.run(pod("shop/app").role("old"))?;
    eventually(20, || old.gets("old"))?;
    cluster.proxy.silence();
    cluster.remove(&old)?;
    let counts = while_fetching(cluster, false, || {
        pause(20);
        Ok(())
    })?;
    Ok((counts.0, agent))
}

fn while_fetching<T>(
    cluster: &Cluster,
    warm: bool,
    meanwhile: impl FnOnce() -> Result<T>,
) -> Result<(Counts, T)> {
    let app = cluster.run(pod("shop/app").role("app"))?;
    if warm {
        eventually(20, || app.gets("app"))?;
        pause(1);
    }
    app.keep_fetching(Dial::default().impatient(), 10)?;
    let outcome = meanwhile()?;
    pause(2);
    let counts = count(&app.tally()?, "app");
    cluster.remove(&app).map(|()| (counts, outcome))
}

/// Each as its chart does it, with no time for pulling an image or starting a container.
fn upgrade(cluster: &Cluster, who: Contender, old: Daemon) -> Result<(Counts, Daemon)> {
    while_fetching(cluster, true, || {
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

fn sts_outage(cluster: &Cluster, who: Contender, old: Daemon) -> Result<(Counts, Daemon)> {
    let outcome = while_fetching(cluster, true, || {
        cluster.sts.controls.lock().fault = Some(Fault::Down);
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
    cluster.sts.controls.lock().fault = None;
    outcome
}
