//! A denial on a real API server and a real full disk. The simulation has the races.

use std::fs;

use anyhow::Result;
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;

use crate::{
    process::{self, attempt, command, eventually, fails, has},
    world::{
        agent::{self, RUN_DIR, launch},
        fault_proxy::Fault,
        pod::pod,
        rig::Rig,
    },
};

const CONFIG_MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";
const FLAGS: &str = "--rules-config-map=kube-system/rules";

/// It applies beside an invalid rule, and outlives its agent while the API server is down.
pub fn never_lost() -> Result<()> {
    let rig = Rig::start()?;
    let run = |name| rig.run(pod(&format!("shop/{name}")).account(name).role(name));
    let (first, second, bystander) = (run("first")?, run("second")?, run("bystander")?);
    let rules = |text: &str| json!({"metadata": {"name": "rules"}, "data": {"rules.yaml": text}});
    rig.api.create(CONFIG_MAPS, rules("[]"))?;
    fs::create_dir_all(RUN_DIR)?;
    let mount = format!("mount -t tmpfs -o size=1m tmpfs {RUN_DIR}");
    process::run(&mut command(&mount))?;
    let mut agent = launch(FLAGS).start()?;

    for (name, denied) in [("first", &first), ("second", &second)] {
        denied.gets(name)?;
        bystander.gets("bystander")?;
        agent::has_stored("role/bystander")?;
        if name == "second" {
            fails(fill_run_folder(), &["No space left"])?;
        }
        let invalid = json!({"name": "slip", "match": {"namespace": "shop"}});
        let matched = json!({"namespace": "shop", "serviceAccount": name});
        let text = json!([invalid, {"name": name, "match": matched, "deny": true}]);
        let edit = rules(&text.to_string());
        rig.api.patch(&format!("{CONFIG_MAPS}/rules"), edit)?;
        eventually(30, || fails(denied.fetch(), &["403"]))?;

        rig.proxy.set(Some(Fault::Answer(500)));
        drop(agent);
        agent = launch(FLAGS).spawn()?;
        eventually(15, || bystander.gets("bystander"))?;
        fails(denied.fetch(), &["403", name])?;
        rig.proxy.set(None);
    }
    fails(first.fetch(), &["403"])?;
    eventually(30, || {
        let status = attempt(&mut agent::cli("status"))?;
        assert_eq!(status.code, 1);
        has(status.out, &["slip", "cannot write the checkpoint"])
    })
}

/// On a new node, which has no last good rules, and in ConfigMaps as kubectl makes them of people's files.
pub fn in_broken_sources() -> Result<()> {
    let rig = Rig::start()?;
    let deny = |name| {
        format!(
            "- {{name: stop, match: {{namespace: shop, serviceAccount: {name}}}, deny: true}}\n"
        )
    };
    let in_utf16 = |text: String| {
        let units = "\u{feff}".encode_utf16().chain(text.encode_utf16());
        STANDARD.encode(Vec::from_iter(units.flat_map(u16::to_le_bytes)))
    };
    let sources = [
        ("rules", "data", json!({"rules.yaml": "[]"})),
        (
            "not-yaml",
            "data",
            json!({"rules.yaml": deny("not-yaml") + "- {allow: [*]}"}),
        ),
        (
            "two-lists",
            "data",
            json!({"rules.yaml": format!("[]\n---\n{}", deny("two-lists"))}),
        ),
        (
            "two-keys",
            "data",
            json!({"rules.yaml": "[]", "deny.yaml": deny("two-keys")}),
        ),
        (
            "utf-16",
            "binaryData",
            json!({"rules.yaml": in_utf16(deny("utf-16"))}),
        ),
    ];
    for (name, field, data) in &sources {
        let metadata = json!({"name": name, "labels": {"interceptor/rules": "rules"}});
        rig.api
            .create(CONFIG_MAPS, json!({"metadata": metadata, *field: data}))?;
    }
    let _agent = launch(&format!("{FLAGS} --rule-sources")).start()?;

    let run = |name| rig.run(pod(&format!("shop/{name}")).account(name).role(name));
    run("bystander")?.gets("bystander")?;
    for &(name, ..) in &sources[1..] {
        fails(run(name)?.fetch(), &["403", &format!("{name}/stop")])?;
    }
    let status = attempt(&mut agent::cli("status"))?;
    assert_eq!(status.code, 1);
    assert!(!status.out.contains("kube-system/utf-16"), "{}", status.out);
    has(
        status.out,
        &["line 2, column 12", "`---`", "under the key deny.yaml"],
    )
}

fn fill_run_folder() -> Result<()> {
    Ok(fs::write(format!("{RUN_DIR}/filler"), vec![0; 2 << 20])?)
}
