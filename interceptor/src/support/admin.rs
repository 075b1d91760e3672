//! The root-only Unix socket through which commands, probes and the next agent reach a daemon.
//!
//! A client sends one line of JSON, and reads lines of `{"Ok": ...}` or `{"Err": "..."}`. Agents of
//! two releases speak this to each other during an upgrade.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use futures::{Stream, StreamExt, stream::BoxStream};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
};

const LONGEST_COMMAND: u64 = 4096;
pub const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "lowercase")]
pub enum Command {
    Alive,
    Ready,
    /// Let go of the node's lock.
    Yield {
        /// The successor knows the tc filters on the uplinks, so they can stay.
        #[serde(default)]
        keeps_filters: bool,
    },
    /// The UIDs of the pods that have a valid session.
    Served,
    Status,
    Explain {
        namespace: String,
        pod: String,
    },
    Tail,
    Flush {
        role: String,
    },
}

pub type Answers = BoxStream<'static, Result<Value, String>>;

pub fn answer(outcome: Result<impl Serialize>) -> Answers {
    let value = outcome.and_then(|value| Ok(serde_json::to_value(value)?));
    futures::stream::iter([value.map_err(|error| format!("{error:#}"))]).boxed()
}

/// The run folder, which the daemons on a node share.
#[derive(Clone)]
pub struct RunDir(pub PathBuf);

impl RunDir {
    pub fn create(&self) -> Result<()> {
        let made = fs::create_dir_all(self.instances_folder())
            .and_then(|()| fs::set_permissions(&self.0, fs::Permissions::from_mode(0o700)));
        made.with_context(|| format!("making the root-only folder {}", self.0.display()))
    }

    fn instances_folder(&self) -> PathBuf {
        self.0.join("instances")
    }

    pub fn socket_of(&self, instance: &str) -> PathBuf {
        self.instances_folder().join(format!("{instance}.sock"))
    }

    /// The socket of every agent that has run since boot and not shut down cleanly.
    pub fn sockets(&self) -> Vec<PathBuf> {
        let files =
            fs::read_dir(self.instances_folder()).into_iter().flatten().flatten().map(|file| file.path());
        files.filter(|file| file.extension().is_some_and(|it| it == "sock")).collect()
    }

    /// Leads to the daemon that is on duty.
    pub fn socket(&self) -> PathBuf {
        self.0.join("admin.sock")
    }

    /// The instance that is on duty, or was last.
    pub fn instance_on_duty(&self) -> Option<String> {
        Some(fs::read_link(self.socket()).ok()?.file_stem()?.to_str()?.into())
    }

    pub fn point_socket_at(&self, instance: &str) -> Result<()> {
        let beside = self.0.join("admin.sock.new");
        let _ = fs::remove_file(&beside);
        symlink(self.socket_of(instance).strip_prefix(&self.0)?, &beside)?;
        Ok(fs::rename(beside, self.socket())?)
    }
}

pub fn is_listening(socket: &Path) -> bool {
    std::os::unix::net::UnixStream::connect(socket).is_ok()
}

pub fn listen(socket: &Path, handle: impl Fn(Command) -> Answers + Clone + Send + 'static) -> Result<()> {
    anyhow::ensure!(
        !is_listening(socket),
        "another process is at {}: give each its own --instance",
        socket.display()
    );
    let _ = fs::remove_file(socket);
    let listener =
        UnixListener::bind(socket).with_context(|| format!("listening at {}", socket.display()))?;
    fs::set_permissions(socket, fs::Permissions::from_mode(0o600))?;
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(serve(stream, handle.clone()))),
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    });
    Ok(())
}

async fn serve(stream: UnixStream, handle: impl Fn(Command) -> Answers) -> Result<()> {
    let ((reader, mut writer), mut line) = (stream.into_split(), String::new());
    let mut reader = BufReader::new(reader.take(LONGEST_COMMAND));
    reader.read_line(&mut line).await?;
    let command = serde_json::from_str(&line).context("this release does not know that command");
    let mut answers = command.map_or_else(|error| answer(Err::<(), _>(error)), handle);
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

pub async fn send(socket: &Path, command: &Command) -> Result<UnixStream> {
    let stream = UnixStream::connect(socket).await;
    let mut stream =
        stream.with_context(|| format!("no agent answers at {} (only root may ask)", socket.display()))?;
    stream.write_all(format!("{}\n", serde_json::to_string(command)?).as_bytes()).await?;
    Ok(stream)
}

pub fn answers<T: DeserializeOwned>(from: impl AsyncRead + Unpin) -> impl Stream<Item = Result<T>> {
    futures::stream::unfold(BufReader::new(from).lines(), async |mut lines| {
        let line = lines.next_line().await.ok()??;
        let answer = serde_json::from_str::<Result<T, String>>(&line).context("the answer is not understood");
        Some((answer.and_then(|answer| answer.map_err(|error| anyhow!(error))), lines))
    })
}

pub async fn first<T: DeserializeOwned>(from: impl AsyncRead + Unpin) -> Result<T> {
    let mut answers = std::pin::pin!(answers(from));
    tokio::time::timeout(TIMEOUT, answers.next())
        .await
        .context("no answer came in time")?
        .context("no answer came")?
}

pub async fn ask<T: DeserializeOwned>(socket: &Path, command: &Command) -> Result<T> {
    first(send(socket, command).await?).await
}
