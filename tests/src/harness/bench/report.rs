//! Figures, as a table, as JSON and as a chart.

use std::{collections::BTreeMap, fs, io::Write, path::Path};

use anyhow::Result;
use plotters::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{process::sh, seal};

/// In a benchmark's log folder, with one [`Figure`] on each line.
pub const FILE: &str = "figures";

/// Who is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Contender {
    Interceptor,
    Floor,
    Kube2iam,
}

/// One row of the table.
#[derive(Serialize, Deserialize)]
pub struct Figure {
    what: String,
    unit: String,
    values: BTreeMap<Contender, f64>,
}

/// Adds a figure to this benchmark's results.
pub fn record(
    what: impl Into<String>,
    unit: &str,
    values: impl IntoIterator<Item = (Contender, f64)>,
) -> Result<()> {
    let values = values
        .into_iter()
        .map(|(who, value)| (who, (value * 1000.0).round() / 1000.0))
        .collect();
    let figure = Figure {
        what: what.into(),
        unit: unit.into(),
        values,
    };
    let mut file = fs::File::options()
        .append(true)
        .create(true)
        .open(seal::logs().join(FILE))?;
    Ok(writeln!(file, "{}", json!(figure))?)
}

/// The same, where there is nothing to compare with.
pub fn record_ours(what: impl Into<String>, unit: &str, value: f64) -> Result<()> {
    record(what, unit, [(Contender::Interceptor, value)])
}

/// Of microseconds, in milliseconds.
pub fn percentile(micros: &[u64], percent: usize) -> f64 {
    let mut sorted = micros.to_vec();
    sorted.sort_unstable();
    sorted
        .get((sorted.len() * percent).div_ceil(100).saturating_sub(1))
        .map_or(0.0, |&micros| micros as f64 / 1000.0)
}

/// Its p50 and p99.
pub fn record_latency(what: &str, micros: &BTreeMap<Contender, Vec<u64>>) -> Result<()> {
    [50, 99].into_iter().try_for_each(|percent| {
        record(
            format!("{what}, p{percent}"),
            "ms",
            micros
                .iter()
                .map(|(&who, micros)| (who, percentile(micros, percent))),
        )
    })
}

impl Figure {
    /// Ours, divided by the other's.
    fn ratio(&self, other: Contender) -> Option<f64> {
        Some(self.values.get(&Contender::Interceptor)? / self.values.get(&other)?)
            .filter(|ratio| ratio.is_normal())
    }
}

/// In Markdown.
pub fn table(figures: &[Figure]) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::ASCII_MARKDOWN);
    table.set_header([
        "What",
        "Unit",
        "Interceptor",
        "Floor",
        "kube2iam",
        "÷ floor",
        "÷ kube2iam",
    ]);
    let shown = |value: Option<f64>| match value {
        None => String::new(),
        Some(whole) if whole.fract() == 0.0 || whole >= 100.0 => format!("{whole:.0}"),
        Some(value) => format!(
            "{value:.*}",
            if value >= 10.0 {
                1
            } else if value >= 1.0 {
                2
            } else {
                3
            }
        ),
    };
    for figure in figures {
        let values = [
            Contender::Interceptor,
            Contender::Floor,
            Contender::Kube2iam,
        ]
        .map(|who| figure.values.get(&who).copied());
        let ratios = [Contender::Floor, Contender::Kube2iam].map(|who| figure.ratio(who));
        table.add_row(
            [figure.what.clone(), figure.unit.clone()]
                .into_iter()
                .chain(values.map(shown))
                .chain(ratios.map(shown)),
        );
    }
    table.to_string()
}

/// As JSON, with a chart beside it.
pub fn save(figures: &[Figure], file: &Path) -> Result<()> {
    let machine = json!({
        "kernel": sh("uname -srm")?,
        "cores": std::thread::available_parallelism()?,
        "processor": sh("sed -n 's/^model name.*: //p' /proc/cpuinfo | head -1")?,
    });
    fs::write(
        file,
        format!("{:#}\n", json!({"machine": machine, "figures": figures})),
    )?;
    chart(figures, &file.with_extension("svg"))
}

/// The times and sizes that another contender has too, on a logarithmic scale.
fn chart(figures: &[Figure], file: &Path) -> Result<()> {
    let compared =
        |figure: &&Figure| figure.values.len() > 1 && ["ms", "MiB"].contains(&figure.unit.as_str());
    let rows: Vec<_> = figures.iter().filter(compared).rev().collect();
    if rows.is_empty() {
        return Ok(());
    }
    let area = SVGBackend::new(file, (900, 90 + 34 * rows.len() as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area);
    let chart = chart
        .margin(12)
        .x_label_area_size(40)
        .y_label_area_size(330);
    let mut chart =
        chart.build_cartesian_2d((0.05..20_000.0).log_scale(), -1..rows.len() as i32)?;
    let name = |row: &i32| {
        rows.get(*row as usize).map_or(String::new(), |figure| {
            format!("{} ({})", figure.what, figure.unit)
        })
    };
    let mut mesh = chart.configure_mesh();
    mesh.y_labels(rows.len() + 2)
        .y_label_formatter(&name)
        .x_label_formatter(&|value| format!("{value}"));
    // plotters puts the light lines of a whole-number axis far outside the picture.
    mesh.disable_y_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 15))
        .x_desc("less is better")
        .draw()?;
    for (who, colour) in [
        (Contender::Floor, RGBColor(150, 150, 150)),
        (Contender::Kube2iam, RGBColor(230, 120, 0)),
        (Contender::Interceptor, RGBColor(0, 100, 200)),
    ] {
        let points = rows
            .iter()
            .zip(0..)
            .filter_map(|(figure, row)| Some((*figure.values.get(&who)?, row)));
        let series =
            chart.draw_series(points.map(|point| Circle::new(point, 6, colour.filled())))?;
        series
            .label(format!("{who:?}").replace("Kube", "kube"))
            .legend(move |at| Circle::new(at, 6, colour.filled()));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::LowerRight)
        .background_style(WHITE)
        .label_font(("sans-serif", 15))
        .draw()?;
    Ok(area.present()?)
}
