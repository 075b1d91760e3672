//! `export`: what each workload needs to move to Pod Identity or IRSA.
//!
//! Both give a role to a service account. `moves` finds the accounts for which that changes nothing,
//! and `terraform` and `eksctl` write them down, with the policies of `trust`.

mod eksctl;
mod moves;
mod terraform;
mod trust;

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use self::moves::{Move, Obstacle, Today};
use super::{
    daemon_flags::{DaemonFlags, Settings},
    daemons::{Way, ask_all},
    objects::{Origin, OriginFlags, Side, workloads},
    output::{self, Format, Output},
    values::{IfEmpty, Values},
};
use crate::{
    formats::{
        admin::Command,
        inventory::{Inventory, StsAnswer},
    },
    model::{Base, is_name_character},
    policy::{AccessRules, RulesInForce},
};

/// For `--help`.
pub const EXAMPLES: &str = "Examples:
  interceptor export --to pod-identity > pod-identity.tf
  interceptor export --to irsa -n shop -o eksctl --cluster-name prod --region eu-west-1
  interceptor export --to irsa -f manifests/ --values values.yaml";

#[derive(clap::Args)]
pub struct Flags {
    /// What the workloads move to
    #[arg(long, value_enum, value_name = "TARGET")]
    to: Target,
    /// How to print the result
    #[arg(
        short,
        long,
        value_enum,
        value_name = "FORMAT",
        default_value = "terraform"
    )]
    output: Language,
    /// The cluster's name in EKS [default: the release's clusterName]
    #[arg(long, value_name = "NAME", value_parser = name)]
    cluster_name: Option<String>,
    /// The cluster's region, for eksctl [default: the release's sts.region]
    #[arg(long, value_parser = name)]
    region: Option<String>,
    /// The cluster's OIDC issuer, for IRSA [default: as the cluster says]
    #[arg(long, value_name = "URL", value_parser = issuer)]
    issuer: Option<String>,
    /// What goes before a role's name, where the release leaves that to its nodes [default: as an agent says]
    #[arg(long, value_name = "ARN")]
    base_role_arn: Option<Base>,
    /// Go by these chart values, instead of the release's settings and its own rules
    #[arg(long, value_name = "FILE", value_delimiter = ',')]
    values: Vec<PathBuf>,
    /// Where a parent chart has our values, with dots [default: interceptor, if a file has that key]
    #[arg(long, value_name = "KEY", requires = "values")]
    values_key: Option<String>,
    #[command(flatten)]
    origin: OriginFlags,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Target {
    PodIdentity,
    Irsa,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Language {
    Terraform,
    Eksctl,
    Json,
    Yaml,
}

/// With `-o json`, this is the output.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Export {
    to: Target,
    cluster_name: Option<String>,
    region: Option<String>,
    /// Without `https://`, as IAM names it.
    issuer: Option<String>,
    moves: Vec<Move>,
    cannot_move: Vec<Obstacle>,
    notes: Vec<&'static str>,
}

const NO_RELEASE: &str = "No release was found, so no access rule was read. If one narrows a role, this widens it: give --values.";
const NOTES: [&str; 2] = [
    "Add each statement to its role's trust policy, beside those that it has. Then restart the pods.",
    "Afterwards sessions have other names, and Interceptor's denials and `revoke` no longer stop them.",
];
const OF_POD_IDENTITY: &str = "Pod Identity tags each session with its cluster, namespace and account, which counts in any policy that reads such tags.";
const OF_IRSA: &str = "Each role's account needs an IAM OIDC provider for the cluster's issuer.";

/// Returns whether every workload that has a role can move.
pub async fn run(flags: &Flags) -> Result<bool> {
    let origin = flags.origin.open().await?;
    let release = origin.release().await?;
    let mut sources = origin.rule_sources(release.as_ref()).await?;
    let settings = match &release {
        _ if !flags.values.is_empty() => {
            let values = Values::read(
                &flags.values,
                flags.values_key.as_deref(),
                IfEmpty::SetNothing,
            )?;
            let rules = AccessRules::parse(&serde_json::to_string(&values.rules())?)?;
            sources = sources.with_charts(rules.text);
            values.flags(&sources.chart)?.read()?
        }
        Some(release) => release.settings()?,
        None => DaemonFlags::default().read()?,
    };
    let (rules, faults) = sources.applied_to(&RulesInForce::default());
    faults.into_iter().try_for_each(Err)?;
    let inventories = match release {
        Some(_) => inventories(&origin).await,
        None => Vec::new(),
    };
    let base = nodes_base(flags, &settings, &inventories)?;
    let policy = settings.decider(&sources.chart, &base)?;
    let issuer = match &flags.issuer {
        None if flags.to == Target::Irsa => issuer_of(&origin).await,
        given => given.clone(),
    };
    let objects = origin.objects(&policy.role_key, true).await?;
    let workloads = workloads::with_bare_accounts(&objects, &policy.role_key)?;
    ensure!(!workloads.is_empty(), "there is no workload to export");
    let today = Today {
        side: Side::new(policy, rules, &objects)?,
        sts_answers: sts_answers(inventories),
    };
    let (moves, cannot_move) = moves::sort(&workloads, &today, flags.to);
    ensure!(
        moves
            .iter()
            .all(|one| !one.role.starts_with(Base::unknown_account().as_str())),
        "the roles' account is not known: give --base-role-arn"
    );

    let has_no_settings = release.is_none() && flags.values.is_empty();
    let of_target = match flags.to {
        Target::PodIdentity => OF_POD_IDENTITY,
        Target::Irsa => OF_IRSA,
    };
    let mut notes = Vec::from_iter(has_no_settings.then_some(NO_RELEASE));
    notes.iter().for_each(|note| output::warning(note));
    notes.extend(NOTES.into_iter().chain([of_target]));
    let export = Export {
        to: flags.to,
        cluster_name: flags.cluster_name.clone().or(settings.policy.cluster_name),
        region: flags.region.clone().or(settings.agent.common.aws.region),
        issuer,
        moves,
        cannot_move,
        notes,
    };
    export.print(flags.output)?;
    if !export.cannot_move.is_empty() {
        output::warning(
            "some workloads cannot move as they are: the output names them, and says why",
        );
    }
    Ok(export.cannot_move.is_empty())
}

impl Export {
    fn print(&self, language: Language) -> Result<()> {
        let as_data = |output| Output { output }.show(self, |_| String::new());
        match language {
            Language::Terraform => output::print(terraform::of(self)),
            Language::Eksctl => output::print(eksctl::of(self)?),
            Language::Json => as_data(Format::Json),
            Language::Yaml => as_data(Format::Yaml),
        }
        Ok(())
    }

    /// What both languages begin with.
    fn preamble(&self) -> String {
        let given = [("Cluster", &self.cluster_name), ("Region", &self.region)];
        let given = given
            .into_iter()
            .filter_map(|(what, name)| Some(format!("{what}: {}", name.as_ref()?)));
        let stuck = self.cannot_move.iter().map(|obstacle| {
            let Obstacle {
                namespace,
                workload,
                why,
            } = obstacle;
            format!("CANNOT MOVE {namespace}/{workload}: {why}")
        });
        let unchecked = self.moves.iter().filter(|one| !one.is_granted_today);
        let unchecked = unchecked.map(|one| {
            format!(
                "NOT CHECKED {}/{}: no agent has a session for this account, \
                 so make sure that {} lets it in today",
                one.namespace, one.service_account, one.role
            )
        });
        let notes = self.notes.iter().map(|note| note.to_string());
        given
            .chain(notes)
            .chain(stuck)
            .chain(unchecked)
            .map(|line| comment(&line))
            .collect()
    }
}

/// One line in HCL or YAML, whatever the text holds.
fn comment(text: &str) -> String {
    let is_plain = |character: char| character.is_ascii_graphic() || character == ' ';
    let escaped = text.chars().map(|character| match is_plain(character) {
        true => character.to_string(),
        false => character.escape_default().to_string(),
    });
    format!("# {}\n", String::from_iter(escaped))
}

/// Those of the agents that answer. The others are named.
async fn inventories(origin: &Origin) -> Vec<Inventory> {
    let Origin::Cluster(cluster) = origin else {
        return Vec::new();
    };
    let unknown = |error: anyhow::Error| {
        output::warning(&format!(
            "cannot tell which roles STS denies today: {error:#}"
        ));
    };
    let agents = Way::Cluster(cluster.client.clone()).agents(None).await;
    let agents = agents.map_err(unknown).unwrap_or_default();
    let answers = ask_all(&agents, &Command::Inventory).await.into_iter();
    answers
        .filter_map(|answer| answer.map_err(unknown).ok())
        .collect()
}

fn sts_answers(inventories: Vec<Inventory>) -> BTreeMap<(String, String), StsAnswer> {
    let mut answers = BTreeMap::new();
    for workload in inventories
        .into_iter()
        .flat_map(|inventory| inventory.workloads)
    {
        if let Some(answer) = workload.sts_answer {
            let account = (workload.namespace, workload.service_account);
            let worst = answers.entry(account).or_insert(answer);
            *worst = answer.max(*worst);
        }
    }
    answers
}

/// What the nodes would discover.
fn nodes_base(flags: &Flags, settings: &Settings, inventories: &[Inventory]) -> Result<Base> {
    let of_agent = inventories
        .iter()
        .find_map(|inventory| Base::prefix(inventory.base_role_arn.as_ref()?).ok());
    ensure!(
        settings.discovers_base() || flags.base_role_arn.is_none(),
        "the release has a base ARN of its own, so leave out --base-role-arn"
    );
    Ok(match &flags.base_role_arn {
        Some(base) => base.clone(),
        None if settings.discovers_base() => of_agent.unwrap_or_else(Base::unknown_account),
        None => Base::unknown_account(),
    })
}

async fn issuer_of(origin: &Origin) -> Option<String> {
    let Origin::Cluster(cluster) = origin else {
        return None;
    };
    let configuration = cluster
        .get("/.well-known/openid-configuration")
        .await
        .ok()?;
    issuer(configuration["issuer"].as_str()?).ok()
}

fn issuer(url: &str) -> Result<String> {
    url.trim().parse::<hyper::Uri>()?;
    let rest = url
        .trim()
        .strip_prefix("https://")
        .context("it must begin with https://")?;
    Ok(rest.trim_end_matches('/').into())
}

fn name(text: &str) -> Result<String> {
    let text = text.trim();
    ensure!(
        !text.is_empty() && text.chars().all(is_name_character),
        "it must be a name, and no ARN"
    );
    Ok(text.into())
}
