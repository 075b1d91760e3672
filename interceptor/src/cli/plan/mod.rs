//! `plan`: what each workload gets today, beside what it would get.

mod compare;
mod manifests;
mod network_policies;
mod rule_change;
mod world;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use clap::FromArgMatches;

use self::{
    compare::{Today, compare},
    world::Side,
};
use super::{
    daemons::ClusterFlags,
    files::read_text,
    output::{BAD, NOTE, Output, PLAIN, paint, table},
    rule_books,
};
use crate::{
    compat::Profile,
    formats::report::PlannedWorkload,
    model::Base,
    policy::{AccessRules, Policy, RuleBook},
    settings::{PolicyFlags, arguments},
};

/// The end of `plan --help`.
pub const EXAMPLES: &str = "Examples:
  interceptor plan --profile kube2iam --base-role-arn arn:aws:iam::123456789012:role/ --namespace-restrictions
interceptor plan --from kiam -f manifests/ -o json
  interceptor plan --rules values.yaml";
/// A file of chart values has more in it than the rules, which have a limit of their own.
const LARGEST_RULES: u64 = 2 * 1024 * 1024;

#[derive(clap::Args)]
pub struct Flags {
    /// Read these manifests or folders instead of the cluster; - is standard input
    #[arg(short, long, value_name = "PATH")]
    filename: Vec<PathBuf>,
    /// Compare the access rules in force with these: a list of them, or chart values
    #[arg(long, value_name = "FILE")]
    rules: Option<PathBuf>,
    /// Count service accounts' roles, as the server does with webIdentity
    #[arg(long)]
    web_identity: bool,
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
            base: policy.base.or(discovered),
            web_identity: self.web_identity,
            ..policy
        })
    }
}

/// `typed` holds the flags before any profile was applied.
pub async fn run(flags: &Flags, typed: &[String]) -> Result<bool> {
    flags
        .policy
        .warnings()
        .iter()
        .for_each(|warning| super::output::warning(warning));
    let planned = flags.policy()?;
    if planned.base == Some(Base::unknown_account()) {
        super::output::warning(
            "with no --base-role-arn, the nodes' account is shown and compared as 000000000000",
        );
    }
    let proposed = flags.rules.as_deref().map(read_rules).transpose()?;
    let objects = match &flags.filename[..] {
        [] => manifests::of_cluster(flags.cluster.client().await?, flags.web_identity).await?,
        files => manifests::of_files(files)?,
    };
    let (book, in_force) = rule_books::among(&objects).unzip();
    let in_force = match in_force.transpose() {
        // The new rules may be their repair.
        Err(error) if proposed.is_some() => {
            super::output::warning(&format!("today's rules are taken as none: {error:#}"));
            Arc::default()
        }
        rules => Arc::new(rules?.unwrap_or_default()),
    };
    let book = book.unwrap_or_else(|| RuleBook {
        namespace: "kube-system".into(),
        name: "interceptor-rules".into(),
    });
    let policy = Policy {
        rule_book: Some(book),
        ..planned
    };
    let today = match (flags.from, flags.from.unwrap_or(flags.profile)) {
        (None, _) if proposed.is_some() => {
            Today::Interceptor(Side::new(policy.clone(), in_force.clone(), &objects)?)
        }
        (_, Profile::Default) => Today::Nothing,
        (_, tool) => Today::PreviousTool(
            tool,
            Side::new(policy_of(tool, typed)?, Arc::default(), &objects)?,
        ),
    };
    let planned = Side::new(policy, proposed.map_or(in_force, Arc::new), &objects)?;

    let workloads = world::workloads(&objects)?;
    ensure!(!workloads.is_empty(), "there is no workload to compare");
    let rows = compare(&objects, &workloads, &today, &planned)?;
    flags.output.show(&rows, |rows| text(rows));
    let idle_rules = rule_change::idle_rules(&workloads, &planned);
    idle_rules
        .iter()
        .for_each(|warning| super::output::warning(warning));
    Ok(idle_rules.is_empty()
        && rows
            .iter()
            .all(|row| !row.differs && row.warnings.is_empty()))
}

fn read_rules(file: &Path) -> Result<AccessRules> {
    let rules = read_text(file, LARGEST_RULES).and_then(|text| Ok(AccessRules::parse(&text)?));
    rules.with_context(|| format!("reading {}", file.display()))
}

/// How the previous tool decides, with the flags that were `typed`.
fn policy_of(tool: Profile, typed: &[String]) -> Result<Policy> {
    let command = super::command()
        .find_subcommand("plan")
        .cloned()
        .context("there is no plan command")?;
    let arguments = arguments::expand(&command, typed, tool, tool)?.arguments;
    let matches = command
        .no_binary_name(true)
        .try_get_matches_from(arguments)?;
    let mut flags = Flags::from_arg_matches(&matches)?;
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
            (false, true) => paint(NOTE, "the same role"),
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
