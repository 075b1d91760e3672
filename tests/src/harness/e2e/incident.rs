//! A leaked key, from the trace to the lifting, by the commands of the manual's runbook.

use std::{fs, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::server;
use crate::{
    process::{self, Ran, attempt, eventually, fails, has},
    stage,
    world::{
        self, agent,
        api::{items, text},
        cluster::{Cluster, helm, kubectl, laptop, tool},
        pod::{Pod, pod},
    },
};

const RUNBOOK: &str = "docs/incidents.md";
/// The manual's example of a key.
const SOME_KEY: &str = "ASIAXXXXXXXXXXXXXXXX";

/// The agents call STS themselves.
pub fn in_agents() -> Result<()> {
    let incident = Incident::begin(|cluster, values| cluster.upgrade(values))?;
    incident.is_traced_and_revoked()?;
    incident.a_reader_can_only_read()?;
    incident.every_node_is_verified()?;
    incident.a_node_that_does_not_confirm_is_named()
}

/// The same incident with the server.
pub fn with_server() -> Result<()> {
    Incident::begin(server::install)?.is_traced_and_revoked()
}

struct Incident {
    cluster: Cluster,
    /// The one that has leaked. Its pod is gone.
    key: String,
    /// On each node, a pod of the leaked one's account.
    suspects: Vec<Pod>,
    bystander: Pod,
}

impl Incident {
    /// A key leaks on the second node, its pod is deleted, and the agents are replaced.
    fn begin(install: impl Fn(&Cluster, &[&str]) -> Result<()>) -> Result<Self> {
        let cluster = Cluster::of(2, "cgroupfs")?;
        cluster.api.namespace("shop", &["cart", "web"])?;
        cluster.api.account("shop", "cart", json!({}))?;
        let values = ["rbac.reader=true", r"session.name=\{pod\}"];
        install(&cluster, &values)?;
        let of_cart = |name: &str, node| {
            pod(&format!("shop/{name}"))
                .account("cart")
                .role("cart")
                .on(node)
        };
        let specs = [
            of_cart("cart-1", "node1"),
            of_cart("cart-2", "node2"),
            pod("shop/web").role("web"),
            of_cart("cart-7d9f8", "node2"),
        ];
        let mut pods = cluster.run_all(specs)?;
        let (leaky, bystander) = pods.pop().zip(pods.pop()).context("there are no pods")?;
        let key = leaky.gets("cart")?.key;
        cluster.remove(&leaky)?;
        install(
            &cluster,
            &[&values[..], &["podAnnotations.upgraded=yes"]].concat(),
        )?;
        Ok(Self {
            cluster,
            key,
            suspects: pods,
            bystander,
        })
    }

    /// Runs a command that the runbook has, with the leaked key in it.
    fn follow(&self, words: &str) -> Result<Ran> {
        let runbook = fs::read_to_string(stage::checkout(RUNBOOK))?;
        has(runbook, &[&format!("\ninterceptor {words}\n")])?;
        attempt(&mut laptop(&words.replace(SOME_KEY, &self.key)))
    }

    fn succeeds(&self, words: &str, saying: &[&str]) -> Result<()> {
        let Ran { code, out, errors } = self.follow(words)?;
        println!("$ interceptor {words}\n{out}\n{errors}");
        ensure!(code == 0, "{words} exited with {code}");
        has(out, saying)
    }

    fn suspects_are_denied(&self) -> Result<()> {
        for suspect in &self.suspects {
            fails(
                suspect.fetch(),
                &["403", "interceptor-revoke.shop.cart/revoked"],
            )?;
        }
        self.bystander.gets("web").map(drop)
    }

    fn is_traced_and_revoked(&self) -> Result<()> {
        let found = [
            "shop/cart-7d9f8",
            "node2",
            "role/cart",
            "allowed-roles",
            "no longer exists",
        ];
        self.succeeds(&format!("trace {SOME_KEY}"), &found)?;
        self.suspects[0].gets("cart")?;
        self.succeeds(
            "trace --role cart --since 24h",
            &["shop/cart-7d9f8", "shop/cart-1"],
        )?;
        let of_role = agent::json(&mut laptop(
            "trace --role arn:aws:sts::123456789012:assumed-role/cart/cart-1",
        ))?;
        let pods = Vec::from_iter(items(&of_role["keys"]).iter().map(|key| text(&key["pod"])));
        assert_eq!(pods, ["cart-7d9f8", "cart-1"]);

        self.succeeds(
            "revoke shop/cart-7d9f8",
            &[
                "*:cart-7d9f8",
                "the records are not whole",
                "Nothing has been changed",
            ],
        )?;
        self.suspects[1].gets("cart")?;
        self.succeeds(
            "revoke shop/cart-7d9f8 --apply",
            &["*:cart-7d9f8", "every node has confirmed"],
        )?;
        self.suspects_are_denied()?;
        self.succeeds("who-can cart", &["shop", "allowed-roles"])?;

        helm("rollback interceptor 1")?;
        eventually(120, || self.cluster.rolled_out())?;
        self.suspects_are_denied()?;
        eventually(60, || {
            self.succeeds("status", &["the account shop/cart", "admin", "--lift"])
        })?;

        self.succeeds(
            "revoke shop/cart-7d9f8 --lift",
            &["every node has confirmed"],
        )?;
        for suspect in &self.suspects {
            suspect.gets("cart")?;
        }
        fails(
            process::run(&mut laptop("revoke shop --lift")),
            &["shop is not revoked"],
        )
    }

    fn a_reader_can_only_read(&self) -> Result<()> {
        let runbook = fs::read_to_string(stage::checkout(RUNBOOK))?;
        let bindings = runbook
            .lines()
            .filter(|line| line.contains("binding auditors"));
        for binding in bindings {
            process::run(tool("sh -ec").arg(binding))?;
        }
        let kubeconfig = fs::read_to_string(world::KUBECONFIG)?;
        let mut kubeconfig: Value = serde_json::from_str(&kubeconfig)?;
        kubeconfig["users"][0]["user"]["as"] = json!("an-auditor");
        kubeconfig["users"][0]["user"]["as-groups"] = json!(["auditors"]);
        let kubeconfig = world::write("auditor", kubeconfig)?;
        let as_reader = |mut command: Command| process::run(command.env("KUBECONFIG", &kubeconfig));

        let trace = format!("trace {}", self.key);
        for words in [
            "status",
            "inventory",
            "explain shop/web",
            &trace,
            "who-can cart",
            "who-can --node-role",
            "revoke shop",
        ] {
            eventually(10, || as_reader(laptop(words)))?;
        }
        let refused = ["runs only Interceptor's reading commands"];
        let exec = |words: &[&str]| {
            let mut kubectl = tool("kubectl -n kube-system exec ds/interceptor --");
            kubectl.args(words);
            as_reader(kubectl)
        };
        fails(exec(&["sh"]), &refused)?;
        fails(exec(&["interceptor", "detach"]), &refused)?;
        fails(
            exec(&["interceptor", "relay", r#"{"command":"yield"}"#]),
            &refused,
        )?;
        fails(
            exec(&[
                "interceptor",
                "relay",
                r#"{"command":"status"}"#,
                "--run-dir=/",
            ]),
            &refused,
        )?;
        let in_disguise = r#"{"command":"status","command":"flush","role":"cart"}"#;
        has(
            exec(&["interceptor", "relay", in_disguise])?,
            &["duplicate field"],
        )?;
        for words in ["flush cart", "acknowledge", "revoke shop --apply", "verify"] {
            fails(as_reader(laptop(words)), &["orbidden"])?;
        }

        let others = self.bystander.get("/interceptor/explain")?.text()?;
        ensure!(!others.contains("cart"), "{others}");
        let node = self.cluster.nodes[0].address;
        let page = self
            .bystander
            .sh(&format!("curl -s {node}:{}/trace", agent::METRICS_PORT))?;
        has(page, &["try /metrics"])
    }

    fn every_node_is_verified(&self) -> Result<()> {
        self.succeeds("verify", &["2 of 2 nodes are closed"])?;
        let suggested = process::run(&mut laptop("inventory --suggest --trust kube-system"))?;
        ensure!(!suggested.contains("user-data"), "{suggested}");
        self.succeeds("who-can --node-role", &["interceptor-server", "--exempt"])?;

        let source = json!({
            "metadata": {"name": "team", "labels": {"interceptor/rules": "interceptor"}},
            "data": {"rules.yaml": "[{name: boot, match: {namespace: shop}, nodeSecrets: [user-data]}]"},
        });
        self.cluster
            .api
            .create("/api/v1/namespaces/kube-system/configmaps", source)?;
        eventually(10, || {
            has(
                process::run(&mut laptop("explain shop/web"))?,
                &["team/boot"],
            )
        })?;
        let opened = attempt(&mut laptop("verify -n shop --node node1"))?;
        assert_eq!(opened.code, 1);
        has(opened.out, &["OPEN", "user-data"])
    }

    fn a_node_that_does_not_confirm_is_named(&self) -> Result<()> {
        self.cluster.nodes[1].sh(&format!("{} detach", stage::built("interceptor").display()))?;
        let revoked = attempt(&mut laptop("revoke shop --apply --timeout 2s"))?;
        assert_eq!(revoked.code, 1);
        has(revoked.out, &["have not confirmed that:\n- node2"])?;
        fails(self.bystander.fetch(), &["403"])?;
        kubectl("-n kube-system label configmap interceptor-revoke.shop interceptor/rules-")?;
        eventually(10, || self.bystander.gets("web"))?;
        attempt(&mut laptop("revoke shop --apply --timeout 2s"))?;
        eventually(10, || fails(self.bystander.fetch(), &["403"]))?;

        let nodes = agent::json(&mut laptop("verify"))?;
        let results = items(&nodes)
            .iter()
            .map(|node| [text(&node["node"]), text(&node["result"])]);
        assert_eq!(
            Vec::from_iter(results),
            [["node2", "open"], ["node1", "closed"]]
        );
        let left = self
            .cluster
            .api
            .list("/api/v1/pods?labelSelector=interceptor/verify")?;
        assert_eq!(left, [Value::Null; 0]);
        Ok(())
    }
}
