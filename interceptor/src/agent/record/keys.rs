//! The file of the keys that pods were given. It is only appended to, until it is trimmed.
//!
//! Nothing of it is kept in memory, and every call here blocks.

use std::{
    collections::{HashMap, VecDeque},
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, Write},
    path::PathBuf,
};

use super::Folder;
use crate::{
    broker::usage::MEMORY,
    formats::record::{Coverage, FoundKeys, GivenKey, KEYS_FILE, KeyQuery, Line},
    model::RoleArn,
    support::clock,
};

/// What is kept of the file when it has grown to twice this size: about 40,000 keys.
pub const KEPT_BYTES: u64 = 16 * 1024 * 1024;
/// In one answer. They fit the limit on an answer's size.
const MOST_FOUND: usize = 10_000;

/// One node's.
#[derive(Clone)]
pub struct KeyFile {
    pub folder: Folder,
    pub kept_bytes: u64,
}

impl KeyFile {
    /// Returns once the lines are on the disk.
    pub fn append(&self, lines: &[Line]) -> io::Result<()> {
        let _turn = self.folder.lock()?;
        let file = File::options()
            .create(true)
            .append(true)
            .open(self.path())?;
        let mut writer = BufWriter::new(&file);
        if file.metadata()?.len() == 0 {
            let first = lines.iter().filter_map(key_of).map(|key| key.time).min();
            write(
                &mut writer,
                &Line::Coverage(Coverage::beginning(first.unwrap_or_else(clock::now))),
            )?;
        }
        lines.iter().try_for_each(|line| write(&mut writer, line))?;
        writer.flush()?;
        file.sync_data()?;
        if file.metadata()?.len() > 2 * self.kept_bytes {
            self.trim()?;
        }
        Ok(())
    }

    /// The newest of the keys that are asked for.
    pub fn find(&self, query: &KeyQuery) -> io::Result<FoundKeys> {
        let mut found = FoundKeys::default();
        let mut keys = VecDeque::new();
        self.read(|line, _| {
            match line {
                Line::Coverage(more) => found.coverage.narrow(more),
                Line::Key(key) if fits(query, &key) => keys.push_back(*key),
                Line::Key(_) => {}
            }
            if keys.len() > MOST_FOUND {
                keys.pop_front();
                found.left_out += 1;
            }
            Ok(())
        })?;
        Ok(FoundKeys {
            keys: keys.into(),
            ..found
        })
    }

    fn path(&self) -> PathBuf {
        self.folder.0.join(KEYS_FILE)
    }

    /// Gives each line with its size. One that a crash has torn is passed over.
    fn read(&self, mut take: impl FnMut(Line, u64) -> io::Result<()>) -> io::Result<()> {
        for bytes in BufReader::new(File::open(self.path())?).split(b'\n') {
            let bytes = bytes?;
            if let Ok(line) = serde_json::from_slice(&bytes) {
                take(line, bytes.len() as u64 + 1)?;
            }
        }
        Ok(())
    }

    /// Drops what is too old, and then the oldest of the namespaces that have the most.
    fn trim(&self) -> io::Result<()> {
        let oldest = clock::now() - MEMORY;
        let mut bytes_left = HashMap::<String, u64>::new();
        self.read(|line, size| {
            if let Some(key) = key_of(&line).filter(|key| key.time >= oldest) {
                *bytes_left.entry(key.namespace.clone()).or_default() += size;
            }
            Ok(())
        })?;
        let share = fair_share(bytes_left.values().copied().collect(), self.kept_bytes);

        let mut coverage = Coverage::beginning(oldest);
        self.folder.replace(KEYS_FILE, |writer| {
            self.read(|line, size| {
                match &line {
                    Line::Coverage(more) => coverage.narrow(more.clone()),
                    Line::Key(key) if key.time >= oldest => {
                        let left = bytes_left.entry(key.namespace.clone()).or_default();
                        if *left > share {
                            coverage.cut(&key.namespace, key.time);
                        } else {
                            write(writer, &line)?;
                        }
                        *left = left.saturating_sub(size);
                    }
                    Line::Key(_) => {}
                }
                Ok(())
            })?;
            write(writer, &Line::Coverage(coverage))
        })
    }
}

/// The line break comes first, so that a torn line does not take the next one with it.
fn write(writer: &mut impl Write, line: &Line) -> io::Result<()> {
    writer.write_all(b"\n")?;
    Ok(serde_json::to_writer(writer, line)?)
}

fn key_of(line: &Line) -> Option<&GivenKey> {
    match line {
        Line::Key(key) => Some(key),
        Line::Coverage(_) => None,
    }
}

fn fits(query: &KeyQuery, key: &GivenKey) -> bool {
    let is = |wanted: &Option<String>, text: &String| {
        wanted.as_ref().is_none_or(|wanted| wanted == text)
    };
    // To IAM, case makes no difference. The node's own key has only a name.
    let is_role = |wanted: &String| {
        let [wanted, given] =
            [wanted, &key.role].map(|role| RoleArn::already_resolved(role.to_lowercase()));
        given.is_called(wanted.as_str())
            || key.session_name.is_none() && wanted.name() == given.name()
    };
    is(&query.access_key_id, &key.access_key_id)
        && is(&query.namespace, &key.namespace)
        && is(&query.pod, &key.pod)
        && query.role.as_ref().is_none_or(is_role)
        && query.since <= key.expires.max(Some(key.time))
}

/// The most that any one may keep, so that all these `sizes` fit the `room`.
fn fair_share(mut sizes: Vec<u64>, mut room: u64) -> u64 {
    sizes.sort_unstable();
    for (place, &size) in sizes.iter().enumerate() {
        let even = room / (sizes.len() - place) as u64;
        if size > even {
            return even;
        }
        room -= size;
    }
    u64::MAX
}
