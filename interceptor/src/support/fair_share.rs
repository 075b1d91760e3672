//! A budget of connections that nobody can use up.
//!
//! A newcomer always gets in. When there is no room, the oldest connection of whoever has the most
//! makes way. So a crowd only ever crowds itself out.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    hash::Hash,
    sync::Arc,
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// Which of these is to make way in a full table: the oldest item of the holder that has the most.
pub fn least_missed<Item, Holder: Hash + Eq, Since: Ord>(
    items: impl Iterator<Item = (Item, Holder, Since)> + Clone,
) -> Option<Item> {
    let mut counts = HashMap::<Holder, usize>::new();
    for (_, holder, _) in items.clone() {
        *counts.entry(holder).or_default() += 1;
    }
    let ranked = items.map(|(item, holder, since)| ((Reverse(counts[&holder]), since), item));
    let least = ranked.min_by(|(left, _), (right, _)| left.cmp(right));
    least.map(|(_, item)| item)
}

/// Places, shared among holders of type `H`.
pub struct FairShare<H> {
    in_all: usize,
    for_each: usize,
    places: Arc<Mutex<Places<H>>>,
}

/// Dropping it frees the place.
pub struct Place<H: Hash + Eq> {
    places: Arc<Mutex<Places<H>>>,
    holder: H,
    serial: u64,
}

struct Places<H> {
    /// For each holder, oldest first: how to end each of its connections.
    held: HashMap<H, BTreeMap<u64, CancellationToken>>,
    taken: usize,
    last_serial: u64,
}

impl<H: Hash + Eq + Clone> FairShare<H> {
    /// With this many places `in_all`, of which one holder may have `for_each`.
    pub fn new(in_all: usize, for_each: usize) -> Self {
        let places = Places {
            held: HashMap::new(),
            taken: 0,
            last_serial: 0,
        };
        Self {
            in_all,
            for_each,
            places: Arc::new(Mutex::new(places)),
        }
    }

    /// Takes a place. `evicted` is cancelled if it has to make way, and its connection must then end.
    pub fn admit(&self, holder: H, evicted: CancellationToken) -> Place<H> {
        let mut places = self.places.lock();
        if places
            .held
            .get(&holder)
            .is_some_and(|own| own.len() >= self.for_each)
        {
            places.evict_oldest_of(&holder);
        } else if places.taken >= self.in_all
            && let Some(largest) = places.largest_holder()
        {
            places.evict_oldest_of(&largest);
        }
        places.last_serial += 1;
        places.taken += 1;
        let serial = places.last_serial;
        places
            .held
            .entry(holder.clone())
            .or_default()
            .insert(serial, evicted);
        Place {
            places: self.places.clone(),
            holder,
            serial,
        }
    }
}

impl<H: Hash + Eq + Clone> Places<H> {
    /// Of equals, the one that has waited longest.
    fn largest_holder(&self) -> Option<H> {
        let size = |own: &BTreeMap<u64, _>| (own.len(), Reverse(own.keys().next().copied()));
        self.held
            .iter()
            .max_by_key(|(_, own)| size(own))
            .map(|(holder, _)| holder.clone())
    }

    fn evict_oldest_of(&mut self, holder: &H) {
        let oldest = self
            .held
            .get(holder)
            .and_then(|own| own.keys().next().copied());
        if let Some(connection) = oldest.and_then(|serial| self.free(holder, serial)) {
            connection.cancel();
        }
    }
}

impl<H: Hash + Eq> Places<H> {
    fn free(&mut self, holder: &H, serial: u64) -> Option<CancellationToken> {
        let own = self.held.get_mut(holder)?;
        let connection = own.remove(&serial)?;
        if own.is_empty() {
            self.held.remove(holder);
        }
        self.taken -= 1;
        Some(connection)
    }
}

impl<H: Hash + Eq> Drop for Place<H> {
    fn drop(&mut self) {
        self.places.lock().free(&self.holder, self.serial);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admit(share: &FairShare<char>, holders: &str) -> Vec<(Place<char>, CancellationToken)> {
        let one = |holder| {
            let evicted = CancellationToken::new();
            (share.admit(holder, evicted.clone()), evicted)
        };
        holders.chars().map(one).collect()
    }

    /// Each holder in the order of arrival, or a dot for a connection that made way.
    fn survivors(share: &FairShare<char>, holders: &str) -> String {
        let shown = |(place, evicted): &(Place<char>, CancellationToken)| {
            if evicted.is_cancelled() {
                '.'
            } else {
                place.holder
            }
        };
        admit(share, holders).iter().map(shown).collect()
    }

    #[test]
    fn the_largest_holder_makes_way() {
        assert_eq!(survivors(&FairShare::new(4, 4), "qaaaaaab"), "q....aab");
        assert_eq!(survivors(&FairShare::new(9, 2), "aaaq"), ".aaq");
        assert_eq!(survivors(&FairShare::new(2, 2), "abc"), ".bc");
    }

    #[test]
    fn a_place_is_freed_once() {
        let share = FairShare::new(2, 2);
        drop(admit(&share, "aaab"));
        assert!(share.places.lock().held.is_empty());
        assert_eq!(survivors(&share, "aaa"), ".aa");
    }
}
