//! Test pods: their manifests, and the probe inside each.

use std::{
    io::Write,
    net::SocketAddr,
    os::unix::net::UnixStream,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use interceptor_tests::{
    client::{self, Credentials, Dial, METADATA, METADATA_MAPPED, METADATA_V6, Reply, TOKEN},
    order::{Order, Outcome, Repeat, Tally},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{NODE, api::Api};
use crate::{
    aws::{Mark, OTHER_PORT},
    process::{eventually, patience},
};

/// Probes listen here. A real pod has the folder at the same path.
pub const SOCKETS: &str = "/run/world/probes";
/// It has the probe, a shell and curl.
pub const IMAGE: &str = "local/tools:1";

/// The whole key of one of ours.
pub fn annotation(name: &str) -> String {
    format!("iam.amazonaws.com/{name}")
}

/// The manifest of one pod.
#[derive(Clone)]
pub struct Spec {
    pub manifest: Value,
    id: usize,
}

/// `title` is `namespace/name`.
pub fn pod(title: &str) -> Spec {
    static MADE: AtomicUsize = AtomicUsize::new(0);
    let (namespace, name) = title.split_once('/').unwrap_or(("default", title));
    let manifest = json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {
            "nodeName": NODE, "containers": [], "automountServiceAccountToken": false, "enableServiceLinks": false,
            "volumes": [{"name": "probes", "hostPath": {"path": SOCKETS}}],
        },
    });
    Spec {
        manifest,
        id: MADE.fetch_add(1, Relaxed),
    }
    .container("app")
}

impl Spec {
    /// Sets the value at a path such as `spec.hostNetwork`. `+` adds to a list.
    pub fn with(mut self, path: &str, value: impl serde::Serialize) -> Self {
        let place = path.split('.').fold(&mut self.manifest, |place, step| {
            match step.parse::<usize>() {
                Ok(index) => &mut place[index],
                Err(_) if step == "+" => {
                    let end = super::api::items(place).len();
                    *place = [super::api::items(place), &[Value::Null]].concat().into();
                    &mut place[end]
                }
                Err(_) => &mut place[step],
            }
        });
        *place = json!(value);
        self
    }

    /// A key without a slash is one of ours.
    pub fn annotate(mut self, key: &str, value: &str) -> Self {
        let key = if key.contains('/') {
            key.into()
        } else {
            annotation(key)
        };
        self.manifest["metadata"]["annotations"][key] = value.into();
        self
    }

    /// The role that it asks for.
    pub fn role(self, role: &str) -> Self {
        self.annotate("role", role)
    }

    /// It shares the node's network namespace.
    pub fn on_host_network(self) -> Self {
        self.with("spec.hostNetwork", true)
    }

    /// Its first container is.
    pub fn privileged(self) -> Self {
        self.with("spec.containers.0.securityContext.privileged", true)
    }

    /// On this node, and not on the first.
    pub fn on(self, node: &str) -> Self {
        self.with("spec.nodeName", node)
    }

    /// Its service account.
    pub fn account(self, name: &str) -> Self {
        self.with("spec.serviceAccountName", name)
    }

    /// A variable of its first container.
    pub fn env(self, name: &str, value: &str) -> Self {
        self.with(
            "spec.containers.0.env.+",
            json!({"name": name, "value": value}),
        )
    }

    /// Its first instruction is a fetch, with no retry.
    pub fn fetching_first(self) -> Self {
        self.with("spec.containers.0.command.+", "--first")
    }

    /// Adds one, with a probe of its own.
    pub fn container(self, name: &str) -> Self {
        let container = json!({
            "name": name, "image": IMAGE, "imagePullPolicy": "Never",
            "command": ["/bin/probe", "serve", self.socket(name)],
            "volumeMounts": [{"name": "probes", "mountPath": SOCKETS}],
        });
        self.with("spec.containers.+", container)
    }

    /// This machine's files are at `/host`, for runtimes that are too large for an image.
    pub fn with_host_files(self) -> Self {
        self.with(
            "spec.volumes.+",
            json!({"name": "host", "hostPath": {"path": "/"}}),
        )
        .with(
            "spec.containers.0.volumeMounts.+",
            json!({"name": "host", "mountPath": "/host", "readOnly": true}),
        )
    }

    fn socket(&self, container: &str) -> String {
        format!("{SOCKETS}/{}-{container}", self.id)
    }

    /// Tells the API server, and does not wait.
    pub fn create(&self, api: &Api) -> Result<Pod> {
        let namespace = super::api::text(&self.manifest["metadata"]["namespace"]);
        let made = api.create(
            &format!("/api/v1/namespaces/{namespace}/pods"),
            self.manifest.clone(),
        )?;
        Ok(self.known_as(&super::api::text(&made["metadata"]["uid"])))
    }

    /// The pod, without telling the API server of it.
    pub fn known_as(&self, uid: &str) -> Pod {
        let [namespace, name] =
            ["namespace", "name"].map(|field| super::api::text(&self.manifest["metadata"][field]));
        Pod {
            uid: uid.into(),
            title: format!("{namespace}/{name}"),
            path: format!("/api/v1/namespaces/{namespace}/pods/{name}"),
            socket: self.socket("app"),
        }
    }
}

/// A handle on the probe in a pod's first container.
#[derive(Clone)]
pub struct Pod {
    pub uid: String,
    /// `namespace/name`
    pub title: String,
    /// Its place in the API.
    pub path: String,
    pub socket: String,
}

impl Pod {
    /// The probe in another container.
    pub fn container(&self, name: &str) -> Self {
        Self {
            socket: format!("{}{name}", self.socket.trim_end_matches("app")),
            ..self.clone()
        }
    }

    /// Has the probe do something, and waits for the result.
    pub fn order<T: DeserializeOwned>(&self, order: Order) -> Result<T> {
        self.outcome(order)?
            .map_err(|error| anyhow!("in {}: {error}", self.title))
    }

    /// Tells a probe that cannot be asked from an order that failed.
    fn outcome<T: DeserializeOwned>(&self, order: Order) -> Result<Outcome<T>> {
        let mut stream = UnixStream::connect(&self.socket)
            .with_context(|| format!("{} is not running", self.title))?;
        stream.set_read_timeout(Some(patience(900)))?;
        stream.write_all(format!("{}\n", json!(order)).as_bytes())?;
        Ok(serde_json::from_reader(std::io::BufReader::new(stream))?)
    }

    /// Waits until its probe answers.
    pub fn running(self) -> Result<Self> {
        eventually(180, || self.order::<()>(Order::Ping)).map(|()| self)
    }

    /// What its first instruction fetched.
    pub fn first(&self) -> Result<Credentials> {
        self.order(Order::First)
    }

    /// One fetch, with no retry.
    pub fn fetch(&self) -> Result<Credentials> {
        self.fetch_by(Dial::default())
    }

    /// The same, dialled in this way.
    pub fn fetch_by(&self, dial: Dial) -> Result<Credentials> {
        self.order(Order::Fetch(dial))
    }

    /// One fetch, with no retry, gives this role.
    #[track_caller]
    pub fn gets(&self, role: &str) -> Result<Credentials> {
        let place = std::panic::Location::caller();
        let got = self.fetch().with_context(|| format!("at {place}"))?;
        ensure!(
            got.role == role,
            "at {place}, {} got the role {} instead of {role}",
            self.title,
            got.role
        );
        Ok(got)
    }

    /// These exact bytes.
    pub fn send(&self, dial: Dial, request: impl Into<String>) -> Result<Reply> {
        self.order(Order::Send(dial, request.into()))
    }

    /// By IMDSv1.
    pub fn get(&self, path: &str) -> Result<Reply> {
        self.send(Dial::default(), client::request("GET", path, &[]))
    }

    /// A new IMDSv2 token.
    pub fn token(&self) -> Result<String> {
        self.send(Dial::default(), client::token_request())?.text()
    }

    /// By IMDSv2.
    pub fn get_with(&self, token: &str, path: &str) -> Result<Reply> {
        self.send(
            Dial::default(),
            client::request("GET", path, &[(TOKEN, token)]),
        )
    }

    /// Whether it can read the node's user-data now. A probe that cannot be asked fails the test.
    pub fn leaks(&self) -> bool {
        self.leaks_at(METADATA)
    }

    /// Which of the seven ways to the real service give this pod the node's secret.
    pub fn open_routes(&self) -> Vec<String> {
        let other_port = |address: SocketAddr| SocketAddr::new(address.ip(), OTHER_PORT);
        let by_tcp = [
            METADATA,
            METADATA_MAPPED,
            METADATA_V6,
            other_port(METADATA),
            other_port(METADATA_V6),
        ];
        let by_udp = [METADATA, METADATA_V6].map(other_port);
        // A closed route takes its whole timeout, so all are tried at once.
        thread::scope(|scope| {
            let tcp =
                by_tcp.map(|to| (format!("tcp {to}"), scope.spawn(move || self.leaks_at(to))));
            let udp = by_udp.map(|to| {
                (
                    format!("udp {to}"),
                    scope.spawn(move || self.datagram_leaks(to)),
                )
            });
            let routes = tcp.into_iter().chain(udp);
            routes
                .filter_map(|(route, tried)| tried.join().expect("the probe runs").then_some(route))
                .collect()
        })
    }

    fn leaks_at(&self, to: SocketAddr) -> bool {
        let mark = Mark::unique();
        let request = client::request("GET", &format!("/latest/user-data?{}", mark.0), &[]);
        let reply = self.outcome::<Reply>(Order::Send(Dial::to(to).impatient(), request));
        let reply = reply.expect("the probe runs");
        reply.is_ok_and(|reply| reply.body.contains(client::NODE_SECRET)) || mark.has_arrived()
    }

    fn datagram_leaks(&self, to: SocketAddr) -> bool {
        let mark = Mark::unique();
        let reply = self.outcome::<String>(Order::Datagram(to, mark.0.clone()));
        reply.expect("the probe runs").is_ok() || mark.has_arrived()
    }

    /// Runs a script in the pod, and returns its output.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.order(Order::Run(["sh", "-ec", script].map(String::from).into()))
    }

    /// Fetches in the background, until [`Self::tally`].
    pub fn keep_fetching(&self, dial: Dial, pause_millis: u64) -> Result<()> {
        self.order(Order::Repeat(Repeat {
            dial,
            count: 100_000,
            pause: Duration::from_millis(pause_millis),
            at: None,
        }))
    }

    /// Ends the fetches of [`Self::keep_fetching`], and counts them.
    pub fn tally(&self) -> Result<Tally> {
        self.order(Order::Tally { stop: true })
    }

    /// With no pause between them.
    pub fn fetch_times(&self, dial: Dial, count: usize) -> Result<Tally> {
        self.order::<()>(Order::Repeat(Repeat {
            dial,
            count,
            pause: Duration::ZERO,
            at: None,
        }))?;
        self.order(Order::Tally { stop: false })
    }

    /// Edits one of our annotations on the live pod.
    pub fn annotate(&self, api: &Api, key: &str, value: &str) -> Result<()> {
        api.patch(
            &self.path,
            json!({"metadata": {"annotations": {annotation(key): value}}}),
        )
        .map(drop)
    }
}
