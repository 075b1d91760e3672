//! Shares a source's capacity among namespaces, so that one's slow or many fetches delay no other's.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::sleep};

/// How long a fetch waits for a common place. SDKs wait only a second in all.
const PATIENCE: Duration = Duration::from_millis(100);

/// A fetch needs a place. Namespaces take turns at the common ones.
/// Each has one more of its own, for when those stay taken.
pub struct Turns {
    common: Semaphore,
    namespaces: Mutex<HashMap<String, Weak<Queue>>>,
}

/// One namespace's fetches.
struct Queue {
    /// Only its first in line waits for a place.
    front: Semaphore,
    own_place: Semaphore,
}

impl Turns {
    pub fn new(common_places: usize) -> Self {
        Self {
            common: Semaphore::new(common_places),
            namespaces: Mutex::default(),
        }
    }

    /// Runs `fetch` once the namespace has a place.
    pub async fn take<T>(&self, namespace: &str, fetch: impl Future<Output = T>) -> T {
        let queue = self.queue_of(namespace);
        let front = queue.front.acquire().await;
        let own_place = async {
            sleep(PATIENCE).await;
            queue.own_place.acquire().await
        };
        let _place = tokio::select! {
            biased;
            place = self.common.acquire() => place,
            place = own_place => place,
        };
        drop(front);
        fetch.await
    }

    fn queue_of(&self, namespace: &str) -> Arc<Queue> {
        let mut namespaces = self.namespaces.lock();
        if let Some(queue) = namespaces.get(namespace).and_then(Weak::upgrade) {
            return queue;
        }
        namespaces.retain(|_, queue| queue.strong_count() > 0);
        let queue = Arc::new(Queue {
            front: Semaphore::new(1),
            own_place: Semaphore::new(1),
        });
        namespaces.insert(namespace.into(), Arc::downgrade(&queue));
        queue
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::Instant;

    use super::*;

    /// When each of the quiet namespace's fetches begins, behind a crowd's that take `each`.
    async fn waits_behind(crowds: &[&str], each: Duration) -> Vec<Duration> {
        let (turns, began) = (Turns::new(4), Instant::now());
        let crowd = crowds.iter().cycle().take(200);
        let crowd = crowd.map(|name| turns.take(name, async { sleep(each).await }));
        let quiet = (0..3).map(|_| turns.take("quiet", async { began.elapsed() }));
        let quiet = async {
            tokio::task::yield_now().await;
            join_all(quiet).await
        };
        tokio::join!(join_all(crowd), quiet).1
    }

    #[tokio::test(start_paused = true)]
    async fn slow_fetches_keep_no_other_namespace_waiting() {
        let waits = waits_behind(&["a", "b", "c"], Duration::from_secs(10)).await;
        assert_eq!(waits, [PATIENCE, 2 * PATIENCE, 3 * PATIENCE]);
    }

    #[tokio::test(start_paused = true)]
    async fn many_fetches_take_turns_with_another_namespaces() {
        let each = Duration::from_millis(10);
        let waits = waits_behind(&["a"], each).await;
        assert!(waits.iter().all(|&wait| wait <= 3 * each), "{waits:?}");
    }
}
