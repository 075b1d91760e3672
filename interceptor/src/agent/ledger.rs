//! Keeps the node's ledger: which acceptances are spent, what may open the node, and who ran unguarded.
//!
//! An agent that takes a node from a dead one has nobody to ask, so these are in the run folder.

use std::{fs, io, path::PathBuf, sync::Arc};

use parking_lot::Mutex;
use tracing::warn;

use crate::{
    formats::ledger::{Entries, VERSION},
    settings::AgentFlags,
    support::admin::RunDir,
};

const FILE: &str = "ledger.json";

/// One agent's copy. Only the agent on duty edits it, or the first on a node.
pub struct Ledger {
    flags: Arc<AgentFlags>,
    entries: Mutex<Entries>,
    /// The acceptances that the predecessor has named, once it has been asked.
    heard: Mutex<Option<Vec<String>>>,
}

impl Ledger {
    /// It is empty if the node has none.
    pub fn open(flags: Arc<AgentFlags>) -> Arc<Self> {
        let ledger = Self {
            flags,
            entries: Mutex::default(),
            heard: Mutex::default(),
        };
        ledger.read_again();
        Arc::new(ledger)
    }

    /// Calls `read` with the ledger's entries.
    pub fn read<T>(&self, read: impl FnOnce(&Entries) -> T) -> T {
        read(&self.entries.lock())
    }

    /// Stores a change. If that fails, this process still goes by it, and [`Self::restore`] tries again.
    pub fn edit(&self, edit: impl FnOnce(&mut Entries)) {
        let mut entries = self.entries.lock();
        edit(&mut entries);
        entries.version = VERSION;
        if let Err(error) = self.write(&entries) {
            warn!(%error, "cannot write the ledger");
        }
    }

    /// Writes it again if the file is gone, or is behind.
    pub fn restore(&self) {
        if self.stored().as_ref() != Some(&*self.entries.lock()) {
            self.edit(|_| ());
        }
    }

    /// Takes what the agent on duty has written, and the acceptances that it calls `spent`.
    pub fn hear(&self, spent: &[String]) {
        *self.heard.lock() = Some(spent.into());
        self.read_again();
    }

    /// The acceptances that were for other changes than this agent's.
    pub fn spent(&self) -> Vec<String> {
        let own = Some(&self.flags.on_node.instance);
        let entries = self.entries.lock();
        let spent = entries
            .acceptances
            .iter()
            .filter(|(_, user)| user.as_ref() != own);
        spent.map(|(entry, _)| entry.clone()).collect()
    }

    /// Whether the agent that was last on duty did not sign it. Ask before [`Self::sign`].
    pub fn has_missed_an_agent(&self) -> bool {
        let last_on_duty = self.flags.on_node.run_dir().instance_on_duty();
        last_on_duty.is_some() && self.stored().map(|stored| stored.signed_by) != last_on_duty
    }

    /// Enters this agent as the one on duty, on a node that `is_guarded` or stands by.
    pub fn sign(&self, is_guarded: bool) {
        self.read_again();
        let own = &self.flags.on_node.instance;
        let last_on_duty = self.flags.on_node.run_dir().instance_on_duty();
        let has_heard = self.heard.lock().is_some();
        self.edit(|entries| {
            // Otherwise it was lost, or an agent that keeps none has been here since.
            let is_whole = [Some(own), last_on_duty.as_ref()].contains(&Some(&entries.signed_by));
            if !is_whole {
                entries.held_by_label = None;
            }
            let is_surely_new = is_whole || has_heard || !is_guarded;
            for accepted in &self.flags.common.accept_loss {
                let user = is_surely_new.then(|| own.clone());
                entries
                    .acceptances
                    .entry(accepted.to_string())
                    .or_insert(user);
            }
            entries.signed_by.clone_from(own);
        });
    }

    fn read_again(&self) {
        let mut entries = self.entries.lock();
        if let Some(stored) = self.stored() {
            *entries = stored;
        }
        for spent in self.heard.lock().iter().flatten() {
            entries.acceptances.entry(spent.clone()).or_default();
        }
    }

    fn file(&self) -> PathBuf {
        self.flags.on_node.run_dir.join(FILE)
    }

    fn stored(&self) -> Option<Entries> {
        let entries: Entries = serde_json::from_slice(&fs::read(self.file()).ok()?).ok()?;
        (entries.version == VERSION).then_some(entries)
    }

    fn write(&self, entries: &Entries) -> io::Result<()> {
        let unfinished = self.file().with_extension("new");
        fs::write(&unfinished, serde_json::to_vec(entries)?)?;
        fs::rename(unfinished, self.file())
    }
}

/// For a node that is being cleared.
pub fn remove(run_dir: &RunDir) {
    let _ = fs::remove_file(run_dir.0.join(FILE));
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;
    use crate::settings::tests::agent;

    fn candidate(node: &TempDir, instance: &str, accepted: &str) -> Arc<Ledger> {
        Ledger::open(Arc::new(agent(&[
            &format!("--run-dir={}", node.path().display()),
            &format!("--instance={instance}"),
            &format!("--accept-loss={accepted}"),
        ])))
    }

    fn begin(ledger: &Ledger, is_guarded: bool) -> Vec<String> {
        ledger.sign(is_guarded);
        let on_node = &ledger.flags.on_node;
        on_node
            .run_dir()
            .point_socket_at(&on_node.instance)
            .unwrap();
        ledger.spent()
    }

    #[test]
    fn an_acceptance_belongs_to_the_first_agent_that_brings_it() {
        let node = tempfile::tempdir().unwrap();
        assert_eq!(begin(&candidate(&node, "first", "*"), false), [""; 0]);
        assert_eq!(
            begin(&candidate(&node, "first", "*"), true),
            [""; 0],
            "a restart"
        );
        assert_eq!(begin(&candidate(&node, "second", "shop"), true), ["*"]);
        assert_eq!(
            begin(&candidate(&node, "rolled-back", "*"), true),
            ["*", "shop"]
        );

        let given_back = candidate(&node, "second", "shop");
        given_back.hear(&["*".into(), "shop".into()]);
        assert_eq!(begin(&given_back, true), ["*"]);
    }

    #[test]
    fn without_a_whole_ledger_only_the_predecessors_word_counts() {
        for (heard, spent) in [
            (None, &["*"][..]),
            (Some("*"), &["*"]),
            (Some("shop"), &["shop"]),
        ] {
            let node = tempfile::tempdir().unwrap();
            let earlier = candidate(&node, "earlier", "none");
            earlier.edit(|entries| {
                entries.signed_by = "earlier".into();
                entries.held_by_label = Some("take".into());
            });
            RunDir(node.path().into())
                .point_socket_at("keeps-none")
                .unwrap();

            let ledger = candidate(&node, "new", "*");
            heard.inspect(|&entry| ledger.hear(&[entry.into()]));
            assert_eq!(begin(&ledger, true), spent);
            assert_eq!(ledger.read(|entries| entries.held_by_label.clone()), None);
        }
    }

    #[test]
    fn version_1_opens_whole() {
        const VERSION_1: &str = include_str!("../../fixtures/ledger-v1.json");
        let node = tempfile::tempdir().unwrap();
        let file = node.path().join(FILE);
        fs::write(&file, VERSION_1).unwrap();
        let ledger = candidate(&node, "new", "none");
        fs::remove_file(&file).unwrap();
        ledger.restore();
        let json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(json(&fs::read_to_string(file).unwrap()), json(VERSION_1));
    }
}
