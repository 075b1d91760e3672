//! Runs scenarios, each in a seal of its own, and reports as `cargo test` does.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::atomic::Ordering::Relaxed,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use parking_lot::Mutex;

use crate::{
    process::{patience, until},
    seal::{self, Extent},
    stage,
    world::shared_api,
};

/// Most scenarios spend their time waiting.
const AT_ONCE: usize = 3;

#[derive(Clone, Copy)]
pub struct Scenario {
    pub name: &'static str,
    pub run: fn() -> Result<()>,
    pub when: When,
}

#[derive(Clone, Copy, PartialEq)]
pub enum When {
    Always,
    /// It has short timeouts or a heavy load, so nothing runs beside it.
    Alone,
    /// With `--full`, or when it is named.
    Full,
    /// When this variable is set.
    Given(&'static str),
    /// It changes the whole machine, so it runs only in a VM, and only when it is named.
    WholeVm,
}

pub const fn scenario(name: &'static str, run: fn() -> Result<()>, when: When) -> Scenario {
    Scenario { name, run, when }
}

pub fn select(all: &[Scenario], name: Option<&str>) -> Result<Vec<Scenario>> {
    let is_due = |scenario: &Scenario| match scenario.when {
        When::Always | When::Alone => true,
        When::Full => stage::full(),
        When::Given(variable) => std::env::var_os(variable).is_some(),
        When::WholeVm => false,
    };
    let exact = all.iter().find(|scenario| Some(scenario.name) == name);
    let matching = all
        .iter()
        .filter(|scenario| is_due(scenario) && scenario.name.contains(name.unwrap_or_default()));
    let chosen: Vec<_> =
        exact.map_or_else(|| matching.copied().collect(), |scenario| vec![*scenario]);
    let names: Vec<_> = all.iter().map(|scenario| scenario.name).collect();
    ensure!(
        !chosen.is_empty(),
        "nothing matches {:?}; there are: {}",
        name.unwrap_or_default(),
        names.join(", ")
    );
    Ok(chosen)
}

pub fn run(suite: &str, chosen: &[Scenario], shared_api: Option<&Path>) -> Result<()> {
    println!("\nrunning {} tests", chosen.len());
    let began = Instant::now();
    let passed = Mutex::new(0);
    let (together, alone): (Vec<_>, Vec<_>) = chosen.iter().partition(|scenario| {
        matches!(scenario.when, When::Always | When::Full) && shared_api.is_none()
    });
    for (scenarios, at_once) in [(alone, 1), (together, AT_ONCE)] {
        let queue = Mutex::new(scenarios.into_iter());
        let next = || {
            queue
                .lock()
                .next()
                .filter(|_| !seal::INTERRUPTED.load(Relaxed))
        };
        let work = || {
            while let Some(scenario) = next() {
                let ok = report(suite, scenario, shared_api);
                *passed.lock() += usize::from(ok);
            }
        };
        thread::scope(|scope| (0..at_once).for_each(|_| drop(scope.spawn(work))));
    }
    let passed = passed.into_inner();
    let failed = chosen.len() - passed;
    let seconds = began.elapsed().as_secs_f64();
    let verdict = if failed == 0 { "ok" } else { "FAILED" };
    println!(
        "\ntest result: {verdict}. {passed} passed; {failed} failed; 0 ignored; 0 measured; 0 filtered out; finished in {seconds:.2}s\n"
    );
    ensure!(failed == 0, "{failed} failed");
    Ok(())
}

/// The same, one at a time, around one API server.
pub fn run_sharing_api(suite: &str, chosen: &[Scenario]) -> Result<()> {
    let (logs, (input, until_done)) = (stage::Logs::new("shared-api")?, std::io::pipe()?);
    let job = |job: &mut std::process::Command| {
        job.stdin(input);
        Ok(())
    };
    thread::scope(|scope| {
        let _until_done = until_done;
        scope.spawn(|| {
            seal::run(
                &["shared-api".into()],
                &logs.0,
                Extent::Subtree,
                Duration::MAX,
                job,
            )
        });
        until(90, || Ok(logs.0.join(shared_api::SOCKET).exists()))?;
        run(suite, chosen, Some(&logs.0))
    })
}

fn report(suite: &str, scenario: &Scenario, shared_api: Option<&Path>) -> bool {
    let began = Instant::now();
    let name = scenario.name;
    let outcome = run_one(suite, scenario, shared_api);
    let seconds = began.elapsed().as_secs();
    match &outcome {
        Ok(_) => println!("test {suite}::{name} ... ok ({seconds} s)"),
        Err(error) => println!("test {suite}::{name} ... FAILED ({seconds} s)\n{error:#}\n"),
    }
    outcome.is_ok()
}

/// Returns the folder of its logs.
pub fn run_one(suite: &str, scenario: &Scenario, shared_api: Option<&Path>) -> Result<PathBuf> {
    let logs = stage::Logs::new(&format!("{suite}-{}", scenario.name))?;
    let mut args = vec![suite.to_owned(), scenario.name.into()];
    args.extend(stage::full().then(|| "--full".into()));
    let extent = if scenario.when == When::WholeVm {
        Extent::WholeVm
    } else {
        Extent::Subtree
    };
    let long = stage::full() || scenario.when == When::Full;
    let output = logs.0.join("output");
    let status = seal::run(
        &args,
        &logs.0,
        extent,
        patience(if long { 3600 } else { 600 }),
        |job| {
            let file = File::create(&output)?;
            job.envs(shared_api.map(|folder| (shared_api::FOLDER, folder)));
            job.stdin(std::process::Stdio::null())
                .stdout(file.try_clone()?)
                .stderr(file)
                .env("RUST_BACKTRACE", "0");
            Ok(())
        },
    );
    let said = || {
        format!(
            "{}Its logs are in {}",
            fs::read_to_string(&output).unwrap_or_default(),
            logs.0.display()
        )
    };
    ensure!(
        status.map_err(|error| error.context(said()))?.success(),
        said()
    );
    Ok(logs.0.clone())
}
