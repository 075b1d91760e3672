//! What a new process needs to serve known pods while the API server and STS are both down.
//!
//! It is JSON in the run folder, which is root-only and in memory. Every later release must open it:
//! give new fields defaults, or raise [`VERSION`] and migrate. `fixtures/` has one of each version.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{
        File, {self},
    },
    io::{
        BufWriter, Write, {self},
    },
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use tracing::{error, info, warn};

use super::Agent;
use crate::{
    broker::{Lease, Roster},
    cluster::{Change, Namespace, Pod},
    model::{Request, Session},
    support::admin::RunDir,
};

const VERSION: u32 = 1;
const FILE: &str = "checkpoint.json";
const SET_ASIDE: &str = "checkpoint.unusable";
const TOKEN_KEY: &str = "token.key";
const GAP: Duration = Duration::from_millis(250);

#[derive(Default, Serialize, Deserialize)]
pub struct Checkpoint<P = Pod> {
    version: u32,
    pub facts: BTreeMap<String, String>,
    namespaces: Vec<Namespace>,
    pods: Vec<P>,
    sessions: Vec<(Arc<Request>, Arc<Session>)>,
}

impl Checkpoint {
    /// One that cannot be trusted whole is set aside, and the agent starts as if there were none.
    pub fn read(run_dir: &RunDir) -> Self {
        let file = run_dir.0.join(FILE);
        match fs::read(&file).map_err(anyhow::Error::from).and_then(|bytes| Self::parse(&bytes)) {
            Ok(checkpoint) => return checkpoint,
            Err(_) if !file.exists() => {}
            Err(why) => {
                let aside = run_dir.0.join(SET_ASIDE);
                error!(why = format!("{why:#}"), moved_to = %aside.display(), "the checkpoint is unusable");
                let _ = fs::rename(file, aside);
            }
        }
        Self::default()
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        // serde's own message can quote a value, which could be a secret.
        let torn = |error: serde_json::Error| anyhow!("it is torn or malformed near byte {}", error.column());
        let Versioned { version } = serde_json::from_slice(bytes).map_err(torn)?;
        ensure!(version == VERSION, "it has version {version}, and this release knows only {VERSION}");
        serde_json::from_slice(bytes).map_err(torn)
    }

    /// Today's policy decides anew. A session survives only if it is still granted.
    /// Keep the leases until static pods, which only the node can prove, are in the roster too.
    #[must_use]
    pub fn restore(self, roster: &Roster) -> Vec<Lease> {
        let restore =
            |(request, session): &(_, Arc<Session>)| roster.cache.restore(request, Session::clone(session));
        let sessions: Vec<_> = self.sessions.iter().map(restore).collect();
        if !self.pods.is_empty() {
            info!(pods = self.pods.len(), sessions = sessions.len(), "read the checkpoint");
        }
        roster.on_namespaces(Change::All(self.namespaces));
        roster.on_pods(Change::All(self.pods));
        sessions
    }

    /// One of its pods. This changes nothing, even if the checkpoint is unusable.
    pub fn pod(run_dir: &RunDir, uid: &str) -> Option<Pod> {
        let checkpoint = Self::parse(&fs::read(run_dir.0.join(FILE)).ok()?).ok()?;
        checkpoint.pods.into_iter().find(|pod| pod.uid == uid)
    }

    pub async fn keep(agent: &Arc<Agent>) {
        let roster = &agent.resolver.roster;
        let (mut pods, mut sessions) = (roster.changes(), roster.cache.changes());
        loop {
            tokio::time::sleep(GAP).await;
            pods.mark_unchanged();
            sessions.mark_unchanged();
            let (keeper, agent) = (agent.keeper.clone().lock_owned().await, agent.clone());
            // Like a pass over the hooks, a write must end before the node's lock is released.
            let _ = tokio::task::spawn_blocking(move || (Self::write(&agent), drop(keeper))).await;
            tokio::select! {
                _ = pods.changed() => {}
                _ = sessions.changed() => {}
            }
        }
    }

    pub fn write(agent: &Agent) {
        if let Err(error) = save(&agent.resolver.roster, agent.imds.upstream.known(), &agent.run_dir) {
            warn!(%error, "cannot write the checkpoint");
        }
    }
}

fn save(roster: &Roster, facts: BTreeMap<String, String>, run_dir: &RunDir) -> io::Result<()> {
    let entries = roster.select(|_| true);
    let namespaces: BTreeSet<_> = entries.iter().map(|entry| &entry.pod.namespace).collect();
    let checkpoint = Checkpoint {
        version: VERSION,
        facts,
        namespaces: namespaces.into_iter().filter_map(|name| roster.namespace(name)).collect(),
        // A static pod with no mirror is no object, and version 0.1.0 would take it for a forgery.
        pods: entries
            .iter()
            .map(|entry| &entry.pod)
            .filter(|pod| pod.mirror_of.as_ref() != Some(&pod.uid))
            .collect(),
        sessions: roster
            .cache
            .leases()
            .iter()
            .filter_map(|it| Some((it.request().clone(), it.session()?)))
            .collect(),
    };
    let unfinished = run_dir.0.join(format!("{FILE}.new"));
    let mut file = BufWriter::new(private_file(&unfinished)?);
    serde_json::to_writer(&mut file, &checkpoint)?;
    file.flush()?;
    fs::rename(unfinished, run_dir.0.join(FILE))
}

/// The node's key for IMDSv2 tokens. It has a file of its own, so that tokens outlive a bad checkpoint.
pub fn token_key(run_dir: &RunDir) -> Result<[u8; 32]> {
    let path = run_dir.0.join(TOKEN_KEY);
    let mut file = File::options().append(true).create(true).mode(0o600).open(&path)?;
    // Two agents that start together must agree on it.
    file.lock()?;
    if let Ok(key) = fs::read(&path)?.try_into() {
        return Ok(key);
    }
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    let key: [u8; 32] = random.map_err(|_| anyhow!("the kernel gives no random bytes"))?.expose();
    file.set_len(0).and_then(|()| file.write_all(&key)).context("writing the token key")?;
    Ok(key)
}

pub fn remove(run_dir: &RunDir) {
    for file in [FILE, &format!("{FILE}.new"), SET_ASIDE, TOKEN_KEY] {
        let _ = fs::remove_file(run_dir.0.join(file));
    }
}

fn private_file(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        broker::{Cache, Fetch, Roster, tests::FakeSource},
        settings::tests::policy,
        support::admin::RunDir,
    };

    const VERSION_1: &str = include_str!("../../fixtures/checkpoint-v1.json");

    fn opened(contents: &str) -> (tempfile::TempDir, Arc<Roster>) {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(FILE), contents).unwrap();
        let source = FakeSource::new();
        source.set_down(true);
        let roster = Roster::new(policy(&[]), Cache::new(source), Fetch::Ahead { spread: Duration::ZERO });
        drop(Checkpoint::read(&RunDir(folder.path().into())).restore(&roster));
        (folder, roster)
    }

    #[tokio::test(start_paused = true)]
    async fn version_1_opens_whole() {
        let (folder, roster) = opened(VERSION_1);
        let entry = roster.get("0b5e2f6a-1c3d-4e5f-8a9b-0c1d2e3f4a5b").unwrap();
        let session = entry.assignments().next().unwrap().1.leased().unwrap().session().unwrap();
        assert_eq!(session.secret_access_key.expose(), "fixture-secret");

        let facts = Checkpoint::parse(VERSION_1.as_bytes()).unwrap().facts;
        save(&roster, facts, &RunDir(folder.path().into())).unwrap();
        let json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(json(&fs::read_to_string(folder.path().join(FILE)).unwrap()), json(VERSION_1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_torn_or_unknown_checkpoint_is_set_aside() {
        for contents in [
            &VERSION_1[..VERSION_1.len() / 2],
            "",
            &VERSION_1.replacen("\"version\": 1", "\"version\": 2", 1),
        ] {
            let (folder, roster) = opened(contents);
            assert!(roster.select(|_| true).is_empty());
            assert_eq!(fs::read_to_string(folder.path().join(SET_ASIDE)).unwrap(), contents);
            assert!(!folder.path().join(FILE).exists());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_session_that_is_no_longer_granted_is_dropped() {
        let (_folder, roster) = opened(&VERSION_1.replace(r#"[\"reader\"]"#, "[]"));
        assert_eq!(roster.select(|_| true).len(), 1);
        assert!(roster.cache.leases().is_empty());
    }

    #[test]
    fn the_token_key_is_made_once() {
        let folder = tempfile::tempdir().unwrap();
        let run_dir = RunDir(folder.path().into());
        let key = token_key(&run_dir).unwrap();
        assert_eq!(token_key(&run_dir).unwrap(), key);
        fs::write(folder.path().join(TOKEN_KEY), "short").unwrap();
        assert_ne!(token_key(&run_dir).unwrap(), key);
    }
}
