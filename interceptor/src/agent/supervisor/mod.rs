//! The small parent process that makes a crash invisible.
//!
//! The kubelet takes seconds to restart a container, and then backs off. This starts the agent again
//! at once, from its checkpoint and its pinned programs. It holds a copy of every listener, so pods'
//! calls wait in their queues meanwhile.

mod channel;

use std::{
    collections::VecDeque, env, os::unix::process::ExitStatusExt, process::ExitStatus,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use tokio::{
    process::{Child, Command},
    sync::mpsc,
    time::{Instant, timeout},
};
use tracing::error;

use self::channel::Channel;
use crate::{
    ingress::{
        Deposit,
        hand_over::{self, Spare},
    },
    settings::AgentFlags,
};

/// Tells the agent that it has a supervisor, and how often it has crashed.
const CRASHES: &str = "INTERCEPTOR_CRASHES";
/// The agent says something at least this often.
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
pub async fn run(flags: &AgentFlags, stop: impl Future<Output = ()>) -> Result<()> {
    let hang_timeout = flags.hang_timeout;
    let mut stop = std::pin::pin!(stop);
    let mut recent = VecDeque::new();
    for crashes in 0_u64.. {
        let (mut agent, channel) = start(crashes).context("starting the agent")?;
        let mut spares = Vec::new();
        let cause = tokio::select! {
            biased;
            () = &mut stop => {
                // A stop is no crash: the agent sees to its listeners itself.
                drop((spares, channel));
                return terminate(agent).await;
            }
            status = agent.wait() => match status? {
                status if is_crash(status) => status.to_string(),
                status => return as_result(status),
            },
            () = keep_until_silent(&channel, &mut spares, hang_timeout) => {
                agent.kill().await?;
                format!("it hung for {hang_timeout:?}")
            }
        };
        hand_over::leave(&flags.on_node.run_dir, spares);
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

fn start(crashes: u64) -> std::io::Result<(Child, Channel)> {
    let (channel, agents_end) = Channel::pair()?;
    let agent = Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(CRASHES, crashes.to_string())
        .stdout(agents_end)
        .spawn()?;
    Ok((agent, channel))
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

/// Keeps the `spares` as the agent says, until it has been silent for `limit`. Loading may take any
/// time, and has no heartbeat.
async fn keep_until_silent(channel: &Channel, spares: &mut Vec<Spare>, limit: Duration) {
    let mut has_loaded = false;
    // Missed beats are counted, not timed: when the whole container is frozen, nobody has hung.
    let mut missed = 0;
    let mut last_sweep = Instant::now();
    while !has_loaded || HEARTBEAT * missed < limit {
        let Ok(received) = timeout(HEARTBEAT, channel.receive()).await else {
            missed += 1;
            continue;
        };
        (has_loaded, missed) = (true, 0);
        match received {
            Ok(Some(Deposit::Keep(spare))) => spares.push(spare),
            Ok(Some(Deposit::ForgetAll)) => spares.clear(),
            Ok(None) | Err(_) => {}
        }
        // One that the agent has closed would keep its pod's namespace alive.
        if last_sweep.elapsed() >= HEARTBEAT {
            spares.retain(Spare::is_listening);
            last_sweep = Instant::now();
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

/// In the agent: passes the `deposits` on, and shows that the thread which answers calls is turning.
pub async fn stay_in_touch(mut deposits: mpsc::UnboundedReceiver<Deposit>) {
    let Some(Ok(channel)) = crashes().map(|_| Channel::of_agent()) else {
        return;
    };
    let mut next = None;
    loop {
        // A spare that is lost is only opened again after a crash.
        let _ = channel.send(next).await;
        next = match timeout(HEARTBEAT, deposits.recv()).await {
            Ok(None) => return,
            received => received.unwrap_or_default(),
        };
    }
}
