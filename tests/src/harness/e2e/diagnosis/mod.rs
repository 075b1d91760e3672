//! Each cause is made for real. `explain` must name it, and the fix that it prints must work.

mod deeds;
mod of_node;
mod of_pod;
pub mod owner;

use std::{cell::RefCell, collections::BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::{
    process::{self, eventually, has},
    stage,
    world::{
        self, agent,
        api::text,
        cluster::{Cluster, helm, laptop, tool},
    },
};

/// A cluster, and what has been tried on it.
struct Clinic {
    cluster: Cluster,
    rules: RefCell<Vec<Value>>,
    /// The `--set` flags of the fixes that wait for the next upgrade.
    settings: RefCell<Vec<String>>,
    diagnosed: RefCell<BTreeSet<String>>,
}

fn explain(words: &str) -> Result<Value> {
    agent::json(&mut laptop(&format!("explain {words}")))
}

impl Clinic {
    /// Waits until `explain` gives this `code`, with each `detail` in its cause or its fix.
    #[track_caller]
    fn diagnoses(&self, target: &str, code: &str, details: &[&str]) -> Result<Value> {
        let explained = eventually(40, || {
            let explained = explain(target)?;
            ensure!(
                explained["code"] == code,
                "{target} is not {code}: {explained}"
            );
            Ok(explained)
        })?;
        has(
            format!("{} {}", text(&explained["cause"]), text(&explained["fix"])),
            details,
        )?;
        self.diagnosed.borrow_mut().insert(code.into());
        Ok(explained)
    }

    /// Runs a printed command, or notes printed values for [`Self::upgrade`].
    fn apply(&self, explained: &Value) -> Result<()> {
        let fix = text(&explained["fix"]);
        if let Some((_, rule)) = fix.split_once("`rules`: ") {
            self.rules.borrow_mut().push(serde_json::from_str(rule)?);
        } else if let Some((_, value)) = fix.split_once("--set ") {
            self.settings.borrow_mut().push(format!("--set {value}"));
        } else if fix.starts_with("kubectl ") {
            process::run(tool("sh -ec").arg(fix.replace("=VALUE", "=pay")))?;
        } else {
            bail!("the fix is neither a command nor values: {fix}");
        }
        Ok(())
    }

    /// With the values so far, the noted fixes, and these flags.
    fn upgrade(&self, flags: &str) -> Result<()> {
        let rules = world::write("rules.json", json!({"rules": *self.rules.borrow()}))?;
        let settings = self.settings.take().join(" ");
        let chart = stage::checkout("deploy/chart");
        helm(&format!(
            "upgrade interceptor {} --reuse-values --values {rules} {settings} {flags}",
            chart.display()
        ))?;
        eventually(120, || self.cluster.rolled_out()).with_context(|| self.cluster.logs())
    }
}

/// From before the install, through every fault of a pod, to those of the node.
pub fn every_cause() -> Result<()> {
    let clinic = Clinic {
        cluster: Cluster::bare()?,
        rules: of_pod::rules().into(),
        settings: RefCell::default(),
        diagnosed: RefCell::default(),
    };
    of_node::during_install(&clinic)?;
    clinic.cluster.api.account(
        "shop",
        "annotated",
        json!({"iam.amazonaws.com/role": "app"}),
    )?;
    of_pod::each(&clinic)?;
    of_pod::that_does_not_run(&clinic)?;
    of_node::in_outages(&clinic)?;
    of_node::across_restarts(&clinic)?;
    let diagnosed = clinic.diagnosed.take();
    ensure!(diagnosed.len() >= 41, "only these were made: {diagnosed:?}");
    Ok(())
}
