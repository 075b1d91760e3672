//! The commands that only talk to the admin socket of the daemon in their container.

use std::time::Duration;

use anyhow::Result;
use tokio::{
    io::{AsyncWriteExt, copy, sink, stdin, stdout},
    time::{Instant, sleep},
};

use crate::{
    cli::output,
    formats::{
        admin::Command,
        readiness::{self, Outstanding},
    },
    settings::NodeFlags,
    support::admin,
};

/// The probe's own period is seconds, and this shortens a rollout by most of that.
const READY_POLL: Duration = Duration::from_millis(50);

/// Succeeds if the daemon answers.
pub async fn alive(flags: &NodeFlags) -> Result<()> {
    admin::ask(&flags.own_socket(), &Command::Alive).await
}

/// Returns whether it became ready within `wait`, and else prints why not.
pub async fn ready(flags: &NodeFlags, wait: Duration) -> Result<bool> {
    let deadline = Instant::now() + wait;
    loop {
        match admin::ask::<Outstanding>(&flags.own_socket(), &Command::Ready).await {
            Ok(outstanding) if outstanding.is_empty() => return Ok(true),
            Ok(outstanding) if !readiness::is_blocking(&outstanding) => {
                output::print(readiness::describe(&outstanding));
                return Ok(true);
            }
            _ if Instant::now() < deadline => sleep(READY_POLL).await,
            outstanding => {
                output::print(readiness::describe(&outstanding?));
                return Ok(false);
            }
        }
    }
}

/// Ends with its standard input, so that a `tail` does not outlive the laptop that began it.
pub async fn relay(flags: &NodeFlags, command: &str) -> Result<()> {
    let on_duty = flags.run_dir().socket();
    let socket = if admin::is_listening(&on_duty) {
        on_duty
    } else {
        flags.own_socket()
    };
    let send = async { admin::send(&socket, &serde_json::from_str(command)?).await };
    let mut input = stdin();
    let mut output = stdout();
    let mut nowhere = sink();
    match send.await {
        Ok(mut answers) => tokio::select! {
            copied = copy(&mut answers, &mut output) => drop(copied?),
            _ = copy(&mut input, &mut nowhere) => {}
        },
        Err(error) => {
            output
                .write_all(
                    format!("{}\n", serde_json::json!({"Err": format!("{error:#}")})).as_bytes(),
                )
                .await?
        }
    }
    Ok(output.flush().await?)
}
