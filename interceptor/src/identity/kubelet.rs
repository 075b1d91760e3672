//! What the kubelet's own folders say of a pod, for when the API server cannot be asked.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::PathBuf,
};

use crate::support::jwt;

/// Far above a real token.
const LONGEST_TOKEN: u64 = 16 * 1024;

/// The node's kubelet.
pub struct Kubelet {
    pub folder: PathBuf,
    pub log_folders: PathBuf,
}

impl Kubelet {
    /// A pod's namespace and name. Its logs are in `NAMESPACE_NAME_UID`, which no ordinary pod can write to.
    pub fn logged_name(&self, uid: &str) -> Option<(String, String)> {
        fs::read_dir(&self.log_folders)
            .ok()?
            .flatten()
            .find_map(|folder| {
                let folder = folder.file_name().into_string().ok()?;
                let (namespace, name) = folder
                    .strip_suffix(uid)?
                    .strip_suffix('_')?
                    .split_once('_')?;
                Some((namespace.into(), name.into()))
            })
    }

    /// The account in the pod's token. Its owner could forge that, but may use any account of the namespace anyway.
    pub fn service_account(&self, uid: &str) -> Option<String> {
        let volumes = self
            .folder
            .join(format!("pods/{uid}/volumes/kubernetes.io~projected"));
        let is_usual = |volume: &fs::DirEntry| {
            volume
                .file_name()
                .to_string_lossy()
                .starts_with("kube-api-access-")
        };
        let volume = fs::read_dir(volumes).ok()?.flatten().find(is_usual)?;
        let file = File::open(volume.path().join("token")).ok()?;
        let claims = jwt::unverified_claims(&io::read_to_string(file.take(LONGEST_TOKEN)).ok()?)?;
        Some(
            claims["kubernetes.io"]["serviceaccount"]["name"]
                .as_str()?
                .into(),
        )
    }
}
