//! Reports on the agent: to its probes, to Prometheus and to the commands.

mod commands;
mod explain;
mod inventory;
mod pages;
mod status;
mod steps;

use std::sync::Arc;

pub use self::commands::handler;
use super::{datapath::Datapath, duty::DutyCell, observer::Observer};
use crate::{
    aws::MetadataService,
    broker::{Broker, Roster, RuleKeeper},
    cluster::Watch,
    formats::{
        readiness::{self, Outstanding},
        report::{Mode, WatchHealth},
    },
    gate::Gate,
    settings::AgentFlags,
};

/// Reads the agent's parts, and changes nothing but by a flush.
pub struct Inspector {
    pub flags: Arc<AgentFlags>,
    pub node: String,
    pub duty: DutyCell,
    pub watches: Vec<Arc<Watch>>,
    pub broker: Arc<Broker>,
    pub metadata: Arc<MetadataService>,
    pub datapath: Arc<Datapath>,
    pub gate: Arc<Gate>,
    pub observer: Arc<Observer>,
    pub rules: Arc<RuleKeeper>,
}

impl Inspector {
    fn roster(&self) -> &Roster {
        &self.broker.resolver.roster
    }

    /// As the kernel has it, whichever agent is on duty.
    fn mode(&self) -> Mode {
        self.datapath.kernel.maps.mode().unwrap_or_default()
    }

    fn watch_health(&self) -> Vec<WatchHealth> {
        self.watches.iter().map(|watch| watch.health()).collect()
    }

    fn outstanding(&self) -> Outstanding {
        let mut outstanding = self.duty.now().outstanding();
        outstanding.extend(readiness::unlisted(&self.watch_health()));
        outstanding.extend(self.rules.outstanding());
        outstanding
    }
}
