//! Files of chart values, read and merged as Helm does it.

mod flags;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::{
    cli::output,
    support::{
        files::read_text,
        yaml::{self, DuplicateKeyPolicy},
    },
};

const DEFAULTS: &str = include_str!("../../../../deploy/chart/values.yaml");
const SCHEMA: &str = include_str!("../../../../deploy/chart/values.schema.json");
/// A parent chart has our values under this key, unless it gives us an alias.
const CHART: &str = "interceptor";
/// A file has more in it than the rules, which have a limit of their own.
const LARGEST_FILE: u64 = 4 * 1024 * 1024;
/// Whoever gives one of these in two files has likely meant both.
const LISTS: [&str; 4] = ["/rules", "/exempt", "/suggested/rules", "/suggested/exempt"];

/// The chart's own, with the files' over them.
pub struct Values(pub Value);

/// What to make of a file with nothing in it.
#[derive(Clone, Copy, PartialEq)]
pub enum IfEmpty {
    /// As in Helm.
    SetNothing,
    /// It may be the output of a command that has failed, such as `git show`.
    Fail,
}

impl Values {
    /// Later files win. `key` is the path to a subchart's values, with dots.
    pub fn read(files: &[PathBuf], key: Option<&str>, if_empty: IfEmpty) -> Result<Self> {
        let mut documents = Vec::new();
        for file in files {
            documents.extend(
                documents_in(file, if_empty)?
                    .into_iter()
                    .map(|document| (file.as_path(), document)),
            );
        }
        Self::merged(documents, key)
    }

    fn merged(documents: Vec<(&Path, Value)>, key: Option<&str>) -> Result<Self> {
        let is_parents = documents
            .iter()
            .any(|(_, document)| document.get(CHART).is_some());
        let key = key.or(is_parents.then_some(CHART));
        let pointer = key
            .map(|key| format!("/{}", key.replace('.', "/")))
            .unwrap_or_default();
        let has_key = documents
            .iter()
            .any(|(_, document)| document.pointer(&pointer).is_some());
        if let (Some(key), false) = (key, has_key) {
            bail!("no file has values under {key}");
        }

        let mut given = json!({});
        for (file, mut document) in documents {
            let ours = document
                .pointer_mut(&pointer)
                .map(Value::take)
                .unwrap_or_default();
            add(&mut given, ours, file).with_context(|| format!("reading {}", file.display()))?;
        }
        let mut all = yaml::documents(DEFAULTS, DuplicateKeyPolicy::Error)?.remove(0);
        merge(&mut all, given);
        Ok(Self(all))
    }

    /// The administrator's own, and then the suggested ones.
    pub fn both(&self, list: &str) -> impl Iterator<Item = &Value> {
        let lists = [&self.0[list], &self.0["suggested"][list]];
        lists.into_iter().filter_map(Value::as_array).flatten()
    }

    /// Whether the daemons may read rules besides the chart's, and so revocations.
    pub fn follow_other_sources(&self) -> bool {
        self.0["rbac"]["create"] == true || self.0["rbac"]["ruleSources"] == true
    }

    /// As the chart puts them in its ConfigMap.
    pub fn rules(&self) -> Vec<Value> {
        self.both("rules").cloned().collect()
    }
}

/// The rules of all these files, each of which is a list of them or chart values.
pub fn rules_in(files: &[PathBuf], key: Option<&str>) -> Result<Vec<Value>> {
    let mut rules = Vec::new();
    for file in files {
        let mut documents = documents_in(file, IfEmpty::Fail)?;
        rules.extend(match &mut documents[..] {
            [Value::Array(list)] => std::mem::take(list),
            _ => {
                let documents = documents
                    .into_iter()
                    .map(|document| (file.as_path(), document));
                Values::merged(documents.collect(), key)?.rules()
            }
        });
    }
    Ok(rules)
}

fn documents_in(file: &Path, if_empty: IfEmpty) -> Result<Vec<Value>> {
    let documents = read_text(file, LARGEST_FILE)
        .and_then(|text| Ok(yaml::documents(&text, DuplicateKeyPolicy::LastWins)?));
    let documents = documents.with_context(|| format!("reading {}", file.display()))?;
    ensure!(
        !documents.is_empty() || if_empty == IfEmpty::SetNothing,
        "{} is empty; if that is meant, write `{{}}` in it",
        file.display()
    );
    Ok(documents)
}

fn add(given: &mut Value, more: Value, file: &Path) -> Result<()> {
    if more.is_null() {
        return Ok(());
    }
    ensure!(more.is_object(), "chart values must be a map");
    check(&more, &serde_json::from_str(SCHEMA)?, "")?;
    for list in LISTS {
        let Some(later) = more.pointer(list) else {
            continue;
        };
        let name = list[1..].replace('/', ".");
        ensure!(
            later.is_array() || later.is_null(),
            "there is no list under `{name}`"
        );
        let earlier = given.pointer(list).and_then(Value::as_array);
        if earlier.is_some_and(|earlier| !earlier.is_empty()) {
            output::warning(&format!(
                "{} replaces the earlier {name} whole, as it does in Helm",
                file.display()
            ));
        }
    }
    merge(given, more);
    Ok(())
}

/// Maps are merged. Anything else replaces what was there, and null stands for no value.
fn merge(earlier: &mut Value, later: Value) {
    match (earlier, later) {
        (Value::Object(earlier), Value::Object(later)) => {
            for (key, value) in later {
                merge(earlier.entry(key).or_insert(Value::Null), value);
            }
        }
        (earlier, later) => *earlier = later,
    }
}

/// Fails for a key or a type that Helm would refuse by the `schema`. What lists and texts hold is checked where it is read.
fn check(value: &Value, schema: &Value, path: &str) -> Result<()> {
    let kind = match value {
        Value::Null => return Ok(()),
        Value::Bool(_) => "boolean",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    // One type, or a list of them.
    let wanted = schema["type"].to_string().replace("number", "integer");
    ensure!(
        schema["type"].is_null() || wanted.contains(kind),
        "{path} must be of the type {wanted}"
    );
    let fields = value
        .as_object()
        .filter(|_| schema["additionalProperties"] == false);
    for (key, field) in fields.into_iter().flatten() {
        let path = format!("{path}.{key}");
        let path = path.trim_start_matches('.');
        let inner = schema["properties"].get(key).with_context(|| {
            format!("the chart has no value {path}; for a parent chart's file, say where ours are with --values-key")
        })?;
        check(field, inner, path)?;
    }
    Ok(())
}
