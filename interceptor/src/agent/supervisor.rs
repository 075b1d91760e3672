//! The small parent process that makes a crash invisible.
//!
//! The kubelet takes seconds to restart a container, and then backs off. This starts the agent again
//! at once, from its checkpoint and its pinned programs, while the kernel holds pods' calls.

use std::{
    collections::VecDeque,
    env,
    os::unix::process::ExitStatusExt,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use tokio::{
    io::AsyncReadExt,
    process::{Child, ChildStdout, Command},
    time::{Instant, sleep, timeout},
};
use tracing::error;

use crate::settings::AgentFlags;

/// Tells the agent that it has a supervisor, and how often it has crashed.
const CRASHES: &str = "INTERCEPTOR_CRASHES";
/// The agent writes a byte to its standard output this often.
const HEARTBEAT: Duration = Duration::from_millis(500);
/// Past this many crashes in a window the container exits, so that Kubernetes shows the fault.
const MOST_CRASHES: usize = 5;
const WINDOW: Duration = Duration::from_secs(60);
/// What a panic exits with in a debug build. A release build aborts.
const PANICKED: i32 = 101;

/// Whether this process is to be the supervisor.
pub fn is_wanted(flags: &AgentFlags) -> bool {
    flags.supervise && !flags.common.check_config && crashes().is_none()
}

/// How often the agent has crashed in this container. `None` if it has no supervisor.
pub fn crashes() -> Option<u64> {
    env::var(CRASHES).ok()?.parse().ok()
}

/// Runs the agent with this process's own command line, until it ends by itself or is told to `stop`.
pub async fn run(hang_timeout: Duration, stop: impl Future<Output = ()>) -> Result<()> {
    let mut stop = std::pin::pin!(stop);
    let mut recent = VecDeque::new();
    for crashes in 0_u64.. {
        let mut agent = start(crashes).context("starting the agent")?;
        let heartbeats = agent.stdout.take().context("the agent has no output")?;
        let cause = tokio::select! {
            biased;
            () = &mut stop => return terminate(agent).await,
            status = agent.wait() => match status? {
                status if is_crash(status) => status.to_string(),
                status => return as_result(status),
            },
            () = silence(heartbeats, hang_timeout) => {
                agent.kill().await?;
                format!("it hung for {hang_timeout:?}")
            }
        };
        error!(cause, crashes = crashes + 1, "the agent crashed");
        recent.push_back(Instant::now());
        recent.retain(|crash| crash.elapsed() < WINDOW);
        ensure!(
            recent.len() <= MOST_CRASHES,
            "the agent has crashed more than {MOST_CRASHES} times in a minute"
        );
    }
    Ok(())
}

fn start(crashes: u64) -> std::io::Result<Child> {
    Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(CRASHES, crashes.to_string())
        .stdout(Stdio::piped())
        .spawn()
}

fn is_crash(status: ExitStatus) -> bool {
    status.signal().is_some() || status.code() == Some(PANICKED)
}

fn as_result(status: ExitStatus) -> Result<()> {
    ensure!(status.success(), "the agent has ended with {status}");
    Ok(())
}

async fn terminate(mut agent: Child) -> Result<()> {
    if let Some(id) = agent.id().and_then(|id| Pid::from_raw(id as i32)) {
        kill_process(id, Signal::TERM)?;
    }
    let status = agent.wait().await?;
    // One that has only just started has no handler for the signal yet.
    if status.signal() == Some(Signal::TERM.as_raw()) {
        return Ok(());
    }
    as_result(status)
}

/// Ends when the agent has been silent for `limit`. Loading may take any time, and has no heartbeat.
async fn silence(mut heartbeats: ChildStdout, limit: Duration) {
    let mut has_loaded = false;
    // Missed beats are counted, not timed: when the whole container is frozen, nobody has hung.
    let mut missed = 0;
    while !has_loaded || HEARTBEAT * missed < limit {
        match timeout(HEARTBEAT, heartbeats.read_u8()).await {
            Ok(Ok(_)) => {
                has_loaded = true;
                missed = 0;
            }
            // It is exiting, and its status will say why.
            Ok(Err(_)) => std::future::pending().await,
            Err(_) => missed += 1,
        }
    }
}

/// In the agent: it must not outlive its supervisor.
pub fn tie_to_parent() -> Result<()> {
    if crashes().is_some() {
        set_parent_process_death_signal(Some(Signal::KILL))?;
    }
    Ok(())
}

/// In the agent: shows that the thread which answers calls is turning.
pub async fn send_heartbeats() {
    // A supervisor that does not read must not stall the agent.
    let is_heard =
        crashes().is_some() && rustix::io::ioctl_fionbio(std::io::stdout(), true).is_ok();
    if !is_heard {
        return;
    }
    loop {
        let _ = rustix::io::write(std::io::stdout(), b".");
        sleep(HEARTBEAT).await;
    }
}
