//! Turns a profile, a settings file and a command line into one list of our own flags.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, ValueEnum};
use serde_json::Value;

use super::AgentFlags;
use crate::compat::{
    Profile,
    profiles::{Foreign, Meaning},
};

const LARGEST_FILE: u64 = 1024 * 1024;

pub struct Expanded {
    pub arguments: Vec<String>,
    /// One for each flag that no longer applies.
    pub warnings: Vec<String>,
}

/// Lets every switch take `=true` or `=false`, and every later flag override an earlier one.
pub fn overridable(command: Command) -> Command {
    command.args_override_self(true).mut_args(|flag| match flag.get_action() {
        ArgAction::SetTrue => {
            let on_by_default = !flag.get_default_values().is_empty();
            let flag = flag.action(ArgAction::Set).num_args(0..=1).require_equals(true).value_name("BOOL");
            let flag = flag.value_parser(clap::builder::BoolishValueParser::new()).hide_possible_values(true);
            let flag = flag.default_missing_value("true").hide_default_value(!on_by_default);
            if on_by_default { flag } else { flag.default_value("false") }
        }
        _ => flag,
    })
}

/// The last value of a flag, before anything is parsed.
pub fn peek<'a>(arguments: &'a [String], flag: &str) -> Option<&'a str> {
    arguments.iter().enumerate().rev().find_map(|(index, argument)| match argument.strip_prefix(flag)? {
        "" => arguments.get(index + 1).map(String::as_str),
        rest => rest.strip_prefix('='),
    })
}

/// Puts the flags of `--config` before those of the command line.
pub fn with_file(typed: &[String]) -> Result<Vec<String>> {
    let Some(file) = peek(typed, "--config") else { return Ok(typed.to_vec()) };
    Ok([read_file(file.as_ref()).with_context(|| format!("reading {file}"))?, typed.to_vec()].concat())
}

/// The profile that `flag` names. A wrong name is left for clap to explain.
pub fn profile(arguments: &[String], flag: &str) -> Option<Profile> {
    Profile::from_str(peek(arguments, flag)?, false).ok()
}

/// Starts from the `defaults` of one profile, and reads the flags of `dialect`, usually the same one.
pub fn expand(command: &Command, typed: &[String], defaults: Profile, dialect: Profile) -> Result<Expanded> {
    let applies = |flag: &str| {
        // `server:NAME=VALUE` is for that command alone.
        let flag = flag.strip_prefix(command.get_name()).and_then(|it| it.strip_prefix(':')).unwrap_or(flag);
        known(command, flag).map(|_| format!("--{flag}"))
    };
    let mut arguments: Vec<_> = defaults.defaults().iter().filter_map(|flag| applies(flag)).collect();
    let (mut obsolete, mut typed) = (BTreeMap::new(), typed.iter());
    let agent = AgentFlags::augment_args(Command::new("agent"));
    let elsewhere = |name| format!("--{name} does not apply to `interceptor {}`", command.get_name());
    while let Some(argument) = typed.next() {
        let Some((flag, value)) = recognise(dialect.flags(), argument) else {
            // The chart gives the server the agent's flags too.
            if let Some((name, flag)) = argument.strip_prefix("--").and_then(|it| known(&agent, it))
                && known(command, name).is_none()
            {
                if flag.get_action().takes_values() && !argument.contains('=') {
                    typed.next();
                }
                obsolete.insert(name, elsewhere(name));
                continue;
            }
            if dialect == Profile::Default || !means_none(command, argument) {
                arguments.push(argument.clone());
            }
            continue;
        };
        let name = flag.name;
        let value = match (flag.is_switch, value) {
            (true, value) => {
                truth(value.unwrap_or("true")).with_context(|| format!("--{name} takes true or false"))?
            }
            (false, value) => value
                .or_else(|| typed.next().map(String::as_str))
                .with_context(|| format!("--{name} needs a value"))?,
        };
        let ours = match flag.meaning {
            Meaning::Obsolete(why) => {
                obsolete.insert(name, format!("--{name} no longer applies: {why}"));
                continue;
            }
            _ if value.is_empty() => continue,
            Meaning::Renamed(ours) => vec![format!("{ours}={value}")],
            Meaning::Converted(convert) => {
                convert(value).with_context(|| format!("--{name}={value} is not valid"))?
            }
        };
        let applying: Vec<_> = ours.iter().filter_map(|flag| applies(flag)).collect();
        if applying.is_empty() && !ours.is_empty() {
            obsolete.insert(name, elsewhere(name));
        }
        arguments.extend(applying);
    }
    Ok(Expanded { arguments, warnings: obsolete.into_values().collect() })
}

/// The previous tools take `--NAME=` for none. But dropping a switch or the label would open more.
fn means_none(command: &Command, argument: &str) -> bool {
    let name = argument
        .strip_prefix("--")
        .and_then(|flag| flag.strip_suffix('='))
        .filter(|name| !name.contains('='));
    let is_switch = |name| known(command, name).is_some_and(|(_, flag)| flag.is_require_equals_set());
    name.is_some_and(|name| !is_switch(name) && name != "takeover-label")
}

/// The flag of `command` that `NAME` or `NAME=VALUE` sets, with its name.
fn known<'a, 'b>(command: &'a Command, flag: &'b str) -> Option<(&'b str, &'a Arg)> {
    let name = flag.split('=').next()?;
    Some((name, command.get_arguments().find(|known| known.get_long() == Some(name))?))
}

fn recognise<'a>(
    flags: &'static [Foreign],
    argument: &'a str,
) -> Option<(&'static Foreign, Option<&'a str>)> {
    let argument = argument.strip_prefix("--")?;
    let (name, value) =
        argument.split_once('=').map_or((argument, None), |(name, value)| (name, Some(value)));
    let negated = || flags.iter().find(|flag| flag.is_switch && name.strip_prefix("no-") == Some(flag.name));
    flags
        .iter()
        .find(|flag| flag.name == name)
        .map(|flag| (flag, value))
        .or_else(|| Some((negated()?, Some("false"))))
}

/// As Go reads a boolean.
fn truth(text: &str) -> Option<&'static str> {
    match text.to_lowercase().as_str() {
        "1" | "t" | "true" => Some("true"),
        "0" | "f" | "false" => Some("false"),
        _ => None,
    }
}

fn read_file(file: &Path) -> Result<Vec<String>> {
    let settings: Option<BTreeMap<String, Value>> = serde_saphyr::from_str(&read_text(file, LARGEST_FILE)?)?;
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

/// A file as editors and shells save it: UTF-8 or UTF-16, with or without a BOM or CRLF.
pub fn read_text(file: &Path, largest: u64) -> Result<String> {
    let mut bytes = Vec::new();
    std::io::Read::read_to_end(&mut std::io::Read::take(fs::File::open(file)?, largest + 1), &mut bytes)?;
    ensure!(bytes.len() as u64 <= largest, "it is larger than {largest} bytes");
    let wide = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().map(|it| unit(*it)).collect::<Vec<_>>())
    };
    let text = match bytes[..] {
        [0xff, 0xfe, ..] => wide(u16::from_le_bytes).ok(),
        [0xfe, 0xff, ..] => wide(u16::from_be_bytes).ok(),
        _ => String::from_utf8(bytes).ok(),
    };
    Ok(text
        .context("it is not text in UTF-8 or UTF-16")?
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n"))
}

/// The effective settings, as a settings file.
pub fn effective(command: &Command, matches: &ArgMatches) -> Result<String> {
    let setting = |flag: &Arg| {
        let name = flag.get_long().filter(|name| !["config", "check-config", "profile"].contains(name))?;
        let values = matches
            .try_get_raw(flag.get_id().as_str())
            .ok()??
            .map(|value| shown(name, &value.to_string_lossy()));
        let mut values: Vec<_> = values.collect();
        Some((
            name.to_owned(),
            if matches!(flag.get_action(), ArgAction::Append) { values.into() } else { values.pop()? },
        ))
    };
    Ok(serde_saphyr::to_string(&command.get_arguments().filter_map(setting).collect::<BTreeMap<_, Value>>())?)
}

fn shown(name: &str, value: &str) -> Value {
    match (name, value.split_once("://").zip(value.rsplit_once('@'))) {
        ("api-token", _) => "<secret>".into(),
        (_, Some(((scheme, _), (_, host)))) => format!("{scheme}://<secret>@{host}").into(),
        _ => serde_json::from_str(value)
            .ok()
            .filter(|it: &Value| it.is_boolean() || it.is_u64())
            .unwrap_or(value.into()),
    }
}
