//! The roster's service accounts. A change to one has its pods decided about anew.

use std::{sync::Arc, time::Duration};

use super::{Arrival, Roster};
use crate::{
    cluster::{Api, Change, Resource, Watch},
    model::{Pod, ServiceAccount},
};

impl Roster {
    /// Starts a watch on the current thread: of one namespace's accounts, or of all.
    pub fn follow_service_accounts(
        self: &Arc<Self>,
        api: &Arc<Api>,
        namespace: Option<&'static str>,
        period: Duration,
    ) -> Arc<Watch> {
        let resource = Resource {
            namespace: namespace.map(Into::into),
            ..Resource::all::<ServiceAccount>()
        };
        self.follow(api, resource, period, move |roster, change| {
            roster.on_service_accounts(namespace, change)
        })
    }

    fn on_service_accounts(&self, watched: Option<&str>, change: Change<ServiceAccount>) {
        let key = |account: &ServiceAccount| (account.namespace.clone(), account.name.clone());
        let is_watched = |namespace: &str| watched.is_none_or(|watched| watched == namespace);
        let turn = self.turn.lock();
        let mut known = self.known.write();
        let accounts = &mut known.service_accounts;
        let changed = match change {
            Change::All(all) => {
                accounts.retain(|(namespace, _), _| !is_watched(namespace));
                accounts.extend(
                    all.into_iter()
                        .map(|account| (key(&account), Arc::new(account))),
                );
                None
            }
            Change::Put(new) => {
                let old = accounts.insert(key(&new), Arc::new(new.clone()));
                if old.is_some_and(|old| old.annotations == new.annotations) {
                    return;
                }
                Some(new)
            }
            Change::Gone(old) => {
                accounts.remove(&key(&old));
                Some(old)
            }
        };
        drop(known);
        drop(turn);
        let is_affected = |pod: &Pod| match &changed {
            Some(account) => {
                pod.namespace == account.namespace && pod.service_account == account.name
            }
            None => is_watched(&pod.namespace),
        };
        self.reconsider(is_affected, Arrival::Alone);
    }
}
