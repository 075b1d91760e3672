//! Keeps one pod's history short, and what matters in it.

use std::{cell::LazyCell, collections::VecDeque};

use super::Denial;
use crate::{
    formats::{
        Call, Cause, Finding, Outcome, Route,
        history::{CallGroup, History},
        report::SessionName,
    },
    support::fair_share::least_missed,
};

/// A little more than two fetches.
const REMEMBERED_CALLS: usize = 8;
/// Room for a few containers that each fetch, fail in some way, and are blocked from some paths.
const REMEMBERED_GROUPS: usize = 16;
/// As many as a pod may have in ten minutes.
const REMEMBERED_SESSIONS: usize = 32;

/// The name of a call's container. Most calls never need it.
type Container<'a> = LazyCell<Option<String>, &'a dyn Fn() -> Option<String>>;

impl History {
    /// Returns whether it tells anything new, and so is worth a checkpoint.
    pub(super) fn record(
        &mut self,
        call: Call,
        failed: Option<Denial>,
        container: &dyn Fn() -> Option<String>,
    ) -> bool {
        let container = &Container::new(container);
        self.used_imdsv1 |= !call.imdsv2;
        let is_served = matches!(call.outcome, Outcome::Served | Outcome::Relayed);
        let mut is_news = is_served && self.mend(call.route, container);
        if failed.is_some()
            || is_served && matches!(call.route, Route::RoleName | Route::Credentials)
        {
            is_news |= self.add_to_group(&call, failed, container);
        }
        remember(&mut self.calls, call, REMEMBERED_CALLS);
        is_news
    }

    /// Notes a session that the pod now holds.
    pub(super) fn gave(&mut self, session: SessionName) {
        if !self.given.contains(&session) {
            remember(&mut self.given, session, REMEMBERED_SESSIONS);
        }
    }

    /// Just what one cgroup has done.
    pub(super) fn of_cgroup(mut self, cgroup: u64) -> Self {
        self.calls.retain(|call| call.cgroup == cgroup);
        self.groups.retain(|group| group.cgroup == cgroup);
        self
    }

    /// A call that is served shows that its container's earlier failures on that way are over. Returns
    /// whether there were any.
    fn mend(&mut self, served: Route, container: &Container) -> bool {
        let is_of_another = |failure: &CallGroup| {
            failure.container.is_some() && container.is_some() && failure.container != **container
        };
        let mut has_mended = false;
        for group in self.groups.iter_mut().filter(|group| !group.is_mended) {
            let is_on_its_way = match group.finding.cause {
                Cause::Served | Cause::PathBlocked => false,
                Cause::MetadataDown => group.route == served,
                _ => group.route == served || served == Route::Credentials,
            };
            group.is_mended = is_on_its_way && !is_of_another(group);
            has_mended |= group.is_mended;
        }
        has_mended
    }

    /// Returns whether it is a new one, or has come back.
    fn add_to_group(&mut self, call: &Call, failed: Option<Denial>, container: &Container) -> bool {
        let cause = failed
            .as_ref()
            .map_or(Cause::Served, |failed| failed.finding.cause);
        let path = failed
            .as_ref()
            .and_then(|failed| failed.blocked_path.clone());
        let is_alike = |known: &CallGroup| {
            (known.route, known.finding.cause) == (call.route, cause) && known.path == path
        };
        let all = &self.groups;
        let of_cgroup = all
            .iter()
            .position(|known| is_alike(known) && known.cgroup == call.cgroup);
        // A container that restarts has a new cgroup.
        let of_earlier_life = || {
            all.iter().position(|known| {
                is_alike(known) && container.is_some() && known.container == **container
            })
        };
        if let Some(index) = of_cgroup.or_else(of_earlier_life) {
            let known = &mut self.groups[index];
            known.cgroup = call.cgroup;
            let has_relapsed = std::mem::take(&mut known.is_mended);
            known.relapses = known.relapses.saturating_add(has_relapsed.into());
            known.last = call.time;
            known.count += 1;
            if let Some(failed) = failed {
                known.finding = *failed.finding;
            }
            return has_relapsed;
        }
        self.make_room();
        self.groups.push(CallGroup {
            cgroup: call.cgroup,
            container: (**container).clone(),
            route: call.route,
            finding: failed.map_or(Finding::new(cause, ""), |failed| *failed.finding),
            path,
            last: call.time,
            count: 1,
            is_mended: false,
            relapses: 0,
        });
        true
    }

    /// The oldest of the commonest cause goes, so that a crawler cannot push out the one fetch.
    fn make_room(&mut self) {
        let all = self.groups.iter().enumerate();
        let all = all.map(|(place, one)| (place, one.finding.cause, one.last));
        if self.groups.len() >= REMEMBERED_GROUPS
            && let Some(index) = least_missed(all)
        {
            self.groups.remove(index);
        }
    }
}

/// Adds an item to a bounded list, whose oldest makes way.
pub(super) fn remember<T>(recent: &mut VecDeque<T>, item: T, most: usize) {
    if recent.len() >= most {
        recent.pop_front();
    }
    recent.push_back(item);
}
