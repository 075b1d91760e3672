//! A thousand nodes' watches of their pods, against an API server in memory, on paused time.

use std::{convert::Infallible, future::ready, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http_body_util::StreamBody;
use hyper::{Request, Response, body::Frame};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{Api, Change, Everything, Resource, Watch, api::Busy};
use crate::model::Pod;

const NODES: usize = 1000;
const PERIOD: Duration = Duration::from_secs(20);
const ASKED_WAIT: Duration = Duration::from_secs(8);
const NO_PODS: &str = r#"{"metadata": {"resourceVersion": "1"}, "items": []}"#;
const TOO_OLD: &str = r#"{"type": "ERROR", "object": {"status": "Failure", "code": 410}}"#;

#[derive(Default)]
struct ControlPlane {
    lists: Mutex<Vec<Instant>>,
    refuses_lists: Mutex<bool>,
    /// What each open watch is told last, when it `stops`.
    last_words: Mutex<&'static str>,
    stops: Notify,
}

impl ControlPlane {
    async fn with_fleet() -> Arc<Self> {
        let control_plane = Arc::new(Self::default());
        let serving = control_plane.clone();
        let api = Api::reached_by(move || {
            let serving = serving.clone();
            let respond = move |request: Request<_>| {
                let is_watch = request.uri().to_string().contains("watch=true");
                let body = serving.clone().answer(is_watch);
                let is_refused = !is_watch && *serving.refuses_lists.lock();
                let body = stream::once(body).map(|text| Ok::<_, Infallible>(Frame::data(text)));
                ready(match is_refused {
                    true => Err(Busy(ASKED_WAIT)),
                    false => Ok(Response::new(StreamBody::new(body))),
                })
            };
            Ok(kube::Client::new(tower::service_fn(respond), "default"))
        });
        for _ in 0..NODES {
            let ignore = |_: Change<Pod>| ready(());
            Watch::start(
                &api,
                Resource::all::<Pod>(),
                PERIOD,
                Arc::new(Everything),
                ignore,
            );
        }
        sleep(Duration::from_secs(5)).await;
        assert_eq!(control_plane.lists.lock().drain(..).count(), NODES);
        control_plane
    }

    fn answer(self: Arc<Self>, is_watch: bool) -> impl Future<Output = Bytes> {
        if !is_watch {
            self.lists.lock().push(Instant::now());
        }
        async move {
            if !is_watch {
                return NO_PODS.into();
            }
            let stopped = timeout(PERIOD, self.stops.notified()).await;
            stopped.map_or("", |()| *self.last_words.lock()).into()
        }
    }

    fn stop(&self, last_words: &'static str) {
        *self.last_words.lock() = last_words;
        self.stops.notify_waiters();
    }

    fn lists_in_busiest_second(&self) -> usize {
        let lists = self.lists.lock();
        let in_second_from = |first: usize| {
            lists[first..].partition_point(|&at| at < lists[first] + Duration::from_secs(1))
        };
        (0..lists.len()).map(in_second_from).max().unwrap()
    }
}

#[tokio::test(start_paused = true)]
async fn a_roll_of_the_control_plane_spreads_the_lists() {
    for last_words in ["", TOO_OLD] {
        let control_plane = ControlPlane::with_fleet().await;
        control_plane.stop(last_words);
        sleep(PERIOD).await;
        assert_eq!(control_plane.lists.lock().len(), NODES);
        assert!(control_plane.lists_in_busiest_second() < NODES / 5);
    }
}

#[tokio::test(start_paused = true)]
async fn no_list_comes_before_the_wait_that_was_asked_for() {
    let control_plane = ControlPlane::with_fleet().await;
    *control_plane.refuses_lists.lock() = true;
    control_plane.stop(TOO_OLD);
    sleep(ASKED_WAIT).await;
    assert!(control_plane.lists.lock().len() <= NODES);

    *control_plane.refuses_lists.lock() = false;
    sleep(2 * PERIOD).await;
    assert!(control_plane.lists.lock().len() > NODES);
}
