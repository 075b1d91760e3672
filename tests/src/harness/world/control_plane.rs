//! A real etcd and API server.

use anyhow::{Context, Result};
use interceptor_tests::client::{Dial, request};
use serde_json::{Value, json};

use super::{CA, FILES, KUBECONFIG, NODE_IP, SERVICE_IP, api::Api, daemon, shared_api, write};
use crate::{
    pki::{self, Pair},
    process::{Daemon, command, eventually},
};

/// The API server's own, beside the fault proxy's.
pub const PORT: u16 = 6443;
const TOKENS: &str = "admin-token,admin,1,system:masters
node1-token,system:node:node1,2,system:nodes
node2-token,system:node:node2,3,system:nodes";

/// Its processes end with it.
pub struct ControlPlane {
    flags: &'static str,
    api: Api,
    server: Option<Daemon>,
    _etcd: Option<Daemon>,
}

impl ControlPlane {
    /// Returns when the API server is ready. `flags` are added to its own.
    pub(super) fn start(pair: &Pair, flags: &'static str) -> Result<(Self, Api)> {
        write("api.pem", &pair.certificate)?;
        write("api.key", &pair.key)?;
        let signing = pki::key()?;
        write("accounts.key", signing.serialize_pem())?;
        write("accounts.pub", signing.public_key_pem())?;
        write("tokens.csv", TOKENS)?;
        let direct = format!("{NODE_IP}:{PORT}");
        for (file, address, token) in [
            ("kubeconfig", direct.as_str(), "admin-token"),
            ("proxied-kubeconfig", SERVICE_IP, "admin-token"),
            ("node1-kubeconfig", direct.as_str(), "node1-token"),
            ("node2-kubeconfig", direct.as_str(), "node2-token"),
        ] {
            let kubeconfig = json!({
                "apiVersion": "v1", "kind": "Config", "current-context": "sealed",
                "clusters": [{"name": "sealed", "cluster": {"server": format!("https://{address}"), "certificate-authority": CA}}],
                "users": [{"name": "admin", "user": {"token": token}}],
                "contexts": [{"name": "sealed", "context": {"cluster": "sealed", "user": "admin"}}],
            });
            let mode = std::os::unix::fs::PermissionsExt::from_mode(0o600);
            std::fs::set_permissions(write(file, kubeconfig)?, mode)?;
        }
        if let Some(folder) = shared_api::folder() {
            let api = shared_api::join(&folder).and_then(|()| Api::connect(KUBECONFIG))?;
            shared_api::clear(&api)?;
            return Ok((
                Self {
                    flags,
                    api: api.clone(),
                    server: None,
                    _etcd: None,
                },
                api,
            ));
        }
        let mut etcd = command(
            "etcd --data-dir /var/lib/etcd --unsafe-no-fsync --heartbeat-interval 50 --election-timeout 250",
        );
        let _etcd = Some(daemon("etcd", &mut etcd)?);
        let api = Api::connect(KUBECONFIG)?;
        eventually(30, || Dial::to(([127, 0, 0, 1], 2379).into()).open())?;
        let mut control_plane = Self {
            flags,
            api: api.clone(),
            server: None,
            _etcd,
        };
        control_plane.start_api()?;
        Ok((control_plane, api))
    }

    /// Also after [`Self::kill_api`].
    pub fn start_api(&mut self) -> Result<()> {
        let mut server = command(&format!(
            "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address={NODE_IP} --secure-port={PORT}
            --tls-cert-file={FILES}/api.pem --tls-private-key-file={FILES}/api.key --cert-dir={FILES}
            --token-auth-file={FILES}/tokens.csv --allow-privileged
            --service-account-key-file={FILES}/accounts.pub --service-account-signing-key-file={FILES}/accounts.key
            --service-account-issuer=https://cluster.example --service-cluster-ip-range=198.18.0.0/24
            --kubelet-preferred-address-types=InternalIP --profiling=false {}",
            self.flags
        ));
        self.server = Some(daemon("kube-apiserver", server.env("GOGC", "400"))?);
        eventually(90, || self.api.text("/readyz"))
            .context("the API server did not start")
            .map(drop)
    }

    /// etcd stays.
    pub fn kill_api(&mut self) {
        assert!(
            self.server.take().is_some(),
            "it has no API server of its own"
        );
    }

    /// Discards all history, so that no watch can resume.
    pub fn compact(&self) -> Result<()> {
        let post = |path, body: Value| {
            let body = body.to_string();
            let request =
                request("POST", path, &[("Content-Length", &body.len().to_string())]) + &body;
            Dial::to(([127, 0, 0, 1], 2379).into())
                .send(&request)?
                .text()
        };
        let now: Value = serde_json::from_str(&post("/v3/kv/range", json!({"key": "AA=="}))?)?;
        post(
            "/v3/kv/compaction",
            json!({"revision": now["header"]["revision"], "physical": true}),
        )
        .map(drop)
    }
}
