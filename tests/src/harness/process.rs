//! Commands, daemons and waiting.

use std::{
    fs::{self, File},
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

/// Where the mocks run. Scenarios themselves are plain sequential code.
pub static RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Runtime::new().expect("the runtime starts"));

/// An emulated machine needs longer for everything.
static PATIENCE: LazyLock<u32> = LazyLock::new(|| {
    std::env::var("INTERCEPTOR_PATIENCE")
        .ok()
        .and_then(|factor| factor.parse().ok())
        .unwrap_or(1)
});

/// A time limit, stretched for a slow machine.
pub fn patience(seconds: u64) -> Duration {
    Duration::from_secs(seconds) * *PATIENCE
}

/// Whether time limits are stretched.
pub fn is_emulated() -> bool {
    *PATIENCE > 1
}

/// How a command ended.
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub errors: String,
}

/// Fails only if the command cannot start.
pub fn attempt(command: &mut Command) -> Result<Ran> {
    let output = command
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("starting {command:?}"))?;
    let [out, errors] = [output.stdout, output.stderr]
        .map(|bytes| String::from_utf8_lossy(&bytes).trim_end().to_owned());
    Ok(Ran {
        code: output.status.code().unwrap_or(-1),
        out,
        errors,
    })
}

/// Its output, or an error with all that it said.
pub fn run(command: &mut Command) -> Result<String> {
    let Ran { code, out, errors } = attempt(command)?;
    ensure!(code == 0, "{command:?} exited with {code}: {out}{errors}");
    Ok(out)
}

/// The same for a script, which stops at its first failure.
pub fn sh(script: &str) -> Result<String> {
    run(Command::new("sh").args(["-ec", script]))
}

/// A command from words that hold no spaces.
pub fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

/// Tries until it works, and otherwise fails with the last error.
///
/// The last try begins after the deadline. One that began earlier may have seen the old state, and been slow to say so.
#[track_caller]
pub fn eventually<T>(seconds: u64, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    let place = std::panic::Location::caller();
    loop {
        let is_last = began.elapsed() >= patience(seconds);
        let outcome = attempt();
        if outcome.is_ok() || is_last {
            return outcome.with_context(|| format!("after {seconds} s at {place}"));
        }
        let pause = began.elapsed() / 10;
        thread::sleep(pause.clamp(Duration::from_millis(2), Duration::from_millis(200)));
    }
}

/// Waits for something to become true.
#[track_caller]
pub fn until(seconds: u64, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    eventually(seconds, || {
        holds()?.then_some(()).context("it is still untrue")
    })
}

/// Checks again and again, for a claim that something does not happen.
pub fn throughout(seconds: u64, mut check: impl FnMut() -> Result<()>) -> Result<()> {
    let began = Instant::now();
    while began.elapsed().as_secs() < seconds {
        check()?;
        thread::sleep(Duration::from_millis(200));
    }
    Ok(())
}

/// Only for time that must pass. To wait for an event, use [`eventually`].
pub fn pause(seconds: u64) {
    thread::sleep(Duration::from_secs(seconds));
}

/// A process that is killed when this is dropped.
pub struct Daemon(Child);

impl Daemon {
    /// Its output is added to `log`.
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        let log = File::options().append(true).create(true).open(log)?;
        let child = command
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn();
        Ok(Self(
            child.with_context(|| format!("starting {command:?}"))?,
        ))
    }

    /// Its process ID.
    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// Sends SIGTERM, and waits for it to end.
    pub fn terminate(mut self) -> Result<()> {
        signal(self.id(), Signal::TERM)?;
        self.ended().map(drop)
    }

    /// Waits for it to end by itself.
    pub fn ended(&mut self) -> Result<ExitStatus> {
        eventually(15, || self.0.try_wait()?.context("it is still running"))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// To a process of this seal.
pub fn signal(id: u32, signal: Signal) -> Result<()> {
    Ok(kill_process(
        Pid::from_raw(id as i32).context("no such process")?,
        signal,
    )?)
}

/// How many a process has open.
pub fn descriptors(id: u32) -> Result<usize> {
    Ok(fs::read_dir(format!("/proc/{id}/fd"))?.count())
}

/// A figure in kB from a file such as `/proc/meminfo`, in MiB.
pub fn mebibytes(file: &str, name: &str) -> Result<f64> {
    let text = fs::read_to_string(file)?;
    let figure = text
        .lines()
        .find_map(|line| line.strip_prefix(name)?.split_whitespace().nth(1));
    Ok(figure
        .with_context(|| format!("{file} has no {name}"))?
        .parse::<f64>()?
        / 1024.0)
}

/// A process's resident memory, in MiB.
pub fn resident(id: u32) -> Result<f64> {
    mebibytes(&format!("/proc/{id}/status"), "VmRSS")
}

/// The user and system time that a process has used.
pub fn cpu_seconds(id: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{id}/stat"))?;
    let times = stat
        .rsplit_once(") ")
        .context("no name")?
        .1
        .split(' ')
        .skip(11)
        .take(2);
    Ok(times.map(str::parse::<f64>).sum::<Result<f64, _>>()? / 100.0)
}

/// Fails unless `text` has each of `parts`.
#[track_caller]
pub fn has(text: impl ToString, parts: &[&str]) -> Result<()> {
    let text = text.to_string();
    let place = std::panic::Location::caller();
    parts.iter().try_for_each(|part| {
        ensure!(
            text.contains(part),
            "at {place}, {part:?} is not in: {text}"
        );
        Ok(())
    })
}

/// Fails unless `outcome` is an error that has each of `parts`.
#[track_caller]
pub fn fails<T: std::fmt::Debug>(outcome: Result<T>, parts: &[&str]) -> Result<()> {
    match outcome {
        Ok(got) => {
            anyhow::bail!(
                "at {}, expected a failure, and got {got:?}",
                std::panic::Location::caller()
            )
        }
        Err(error) => has(format!("{error:#}"), parts),
    }
}
