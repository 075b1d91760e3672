//! `preflight`: tries what the agent will need, with the agent's flags, and changes nothing.

use std::{
    fs,
    net::{Ipv4Addr, TcpListener},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};

use crate::{
    agent::{Discovery, boot_guard},
    aws::{self, MetadataService},
    cli::output::{Output, PLAIN, mark, paint, table},
    cluster::Api,
    formats::{boot::CLOSING_THE_GAP, report::Check},
    identity::{Callers, runtime::Runtime},
    kernel::{Cgroups, Pins, features},
    replicas::KnownReplicas,
    settings::AgentFlags,
    startup,
    support::admin::{self},
};

/// The flags of the agent in whose container this runs, so that they need not be typed again.
pub fn running_agent_flags() -> Vec<String> {
    let own = fs::read_link("/proc/self/ns/mnt").ok();
    let processes = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let beside_us = processes
        .filter(|process| own.is_some() && fs::read_link(process.join("ns/mnt")).ok() == own);
    let mut command_lines =
        beside_us.filter_map(|process| fs::read_to_string(process.join("cmdline")).ok());
    let flags = command_lines
        .find_map(|line| Some(line.strip_prefix("/bin/interceptor\0agent\0")?.to_owned()));
    flags
        .unwrap_or_default()
        .split_terminator('\0')
        .map(String::from)
        .collect()
}

/// Returns whether every check passed.
pub async fn run(flags: &AgentFlags, output: &Output) -> bool {
    flags
        .warnings()
        .iter()
        .for_each(|warning| crate::cli::output::warning(warning));
    let mut checks = Vec::new();
    let mut check = |name, outcome: Result<String>, fix| {
        let ok = outcome.is_ok();
        checks.push(Check {
            name: String::from(name),
            ok,
            detail: outcome.unwrap_or_else(|error| format!("{error:#}")),
            fix: (!ok).then(|| String::from(fix)),
        });
    };
    let cgroups = || Cgroups::open(&flags.on_node.cgroup_mount);
    let own = cgroups().and_then(|cgroups| features::check(&cgroups));
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let callers = cgroups().map(|cgroups| {
        Callers::new(
            cgroups,
            flags.kubepods.as_ref().map(Into::into),
            *own.as_ref().unwrap_or(&0),
        )
    });
    let kubepods = callers.as_ref().ok().and_then(|callers| {
        callers
            .kubepods()
            .filter(|path| callers.cgroups.id(path).is_some())
    });
    check(
        "kernel",
        own.and_then(|_| Pins::at(&flags.on_node.bpf_mount))
            .map(|_| format!("Linux {release} has what the agent needs")),
        "run privileged, on Linux 6.1 or later, with what is named",
    );
    check(
        "cgroups",
        cgroups().and_then(|_| {
            kubepods
                .map(|kubepods| format!("pods are below {}", kubepods.display()))
                .context("kubepods is not there")
        }),
        "mount cgroup v2, start the kubelet with cgroupsPerQOS, or set --kubepods",
    );
    let shared = cgroups().and_then(|cgroups| {
        features::check_hooks_are_shared(&cgroups, kubepods.unwrap_or(Path::new("/")))
    });
    check(
        "programs",
        shared.map(|()| "no other program has a hook to itself".into()),
        "change or remove that program",
    );
    check(
        "port",
        port(flags),
        "stop that process, or choose another --listener-port",
    );

    // Without the flag, a node may do without a runtime that can be asked.
    if let Some(socket) = &flags.runtime_socket {
        let answer = Runtime::new(flags.runtime_sockets(), &flags.on_node.instance)
            .check()
            .await;
        check(
            "runtime",
            answer
                .map(|()| "it answers".into())
                .with_context(|| format!("asking {socket}")),
            "set --runtime-socket to the path of the kubelet's runtime on the node",
        );
    }

    let api = startup::connect(&flags.common.api).await;
    let connected = || api.as_ref().map_err(|error| anyhow::anyhow!("{error:#}"));
    check(
        "rbac",
        async { rights(flags, connected()?).await }.await,
        "apply the chart's RBAC, or set --api-server",
    );
    let node = flags.node.as_deref().unwrap_or_default();
    let upstream = Arc::new(startup::metadata_service(
        &flags.common.aws,
        node,
        None,
        [].into(),
    ));
    check(
        "metadata",
        metadata(flags, &upstream).await,
        "enable the instance's metadata endpoint, and run this on the host's network; off EC2, set offEc2",
    );
    check(
        "boot-gap",
        boot_gap(&upstream).await,
        "mend the check of the metadata service first",
    );
    let source = if flags.server_directory.is_some() {
        "server"
    } else {
        "sts"
    };
    check(
        source,
        async { credential_source(flags, &upstream, connected()?).await }.await,
        "give the node an instance profile, or off EC2 set `credentials`, and a route to STS (--sts-endpoint, --sts-proxy), or start the server",
    );

    output.show(&checks, |checks| {
        let rows = checks.iter().flat_map(|check| {
            let fix = check
                .fix
                .as_ref()
                .map(|fix| [String::new(), String::new(), format!("Fix: {fix}")]);
            [[
                mark(check.ok),
                check.name.clone(),
                paint(PLAIN, &check.detail),
            ]]
            .into_iter()
            .chain(fix)
        });
        table(None, rows)
    });
    checks.iter().all(|check| check.ok)
}

async fn metadata(flags: &AgentFlags, upstream: &MetadataService) -> Result<String> {
    aws::check_address(&flags.common.aws.metadata_endpoint).await?;
    let id = upstream.fact("meta-data/instance-id").await?;
    Ok(match upstream.is_made_up() {
        true => format!("the address is free, and pods know this node as {id}"),
        false => format!("the real service knows this node as {id}"),
    })
}

fn port(flags: &AgentFlags) -> Result<String> {
    let port = flags.listener_port;
    if admin::is_listening(&flags.on_node.run_dir().socket()) {
        return Ok(format!("{port} belongs to the agent on duty"));
    }
    TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .with_context(|| format!("another process has port {port}"))?;
    Ok(format!("{port} is free"))
}

async fn rights(flags: &AgentFlags, api: &Api) -> Result<String> {
    let mut needed = vec![("list", "pods"), ("watch", "pods"), ("create", "events")];
    needed.extend(["get", "list", "watch"].map(|verb| (verb, "namespaces")));
    needed.extend(
        flags
            .takeover_label
            .iter()
            .flat_map(|_| [("list", "nodes"), ("watch", "nodes")]),
    );
    needed.extend(
        flags
            .startup_taint
            .iter()
            .flat_map(|_| [("get", "nodes"), ("patch", "nodes")]),
    );
    needed.extend(
        flags
            .platform_with_web_identity()
            .iter()
            .flat_map(|_| [("list", "serviceaccounts"), ("watch", "serviceaccounts")]),
    );
    let mut missing = Vec::new();
    for (verb, resource) in needed {
        let attributes = ResourceAttributes {
            verb: Some(verb.into()),
            resource: Some(resource.into()),
            ..Default::default()
        };
        let spec = SelfSubjectAccessReviewSpec {
            resource_attributes: Some(attributes),
            ..Default::default()
        };
        let review = api
            .create(SelfSubjectAccessReview {
                spec,
                ..Default::default()
            })
            .await?;
        if !review.status.is_some_and(|status| status.allowed) {
            missing.push(format!("{verb} {resource}"));
        }
    }
    ensure!(
        missing.is_empty(),
        "the agent may not {}",
        missing.join(", ")
    );
    Ok("the agent has the rights that it needs".into())
}

/// The agent works with a gap too, so one is told of and fails nothing.
async fn boot_gap(upstream: &MetadataService) -> Result<String> {
    let options = upstream.measure_options().await?;
    if !options.leave_gap() {
        return Ok(format!("there is none: {options}"));
    }
    let at_reboots = match boot_guard::check_host() {
        Ok(_) => "an enforcing agent's boot guard closes it at reboots".into(),
        Err(error) => format!("no boot guard can be left, since {error:#}"),
    };
    Ok(format!(
        "there is a gap: {options}; {at_reboots}; to close it on new nodes too, {CLOSING_THE_GAP}"
    ))
}

async fn credential_source(
    flags: &AgentFlags,
    upstream: &Arc<MetadataService>,
    api: &Arc<Api>,
) -> Result<String> {
    let replicas = KnownReplicas::default();
    let discovery = Discovery::new(
        flags.clone().into(),
        upstream.clone(),
        api.clone(),
        &replicas,
    )?;
    discovery.attempt().await?;
    let Discovery { policy, source, .. } = discovery;
    let principal = source.principal().await?;
    Ok(if policy.delegate {
        "a server answers, and accepts this node's token".into()
    } else {
        format!("roles must trust {principal}")
    })
}
