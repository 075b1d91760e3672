//! `plan`: what each workload gets today, beside what it would get.

use std::{collections::HashMap, net::IpAddr, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, ensure};
use clap::FromArgMatches;
use interceptor_ebpf::METADATA_V4;
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicyEgressRule};
use kube::core::{Selector, SelectorExt};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    daemons::ClusterFlags,
    manifests,
    output::{BAD, NOTE, Output, PLAIN, paint, table},
};
use crate::{
    cluster::{Bypass, Everything, Keep, Namespace, Object, Pod},
    compat::Profile,
    model::Base,
    policy::{Decision, Facts, NamespaceRules, Policy, Ruling},
    settings::{PolicyFlags, arguments},
};

pub const EXAMPLES: &str = "Examples:
  interceptor plan --profile kube2iam --base-role-arn arn:aws:iam::123456789012:role/ --namespace-restrictions
  interceptor plan --from kiam -f manifests/ -o json";

const NODE_ROLE: &str = "the node's role";
const NO_ROLE: &str = "none";

#[derive(clap::Args)]
pub struct Flags {
    /// Read these manifests or folders instead of the cluster; - is standard input
    #[arg(short, long, value_name = "PATH")]
    filename: Vec<PathBuf>,
    /// The profile that you would run
    #[arg(long, value_enum, default_value = "default")]
    profile: Profile,
    /// What runs today, whose flags are then accepted; default means nothing [default: --profile]
    #[arg(long, value_enum, value_name = "PROFILE")]
    from: Option<Profile>,
    /// A YAML or JSON file of these flags
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    cluster: ClusterFlags,
    #[command(flatten, next_help_heading = "Policy")]
    policy: PolicyFlags,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    namespace: String,
    workload: String,
    today: String,
    planned: String,
    differs: bool,
    /// Why the workload would be refused.
    reason: Option<String>,
    warnings: Vec<String>,
}

impl Flags {
    fn policy(&self) -> Result<Policy> {
        let policy = self.policy.as_given()?;
        if let Some(warning) = self.policy.replaced_base() {
            super::output::warning(&warning);
        }
        ensure!(
            !self.policy.discover_default_role,
            "plan is not on a node: give the node's role as --default-role"
        );
        let discovered = self.policy.discover_base_role_arn.then(Base::unknown_account);
        Ok(Policy { base: policy.base.or(discovered), ..policy })
    }
}

/// `typed` holds the flags before any profile was applied.
pub async fn run(flags: &Flags, typed: &[String]) -> Result<bool> {
    let planned = flags.policy()?;
    if planned.base == Some(Base::unknown_account()) {
        super::output::warning(
            "with no --base-role-arn, the nodes' account is shown and compared as 000000000000",
        );
    }
    let today = match flags.from.unwrap_or(flags.profile) {
        Profile::Default => None,
        tool => {
            let command =
                super::command().find_subcommand("plan").cloned().context("there is no plan command")?;
            let arguments = arguments::expand(&command, typed, tool, tool)?.arguments;
            let matches = command.no_binary_name(true).try_get_matches_from(arguments)?;
            Some((tool, Policy { exemptions: Vec::new(), ..Flags::from_arg_matches(&matches)?.policy()? }))
        }
    };
    let objects = match &flags.filename[..] {
        [] => manifests::of_cluster(flags.cluster.client().await?).await?,
        files => manifests::of_files(files)?,
    };
    let rows = compare(&objects, today.as_ref(), &planned)?;
    ensure!(!rows.is_empty(), "there is no workload to compare");
    flags.output.show(&rows, |rows| text(rows));
    Ok(rows.iter().all(|row| !row.differs && row.warnings.is_empty()))
}

fn compare(objects: &[Value], today: Option<&(Profile, Policy)>, planned: &Policy) -> Result<Vec<Row>> {
    let of_kind = |kind| objects.iter().filter(move |object| object["kind"] == kind);
    let namespaces = of_kind("Namespace").map(|object| read::<Namespace>(object, object));
    let namespaces: Vec<_> = namespaces.collect::<Result<_>>()?;
    // Each policy compiles them in its own way.
    let rules = || -> HashMap<_, _> {
        let of = |namespace: &Namespace| {
            (namespace.name.clone(), NamespaceRules::new(namespace.annotations.clone()))
        };
        namespaces.iter().map(of).collect()
    };
    let rules_today = rules();
    let namespaces = rules();
    let network_policies = of_kind("NetworkPolicy").map(|object| parse(object, object));
    let network_policies: Vec<NetworkPolicy> = network_policies.collect::<Result<_>>()?;
    let mut rows = Vec::new();
    for (object, template) in objects.iter().filter_map(|object| Some((object, manifests::template(object)?)))
    {
        let mut pod: Pod = read(template, object)?;
        pod.namespace = object["metadata"]["namespace"].as_str().unwrap_or("default").into();
        let facts = Facts { pod: &pod, namespace: namespaces.get(&pod.namespace), service_account: None };
        let (planned_role, reason) = role(planned, facts);
        let sandboxed = pod.bypasses.iter().any(|it| matches!(it, Bypass::Sandbox(_)));
        let planned_role = if sandboxed { NO_ROLE.into() } else { planned_role };
        let today = today.filter(|_| !pod.host_network).map_or(NODE_ROLE.into(), |(tool, policy)| {
            role_under(*tool, policy, Facts { namespace: rules_today.get(&pod.namespace), ..facts })
        });
        let mut warnings = warnings(object, facts, planned, &planned_role);
        warnings.extend(denying_policy(&network_policies, &pod).filter(|_| planned_role != NO_ROLE));
        let (differs, workload) = (today != planned_role, title(object));
        rows.push(Row {
            namespace: pod.namespace,
            workload,
            today,
            planned: planned_role,
            differs,
            reason,
            warnings,
        });
    }
    rows.sort_by_key(|row| {
        (!row.differs, row.warnings.is_empty(), row.namespace.clone(), row.workload.clone())
    });
    Ok(rows)
}

fn title(object: &Value) -> String {
    format!(
        "{}/{}",
        object["kind"].as_str().unwrap_or_default(),
        object["metadata"]["name"].as_str().unwrap_or_default()
    )
}

fn parse<T: DeserializeOwned>(part: &Value, of: &Value) -> Result<T> {
    T::deserialize(part).with_context(|| format!("reading {}", title(of)))
}

fn read<T: Object>(part: &Value, of: &Value) -> Result<T> {
    let everything: Keep = Arc::new(Everything);
    Ok(T::from_raw(parse(part, of)?, &everything))
}

fn role(policy: &Policy, facts: Facts) -> (String, Option<String>) {
    let one = |decision: &Decision| match decision {
        Decision::Granted(request) => (request.role().map(ToString::to_string).unwrap_or_default(), None),
        Decision::Exempt(_) => (NODE_ROLE.to_owned(), None),
        Decision::NoRole => (NO_ROLE.into(), None),
        Decision::Refused(refusal) => (NO_ROLE.into(), Some(refusal.to_string())),
    };
    match policy.rule(facts) {
        Ruling::Pod(decision) => one(&decision),
        Ruling::Containers(all) => {
            let each: Vec<_> =
                all.iter().map(|(name, decision)| format!("{name}: {}", one(decision).0)).collect();
            (each.join(", "), all.values().find_map(|decision| one(decision).1))
        }
    }
}

/// The previous tools read only the role annotation, and repair little in it.
fn role_under(tool: Profile, policy: &Policy, facts: Facts) -> String {
    let mut pod = facts.pod.clone();
    pod.annotations.retain(|key, _| *key == policy.role_key);
    let unusable = |role: &String| {
        role.trim() != role || role.starts_with(if tool == Profile::Kiam { "ARN:" } else { "/" })
    };
    if pod.annotations.values().any(unusable) {
        NO_ROLE.into()
    } else {
        role(policy, Facts { pod: &pod, ..facts }).0
    }
}

fn warnings(object: &Value, facts: Facts, policy: &Policy, planned: &str) -> Vec<String> {
    let (pod, mut warnings) = (facts.pod, Vec::new());
    if pod.host_network {
        warnings.push(match planned {
            NODE_ROLE => "it is on the host's network, and keeps the node's role".into(),
            _ => "it is on the host's network, and loses the node's role: exempt it if it needs that".into(),
        });
    }
    warnings.extend(pod.bypasses.iter().filter_map(|bypass| match bypass {
        Bypass::Sandbox(class) => Some(format!("the sandboxed runtime {class} would be blocked, not served")),
        _ => None,
    }));
    let keys = pod.annotations.keys().chain(facts.namespace.iter().flat_map(|it| it.annotations.keys()));
    warnings.extend(keys.filter_map(|key| {
        Some(format!("{key} looks like a misspelling of {}", policy.keys.misspelling(key)?))
    }));
    warnings.extend(policy.overridden_role(pod));
    let annotated = pod.annotations.contains_key(&policy.role_key);
    if !annotated && object["metadata"]["annotations"][&policy.role_key].is_string() {
        warnings.push(format!(
            "{} is on the {}, not on its pod template",
            policy.role_key,
            object["kind"].as_str().unwrap_or_default()
        ));
    }
    if annotated && facts.namespace.is_none() && policy.permissions.enforced {
        warnings.push(format!(
            "the namespace {} is not among the manifests, so its rules are unknown",
            pod.namespace
        ));
    }
    warnings
}

/// A served call never leaves the pod, so a NetworkPolicy no longer stops it.
fn denying_policy(policies: &[NetworkPolicy], pod: &Pod) -> Option<String> {
    let selecting = policies.iter().filter_map(|policy| {
        let spec = policy
            .spec
            .as_ref()
            .filter(|_| policy.metadata.namespace.as_deref().unwrap_or("default") == pod.namespace)?;
        let limits_egress =
            spec.policy_types.as_ref().map_or(spec.egress.is_some(), |it| it.iter().any(|it| it == "Egress"));
        let selector = Selector::try_from(spec.pod_selector.clone().unwrap_or_default()).ok()?;
        (limits_egress && selector.matches(&pod.labels)).then_some((policy.metadata.name.as_deref()?, spec))
    });
    let selecting: Vec<_> = selecting.filter(|_| !pod.host_network).collect();
    let allowed = selecting.iter().flat_map(|(_, spec)| spec.egress.iter().flatten()).any(reaches_metadata);
    let (name, _) = selecting.first().filter(|_| !allowed)?;
    Some(format!(
        "the NetworkPolicy {name} denies the metadata address, and would no longer stop the pod's calls"
    ))
}

fn reaches_metadata(rule: &NetworkPolicyEgressRule) -> bool {
    use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString::Int;
    let contains =
        |cidr: &String| cidr.parse::<ipnet::IpNet>().is_ok_and(|net| net.contains(&IpAddr::V4(METADATA_V4)));
    let (peers, ports) = (rule.to.as_deref().unwrap_or_default(), rule.ports.as_deref().unwrap_or_default());
    let mut blocks = peers.iter().filter_map(|peer| peer.ip_block.as_ref());
    let mut tcp = ports.iter().filter(|port| port.protocol.as_deref().is_none_or(|it| it == "TCP"));
    (peers.is_empty()
        || blocks.any(|block| contains(&block.cidr) && !block.except.iter().flatten().any(contains)))
        && (ports.is_empty()
            || tcp.any(|it| match it.port {
                Some(Int(first)) => (first..=it.end_port.unwrap_or(first)).contains(&80),
                ref named => named.is_none(),
            }))
}

fn text(rows: &[Row]) -> String {
    let cells = rows.iter().map(|row| {
        let planned =
            paint(if row.differs { BAD } else { PLAIN }, if row.differs { &row.planned } else { "the same" });
        [paint(PLAIN, &row.namespace), paint(PLAIN, &row.workload), paint(PLAIN, &row.today), planned]
    });
    let notes = rows.iter().flat_map(|row| {
        let notes = row.reason.iter().chain(&row.warnings);
        notes
            .map(|note| [paint(NOTE, format_args!("{}/{}", row.namespace, row.workload)), paint(PLAIN, note)])
    });
    let (differ, warn) = (
        rows.iter().filter(|it| it.differs).count(),
        rows.iter().filter(|it| !it.warnings.is_empty()).count(),
    );
    let summary = format!("{} workloads: {differ} would change, {warn} with warnings", rows.len());
    let parts = [
        table(Some(["NAMESPACE", "WORKLOAD", "TODAY", "WITH INTERCEPTOR"]), cells),
        table(None, notes),
        summary,
    ];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}
