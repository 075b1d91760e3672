//! Text or JSON logs on standard error.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{Layer, filter::Targets, fmt, layer::SubscriberExt};

/// The target of the records that join an access key to a pod. They are written at every level.
pub const AUDIT: &str = "interceptor::audit";

/// The form of log lines.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Sends the process's logs to its output. Call it once.
pub fn start(level: LevelFilter, format: Format) -> anyhow::Result<()> {
    // Libraries stay silent at any level: the AWS SDK and hyper would trace whole secrets.
    let ours = Targets::new()
        .with_target("interceptor", level)
        .with_target(AUDIT, LevelFilter::INFO);
    let layer = fmt::layer()
        .with_writer(std::io::stderr)
        .log_internal_errors(false);
    let layer = match format {
        Format::Text => layer.boxed(),
        Format::Json => layer.json().flatten_event(true).boxed(),
    };
    Ok(tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(layer).with(ours),
    )?)
}
