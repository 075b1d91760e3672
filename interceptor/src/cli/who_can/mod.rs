//! `who-can`: who could get a role, whether or not any pod has it.

mod ways;

use anyhow::{Context, Result};
use serde::Serialize;

use self::ways::{Goal, Way};
use super::{
    coverage,
    daemon_flags::Settings,
    objects::{OriginFlags, Side},
    output::{self, BAD, NOTE, Output, PLAIN, paint, table},
};
use crate::{
    model::{Base, RoleArn, arn},
    policy::{Decision, RulesInForce},
    settings::AgentFlags,
};

/// For `--help`.
pub const EXAMPLES: &str = "Examples:
  interceptor who-can payments-writer
  interceptor who-can --node-role -o json
  helm template interceptor deploy/chart -n kube-system -f values.yaml | interceptor who-can admin -f - -f manifests/";

#[derive(clap::Args)]
pub struct Flags {
    /// A name or an ARN
    #[arg(required_unless_present = "node_role")]
    role: Option<String>,
    /// Every way to the node's own role
    #[arg(long, conflicts_with = "role")]
    node_role: bool,
    #[command(flatten)]
    origin: OriginFlags,
    #[command(flatten)]
    output: Output,
}

/// With `-o json`, this is the output.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Answer {
    role: String,
    ways: Vec<Way>,
    /// False if agents may have rules or flags in force that were not read here.
    is_whole: bool,
    not_known: Vec<String>,
}

/// Returns whether the answer is whole.
pub async fn run(flags: &Flags) -> Result<bool> {
    let origin = flags.origin.open().await?;
    let release = origin.release().await?.context(
        "no Interceptor agent was found, and the answer rests on its settings: \
         beside manifests, give the output of `helm template` too",
    )?;
    let settings = release.settings()?;
    let typed = flags
        .role
        .as_deref()
        .map(|role| arn::expand(role.trim(), None));
    let of_role = typed.as_ref().and_then(|role| Base::of_account(role).ok());
    let policy = settings.decider(
        &release.rules,
        &of_role.unwrap_or_else(Base::unknown_account),
    )?;
    let sources = origin.rule_sources(Some(&release)).await?;
    let (rules, faults) = sources.applied_to(&RulesInForce::default());
    let objects = origin
        .objects(&policy.role_key, policy.web_identity)
        .await?;
    let side = Side::new(policy, rules, &objects)?;

    let mut answer = match typed {
        Some(typed) => to_role(&side, &settings, &typed)?,
        None => to_node_role(&side, &settings.agent)?,
    };
    if let Some(only) = flags
        .origin
        .namespace
        .as_ref()
        .filter(|_| flags.origin.filename.is_empty())
    {
        answer
            .ways
            .retain(|way| way.namespace_exists && [only, "*"].contains(&way.namespace.as_str()));
    }
    let unread = faults
        .iter()
        .map(|fault| format!("Agents may have earlier rules in force: {fault:#}"));
    answer.not_known.splice(..0, unread);
    answer.not_known.extend(release.is_mixed.then(|| "The agents' flags differ, as in a rollout. This goes by the newest, so ask again when it has ended.".into()));
    answer.not_known.extend(by_labels(&side));
    answer.is_whole = faults.is_empty() && !release.is_mixed;
    flags.output.show(&answer, text);
    Ok(answer.is_whole)
}

/// No namespace is made up with labels, since only administrators should be able to set those.
fn by_labels(side: &Side) -> Option<String> {
    let rules = side
        .rules
        .all()
        .filter(|rule| !rule.namespace_label_keys().is_empty());
    let names: Vec<_> = rules
        .filter_map(|rule| rule.name.named().map(String::from))
        .collect();
    (!names.is_empty()).then(|| {
        format!("Namespaces are taken with the labels that they have. With others, they could come by the rules {}.", coverage::some_of(&names))
    })
}

fn to_role(side: &Side, settings: &Settings, typed: &str) -> Result<Answer> {
    let role = RoleArn::resolve(typed, side.policy.base())?;
    let mut not_known = vec![
        "The role's trust policy is not read, and STS may refuse some of these.".to_owned(),
        "Whoever has the node's role may be able to assume this one too: see --node-role.".into(),
    ];
    if settings.discovers_base() {
        not_known
            .push("With no baseRoleArn, the nodes are taken to be in the role's account. If they are not, a way that names no account gives another role.".into());
    }
    if side.policy.web_identity {
        not_known.push("Whoever may edit a service account can name the role there, and only the trust policy stops that.".into());
    }
    let shown = role.relative_to(Some(&Base::unknown_account())).into();
    let goal = if typed.contains('/') {
        Goal::Role(role)
    } else {
        Goal::Name(role)
    };
    let mut ways = Vec::from_iter(goal.ways(side));
    if settings.policy.discover_default_role {
        // Only a node knows what its role is called, so it may be any.
        ways.push(Way::for_all(
            "--discover-default-role, if this is the node's role",
        ));
    }
    Ok(Answer {
        role: shown,
        ways,
        is_whole: true,
        not_known,
    })
}

fn to_node_role(side: &Side, settings: &AgentFlags) -> Result<Answer> {
    let of_settings = [
        (settings.audit, "--audit, which guards nothing"),
        (
            settings.takeover_label.is_some(),
            "--takeover-label, on each node that stands by with no previous tool",
        ),
        (
            settings.common.policy.discover_default_role,
            "--discover-default-role",
        ),
    ];
    let of_settings = of_settings.into_iter().filter(|(is_on, _)| *is_on);
    let mut ways: Vec<_> = of_settings.map(|(_, by)| Way::for_all(by)).collect();
    ways.extend(Goal::NodeRole.ways(side));
    // Whoever may name a role that nobody has heard of may name the node's.
    let unheard_of = RoleArn::resolve(
        "NoRuleForesawThis",
        side.policy.base().or(Some(&Base::unknown_account())),
    )?;
    ways.extend(
        Goal::Role(unheard_of)
            .ways(side)
            .into_iter()
            .map(|way| Way {
                by: format!(
                    "{}, which allows any role, if the node's trusts itself",
                    way.by
                ),
                ..way
            }),
    );
    let not_known = [
        "A privileged pod, or one with the node's processes or files, is root there and can take its role.",
        "A rule may name the node's role like any other, or allow every role of its account: run who-can with that role's ARN too.",
        "Pods that ran before their node was guarded, and add-ons that are spared, are in `interceptor status`.",
    ];
    Ok(Answer {
        role: Decision::NODE_ROLE.into(),
        ways,
        is_whole: true,
        not_known: not_known.map(String::from).into(),
    })
}

fn text(
    Answer {
        role,
        ways,
        is_whole,
        not_known,
    }: &Answer,
) -> String {
    let row = |way: &Way| {
        let namespace = if way.namespace_exists {
            paint(PLAIN, &way.namespace)
        } else {
            paint(NOTE, format_args!("{} (if it is made)", way.namespace))
        };
        [
            namespace,
            paint(PLAIN, &way.service_account),
            paint(PLAIN, way.needs.join(", ")),
            match &way.spelling {
                Some(spelling) => paint(PLAIN, format_args!("{}, as {spelling}", way.by)),
                None => paint(PLAIN, &way.by),
            },
        ]
    };
    let mut parts = Vec::new();
    if !is_whole {
        parts.push(paint(
            BAD,
            "There may be ways that are not listed here: see below.",
        ));
    }
    if !ways.is_empty() {
        parts.push(table(
            Some(["NAMESPACE", "ACCOUNT", "WITH", "BY"]),
            ways.iter().map(row),
        ));
    } else if *is_whole {
        parts.push(paint(
            PLAIN,
            format_args!("No pod can get {role} from Interceptor."),
        ));
    }
    parts.push(output::not_known(not_known));
    parts.join("\n\n")
}
