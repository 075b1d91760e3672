//! Reads kube2iam's or kiam's flags from its own manifests, and says them as chart values.

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use serde_json::{Value, json};

use crate::{
    cli::objects::title,
    compat::{Profile, Translation},
};

/// The chart sets these itself, or they would move its own ports. A token must not be printed.
const NOT_CARRIED_OVER: [&str; 5] = ["node", "host-ip", "host", "bind", "api-token"];
/// The variables that we read, or that the chart sets itself.
const KNOWN_VARIABLES: [&str; 4] = ["AWS_REGION", "AWS_DEFAULT_REGION", "HOST_IP", "NODE_NAME"];
/// Beside kiam's server on the host's network, ours needs another port.
const SERVER_PORT: u16 = 9611;

/// One DaemonSet or Deployment of the tool.
pub struct Part {
    pub tool: Profile,
    /// Each as `--name` or `--name=value`.
    pub flags: Vec<String>,
    is_server: bool,
    pod: Value,
    region: Option<String>,
    /// The names of those that may change how it reaches STS.
    other_variables: Vec<String>,
}

impl Part {
    /// Fails unless one of its containers runs either tool.
    pub fn of(object: &Value) -> Result<Self> {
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

/// The values for an installation in standby beside these parts, as YAML.
pub fn chart_values(parts: &[Part]) -> Result<String> {
    let tool = parts
        .first()
        .context("--print-values needs --flags-from")?
        .tool;
    let profile = tool
        .to_possible_value()
        .context("the profile has no name")?;
    let mut values = json!({"profile": profile.get_name(), "takeoverLabel": "interceptor"});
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
            let [nodes, tolerations] = [("nodeSelector", json!({})), ("tolerations", json!([]))]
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
    values["extraArgs"] = json!(extra_args);
    Ok(remarks + serde_saphyr::to_string(&values)?.trim_end())
}
