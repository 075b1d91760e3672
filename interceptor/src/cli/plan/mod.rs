//! `plan`: what each workload gets today, beside what it would get.
//!
//! `sides` settles what the two are, `compare` decides about each workload under both, and `text` tells it.

mod compare;
mod network_policies;
mod previous_tool;
mod remarks;
mod rule_change;
mod setting_change;
mod sides;
mod text;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;

use self::{previous_tool::PreviousTool, sides::Sides};
use super::{
    objects::{Origin, OriginFlags, workloads},
    output::{self, Output},
};
use crate::{
    compat::Profile,
    settings::{Namespaced, PolicyFlags, arguments},
};

/// For `--help`.
pub const EXAMPLES: &str = "Examples:
  interceptor plan --values values.yaml
  interceptor plan --check --values values.yaml --base old.yaml -f manifests/
  interceptor plan --flags-from kube-system/kube2iam --print-values
  interceptor plan --from kiam -f manifests/ -o json";

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    own: OwnFlags,
    /// The profile that you would run
    #[arg(long, value_enum, default_value = "default")]
    profile: Profile,
    /// Count service accounts' roles, as the server does with webIdentity
    #[arg(long)]
    web_identity: bool,
    // These three are here to be checked and listed. They are read with the agent's other flags.
    #[command(flatten, next_help_heading = "Policy")]
    policy: PolicyFlags,
}

#[derive(Args)]
struct OwnFlags {
    /// Chart values to plan with; later files win, as in Helm
    #[arg(long, value_name = "FILE", value_delimiter = ',')]
    values: Vec<PathBuf>,
    /// Compare with these chart values, and read no cluster
    #[arg(long, value_name = "FILE", value_delimiter = ',', conflicts_with_all = ["flags_from", "from"])]
    base: Vec<PathBuf>,
    /// For CI: exit 1 only if a workload does not get what it asks for, or access widens
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    output: Output,
    /// Take the flags from this DaemonSet or Deployment of kube2iam or kiam
    #[arg(long, value_name = "NAMESPACE/NAME", conflicts_with = "from")]
    flags_from: Vec<Namespaced>,
    /// Print the chart values for those flags, and compare nothing
    #[arg(long, requires = "flags_from", conflicts_with_all = ["values", "rules", "check", "output"])]
    print_values: bool,
    #[command(flatten)]
    origin: OriginFlags,
    /// Where a parent chart has our values, with dots [default: interceptor, if a file has that key]
    #[arg(long, value_name = "KEY")]
    values_key: Option<String>,
    /// Plan with the access rules of these files, each a list of them or chart values
    #[arg(long, value_name = "FILE", conflicts_with = "values")]
    rules: Vec<PathBuf>,
    /// The profile that you run today, whose flags are then accepted; default means nothing [default: the tool of --profile]
    #[arg(long, value_enum, value_name = "PROFILE")]
    from: Option<Profile>,
    /// A YAML or JSON file of these flags
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

/// `typed` holds the flags before any profile was applied. Returns whether all is well.
pub async fn run(flags: &Flags, typed: &[String]) -> Result<bool> {
    let flags = &flags.own;
    let has_files = [&flags.values, &flags.base, &flags.rules]
        .iter()
        .any(|files| !files.is_empty());
    ensure!(
        has_files || flags.values_key.is_none(),
        "--values-key needs --values, --base or --rules"
    );
    let is_offline = !flags.base.is_empty() && flags.origin.filename.is_empty();
    let origin = if is_offline {
        flags.origin.refuse_cluster("--base")?;
        ensure!(
            flags.origin.namespace.is_none(),
            "with --base, -n needs manifests"
        );
        Origin::Files(Vec::new())
    } else {
        flags.origin.open().await?
    };
    let typed = for_daemons(typed);
    let previous = PreviousTool::read(&origin, &flags.flags_from).await?;
    let theirs = previous
        .as_ref()
        .map(PreviousTool::flags)
        .unwrap_or_default();
    let mut findings = arguments::quoted_values(&[theirs, typed.clone()].concat());
    findings.iter().for_each(|finding| output::warning(finding));
    if let Some(previous) = previous.as_ref().filter(|_| flags.print_values) {
        output::print(previous.chart_values(&typed)?);
        return Ok(true);
    }

    let (sides, objects) = Sides::read(flags, &typed, previous.as_ref(), origin).await?;
    let workloads = workloads::among(&objects, &sides.planned.policy.role_key)?;
    ensure!(
        is_offline || !workloads.is_empty(),
        "there is no workload to compare"
    );
    let rows = compare::rows(&objects, &workloads, &sides)?;
    flags.output.show(&rows, |rows| text::of(rows));

    let idle = if is_offline {
        Vec::new()
    } else {
        rule_change::idle_rules(&workloads, &sides.planned)
    };
    let too_wide = rule_change::too_wide(&sides.planned);
    idle.iter()
        .chain(&too_wide)
        .for_each(|warning| output::warning(warning));
    findings.extend(too_wide);
    let passes_check = findings.is_empty()
        && rows
            .iter()
            .all(|row| row.findings.is_empty() && row.widens.is_empty());
    let is_quiet = idle.is_empty()
        && rows
            .iter()
            .all(|row| !row.differs && row.warnings.is_empty());
    let only_checks = flags.check || matches!(sides.today, compare::Today::Unknown);
    Ok(passes_check && (is_quiet || only_checks))
}

/// What was typed, less the flags that are `plan`'s own.
fn for_daemons(typed: &[String]) -> Vec<String> {
    let own = arguments::overridable(OwnFlags::augment_args(clap::Command::new("plan")));
    let mut kept = Vec::new();
    let mut words = typed.iter();
    while let Some(word) = words.next() {
        match own
            .get_arguments()
            .find_map(|flag| Some((flag, arguments::after_name(flag, word)?)))
        {
            Some((flag, "")) if arguments::takes_next_word(flag) => _ = words.next(),
            Some(_) => {}
            None => kept.push(word.clone()),
        }
    }
    kept
}
