//! A denial on a real API server and a real full disk. The simulation has the races.

use std::fs;

use anyhow::Result;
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

fn fill_run_folder() -> Result<()> {
    Ok(fs::write(format!("{RUN_DIR}/filler"), vec![0; 2 << 20])?)
}
