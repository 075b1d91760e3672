//! Settles what is compared with what: the settings and rules of today, and the planned ones.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{
    OwnFlags,
    compare::Today,
    previous_tool::PreviousTool,
    setting_change::{self, SettingChange},
};
use crate::{
    cli::{
        daemon_flags::{DaemonFlags, Settings},
        objects::{Origin, RuleSources, Side},
        output,
        release::Release,
        values::{self, IfEmpty, Values},
    },
    compat::Profile,
    model::Base,
    policy::{AccessRules, RulesInForce},
    settings::arguments,
};

/// Both, ready to decide.
pub struct Sides {
    pub today: Today<Side>,
    pub planned: Side,
    /// Empty unless we give the roles today.
    pub setting_changes: Vec<SettingChange>,
}

/// All that has been given or found.
struct Inputs<'a> {
    flags: &'a OwnFlags,
    /// For the daemons.
    typed: &'a [String],
    previous: Option<&'a PreviousTool>,
    release: Option<Release>,
    sources: RuleSources,
    values: Option<Values>,
    base: Option<Values>,
    is_cluster: bool,
}

impl Sides {
    /// With the objects that they decide about.
    pub async fn read(
        flags: &OwnFlags,
        typed: &[String],
        previous: Option<&PreviousTool>,
        origin: Origin,
    ) -> Result<(Self, Vec<Value>)> {
        let values_in = |files: &[PathBuf], if_empty| {
            let read = || Values::read(files, flags.values_key.as_deref(), if_empty);
            (!files.is_empty()).then(read).transpose()
        };
        let release = origin.release().await?;
        let inputs = Inputs {
            flags,
            typed,
            previous,
            values: values_in(&flags.values, IfEmpty::SetNothing)?,
            base: values_in(&flags.base, IfEmpty::Fail)?,
            sources: origin.rule_sources(release.as_ref()).await?,
            release: release.filter(has_readable_flags),
            is_cluster: matches!(origin, Origin::Cluster(_)),
        };
        let planned_flags = inputs.planned()?;
        let planned = planned_flags.read()?;
        planned.agent.common.check()?;
        let today = inputs.today(&planned_flags, &planned)?;
        warn_of(&today, &planned);
        let (rules_today, rules) = inputs.rules()?;

        let with_accounts = planned.agent.web_identity
            || matches!(&today, Today::Ours(settings) if settings.agent.web_identity);
        let objects = objects(origin, &planned.policy.role_key, with_accounts).await?;
        let side = |settings: &Settings, rules: &RulesInForce| {
            let policy = settings.decider(&inputs.sources.chart, &Base::unknown_account())?;
            Side::new(policy, rules.clone(), &objects)
        };
        let mut setting_changes = Vec::new();
        let today = match &today {
            Today::Unknown => Today::Unknown,
            Today::Nothing => Today::Nothing,
            Today::PreviousTool(tool, theirs) => {
                Today::PreviousTool(*tool, side(theirs, RulesInForce::none())?)
            }
            Today::OtherProfile(ours) => Today::OtherProfile(side(ours, &rules_today)?),
            Today::Ours(ours) => {
                setting_changes = setting_change::between(ours, &planned);
                Today::Ours(side(ours, &rules_today)?)
            }
        };
        if let (Some(base), Some(values)) = (&inputs.base, &inputs.values) {
            setting_changes.extend(setting_change::beyond_flags(base, values));
        }
        let planned = side(&planned, &rules)?;
        Ok((
            Self {
                today,
                planned,
                setting_changes,
            },
            objects,
        ))
    }
}

impl Inputs<'_> {
    /// The values, or else the flags that run today, and then those that were typed.
    fn planned(&self) -> Result<DaemonFlags> {
        let chart = &self.sources.chart;
        let flags = match (
            self.values.as_ref().or(self.base.as_ref()),
            self.previous,
            &self.release,
        ) {
            (Some(values), ..) => values.flags(chart)?,
            (None, Some(previous), _) => previous.as_ours(),
            (None, None, Some(release)) if self.flags.from.is_none() => release.flags(),
            _ => DaemonFlags::default(),
        };
        let from = self.flags.from.filter(|from| *from != Profile::Default);
        Ok(DaemonFlags {
            dialect: from.or(flags.dialect),
            ..flags
        }
        .with(self.typed))
    }

    fn today(&self, planned_flags: &DaemonFlags, planned: &Settings) -> Result<Today<Settings>> {
        let as_tool = |tool: Profile| {
            // The account is the same under any profile.
            let account = format!(
                "--discover-base-role-arn={}",
                planned.policy.discover_base_role_arn
            );
            let flags = DaemonFlags {
                dialect: Some(tool),
                ..planned_flags.clone()
            };
            self.with_account(flags.with(&[tool.as_flag(), account]))
        };
        if let Some(base) = &self.base {
            let flags = base
                .flags(&self.sources.chart)
                .and_then(|flags| self.with_account(flags));
            return Ok(Today::Ours(flags.context("reading the values of --base")?));
        }
        if let Some(previous) = self.previous {
            let theirs = self.with_account(previous.as_ours())?;
            return Ok(Today::PreviousTool(previous.tool, without_our_own(theirs)));
        }
        let profile = planned.agent.common.profile;
        let has_new_rules = !self.flags.rules.is_empty();
        let has_files = has_new_rules || self.values.is_some();
        let names_tool = !has_files
            && arguments::peek(self.typed, "--profile").is_some()
            && profile != Profile::Default;
        Ok(match (self.flags.from, &self.release) {
            (Some(Profile::Default), _) => Today::Nothing,
            (Some(from), _) if from != profile => Today::OtherProfile(as_tool(from)?),
            (None, Some(release)) if !names_tool => {
                let ours = self.with_account(release.flags());
                let ours = ours.with_context(|| format!("reading the flags of {release}"))?;
                // While the audit goes on, files are still compared with those that are installed.
                let begins_to_enforce = ours.agent.audit && !(has_files && planned.agent.audit);
                if begins_to_enforce {
                    Today::Nothing
                } else {
                    Today::Ours(ours)
                }
            }
            (None, None)
                if has_files && self.sources.has_charts || has_new_rules && self.is_cluster =>
            {
                Today::Ours(planned_flags.read()?)
            }
            (None, None) if has_files && !self.is_cluster => Today::Unknown,
            _ if profile == Profile::Default => Today::Nothing,
            _ => Today::PreviousTool(profile, without_our_own(as_tool(profile)?)),
        })
    }

    /// A typed `--base-role-arn` also tells which account today's flags would discover.
    fn with_account(&self, flags: DaemonFlags) -> Result<Settings> {
        let settings = flags.read()?;
        match arguments::peek(self.typed, "--base-role-arn") {
            Some(base) if settings.discovers_base() => {
                flags.with(&[format!("--base-role-arn={base}")]).read()
            }
            _ => Ok(settings),
        }
    }

    /// Today's, and the planned ones. Fails if the agents would refuse any of the latter.
    fn rules(&self) -> Result<(RulesInForce, RulesInForce)> {
        let text = |rules| Value::Array(rules).to_string();
        let sources = match &self.base {
            Some(base) => self.sources.clone().with_charts(text(base.rules())),
            None => self.sources.clone(),
        };
        let (today, faults) = sources.applied_to(&RulesInForce::default());
        let (rules, files) = match &self.values {
            Some(values) => (values.rules(), &self.flags.values),
            None if self.flags.rules.is_empty() => {
                faults.into_iter().try_for_each(Err)?;
                return Ok((today.clone(), today));
            }
            None => (
                values::rules_in(&self.flags.rules, self.flags.values_key.as_deref())?,
                &self.flags.rules,
            ),
        };
        // The new rules may be their repair.
        for fault in faults {
            output::warning(&format!("today's rules are taken as none: {fault:#}"));
        }
        let names =
            Vec::from_iter(files.iter().map(|file| file.display().to_string())).join(" and ");
        let rules = AccessRules::parse(&text(rules))
            .with_context(|| format!("reading the rules of {names}"))?;
        let follows_others = self
            .values
            .as_ref()
            .is_none_or(Values::follow_other_sources);
        let sources = if follows_others {
            sources
        } else {
            sources.only_charts()
        };
        let (planned, faults) = sources.with_charts(rules.text).applied_to(&today);
        faults.into_iter().try_for_each(Err)?;
        Ok((today, planned))
    }
}

fn has_readable_flags(release: &Release) -> bool {
    let has_file = arguments::peek(&release.flags().agent, "--config").is_some();
    if has_file {
        output::warning(&format!(
            "{release} has a settings file, so its flags are left out: give them here, as with --config"
        ));
    }
    !has_file
}

/// Neither kube2iam nor kiam has these.
fn without_our_own(mut settings: Settings) -> Settings {
    settings.policy.exempt.clear();
    settings.policy.platform = None;
    settings.policy.namespace_annotations = true;
    settings.agent.web_identity = false;
    settings
}

fn warn_of(today: &Today<Settings>, planned: &Settings) {
    let remarks = [
        (
            planned.discovers_base(),
            "with no --base-role-arn, the nodes' account is shown and compared as 000000000000",
        ),
        (
            planned.agent.audit,
            "with audit, every pod keeps the node's role: this shows what each would get without it",
        ),
        (
            matches!(today, Today::Ours(ours) if ours.agent.label().is_some()),
            "every node is taken to have moved to Interceptor; for the others, give --flags-from",
        ),
        (
            matches!(today, Today::PreviousTool(Profile::Kube2iam, _)),
            "session names change when a node is taken over, since kube2iam's begin with a hash of the pod's IP: \
             restart MSK clients then, and check the policies that match on the name",
        ),
    ];
    let remarks = remarks
        .into_iter()
        .filter_map(|(applies, remark)| applies.then_some(remark));
    remarks.for_each(output::warning);
    planned
        .agent
        .warnings()
        .iter()
        .for_each(|warning| output::warning(warning));
}

async fn objects(origin: Origin, role_key: &str, with_accounts: bool) -> Result<Vec<Value>> {
    let mut config_maps = Vec::new();
    if let Origin::Cluster(cluster) = &origin {
        match cluster.config_maps_with(role_key).await {
            Ok(found) => config_maps = found,
            Err(error) => output::warning(&format!(
                "pod templates in ConfigMaps are left out: {error:#}"
            )),
        }
    }
    let mut objects = origin.objects(role_key, with_accounts).await?;
    objects.extend(config_maps);
    Ok(objects)
}
