//! The raw system calls. This is the only `unsafe` outside the eBPF programs.

use std::{
    ffi::CString,
    io, mem,
    net::IpAddr,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, IntoRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya_obj::generated::{bpf_attach_type, bpf_cmd, bpf_insn, bpf_link_info, bpf_prog_type};
use libc::c_long;
use tokio::io::{Interest, unix::AsyncFd};

fn checked(result: c_long) -> io::Result<c_long> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

/// # Safety
///
/// `attributes` must be the command's part of `union bpf_attr`, with valid pointers.
unsafe fn bpf<T>(command: bpf_cmd, attributes: &mut T) -> io::Result<c_long> {
    // SAFETY: the caller's promise.
    checked(unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command as u32,
            &raw mut *attributes,
            size_of::<T>(),
        )
    })
}

/// Opens a pinned eBPF object.
pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the name outlives the call, whose result is a new descriptor.
    unsafe {
        Ok(OwnedFd::from_raw_fd(
            bpf(bpf_cmd::BPF_OBJ_GET, &mut [path.as_ptr() as u64, 0])? as i32,
        ))
    }
}

/// Pins an eBPF object.
pub fn pin(object: &OwnedFd, path: &Path) -> io::Result<()> {
    #[repr(C)]
    struct Attributes(u64, i32, u32);
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut attributes = Attributes(path.as_ptr() as u64, object.as_raw_fd(), 0);
    // SAFETY: the name outlives the call.
    unsafe { bpf(bpf_cmd::BPF_OBJ_PIN, &mut attributes) }.map(drop)
}

/// Passes a netfilter program through the verifier. Its `name` has at most 15 bytes.
pub fn load_netfilter_program(name: &str, instructions: &[bpf_insn]) -> io::Result<OwnedFd> {
    #[repr(C)]
    #[derive(Default)]
    struct Attributes {
        kind: u32,
        count: u32,
        instructions: u64,
        licence: u64,
        log_and_flags: [u32; 6],
        name: [u8; 16],
        interface: u32,
        hook: u32,
    }
    let mut attributes = Attributes {
        kind: bpf_prog_type::BPF_PROG_TYPE_NETFILTER as u32,
        count: instructions.len() as u32,
        instructions: instructions.as_ptr() as u64,
        licence: c"Dual MIT/GPL".as_ptr() as u64,
        hook: bpf_attach_type::BPF_NETFILTER as u32,
        ..Attributes::default()
    };
    attributes.name[..name.len()].copy_from_slice(name.as_bytes());
    // SAFETY: the instructions outlive the call, whose result is a new descriptor.
    unsafe {
        let loaded = bpf(bpf_cmd::BPF_PROG_LOAD, &mut attributes)?;
        Ok(OwnedFd::from_raw_fd(loaded as i32))
    }
}

/// Runs a netfilter program on the packets that this network namespace forwards, of the family of `address`.
pub fn link_to_forward_hook(
    program: &OwnedFd,
    address: IpAddr,
    priority: i32,
) -> io::Result<OwnedFd> {
    #[repr(C)]
    #[derive(Default)]
    struct Attributes {
        program: i32,
        target: i32,
        kind: u32,
        flags: u32,
        family: i32,
        hook: i32,
        priority: i32,
    }
    let mut attributes = Attributes {
        program: program.as_raw_fd(),
        kind: bpf_attach_type::BPF_NETFILTER as u32,
        family: match address {
            IpAddr::V4(_) => libc::NFPROTO_IPV4,
            IpAddr::V6(_) => libc::NFPROTO_IPV6,
        },
        hook: libc::NF_INET_FORWARD,
        priority,
        ..Attributes::default()
    };
    // SAFETY: the record holds no pointer, and the result is a new descriptor.
    unsafe {
        let link = bpf(bpf_cmd::BPF_LINK_CREATE, &mut attributes)?;
        Ok(OwnedFd::from_raw_fd(link as i32))
    }
}

/// The program that a cgroup link runs, and its cgroup, which is zero once it is detached.
pub fn link_target(link: &OwnedFd) -> io::Result<(u32, u64)> {
    #[repr(C)]
    struct Attributes(i32, u32, u64);
    // SAFETY: the record is plain data, outlives the call, and is passed with its true size.
    unsafe {
        let mut info: bpf_link_info = mem::zeroed();
        let mut attributes = Attributes(
            link.as_raw_fd(),
            size_of_val(&info) as u32,
            &raw mut info as u64,
        );
        bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attributes)?;
        Ok((info.prog_id, info.__bindgen_anon_1.cgroup.cgroup_id))
    }
}

/// Detaches a link at once, whoever else holds it open.
pub fn detach_link(link: &OwnedFd) -> io::Result<()> {
    // SAFETY: the command takes one descriptor.
    unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, &mut link.as_raw_fd()) }.map(drop)
}

/// The programs attached to a cgroup at one hook, and the flags that they were attached with.
pub fn attached_programs(cgroup: impl AsFd, hook: bpf_attach_type) -> io::Result<(Vec<u32>, u32)> {
    #[repr(C)]
    #[derive(Default)]
    struct Attributes {
        target: i32,
        hook: u32,
        query_flags: u32,
        attach_flags: u32,
        ids: u64,
        count: u32,
        /// Newer kernels write later fields.
        rest: [u32; 9],
    }
    let mut ids = vec![0u32; 64];
    let mut query = Attributes {
        target: cgroup.as_fd().as_raw_fd(),
        hook: hook as u32,
        ids: ids.as_mut_ptr() as u64,
        count: ids.len() as u32,
        ..Attributes::default()
    };
    // SAFETY: the buffer outlives the call, and is passed with its true length.
    unsafe { bpf(bpf_cmd::BPF_PROG_QUERY, &mut query) }?;
    ids.truncate(query.count as usize);
    Ok((ids, query.attach_flags))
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
    let mut cookie = 0u64;
    let mut size = size_of::<u64>() as libc::socklen_t;
    let socket = socket.as_fd().as_raw_fd();
    // SAFETY: the buffer outlives the call, and is passed with its true size.
    let result = unsafe {
        libc::getsockopt(
            socket,
            libc::SOL_SOCKET,
            SO_NETNS_COOKIE,
            (&raw mut cookie).cast(),
            &raw mut size,
        )
    };
    checked(result.into()).map(|_| cookie)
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
    let mut headers = vec![0u8; 256];
    let mut size = headers.len() as libc::socklen_t;
    let socket = socket.as_fd().as_raw_fd();
    // SAFETY: the buffer outlives the call, and is passed with its true size.
    let result = unsafe {
        libc::getsockopt(
            socket,
            libc::IPPROTO_TCP,
            libc::TCP_SAVED_SYN,
            headers.as_mut_ptr().cast(),
            &raw mut size,
        )
    };
    checked(result.into())?;
    headers.truncate(size as usize);
    Ok(headers)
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

/// Returns freed heap to the kernel. glibc would keep what a list or the kernel's BTF once took.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}
