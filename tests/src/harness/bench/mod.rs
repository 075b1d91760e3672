pub const SCENARIOS: &[crate::runner::Scenario] = &[];
pub fn run(_: &[crate::runner::Scenario], _: Option<&std::path::Path>) -> anyhow::Result<()> {
    Ok(())
}
