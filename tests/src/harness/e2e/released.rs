//! The latest release, built from history, with its own chart: upgrades, rollbacks and mixtures.

use std::process::Command;

use anyhow::Result;
use interceptor_tests::client::{Dial, ROLES};

use serde_json::json;

use super::{sandboxes::escaping, server};
use crate::{
    process::{self, attempt, eventually, has, sh},
    stage,
    world::{
        KUBECONFIG, agent,
        cluster::{Cluster, helm, kubectl, laptop, tool},
        pod::{Pod, pod},
    },
};

const OLD_IMAGE: &str = "image.tag=released";

fn install_released(cluster: &Cluster, values: &[&str]) -> Result<()> {
    cluster.helm_chart(
        "interceptor",
        &stage::built("released/chart"),
        &[&[OLD_IMAGE], values].concat(),
    )?;
    eventually(120, || cluster.rolled_out())
}

/// Today's chart, with the values of the release that is installed, defaults included.
fn upgrade_reusing_values(more: &str) -> Result<String> {
    let chart = stage::checkout("deploy/chart");
    helm(&format!(
        "upgrade interceptor {} --reuse-values --set image.tag=test{more}",
        chart.display()
    ))
}

fn roll_back(cluster: &Cluster) -> Result<()> {
    helm("rollback interceptor")?;
    eventually(120, || cluster.rolled_out())
}

fn released_command(words: &str) -> Command {
    let mut command = Command::new(stage::built("released/interceptor"));
    command.args(words.split_whitespace());
    command
}

/// Each release's commands read the agent that is on duty.
fn both_commands_work() -> Result<()> {
    let old = |words: &str| {
        let mut command = released_command(words);
        command.env("KUBECONFIG", KUBECONFIG);
        command
    };
    for command in [&old as &dyn Fn(&str) -> Command, &laptop] {
        assert_eq!(agent::json(&mut command("status"))?[0]["mode"], "active");
        assert_eq!(
            agent::json(&mut command("explain shop/app0"))?["verdict"],
            "fine"
        );
        has(process::run(&mut command("flush unused"))?, &["node1"])?;
    }
    Ok(())
}

/// Pods that keep fetching, each with the role of its own name.
struct Load {
    pods: Vec<Pod>,
    token: String,
}

impl Load {
    fn start(cluster: &Cluster) -> Result<Self> {
        let pods = cluster.run_all(
            (0..10).map(|index| pod(&format!("shop/app{index}")).role(&format!("app{index}"))),
        )?;
        for pod in &pods {
            pod.fetch()?;
            pod.keep_fetching(Dial::default(), 20)?;
        }
        Ok(Self {
            token: pods[0].token()?,
            pods,
        })
    }

    /// Each pod's access key. The token from the very start must work too.
    fn keys(&self) -> Result<Vec<String>> {
        assert_eq!(self.pods[0].get_with(&self.token, ROLES)?.text()?, "app0");
        self.pods.iter().map(|pod| Ok(pod.fetch()?.key)).collect()
    }

    fn never_failed(&self) -> Result<()> {
        let mut pods = self.pods.iter().enumerate();
        pods.try_for_each(|(index, pod)| pod.tally()?.ensure_all(&format!("app{index}")))
    }
}

/// Agents that call STS.
pub fn agents() -> Result<()> {
    let cluster = Cluster::bare()?;
    cluster.import("released")?;
    install_released(&cluster, &[])?;
    let load = Load::start(&cluster)?;
    let keys = load.keys()?;

    upgrade_reusing_values(",extraArgs.role-key=example.com/role")?;
    eventually(60, || {
        has(
            attempt(&mut laptop("status"))?.out,
            &["10 pod(s) would get no credentials"],
        )
    })?;
    roll_back(&cluster)?;

    let nested = cluster.run(escaping("nested", "nested"))?;
    for attachment in ["", ",extraArgs.uplink-guard=filter,extraArgs.wire=filter"] {
        upgrade_reusing_values(attachment)?;
        eventually(120, || cluster.rolled_out())?;
        nested.gets("nested")?;
        assert_eq!(agent::status()?["uplinks"], json!(["eth0"]));
        assert_eq!(load.keys()?, keys);
        both_commands_work()?;
        roll_back(&cluster)?;
        process::fails(nested.fetch_by(Dial::default().impatient()), &["dialling"])?;
        assert_eq!(nested.open_routes(), [""; 0]);
        assert!(!nested.sh("ip link")?.contains("interceptor"));
        assert_eq!(load.keys()?, keys);
        both_commands_work()?;
    }
    upgrade_reusing_values(&format!(",{OLD_IMAGE}"))?;
    eventually(120, || cluster.rolled_out())?;
    rules_are_ignored()?;
    load.never_failed()?;

    process::run(&mut released_command("detach"))?;
    assert_eq!(agent::traces()?, [""; 0]);
    assert_eq!(sh("tc filter show dev eth0 egress")?, "");
    assert!(load.pods[0].leaks());
    Ok(())
}

/// `status` fails while the ConfigMap has a rule, and a daemon of the release does not know of rules.
fn rules_are_ignored() -> Result<()> {
    let set = |rules: &str| {
        let mut patch = tool(
            "kubectl -n kube-system patch configmap/interceptor-rules --field-manager=helm --patch",
        );
        process::run(patch.arg(json!({"data": {"rules.yaml": rules}}).to_string()))
    };
    set("[{name: a, match: {namespace: none}, deny: true}]")?;
    let status = attempt(&mut laptop("status"))?;
    assert_eq!(status.code, 1);
    has(status.out, &["older release, which ignores them"])?;
    set("rules: []\n").map(drop)
}

/// Each release's agents with each release's servers.
pub fn servers() -> Result<()> {
    let cluster = Cluster::bare()?;
    cluster.import("released")?;
    install_released(&cluster, &[&server::values(&cluster)?])?;
    server::rolled_out(&cluster)?;
    let load = Load::start(&cluster)?;
    let keys = load.keys()?;
    let serves = |role: &str| {
        server::rolled_out(&cluster)?;
        assert_eq!(load.keys()?, keys);
        let new = cluster.run(pod(&format!("shop/{role}")).role(role).fetching_first())?;
        assert_eq!(new.first()?.role, role);
        both_commands_work()
    };
    let set_servers = |tag: &str| {
        kubectl(&format!(
            "-n kube-system set image deploy/interceptor-server server=local/interceptor:{tag}"
        ))
    };

    upgrade_reusing_values(",server.assumeRoleArn=denied-server")?;
    eventually(90, || {
        has(attempt(&mut laptop("status"))?.out, &["role/denied-server"])
    })?;
    roll_back(&cluster)?;
    serves("old-with-old")?;
    upgrade_reusing_values("")?;
    eventually(120, || cluster.rolled_out())?;
    serves("new-with-new")?;
    set_servers("released")?;
    serves("new-with-old")?;
    rules_are_ignored()?;
    roll_back(&cluster)?;
    set_servers("test")?;
    serves("old-with-new")?;
    load.never_failed()
}
