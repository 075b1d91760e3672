//! The raw system calls. This is the only `unsafe` outside the eBPF programs.

mod bpf;

use std::{
    io,
    os::fd::{AsFd, AsRawFd, FromRawFd, IntoRawFd, OwnedFd},
};

use libc::c_long;
use tokio::io::{Interest, unix::AsyncFd};

pub use self::bpf::*;

fn checked(result: c_long) -> io::Result<c_long> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

/// Opens a cgroup's directory by its ID, without a walk.
pub fn open_cgroup(mount: impl AsFd, id: u64) -> io::Result<OwnedFd> {
    /// As in `linux/exportfs.h`.
    const FILEID_KERNFS: i32 = 0xfe;
    #[repr(C)]
    struct Handle(u32, i32, u64);
    let handle = Handle(size_of_val(&id) as u32, FILEID_KERNFS, id);
    let mount = mount.as_fd().as_raw_fd();
    let flags = libc::O_PATH | libc::O_CLOEXEC;
    // SAFETY: the handle has the layout of `struct file_handle`, and the result is a new descriptor.
    unsafe {
        let opened = checked(libc::syscall(
            libc::SYS_open_by_handle_at,
            mount,
            &raw const handle,
            flags,
        ))?;
        Ok(OwnedFd::from_raw_fd(opened as i32))
    }
}

/// The number by which eBPF programs know a socket's network namespace. It is never reused.
pub fn netns_cookie(socket: impl AsFd) -> io::Result<u64> {
    /// As in `asm-generic/socket.h`.
    const SO_NETNS_COOKIE: i32 = 71;
    let mut cookie = [0; 8];
    read_option(socket, libc::SOL_SOCKET, SO_NETNS_COOKIE, &mut cookie)?;
    Ok(u64::from_ne_bytes(cookie))
}

/// netlink-sys has no safe way to take a descriptor.
pub fn as_netlink(socket: OwnedFd) -> netlink_sys::Socket {
    // SAFETY: the descriptor is open, and its ownership is passed on.
    unsafe { netlink_sys::Socket::from_raw_fd(socket.into_raw_fd()) }
}

/// In repair mode a socket binds to a port that is in use, and can neither send nor receive.
pub fn set_tcp_repair(socket: impl AsFd, is_on: bool) -> io::Result<()> {
    /// As in `linux/tcp.h`. The second leaves the mode without sending a window probe.
    const TCP_REPAIR_ON: i32 = 1;
    const TCP_REPAIR_OFF_NO_WP: i32 = -1;
    let value = if is_on {
        TCP_REPAIR_ON
    } else {
        TCP_REPAIR_OFF_NO_WP
    };
    set_tcp_option(socket, libc::TCP_REPAIR, value)
}

/// Has a listener keep the headers of each connection's SYN, from the Ethernet header on.
pub fn save_syn_frames(listener: impl AsFd) -> io::Result<()> {
    const WITH_ETHERNET: i32 = 2;
    set_tcp_option(listener, libc::TCP_SAVE_SYN, WITH_ETHERNET)
}

/// What [`save_syn_frames`] has kept. It is empty for a connection that was made by a SYN cookie.
pub fn saved_syn(socket: impl AsFd) -> io::Result<Vec<u8>> {
    let mut headers = [0; 256];
    let size = read_option(socket, libc::IPPROTO_TCP, libc::TCP_SAVED_SYN, &mut headers)?;
    Ok(headers[..size].into())
}

/// Returns how much of `value` was filled.
fn read_option(socket: impl AsFd, level: i32, option: i32, value: &mut [u8]) -> io::Result<usize> {
    let socket = socket.as_fd().as_raw_fd();
    let mut size = value.len() as libc::socklen_t;
    let value = value.as_mut_ptr().cast();
    // SAFETY: the buffer outlives the call, and is passed with its true size.
    let result = unsafe { libc::getsockopt(socket, level, option, value, &raw mut size) };
    checked(result.into()).map(|_| size as usize)
}

fn set_tcp_option(socket: impl AsFd, option: i32, value: i32) -> io::Result<()> {
    let socket = socket.as_fd().as_raw_fd();
    let size = size_of_val(&value) as libc::socklen_t;
    // SAFETY: the value outlives the call, and is passed with its true size.
    let result = unsafe {
        libc::setsockopt(
            socket,
            libc::IPPROTO_TCP,
            option,
            (&raw const value).cast(),
            size,
        )
    };
    checked(result.into()).map(drop)
}

/// Gives the calling thread a root folder of its own, which it needs to change its mount namespace.
pub fn unshare_root() -> io::Result<()> {
    // SAFETY: only unsharing the descriptors could invalidate anything.
    Ok(unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::FS) }?)
}

/// Moves the calling thread into a new, empty network namespace.
pub fn unshare_network() -> io::Result<()> {
    // SAFETY: only unsharing the descriptors could invalidate anything.
    Ok(unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }?)
}

/// Waits for a descriptor to have something new to read.
pub struct Readable(AsyncFd<OwnedFd>);

impl Readable {
    /// It keeps a copy of the descriptor.
    pub fn new(source: impl AsFd) -> io::Result<Self> {
        Self::owning(source.as_fd().try_clone_to_owned()?)
    }

    /// It closes the descriptor when it is dropped.
    pub fn owning(source: OwnedFd) -> io::Result<Self> {
        // SAFETY: the descriptor is owned here, and is only ever lent out.
        Ok(Self(unsafe {
            AsyncFd::register_with_interest(source, Interest::READABLE)
        }?))
    }

    /// The descriptor, for reading.
    pub fn source(&self) -> &OwnedFd {
        self.0.get_ref()
    }

    /// Read everything before waiting again.
    pub async fn wait(&self) -> io::Result<()> {
        self.0.readable().await.map(|mut ready| ready.clear_ready())
    }
}

/// Has glibc keep at most 1 MiB at the end of each thread's heap, where [`release_free_memory`] does not reach.
///
/// Left alone, it keeps twice the largest block that was ever freed, and the kernel's BTF takes several MiB.
pub fn limit_free_memory() {
    #[cfg(target_env = "gnu")]
    for threshold in [libc::M_TRIM_THRESHOLD, libc::M_MMAP_THRESHOLD] {
        // SAFETY: the call has no preconditions.
        unsafe { libc::mallopt(threshold, 1 << 20) };
    }
}

/// Returns freed heap to the kernel. glibc would keep what a list or the kernel's BTF once took.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}
