//! The flags that the chart makes of its values. The scenario `plan-values` holds this to Helm's own output.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::Values;
use crate::{cli::daemon_flags::DaemonFlags, policy::RulesConfigMap};

/// Each flag with its value's place. One that is empty or false is left out.
type Table = [(&'static str, &'static str)];

const OF_BOTH: &Table = &[
    ("profile", "/profile"),
    ("platform", "/platform"),
    ("base-role-arn", "/baseRoleArn"),
    ("default-role", "/defaultRole"),
    ("cluster-name", "/clusterName"),
    ("session-duration", "/session/duration"),
    ("session-name", "/session/name"),
    ("session-tags", "/session/tags"),
    ("source-identity", "/session/sourceIdentity"),
    ("session-policies", "/session/policies"),
    ("role-chaining", "/roleChaining"),
    ("container-roles", "/containerRoles"),
    ("off-ec2", "/offEc2"),
    ("region", "/sts/region"),
    ("sts-endpoint", "/sts/endpoint"),
    ("sts-proxy", "/sts/proxy"),
    ("api-server", "/apiServer"),
    ("watch-period", "/watchPeriod"),
    ("log-level", "/log/level"),
    ("log-format", "/log/format"),
];
const OF_AGENT: &Table = &[
    ("listener-port", "/listenerPort"),
    ("audit", "/audit"),
    ("takeover-label", "/takeoverLabel"),
    ("startup-taint", "/startupTaint"),
    ("startup-spread", "/startupSpread"),
    ("web-identity", "/server/webIdentity"),
];
const OF_SERVER: &Table = &[
    ("web-identity", "/server/webIdentity"),
    ("assume-role-arn", "/server/assumeRoleArn"),
];

/// One entry of `exempt`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Exempt {
    #[serde(default)]
    r#static: bool,
    namespace: Option<String>,
    service_account: Option<String>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
}

impl Values {
    /// For the release that has these `rules`. Fails where the chart would.
    pub fn flags(&self, rules: &RulesConfigMap) -> Result<DaemonFlags> {
        let has_server = self.switch("/server/enabled") == Some(true);
        ensure!(
            self.switch("/detach") != Some(true),
            "detach: true clears every node, and every pod then has the node's role"
        );
        ensure!(
            has_server || self.switch("/server/webIdentity") != Some(true),
            "server.webIdentity needs server.enabled"
        );
        ensure!(
            self.switch("/offEc2") != Some(true) || !self.text("/sts/region").is_empty(),
            "offEc2 needs sts.region"
        );
        let sources = ["secret", "file", "webIdentityRoleArn"].iter();
        let given =
            sources.filter(|source| !self.text(&format!("/credentials/{source}")).is_empty());
        ensure!(
            given.count() <= 1,
            "credentials: give one of secret, file and webIdentityRoleArn"
        );
        let release = format!("{}/{}", rules.namespace, rules.release());
        Ok(DaemonFlags {
            agent: self.of_agent(rules, has_server)?,
            server: has_server.then(|| self.of_server(&release)),
            dialect: None,
        })
    }

    fn of_agent(&self, rules: &RulesConfigMap, has_server: bool) -> Result<Vec<String>> {
        let (namespace, name) = (&rules.namespace, rules.release());
        let mut flags = self.by(OF_AGENT);
        flags.push(format!("--metrics-address=:{}", self.text("/metrics/port")));
        let tokens = self.switch("/requireImdsv2");
        flags.extend(tokens.map(|is_required| format!("--require-imdsv2={is_required}")));
        flags.extend(self.if_off("/wire", "--wire=off"));
        for entry in self.both("exempt") {
            flags.push(exemption(entry).context("exempt has an entry that is not valid")?);
        }
        flags.extend(self.of_both());
        flags.extend(self.if_off("/podExplain", "--pod-explain=false"));
        flags.extend(has_server.then(|| format!("--server-directory={namespace}/{name}-server")));
        flags.push(format!(
            "--exempt=namespace={namespace},service-account={name}-server"
        ));
        Ok(flags)
    }

    fn of_server(&self, release: &str) -> Vec<String> {
        let mut flags = vec![
            format!("--listen=:{}", self.text("/server/port")),
            format!("--server-directory={release}-server"),
            format!("--agent-service-account={release}"),
        ];
        flags.extend(self.by(OF_SERVER));
        flags.extend(self.of_both());
        flags.push(format!(
            "--metrics-address=:{}",
            self.text("/server/metricsPort")
        ));
        if !self.text("/server/tlsSecret").is_empty() {
            flags.push("--tls-cert=/etc/interceptor/tls.crt".into());
            flags.push("--tls-key=/etc/interceptor/tls.key".into());
        }
        flags.extend(extra_args(&self.0["server"]["extraArgs"]));
        flags
    }

    fn of_both(&self) -> Vec<String> {
        let mut flags = self.by(OF_BOTH);
        flags.extend(self.follow_other_sources().then(|| "--rule-sources".into()));
        flags.extend(self.if_off("/namespaceAnnotations", "--namespace-annotations=false"));
        flags.extend(extra_args(&self.0["extraArgs"]));
        flags
    }

    fn by(&self, table: &Table) -> Vec<String> {
        let flag = |(name, place): &(&str, &str)| {
            let value = self
                .0
                .pointer(place)
                .filter(|value| **value != false)
                .map(text)?;
            (!value.is_empty()).then(|| format!("--{name}={value}"))
        };
        table.iter().filter_map(flag).collect()
    }

    fn text(&self, place: &str) -> String {
        self.0.pointer(place).map(text).unwrap_or_default()
    }

    fn if_off(&self, place: &str, flag: &str) -> Option<String> {
        (self.switch(place) == Some(false)).then(|| flag.into())
    }

    fn switch(&self, place: &str) -> Option<bool> {
        self.0.pointer(place)?.as_bool()
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(text)).join(","),
        other => other.to_string(),
    }
}

fn exemption(entry: &Value) -> Result<String> {
    let is_empty = |value: &Value| ["", "{}"].contains(&text(value).as_str());
    let mut fields = entry.as_object().into_iter().flatten();
    if let Some((field, _)) = fields.find(|(_, value)| is_empty(value)) {
        bail!("{field} is empty, which would mean all");
    }
    let entry = Exempt::deserialize(entry)?;
    let labels = entry.labels.iter();
    let terms: Vec<_> = (entry.r#static.then(|| "static".to_owned()).into_iter())
        .chain(entry.namespace.map(|name| format!("namespace={name}")))
        .chain(
            entry
                .service_account
                .map(|name| format!("service-account={name}")),
        )
        .chain(labels.map(|(key, value)| format!("label:{key}={value}")))
        .collect();
    ensure!(
        !terms.concat().contains(','),
        "it names one namespace and one account, so it holds no comma"
    );
    Ok(format!("--exempt={}", terms.join(",")))
}

/// A list of flags, or a map as in kube2iam's chart.
fn extra_args(given: &Value) -> Vec<String> {
    let flag = |name: &str, value: &Value| match text(value).as_str() {
        "" => format!("--{name}"),
        value => format!("--{name}={value}"),
    };
    let flags_of = |(name, value): (&String, &Value)| match value {
        Value::Array(values) => values.iter().map(|value| flag(name, value)).collect(),
        value => vec![flag(name, value)],
    };
    match given {
        Value::Object(by_name) => BTreeMap::from_iter(by_name)
            .into_iter()
            .flat_map(flags_of)
            .collect(),
        Value::Array(flags) => flags.iter().map(text).collect(),
        _ => Vec::new(),
    }
}
