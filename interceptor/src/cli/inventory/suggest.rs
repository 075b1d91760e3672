//! The narrowest chart values under which every call that was seen would still be answered.
//!
//! Any pod can make any call, so a call alone earns nothing.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::{
    cli::daemons::NAME,
    formats::inventory::{Inventory, Workload},
    model::is_label_key,
    policy::Platform,
};

const HEADER: &str = "# Made from the calls that were seen. The chart adds these to your own `exempt` and `rules`.
# Any pod can make any call: read each line, and enable one that is commented out only if you trust that workload.
suggested:";

/// The entries of one list, each with the workloads that need it.
#[derive(Default)]
struct List(BTreeMap<(bool, String), BTreeSet<String>>);

impl List {
    fn add(&mut self, entry: &Value, is_trusted: bool, why: String) {
        // JSON is YAML too, and keeps any text on its line.
        self.0
            .entry((!is_trusted, entry.to_string()))
            .or_default()
            .insert(why);
    }

    /// With no entry in force it is null, which the chart reads as empty.
    fn yaml(&self, key: &str) -> String {
        let entry = |((is_commented, entry), why): (&(bool, String), &BTreeSet<String>)| {
            let why: String = why.iter().map(|why| format!("    # {why}\n")).collect();
            format!(
                "{why}    {}- {entry}\n",
                if *is_commented { "# " } else { "" }
            )
        };
        format!("  {key}:\n{}", self.0.iter().map(entry).collect::<String>())
    }
}

/// What one account's pods need, which share a rule.
#[derive(Default)]
struct Needs {
    items: BTreeSet<String>,
    workloads: BTreeSet<String>,
}

/// Workloads of the `trusted` namespaces are taken at their word, like the platforms' add-ons.
pub fn values(inventory: &Inventory, trusted: &[String]) -> String {
    let is_trusted = |workload: &Workload| {
        trusted.contains(&workload.namespace)
            || workload.is_exempt
            || Platform::has_add_on(
                &workload.namespace,
                &workload.service_account,
                workload.label.as_ref(),
                workload.is_static,
            )
    };
    let mut exempt = List::default();
    let mut needs = BTreeMap::<_, Needs>::new();
    // The pods of `verify` and `helm test` ask for every secret, to show that they get none.
    let is_probe =
        |workload: &Workload| workload.label == Some((NAME.into(), "interceptor".into()));
    for workload in inventory
        .workloads
        .iter()
        .filter(|workload| !workload.is_denied && !is_probe(workload))
    {
        let title = format!("{}/{}", workload.namespace, workload.workload);
        if workload.uses_node_role && !workload.has_role {
            exempt.add(
                &exemption(workload),
                is_trusted(workload),
                format!("{title} fetches the node's role."),
            );
            if is_trusted(workload) {
                continue;
            }
        }
        let metadata = workload
            .metadata
            .iter()
            .filter(|item| item.starts_with("meta-data/") || item.starts_with("dynamic/"));
        let wanted = [
            ("metadata", Vec::from_iter(metadata)),
            ("nodeSecrets", Vec::from_iter(&workload.node_secrets)),
            ("allow", Vec::from_iter(&workload.lacks_role)),
        ];
        for (field, items) in wanted.into_iter().filter(|(_, items)| !items.is_empty()) {
            let key = (
                &workload.namespace,
                &workload.service_account,
                label(workload),
                field,
                is_trusted(workload),
            );
            let needs = needs.entry(key).or_default();
            needs.items.extend(items.into_iter().cloned());
            needs.workloads.insert(title.clone());
        }
    }

    let mut rules = List::default();
    for (index, ((namespace, account, label, field, is_trusted), needs)) in
        needs.into_iter().enumerate()
    {
        let mut selector = json!({"namespace": namespace, "serviceAccount": account});
        if let Some((key, value)) = label {
            selector["podLabels"] = json!({key: value});
        }
        let rule = json!({"name": format!("seen-{}.{namespace}.{account}", index + 1), "match": selector, field: needs.items});
        needs
            .workloads
            .into_iter()
            .for_each(|title| rules.add(&rule, is_trusted, title));
    }
    let host_cgroups = inventory.blocked_host_cgroups.iter().map(|cgroup| {
        format!(
            "# A process outside any pod calls. If it is the host's, add to extraArgs: {}\n",
            json!(format!("--host-cgroup={cgroup}"))
        )
    });
    let unseen = inventory
        .workloads
        .iter()
        .filter(|workload| workload.start_unseen);
    let unseen = unseen.map(|workload| format!("# {}/{} started before the record did, and may call only at its start. Restart it, and ask again.\n", workload.namespace, workload.workload));
    let parts: Vec<_> = [exempt.yaml("exempt"), rules.yaml("rules")]
        .into_iter()
        .chain(host_cgroups)
        .chain(unseen)
        .collect();
    format!("{HEADER}\n{}", parts.join("")).trim_end().into()
}

fn label(workload: &Workload) -> Option<&(String, String)> {
    workload
        .label
        .as_ref()
        .filter(|(_, value)| is_label_key(value))
}

fn exemption(workload: &Workload) -> Value {
    let mut entry = match workload.is_static {
        true => json!({"namespace": workload.namespace, "static": true}),
        false => {
            json!({"namespace": workload.namespace, "serviceAccount": workload.service_account})
        }
    };
    if let Some((key, value)) = label(workload) {
        entry["labels"] = json!({key: value});
    }
    entry
}
