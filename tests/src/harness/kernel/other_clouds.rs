//! What the agent makes of whatever has the metadata address.

use std::{fs, process::Command};

use anyhow::Result;
use interceptor_tests::client::NODE_ROLE;

use super::hand_over::waiting_for;
use crate::{
    aws::{ACCOUNT, BASE, Fault, Occupant, STS},
    process::{eventually, has},
    world::{
        self, KUBECONFIG, NODE_IP,
        agent::{self, launch},
        daemon,
        pod::pod,
        rig::Rig,
    },
};

const FILE_VARIABLE: &str = "AWS_SHARED_CREDENTIALS_FILE";
const OFF_EC2: &str = "--off-ec2 --region=eu-west-1";

/// Another cloud's metadata or DNS keeps it off the node, whether or not it was told that this is not EC2.
pub fn leaves_them_alone() -> Result<()> {
    let rig = Rig::start()?;
    for (occupant, flags, what) in [
        (
            Occupant::Google,
            OFF_EC2,
            "a metadata service that is not EC2's",
        ),
        (Occupant::Google, "", "a metadata service that is not EC2's"),
        (
            Occupant::OpenStack,
            OFF_EC2,
            "a metadata service that is not EC2's",
        ),
        (Occupant::Dns, OFF_EC2, "a DNS server"),
    ] {
        *rig.metadata.occupant.lock() = occupant;
        let agent = launch(flags).spawn()?;
        eventually(15, || has(waiting_for("agent")?, &[what, "nodeSelector"]))?;
        assert_eq!(agent::rules()?, 0);
        agent.terminate()?;
    }
    Ok(())
}

/// The agent and the server both wait, and name what is wrong with the file.
pub fn bad_credentials_files() -> Result<()> {
    let rig = Rig::start()?;
    let file = world::write("credentials", "")?;
    let server = format!(
        "server --instance=server --advertise={NODE_IP} --kubeconfig={KUBECONFIG} --sts-endpoint={STS} {OFF_EC2}"
    );
    let _agent = daemon(
        "agent",
        launch(OFF_EC2).command()?.env(FILE_VARIABLE, &file),
    )?;
    let _server = daemon("server", agent::cli(&server).env(FILE_VARIABLE, &file))?;
    let both_say = |cause: &str| {
        eventually(15, || {
            has(waiting_for("agent")?, &[&file, cause])?;
            has(waiting_for("server")?, &[&file, cause])
        })
    };
    let keys = "aws_access_key_id = \"ID\"\naws_secret_access_key = \"HUSH\"";
    for (text, cause) in [
        (
            format!("[prod]\n{keys}"),
            "[default] needs aws_access_key_id",
        ),
        (format!("[default]\n{keys}"), "stand in quotes"),
        ("[default]\nHUSH".into(), "line 2"),
    ] {
        fs::write(&file, text)?;
        both_say(cause)?;
        assert!(!waiting_for("agent")?.contains("HUSH"));
    }
    fs::remove_file(&file)?;
    both_say("the Secret or the file is missing")?;
    for daemon in ["agent", "server"] {
        assert!(!fs::read_to_string(world::log_of(daemon))?.contains("HUSH"));
    }
    assert_eq!(rig.sts.calls("").len(), 0);
    Ok(())
}

/// An agent off EC2, with a file of credentials.
fn with_own_keys(rig: &Rig) -> Result<Command> {
    let keys: serde_json::Value = serde_json::from_str(&rig.sts.document("own", "file"))?;
    let [id, secret, token] =
        ["AccessKeyId", "SecretAccessKey", "Token"].map(|key| world::api::text(&keys[key]));
    let file = format!(
        "[default]\naws_access_key_id={id}\naws_secret_access_key={secret}\naws_session_token={token}"
    );
    let mut command = launch(&format!("{OFF_EC2} --exempt=namespace=default")).command()?;
    command.env(FILE_VARIABLE, world::write("credentials", file)?);
    Ok(command)
}

/// As kind does on a developer's instance. It is asked who it is once, and its role is kept from pods.
pub fn off_ec2_on_ec2() -> Result<()> {
    let rig = Rig::start()?;
    let mut command = with_own_keys(&rig)?;
    let first = daemon("agent", &mut command)?;
    agent::status_becomes(30, "ready", true)?;
    let app = rig.run(pod("shop/app").role("app"))?;
    let key = app.gets("app")?.key;
    assert!(!app.leaks());
    assert!(rig.run(pod("default/exempt"))?.gets(NODE_ROLE).is_err());
    assert_eq!(rig.sts.calls("app")[0].caller, "own");

    // The account is remembered, so a crash in an outage of STS costs no pod its session.
    agent::has_stored(&key)?;
    rig.sts.controls.lock().fault = Some(Fault::Down);
    drop(first);
    let _second = daemon("agent", &mut command)?;
    assert_eq!(eventually(15, || app.gets("app"))?.key, key);
    assert_eq!(
        *rig.metadata.asked.lock(),
        ["/latest/meta-data/instance-id"]
    );
    Ok(())
}

/// The checkpoint's account stands in only until STS answers.
pub fn former_account() -> Result<()> {
    let rig = Rig::start()?;
    let mut command = with_own_keys(&rig)?;
    let first = daemon("agent", &mut command)?;
    agent::status_becomes(30, "ready", true)?;
    let app = rig.run(pod("shop/app").role("app"))?;
    agent::has_stored(&app.gets("app")?.key)?;
    drop(first);

    let file = format!("{}/checkpoint.json", agent::RUN_DIR);
    let mut checkpoint: serde_json::Value = serde_json::from_str(&fs::read_to_string(&file)?)?;
    checkpoint["facts"]["account"] = "arn:aws:iam::999999999999:role/".into();
    fs::write(&file, checkpoint.to_string())?;
    let document = || {
        app.get("/latest/dynamic/instance-identity/document")?
            .text()
    };
    rig.sts.controls.lock().fault = Some(Fault::Down);
    let _second = daemon("agent", &mut command)?;
    agent::status_becomes(30, "ready", true)?;
    has(document()?, &["999999999999"])?;

    rig.sts.controls.lock().fault = None;
    eventually(45, || has(document()?, &[ACCOUNT]))?;
    rig.run(pod("shop/later").role("later"))?.gets("later")?;
    assert_eq!(
        rig.sts.calls("later")[0].get("RoleArn"),
        format!("{BASE}later")
    );
    Ok(())
}
