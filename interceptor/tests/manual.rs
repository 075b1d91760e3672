//! The manual's links lead somewhere.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use regex_lite::Regex;

/// As GitHub names a heading.
fn anchor(heading: &str) -> String {
    let is_kept = |character: &char| character.is_alphanumeric() || " -_".contains(*character);
    let kept: String = heading
        .trim_start_matches('#')
        .trim()
        .chars()
        .filter(is_kept)
        .collect();
    kept.to_lowercase().replace(' ', "-")
}

#[test]
fn every_link_has_its_page_and_its_heading() -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let link = Regex::new(r"\]\(([^:#)]*)(?:#([^)]*))?\)")?;
    for entry in fs::read_dir(&root)?.chain(fs::read_dir(root.join("docs"))?) {
        let page = entry?.path();
        if page.extension().is_none_or(|extension| extension != "md") {
            continue;
        }
        for found in link.captures_iter(&fs::read_to_string(&page)?) {
            let place = || format!("{} in {}", &found[0], page.display());
            let target = match &found[1] {
                "" => page.clone(),
                file => page.with_file_name(file),
            };
            let text = fs::read_to_string(target).with_context(place)?;
            let is_there = |wanted: &str| {
                text.lines()
                    .any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            ensure!(
                found.get(2).is_none_or(|wanted| is_there(wanted.as_str())),
                place()
            );
        }
    }
    Ok(())
}
