//! Holds each folder to the `May use:` line of its `mod.rs`, and those lines to one direction.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use regex_lite::Regex;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src");
/// Each of these may use those before it, and every other folder may use them all.
const FOUNDATIONS: [&str; 3] = ["model", "formats", "support"];
/// What the commands on a laptop are made of.
const PORTABLE: [&str; 5] = ["cli", "cluster", "compat", "policy", "settings"];

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

fn name(path: &Path) -> String {
    path.file_name().unwrap().to_str().unwrap().into()
}

/// The folders that a folder's header names, if it has such a line.
fn may_use(folder: &Path) -> Option<BTreeSet<String>> {
    let header = fs::read_to_string(folder.join("mod.rs")).ok()?;
    let listed = header.split_once("//! May use:")?.1.split_once('.')?.0;
    let words = listed.split(|character: char| !character.is_alphabetic());
    Some(
        words
            .filter(|word| !["", "nothing"].contains(word))
            .map(Into::into)
            .collect(),
    )
}

/// Each top folder, and what it may use.
fn layers() -> BTreeMap<String, BTreeSet<String>> {
    let folders = entries(SOURCE.as_ref())
        .into_iter()
        .filter(|path| path.is_dir());
    let layer = |folder: PathBuf| {
        let uses =
            may_use(&folder).unwrap_or_else(|| panic!("{folder:?} does not say what it may use"));
        (name(&folder), uses)
    };
    folders.map(layer).collect()
}

/// The top folders that a file names, outside its tests.
fn used_by(file: &Path) -> BTreeSet<String> {
    let text = fs::read_to_string(file).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let path = Regex::new(r"crate::(\w+)").unwrap();
    let group = Regex::new(r"(?s)use crate::\{(.*?)\};").unwrap();
    let inner_group = Regex::new(r"\{[^{}]*\}").unwrap();
    let mut used: BTreeSet<_> = path
        .captures_iter(code)
        .map(|found| found[1].to_owned())
        .collect();
    for found in group.captures_iter(code) {
        let mut members = found[1].to_owned();
        while inner_group.is_match(&members) {
            members = inner_group.replace_all(&members, "").into();
        }
        let tops = members
            .split(',')
            .filter_map(|member| member.trim().split("::").next());
        used.extend(tops.filter(|top| !top.is_empty()).map(String::from));
    }
    used
}

fn check(folder: &Path, inherited: &BTreeSet<String>) {
    let allowed = inherited | &may_use(folder).unwrap_or_default();
    for path in entries(folder) {
        if ["tests", "tests.rs", "simulation.rs", "reference.rs"].contains(&name(&path).as_str()) {
            continue;
        }
        if path.is_dir() {
            check(&path, &allowed);
        } else {
            let forbidden = &used_by(&path) - &allowed;
            assert!(forbidden.is_empty(), "{path:?} may not use {forbidden:?}");
        }
    }
}

#[test]
fn each_folder_uses_only_what_it_says() {
    for folder in layers().keys() {
        let below = FOUNDATIONS
            .into_iter()
            .take_while(|foundation| foundation != folder);
        let allowed = below.map(String::from).chain([folder.clone()]).collect();
        check(&Path::new(SOURCE).join(folder), &allowed);
    }
}

#[test]
fn imports_point_one_way() {
    let mut left = layers();
    while !left.is_empty() {
        let is_lowest = |uses: &BTreeSet<String>| uses.iter().all(|used| !left.contains_key(used));
        let lowest = left
            .iter()
            .find(|(_, uses)| is_lowest(uses))
            .map(|(folder, _)| folder.clone());
        left.remove(&lowest.unwrap_or_else(|| panic!("these form a circle: {left:?}")));
    }
}

#[test]
fn the_laptops_commands_use_nothing_that_needs_linux() {
    let layers = layers();
    for folder in PORTABLE {
        assert!(
            layers[folder]
                .iter()
                .all(|used| PORTABLE.contains(&used.as_str())),
            "{folder}"
        );
    }
}
