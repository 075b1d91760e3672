//! Checks `docs/settings.md` against the real flags and chart values.

use std::{collections::BTreeSet, env, fs};

use clap::Arg;
use serde_json::Value;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");
const VALUES: &str = include_str!("../../../deploy/chart/values.yaml");

fn rows(command: &str) -> Vec<String> {
    let row = |flag: &Arg| {
        let choices: Vec<_> = flag
            .get_possible_values()
            .iter()
            .map(|choice| choice.get_name().to_owned())
            .collect();
        let value = match flag.get_value_names() {
            Some([name]) if name == "BOOL" => String::new(),
            Some([name]) if choices.is_empty() => format!(" {name}"),
            _ => format!(" {}", choices.join(r"\|")),
        };
        let default = flag
            .get_default_values()
            .first()
            .map(|value| value.to_string_lossy())
            .filter(|value| value != "false");
        let variable = flag
            .get_env()
            .map(|name| format!("${}", name.display()).into());
        let defaults: Vec<_> = variable
            .into_iter()
            .chain(default)
            .map(|default| format!("`{default}`"))
            .collect();
        Some(format!(
            "| `--{}{value}` | {} | {} |\n",
            flag.get_long()?,
            defaults.join(", else "),
            flag.get_help()?
        ))
    };
    crate::cli::command()
        .find_subcommand(command)
        .unwrap()
        .get_arguments()
        .filter_map(row)
        .collect()
}

#[test]
fn the_flag_tables_are_the_real_flags() {
    let agent = rows("agent");
    let server = rows("server");
    let table = |title: &str, rows: &[String], others: &[String], shared: bool| {
        let rows: String = rows
            .iter()
            .filter(|row| others.contains(row) == shared)
            .cloned()
            .collect();
        format!("\n### {title}\n\n| Flag | Default | Meaning |\n|---|---|---|\n{rows}")
    };
    let page = fs::read_to_string(PAGE).unwrap();
    let expected = [
        page.split("\n### ").next().unwrap().into(),
        table("The agent and the server", &agent, &server, true),
        table("The agent", &agent, &server, false),
        table("The server", &server, &agent, false),
    ]
    .concat();
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(PAGE, &expected).unwrap();
    }
    assert_eq!(
        fs::read_to_string(PAGE).unwrap(),
        expected,
        "run this with UPDATE_DOCS=1"
    );
}

#[test]
fn the_value_table_has_the_charts_values_and_no_others() {
    fn leaves(path: String, value: &Value) -> Vec<String> {
        match value.as_object().filter(|fields| !fields.is_empty()) {
            Some(fields) if !path.ends_with("resources.") && !path.ends_with("nodeSelector.") => {
                fields
                    .iter()
                    .flat_map(|(name, value)| leaves(format!("{path}{name}."), value))
                    .collect()
            }
            _ => vec![path.trim_end_matches('.').into()],
        }
    }
    let page = fs::read_to_string(PAGE).unwrap();
    let section = page
        .split("\n## ")
        .find(|section| section.starts_with("Chart values"))
        .unwrap();
    let first_cells = section.lines().filter_map(|line| line.split('|').nth(1));
    let documented: BTreeSet<_> = first_cells
        .flat_map(|cell| cell.split('`').skip(1).step_by(2))
        .collect();
    let real = leaves(String::new(), &serde_saphyr::from_str(VALUES).unwrap());
    assert_eq!(documented, real.iter().map(String::as_str).collect());
}
