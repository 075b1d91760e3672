//! How kubelets and container runtimes name cgroups.
//!
//! ```text
//! KUBEPODS / [burstable | besteffort] / podUID / CONTAINER / ...
//! ```
//!
//! A pod is read from this fixed position and from nowhere else, since a container may give its
//! own child cgroups any name.

use std::path::{Path, PathBuf};

/// Where kubelets put `kubepods`, with either driver and under kind.
pub const USUAL_PLACES: [&str; 4] = [
    "/kubepods.slice",
    "/kubepods",
    "/kubelet.slice/kubelet-kubepods.slice",
    "/kubelet/kubepods",
];

/// A place in a pod's part of the cgroup tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodCgroup {
    pub uid: String,
    /// The pod's own cgroup, above its containers'.
    pub path: PathBuf,
    /// The runtime's ID of the container, if the cgroup is in one.
    pub container: Option<String>,
}

impl PodCgroup {
    /// `None` if `cgroup` is in no pod below `kubepods`.
    pub fn at(kubepods: &Path, cgroup: &Path) -> Option<Self> {
        let mut names = cgroup.strip_prefix(kubepods).ok()?.iter();
        let mut path = kubepods.join(names.next()?);
        if is_qos_class(&path) {
            path.push(names.next()?);
        }
        let uid = own_name(&path)?
            .strip_prefix("pod")
            .filter(|uid| !uid.is_empty())?;
        let uid = if is_slice(&path) {
            uid.replace('_', "-")
        } else {
            uid.into()
        };
        Some(Self {
            uid,
            path,
            container: names.next().and_then(|name| container_id(name.to_str()?)),
        })
    }

    /// The kubelet gives a static pod a hash for a UID, where the API server gives a UUID.
    pub fn is_static(&self) -> bool {
        is_hex(&self.uid, 32)
    }
}

/// Whether it is the level between `kubepods` and most pods.
pub fn is_qos_class(cgroup: &Path) -> bool {
    matches!(own_name(cgroup), Some("burstable" | "besteffort"))
}

/// The outermost `kubepods` on the way to `cgroup`.
pub fn kubepods_above(cgroup: &Path) -> Option<PathBuf> {
    cgroup
        .ancestors()
        .filter(|path| own_name(path) == Some("kubepods"))
        .last()
        .map(Path::to_owned)
}

fn is_slice(cgroup: &Path) -> bool {
    cgroup
        .extension()
        .is_some_and(|extension| extension == "slice")
}

/// systemd repeats each parent in a slice's name: `kubepods-burstable.slice` is `burstable`.
fn own_name(cgroup: &Path) -> Option<&str> {
    if is_slice(cgroup) {
        cgroup.file_stem()?.to_str()?.rsplit('-').next()
    } else {
        cgroup.file_name()?.to_str()
    }
}

fn container_id(name: &str) -> Option<String> {
    let name = name.strip_suffix(".scope").unwrap_or(name);
    let id = ["cri-containerd-", "crio-", "docker-"]
        .iter()
        .find_map(|prefix| name.strip_prefix(prefix))
        .unwrap_or(name);
    is_hex(id, 64).then(|| id.into())
}

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "0b5e2f6a-1c3d-4e5f-8a9b-0c1d2e3f4a5b";

    fn expand(path: &str) -> PathBuf {
        path.replace("U_", &UID.replace('-', "_"))
            .replace("UID", UID)
            .replace("CID", &"c".repeat(64))
            .into()
    }

    fn read(path: &str) -> Option<(String, bool)> {
        let path = expand(path);
        let pod = PodCgroup::at(&kubepods_above(&path)?, &path)?;
        Some((pod.uid, pod.container == Some("c".repeat(64))))
    }

    #[test]
    fn every_driver_class_and_runtime_gives_the_pod_and_container() {
        for path in [
            "/kubepods/podUID/CID",
            "/kubepods/burstable/podUID/CID",
            "/kubepods/besteffort/podUID/crio-CID/container",
            "/custom/root/kubepods/besteffort/podUID/CID",
            "/kubepods.slice/kubepods-podU_.slice/cri-containerd-CID.scope",
            "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podU_.slice/crio-CID.scope/container",
            "/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-podU_.slice/docker-CID.scope",
            "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-burstable.slice/\
             kubelet-kubepods-burstable-podU_.slice/cri-containerd-CID.scope",
        ] {
            assert_eq!(read(path), Some((UID.into(), true)), "{path}");
        }
    }

    #[test]
    fn a_container_cannot_name_itself_into_another_pod() {
        for child in [
            "podother/dddd",
            "kubepods/podother",
            "kubepods.slice/kubepods-podother.slice",
        ] {
            assert_eq!(
                read(&format!("/kubepods/burstable/podUID/CID/{child}")),
                Some((UID.into(), true))
            );
        }
    }

    #[test]
    fn conmon_is_in_the_pod_but_in_no_container() {
        assert_eq!(
            read("/kubepods.slice/kubepods-podU_.slice/crio-conmon-CID.scope"),
            Some((UID.into(), false))
        );
    }

    #[test]
    fn other_places_are_no_pod() {
        for path in [
            "/",
            "/kubepods",
            "/kubepods/burstable",
            "/kubepods/pod",
            "/kubepods/other/podUID",
            "/docker/podUID",
            "/system.slice/containerd.service/kubepods-podU_.slice:cri-containerd:CID",
        ] {
            assert_eq!(read(path), None, "{path}");
        }
    }

    #[test]
    fn a_hash_marks_a_static_pod() {
        let pod = |uid: &str| {
            PodCgroup::at(
                "/kubepods".as_ref(),
                &expand(&format!("/kubepods/pod{uid}")),
            )
            .unwrap()
        };
        assert!(pod(&"a1".repeat(16)).is_static());
        assert!(!pod(UID).is_static());
    }
}
