//! Every contender on one rig at once. The agent hooks only a subtree, and the others' pods are beside it.

use std::{collections::HashMap, env, fs, net::SocketAddr, time::Duration};

use anyhow::Result;
use interceptor_tests::client::{Dial, ROLES, token_request};
use serde_json::json;

use super::report::Contender::{self, *};
use crate::{
    process::{Daemon, command, eventually},
    seal, stage,
    world::{
        agent::{Launch, launch},
        daemon,
        old_agent::{self, KUBE2IAM},
        pod::pod,
        rig::{Rig, RigPod, container_id},
    },
};

/// High enough never to shape the load.
pub const POD_RATE: u32 = 1_000_000;
/// About what the real one takes.
pub const STS_DELAY: Duration = Duration::from_millis(100);
const FLOOR: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 8000);

/// The agents that can be measured.
pub fn agents() -> Vec<Contender> {
    [Some(Interceptor), env::var_os(KUBE2IAM).map(|_| Kube2iam)]
        .into_iter()
        .flatten()
        .collect()
}

/// It logs only warnings.
pub fn quiet_agent() -> Launch {
    launch(&format!("--log-level=warn --pod-rate={POD_RATE}"))
}

/// How this contender's pods connect.
pub fn dial(who: Contender) -> Dial {
    if who == Floor {
        Dial::to(FLOOR)
    } else {
        Dial::default()
    }
}

/// A rig on which only the agent's own pods are hooked.
pub struct Arena(pub Rig);

impl Arena {
    /// With no contender running yet.
    pub fn start() -> Result<Self> {
        let arena = Self::without_kube2iam()?;
        old_agent::dnat(true)?;
        Ok(arena)
    }

    /// kube2iam's rule would make the node track every connection that it forwards.
    pub fn without_kube2iam() -> Result<Self> {
        let mut rig = Rig::start()?;
        rig.kubepods = "hooked/kubepods";
        fs::create_dir_all(seal::cgroup_root().join(rig.kubepods))?;
        rig.sts.controls.lock().delay = STS_DELAY;
        Ok(Self(rig))
    }

    /// The agent, confined to its subtree.
    pub fn interceptor(&self) -> Launch {
        let Launch { flags, .. } = quiet_agent();
        // The uplink is the whole rig's, and its guard would cut kube2iam off. No served call passes it.
        let flags = format!(
            "{flags} --uplink-guard=off --cgroup-mount={}",
            seal::cgroup_root().join("hooked").display()
        );
        Launch {
            flags,
            cgroup: "hooked/agents",
            ..quiet_agent()
        }
    }

    /// The same with more flags.
    pub fn interceptor_with(&self, flags: &str) -> Launch {
        let plain = self.interceptor();
        Launch {
            flags: format!("{} {flags}", plain.flags),
            ..plain
        }
    }

    /// The same under its supervisor, as the chart runs it.
    pub fn supervised(&self) -> Launch {
        self.interceptor_with("--supervise")
    }

    /// Starts one, and waits until it serves.
    pub fn agent(&self, who: Contender) -> Result<Daemon> {
        if who == Kube2iam {
            old_agent::start_kube2iam("node2", "")
        } else {
            self.interceptor().start()
        }
    }

    /// There are 50 roles. A pod of kube2iam's needs an address, so its `number` is below 250.
    pub fn pod(&self, who: Contender, number: usize) -> Result<RigPod> {
        let spec = pod(&format!("shop/{who:?}{number}").to_lowercase())
            .role(&format!("role{}", number % 50));
        if who == Interceptor {
            return self.0.run(spec);
        }
        let spec = spec.with(
            "spec.nodeName",
            if who == Floor { "node3" } else { "node2" },
        );
        let made = spec.create(&self.0.api)?;
        let pod = self.0.run_in(
            &format!(
                "beside/kubepods/besteffort/pod{}/{}",
                made.uid,
                container_id()
            ),
            &spec,
            made,
        )?;
        if who == Kube2iam {
            self.0.wire(&pod, 2 + number as u8)?;
        }
        Ok(pod)
    }
}

/// What the agent answers to a pod, for the floor to repeat.
pub fn replies(pod: &RigPod) -> Result<String> {
    let role = pod.get(ROLES)?;
    let credentials = format!("{ROLES}{}", role.body);
    let replies = HashMap::from([
        (
            "/latest/api/token",
            pod.send(Dial::default(), token_request())?,
        ),
        (&credentials, pod.get(&credentials)?),
        (ROLES, role),
    ]);
    Ok(json!(replies).to_string())
}

/// Starts the floor in a pod's network namespace.
pub fn floor(pod: &RigPod, replies: &str) -> Result<Daemon> {
    let mut floor = command(&format!("nsenter --net --target {}", pod.id()));
    let floor = daemon(
        "floor",
        floor
            .arg(stage::built("probe"))
            .args(["floor", &FLOOR.to_string(), replies]),
    )?;
    eventually(10, || pod.fetch_by(dial(Floor)))?;
    Ok(floor)
}
