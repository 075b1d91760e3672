//! Reads the command line.

use std::env;

use anyhow::Result;
use clap::{Arg, Command};

use super::{output, settings_file};
use crate::{compat::Profile, settings::arguments};

/// A command line, with its settings file and its profile applied.
pub struct Invocation {
    pub matches: clap::ArgMatches,
    /// The flags before any profile was applied.
    pub typed: Vec<String>,
    /// One for each flag that was left out.
    pub warnings: Vec<String>,
}

impl Invocation {
    /// Ends the program if clap has something to say instead.
    pub fn read() -> Result<Self> {
        let mut words: Vec<_> = env::args_os()
            .map(|word| word.to_string_lossy().into_owned())
            .collect();
        let command = super::command();
        command_first(&command, &mut words);
        let subcommand = words.get(1).and_then(|name| command.find_subcommand(name));
        let has_settings = |subcommand: &&clap::Command| {
            subcommand
                .get_arguments()
                .any(|flag| flag.get_id() == "profile")
        };
        let Some(subcommand) = subcommand.filter(has_settings) else {
            return Ok(Self {
                matches: command.get_matches_from(words),
                typed: Vec::new(),
                warnings: Vec::new(),
            });
        };
        let typed = words.split_off(2);
        #[cfg(target_os = "linux")]
        let typed = [super::node::inherited_flags(subcommand.get_name()), typed].concat();
        let typed = settings_file::with_settings_file(&typed)?;
        let profile = arguments::profile(&typed, "--profile").unwrap_or(Profile::Default);
        let dialect = arguments::profile(&typed, "--from")
            .filter(|from| *from != Profile::Default)
            .unwrap_or(profile);
        let expanded = arguments::expand(subcommand, &typed, profile, dialect)?;
        words.extend(expanded.arguments);
        let quoted = arguments::quoted_values(&typed);
        let matches = arguments::parse(command.clone(), words, subcommand, dialect)
            .inspect_err(|_| quoted.iter().for_each(|warning| output::warning(warning)));
        let matches = matches.or_else(|error| match error.downcast::<clap::Error>() {
            Ok(error) => error.exit(),
            Err(error) => Err(error),
        })?;
        Ok(Self {
            matches,
            typed,
            warnings: [expanded.warnings, quoted].concat(),
        })
    }
}

/// As with kubectl, flags may stand before the command. A namespace can be called `status` too.
fn command_first(all: &Command, words: &mut [String]) {
    if words.get(1).is_none_or(|first| !first.starts_with('-')) {
        return;
    }
    let is_command = |place: &usize| {
        let is_value_of = |flag: &Arg| {
            arguments::takes_next_word(flag)
                && arguments::after_name(flag, &words[place - 1]) == Some("")
        };
        all.find_subcommand(&words[*place])
            .is_some_and(|command| !command.get_arguments().any(is_value_of))
    };
    if let Some(place) = (2..words.len()).find(is_command) {
        words[1..=place].rotate_right(1);
    }
}
