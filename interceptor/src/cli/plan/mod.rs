//! `plan`: what each workload gets today, beside what it would get.

mod compare;

mod network_policies;
mod previous_tool;
mod rule_change;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::FromArgMatches;
use serde_json::Value;

use self::{
    compare::{Today, compare},
    previous_tool::Part,
};
use super::{
    files::read_text,
    objects::{Origin, OriginFlags, Side, workloads},
    output::{BAD, NOTE, Output, PLAIN, paint, table},
};
use crate::{
    compat::Profile,
    formats::report::PlannedWorkload,
    model::Base,
    policy::{AccessRules, Policy, RulesInForce},
    settings::{Namespaced, PolicyFlags, arguments},
};

/// The end of `plan --help`.
pub const EXAMPLES: &str = "Examples:
  interceptor plan --profile kube2iam --base-role-arn arn:aws:iam::123456789012:role/ --namespace-restrictions
  interceptor plan --flags-from kube-system/kube2iam --print-values
  interceptor plan --from kiam -f manifests/ -o json
  interceptor plan --rules values.yaml";
/// A file of chart values has more in it than the rules, which have a limit of their own.
const LARGEST_RULES: u64 = 2 * 1024 * 1024;

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    origin: OriginFlags,
    /// Take the profile and the flags from this DaemonSet or Deployment of kube2iam or kiam
    #[arg(long, value_name = "NAMESPACE/NAME")]
    flags_from: Vec<Namespaced>,
    /// Print the chart values for those flags, and compare nothing
    #[arg(long, requires = "flags_from")]
    print_values: bool,
    /// Compare the access rules in force with these: a list of them, or chart values
    #[arg(long, value_name = "FILE")]
    rules: Option<PathBuf>,
    /// Count service accounts' roles, as the server does with webIdentity
    #[arg(long)]
    web_identity: bool,
    /// The profile that you would run
    #[arg(long, value_enum, default_value = "default")]
    profile: Profile,
    /// The profile that you run today, whose flags are then accepted; default means nothing [default: the tool of --profile]
    #[arg(long, value_enum, value_name = "PROFILE")]
    from: Option<Profile>,
    /// A YAML or JSON file of these flags
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    output: Output,

    #[command(flatten, next_help_heading = "Policy")]
    policy: PolicyFlags,
}

impl Flags {
    fn policy(&self) -> Result<Policy> {
        let policy = self.policy.as_given()?;
        ensure!(
            !self.policy.discover_default_role,
            "plan is not on a node: give the node's role as --default-role"
        );
        let discovered = self
            .policy
            .discover_base_role_arn
            .then(Base::unknown_account);
        Ok(Policy {
            given_base: policy.given_base.or(discovered),
            web_identity: self.web_identity,
            ..policy
        })
    }
}

/// `typed` holds the flags before any profile was applied.
pub async fn run(flags: &Flags, typed: &[String]) -> Result<bool> {
    let source = flags.origin.open().await?;
    let mut parts = Vec::new();
    for named in &flags.flags_from {
        parts.push(Part::of(&controller(&source, named).await?)?);
    }
    let Some(tool) = parts.first().map(|part| part.tool) else {
        return compare_by(flags, typed, source).await;
    };

    let theirs: Vec<_> = parts.iter().flat_map(|part| part.flags.clone()).collect();
    arguments::quoted_values(&theirs)
        .iter()
        .for_each(|warning| super::output::warning(warning));
    let profile = arguments::profile(typed, "--profile").unwrap_or(tool);
    let typed = [&theirs, typed].concat();
    let with_theirs = Flags {
        profile,
        from: (profile != tool).then_some(tool),
        ..parsed(&typed, profile, tool)?
    };
    if flags.print_values {
        super::output::print(previous_tool::chart_values(&parts)?);
        return Ok(true);
    }
    compare_by(&with_theirs, &typed, source).await
}

/// A DaemonSet, or else a Deployment.
async fn controller(origin: &Origin, Namespaced { namespace, name }: &Namespaced) -> Result<Value> {
    let found = match origin {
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
    };
    found.with_context(|| format!("reading the flags of {namespace}/{name}"))
}

async fn compare_by(flags: &Flags, typed: &[String], source: Origin) -> Result<bool> {
    flags
        .policy
        .warnings()
        .iter()
        .for_each(|warning| super::output::warning(warning));
    let planned = flags.policy()?;
    if planned.base() == Some(&Base::unknown_account()) {
        super::output::warning(
            "with no --base-role-arn, the nodes' account is shown and compared as 000000000000",
        );
    }
    let proposed = flags.rules.as_deref().map(read_rules).transpose()?;
    let sources = source
        .rule_sources(source.release().await?.as_ref())
        .await?;
    let objects = source
        .objects(&planned.role_key, flags.web_identity)
        .await?;
    let (in_force, mut faults) = sources.applied_to(&RulesInForce::default());
    let policy = Policy {
        rules_config_map: Some(sources.chart.clone()),
        ..planned
    };
    let mut rules = in_force.clone();
    if let Some(text) = &proposed {
        // The new rules may be their repair.
        for error in faults {
            super::output::warning(&format!("today's rules are taken as none: {error:#}"));
        }
        (rules, faults) = sources.with_charts(text.clone()).applied_to(&in_force);
    }
    faults.into_iter().try_for_each(Err)?;
    let today = match (flags.from, flags.from.unwrap_or(flags.profile)) {
        (None, _) if proposed.is_some() => {
            Today::OtherRules(Side::new(policy.clone(), in_force.clone(), &objects)?)
        }
        (_, Profile::Default) => Today::Nothing,
        (_, profile) if profile != flags.profile => {
            // The account is the same under any profile.
            let other = parsed(typed, profile, profile)?.policy()?;
            let other = Policy {
                given_base: other.given_base.or(policy.given_base.clone()),
                rules_config_map: policy.rules_config_map.clone(),
                ..other
            };
            Today::OtherProfile(Side::new(other, in_force.clone(), &objects)?)
        }
        (_, tool) => Today::PreviousTool(
            tool,
            Side::new(
                policy_of(tool, typed)?,
                RulesInForce::none().clone(),
                &objects,
            )?,
        ),
    };
    let planned = Side::new(policy, rules, &objects)?;

    let workloads = workloads::among(&objects, &planned.policy.role_key)?;
    ensure!(!workloads.is_empty(), "there is no workload to compare");
    let rows = compare(&objects, &workloads, &today, &planned)?;
    flags.output.show(&rows, |rows| text(rows));
    let mut of_rules = rule_change::idle_rules(&workloads, &planned);
    let too_wide = planned
        .rules
        .all()
        .filter(|rule| rule.allows_any_role_everywhere());
    of_rules
        .extend(too_wide.map(|rule| format!("{} lets every namespace name any role", rule.name)));
    of_rules
        .iter()
        .for_each(|warning| super::output::warning(warning));
    Ok(of_rules.is_empty()
        && arguments::quoted_values(typed).is_empty()
        && rows
            .iter()
            .all(|row| !row.differs && row.warnings.is_empty()))
}

fn read_rules(file: &Path) -> Result<String> {
    let rules = read_text(file, LARGEST_RULES).and_then(|text| Ok(AccessRules::parse(&text)?.text));
    rules.with_context(|| format!("reading {}", file.display()))
}

/// These flags, with the `defaults` of one profile and the words of `dialect`.
fn parsed(typed: &[String], defaults: Profile, dialect: Profile) -> Result<Flags> {
    let command = super::command()
        .find_subcommand("plan")
        .cloned()
        .context("there is no plan command")?;
    let arguments = arguments::expand(&command, typed, defaults, dialect)?.arguments;
    let matches = super::parse(
        command.clone().no_binary_name(true),
        arguments,
        &command,
        dialect,
    )?;
    Ok(Flags::from_arg_matches(&matches)?)
}

/// How the previous tool decides, with the flags that were `typed`.
fn policy_of(tool: Profile, typed: &[String]) -> Result<Policy> {
    let mut flags = parsed(typed, tool, tool)?;
    // These are ours alone.
    flags.policy.exempt.clear();
    flags.policy.platform = None;
    flags.policy.namespace_annotations = true;
    flags.web_identity = false;
    flags.policy()
}

fn text(rows: &[PlannedWorkload]) -> String {
    let cells = rows.iter().map(|row| {
        let planned = match (row.today != row.planned, row.differs) {
            (true, _) => paint(BAD, &row.planned),
            (false, true) => paint(NOTE, "the same, but see below"),
            (false, false) => paint(PLAIN, "the same"),
        };
        [
            paint(PLAIN, &row.namespace),
            paint(PLAIN, &row.workload),
            paint(PLAIN, &row.today),
            planned,
        ]
    });
    let notes = rows.iter().flat_map(|row| {
        let rules = (row.differs && !row.rules.is_empty())
            .then(|| format!("it matches the rules {}", row.rules.join(", ")));
        let notes = rules.into_iter().chain(
            row.reason
                .iter()
                .chain(&row.changes)
                .chain(&row.warnings)
                .cloned(),
        );
        notes.map(|note| {
            [
                paint(NOTE, format_args!("{}/{}", row.namespace, row.workload)),
                paint(PLAIN, note),
            ]
        })
    });
    let differ = rows.iter().filter(|row| row.differs).count();
    let warn = rows.iter().filter(|row| !row.warnings.is_empty()).count();
    let summary = format!(
        "{} workloads: {differ} would change, {warn} with warnings",
        rows.len()
    );
    let parts = [
        table(
            Some(["NAMESPACE", "WORKLOAD", "TODAY", "WITH INTERCEPTOR"]),
            cells,
        ),
        table(None, notes),
        summary,
    ];
    parts
        .into_iter()
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join("\n\n")
}
