pub mod clients;
pub const SCENARIOS: &[crate::runner::Scenario] = &[];
