//! Aligned text, coloured on a terminal, or JSON or YAML.

use std::{
    fmt::Display,
    io::{ErrorKind, Write},
    process::exit,
};

use anstyle::{AnsiColor, Style};
use clap::{
    ValueEnum,
    builder::{PossibleValuesParser, TypedValueParser},
};
use comfy_table::{Table, presets::NOTHING};

/// What is as it should be.
pub const GOOD: Style = AnsiColor::Green.on_default();
/// What has failed.
pub const BAD: Style = AnsiColor::Red.on_default().bold();
/// What deserves a look.
pub const NOTE: Style = AnsiColor::Yellow.on_default();
/// Headings.
pub const STRONG: Style = Style::new().bold();
/// For the cluster's text, which must still pass through [`paint`].
pub const PLAIN: Style = Style::new();

#[derive(clap::Args)]
pub struct Output {
    /// How to print the result
    #[arg(short, long, value_name = "FORMAT", default_value = "text", value_parser = Format::and(&[]))]
    pub output: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    Yaml,
    Wide,
    Csv,
}

impl Format {
    /// Takes the formats that every command has, and these too.
    pub fn and(more: &[Self]) -> impl TypedValueParser<Value = Self> + use<> {
        let formats = [Self::Text, Self::Json, Self::Yaml].iter().chain(more);
        PossibleValuesParser::new(formats.filter_map(Self::to_possible_value))
            .try_map(|name| Self::from_str(&name, false))
    }
}

impl Output {
    /// Prints it in the chosen format.
    pub fn show<T: serde::Serialize>(&self, value: &T, as_text: impl FnOnce(&T) -> String) {
        print(match self.output {
            Format::Json => format!("{:#}", serde_json::json!(value)),
            Format::Yaml => yaml(value),
            _ => as_text(value),
        });
    }

    /// For a stream: one line, or one YAML document, for each value.
    pub fn show_line<T: serde::Serialize>(&self, value: &T, as_text: impl FnOnce(&T) -> String) {
        print(match self.output {
            Format::Json => serde_json::json!(value).to_string(),
            Format::Yaml => format!("---\n{}", yaml(value)),
            _ => as_text(value),
        });
    }
}

/// The same data as its JSON, which is YAML too.
fn yaml(value: &impl serde::Serialize) -> String {
    let json = serde_json::json!(value);
    serde_saphyr::to_string(&json).map_or_else(|_| json.to_string(), |text| text.trim_end().into())
}

/// Ends the program if the text is lost: quietly, as SIGPIPE would, when its reader has gone.
pub fn print(text: impl Display) {
    match writeln!(anstream::stdout(), "{text}") {
        Ok(()) => {}
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => exit(128 + libc::SIGPIPE),
        Err(cause) => {
            error(&anyhow::Error::new(cause).context("writing the output"));
            exit(2)
        }
    }
}

/// To standard error, with its causes.
pub fn error(error: &anyhow::Error) {
    let lines: Vec<_> = format!("{error:#}")
        .lines()
        .map(|line| paint(PLAIN, line))
        .collect();
    anstream::eprintln!("{} {}", paint(BAD, "error:"), lines.join("\n"));
}

/// To standard error.
pub fn warning(text: &str) {
    anstream::eprintln!("{} {}", paint(NOTE, "warning:"), paint(PLAIN, text));
}

/// Text from the cluster cannot move the cursor or start a line.
pub fn paint(style: Style, text: impl Display) -> String {
    let text: String = text
        .to_string()
        .chars()
        .map(|character| {
            if character.is_control() {
                ' '
            } else {
                character
            }
        })
        .collect();
    format!("{style}{text}{style:#}")
}

/// `ok` or `FAIL`.
pub fn mark(ok: bool) -> String {
    if ok {
        paint(GOOD, "ok")
    } else {
        paint(BAD, "FAIL")
    }
}

/// Cells must have been through [`paint`] if they hold the cluster's text.
pub fn table<const N: usize>(
    header: Option<[&str; N]>,
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING);
    table.add_rows(
        header
            .map(|names| names.map(|name| paint(STRONG, name)))
            .into_iter()
            .chain(rows),
    );
    table
        .column_iter_mut()
        .for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// What an answer leaves out, one line for each.
pub fn not_known(limits: &[String]) -> String {
    let lines = limits
        .iter()
        .map(|limit| format!("\n- {}", paint(PLAIN, limit)));
    paint(STRONG, "Not known:") + &lines.collect::<String>()
}
