//! The commands of the `bpf` system call that aya lacks.

use std::{
    ffi::CString,
    io, mem,
    net::IpAddr,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya_obj::generated::{bpf_attach_type, bpf_cmd, bpf_insn, bpf_link_info, bpf_prog_type};
use libc::c_long;

use super::checked;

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

/// # Safety
///
/// As for [`bpf`], and the command's result must be a new descriptor.
unsafe fn open<T>(command: bpf_cmd, attributes: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, attributes)? as i32)) }
}

/// Opens a pinned eBPF object.
pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the name outlives the call, whose result is a new descriptor.
    unsafe { open(bpf_cmd::BPF_OBJ_GET, &mut [path.as_ptr() as u64, 0]) }
}

/// Opens a loaded program by its ID.
pub fn open_program(mut id: u32) -> io::Result<OwnedFd> {
    // SAFETY: the command takes one number, and the result is a new descriptor.
    unsafe { open(bpf_cmd::BPF_PROG_GET_FD_BY_ID, &mut id) }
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
    unsafe { open(bpf_cmd::BPF_PROG_LOAD, &mut attributes) }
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
    unsafe { open(bpf_cmd::BPF_LINK_CREATE, &mut attributes) }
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
