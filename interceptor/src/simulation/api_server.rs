//! An API server in memory, which kube's real client talks to. It has one node and only sources of rules, so it
//! needs no selectors.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    future::pending,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, stream, stream::BoxStream};
use http_body_util::StreamBody;
use hyper::{Method, Request, Response, StatusCode, body::Frame};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

use crate::cluster::Api;

/// The name of the chart's ConfigMap.
pub const CHART_RULES: &str = "rules";
const LATENCY: Duration = Duration::from_millis(2);
/// Just within the time that a list is given.
const SLOW: Duration = Duration::from_secs(12);

type Reply = Response<StreamBody<BoxStream<'static, Result<Frame<Bytes>, Infallible>>>>;

/// The kinds of object that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Pods,
    Namespaces,
    ConfigMaps,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Pods, Self::Namespaces, Self::ConfigMaps];

    fn is_called(self, plural: &str) -> bool {
        format!("{self:?}").eq_ignore_ascii_case(plural)
    }
}

/// What is wrong with the requests for one kind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Objects are read at once, and arrive late.
    Slow,
    /// Reads get 429. Watches that are open go on.
    Throttled,
    /// Nothing arrives, and nothing ends.
    Silent,
}

#[derive(Default)]
struct Store {
    objects: BTreeMap<(Kind, String), Value>,
    /// Every watch event. The one at index `n` made version `n + 1`.
    events: Vec<(Kind, Value)>,
}

/// Its clones are one server.
#[derive(Clone, Default)]
pub struct ApiServer(watch::Sender<Store>);

impl ApiServer {
    /// Creates or replaces the object, and returns its version.
    pub fn put(&self, kind: Kind, object: Value) -> u64 {
        self.record(kind, "MODIFIED", object)
    }

    pub fn delete(&self, kind: Kind, object: Value) {
        self.record(kind, "DELETED", object);
    }

    fn record(&self, kind: Kind, verb: &str, mut object: Value) -> u64 {
        let version = self.0.borrow().events.len() + 1;
        object["metadata"]["resourceVersion"] = version.to_string().into();
        let key = (kind, object["metadata"]["name"].as_str().unwrap().into());
        let event = json!({"type": verb, "object": object});
        self.0.send_modify(|store| {
            store.events.push((kind, event));
            match verb {
                "DELETED" => store.objects.remove(&key),
                _ => store.objects.insert(key, object),
            };
        });
        version as u64
    }

    fn read(&self, kind: Kind, name: Option<&str>) -> Option<Value> {
        let store = self.0.borrow();
        if let Some(name) = name {
            return store.objects.get(&(kind, name.into())).cloned();
        }
        let of_kind = store.objects.iter().filter(|((of, _), _)| *of == kind);
        let items: Vec<_> = of_kind.map(|(_, object)| object).collect();
        let version = store.events.len().to_string();
        Some(json!({"metadata": {"resourceVersion": version}, "items": items}))
    }

    /// Waits for the first event of that kind after `version`.
    async fn event_after(&self, kind: Kind, version: usize) -> Value {
        let next = |store: &Store| {
            let mut later = store.events[version..].iter();
            later.find_map(|(of, event)| (*of == kind).then(|| event.clone()))
        };
        let mut store = self.0.subscribe();
        let store = store.wait_for(|store| next(store).is_some()).await;
        next(&store.unwrap()).unwrap()
    }
}

/// One daemon's way to the API server.
pub struct Link {
    server: ApiServer,
    pub faults: Mutex<BTreeMap<Kind, Fault>>,
    /// The version of the last rules that have arrived by it.
    pub rules_heard: Mutex<Option<u64>>,
}

impl Link {
    pub fn to(server: &ApiServer) -> Arc<Self> {
        Arc::new(Self {
            server: server.clone(),
            faults: Mutex::default(),
            rules_heard: Mutex::default(),
        })
    }

    /// For a process that has just started.
    pub fn api(self: &Arc<Self>) -> Arc<Api> {
        self.rules_heard.lock().take();
        let link = self.clone();
        Api::reached_by(move || {
            let link = link.clone();
            let service = tower::service_fn(move |request: Request<kube::client::Body>| {
                let reply = link.clone().answer(request.map(drop));
                async { Ok::<_, Infallible>(reply.await) }
            });
            Ok(kube::Client::new(service, "default"))
        })
    }

    fn fault(&self, kind: Kind) -> Option<Fault> {
        self.faults.lock().get(&kind).copied()
    }

    async fn answer(self: Arc<Self>, request: Request<()>) -> Reply {
        sleep(LATENCY).await;
        if request.method() == Method::POST {
            return whole(StatusCode::CREATED, &json!({"metadata": {}}));
        }
        let path: Vec<_> = request.uri().path().split('/').skip(3).collect();
        let (plural, name) = match path[..] {
            [plural] | [_, _, plural] => (plural, None),
            [plural, name] | [_, _, plural, name] => (plural, Some(name)),
            _ => panic!("nobody asks for {path:?}"),
        };
        let kind = Kind::ALL.into_iter().find(|kind| kind.is_called(plural));
        let kind = kind.unwrap();
        let query = request.uri().query().unwrap_or_default().split('&');
        let query: HashMap<_, _> = query.filter_map(|pair| pair.split_once('=')).collect();

        let found = self.server.read(kind, name);
        match self.fault(kind) {
            Some(Fault::Silent) => pending().await,
            _ if query.contains_key("watch") => return self.watch(kind, &query),
            Some(Fault::Throttled) => return failure(StatusCode::TOO_MANY_REQUESTS),
            Some(Fault::Slow) => sleep(SLOW).await,
            None => {}
        }
        let Some(found) = found else {
            return failure(StatusCode::NOT_FOUND);
        };
        for object in found["items"].as_array().into_iter().flatten() {
            self.note_arrival(kind, object);
        }
        whole(StatusCode::OK, &found)
    }

    fn watch(self: Arc<Self>, kind: Kind, query: &HashMap<&str, &str>) -> Reply {
        let end = Instant::now() + Duration::from_secs(query["timeoutSeconds"].parse().unwrap());
        let first = query["resourceVersion"].parse().unwrap();
        let events = stream::unfold((self, first), move |(link, version)| async move {
            let event = timeout_at(end, link.server.event_after(kind, version)).await;
            if link.fault(kind) == Some(Fault::Silent) {
                return pending().await;
            }
            let event = event.ok()?;
            link.note_arrival(kind, &event["object"]);
            let version = version_of(&event["object"]) as usize;
            Some((line(&event), (link, version)))
        });
        Response::new(StreamBody::new(events.boxed()))
    }

    fn note_arrival(&self, kind: Kind, object: &Value) {
        if kind == Kind::ConfigMaps && object["metadata"]["name"] == CHART_RULES {
            *self.rules_heard.lock() = Some(version_of(object));
        }
    }
}

fn version_of(object: &Value) -> u64 {
    let version = object["metadata"]["resourceVersion"].as_str();
    version.unwrap().parse().unwrap()
}

fn line(value: &Value) -> Result<Frame<Bytes>, Infallible> {
    Ok(Frame::data(format!("{value}\n").into()))
}

fn whole(status: StatusCode, body: &Value) -> Reply {
    let mut reply = Response::new(StreamBody::new(stream::iter([line(body)]).boxed()));
    *reply.status_mut() = status;
    reply
}

fn failure(status: StatusCode) -> Reply {
    let reason = status.canonical_reason().unwrap().replace(' ', "");
    let body = json!({"status": "Failure", "code": status.as_u16(), "reason": reason});
    whole(status, &body)
}
