//! The agent's side of the maps that it shares with the eBPF programs.

use std::{collections::HashMap, io, os::fd::AsRawFd, path::Path};

use anyhow::{Context, Result};
use aya::maps::{self, Array, Map, MapData, PerCpuArray, RingBuf, SkStorage};
use interceptor_ebpf::{Control, Mark, Wake, counter, mark, mode};
use parking_lot::Mutex;

use super::{CgroupId, Pins, Readable};
use crate::formats::report::{Counters, Mode};

/// The maps that outlive the agent, and that every release shares.
pub(super) const PINNED: [&str; 6] = [
    "CONTROL", "SOCKETS", "CGROUPS", "WAKES", "WOKEN", "COUNTERS",
];

/// The pinned maps, open.
pub struct Maps {
    pins: Pins,
    /// The kernel's IDs, by which a map can be opened again even if its pin is deleted.
    ids: HashMap<&'static str, u32>,
    control: Mutex<Array<MapData, Control>>,
    sockets: Mutex<SkStorage<MapData, Mark>>,
    cgroups: Mutex<maps::HashMap<MapData, CgroupId, u32>>,
    counters: PerCpuArray<MapData, u64>,
}

impl Maps {
    /// Opens the maps, which must have been pinned.
    pub(super) fn open(pins: Pins) -> Result<Self> {
        let id = |name| anyhow::Ok((name, MapData::from_pin(pins.map(name))?.info()?.id()));
        let ids = PINNED
            .into_iter()
            .map(id)
            .collect::<Result<HashMap<_, _>>>()?;
        Ok(Self {
            control: Mutex::new(by_id(ids["CONTROL"])?.try_into()?),
            sockets: Mutex::new(by_id(ids["SOCKETS"])?.try_into()?),
            cgroups: Mutex::new(by_id(ids["CGROUPS"])?.try_into()?),
            counters: by_id(ids["COUNTERS"])?.try_into()?,
            ids,
            pins,
        })
    }

    /// Pins again each map whose pin was deleted, and counts them.
    pub fn restore_pins(&self) -> Result<usize> {
        let missing: Vec<_> = self
            .ids
            .iter()
            .filter(|(name, _)| !self.pins.map(name).exists())
            .collect();
        for (name, id) in &missing {
            self.pins.prepare()?;
            MapData::from_id(**id)?.pin(self.pins.map(name))?;
        }
        Ok(missing.len())
    }

    /// A value that this release does not know counts as active.
    pub fn mode(&self) -> Result<Mode> {
        Ok(match self.control.lock().get(&0, 0)?.mode {
            mode::STANDBY => Mode::Standby,
            mode::DRAINING => Mode::Draining,
            _ => Mode::Active,
        })
    }

    /// The port that calls are redirected to, or zero on a new node.
    pub fn port(&self) -> Result<u16> {
        Ok(self.control.lock().get(&0, 0)?.port as u16)
    }

    /// Tells whether that changed anything.
    pub fn set_control(&self, mode: Mode, port: u16) -> Result<bool> {
        let mode = match mode {
            Mode::Standby => mode::STANDBY,
            Mode::Draining => mode::DRAINING,
            Mode::Active => mode::ACTIVE,
        };
        let wanted = Control {
            mode,
            port: port.into(),
        };
        let mut map = self.control.lock();
        let differs = map.get(&0, 0)? != wanted;
        if differs {
            map.set(0, wanted, 0).context("setting the mode")?;
        }
        Ok(differs)
    }

    /// Lets redirected calls reach this listener.
    pub fn mark_listener(&self, socket: &impl AsRawFd) -> Result<()> {
        self.mark(
            socket,
            Mark {
                kind: mark::LISTENER,
                ..Mark::default()
            },
        )
    }

    /// Has this socket redirected to `port` in any mode, although the agent is allowed past the guard.
    pub fn mark_probe(&self, socket: &impl AsRawFd, port: u16) -> Result<()> {
        self.mark(
            socket,
            Mark {
                kind: mark::PROBE,
                port: port.into(),
                ..Mark::default()
            },
        )
    }

    fn mark(&self, socket: &impl AsRawFd, mark: Mark) -> Result<()> {
        self.sockets
            .lock()
            .insert(socket, mark, 0)
            .context("marking a socket")
    }

    /// New calls are held again from here on.
    pub fn unmark(&self, socket: &impl AsRawFd) {
        // Closing the socket removes the mark in any case.
        let _ = self.sockets.lock().remove(socket);
    }

    /// Who may reach the real metadata service, as values of `interceptor_ebpf::access`.
    pub fn access(&self) -> Result<HashMap<CgroupId, u32>> {
        self.cgroups
            .lock()
            .iter()
            .collect::<Result<_, _>>()
            .context("reading the guard's allow-list")
    }

    /// With `None`, the cgroup is taken off the list.
    pub fn set_access(&self, cgroup: CgroupId, access: Option<u32>) -> Result<()> {
        let mut map = self.cgroups.lock();
        match access {
            Some(access) => map.insert(cgroup, access, 0),
            None => map.remove(&cgroup),
        }
        .context("changing the guard's allow-list")
    }

    /// Summed over all CPUs.
    pub fn counters(&self) -> Counters {
        let total = |index| {
            self.counters
                .get(&index, 0)
                .map_or(0, |per_cpu| per_cpu.iter().sum())
        };
        Counters {
            redirected: total(counter::REDIRECTED),
            held: total(counter::HELD),
            blocked: total(counter::BLOCKED),
            wakes_lost: total(counter::WAKES_LOST),
            unseen: total(counter::UNSEEN),
        }
    }

    /// The ring has one reader: the agent that holds the node's lock.
    pub fn wakes(&self) -> Result<Wakes> {
        let ring = RingBuf::try_from(by_id(self.ids["WAKES"])?)?;
        Ok(Wakes {
            written: Readable::new(&ring)?,
            ring,
        })
    }
}

fn by_id(id: u32) -> Result<Map> {
    Ok(Map::from_map_data(MapData::from_id(id)?)?)
}

/// Turns every program off at once, before their links go one by one.
pub(super) fn stand_by(control: &Path) {
    let set = || {
        let mut control = Array::try_from(Map::Array(MapData::from_pin(control)?))?;
        control.set(
            0,
            Control {
                mode: mode::STANDBY,
                port: 0,
            },
            0,
        )
    };
    // Broken or missing state must not stop its removal.
    let _: Result<_, maps::MapError> = set();
}

/// The kernel's word that calls are waiting.
pub struct Wakes {
    ring: RingBuf<MapData>,
    written: Readable,
}

impl Wakes {
    /// Waits until the kernel holds a call for a listener.
    pub async fn next(&mut self) -> io::Result<Wake> {
        loop {
            if let Some(record) = self.ring.next() {
                let word = |index: usize| {
                    record
                        .as_chunks()
                        .0
                        .get(index)
                        .map_or(0, |bytes| u64::from_ne_bytes(*bytes))
                };
                return Ok(Wake {
                    cgroup: word(0),
                    netns: word(1),
                    ipv6: word(2),
                });
            }
            self.written.wait().await?;
        }
    }
}
