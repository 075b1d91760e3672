//! One API server for rig scenarios that run one after another. Starting it costs more than most of them do.
//!
//! It has a seal of its own, and the others reach it through a Unix socket.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use serde_json::{Value, json};
use tokio::{
    io::copy_bidirectional,
    net::{TcpStream, UnixListener, UnixStream},
};

use super::{
    CA, NODE_IP, World,
    api::{Api, text},
    control_plane::PORT,
    rig::LEAN_API,
};
use crate::{http, process::RUNTIME, seal};

/// Names the folder of the socket and of the server's CA.
pub const FOLDER: &str = "INTERCEPTOR_SHARED_API";
/// In that folder.
pub const SOCKET: &str = "api.sock";

/// The collections that rig scenarios add to.
const OF_CLUSTER: [&str; 3] = [
    "/api/v1/nodes",
    "/apis/node.k8s.io/v1/runtimeclasses",
    "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
];
const IN_NAMESPACES: [(&str, &str); 5] = [
    ("/api/v1", "pods"),
    ("/api/v1", "configmaps"),
    ("/api/v1", "events"),
    ("/api/v1", "serviceaccounts"),
    ("/apis/apps/v1", "daemonsets"),
];

/// Serves until its standard input closes.
pub fn serve() -> Result<()> {
    let _world = World::start(LEAN_API)?;
    fs::copy(CA, seal::logs().join("ca.pem"))?;
    let listener = RUNTIME.block_on(async { UnixListener::bind(seal::logs().join(SOCKET)) })?;
    RUNTIME.spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut server = TcpStream::connect((NODE_IP, PORT)).await?;
                server.set_nodelay(true)?;
                copy_bidirectional(&mut client, &mut server).await
            });
        }
    });
    Ok(std::io::read_to_string(std::io::stdin()).map(drop)?)
}

/// `None` unless the API server is shared.
pub fn folder() -> Option<PathBuf> {
    env::var_os(FOLDER).map(PathBuf::from)
}

/// Makes it answer at this seal's own API address.
pub fn join(folder: &Path) -> Result<()> {
    fs::write(
        CA,
        fs::read_to_string(CA)? + &fs::read_to_string(folder.join("ca.pem"))?,
    )?;
    let socket = folder.join(SOCKET);
    http::listen(format!("{NODE_IP}:{PORT}").parse()?, move |mut client| {
        let server = UnixStream::connect(socket.clone());
        async move { copy_bidirectional(&mut client, &mut server.await?).await }
    })
}

/// Removes what the last scenario made.
pub fn clear(api: &Api) -> Result<()> {
    let delete_all =
        |path: &str| RUNTIME.block_on(api.send("DELETE", path, &json!({"gracePeriodSeconds": 0})));
    OF_CLUSTER
        .into_iter()
        .try_for_each(|path| delete_all(path).map(drop))?;
    for namespace in api.list("/api/v1/namespaces")? {
        let name = text(&namespace["metadata"]["name"]);
        for (group, plural) in IN_NAMESPACES {
            delete_all(&format!("{group}/namespaces/{name}/{plural}"))?;
        }
        let path = format!("/api/v1/namespaces/{name}");
        if name == "default" || name.starts_with("kube-") {
            api.patch(
                &path,
                json!({"metadata": {"annotations": null, "labels": null}}),
            )?;
            continue;
        }
        let mut namespace: Value = api.delete(&path).and_then(|()| api.get(&path))?;
        // No controller is here to do this.
        namespace["spec"]["finalizers"] = json!([]);
        RUNTIME.block_on(api.send("PUT", &format!("{path}/finalize"), &namespace))?;
    }
    Ok(())
}
