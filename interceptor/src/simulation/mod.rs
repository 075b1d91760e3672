//! Runs two real agents and a server on paused time, and checks the promises after each step.
//!
//! Only the API server, STS and the node are stand-ins. `CONTRIBUTING.md` says how to replay a seed.
//!
//! May use: agent, aws, broker, cluster, gate, identity, imds, kernel, policy, replicas, server, settings, startup.

mod agent;
mod api_server;
mod cluster;
mod node;
mod process;
mod promises;
mod server;
mod step;
mod stories;
mod world;

use std::{env, ops::Range};

use self::{
    step::Step,
    world::{Sessions, World},
};
use crate::{
    policy::{Discovered, Policy},
    settings::CommonFlags,
    startup,
};

const NODE: &str = "node";

/// Enough to meet each kind of fault several times.
const QUICK_SEEDS: Range<u64> = 0..60;
/// A worse agent starts while the one on duty is slow to come back from a crash. Few seeds have that.
const SLOW_PREDECESSOR: u64 = 43_210;
const STEPS: usize = 60;
/// A seed fixes the steps. Which of two ready tasks runs first is tokio's choice, so one run may miss a race.
const REPLAYS: usize = 50;

/// As it is once the real metadata service has answered.
fn policy(flags: &CommonFlags) -> Policy {
    let policy = startup::policy(flags).unwrap();
    policy.discovered.set(Discovered::default());
    policy
}

/// `SEEDS=7` replays one, and `SEEDS=0..100000` runs many.
fn seeds() -> Box<dyn Iterator<Item = u64>> {
    let Ok(typed) = env::var("SEEDS") else {
        return Box::new(QUICK_SEEDS.chain([SLOW_PREDECESSOR]));
    };
    let number = |text: &str| text.parse().expect("SEEDS is N, or N..M");
    match typed.split_once("..") {
        Some((first, end)) => Box::new(number(first)..number(end)),
        None => Box::new(std::iter::repeat_n(number(&typed), REPLAYS)),
    }
}

#[test]
fn promises_hold_through_any_mix_of_faults() {
    for seed in seeds() {
        fastrand::seed(seed);
        let mut random = fastrand::Rng::with_seed(seed);
        let sessions = [Sessions::FromSts, Sessions::FromServer][seed as usize % 2];
        let steps: Vec<_> = (0..STEPS)
            .flat_map(|_| [Step::action(&mut random), Step::wait(&mut random)])
            .collect();
        if let Err(broken) = World::play(sessions, &steps) {
            panic!("seed {seed}: {broken:#}");
        }
    }
}
