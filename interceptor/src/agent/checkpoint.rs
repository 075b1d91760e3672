//! Reads and writes the checkpoint and the token key. Both are in the run folder, which is root-only
//! and in memory.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufWriter, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::{Surroundings, run_folder};
use crate::{
    broker::{Broker, Lease, PodResolver, Roster},
    cluster::Change,
    formats::{
        checkpoint::{self as stored, Checkpoint, VERSION},
        history::{Histories, History},
        inventory::Remembered,
        server,
    },
    model::{Pod, Request, Session},
    policy::AccessRules,
    support::admin::RunDir,
};

const FILE: &str = "checkpoint.json";
/// The next checkpoint, while it is being written.
pub const UNFINISHED: &str = "checkpoint.json.new";
const SET_ASIDE: &str = "checkpoint.unusable";
const TOKEN_KEY: &str = "token.key";
/// Between two writes, so that a burst of pods costs one.
const GAP: Duration = Duration::from_millis(250);
/// SDKs find their region in these, and should find it while the real service is down.
const FACTS: [&str; 4] = [
    "meta-data/placement/region",
    "meta-data/placement/availability-zone",
    "meta-data/instance-id",
    "dynamic/instance-identity/document",
];

type TokenKey = [u8; 32];

/// Keeps the checkpoint as the roster is. Only the agent on duty may write it.
#[derive(Clone)]
pub struct Checkpoints {
    run_dir: RunDir,
    broker: Arc<Broker>,
    around: Surroundings,
    /// The node's key for IMDSv2 tokens.
    pub token_key: TokenKey,
}

impl Checkpoints {
    /// Writes only the token key, if the node has none.
    pub fn new(run_dir: RunDir, broker: Arc<Broker>, around: &Surroundings) -> Result<Self> {
        Ok(Self {
            token_key: token_key(&run_dir)?,
            run_dir,
            broker,
            around: around.clone(),
        })
    }

    /// Goes on from an earlier agent's record of calls.
    pub fn resume_histories(&self, histories: Histories) {
        let running = self
            .around
            .callers
            .pods()
            .into_iter()
            .map(|(pod, _)| pod.uid);
        self.broker.records.resume(histories, running);
    }

    /// Takes what another agent has written since this one started.
    pub async fn read_again(&self) {
        let mut checkpoint = read(&self.run_dir);
        self.resume_histories(std::mem::take(&mut checkpoint.histories));
        self.broker
            .usage
            .restore(std::mem::take(&mut checkpoint.inventory));
        let PodResolver {
            roster,
            pods,
            namespaces,
            ..
        } = &*self.broker.resolver;
        // What the API server has said is no older, but that agent's sessions may be newer.
        if pods.health().listed || namespaces.health().listed {
            return drop(restore_sessions(checkpoint.sessions, roster));
        }
        self.around
            .replicas
            .send_replace(std::mem::take(&mut checkpoint.replicas));
        let _sessions = restore(checkpoint, roster);
        self.broker.resolver.survey_static_pods().await;
    }

    /// Writes after each change or deletion, and once more when the shift is `over`.
    pub async fn write_until(self, over: CancellationToken) {
        let roster = &self.broker.resolver.roster;
        let mut pods = roster.changes();
        let mut sessions = roster.cache.changes();
        let mut replicas = self.around.replicas.subscribe();
        let mut options = self.around.instance.changes();
        let mut usage = self.broker.usage.changes();
        let mut histories = self.broker.records.changes();
        over.run_until_cancelled(tokio::time::sleep(GAP)).await;
        while !over.is_cancelled() {
            pods.mark_unchanged();
            sessions.mark_unchanged();
            replicas.mark_unchanged();
            options.mark_unchanged();
            usage.mark_unchanged();
            histories.mark_unchanged();
            let checkpoints = self.clone();
            let _ = tokio::task::spawn_blocking(move || checkpoints.write(false)).await;
            let changed = async {
                tokio::select! {
                    _ = pods.changed() => {}
                    _ = sessions.changed() => {}
                    _ = replicas.changed() => {}
                    _ = options.changed() => {}
                    _ = usage.changed() => {}
                    _ = histories.changed() => {}
                    () = self.deleted() => {}
                }
                tokio::time::sleep(GAP).await;
            };
            over.run_until_cancelled(changed).await;
        }
        self.write(true);
    }

    async fn deleted(&self) {
        loop {
            tokio::time::sleep(run_folder::CHECK_PERIOD).await;
            if ![FILE, TOKEN_KEY]
                .iter()
                .all(|file| self.run_dir.0.join(file).exists())
            {
                return;
            }
        }
    }

    /// Asks the real service for the facts that the checkpoint is to hold.
    pub async fn learn_facts(self) {
        for item in FACTS {
            let _ = self.around.metadata.fact(item).await;
        }
    }

    fn write(&self, is_final: bool) {
        let remembered = |(pod, calls): (Pod, _)| Remembered {
            pod: pod.into(),
            calls,
        };
        let checkpoint = Checkpoint {
            inventory: self
                .broker
                .usage
                .all()
                .into_iter()
                .map(remembered)
                .collect(),
            histories: Histories {
                is_final,
                pods: self.broker.records.all(),
            },
            facts: self.around.metadata.known(),
            metadata_options: self.around.instance.known(),
            replicas: self.around.replicas.borrow().clone(),
            ..snapshot(&self.broker.resolver.roster)
        };
        let saved = save(&checkpoint, &self.run_dir)
            .and_then(|()| agree_on_key(&self.run_dir, self.token_key));
        if let Err(error) = saved {
            warn!(%error, "cannot write the checkpoint");
        }
    }
}

/// One that cannot be trusted whole is set aside, and the agent starts as if there were none.
pub fn read(run_dir: &RunDir) -> Checkpoint {
    let file = run_dir.0.join(FILE);
    parse(&file).unwrap_or_else(|why| {
        if file.exists() {
            let aside = run_dir.0.join(SET_ASIDE);
            error!(why = format!("{why:#}"), moved_to = %aside.display(), "the checkpoint is unusable");
            let _ = fs::rename(file, aside);
        }
        Checkpoint::default()
    })
}

fn parse(file: &Path) -> Result<Checkpoint> {
    Ok(Checkpoint::parse(&fs::read(file)?)?)
}

/// The checkpoint's histories, or none. This changes nothing, even if it is unusable.
pub fn histories(run_dir: &RunDir) -> Vec<History> {
    parse(&run_dir.0.join(FILE))
        .unwrap_or_default()
        .histories
        .pods
}

/// Today's policy decides anew. A session survives only if it is still granted.
/// Keep the leases until static pods, which only the node can prove, are in the roster too.
#[must_use]
pub fn restore(checkpoint: Checkpoint, roster: &Roster) -> Vec<Lease> {
    let Checkpoint {
        namespaces,
        pods,
        sessions,
        rules,
        ..
    } = checkpoint;
    if !pods.is_empty() {
        info!(
            pods = pods.len(),
            sessions = sessions.len(),
            "read the checkpoint"
        );
    }
    let leases = restore_sessions(sessions, roster);
    // A later release's rules may not be understood here, and are then waited for like unread ones.
    let rules = rules
        .filter(|_| roster.policy.rule_book.is_some())
        .and_then(|text| AccessRules::parse(&text).ok());
    if let Some(rules) = rules {
        roster.policy.keys.learn(&rules);
        roster.set_rules(Arc::new(rules));
    }
    roster.on_namespaces(Change::All(
        namespaces.into_iter().map(Into::into).collect(),
    ));
    roster.on_pods(Change::All(pods.into_iter().map(Into::into).collect()));
    leases
}

fn restore_sessions(
    sessions: Vec<(stored::Request, server::Session)>,
    roster: &Roster,
) -> Vec<Lease> {
    let restore = |(request, session): (stored::Request, server::Session)| {
        roster
            .cache
            .restore(&Arc::new(request.into()), session.into())
    };
    sessions.into_iter().map(restore).collect()
}

fn snapshot(roster: &Roster) -> Checkpoint {
    let entries = roster.select(|_| true);
    let namespaces: BTreeSet<_> = entries.iter().map(|entry| &entry.pod.namespace).collect();
    // A static pod with no mirror is no object, and the runtime names it again.
    let objects = entries
        .iter()
        .map(|entry| &entry.pod)
        .filter(|pod| pod.mirror_of.as_ref() != Some(&pod.uid));
    let stored = |lease: Lease| {
        let session = Session::clone(&*lease.session()?);
        Some((Request::clone(lease.request()).into(), session.into()))
    };
    let rules = roster.rules().filter(|_| roster.policy.rule_book.is_some());
    Checkpoint {
        version: VERSION,
        rules: rules.map(|rules| rules.text.clone()),
        namespaces: namespaces
            .into_iter()
            .filter_map(|name| roster.namespace(name))
            .map(Into::into)
            .collect(),
        pods: objects.cloned().map(Into::into).collect(),
        sessions: roster
            .cache
            .leases()
            .into_iter()
            .filter_map(stored)
            .collect(),
        ..Checkpoint::default()
    }
}

fn save(checkpoint: &Checkpoint, run_dir: &RunDir) -> io::Result<()> {
    let unfinished = run_dir.0.join(UNFINISHED);
    let mut file = BufWriter::new(private_file(&unfinished)?);
    serde_json::to_writer(&mut file, checkpoint)?;
    file.flush()?;
    fs::rename(unfinished, run_dir.0.join(FILE))
}

/// The node's key for IMDSv2 tokens. It has a file of its own, so that tokens outlive a bad checkpoint.
fn token_key(run_dir: &RunDir) -> Result<TokenKey> {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    let random = random.map_err(|_| anyhow!("the kernel gives no random bytes"))?;
    agree_on_key(run_dir, random.expose()).context("writing the token key")
}

/// Stores `proposed`, unless there is a key already. Returns the one that is stored.
fn agree_on_key(run_dir: &RunDir, proposed: TokenKey) -> io::Result<TokenKey> {
    let path = run_dir.0.join(TOKEN_KEY);
    let mut file = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(&path)?;
    // Two agents that start together must agree on it.
    file.lock()?;
    if let Ok(key) = fs::read(&path)?.try_into() {
        return Ok(key);
    }
    file.set_len(0)?;
    file.write_all(&proposed).map(|()| proposed)
}

/// Removes every file that holds a secret.
pub fn remove(run_dir: &RunDir) {
    for file in [FILE, UNFINISHED, SET_ASIDE, TOKEN_KEY] {
        let _ = fs::remove_file(run_dir.0.join(file));
    }
}

fn private_file(path: &Path) -> io::Result<File> {
    File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(path)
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
        let roster = Roster::new(
            policy(&[]),
            Cache::new(source),
            Fetch::Ahead {
                spread: Duration::ZERO,
            },
        );
        drop(restore(read(&RunDir(folder.path().into())), &roster));
        (folder, roster)
    }

    #[tokio::test(start_paused = true)]
    async fn version_1_opens_whole() {
        let (folder, roster) = opened(VERSION_1);
        let entry = roster.get("0b5e2f6a-1c3d-4e5f-8a9b-0c1d2e3f4a5b").unwrap();
        let session = entry
            .assignments()
            .next()
            .unwrap()
            .1
            .leased()
            .unwrap()
            .session()
            .unwrap();
        assert_eq!(session.secret_access_key.expose(), "fixture-secret");

        let facts = Checkpoint::parse(VERSION_1.as_bytes()).unwrap().facts;
        let checkpoint = Checkpoint {
            facts,
            ..snapshot(&roster)
        };
        save(&checkpoint, &RunDir(folder.path().into())).unwrap();
        let json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(
            json(&fs::read_to_string(folder.path().join(FILE)).unwrap()),
            json(VERSION_1)
        );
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
            assert_eq!(
                fs::read_to_string(folder.path().join(SET_ASIDE)).unwrap(),
                contents
            );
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
