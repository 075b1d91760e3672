//! Says in words which time the nodes' records cover, and which they do not.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::formats::record::Coverage;

/// Of a large cluster, only so many nodes are named in one line.
const MOST_NAMED: usize = 10;

/// The time since which every one of them is whole, apart from its [`limits`], and the node that began last.
pub fn beginning(by_node: &BTreeMap<String, Coverage>) -> Option<(Timestamp, &String)> {
    by_node
        .iter()
        .filter_map(|(node, coverage)| Some((coverage.since?, node)))
        .max()
}

/// What they lack of the time since `wanted`, in that `namespace` or in any.
pub fn limits(
    by_node: &BTreeMap<String, Coverage>,
    wanted: Option<Timestamp>,
    namespace: Option<&str>,
) -> Vec<String> {
    let mut unknown = Vec::new();
    let mut gaps = Vec::new();
    let mut cuts = Vec::new();
    for (node, coverage) in by_node {
        unknown.extend(coverage.since.is_none().then(|| node.clone()));
        let in_time = coverage.gaps.iter().filter(|&&(_, to)| Some(to) > wanted);
        gaps.extend(in_time.map(|(from, to)| format!("{node} from {from:.0} to {to:.0}")));
        let cut = coverage.namespaces.iter().filter(|&(name, &until)| {
            Some(until) > wanted && namespace.is_none_or(|only| only == name)
        });
        cuts.extend(cut.map(|(name, until)| format!("{name} on {node} until {until:.0}")));
    }
    let all = [
        ("These nodes do not say when their record began", unknown),
        ("Nothing was recorded on", gaps),
        (
            "These namespaces outgrew their share, and lost their oldest entries",
            cuts,
        ),
    ];
    let all = all.into_iter().filter(|(_, items)| !items.is_empty());
    all.map(|(what, items)| format!("{what}: {}.", some_of(&items)))
        .collect()
}

/// The first few, and how many more there are.
pub fn some_of(items: &[String]) -> String {
    let (named, more) = items.split_at(items.len().min(MOST_NAMED));
    match more.len() {
        0 => named.join(", "),
        count => format!("{} and {count} more", named.join(", ")),
    }
}
