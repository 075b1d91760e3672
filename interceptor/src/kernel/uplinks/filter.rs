//! The guard as a tc filter, for kernels before 6.6.
//!
//! A filter needs no pin to outlive the agent, but it sits on a qdisc that the CNI may also use.

use std::{
    io::{self, ErrorKind},
    os::fd::{AsFd, AsRawFd},
};

use anyhow::{Context, Result, ensure};
use aya::programs::SchedClassifier;
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::{
    RouteNetlinkMessage,
    tc::{TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcHeader, TcMessage, TcOption},
};

use super::interfaces::Interface;
use crate::kernel::netlink::{self, Netlink, Unparsed};

/// The first. Cilium's filter has it too, and of equals the newer runs first.
const PRIORITY: u32 = 1;
/// With the priority, it names our filter. Others use 1, or let the kernel count from there.
const HANDLE: TcHandle = TcHandle {
    major: 0,
    minor: 0xa9fe,
};
/// The kernel's fixed handles for that qdisc and its egress side.
const CLSACT: TcHandle = TcHandle {
    major: 0xffff,
    minor: 0,
};
const EGRESS: TcHandle = TcHandle {
    major: 0xffff,
    minor: TcHandle::MIN_EGRESS,
};

/// The size of `struct tcmsg`, after which the attributes begin.
const TC_HEADER: usize = 20;
/// As in `linux/pkt_cls.h`.
const TCA_BPF_ID: u16 = 11;

/// Puts the program first on the interface, and tells whether it was not there.
pub fn attach(netlink: &Netlink, program: &SchedClassifier, interface: &Interface) -> Result<bool> {
    let filters = filters(netlink, interface)?;
    let is_ours = |filter: &Filter| filter.handle == HANDLE;
    let first = filters.first().filter(|first| is_ours(first));
    if first.is_some_and(|first| first.program == program.info().ok().map(|info| info.id())) {
        return Ok(false);
    }
    if first.is_none() && filters.iter().any(is_ours) {
        detach(netlink, interface)?;
    }
    add_qdisc(netlink, interface)?;
    let mut filter = our_filter(interface);
    let options = [
        TcFilterBpfOption::ProgFd(program.fd()?.as_fd().as_raw_fd() as u32),
        TcFilterBpfOption::ProgName("interceptor".into()),
        TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
    ];
    filter
        .attributes
        .push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
    let flags = NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE;
    netlink
        .ask::<Unparsed>(RouteNetlinkMessage::NewTrafficFilter(filter), flags)
        .context("adding a tc filter at priority 1 (it needs the cls_bpf module)")?;
    Ok(true)
}

/// Tells whether our filter was there. The qdisc stays, since others may have come to rely on it.
pub fn detach(netlink: &Netlink, interface: &Interface) -> io::Result<bool> {
    let is_there = filters(netlink, interface)?
        .iter()
        .any(|filter| filter.handle == HANDLE);
    if is_there {
        netlink.ask::<Unparsed>(
            RouteNetlinkMessage::DelTrafficFilter(our_filter(interface)),
            NLM_F_ACK,
        )?;
    }
    Ok(is_there)
}

struct Filter {
    handle: TcHandle,
    /// Its ID, if the filter is eBPF.
    program: Option<u32>,
}

/// In the order in which they run.
fn filters(netlink: &Netlink, interface: &Interface) -> io::Result<Vec<Filter>> {
    let question = message(interface, EGRESS, TcHandle::UNSPEC);
    let listed: Vec<Unparsed> =
        netlink.ask(RouteNetlinkMessage::GetTrafficFilter(question), NLM_F_DUMP)?;
    let filter = |Unparsed(listed): &Unparsed| {
        // Each priority has an entry of its own, with no handle.
        let handle = Some(TcHeader::parse(listed).ok()?.handle)
            .filter(|&handle| handle != TcHandle::UNSPEC)?;
        let options =
            netlink::attribute(listed.get(TC_HEADER..)?, libc::TCA_OPTIONS).unwrap_or_default();
        Some(Filter {
            handle,
            program: netlink::number(&options, TCA_BPF_ID),
        })
    };
    Ok(listed.iter().filter_map(filter).collect())
}

fn add_qdisc(netlink: &Netlink, interface: &Interface) -> Result<()> {
    let mut qdisc = message(interface, TcHandle::CLSACT, CLSACT);
    qdisc.attributes.push(TcAttribute::Kind("clsact".into()));
    let add = |flags| {
        netlink.ask::<Unparsed>(
            RouteNetlinkMessage::NewQueueDiscipline(qdisc.clone()),
            flags,
        )
    };
    match add(NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL) {
        // Changing nothing in it fails if it is of another kind, where our filter would see no packet leave.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            ensure!(
                add(NLM_F_ACK).is_ok(),
                "it has an ingress qdisc, which leaves no room for clsact"
            );
            Ok(())
        }
        outcome => outcome
            .map(drop)
            .context("adding the clsact qdisc (it needs the sch_ingress module)"),
    }
}

fn our_filter(interface: &Interface) -> TcMessage {
    let mut filter = message(interface, EGRESS, HANDLE);
    let every_protocol = (libc::ETH_P_ALL as u16).to_be();
    filter.header.info = PRIORITY << 16 | u32::from(every_protocol);
    filter.attributes.push(TcAttribute::Kind("bpf".into()));
    filter
}

fn message(interface: &Interface, parent: TcHandle, handle: TcHandle) -> TcMessage {
    let mut message = TcMessage::with_index(interface.index as i32);
    message.header.parent = parent;
    message.header.handle = handle;
    message
}
