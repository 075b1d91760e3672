//! One API server for rig scenarios that run one after another. Under emulation, starting it takes
//! far longer than a scenario does.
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
    let names = api
        .list("/api/v1/namespaces")?
        .into_iter()
        .map(|namespace| text(&namespace["metadata"]["name"]));
    for name in names.filter(|name| name != "default" && !name.starts_with("kube-")) {
        let path = format!("/api/v1/namespaces/{name}");
        RUNTIME.block_on(api.send(
            "DELETE",
            &format!("{path}/pods"),
            &json!({"gracePeriodSeconds": 0}),
        ))?;
        let mut namespace: Value = api.delete(&path).and_then(|()| api.get(&path))?;
        // No controller is here to do this.
        namespace["spec"]["finalizers"] = json!([]);
        RUNTIME.block_on(api.send("PUT", &format!("{path}/finalize"), &namespace))?;
    }
    Ok(())
}
