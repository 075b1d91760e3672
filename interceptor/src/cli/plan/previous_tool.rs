//! Reads kube2iam's or kiam's flags from its own manifests, and says them as chart values.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::{
    cli::{
        daemon_flags::DaemonFlags,
        objects::{Origin, namespace_of, title, workloads::Workload},
        output,
    },
    compat::{self, Profile, Translation},
    settings::{Namespaced, arguments},
};

/// The chart sets these itself, or they would move its own ports. A token must not be printed.
const NOT_CARRIED_OVER: [&str; 5] = ["node", "host-ip", "host", "bind", "api-token"];
/// The variables that we read, or that the chart sets itself.
const KNOWN_VARIABLES: [&str; 4] = ["AWS_REGION", "AWS_DEFAULT_REGION", "HOST_IP", "NODE_NAME"];
/// Beside kiam's server on the host's network, ours needs another port.
const SERVER_PORT: u16 = 9611;

/// One installation of kube2iam or kiam.
pub struct PreviousTool {
    pub tool: Profile,
    parts: Vec<Part>,
}

/// One DaemonSet or Deployment of the tool.
struct Part {
    name: Namespaced,
    tool: Profile,
    /// Each as `--name` or `--name=value`.
    flags: Vec<String>,
    is_server: bool,
    pod: Value,
    region: Option<String>,
    /// The names of those that may change how it reaches STS.
    other_variables: Vec<String>,
}

impl PreviousTool {
    /// `None` if none is named. Fails if two are named that decide in different ways.
    pub async fn read(origin: &Origin, names: &[Namespaced]) -> Result<Option<Self>> {
        let mut parts = Vec::<Part>::new();
        for name in names {
            let object = controller(origin, name).await;
            let part = Part::of(&object.with_context(|| {
                format!("reading the flags of {}/{}", name.namespace, name.name)
            })?)?;
            parts
                .iter()
                .try_for_each(|earlier| earlier.agrees_with(&part))?;
            parts.push(part);
        }
        if parts.iter().any(|part| part.tool == Profile::Kiam)
            && !parts.iter().any(|part| part.is_server)
        {
            output::warning(
                "kiam's server has the flags that decide roles: name it too, with a second --flags-from",
            );
        }
        Ok(parts
            .first()
            .map(|part| part.tool)
            .map(|tool| Self { tool, parts }))
    }

    /// As they stand in its manifests.
    pub fn flags(&self) -> Vec<String> {
        self.parts
            .iter()
            .flat_map(|part| part.flags.clone())
            .collect()
    }

    /// The flags that [`Self::chart_values`] would give us.
    pub fn as_ours(&self) -> DaemonFlags {
        let exemption = |(namespace, account)| {
            format!("--exempt=namespace={namespace},service-account={account}")
        };
        let exemptions = self.server_accounts().map(exemption).collect();
        DaemonFlags {
            agent: [vec![self.tool.as_flag()], self.flags(), exemptions].concat(),
            server: None,
            dialect: Some(self.tool),
        }
    }

    /// kiam's server must keep its node's role for as long as it serves any node.
    fn server_accounts(&self) -> impl Iterator<Item = (&str, &str)> {
        let servers = self
            .parts
            .iter()
            .filter(|part| part.is_server && part.pod["hostNetwork"] != true);
        let accounts = servers.filter_map(|part| {
            Some((
                part.name.namespace.as_str(),
                part.pod["serviceAccountName"].as_str()?,
            ))
        });
        accounts.filter(|(_, account)| *account != "default")
    }

    /// The values for an installation in standby beside it, as YAML, with the flags that were `typed` too.
    pub fn chart_values(&self, typed: &[String]) -> Result<String> {
        let Self { tool, parts } = self;
        ensure!(
            arguments::profile(typed, "--profile").is_none_or(|profile| profile == *tool),
            "the values keep the profile {}, which reads these flags: leave --profile out",
            tool.name()
        );
        self.as_ours().with(typed).read()?;
        let mut values = json!({"profile": tool.name(), "takeoverLabel": "interceptor"});
        let mut extra_args = Vec::new();
        let mut remarks = String::new();
        for part in parts {
            if let Some(region) = &part.region {
                values["sts"]["region"] = json!(region);
            }
            for name in &part.other_variables {
                remarks += &format!(
                    "# The variable {name:?} is left out: if it matters for STS, see sts and extraEnv.\n"
                );
            }
            if let Some(nodes) = part.pod.get("nodeSelector").filter(|_| !part.is_server) {
                remarks += &format!(
                    "# The old agent runs only on the nodes {nodes}, and ours on all: see nodeSelector.\n"
                );
            }
            if part.is_server {
                let [nodes, tolerations] =
                    [("nodeSelector", json!({})), ("tolerations", json!([]))]
                        .map(|(field, none)| part.pod.get(field).cloned().unwrap_or(none));
                values["server"] = json!({"enabled": true, "hostNetwork": true, "port": SERVER_PORT, "nodeSelector": nodes, "tolerations": tolerations});
            }
            for flag in &part.flags {
                match (
                    tool.translate(flag, &mut std::iter::empty())?,
                    flag.strip_prefix("--assume-role-arn="),
                ) {
                    (Some(Translation::Obsolete { name, why }), _) => {
                        remarks += &format!("# --{name} is left out: {why}.\n")
                    }
                    (_, Some(role)) if part.is_server => {
                        values["server"]["assumeRoleArn"] = json!(role)
                    }
                    _ if extra_args.contains(flag) => {}
                    _ => extra_args.push(flag.clone()),
                }
            }
        }
        extra_args.extend(joined(&Vec::from_iter(typed.iter().map(String::as_str))));
        values["extraArgs"] = json!(extra_args);
        let exempt =
            |(namespace, account)| json!({"namespace": namespace, "serviceAccount": account});
        let exempt: Vec<_> = self.server_accounts().map(exempt).collect();
        if !exempt.is_empty() {
            values["exempt"] = exempt.into();
        }
        Ok(remarks + serde_saphyr::to_string(&values)?.trim_end())
    }
}

/// Whether it runs kiam's server.
pub fn is_kiam_server(Workload { object, pod, .. }: &Workload) -> bool {
    compat::is_kiam_server(&pod.service_account)
        || Part::of(object).is_ok_and(|part| part.is_server)
}

/// A DaemonSet, or else a Deployment.
async fn controller(origin: &Origin, Namespaced { namespace, name }: &Namespaced) -> Result<Value> {
    match origin {
        Origin::Cluster(cluster) => {
            let get = async |plural: &str| {
                cluster
                    .get(&format!(
                        "/apis/apps/v1/namespaces/{namespace}/{plural}/{name}"
                    ))
                    .await
            };
            match get("daemonsets").await {
                Err(error) => get("deployments").await.map_err(|_| error),
                found => found,
            }
        }
        Origin::Files(objects) => {
            let is_meant = |object: &&Value| {
                object["spec"]["template"].is_object()
                    && object["metadata"]["name"] == *name
                    && object["metadata"]["namespace"] == *namespace
            };
            objects
                .iter()
                .find(is_meant)
                .cloned()
                .context("it is not among the manifests")
        }
    }
}

impl Part {
    /// Two of one kind, as for two groups of nodes, can become one release only if they decide alike.
    fn agrees_with(&self, other: &Self) -> Result<()> {
        let names = format!("{} and {}", self.name.name, other.name.name);
        ensure!(
            self.tool == other.tool,
            "{names} run different tools: plan each by itself"
        );
        let [own, theirs] = [self, other].map(Self::flags_that_apply);
        let differing = Vec::from_iter(own.symmetric_difference(&theirs).copied());
        ensure!(
            self.is_server != other.is_server || differing.is_empty(),
            "{names} differ in {}: plan each by itself, and give each group of nodes a release of its own",
            differing.join(" ")
        );
        Ok(())
    }

    fn flags_that_apply(&self) -> BTreeSet<&str> {
        let is_obsolete = |flag| {
            matches!(
                self.tool.translate(flag, &mut std::iter::empty()),
                Ok(Some(Translation::Obsolete { .. }))
            )
        };
        self.flags
            .iter()
            .map(String::as_str)
            .filter(|flag| !is_obsolete(flag))
            .collect()
    }

    /// Fails unless one of its containers runs either tool.
    fn of(object: &Value) -> Result<Self> {
        let pod = &object["spec"]["template"]["spec"];
        let tool_of = |container: &Value| {
            let program = format!("{} {}", container["image"], container["command"]);
            [("kube2iam", Profile::Kube2iam), ("kiam", Profile::Kiam)]
                .into_iter()
                .find(|(name, _)| program.contains(name))
        };
        let mut containers = pod["containers"].as_array().into_iter().flatten();
        let found = containers.find_map(|container| Some((container, tool_of(container)?.1)));
        let (container, tool) =
            found.with_context(|| format!("{} runs neither kube2iam nor kiam", title(object)))?;
        let variable = |name: &str| {
            let variable = container["env"]
                .as_array()?
                .iter()
                .find(|variable| variable["name"] == name)?;
            variable["value"].as_str().map(String::from)
        };
        let words = ["command", "args"]
            .iter()
            .flat_map(|field| container[field].as_array().into_iter().flatten());
        let words: Vec<_> = words.filter_map(Value::as_str).collect();
        if words.contains(&"-c") {
            bail!(
                "{} starts the tool from a shell script: give its flags on the command line",
                title(object)
            );
        }
        let flags = joined(&words)
            .into_iter()
            .filter(|flag| !NOT_CARRIED_OVER.contains(&name_of(flag)));
        let mut flags: Vec<_> = flags
            .map(|flag| expanded(&flag, variable))
            .collect::<Result<_>>()?;
        let image = container["image"].as_str().unwrap_or_default();
        if tool == Profile::Kiam && image.contains(":v3") {
            flags.push("--permitted-format=kiam-v3".into());
        }
        let variables = container["env"].as_array().into_iter().flatten();
        let other_variables = variables
            .filter_map(|variable| variable["name"].as_str())
            .filter(|name| {
                !KNOWN_VARIABLES.contains(name) && !words.concat().contains(&format!("$({name})"))
            });
        Ok(Self {
            name: Namespaced {
                namespace: namespace_of(object),
                name: object["metadata"]["name"]
                    .as_str()
                    .unwrap_or_default()
                    .into(),
            },
            tool,
            flags,
            other_variables: other_variables.map(Into::into).collect(),
            is_server: words
                .iter()
                .any(|word| ["server", "/server"].contains(word)),
            pod: pod.clone(),
            region: variable("AWS_REGION").or(variable("AWS_DEFAULT_REGION")),
        })
    }
}

/// The flags, each with the value that follows it as a word of its own.
fn joined(words: &[&str]) -> Vec<String> {
    let mut flags = Vec::<String>::new();
    for word in words {
        match flags.last_mut() {
            _ if word.starts_with("--") => flags.push((*word).into()),
            Some(flag) if !flag.contains('=') => *flag += &format!("={word}"),
            _ => {}
        }
    }
    flags
}

fn name_of(flag: &str) -> &str {
    flag.trim_start_matches('-')
        .split('=')
        .next()
        .unwrap_or_default()
}

/// With each `$(NAME)` replaced, as the kubelet does it.
fn expanded(flag: &str, variable: impl Fn(&str) -> Option<String>) -> Result<String> {
    let mut parts = flag.split("$(");
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (name, rest) = part.split_once(')').unwrap_or((part, ""));
        let value = variable(name).with_context(|| {
            format!("--{} needs the variable {name}, which the manifest does not hold: give the flags on the command line", name_of(flag))
        })?;
        text += &(value + rest);
    }
    Ok(text)
}
