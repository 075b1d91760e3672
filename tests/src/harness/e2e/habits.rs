//! The commands have kubectl's habits, and none ignores a flag that it takes.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::{
    process::{self, Ran, attempt, eventually, fails, has},
    world::{
        self, agent,
        cluster::{Cluster, kubectl, laptop},
        pod::pod,
    },
};

/// Each command that a laptop has, with words on which it does well.
const COMMANDS: [&str; 13] = [
    "explain cart",
    "status",
    "inventory",
    "tail shop/cart",
    "flush cart",
    "acknowledge",
    "revoke shop/cart",
    "trace --role cart",
    "who-can cart",
    "verify",
    "plan",
    "export --to irsa",
    "version",
];
const ON_NODES: [&str; 7] = [
    "preflight",
    "agent",
    "server",
    "guard",
    "detach",
    "ready",
    "alive",
];
/// A value that names nothing. A command that heeds its flag repeats it, or refuses the flag.
const NOTHING: &str = "no-such-thing";

/// Every flag in every command's help is tried, so one that is added later is too.
pub fn habits() -> Result<()> {
    let cluster = Cluster::start(&[])?;
    let cart = cluster.run(pod("shop/cart").role("cart"))?;
    cart.gets("cart")?;
    kubectl("config set-context --current --namespace shop")?;
    kubectl("-n shop label pod cart app=cart")?;
    eventually(30, || process::run(&mut laptop("status")))?;

    let listed = process::run(&mut laptop("-h"))?;
    let names = listed
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1);
    for name in names.map_while(|line| line.split_whitespace().next()) {
        let words = COMMANDS
            .iter()
            .find(|words| words.split(' ').next() == Some(name));
        match words {
            Some(words) => every_flag_is_heeded(name, words)?,
            None => ensure!(
                ON_NODES.contains(&name) || ["completions", "help"].contains(&name),
                "{name} is not tried"
            ),
        }
        if name != "help" {
            let help = process::run(&mut laptop(&format!("{name} -h")))?;
            ensure!(help.lines().count() <= 28, "{help}");
            has(
                help.lines()
                    .nth(2)
                    .filter(|_| words.is_some())
                    .unwrap_or("Examples:"),
                &["Examples:"],
            )?;
        }
    }
    flags_do_as_in_kubectl()?;
    status_waits(&cluster)
}

fn every_flag_is_heeded(name: &str, words: &str) -> Result<()> {
    let help = process::run(&mut laptop(&format!("{name} --help")))?;
    // The agent's own flags, which `plan` takes too, are the matter of `plan-values`.
    let own = help.lines().take_while(|line| *line != "Policy:");
    let usages = own.filter(|line| line.starts_with("  -") || line.starts_with("      --"));
    let flags: Vec<_> = usages
        .filter_map(|line| line.split([' ', '[']).find(|word| word.starts_with("--")))
        .collect();
    ensure!(flags.contains(&"--kubeconfig"), "{help}");
    for flag in flags {
        let added = match flag {
            "--help" | "--version" => continue,
            // It is not used beside a kubeconfig, as its help says.
            "--run-dir" => continue,
            "--all-namespaces" => format!("{flag} --namespace shop"),
            "--as-group" => format!("{flag} {NOTHING}"),
            _ => format!("{flag}={NOTHING}"),
        };
        let Ran { out, errors, code } = attempt(&mut laptop(&format!("{words} {added}")))?;
        ensure!(
            out.contains(NOTHING) || errors.contains(NOTHING) || code == 2 && errors.contains(flag),
            "`{words} {added}` exited with {code}, and said: {out} {errors}"
        );
    }
    Ok(())
}

fn flags_do_as_in_kubectl() -> Result<()> {
    for words in [
        "-n shop explain cart",
        "--namespace=shop -c app explain -l app=cart",
        "explain cart -A",
        "--as somebody --as-group system:masters explain cart",
    ] {
        assert_eq!(
            agent::json(&mut laptop(words))?["pod"],
            "shop/cart",
            "{words}"
        );
    }
    for words in [
        "status",
        "inventory",
        "version",
        "explain cart",
        "trace --role cart",
        "who-can cart",
        "revoke shop",
        "plan --check",
    ] {
        let printed = attempt(&mut laptop(&format!("-o yaml {words}")))?.out;
        let yaml: Value = serde_saphyr::from_str(&printed)?;
        ensure!(
            !printed.starts_with(['{', '[']) && (yaml.is_array() || yaml.is_object()),
            "{words}: {printed}"
        );
    }
    for words in ["status", "flush cart", "acknowledge", "version"] {
        process::run(&mut laptop(&format!(
            "{words} -n kube-system -l kubernetes.io/os=linux"
        )))?;
        fails(
            process::run(&mut laptop(&format!("{words} -n shop"))),
            &["-n names the release's"],
        )?;
    }
    has(
        process::run(&mut laptop("inventory -A -o wide"))?,
        &["runs on", "node1"],
    )?;
    let versions = agent::json(&mut laptop("version"))?;
    assert_eq!(
        versions["agents"][env!("CARGO_PKG_VERSION")],
        1,
        "{versions}"
    );
    fails(
        process::run(&mut agent::cli("status --node node2")),
        &["this is the node node1"],
    )?;

    // It enforces, so its pods do not have the node's role today.
    let values = world::write("values.yaml", "namespaceAnnotations: false")?;
    let planned = attempt(&mut laptop(&format!("plan -n shop --values {values}")))?;
    has(
        planned.out,
        &[
            "role/cart  none",
            "--namespace-annotations changes from true to false",
        ],
    )?;
    has(
        process::run(&mut laptop("plan -n shop"))?,
        &["role/cart  the same"],
    )
}

fn status_waits(cluster: &Cluster) -> Result<()> {
    cluster.helm(&["podAnnotations.upgraded=yes", "image.tag=missing"])?;
    eventually(30, || {
        fails(
            process::run(&mut laptop("status --wait --timeout 1s")),
            &["ErrImageNeverPull"],
        )
    })?;
    cluster.helm(&["podAnnotations.upgraded=yes"])?;
    process::run(&mut laptop("status --wait --timeout 3m")).map(drop)
}
