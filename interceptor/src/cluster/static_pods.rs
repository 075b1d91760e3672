//! What the kubelet itself says about static pods, with no API server.
//!
//! It keeps each pod's logs in a folder named `NAMESPACE_NAME_UID`, which it makes before the pod
//! starts and which no ordinary pod can write to.

use std::{fs, path::PathBuf};

use super::Pod;

pub struct StaticPods {
    pub log_folders: PathBuf,
}

impl StaticPods {
    /// A mirror annotation is anyone's to write. This tells whether the kubelet agrees with it.
    pub fn confirms(&self, mirror: &Pod, uid: &str) -> bool {
        self.log_folders.join(format!("{}_{}_{uid}", mirror.namespace, mirror.name)).is_dir()
    }

    /// A static pod that has no mirror yet. Its annotations and labels are unknown.
    pub fn find(&self, uid: &str) -> Option<Pod> {
        fs::read_dir(&self.log_folders).ok()?.flatten().find_map(|folder| {
            let folder = folder.file_name().into_string().ok()?;
            let (namespace, name) = folder.strip_suffix(uid)?.strip_suffix('_')?.split_once('_')?;
            let (namespace, name) = (namespace.into(), name.into());
            Some(Pod { uid: uid.into(), namespace, name, mirror_of: Some(uid.into()), ..Pod::default() })
        })
    }
}
