//! `plan`: what each workload gets today, beside what it would get.

mod compare;
mod manifests;
mod network_policies;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::FromArgMatches;

use self::compare::compare;
use super::{
    daemons::ClusterFlags,
    output::{BAD, NOTE, Output, PLAIN, paint, table},
};
use crate::{
    compat::Profile,
    formats::report::PlannedWorkload,
    model::Base,
    policy::Policy,
    settings::{PolicyFlags, arguments},
};

/// The end of `plan --help`.
pub const EXAMPLES: &str = "Examples:
  interceptor plan --profile kube2iam --base-role-arn arn:aws:iam::123456789012:role/ --namespace-restrictions
  interceptor plan --from kiam -f manifests/ -o json";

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
    let today = match flags.from.unwrap_or(flags.profile) {
        Profile::Default => None,
        tool => {
            let command = super::command()
                .find_subcommand("plan")
                .cloned()
                .context("there is no plan command")?;
            let arguments = arguments::expand(&command, typed, tool, tool)?.arguments;
            let matches = command
                .no_binary_name(true)
                .try_get_matches_from(arguments)?;
            Some((
                tool,
                Policy {
                    exemptions: Vec::new(),
                    ..Flags::from_arg_matches(&matches)?.policy()?
                },
            ))
        }
    };
    let objects = match &flags.filename[..] {
        [] => manifests::of_cluster(flags.cluster.client().await?).await?,
        files => manifests::of_files(files)?,
    };
    let rows = compare(&objects, today.as_ref(), &planned)?;
    ensure!(!rows.is_empty(), "there is no workload to compare");
    flags.output.show(&rows, |rows| text(rows));
    Ok(rows
        .iter()
        .all(|row| !row.differs && row.warnings.is_empty()))
}

fn text(rows: &[PlannedWorkload]) -> String {
    let cells = rows.iter().map(|row| {
        let planned = paint(
            if row.differs { BAD } else { PLAIN },
            if row.differs {
                &row.planned
            } else {
                "the same"
            },
        );
        [
            paint(PLAIN, &row.namespace),
            paint(PLAIN, &row.workload),
            paint(PLAIN, &row.today),
            planned,
        ]
    });
    let notes = rows.iter().flat_map(|row| {
        let notes = row.reason.iter().chain(&row.warnings);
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
