//! Turns a profile, a settings file and a command line into one list of our own flags.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{
    Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, ValueEnum,
    error::{ContextKind, ErrorKind},
};
use rapidfuzz::distance::osa;
use serde_json::Value;

use super::AgentFlags;
use crate::{
    compat::{Profile, Translation},
    support::yaml::{self, DuplicateKeyPolicy},
};

/// Each setting that has a value, by its flag's name, without secrets.
pub type Effective = BTreeMap<String, Value>;

/// A command line in our own words.
pub struct Expanded {
    pub arguments: Vec<String>,
    /// One for each flag that was left out.
    pub warnings: Vec<String>,
}

/// Lets every switch take `=true` or `=false`, and every later flag override an earlier one.
pub fn overridable(command: Command) -> Command {
    command
        .args_override_self(true)
        .mut_args(|flag| match flag.get_action() {
            ArgAction::SetTrue => {
                let on_by_default = !flag.get_default_values().is_empty();
                let flag = flag
                    .action(ArgAction::Set)
                    .num_args(0..=1)
                    .require_equals(true)
                    .value_name("BOOL")
                    .value_parser(clap::builder::BoolishValueParser::new())
                    .hide_possible_values(true)
                    .default_missing_value("true")
                    .hide_default_value(!on_by_default);
                if on_by_default {
                    flag
                } else {
                    flag.default_value("false")
                }
            }
            _ => flag,
        })
}

/// Whether it does, if it is typed with no value.
pub fn takes_next_word(flag: &Arg) -> bool {
    flag.get_action().takes_values() && !flag.is_require_equals_set()
}

/// What `word` has after the name of this flag, if it is that flag.
pub fn after_name<'a>(flag: &Arg, word: &'a str) -> Option<&'a str> {
    match word.strip_prefix("--") {
        Some(long) => long
            .strip_prefix(flag.get_long()?)
            .filter(|rest| rest.is_empty() || rest.starts_with('=')),
        None => word.strip_prefix('-')?.strip_prefix(flag.get_short()?),
    }
}

/// The last value of a flag, before anything is parsed.
pub fn peek<'a>(arguments: &'a [String], flag: &str) -> Option<&'a str> {
    arguments
        .iter()
        .enumerate()
        .rev()
        .find_map(|(index, argument)| match argument.strip_prefix(flag)? {
            "" => arguments.get(index + 1).map(String::as_str),
            rest => rest.strip_prefix('='),
        })
}

/// The profile that `flag` names. A wrong name is left for clap to explain.
pub fn profile(arguments: &[String], flag: &str) -> Option<Profile> {
    Profile::from_str(peek(arguments, flag)?, false).ok()
}

/// A warning for each value that is in quotes. In a pod's `args` no shell takes them off.
pub fn quoted_values(typed: &[String]) -> Vec<String> {
    let warning = |argument: &String| {
        let (flag, value) = argument
            .split_once('=')
            .filter(|(flag, _)| flag.starts_with("--"))?;
        let is_quoted = ['"', '\'']
            .iter()
            .any(|&mark| value.len() > 1 && value.starts_with(mark) && value.ends_with(mark));
        is_quoted.then(|| {
            format!("the value of {flag} has literal quotes around it, which count as a part of it")
        })
    };
    typed.iter().filter_map(warning).collect()
}

/// What to do about a flag that `command` does not have, when it reads the flags of `dialect`.
fn tip(command: &Command, dialect: Profile, unknown: &str) -> Option<String> {
    /// With more, it is likelier another flag than a slip.
    const MOST_SLIPS: usize = 2;
    let name = unknown.strip_prefix("--")?.split('=').next()?;
    if let Some(tool) = Profile::value_variants()
        .iter()
        .find(|tool| tool.flag_names().any(|known| known == name))
    {
        return Some(format!(
            "it is a flag of {0}, which --profile {0} accepts",
            tool.name()
        ));
    }
    let known = command
        .get_arguments()
        .filter_map(Arg::get_long)
        .chain(dialect.flag_names());
    let (slips, nearest) = known
        .map(|known| (osa::distance(known.bytes(), name.bytes()), known))
        .min()?;
    (slips <= MOST_SLIPS).then(|| format!("did you mean --{nearest}?"))
}

/// Starts from the `defaults` of one profile, and reads the flags of `dialect`, usually the same one.
pub fn expand(
    command: &Command,
    typed: &[String],
    defaults: Profile,
    dialect: Profile,
) -> Result<Expanded> {
    // The chart gives the server the agent's flags too, and `plan` takes a whole command line.
    let agent =
        (command.get_name() != "agent").then(|| AgentFlags::augment_args(Command::new("agent")));
    let mut arguments: Vec<_> = defaults
        .defaults()
        .iter()
        .filter_map(|flag| applying(command, flag))
        .collect();
    let mut warnings = BTreeMap::new();
    let mut typed = typed.iter().map(String::as_str);
    while let Some(argument) = typed.next() {
        let translation = match dialect.translate(argument, &mut typed)? {
            None => agent
                .as_ref()
                .and_then(|agent| only_of_agent(agent, command, argument, &mut typed)),
            translation => translation,
        };
        match translation {
            Some(Translation::Obsolete { name, why }) => {
                warnings.insert(name, format!("--{name} no longer applies: {why}"));
            }
            Some(Translation::Ours { name, flags }) => {
                let before = arguments.len();
                arguments.extend(flags.iter().filter_map(|flag| applying(command, flag)));
                if arguments.len() == before && !flags.is_empty() {
                    warnings.insert(
                        name,
                        format!(
                            "--{name} does not apply to `interceptor {}`",
                            command.get_name()
                        ),
                    );
                }
            }
            None if dialect.takes_empty_for_none() && means_none(command, argument) => {}
            None => arguments.push(argument.into()),
        }
    }
    Ok(Expanded {
        arguments,
        warnings: warnings.into_values().collect(),
    })
}

/// What a daemon of this `name` would take from these flags in its pod. It reads the flags of `dialect`, or else of its profile.
pub fn of_daemon<Flags: Args + FromArgMatches>(
    name: &'static str,
    typed: &[String],
    dialect: Option<Profile>,
) -> Result<(Flags, Effective)> {
    ensure!(
        peek(typed, "--config").is_none(),
        "its settings file cannot be read from here"
    );
    // This process's environment is not the daemon's.
    let command =
        overridable(Flags::augment_args(Command::new(name))).mut_args(|flag| flag.env(None));
    let profile = profile(typed, "--profile").unwrap_or(Profile::Default);
    let dialect = dialect.unwrap_or(profile);
    let mut arguments = expand(&command, typed, profile, dialect)?.arguments;
    arguments.push("--check-config".into());
    let matches = parse(
        command.clone().no_binary_name(true),
        arguments,
        &command,
        dialect,
    );
    // clap's own wording is for a command line that was typed here.
    let matches = matches.map_err(|error| {
        let text = error.to_string();
        anyhow!(
            "{}",
            text.trim_start_matches("error: ")
                .split("\n\n")
                .next()
                .unwrap_or_default()
        )
    })?;
    Ok((
        Flags::from_arg_matches(&matches)?,
        effective_values(&command, &matches),
    ))
}

/// clap's own tip for an unknown flag names the nearest of ours, however far that is.
pub fn parse(
    command: Command,
    words: Vec<String>,
    with_flags: &Command,
    dialect: Profile,
) -> Result<ArgMatches> {
    command
        .try_get_matches_from(words)
        .map_err(|error| match error.get(ContextKind::InvalidArg) {
            Some(unknown) if error.kind() == ErrorKind::UnknownArgument => {
                let unknown = unknown.to_string();
                let tip =
                    tip(with_flags, dialect, &unknown).unwrap_or("--help lists the flags".into());
                anyhow!("unexpected argument '{unknown}': {tip}")
            }
            _ => error.into(),
        })
}

/// Recognises a flag that the agent has and `command` lacks, and passes over its value.
fn only_of_agent<'a>(
    agent: &Command,
    command: &Command,
    argument: &'a str,
    rest: &mut impl Iterator<Item = &'a str>,
) -> Option<Translation<'a>> {
    let (name, flag) = known(agent, argument.strip_prefix("--")?)
        .filter(|(name, _)| known(command, name).is_none())?;
    if takes_next_word(flag) && !argument.contains('=') {
        rest.next();
    }
    Some(Translation::Ours {
        name,
        flags: vec![name.into()],
    })
}

/// `NAME=VALUE` with its dashes, if `command` has that flag. `server:NAME=VALUE` is for that command alone.
fn applying(command: &Command, flag: &str) -> Option<String> {
    let flag = flag
        .strip_prefix(command.get_name())
        .and_then(|rest| rest.strip_prefix(':'))
        .unwrap_or(flag);
    known(command, flag).map(|_| format!("--{flag}"))
}

/// Whether this is `--NAME=`, and can be dropped. Dropping a switch or the label would open more.
fn means_none(command: &Command, argument: &str) -> bool {
    let name = argument
        .strip_prefix("--")
        .and_then(|flag| flag.strip_suffix('='))
        .filter(|name| !name.contains('='));
    let is_switch =
        |name| known(command, name).is_some_and(|(_, flag)| flag.is_require_equals_set());
    name.is_some_and(|name| !is_switch(name) && name != "takeover-label")
}

/// The flag of `command` that `NAME` or `NAME=VALUE` sets, with its name.
fn known<'a, 'b>(command: &'a Command, flag: &'b str) -> Option<(&'b str, &'a Arg)> {
    let name = flag.split('=').next()?;
    Some((
        name,
        command
            .get_arguments()
            .find(|known| known.get_long() == Some(name))?,
    ))
}

/// The flags that the text of a settings file stands for.
pub fn of_settings_file(text: &str) -> Result<Vec<String>> {
    let mut documents = yaml::documents(text, DuplicateKeyPolicy::Error)?;
    ensure!(documents.len() <= 1, "it must be one document");
    let settings: Option<BTreeMap<String, Value>> =
        serde_json::from_value(documents.pop().unwrap_or_default())
            .context("it must be a map of flags")?;
    let mut flags = Vec::new();
    for (name, value) in settings.unwrap_or_default() {
        let name = name.trim_start_matches('-');
        ensure!(name != "config", "a settings file cannot name another");
        for value in value.as_array().cloned().unwrap_or(vec![value]) {
            match value {
                Value::Null => {}
                Value::String(text) => flags.push(format!("--{name}={}", text.trim())),
                Value::Bool(_) | Value::Number(_) => flags.push(format!("--{name}={value}")),
                _ => bail!("{name} must be text, a number, true, false or a list of those"),
            }
        }
    }
    Ok(flags)
}

/// The effective settings, as a settings file.
pub fn effective(command: &Command, matches: &ArgMatches) -> Result<String> {
    serde_saphyr::to_string(&effective_values(command, matches)).context("printing the settings")
}

fn effective_values(command: &Command, matches: &ArgMatches) -> Effective {
    let setting = |flag: &Arg| {
        let name = flag
            .get_long()
            .filter(|name| !["config", "check-config", "profile"].contains(name))?;
        let raw = matches.try_get_raw(flag.get_id().as_str()).ok()??;
        let mut values: Vec<_> = raw
            .map(|value| shown(name, &value.to_string_lossy()))
            .collect();
        let is_list = matches!(flag.get_action(), ArgAction::Append);
        Some((
            name.to_owned(),
            if is_list {
                values.into()
            } else {
                values.pop()?
            },
        ))
    };
    command.get_arguments().filter_map(setting).collect()
}

/// Without secrets, and with numbers and switches unquoted.
fn shown(name: &str, value: &str) -> Value {
    if name == "api-token" {
        return "<secret>".into();
    }
    if let Some((scheme, _)) = value.split_once("://")
        && let Some((_, host)) = value.rsplit_once('@')
    {
        return format!("{scheme}://<secret>@{host}").into();
    }
    let parsed = serde_json::from_str(value).ok();
    parsed
        .filter(|parsed: &Value| parsed.is_boolean() || parsed.is_u64())
        .unwrap_or(value.into())
}
