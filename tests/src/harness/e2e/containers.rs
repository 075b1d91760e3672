//! Containers with roles of their own, from their first instruction.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{
    process::{eventually, has},
    world::{
        agent,
        cluster::Cluster,
        pod::{Pod, Spec, pod},
    },
};

/// The dial timeout of Go's SDK. The API server takes longer to hear of a container.
const AT_ONCE: Duration = Duration::from_millis(250);
const NAMES: [&str; 5] = ["app", "init", "sidecar", "hooked", "debug"];

/// One container of each kind, whose role is its name.
fn with_every_kind(name: &str) -> (Spec, Value) {
    // The annotation can name only containers that exist, so an ephemeral one gets the pod's role.
    let roles: serde_json::Map<_, _> = NAMES[..4]
        .iter()
        .map(|&name| (name.into(), name.into()))
        .collect();
    let mut spec = pod(&format!("shop/{name}"))
        .role("debug")
        .annotate("container-roles", &json!(roles).to_string());
    spec = NAMES[1..]
        .iter()
        .fold(spec, |spec, name| spec.container(name));
    let [app, init, mut sidecar, mut hooked, debug] = std::array::from_fn(|index| {
        let mut container = spec.manifest["spec"]["containers"][index].clone();
        container["command"]
            .as_array_mut()
            .expect("it has one")
            .push("--first".into());
        container
    });
    sidecar["restartPolicy"] = "Always".into();
    // The kubelet reports no container's ID until the hook has ended.
    let until_told = ["sh", "-c", "until [ -e /tmp/go-on ]; do sleep 0.1; done"];
    hooked["lifecycle"] = json!({"postStart": {"exec": {"command": until_told}}});
    let spec = spec
        .with("spec.initContainers", [sidecar, init])
        .with("spec.containers", [app, hooked]);
    (spec, debug)
}

fn began_with_own_role(pod: &Pod, name: &str) -> Result<()> {
    let first = pod.container(name).running()?.first()?;
    ensure!(
        first.role == name && first.took < AT_ONCE,
        "{name} got {first:?}"
    );
    Ok(())
}

/// Its probe ends with success.
fn stop(container: &Pod) {
    let _no_answer = container.sh("kill 1");
}

/// Init, sidecar, ephemeral and restarted containers, and those that start beside a `postStart` hook.
pub fn first_calls() -> Result<()> {
    let cluster = Cluster::start(&["containerRoles=true"])?;
    for index in 0..5 {
        let (spec, debug) = with_every_kind(&format!("kinds{index}"));
        let pod = spec.create(&cluster.api)?;
        began_with_own_role(&pod, "sidecar")?;
        began_with_own_role(&pod, "init")?;
        stop(&pod.container("init"));
        began_with_own_role(&pod, "app")?;
        began_with_own_role(&pod, "hooked")?;
        let statuses = cluster.api.get(&pod.path)?["status"]["containerStatuses"].to_string();
        ensure!(
            !statuses.contains("containerID"),
            "the hook does not hold the kubelet: {statuses}"
        );
        pod.container("hooked").sh("touch /tmp/go-on")?;

        let ephemeral = json!({"spec": {"ephemeralContainers": [debug]}});
        cluster
            .api
            .patch(&format!("{}/ephemeralcontainers", pod.path), ephemeral)?;
        began_with_own_role(&pod, "debug")?;

        pod.sh("touch /tmp/first-life")?;
        stop(&pod);
        eventually(60, || pod.sh("test ! -e /tmp/first-life"))?;
        began_with_own_role(&pod, "app")?;
    }

    cluster.upgrade(&["containerRoles=true", "extraArgs.runtime-socket=/nowhere"])?;
    let late = pod("shop/late")
        .annotate("container-roles", r#"{"app": "late"}"#)
        .fetching_first();
    assert_eq!(cluster.run(late)?.first()?.role, "late");
    eventually(10, || {
        has(&agent::status()?["warnings"], &["waits for the API server"])
    })
}
