//! The root-only Unix socket through which commands, probes and the next agent reach a daemon.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use futures::{Stream, StreamExt, stream::BoxStream};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    task::JoinHandle,
};
use tokio_util::codec::{FramedRead, LinesCodec};

use crate::formats::admin::{Answer, Command};

/// A role's ARN is the longest thing in one.
const LONGEST_COMMAND: u64 = 4096;
/// The status of a node with thousands of pods fits many times over.
const LONGEST_ANSWER: usize = 16 * 1024 * 1024;
/// For an answer from a daemon, even through the API server.
pub const TIMEOUT: Duration = Duration::from_secs(10);

/// What a daemon says to one command. Most say one thing.
pub type Answers = BoxStream<'static, Answer<Value>>;

/// A single answer.
pub fn answer(outcome: Result<impl Serialize>) -> Answers {
    let value = outcome.and_then(|value| Ok(serde_json::to_value(value)?));
    futures::stream::iter([value.map_err(|error| format!("{error:#}"))]).boxed()
}

/// A single answer that takes a while.
pub fn answer_later(value: impl Future<Output = impl Serialize> + Send + 'static) -> Answers {
    futures::stream::once(async { Ok(serde_json::json!(value.await)) }).boxed()
}

/// The answer to a command that this daemon cannot obey.
pub fn refuse(why: impl Into<String>) -> Answers {
    futures::stream::iter([Err(why.into())]).boxed()
}

/// The run folder, which the daemons on a node share.
#[derive(Clone)]
pub struct RunDir(pub PathBuf);

impl RunDir {
    /// Makes it, if need be.
    pub fn create(&self) -> Result<()> {
        let made = fs::create_dir_all(self.instances_folder())
            .and_then(|()| fs::set_permissions(&self.0, fs::Permissions::from_mode(0o700)));
        made.with_context(|| format!("making the root-only folder {}", self.0.display()))
    }

    /// Where each daemon has its own socket.
    pub fn instances_folder(&self) -> PathBuf {
        self.0.join("instances")
    }

    /// Where that daemon listens.
    pub fn socket_of(&self, instance: &str) -> PathBuf {
        self.instances_folder().join(format!("{instance}.sock"))
    }

    /// The socket of every agent that has run since boot and not shut down cleanly.
    pub fn sockets(&self) -> Vec<PathBuf> {
        let files = fs::read_dir(self.instances_folder())
            .into_iter()
            .flatten()
            .flatten()
            .map(|file| file.path());
        files
            .filter(|file| {
                file.extension()
                    .is_some_and(|extension| extension == "sock")
            })
            .collect()
    }

    /// Leads to the daemon that is on duty.
    pub fn socket(&self) -> PathBuf {
        self.0.join("admin.sock")
    }

    /// The instance that is on duty, or was last.
    pub fn instance_on_duty(&self) -> Option<String> {
        Some(
            fs::read_link(self.socket())
                .ok()?
                .file_stem()?
                .to_str()?
                .into(),
        )
    }

    /// Makes [`Self::socket`] lead to this daemon, in one step.
    pub fn point_socket_at(&self, instance: &str) -> Result<()> {
        let beside = self.0.join("admin.sock.new");
        let _ = fs::remove_file(&beside);
        symlink(self.socket_of(instance).strip_prefix(&self.0)?, &beside)?;
        Ok(fs::rename(beside, self.socket())?)
    }
}

/// Whether a process has the socket open, though it may be frozen.
pub fn is_listening(socket: &Path) -> bool {
    std::os::unix::net::UnixStream::connect(socket).is_ok()
}

/// Answers commands at `socket` until the task is aborted.
pub fn listen(
    socket: &Path,
    handle: impl Fn(Command) -> Answers + Clone + Send + 'static,
) -> Result<JoinHandle<()>> {
    anyhow::ensure!(
        !is_listening(socket),
        "another process is at {}: give each its own --instance",
        socket.display()
    );
    let _ = fs::remove_file(socket);
    let listener =
        UnixListener::bind(socket).with_context(|| format!("listening at {}", socket.display()))?;
    fs::set_permissions(socket, fs::Permissions::from_mode(0o600))?;
    Ok(tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(serve(stream, handle.clone()))),
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }))
}

async fn serve(stream: UnixStream, handle: impl Fn(Command) -> Answers) -> Result<()> {
    let (reader, mut writer) = stream.into_split();
    let mut line = String::new();
    let mut reader = BufReader::new(reader.take(LONGEST_COMMAND));
    reader.read_line(&mut line).await?;
    let mut answers = match serde_json::from_str(&line) {
        Ok(command) => handle(command),
        Err(error) => refuse(format!("this release does not know that command: {error}")),
    };
    loop {
        tokio::select! {
            biased;
            Some(answer) = answers.next() => writer.write_all(format!("{}\n", serde_json::json!(answer)).as_bytes()).await?,
            // The client has left, or there is no more to say.
            _ = reader.read_u8() => return Ok(()),
        }
        if answers.size_hint().1 == Some(0) {
            return Ok(());
        }
    }
}

/// Returns the stream that the answers come on.
pub async fn send(socket: &Path, command: &Command) -> Result<UnixStream> {
    let stream = UnixStream::connect(socket).await;
    let mut stream = stream.with_context(|| {
        format!(
            "no agent answers at {} (only root may ask)",
            socket.display()
        )
    })?;
    stream
        .write_all(format!("{}\n", serde_json::to_string(command)?).as_bytes())
        .await?;
    Ok(stream)
}

/// Each line of a daemon's reply.
pub fn answers<T: DeserializeOwned>(from: impl AsyncRead + Unpin) -> impl Stream<Item = Result<T>> {
    FramedRead::new(from, LinesCodec::new_with_max_length(LONGEST_ANSWER)).map(|line| {
        let line = line.context("reading the answer")?;
        let answer: Answer<T> =
            serde_json::from_str(&line).context("the answer is not understood")?;
        answer.map_err(|message| anyhow!(message))
    })
}

/// Its first line, within [`TIMEOUT`].
pub async fn first<T: DeserializeOwned>(from: impl AsyncRead + Unpin) -> Result<T> {
    let mut answers = std::pin::pin!(answers(from));
    tokio::time::timeout(TIMEOUT, answers.next())
        .await
        .context("no answer came in time")?
        .context("no answer came")?
}

/// Sends a command that has one answer.
pub async fn ask<T: DeserializeOwned>(socket: &Path, command: &Command) -> Result<T> {
    first(send(socket, command).await?).await
}
