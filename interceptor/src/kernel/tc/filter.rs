//! A program as a tc filter, for kernels before 6.6.
//!
//! A filter needs no pin to outlive the agent, but it sits on a qdisc that the CNI may also use.

use std::{
    io::{self, ErrorKind},
    os::fd::{AsFd, AsRawFd},
};

use anyhow::{Context, Result, ensure};
use aya::programs::SchedClassifier;
use netlink_packet_core::{
    DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE,
};
use netlink_packet_route::{
    RouteNetlinkMessage,
    tc::{TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcHeader, TcMessage, TcOption},
};

use crate::kernel::{
    interfaces::Interface,
    netlink::{self, Netlink, Unparsed},
};

/// The first. Cilium's filter has it too, and of equals the newer runs first.
const PRIORITY: u32 = 1;
/// With the priority, it names our filter. Others use 1, or let the kernel count from there.
const HANDLE: TcHandle = TcHandle {
    major: 0,
    minor: 0xa9fe,
};
/// The kernel's fixed handle for that qdisc.
const CLSACT: TcHandle = TcHandle {
    major: 0xffff,
    minor: 0,
};
/// It names a root qdisc as ours.
const OUR_ROOT: TcHandle = TcHandle {
    major: 0xa9fe,
    minor: 0,
};

/// Where on an interface a filter sits.
#[derive(Clone, Copy, PartialEq)]
pub enum Spot {
    Ingress,
    Egress,
    /// On a root qdisc of ours that shapes nothing. Unlike clsact, it leaves room for an ingress qdisc.
    Root,
}

impl Spot {
    fn parent(self) -> TcHandle {
        let of_clsact = |minor| TcHandle { minor, ..CLSACT };
        match self {
            Self::Ingress => of_clsact(TcHandle::MIN_INGRESS),
            Self::Egress => of_clsact(TcHandle::MIN_EGRESS),
            Self::Root => OUR_ROOT,
        }
    }
}

/// The size of `struct tcmsg`, after which the attributes begin.
const TC_HEADER: usize = 20;
/// As in `linux/pkt_cls.h`.
const TCA_BPF_ID: u16 = 11;

/// Puts the program first on the interface, and tells whether it was not there.
pub fn attach(
    netlink: &Netlink,
    program: &SchedClassifier,
    interface: &Interface,
    spot: Spot,
) -> Result<bool> {
    let filters = filters(netlink, interface, spot)?;
    let is_ours = |filter: &Filter| filter.handle == HANDLE;
    let first = filters.first().filter(|first| is_ours(first));
    if first.is_some_and(|first| first.program == program.info().ok().map(|info| info.id())) {
        return Ok(false);
    }
    if first.is_none() && filters.iter().any(is_ours) {
        detach(netlink, interface, spot)?;
    }
    match spot {
        Spot::Root if first.is_some() => {}
        Spot::Root => add_root_qdisc(netlink, interface)?,
        Spot::Ingress | Spot::Egress => add_clsact(netlink, interface)?,
    }
    let mut filter = our_filter(interface, spot);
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

/// Tells whether our filter was there. A clsact qdisc stays, since others may have come to rely on it.
pub fn detach(netlink: &Netlink, interface: &Interface, spot: Spot) -> io::Result<bool> {
    let is_there = filters(netlink, interface, spot)?
        .iter()
        .any(|filter| filter.handle == HANDLE);
    if is_there {
        let removal = match spot {
            Spot::Root => RouteNetlinkMessage::DelQueueDiscipline(message(
                interface,
                TcHandle::ROOT,
                OUR_ROOT,
            )),
            Spot::Ingress | Spot::Egress => {
                RouteNetlinkMessage::DelTrafficFilter(our_filter(interface, spot))
            }
        };
        netlink.ask::<Unparsed>(removal, NLM_F_ACK)?;
    }
    Ok(is_there)
}

struct Filter {
    handle: TcHandle,
    /// Its ID, if the filter is eBPF.
    program: Option<u32>,
}

/// In the order in which they run.
fn filters(netlink: &Netlink, interface: &Interface, spot: Spot) -> io::Result<Vec<Filter>> {
    let question = message(interface, spot.parent(), TcHandle::UNSPEC);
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

fn add_clsact(netlink: &Netlink, interface: &Interface) -> Result<()> {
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

/// HTB with no classes sends each packet at once.
fn add_root_qdisc(netlink: &Netlink, interface: &Interface) -> Result<()> {
    /// As in `linux/pkt_sched.h`: the option, and its `struct tc_htb_glob` of version 3.
    const TCA_HTB_INIT: u16 = 2;
    const DEFAULTS: [u32; 5] = [3, 10, 0, 0, 0];
    let defaults = DefaultNla::new(TCA_HTB_INIT, DEFAULTS.map(u32::to_ne_bytes).concat());
    let mut qdisc = message(interface, TcHandle::ROOT, OUR_ROOT);
    qdisc.attributes = vec![
        TcAttribute::Kind("htb".into()),
        TcAttribute::Options(vec![TcOption::Other(defaults)]),
    ];
    netlink
        .ask::<Unparsed>(
            RouteNetlinkMessage::NewQueueDiscipline(qdisc),
            NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL,
        )
        .map(drop)
        .context(
            "adding a root qdisc (it needs the sch_htb module, and an interface that has none)",
        )
}

fn our_filter(interface: &Interface, spot: Spot) -> TcMessage {
    let mut filter = message(interface, spot.parent(), HANDLE);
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
