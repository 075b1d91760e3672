//! Puts a job in namespaces and cgroups of its own, with no way to this machine's network.
//!
//! The harness runs itself again for each [`Step`]. All that the job starts ends with its PID
//! namespace, and its cgroups are removed from outside.

use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::{
    process::{eventually, sh},
    stage::built,
};

const STEP: &str = "INTERCEPTOR_SEAL_STEP";
const CGROUPS: &str = "INTERCEPTOR_SEAL_CGROUPS";
const LOGS: &str = "INTERCEPTOR_SEAL_LOGS";
const ROOT: &str = "/sys/fs/cgroup";
/// The kubelet rewrites these, and they belong to the whole machine.
const KUBELET_SYSCTLS: &str = "vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes";

/// Which side of the seal this process is on.
pub enum Step {
    Outside,
    Inside,
}

/// How much of the machine a job may have.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Subtree,
    /// Its cgroups, processes and systemd too. Only a throwaway VM allows it.
    WholeVm,
}

/// Set by Ctrl-C, so that jobs end and their cgroups are removed.
pub static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| {
    let flag = Arc::default();
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&flag))
            .expect("these signals can be caught");
    }
    flag
});

/// Whether this is the throwaway machine of `cargo xtask vm`.
pub fn in_vm() -> bool {
    fs::read_to_string("/proc/cmdline").is_ok_and(|line| line.contains("interceptor.throwaway"))
}

fn is_hybrid() -> bool {
    !Path::new(ROOT).join("cgroup.controllers").exists()
}

/// Where cgroup v2 is mounted.
pub fn cgroup_root() -> PathBuf {
    Path::new(ROOT).join(if is_hybrid() { "unified" } else { "" })
}

/// Runs this program with `args` inside the seal. `connect` sets up its input and output.
pub fn run(
    args: &[String],
    logs: &Path,
    extent: Extent,
    limit: Duration,
    connect: impl FnOnce(&mut Command) -> Result<()>,
) -> Result<ExitStatus> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "the harness needs root: run it through `cargo xtask`"
    );
    ensure!(
        extent == Extent::Subtree || in_vm(),
        "this runs only under `cargo xtask vm`"
    );
    let interrupted = &*INTERRUPTED;
    let under_systemd = !is_hybrid() && Path::new("/run/systemd/system").exists();
    let cgroups = if under_systemd {
        Cgroups::default()
    } else {
        Cgroups::make()?
    };
    let mut command = match (extent, under_systemd) {
        (Extent::WholeVm, _) => crate::process::command("unshare --net --mount --uts"),
        (_, true) => {
            crate::process::command("systemd-run --quiet --scope --collect --property=Delegate=yes")
        }
        (_, false) => Command::new("env"),
    };
    command
        .arg(built("harness"))
        .args(args)
        .env(CGROUPS, env::join_paths(&cgroups.0)?)
        .env(LOGS, logs);
    command.env(
        STEP,
        if extent == Extent::WholeVm {
            "vm"
        } else {
            "join"
        },
    );
    for (name, _) in
        env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)))
    {
        if name.starts_with("AWS_")
            || name.to_uppercase().ends_with("_PROXY")
            || name == "KUBECONFIG"
        {
            command.env_remove(name);
        }
    }
    connect(&mut command)?;
    let mut job = Job(command.spawn().context("starting the sealed job")?);
    let began = Instant::now();
    loop {
        if let Some(status) = job.0.try_wait()? {
            return Ok(status);
        }
        ensure!(!interrupted.load(Relaxed), "interrupted");
        ensure!(
            began.elapsed() < limit,
            "it did not end within {} s",
            limit.as_secs()
        );
        thread::sleep(Duration::from_millis(50));
    }
}

struct Job(Child);

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Takes the next step into the seal. It returns only outside, or once inside.
pub fn step() -> Result<Step> {
    let next = |unshare: &str, wrapper: &[&str], step: &str| -> Result<Step> {
        let mut command = crate::process::command(unshare);
        Err(command
            .args(wrapper)
            .arg(built("harness"))
            .args(env::args_os().skip(1))
            .env(STEP, step)
            .exec()
            .into())
    };
    match env::var(STEP).unwrap_or_default().as_str() {
        "" => Ok(Step::Outside),
        "join" => {
            for cgroup in env::split_paths(&env::var_os(CGROUPS).unwrap_or_default())
                .filter(|cgroup| cgroup.is_absolute())
            {
                fs::write(cgroup.join("cgroup.procs"), "0")?;
            }
            rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
            next("unshare --cgroup --net --mount --uts --ipc", &[], "mount")
        }
        "mount" => {
            check_network()?;
            mount_cgroups()?;
            // The shell is the first process, and reaps the runtime's orphans.
            next(
                "unshare --pid --fork --kill-child --mount-proc",
                &["sh", "-c", r#""$@"; exit $?"#, "sh"],
                "inside",
            )
        }
        "inside" => {
            check_network()?;
            ensure!(
                fs::read_to_string("/proc/self/cgroup")?.contains("0::/init\n"),
                "the cgroups are not sealed"
            );
            mount_scratch("/run /var/lib")?;
            hide_units()?;
            Ok(Step::Inside)
        }
        "vm" if in_vm() => mount_scratch("/var/lib").map(|()| Step::Inside),
        other => bail!("{STEP} is {other}"),
    }
}

/// This job's log folder.
pub fn logs() -> PathBuf {
    env::var_os(LOGS).unwrap_or_default().into()
}

/// A new network namespace has no link that is up, not even its loopback.
fn check_network() -> Result<()> {
    let links = sh("ip -oneline link show up")?;
    ensure!(
        links.is_empty(),
        "the network is not sealed, so nothing is started: {links}"
    );
    Ok(())
}

/// Mounts the cgroup trees again, so that the job's own cgroup is their root.
fn mount_cgroups() -> Result<()> {
    let hybrid = is_hybrid();
    let hierarchies = hierarchies()?;
    sh("mount -t sysfs sysfs /sys; mount -t bpf bpf /sys/fs/bpf")?;
    if hybrid {
        sh(&format!("mount -t tmpfs cgroups {ROOT}"))?;
    }
    for Hierarchy {
        controllers, mount, ..
    } in hierarchies
    {
        fs::create_dir_all(&mount)?;
        let kind = match controllers.as_str() {
            "" => "cgroup2".into(),
            named if named.starts_with("name=") => format!("cgroup -o none,{named}"),
            controllers => format!("cgroup -o {controllers}"),
        };
        sh(&format!("mount -t {kind} cgroup {}", mount.display()))?;
    }
    // A cgroup that has processes cannot hand controllers down.
    let root = cgroup_root();
    fs::create_dir(root.join("init"))?;
    fs::write(root.join("init/cgroup.procs"), "0")?;
    for controller in fs::read_to_string(root.join("cgroup.controllers"))?.split_whitespace() {
        fs::write(
            root.join("cgroup.subtree_control"),
            format!("+{controller}"),
        )?;
    }
    Ok(())
}

fn mount_scratch(folders: &str) -> Result<()> {
    fs::create_dir_all(logs().join("node"))?;
    sh(&format!(
        r#"mount --bind "${LOGS}/node" /var/log
        for folder in {folders}; do mount -t tmpfs scratch $folder; done
        mkdir -p /run/sysctls
        for name in {KUBELET_SYSCTLS}; do
            [ -e /proc/sys/$name ] || continue
            copy=/run/sysctls/$(basename $name)
            cat /proc/sys/$name > $copy
            mount --bind $copy /proc/sys/$name
        done
        mount --make-rshared /"#
    ))?;
    ensure!(
        built("harness").exists(),
        "the harness hides {folders}: build it somewhere else"
    );
    Ok(())
}

/// The agent leaves its boot guard among systemd's units, and only on a file system that lasts.
fn hide_units() -> Result<()> {
    fs::create_dir_all(logs().join("systemd/system"))?;
    sh(&format!(
        r#"[ ! -d /etc/systemd ] || mount --bind "${LOGS}/systemd" /etc/systemd"#
    ))
    .map(drop)
}

struct Hierarchy {
    /// Empty for cgroup v2.
    controllers: String,
    mount: PathBuf,
    own: String,
}

fn hierarchies() -> Result<Vec<Hierarchy>> {
    let listed = fs::read_to_string("/proc/self/cgroup")?;
    let hierarchy = |line: &str| {
        let (controllers, own) = line.split_once(':')?.1.split_once(":/")?;
        let name = controllers.trim_start_matches("name=");
        let mount = if name.is_empty() {
            cgroup_root()
        } else {
            Path::new(ROOT).join(name)
        };
        mount.join("cgroup.procs").exists().then(|| Hierarchy {
            controllers: controllers.into(),
            mount,
            own: own.into(),
        })
    };
    let found: Vec<_> = listed.lines().filter_map(hierarchy).collect();
    ensure!(
        found
            .iter()
            .any(|hierarchy| hierarchy.controllers.is_empty()),
        "cgroup v2 is not mounted below {ROOT}"
    );
    Ok(found)
}

/// One new cgroup in each hierarchy.
#[derive(Default)]
struct Cgroups(Vec<PathBuf>);

impl Cgroups {
    fn make() -> Result<Self> {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let name = format!(
            "interceptor-harness-{}-{}",
            std::process::id(),
            MADE.fetch_add(1, Relaxed)
        );
        let mut made = Self::default();
        for Hierarchy { mount, own, .. } in hierarchies()? {
            // On pure v2 our own cgroup has processes, so its children would get no controllers.
            let parent = Some(mount.join(own))
                .filter(|own| is_hybrid() && own.exists())
                .unwrap_or(mount);
            let cgroup = parent.join(&name);
            fs::create_dir(&cgroup).with_context(|| format!("making {}", cgroup.display()))?;
            made.0.push(cgroup.clone());
            for file in ["cpuset.cpus", "cpuset.mems"]
                .iter()
                .filter(|file| is_hybrid() && parent.join(file).exists())
            {
                fs::write(cgroup.join(file), fs::read(parent.join(file))?)?;
            }
        }
        Ok(made)
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        for cgroup in &self.0 {
            if let Err(error) = remove_cgroup(cgroup) {
                eprintln!("cannot remove {}: {error:#}", cgroup.display());
            }
        }
    }
}

/// With all below it, once their processes have ended.
pub fn remove_cgroup(cgroup: &Path) -> Result<()> {
    fn remove(cgroup: &Path) -> Result<()> {
        for child in fs::read_dir(cgroup)?
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        {
            remove(&child.path())?;
        }
        Ok(fs::remove_dir(cgroup)?)
    }
    eventually(60, || {
        if cgroup.exists() {
            remove(cgroup)
        } else {
            Ok(())
        }
    })
}
