//! The latest release, built from history, with its own chart: upgrades, rollbacks and mixtures.

use std::process::Command;

use anyhow::Result;
use interceptor_tests::client::{Dial, NODE_ROLE, ROLES};

use serde_json::json;

use super::{sandboxes::escaping, server};
use crate::{
    process::{self, attempt, eventually, fails, has},
    stage,
    world::{
        KUBECONFIG, agent,
        cluster::{Cluster, helm, kubectl, laptop},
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

/// Pods, each with the role of its own name.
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
        }
        Ok(Self {
            token: pods[0].token()?,
            pods,
        })
    }

    /// A rollback must not follow until `never_failed`: the release does not take today's tokens.
    fn keep_fetching(&self) -> Result<()> {
        let mut pods = self.pods.iter();
        pods.try_for_each(|pod| pod.keep_fetching(Dial::default(), 20))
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
    load.keep_fetching()?;
    let nested = cluster.run(escaping("nested", "nested"))?;

    upgrade_reusing_values(",extraArgs.role-key=example.com/role")?;
    is_stuck(&["11 pod(s) would be refused"])?;
    roll_back(&cluster)?;
    upgrade_reusing_values("")?;
    eventually(120, || cluster.rolled_out())?;
    load.never_failed()?;

    for _ in ["after the upgrade", "after going back"] {
        nested.gets("nested")?;
        assert_eq!(load.keys()?, keys);
        both_commands_work()?;
        roll_back(&cluster)?;
    }
    Ok(())
}

/// What the release let pass, and today's defaults do not, stops the upgrade.
pub fn stricter_defaults() -> Result<()> {
    const EBS: &str = "platform=eks,rules[0].name=ebs,rules[0].role=narrow,\
        rules[0].match.namespace=kube-system,rules[0].match.serviceAccount=ebs-csi-controller-sa";
    const ANY_ROLE: &str =
        r"rules[1].name=any,rules[1].match.namespace=shop,rules[1].role=\{service-account\}";
    let cluster = Cluster::bare()?;
    cluster.import("released")?;
    cluster.metadata.require_tokens(2);
    for account in ["ebs-csi-controller-sa", "aws-node"] {
        cluster.api.account("kube-system", account, json!({}))?;
    }
    install_released(&cluster, &[EBS, ANY_ROLE])?;
    let legacy = cluster.run(pod("shop/legacy").role("legacy"))?;
    let ebs = cluster.run(pod("kube-system/ebs").account("ebs-csi-controller-sa"))?;
    let cni = pod("kube-system/cni").account("aws-node").on_host_network();
    let cni = cluster.run(cni.env("AWS_WEB_IDENTITY_TOKEN_FILE", "/token"))?;
    let cnis_token = cni.token()?;
    let all_is_as_it_was = || {
        legacy.get(ROLES)?.text()?;
        cni.get_with(&cnis_token, "/latest/meta-data/local-ipv4")?
            .text()?;
        ebs.gets(NODE_ROLE).map(drop)
    };
    all_is_as_it_was()?;

    fails(cluster.helm(&[EBS, ANY_ROLE]), &["would refuse", "any"])?;
    let chart = stage::checkout("deploy/chart");
    helm(&format!(
        "upgrade interceptor {} --reuse-values --no-hooks --set image.tag=test",
        chart.display()
    ))?;
    is_stuck(&["cannot be used", "any"])?;
    cluster.helm(&[EBS])?;
    is_stuck(&[
        "2 pod(s)",
        "shop/legacy: it uses IMDSv1",
        "kube-system/ebs: it has the node's role",
    ])?;
    all_is_as_it_was()?;

    cluster.upgrade(&[EBS, "acceptLoss={shop,kube-system}"])?;
    assert_eq!(legacy.get(ROLES)?.status, 401);
    ebs.gets("narrow")?;
    cni.get_with(&cnis_token, "/latest/meta-data/local-ipv4")?
        .text()?;
    fails(cni.fetch(), &["404"])
}

fn is_stuck(says: &[&str]) -> Result<()> {
    eventually(90, || has(attempt(&mut laptop("status"))?.out, says))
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
    is_stuck(&["role/denied-server"])?;
    roll_back(&cluster)?;
    serves("old-with-old")?;
    load.keep_fetching()?;
    upgrade_reusing_values("")?;
    eventually(120, || cluster.rolled_out())?;
    serves("new-with-new")?;
    set_servers("released")?;
    serves("new-with-old")?;
    load.never_failed()?;
    roll_back(&cluster)?;
    set_servers("test")?;
    serves("old-with-new")
}
