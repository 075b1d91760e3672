//! `cargo xtask bench`. Contenders take turns within one run, so that their ratios can be trusted
//! where the figures themselves cannot.

mod arena;
mod calls;
mod faults;
mod fleet;
mod large_pods;
mod real_pods;
mod report;
mod roll;
mod rules;
mod scale;
mod soak;
mod tenants;
mod traffic;
mod wire;

use std::{fs, path::Path, sync::atomic::Ordering::Relaxed};

use anyhow::{Result, ensure};

use self::report::Figure;
use crate::{
    runner::{self, Chosen, Scenario, When::*, scenario},
    seal,
};

/// In the order in which they run.
pub const SCENARIOS: &[Scenario] = &[
    scenario("first-call", real_pods::first_call, Alone),
    scenario("burst", calls::burst, Alone),
    scenario("warm", calls::warm, Alone),
    scenario("wire", wire::wire, Alone),
    scenario("traffic", traffic::traffic, Alone),
    scenario("hand-over", calls::hand_over, Alone),
    scenario("crash", calls::crash, Alone),
    scenario("tenants", tenants::tenants, Alone),
    scenario("large-pods", large_pods::large_pods, Alone),
    scenario("rules", rules::rules, Alone),
    scenario("scale", scale::scale, Alone),
    scenario("namespaces", scale::namespaces, Alone),
    scenario("load", scale::load, Alone),
    scenario("faults", faults::faults, Alone),
    scenario("fleet", fleet::fleet, Alone),
    scenario("roll", roll::roll, Alone),
    scenario("soak", soak::soak, Full),
];

/// Prints the figures, and saves them if there is a `json` file.
pub fn run(chosen: &Chosen, json: Option<&Path>) -> Result<()> {
    let mut figures = Vec::<Figure>::new();
    let mut failed = 0;
    for scenario in chosen
        .scenarios
        .iter()
        .take_while(|_| !seal::INTERRUPTED.load(Relaxed))
    {
        if let Some(why) = chosen.why_left_out(scenario) {
            eprintln!("==> Leaving out {}: {why}", scenario.name);
            continue;
        }
        eprintln!("==> Measuring {}", scenario.name);
        match runner::run_one("bench", scenario, None) {
            Ok(logs) => {
                let recorded = fs::read_to_string(logs.join(report::FILE))?;
                figures.extend(
                    recorded
                        .lines()
                        .map(serde_json::from_str)
                        .collect::<Result<Vec<_>, _>>()?,
                );
            }
            Err(error) => {
                failed += 1;
                eprintln!("{error:#}");
            }
        }
    }
    println!("{}", report::table(&figures));
    println!(
        "Interceptor ran with --pod-rate={}, so that its limit does not shape the load.",
        arena::POD_RATE
    );
    json.map(|file| report::save(&figures, file)).transpose()?;
    ensure!(failed == 0, "{failed} could not be measured");
    Ok(())
}
