//! All that the agent reads once before it is ready. The guard waits for none of it.

use std::sync::Arc;

use super::{
    Discovery,
    duty::{DutyCell, Event},
};
use crate::{
    aws::{InstanceOptions, MetadataService},
    broker::{Lease, PodResolver, RuleKeeper},
    cluster::Watch,
};

/// The parts that must each have read something before the agent is ready.
pub struct FirstReading {
    pub resolver: Arc<PodResolver>,
    pub watches: Vec<Arc<Watch>>,
    pub rules: Arc<RuleKeeper>,
    pub discovery: Arc<Discovery>,
    pub instance: Arc<InstanceOptions>,
    pub metadata: Arc<MetadataService>,
    /// They have no pods until those can be decided about.
    pub restored_sessions: Vec<Lease>,
}

impl FirstReading {
    /// Then it follows the instance's options and its profile, for ever.
    pub async fn report_to(self, duty: DutyCell) {
        let roster = &self.resolver.roster;
        let has_rules = async {
            if !roster.rules().are_usable() {
                self.rules.settled().await;
            }
        };
        let can_decide = async {
            let static_pods = self.resolver.survey_static_pods();
            tokio::join!(self.discovery.complete(roster), static_pods, has_rules);
            drop(self.restored_sessions);
            self.discovery.confirm(roster).await;
        };
        let (has_measured, ..) = tokio::join!(
            self.instance.refresh(&self.metadata),
            Watch::all_listed(&self.watches),
            self.rules.settled(),
            can_decide,
        );
        duty.report(Event::Listed);
        tokio::join!(
            self.instance.follow(&self.metadata, has_measured),
            self.discovery.follow(roster)
        );
    }
}
