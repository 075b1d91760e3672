//! Reports on the agent: to its probes, to Prometheus and to the commands.

mod commands;
mod early_pods;
mod explain;
mod inventory;
mod pages;
mod status;
mod steps;

use std::sync::Arc;

pub use self::commands::handler;
use super::{
    checkpoint::Checkpoints, datapath::Datapath, discovery::Discovery, duty::DutyCell,
    ledger::Ledger, observer::Observer, record::Record,
};
use crate::{
    aws::{InstanceOptions, MetadataService},
    broker::{Broker, Roster, RuleKeeper},
    cluster::Watch,
    formats::{
        readiness::{self, Outstanding},
        report::{Mode, WatchHealth},
    },
    gate::Gate,
    imds::Admission,
    settings::AgentFlags,
};

/// Reads the agent's parts, and changes nothing but by a flush or an acknowledgement.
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
    pub discovery: Arc<Discovery>,
    pub instance: Arc<InstanceOptions>,
    pub admission: Arc<Admission>,
    pub ledger: Arc<Ledger>,
    pub record: Arc<Record>,
    pub checkpoints: Arc<Checkpoints>,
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
        let duty = self.duty.now();
        let mut outstanding = duty.outstanding();
        outstanding.extend(readiness::unlisted(&self.watch_health()));
        outstanding.extend(self.rules.outstanding());
        outstanding.extend(self.discovery.outstanding());
        outstanding.extend(self.spared_add_ons());
        if !duty.listed && !readiness::is_blocking(&outstanding) {
            outstanding.insert("lists".into(), "they are being taken in".into());
        }
        outstanding
    }
}
