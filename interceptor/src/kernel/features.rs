//! Tries each thing that the agent needs of the kernel, so that a missing one is named before
//! anything is attached.

use std::{
    fs::File,
    net::{Ipv4Addr, TcpListener, TcpStream},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use aya::{
    maps::MapType,
    programs::{ProgramType, loaded_programs},
    sys::{BpfHelper, is_helper_supported, is_map_supported, is_program_supported},
};
use aya_obj::generated::{BPF_F_ALLOW_MULTI, bpf_attach_type};

use super::{CgroupId, Cgroups, Diag, sys};

/// Returns the agent's own cgroup, as it will find out every caller's.
pub fn check(cgroups: &Cgroups) -> Result<CgroupId> {
    ebpf()?;
    find_own_cgroup(cgroups)
}

/// The second half of [`check`], for an agent whose programs have run here before.
pub fn find_own_cgroup(cgroups: &Cgroups) -> Result<CgroupId> {
    let own = own_cgroup()?;
    cgroups.path(own).context(
        "the agent cannot find its own cgroup by ID: it needs CONFIG_FHANDLE, CAP_DAC_READ_SEARCH \
         and the node's whole cgroup tree at --cgroup-mount",
    )?;
    Ok(own)
}

fn ebpf() -> Result<()> {
    const PRIVILEGE: &str =
        "the bpf system call failed: the agent needs CONFIG_BPF_SYSCALL and a privileged container";
    for kind in [MapType::RingBuf, MapType::SkStorage, MapType::LruHash] {
        ensure!(
            is_map_supported(kind).context(PRIVILEGE)?,
            "this kernel lacks the eBPF map type {kind:?}"
        );
    }
    for kind in [ProgramType::CgroupSkb, ProgramType::SockOps] {
        let supported = is_program_supported(kind).context(PRIVILEGE)?;
        ensure!(
            supported,
            "this kernel lacks the eBPF program type {kind:?} (CONFIG_CGROUP_BPF)"
        );
    }
    for helper in [
        BpfHelper::BPF_FUNC_skb_ancestor_cgroup_id,
        BpfHelper::BPF_FUNC_sk_lookup_tcp,
    ] {
        let supported = is_helper_supported(ProgramType::CgroupSkb, helper)?;
        ensure!(supported, "this kernel lacks the eBPF helper {helper:?}");
    }
    Ok(())
}

fn own_cgroup() -> Result<CgroupId> {
    const DIAG: &str = "this kernel cannot name a socket's cgroup: it needs the tcp_diag module \
                        (CONFIG_INET_TCP_DIAG), so run `modprobe tcp_diag` on the node";
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("listening on loopback")?;
    sys::netns_cookie(&listener)
        .context("this kernel lacks SO_NETNS_COOKIE, which came with Linux 5.14")?;
    let client = TcpStream::connect(listener.local_addr()?)?;
    Diag::open()
        .context(DIAG)?
        .cgroup_of(client.local_addr()?, client.peer_addr()?)
        .context(DIAG)
}

/// Fails if another program has one of the agent's hooks to itself, at `cgroup` or above.
pub fn check_hooks_are_shared(cgroups: &Cgroups, cgroup: &Path) -> Result<()> {
    use bpf_attach_type::*;
    let hooks = [
        BPF_CGROUP_INET_EGRESS,
        BPF_CGROUP_INET4_CONNECT,
        BPF_CGROUP_INET6_CONNECT,
        BPF_CGROUP_SOCK_OPS,
    ];
    for (place, hook) in cgroup
        .ancestors()
        .flat_map(|place| hooks.map(|hook| (place, hook)))
    {
        let (programs, flags) = sys::attached_programs(File::open(cgroups.folder(place))?, hook)?;
        if let Some(&id) = programs.first().filter(|_| flags & BPF_F_ALLOW_MULTI == 0) {
            let owner = loaded_programs()
                .flatten()
                .find(|program| program.id() == id);
            anyhow::bail!(
                "the eBPF program {:?} (ID {id}) has {hook:?} at {} to itself: have its owner attach it \
                 with BPF_F_ALLOW_MULTI or as a link",
                owner
                    .as_ref()
                    .and_then(|program| program.name_as_str())
                    .unwrap_or_default(),
                place.display()
            );
        }
    }
    Ok(())
}
