//! Runs scenarios, each in a seal of its own, and reports as `cargo test` does.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::atomic::Ordering::Relaxed,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use libtest_mimic::{Arguments, Completion, Failed, Trial};
use parking_lot::{Mutex, RwLock};

use crate::{
    process::{is_emulated, patience, until},
    seal::{self, Extent},
    stage,
    world::shared_api,
};

/// Scenarios spend half their time waiting, so this many fill two cores.
const AT_ONCE: usize = 4;

/// How long each scenario has taken, without its wait for a turn.
static TIMES: Mutex<Vec<(Duration, &str)>> = Mutex::new(Vec::new());

/// The folders of the shared API servers that no scenario is using.
static IDLE_APIS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// One test or benchmark. It runs in a seal of its own.
#[derive(Clone, Copy)]
pub struct Scenario {
    pub name: &'static str,
    pub run: fn() -> Result<()>,
    pub when: When,
}

/// When a scenario runs.
#[derive(Clone, Copy, PartialEq)]
pub enum When {
    Always,
    /// It has short timeouts or a heavy load, so nothing runs beside it.
    Alone,
    /// It must outpace a rate limit, so it runs alone, and not on an emulated machine.
    Fast,
    /// With `--full`, or when it is named.
    Full,
    /// When this variable is set.
    Given(&'static str),
    /// It changes the whole machine, so it runs only in a VM, and only when it is named.
    WholeVm,
}

/// Keeps the tables of scenarios short.
pub const fn scenario(name: &'static str, run: fn() -> Result<()>, when: When) -> Scenario {
    Scenario { name, run, when }
}

/// The scenarios that a command line asks for.
pub struct Chosen {
    pub scenarios: Vec<&'static Scenario>,
    /// One that is named exactly runs whenever it can.
    is_exact: bool,
}

impl Chosen {
    /// The one of this name, or else those whose names contain it.
    pub fn among(all: &'static [Scenario], name: Option<&str>) -> Result<Self> {
        let name = name.unwrap_or_default();
        let is_exact = all.iter().any(|scenario| scenario.name == name);
        let is_meant = |scenario: &&Scenario| {
            scenario.name == name || !is_exact && scenario.name.contains(name)
        };
        let scenarios: Vec<_> = all.iter().filter(is_meant).collect();
        let names: Vec<_> = all.iter().map(|scenario| scenario.name).collect();
        ensure!(
            !scenarios.is_empty(),
            "nothing matches {name:?}; there are: {}",
            names.join(", ")
        );
        Ok(Self {
            scenarios,
            is_exact,
        })
    }

    /// Why a scenario is left out of this run, if it is.
    pub fn why_left_out(&self, scenario: &Scenario) -> Option<String> {
        match scenario.when {
            _ if self.is_exact => None,
            When::Full if !stage::full() => Some("it needs --full".into()),
            When::Given(variable) if std::env::var_os(variable).is_none() => {
                Some(format!("it needs {variable}"))
            }
            When::Fast if is_emulated() => Some("an emulated machine is too slow".into()),
            When::WholeVm => Some("it needs `cargo xtask vm`".into()),
            _ => None,
        }
    }

    /// Runs the one scenario that this seal was made for.
    pub fn run_here(&self) -> Result<()> {
        (self.scenarios[0].run)()
    }
}

/// Runs each with an API server of its own, and counts and names those that are left out.
pub fn run(suite: &'static str, chosen: &Chosen) -> Result<()> {
    run_with(suite, chosen, AT_ONCE)
}

fn run_with(suite: &'static str, chosen: &Chosen, at_once: usize) -> Result<()> {
    let trial = |&scenario: &&'static Scenario| {
        let why_left_out = chosen.why_left_out(scenario);

        Trial::ignorable_test(
            format!("{suite}::{}", scenario.name),
            move || match why_left_out {
                Some(why) => Ok(Completion::ignored_with(why)),
                None => run_in_turn(suite, scenario),
            },
        )
    };

    let arguments = Arguments {
        test_threads: Some(at_once),
        ..Arguments::default()
    };
    let conclusion = libtest_mimic::run(&arguments, chosen.scenarios.iter().map(trial).collect());
    print_times(suite);
    ensure!(!conclusion.has_failed(), "{} failed", conclusion.num_failed);
    ensure!(conclusion.num_passed > 0, "nothing was run");
    Ok(())
}

/// The slowest last, where it is seen.
fn print_times(suite: &str) {
    let mut times = std::mem::take(&mut *TIMES.lock());
    times.sort();
    for (time, name) in times {
        println!("{:6.1} s  {suite}::{name}", time.as_secs_f64());
    }
}

fn run_in_turn(suite: &str, scenario: &Scenario) -> Result<Completion, Failed> {
    static MACHINE: RwLock<()> = RwLock::new(());
    let is_alone = matches!(scenario.when, When::Alone | When::Fast);
    let _whole = is_alone.then(|| MACHINE.write());
    let _share = (!is_alone).then(|| MACHINE.read());
    if seal::INTERRUPTED.load(Relaxed) {
        return Err("interrupted".into());
    }
    let began = Instant::now();
    let shared_api = IDLE_APIS.lock().pop();
    let outcome = run_one(suite, scenario, shared_api.as_deref());
    IDLE_APIS.lock().extend(shared_api);
    TIMES.lock().push((began.elapsed(), scenario.name));
    outcome.map_err(|error| format!("{error:#}"))?;
    Ok(Completion::Completed)
}

/// The same, with one API server for each scenario that runs at a time.
pub fn run_sharing_apis(suite: &'static str, chosen: &Chosen) -> Result<()> {
    if let Some(lent) = shared_api::folder() {
        IDLE_APIS.lock().push(lent);
        return run_with(suite, chosen, 1);
    }
    let most = if seal::in_vm() { 1 } else { AT_ONCE };
    let at_once = most.min(chosen.scenarios.len());
    let logs = (0..at_once).map(|number| stage::Logs::new(&format!("shared-api-{number}")));
    let logs: Vec<_> = logs.collect::<Result<_>>()?;
    let (input, until_done) = std::io::pipe()?;
    let serve = |folder: &Path| {
        let args = ["shared-api".into()];
        seal::run(&args, folder, Extent::Subtree, Duration::MAX, |job| {
            job.stdin(input.try_clone()?);
            Ok(())
        })
    };
    thread::scope(|scope| {
        let _until_done = until_done;
        for stage::Logs { folder, .. } in &logs {
            scope.spawn(|| serve(folder));
        }
        for stage::Logs { folder, .. } in &logs {
            until(90, || Ok(folder.join(shared_api::SOCKET).exists()))?;
            IDLE_APIS.lock().push(folder.clone());
        }
        run_with(suite, chosen, at_once)
    })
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
    let output = logs.folder.join("output");
    let status = seal::run(
        &args,
        &logs.folder,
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
            logs.folder.display()
        )
    };
    ensure!(
        status.map_err(|error| error.context(said()))?.success(),
        said()
    );
    Ok(logs.folder.clone())
}
