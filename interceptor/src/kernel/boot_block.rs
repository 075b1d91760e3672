//! What a boot guard adds: an IPsec policy that drops forwarded packets to a metadata address.
//!
//! It needs no interface and no program. It slows all forwarding, as a routing rule does, but only
//! until it is removed.

use std::{io, net::IpAddr};

use anyhow::{Context, Result};
use interceptor_ebpf::{METADATA_V4, METADATA_V6};
use ipnet::IpNet;
use netlink_packet_core::NLM_F_ACK;
use netlink_packet_xfrm::{
    Selector, UserPolicyId, UserPolicyInfo, XFRM_POLICY_BLOCK, XFRM_POLICY_FWD, XfrmMessage,
    policy::{DelGetMessage, ModifyMessage},
};
use netlink_sys::protocols::NETLINK_XFRM;

use super::netlink::{Netlink, Unparsed};

const ADDRESSES: [IpAddr; 2] = [IpAddr::V4(METADATA_V4), IpAddr::V6(METADATA_V6)];

/// Fails unless the kernel has such policies.
pub fn check_kernel() -> Result<()> {
    open().map(drop)
}

/// Adds it for both addresses, unless it is there.
pub fn install() -> Result<()> {
    let netlink = open()?;
    for address in ADDRESSES {
        let policy = ModifyMessage {
            user_policy_info: UserPolicyInfo {
                selector: selector(address),
                direction: XFRM_POLICY_FWD,
                action: XFRM_POLICY_BLOCK,
                ..UserPolicyInfo::default()
            },
            ..ModifyMessage::default()
        };
        netlink
            .ask::<Unparsed>(XfrmMessage::UpdatePolicy(policy), NLM_F_ACK)
            .context("adding an IPsec policy (it needs CAP_NET_ADMIN)")?;
    }
    Ok(())
}

/// The same for one address, as arguments of `ip`.
pub fn as_command(address: IpAddr) -> String {
    format!("xfrm policy update dst {address} dir fwd action block")
}

/// Whether it is there for IPv4.
pub fn is_installed() -> bool {
    let request = XfrmMessage::GetPolicy(name(METADATA_V4.into()));
    open().is_ok_and(|netlink| netlink.ask::<Unparsed>(request, 0).is_ok())
}

/// Removes it, and tells whether it was there.
pub fn remove() -> Result<bool> {
    // A kernel that cannot be asked has none.
    let Ok(netlink) = open() else {
        return Ok(false);
    };
    let mut was_there = false;
    for address in ADDRESSES {
        match netlink.ask::<Unparsed>(XfrmMessage::DeletePolicy(name(address)), NLM_F_ACK) {
            Ok(_) => was_there = true,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error).context("removing the boot guard's IPsec policy"),
        }
    }
    Ok(was_there)
}

fn open() -> Result<Netlink> {
    Netlink::open(NETLINK_XFRM).context("the kernel has no IPsec policies (CONFIG_XFRM_USER)")
}

fn name(address: IpAddr) -> DelGetMessage {
    DelGetMessage {
        user_policy_id: UserPolicyId {
            selector: selector(address),
            direction: XFRM_POLICY_FWD,
            ..UserPolicyId::default()
        },
        ..DelGetMessage::default()
    }
}

fn selector(address: IpAddr) -> Selector {
    let mut selector = Selector::default();
    selector.destination_prefix(&address, IpNet::from(address).prefix_len());
    selector
}
