//! A program at netfilter's forward hook, which drops every forwarded packet to a metadata address.
//!
//! It does the job of the routing [`rules`](super::rules), for any interface and with no agent running,
//! and leaves the node its fast route lookup. It is no iptables or nftables rule.

mod program;

use std::{cell::LazyCell, io, net::IpAddr, os::fd::OwnedFd};

use anyhow::{Context, Result, ensure};
use aya::util::KernelVersion;
use interceptor_ebpf::{METADATA_V4, METADATA_V6};

use super::{Pins, sys};

/// It begins like an uplink's, so that a release which knows only the rules takes the hook away.
const PIN_PREFIX: &str = "uplink_any";
/// Each address, with the end of its pin's name.
const FAMILIES: [(u8, IpAddr); 2] = [(4, IpAddr::V4(METADATA_V4)), (6, IpAddr::V6(METADATA_V6))];
/// Before iptables' first table. No two programs can have the same.
const PRIORITY: i32 = -611;

/// The hook, for both IP families.
pub struct ForwardHook {
    pins: Pins,
    families: Vec<Family>,
}

struct Family {
    pin: String,
    address: IpAddr,
    program: OwnedFd,
    /// Held open, so that the hook outlasts the removal of its pin.
    link: Option<OwnedFd>,
}

impl ForwardHook {
    /// Fails if this kernel cannot have it. Attaches nothing.
    pub fn load(pins: Pins) -> Result<Self> {
        // The hook came with 6.4, but could crash the machine at its namespace's end (CVE-2024-50130).
        ensure!(
            KernelVersion::current()? >= KernelVersion::new(6, 12, 0),
            "Linux is older than 6.12"
        );
        let packet_reader = LazyCell::new(program::find_packet_reader);
        let load = |(version, address)| {
            let pin = format!("{PIN_PREFIX}{version}");
            // Reading the kernel's types is slow, so an earlier agent's program is kept.
            let program = match pins.program_of(&pin) {
                Some(program) => program,
                None => {
                    let reader =
                        packet_reader.context("netfilter programs cannot read packets here")?;
                    sys::load_netfilter_program("forward", &program::dropping(address, reader))
                        .context("the kernel refused the forward hook's program")?
                }
            };
            anyhow::Ok(Family {
                pin,
                address,
                program,
                link: None,
            })
        };
        let families = FAMILIES.into_iter().map(load).collect::<Result<_>>()?;
        Ok(Self { pins, families })
    }

    /// Attaches it for each family that lacks it, and counts those.
    pub fn attach(&mut self) -> Result<usize> {
        let attach = |family: &mut Family| family.attach(&self.pins).map(usize::from);
        self.families.iter_mut().map(attach).sum()
    }
}

impl Family {
    /// Tells whether it or its pin was missing. A link does not say if it was detached, so this tries to
    /// make another, and the kernel answers "busy" while the first still runs.
    fn attach(&mut self, pins: &Pins) -> Result<bool> {
        let link = match sys::link_to_forward_hook(&self.program, self.address, PRIORITY) {
            Ok(link) => link,
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                if let Ok(pinned) = pins.open(&self.pin) {
                    self.link = Some(pinned);
                    return Ok(false);
                }
                let unpinned = self.link.take();
                unpinned.context("another hook has our priority")?
            }
            Err(error) => return Err(error).context("attaching the forward hook"),
        };
        pins.put(&self.pin, self.link.insert(link))?;
        Ok(true)
    }
}

/// Takes it away, if it is there.
pub fn remove(pins: &Pins) -> Result<()> {
    pins.remove_unless(PIN_PREFIX, |_| false).map(drop)
}
