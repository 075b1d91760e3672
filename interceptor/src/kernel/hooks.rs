//! Loads the eBPF programs, and keeps them attached.

use std::{fs::File, path::Path, sync::Arc};

use anyhow::{Context, Result, bail};
use aya::{
    Ebpf, EbpfLoader,
    programs::{
        CgroupAttachMode, CgroupSkbAttachType, Program, ProgramInfo, SchedClassifier, links::FdLink,
    },
};
use aya_log::EbpfLogger;
use tokio::sync::oneshot;

use super::{Cgroups, Diag, Maps, Pins, Readable, Sightings, maps::PINNED};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../interceptor-ebpf/programs.o");

/// It must see cgroups outside `kubepods`, so it is attached at the root.
const GUARD: &str = "egress";
/// These are attached at `kubepods`: at the root, they stop some versions of Cilium from starting.
const REDIRECT: [&str; 3] = ["retry_soon", "connect4", "connect6"];

/// This release's programs.
pub struct Hooks {
    /// `None` until they are first needed.
    object: Option<Ebpf>,
    pins: Pins,
    /// Who is to read what the programs see go past.
    observer: Option<oneshot::Sender<Sightings>>,
}

impl Hooks {
    /// Passes every program through the verifier, on the node's pinned maps. Attaches nothing.
    pub fn load(pins: Pins) -> Result<(Self, Arc<Maps>)> {
        let mut hooks = Self {
            object: None,
            pins,
            observer: None,
        };
        hooks.object()?;
        let maps = Maps::open(hooks.pins.clone()).context("opening the pinned maps")?;
        Ok((hooks, Arc::new(maps)))
    }

    /// For an agent whose own programs are still attached. Loading is most of a start, so it is left for later.
    pub fn resume(pins: Pins) -> Result<(Self, Arc<Maps>)> {
        pins.prepare()?;
        let maps = Maps::open(pins.clone())?;
        Ok((
            Self {
                object: None,
                pins,
                observer: None,
            },
            Arc::new(maps),
        ))
    }

    /// What the programs see go past. It arrives just before they are attached.
    pub fn sightings(&mut self) -> oneshot::Receiver<Sightings> {
        let (observer, sightings) = oneshot::channel();
        self.observer = Some(observer);
        sightings
    }

    fn object(&mut self) -> Result<&mut Ebpf> {
        let object = self.object.take().map_or_else(|| self.load_object(), Ok)?;
        let object = self.object.insert(object);
        if let Some(observer) = self.observer.take() {
            let ring = object
                .take_map("SIGHTINGS")
                .context("no eBPF map SIGHTINGS")?;
            let _ = observer.send(Sightings::new(ring.try_into()?));
        }
        Ok(object)
    }

    fn load_object(&self) -> Result<Ebpf> {
        let pins = &self.pins;
        pins.prepare()?;
        let host_netns = Diag::open()?.netns()?;
        let mut loader = EbpfLoader::new();
        loader.override_global("HOST_NETNS", &host_netns, true);
        for name in PINNED {
            loader.map_pin_path(name, pins.map(name));
        }
        let mut object = loader.load(OBJECT).context("creating the eBPF maps")?;
        let mut log = EbpfLogger::init_with_logger(&mut object, tracing_log::LogTracer::new())?;
        for (name, program) in object.programs_mut() {
            match program {
                Program::CgroupSkb(program) => program.load(),
                Program::CgroupSockAddr(program) => program.load(),
                Program::SockOps(program) => program.load(),
                Program::SchedClassifier(program) => program.load(),
                _ => bail!("the eBPF program {name} is of an unknown type"),
            }
            .with_context(|| format!("the kernel refused the eBPF program {name}"))?;
        }
        let logged = Readable::new(&log)?;
        tokio::spawn(async move {
            while logged.wait().await.is_ok() {
                log.flush();
            }
        });
        Ok(object)
    }

    /// The program for the uplinks, which [`super::uplinks`] attaches.
    pub fn uplink_program(&mut self) -> Result<&mut SchedClassifier> {
        Ok(self
            .object()?
            .program_mut("uplink")
            .context("no eBPF program uplink")?
            .try_into()?)
    }

    /// Names a program, from which another thread can make a handle of its own.
    pub(super) fn program(&mut self, name: &str) -> Result<ProgramInfo> {
        let program = self.object()?.program(name);
        Ok(program
            .with_context(|| format!("no eBPF program {name}"))?
            .info()?)
    }

    /// Attaches each program that is not in its place, and names them. This is the installation,
    /// the upgrade and the repair.
    pub fn attach(
        &mut self,
        cgroups: &Cgroups,
        kubepods: Option<&Path>,
    ) -> Result<Vec<&'static str>> {
        let redirect = kubepods
            .into_iter()
            .flat_map(|kubepods| REDIRECT.map(|name| (name, kubepods)));
        let mut attached = Vec::new();
        let pins = self.pins.clone();
        for (name, place) in [(GUARD, Path::new("/"))].into_iter().chain(redirect) {
            let Some(cgroup) = cgroups.id(place) else {
                continue;
            };
            let program = self
                .object()?
                .program_mut(name)
                .with_context(|| format!("no eBPF program {name}"))?;
            if pins.target(name) != Some((program.info()?.id(), cgroup)) {
                let link = link(program, File::open(cgroups.folder(place))?);
                link.and_then(|link| pins.replace(name, link))
                    .with_context(|| {
                        format!(
                            "attaching {name} to {} (`interceptor preflight` names conflicts)",
                            place.display()
                        )
                    })?;
                attached.push(name);
            }
        }
        Ok(attached)
    }
}

/// Attaches a cgroup program, for as long as the link lives.
pub(super) fn link(program: &mut Program, cgroup: File) -> Result<FdLink> {
    // A link always runs beside other programs, and takes no flags.
    const MODE: CgroupAttachMode = CgroupAttachMode::Single;
    Ok(match program {
        Program::CgroupSkb(program) => {
            let link = program.attach(cgroup, CgroupSkbAttachType::Egress, MODE)?;
            program.take_link(link)?.try_into()?
        }
        Program::CgroupSockAddr(program) => {
            let link = program.attach(cgroup, MODE)?;
            program.take_link(link)?.try_into()?
        }
        Program::SockOps(program) => {
            let link = program.attach(cgroup, MODE)?;
            program.take_link(link)?.try_into()?
        }
        _ => bail!("it is of an unknown type"),
    })
}
