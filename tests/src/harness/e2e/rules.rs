//! Access rules, from `helm upgrade` to the pod, with and without the server.

use std::fs;

use anyhow::{Context, Result, ensure};
use interceptor_tests::client::{Dial, NODE_ROLE};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::server;
use crate::{
    aws::BASE,
    process::{self, attempt, eventually, fails, has, throughout, until},
    stage,
    world::{
        self,
        agent::{self, RUN_DIR},
        cluster::{Cluster, helm, kubectl, laptop},
        fault_proxy::Fault,
        pod::{Pod, pod},
    },
};

const CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/interceptor-rules";
const TEAM_TAG: &str = "/latest/meta-data/tags/instance/team";
const VALUES: &str = "roleChaining=true,session.policies=true,exempt[0].namespace=default";

/// Agents call STS.
pub fn in_agents() -> Result<()> {
    let cluster = Cluster::start(&[VALUES])?;
    let trial = Trial::start(&cluster)?;
    trial.run()?;
    trial.rules_that_are_unread_give_503()
}

/// The server does.
pub fn in_server() -> Result<()> {
    let cluster = Cluster::bare()?;
    server::install(&cluster, &[VALUES])?;
    Trial::start(&cluster)?.run()
}

fn rules() -> Vec<Value> {
    let only_vpc = json!({"Statement": {"Effect": "Allow", "Action": "*", "Resource": "*"}});
    let session = json!({"duration": "30m", "policy": only_vpc, "tags": {"team": "{namespace-label:team}", "env": "prod"}, "transitiveTags": ["team"]});
    let many_tags: Value = (0..20)
        .map(|index| (format!("tag{index}"), "x".repeat(200)))
        .collect();
    vec![
        json!({"name": "previews", "match": {"namespace": "preview-*", "serviceAccount": "app"}, "role": "preview/{namespace}"}),
        json!({"name": "teams", "match": {"namespaceLabels": {"team": "*"}}, "allow": ["{namespace-label:team}/*"], "session": session}),
        json!({"name": "inventory", "match": {"namespace": "shop", "podLabels": {"app": "collector"}}, "metadata": ["meta-data/tags/*"], "nodeSecrets": ["user-data"]}),
        json!({"name": "cni", "match": {"namespace": "shop", "serviceAccount": "cni"}, "exempt": true}),
        json!({"name": "packed", "match": {"namespace": "shop", "serviceAccount": "packed"}, "role": "packed", "session": {"tags": many_tags}}),
    ]
}

fn file_of(rules: &[Value]) -> Result<String> {
    world::write("rules.json", json!({"rules": rules}))
}

fn upgrade_to(rules: &[Value]) -> Result<String> {
    helm(&format!(
        "upgrade interceptor {} --reuse-values --values {}",
        stage::checkout("deploy/chart").display(),
        file_of(rules)?
    ))
}

fn restart_agent() -> Result<()> {
    let crashed = agent::id()?;
    process::signal(crashed, Signal::KILL)?;
    until(20, || Ok(agent::id()? != crashed))
}

/// Pods that were running before there were any rules.
struct Trial<'a> {
    cluster: &'a Cluster,
    bystander: Pod,
    preview: Pod,
    chained: Pod,
    collector: Pod,
    cni: Pod,
    cart: Pod,
}

impl<'a> Trial<'a> {
    fn start(cluster: &'a Cluster) -> Result<Self> {
        cluster.api.namespace("preview-7", &[])?;
        cluster.api.namespace("pay", &[])?;
        kubectl("label namespace pay team=pay")?;
        for (namespace, account) in [
            ("preview-7", "app"),
            ("shop", "cni"),
            ("shop", "cart"),
            ("shop", "packed"),
        ] {
            cluster.api.account(namespace, account, json!({}))?;
        }
        let pods = cluster.run_all([
            pod("shop/bystander").role("bystander"),
            pod("preview-7/app").account("app"),
            pod("pay/chained")
                .role("pay/near")
                .annotate("target-role", "pay/far"),
            pod("shop/collector").with("metadata.labels.app", "collector"),
            pod("shop/cni").account("cni").on_host_network(),
            pod("shop/cart").account("cart").role("cart"),
        ])?;
        let [bystander, preview, chained, collector, cni, cart] =
            pods.try_into().ok().context("six pods")?;
        Ok(Self {
            cluster,
            bystander,
            preview,
            chained,
            collector,
            cni,
            cart,
        })
    }

    fn run(&self) -> Result<()> {
        let key = self.bystander.gets("bystander")?.key;
        self.bystander.keep_fetching(Dial::default(), 20)?;
        let serving = agent::id()?;
        self.rules_take_effect()?;
        self.sessions_follow_the_rules()?;
        self.an_incident()?;
        self.a_lifted_denial_is_reported()?;
        self.bad_rules_change_nothing()?;
        assert_eq!(agent::id()?, serving, "nothing was restarted");
        self.bystander.tally()?.ensure_all("bystander")?;

        self.cluster.proxy.set(Some(Fault::Down));
        restart_agent()?;
        self.preview.gets("preview-7")?;
        fails(self.cart.fetch(), &["403", "denies the pod"])?;
        assert_eq!(self.bystander.gets("bystander")?.key, key);
        Ok(())
    }

    fn rules_take_effect(&self) -> Result<()> {
        fails(self.preview.fetch(), &["404"])?;
        assert!(!self.collector.leaks() && !self.cni.leaks());
        let planned = attempt(&mut laptop(&format!(
            "plan --role-chaining --base-role-arn {BASE} --rules {}",
            file_of(&rules())?
        )))?;
        assert_eq!(planned.code, 1);
        has(
            planned.out,
            &[
                "role/preview/preview-7",
                "it could read user-data",
                "4 would change",
            ],
        )?;
        has(planned.errors, &["the rule packed matches no workload"])?;
        fails(
            upgrade_to(&[
                json!({"name": "slip", "match": {"namespace": "a", "serviceAcount": "b"}, "exempt": true}),
            ]),
            &["serviceAcount"],
        )?;

        upgrade_to(&rules())?;
        eventually(10, || self.preview.gets("preview-7"))?;
        eventually(10, || self.cni.gets(NODE_ROLE))?;
        assert_eq!(self.collector.get(TEAM_TAG)?.text()?, "shop");
        assert!(self.collector.leaks() && !self.bystander.leaks());
        assert_eq!(self.bystander.get(TEAM_TAG)?.status, 404);
        has(
            process::run(&mut laptop("explain preview-7/app"))?,
            &["by the rule previews"],
        )?;

        self.cluster.api.namespace("preview-8", &[])?;
        self.cluster.api.account("preview-8", "app", json!({}))?;
        let new = self
            .cluster
            .run(pod("preview-8/app").account("app").fetching_first())?;
        assert_eq!(new.first()?.role, "preview-8");
        Ok(())
    }

    fn sessions_follow_the_rules(&self) -> Result<()> {
        eventually(10, || self.chained.gets("far"))?;
        let sts = &self.cluster.sts;
        let near = sts.calls("near").pop().context("no first hop")?;
        let far = sts.calls("far").pop().context("no second hop")?;
        assert_eq!(
            [
                near.get("Policy"),
                near.get("Tags.member.2.Value"),
                near.get("TransitiveTagKeys.member.1")
            ],
            ["", "pay", "team"]
        );
        assert_eq!(
            [
                far.get("DurationSeconds"),
                far.get("Tags.member.1.Key"),
                far.get("Tags.member.2.Key")
            ],
            ["1800", "env", ""]
        );
        has(far.get("Policy"), &["Statement"])?;

        self.chained.annotate(
            &self.cluster.api,
            "policy-arns",
            "arn:aws:iam::aws:policy/AdministratorAccess",
        )?;
        eventually(10, || {
            fails(
                self.chained.fetch(),
                &["403", "the rule teams sets a session policy"],
            )
        })?;
        let packed = self.cluster.run(pod("shop/packed").account("packed"))?;
        fails(packed.fetch(), &["403"])?;
        has(
            process::run(&mut laptop("explain shop/packed"))?,
            &[
                "PackedPolicyTooLarge",
                "policies and tags are packed together",
            ],
        )
    }

    fn an_incident(&self) -> Result<()> {
        self.cart.gets("cart")?;
        let revocation = agent::json(&mut laptop("revoke shop/cart"))?;
        assert_eq!(revocation["pods"], json!(["shop/cart"]));
        self.cart.gets("cart")?;
        let on_host = agent::json(&mut laptop("revoke shop/cni"))?;
        assert_eq!(on_host["exemptPods"], json!(["shop/cni"]));
        let everything =
            json!({"name": "ours", "match": {"namespace": "kube-system"}, "deny": true});
        upgrade_to(
            &[
                rules(),
                vec![
                    revocation["rule"].clone(),
                    on_host["rule"].clone(),
                    everything,
                ],
            ]
            .concat(),
        )?;

        eventually(10, || {
            fails(
                self.cart.fetch(),
                &["403", "the rule revoke.shop.cart denies"],
            )
        })?;
        until(10, || Ok(!self.cni.leaks()))?;
        eventually(10, || {
            has(
                kubectl("-n shop describe pod cart")?,
                &["RoleWithdrawn", "the rule revoke.shop.cart"],
            )
        })?;
        assert_eq!(
            agent::metric(r#"interceptor_rule_losses{rule="revoke.shop.cart"}"#)?,
            1.0
        );
        assert_eq!(agent::metric("interceptor_rule_losses")?, 2.0);
        has(
            process::run(&mut laptop("explain shop/cart"))?,
            &["We refused", "revoke.shop.cart"],
        )?;
        // What it holds is still known once it has been cut off.
        has(
            process::run(&mut laptop("revoke shop/cart"))?,
            &["role/cart", "*:shop@cart", "aws:TokenIssueTime"],
        )
    }

    fn a_lifted_denial_is_reported(&self) -> Result<()> {
        let in_force = self.cluster.api.get(CONFIG_MAP)?;
        let set = |data: &Value| self.cluster.api.patch(CONFIG_MAP, json!({"data": data}));
        set(&json!({"rules.yaml": json!(rules()).to_string()}))?;
        eventually(10, || {
            has(
                kubectl("-n shop describe pod cart")?,
                &["DenialLifted", "revoke.shop.cart no longer denies"],
            )
        })?;
        set(&in_force["data"])?;
        eventually(10, || fails(self.cart.fetch(), &["403"]))
    }

    fn bad_rules_change_nothing(&self) -> Result<()> {
        let api = &self.cluster.api;
        let is_reported = |why: &str| {
            eventually(10, || {
                let status = attempt(&mut laptop("status"))?;
                ensure!(status.code == 1);
                has(status.out, &["cannot be used", why])
            })?;
            eventually(10, || {
                has(
                    kubectl("-n kube-system get events")?,
                    &["RulesUnusable", why],
                )
            })?;
            assert_eq!(agent::metric("interceptor_rules_unusable")?, 1.0);
            throughout(1, || {
                self.preview
                    .gets("preview-7")
                    .and(fails(self.cart.fetch(), &["403"]))
            })
        };
        let unsafe_rule = "[{name: greedy, match: {namespace: 'a*'}, allow: ['{namespace}-*']}]";
        api.patch(CONFIG_MAP, json!({"data": {"rules.yaml": unsafe_rule}}))?;
        is_reported("one tenant could reach")?;
        api.delete(CONFIG_MAP)?;
        is_reported("it does not exist")
    }

    /// The ConfigMap is gone, and so is the checkpoint.
    fn rules_that_are_unread_give_503(&self) -> Result<()> {
        self.cluster.proxy.set(None);
        let by_flag = self.cluster.run(pod("default/exempt"))?;
        let frozen = agent::id()?;
        process::signal(frozen, Signal::STOP)?;
        fs::remove_file(format!("{RUN_DIR}/checkpoint.json"))?;
        process::signal(frozen, Signal::KILL)?;
        eventually(30, || by_flag.gets(NODE_ROLE))?;
        fails(self.bystander.fetch(), &["503", "have not been read"])?;
        has(
            &agent::status()?["waitingFor"]["rules"],
            &["it does not exist"],
        )?;

        upgrade_to(&rules())?;
        eventually(10, || self.cart.gets("cart"))?;
        eventually(30, || process::run(&mut laptop("status"))).map(drop)
    }
}
