//! Finds what can still be read in a text that is unusable as a whole, so that no mistake hides a denial beside it.

use std::mem::take;

use serde_json::Value;

use super::{AccessRule, RuleSource, parse};
use crate::support::yaml::{self, DuplicateKeyPolicy};

/// Each valid denial, with the text of a list that holds it alone.
pub(super) fn denials(source: &RuleSource, text: &str) -> Vec<(String, AccessRule)> {
    let read = |written: Value| {
        let rule = parse::rule(source, &written).ok()?;
        Some((format!("[{written}]"), rule))
    };
    let denials = items(text).filter(|written| written["deny"] == true);
    denials.filter_map(read).collect()
}

/// Whether anything in it was meant as a rule.
pub(super) fn has_rules(text: &str) -> bool {
    items(text).any(|written| written.get("match").is_some())
}

/// The items of every list of rules in it. One may come twice.
fn items(text: &str) -> impl Iterator<Item = Value> {
    let documents = yaml::documents(text, DuplicateKeyPolicy::Error).unwrap_or_else(|_| {
        // A list in brackets cannot be cut, but a key that it has twice can be overlooked.
        let whole = yaml::documents(text, DuplicateKeyPolicy::LastWins).unwrap_or_default();
        let pieces = pieces(text)
            .into_iter()
            .filter_map(|piece| yaml::fragment(&piece));
        whole.into_iter().chain(pieces).collect()
    });
    let lists = documents.into_iter().map(parse::list_in);
    lists.filter_map(Result::ok).flatten()
}

/// Cuts the text before each list, and before each of a list's items.
///
/// Any other line stays with the item above it, since a denial that lost a part of its `match` would deny more.
fn pieces(text: &str) -> Vec<String> {
    let (mut pieces, mut piece) = (Vec::new(), String::new());
    let mut list_indent = None;
    for line in text.lines() {
        // Files that were joined keep their byte order marks.
        let line = line.trim_start_matches('\u{feff}');
        let indent = line.len() - line.trim_start_matches(' ').len();
        let is_item = line.split_whitespace().next() == Some("-");
        if line.starts_with("---") || line.starts_with("rules:") {
            list_indent = None;
            pieces.push(take(&mut piece));
        } else if is_item && list_indent.is_none_or(|of_list| indent <= of_list) {
            list_indent = Some(indent);
            pieces.push(take(&mut piece));
        }
        piece.extend([line, "\n"]);
    }
    pieces.push(piece);
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    const DENY: &str = "- name: stop\n  match:\n    namespace: shop\n  deny: true\n";
    const GRANT: &str = "- {name: grant, match: {namespace: shop}, role: app}\n";

    fn names(text: &str) -> Vec<String> {
        let denials = denials(&RuleSource::Chart, text).into_iter();
        let mut names = Vec::from_iter(denials.map(|(_, rule)| rule.name.to_string()));
        names.dedup();
        names
    }

    fn under_key(list: &str) -> String {
        let lines = list.lines().map(|line| format!("  {line}\n"));
        format!("rules:\n{}", String::from_iter(lines))
    }

    #[test]
    fn a_denial_is_found_beside_a_rule_that_is_not_yaml() {
        let aliases = format!("- [&a [{}], {}]\n", "x,".repeat(200), "*a,".repeat(200));
        for mistake in [
            "- {name: all, match: {namespace: x}, allow: [*]}\n",
            "- name: tab\n\trole: app\n",
            "- name: \"open\n",
            "- {name: open, allow: [a\n",
            "- name: nested\n  allow:\n    - *\n",
            &aliases,
        ] {
            for list in [[mistake, DENY].concat(), [DENY, mistake].concat()] {
                for text in [under_key(&list), list.replace('\n', "\r\n"), list] {
                    assert_eq!(names(&text), ["the rule stop"], "in {text}");
                }
            }
        }
    }

    #[test]
    fn a_denial_is_found_in_files_that_were_joined() {
        for text in [
            [GRANT, "---\n", DENY].concat(),
            [DENY, "---\n", GRANT].concat(),
            [DENY, "---\n", &under_key("- [*]")].concat(),
            [under_key(DENY), under_key(GRANT)].concat(),
            [GRANT, "\u{feff}", DENY].concat(),
            ["rules: []\n", DENY].concat(),
            [&under_key(GRANT), DENY].concat(),
        ] {
            assert_eq!(names(&text), ["the rule stop"], "in {text}");
        }
    }

    #[test]
    fn a_denial_whose_own_line_has_strayed_denies_nobody() {
        let start = "- name: stop\n  deny: true\n  match:\n    namespace: shop\n";
        for stray in ["serviceAccount: cart\n", "\tserviceAccount: cart\n"] {
            assert_eq!(names(&[start, stray].concat()), [""; 0], "with {stray}");
        }
    }
}
