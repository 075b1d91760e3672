//! A plan for a terminal: what widens access, the workloads, what is to be said of each, and a summary.

use anstyle::Style;

use super::compare::ANY;
use crate::{
    cli::output::{BAD, NOTE, PLAIN, paint, table},
    formats::report::PlannedWorkload,
};

/// Parts that would be empty are left out.
pub fn of(rows: &[PlannedWorkload]) -> String {
    let workloads: Vec<_> = rows.iter().filter(|row| row.workload != ANY).collect();
    let widenings: Vec<_> = rows
        .iter()
        .flat_map(|row| lines(row, BAD, &row.widens))
        .collect();
    let findings = rows.iter().flat_map(|row| lines(row, BAD, &row.findings));
    let notes = rows.iter().flat_map(|row| lines(row, NOTE, &notes(row)));
    let mut parts = Vec::new();
    if !widenings.is_empty() {
        parts.push(table(Some(["WIDENS ACCESS", ""]), widenings));
    }
    if !workloads.is_empty() {
        let header = ["NAMESPACE", "WORKLOAD", "TODAY", "WITH INTERCEPTOR"];
        parts.push(table(Some(header), workloads.iter().copied().map(cells)));
    }
    parts.push(table(None, findings.chain(notes)));
    parts.push(summary(
        &workloads,
        rows.iter().any(|row| !row.widens.is_empty()),
    ));
    parts.retain(|part| !part.is_empty());
    parts.join("\n\n")
}

fn cells(row: &PlannedWorkload) -> [String; 4] {
    let planned = match (row.today != row.planned, row.differs) {
        (true, true) => paint(BAD, &row.planned),
        (true, false) => paint(PLAIN, &row.planned),
        (false, true) => paint(NOTE, "the same, but see below"),
        (false, false) => paint(PLAIN, "the same"),
    };
    [
        paint(PLAIN, &row.namespace),
        paint(PLAIN, &row.workload),
        paint(PLAIN, &row.today),
        planned,
    ]
}

/// All that is not a finding.
fn notes(row: &PlannedWorkload) -> Vec<String> {
    let rules = (row.differs && !row.rules.is_empty())
        .then(|| format!("it matches the rules {}", row.rules.join(", ")));
    let others = row.reason.iter().chain(&row.changes).chain(&row.warnings);
    let others = others.filter(|note| !row.findings.contains(note));
    rules.into_iter().chain(others.cloned()).collect()
}

fn lines(row: &PlannedWorkload, style: Style, texts: &[String]) -> Vec<[String; 2]> {
    let title = match row.workload.as_str() {
        ANY => "any pod".into(),
        workload => format!("{}/{workload}", row.namespace),
    };
    texts
        .iter()
        .map(|text| [paint(style, &title), paint(PLAIN, text)])
        .collect()
}

fn summary(workloads: &[&PlannedWorkload], widens: bool) -> String {
    let count =
        |counts: fn(&PlannedWorkload) -> bool| workloads.iter().filter(|row| counts(row)).count();
    let (differ, warn) = (
        count(|row| row.differs),
        count(|row| !row.warnings.is_empty()),
    );
    let mut summary = format!(
        "{} workloads: {differ} would change, {warn} with warnings",
        workloads.len()
    );
    match count(|row| !row.findings.is_empty()) {
        0 => {}
        unserved => summary += &format!(", {unserved} would not get what they ask for"),
    }
    match (workloads.is_empty(), widens) {
        (true, false) => "Nothing widens access.".into(),
        (true, true) => "It widens access.".into(),
        (false, true) => summary + ". It widens access.",
        (false, false) => summary,
    }
}
