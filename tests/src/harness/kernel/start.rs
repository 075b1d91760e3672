//! How the agent starts: on a node that lacks something, on stored state, and once installed.

use std::{fs, fs::File, path::Path};

use anyhow::{Context, Result};
use aya::{
    EbpfLoader,
    maps::Array,
    programs::{CgroupAttachMode, CgroupSkbAttachType, Program, links::FdLink},
};
use interceptor_tests::client::Dial;

use crate::{
    aws::{self, Fault},
    process::{self, attempt, has, sh},
    seal, stage,
    world::{
        CA, NODE, PROXIED_KUBECONFIG,
        agent::{self, LISTENER_PORT, Launch, PINS, launch},
        api::items,
        pod::pod,
        rig::Rig,
    },
};

/// The agent ends with a message that has these parts, and has attached nothing.
fn refuses_to_start(command: &mut std::process::Command, parts: &[&str]) -> Result<()> {
    let ran = attempt(command)?;
    assert_eq!(ran.code, 2);
    assert_eq!(agent::traces()?, [""; 0]);
    has(ran.errors, parts)
}

/// What is missing is named, and nothing is attached.
pub fn preflight() -> Result<()> {
    let rig = Rig::start()?;
    refuses_to_start(
        &mut launch("--cgroup-mount=/run").command()?,
        &["cgroup v2 is not mounted"],
    )?;
    refuses_to_start(
        &mut launch("--bpf-mount=/run").command()?,
        &["mount -t bpf"],
    )?;
    let plain = launch("").command()?;
    let mut unprivileged = process::command("setpriv --bounding-set=-bpf,-sys_admin sh");
    refuses_to_start(unprivileged.args(plain.get_args()), &["privileged"])?;

    let failures = |flags: &str| {
        let words = format!(
            "preflight --node {NODE} --kubeconfig {PROXIED_KUBECONFIG} --sts-endpoint {} {flags}",
            aws::STS
        );
        let checks = agent::json(&mut agent::cli(&words))?;
        let failed = items(&checks)
            .iter()
            .filter(|check| check["ok"] == false && check["fix"].is_string());
        anyhow::Ok(
            failed
                .map(|check| format!("{}: {}\n", check["name"], check["detail"]))
                .collect::<String>(),
        )
    };
    assert_eq!(failures("")?, "");
    assert_eq!(agent::traces()?, [""; 0]);
    has(
        failures("--runtime-socket=/nowhere")?,
        &["\"runtime\"", "asking /nowhere"],
    )?;
    has(failures("--kubepods=/nowhere")?, &["\"cgroups\""])?;
    has(
        failures("--metadata-endpoint=http://127.0.0.1:1")?,
        &["\"metadata\"", "Connection refused"],
    )?;

    let _squatter = std::net::TcpListener::bind(("127.0.0.1", LISTENER_PORT))?;
    rig.sts.controls.lock().fault = Some(Fault::Down);
    rig.proxy
        .set(Some(crate::world::fault_proxy::Fault::Answer(403)));
    // The release's own program, attached the old way, which leaves no room for others.
    let mut other = load_v1(None)?;
    other
        .program_mut("connect4")
        .context("no program")?
        .pin("/sys/fs/bpf/other")?;
    sh(&format!(
        "bpftool cgroup attach {} connect4 pinned /sys/fs/bpf/other",
        seal::cgroup_root().display()
    ))?;
    has(
        failures("")?,
        &[
            "\"port\"",
            "\"sts\"",
            "\"rbac\"",
            "403",
            "\"programs\"",
            "connect4",
        ],
    )
}

/// It touches neither the kernel nor the network.
pub fn check_config() -> Result<()> {
    let rig = Rig::start()?;
    let file = crate::world::write(
        "settings.yaml",
        "\u{feff}iam-role-session-ttl: 30m\r\niptables: true\r\n",
    )?;
    for (words, setting, warning) in [
        (
            format!("agent --profile kube2iam --auto-discover-base-arn --config {file}"),
            "session-duration: 1h",
            "--iptables",
        ),
        (
            "server --profile kiam --assume-role-arn kiam-server --fetchers 8".into(),
            "assume-role-arn: kiam-server",
            "--fetchers",
        ),
    ] {
        let ran = attempt(agent::cli(&words).args([
            "--check-config",
            "--kubeconfig",
            PROXIED_KUBECONFIG,
        ]))?;
        assert_eq!(
            (ran.code, ran.errors.lines().count()),
            (0, 1),
            "{}",
            ran.errors
        );
        has(ran.out, &[setting]).and(has(ran.errors, &[warning, "no longer applies"]))?;
    }
    assert_eq!(
        (
            agent::traces()?.len(),
            rig.metadata.asked.lock().len(),
            rig.proxy.connections()
        ),
        (0, 0, 0)
    );
    assert!(!Path::new(agent::RUN_DIR).exists());
    has(
        process::run(&mut agent::cli("completions zsh"))?,
        &["#compdef interceptor", "explain"],
    )
}

/// The agent names the module that it needs.
pub fn missing_module() -> Result<()> {
    let _rig = Rig::start()?;
    let loader = fs::read_to_string("/proc/sys/kernel/modprobe")?;
    sh("modprobe --remove tcp_diag inet_diag; echo /bin/false > /proc/sys/kernel/modprobe")?;
    let outcome = refuses_to_start(&mut launch("").command()?, &["modprobe tcp_diag"]);
    fs::write("/proc/sys/kernel/modprobe", loader)?;
    // Its name is the whole machine's here, and the next scenario needs it.
    sh("ip netns delete aws")?;
    outcome
}

/// The programs of the release that first pinned version 1.
fn load_v1(pins: Option<&Path>) -> Result<aya::Ebpf> {
    let mut loader = EbpfLoader::new();
    for name in [
        "CONTROL", "SOCKETS", "CGROUPS", "WAKES", "WOKEN", "COUNTERS",
    ] {
        pins.inspect(|pins| _ = loader.map_pin_path(name, pins.join("maps").join(name)));
    }
    let mut object = loader.load_file(stage::checkout("interceptor/fixtures/programs-v1.o"))?;
    for (_, program) in object.programs_mut() {
        match program {
            Program::CgroupSkb(program) => program.load()?,
            Program::CgroupSockAddr(program) => program.load()?,
            Program::SockOps(program) => program.load()?,
            _ => anyhow::bail!("version 1 has no such program"),
        }
    }
    Ok(object)
}

/// Leaves the node as an active agent of version 1 did when it was killed.
fn pin_v1() -> Result<()> {
    let pins = Path::new(PINS).join("v1");
    ["maps", "links"]
        .iter()
        .try_for_each(|folder| fs::create_dir_all(pins.join(folder)))?;
    let mut object = load_v1(Some(&pins))?;
    for (name, program) in object.programs_mut() {
        let cgroup =
            File::open(seal::cgroup_root().join(if name == "egress" { "" } else { "kubepods" }))?;
        let link: FdLink = match program {
            Program::CgroupSkb(it) => it
                .attach(
                    cgroup,
                    CgroupSkbAttachType::Egress,
                    CgroupAttachMode::Single,
                )
                .and_then(|link| it.take_link(link))?
                .try_into()?,
            Program::CgroupSockAddr(it) => it
                .attach(cgroup, CgroupAttachMode::Single)
                .and_then(|link| it.take_link(link))?
                .try_into()?,
            Program::SockOps(it) => it
                .attach(cgroup, CgroupAttachMode::Single)
                .and_then(|link| it.take_link(link))?
                .try_into()?,
            _ => continue,
        };
        link.pin(pins.join("links").join(name))?;
    }
    let mut control: Array<_, [u32; 2]> =
        object.map_mut("CONTROL").context("no map")?.try_into()?;
    Ok(control.set(0, [2, LISTENER_PORT.into()], 0)?)
}

/// The agent takes over what the first release pinned, with a call waiting in it.
pub fn pinned_v1() -> Result<()> {
    let rig = Rig::start()?;
    let app = rig.run(pod("shop/app").role("app"))?;
    rig.wire(&app, 2)?;
    pin_v1()?;
    assert!(!app.leaks());
    // This call is held by the old programs, and must be answered through the new ones.
    app.keep_fetching(
        Dial {
            timeout: process::patience(20),
            ..Dial::default()
        },
        10,
    )?;
    let agent = launch("").start()?;
    app.tally()?.ensure_all("app")?;
    assert_eq!(
        agent::traces()?
            .iter()
            .filter(|trace| trace.contains("egress")
                || trace.contains("connect")
                || trace.contains("sock_ops"))
            .count(),
        4
    );

    agent.terminate()?;
    fs::create_dir(Path::new(PINS).join("v99"))?;
    has(
        attempt(&mut launch("").command()?)?.errors,
        &["v99 is pinned state of another format"],
    )?;
    assert!(!app.leaks());
    Ok(())
}

/// The release archive's binary, and one from `cargo install --git`.
pub fn installed() -> Result<()> {
    let rig = Rig::start()?;
    crate::world::resolve_sts()?;
    for source in ["archive", "cargo"] {
        let binary = format!("/run/{source}");
        fs::copy(
            stage::built(&format!("installed/{source}/bin/interceptor")),
            &binary,
        )?;
        let agent = Launch {
            binary: binary.into(),
            flags: format!("--sts-ca-bundle={CA}"),
            ..launch("")
        }
        .start()?;
        rig.run(pod(&format!("shop/{source}")).role(source))?
            .gets(source)?;
        agent.terminate()?;
    }
    Ok(())
}
