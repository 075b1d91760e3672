//! Renews a container's mount of one of the host's folders.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
    thread,
};

use rustix::{
    fs::CWD,
    mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags, move_mount, open_tree, unmount},
    thread::{LinkNameSpaceType, move_into_link_name_space},
};

use super::sys;

/// Makes `folder` on the host, and mounts it here at the same path, in place of what is there.
pub fn mount_from_host(folder: &Path) -> io::Result<()> {
    // The thread cannot come back from the host's namespace, so it ends there.
    let mount = thread::scope(|scope| scope.spawn(|| mount_of_hosts(folder)).join());
    let mount = mount.map_err(|_| io::Error::other("the thread that mounts has panicked"))??;
    unmount(folder, UnmountFlags::DETACH)?;
    Ok(move_mount(
        mount,
        "",
        CWD,
        folder,
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
    )?)
}

fn mount_of_hosts(folder: &Path) -> io::Result<OwnedFd> {
    let host = File::open("/proc/1/ns/mnt")?;
    sys::unshare_root()?;
    move_into_link_name_space(host.as_fd(), Some(LinkNameSpaceType::Mount))?;
    fs::create_dir_all(folder)?;
    Ok(open_tree(
        CWD,
        folder,
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
    )?)
}
