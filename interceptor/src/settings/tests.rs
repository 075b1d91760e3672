use std::time::Duration;

use anyhow::Result;
use clap::FromArgMatches;

use super::{AgentFlags, ServerFlags, arguments};
use crate::{
    compat::Profile,
    policy::{AllowedRoles, Permitted, Policy},
};

pub const BASE: &str = "arn:aws:iam::123456789012:role/";

fn parse<T: FromArgMatches>(command: &str, flags: &[&str]) -> Result<(T, Vec<String>, String)> {
    let command = crate::cli::command()
        .find_subcommand(command)
        .unwrap()
        .clone()
        .no_binary_name(true);
    let typed: Vec<_> = ["--check-config"]
        .iter()
        .chain(flags)
        .map(|flag| flag.to_string())
        .collect();
    let typed = crate::cli::with_settings_file(&typed)?;
    let profile = arguments::profile(&typed, "--profile").unwrap_or(Profile::Default);
    let expanded = arguments::expand(&command, &typed, profile, profile)?;
    let matches = command.clone().try_get_matches_from(expanded.arguments)?;
    Ok((
        T::from_arg_matches(&matches)?,
        expanded.warnings,
        arguments::effective(&command, &matches)?,
    ))
}

pub fn agent(flags: &[&str]) -> AgentFlags {
    parse("agent", flags).unwrap().0
}

pub fn server(flags: &[&str]) -> ServerFlags {
    parse("server", flags).unwrap().0
}

pub fn policy(flags: &[&str]) -> Policy {
    agent(&[&["--base-role-arn", BASE], flags].concat())
        .common
        .policy
        .as_given()
        .unwrap()
}

fn error(flags: &[&str]) -> String {
    format!(
        "{:#}",
        parse::<AgentFlags>("agent", flags)
            .and_then(|(flags, ..)| flags.common.check())
            .unwrap_err()
    )
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

#[test]
fn the_command_line_is_consistent() {
    crate::cli::command().debug_assert();
}

#[test]
fn every_flag_of_kube2iam_keeps_its_meaning() {
    let line = "--profile kube2iam --app-port 8282 --metrics-port=9543 --kubeconfig= --api-server=https://api \
        --api-token=hunter2 --insecure --node n1 --cache-resync-period 30m --resolve-duplicate-cache-ips \
        --base-role-arn=arn:aws:iam::123456789012:role/team --auto-discover-base-arn=false --default-role=d \
        --auto-discover-default-role=F --iam-role-key=a/role --iam-external-id a/id --namespace-key=a/allowed \
        --namespace-restrictions --namespace-restriction-format=RegExp --iam-role-session-ttl=20m \
        --iam-role-error-ttl=0 --use-regional-sts-endpoint --backoff-max-interval=1s --backoff-max-elapsed-time 2s \
        --metadata-addr=127.0.0.1:81 --iptables=true --iptables --host-ip=192.0.2.1 --host-interface eni+ --debug \
        --log-level=warning --log-format=json --verbose=false";
    let (flags, warnings, effective) = parse::<AgentFlags>("agent", &words(line)).unwrap();
    let policy = flags.common.policy.as_given().unwrap();
    assert_eq!(policy.sessions.duration, Duration::from_secs(40 * 60));
    assert_eq!(
        policy.base().unwrap().as_str(),
        "arn:aws:iam::123456789012:role/team/"
    );
    assert_eq!(
        [
            policy.role_key,
            policy.external_id_key,
            policy.permissions.allowed_roles_key
        ],
        ["a/role", "a/id", "a/allowed"]
    );
    assert!(
        policy.permissions.enforced && policy.permissions.allowed_roles == AllowedRoles::Regexp
    );
    assert_eq!(
        flags
            .inherited_address
            .iter()
            .map(|address| address.port())
            .collect::<Vec<_>>(),
        [8181, 8282, 9543]
    );
    assert_eq!(flags.common.aws.metadata_endpoint, "http://127.0.0.1:81");
    assert_eq!(flags.common.log_level, tracing::Level::WARN);
    assert!(flags.common.api.api_insecure && flags.common.api.kubeconfig.is_none());
    assert_eq!(warnings.len(), 9, "{warnings:?}");
    assert_eq!(
        warnings
            .iter()
            .filter(|warning| warning.starts_with("--iptables no longer applies"))
            .count(),
        1
    );
    assert!(
        effective.contains("session-duration: 40m") && !effective.contains("hunter2"),
        "{effective}"
    );
}

#[test]
fn every_flag_of_kiam_keeps_its_meaning() {
    let both = "--profile=kiam --json-log --level=debug --cert=/none --key /none --ca=/none --prometheus-listen-addr=0.0.0.0:9620 \
        --prometheus-sync-interval=5s --pprof-listen-addr= --grpc-keepalive-time-duration=10s --grpc-keepalive-timeout-duration=2s";
    let line = format!(
        "{both} --port=3100 --host=192.0.2.1 --host-interface=!eth0 --iptables --no-iptables-remove --allow-route-regexp=placement \
        --no-allow-ip-query --server-address=kiam-server:443 --server-address-refresh=0s --gateway-timeout-creation=1s \
        --grpc-keepalive-permit-without-stream"
    );
    let flags = agent(&words(&line));
    assert_eq!(
        flags
            .inherited_address
            .iter()
            .map(|address| address.port())
            .collect::<Vec<_>>(),
        [9620, 3100]
    );
    assert_eq!(
        flags.imds.allow_metadata_regexp.unwrap().as_str(),
        "placement"
    );
    assert!(!flags.imds.harmless_metadata && flags.common.metrics_address.is_none());

    let line = format!(
        "{both} --bind=0.0.0.0:443 --sync=1m --role-base-arn=arn:aws:iam::123456789012:role/k8s- --role-base-arn-autodetect \
        --assume-role-arn=server --region=eu-west-1 --session=prod --session-duration=30m --session-refresh=5m --fetchers=8 \
        --prefetch-buffer-size=1000 --disable-strict-namespace-regexp --grpc-max-connection-idle-duration=15m \
        --grpc-max-connection-age-duration=15m --grpc-max-connection-age-grace-duration=15m"
    );
    let (flags, _, effective) = parse::<ServerFlags>("server", &words(&line)).unwrap();
    flags.common.check().unwrap();
    let policy = flags.common.policy.as_given().unwrap();
    assert_eq!(
        (
            flags.listen.port(),
            flags.common.metrics_address.unwrap().port()
        ),
        (443, 9620)
    );
    assert_eq!(policy.permissions.permitted, Permitted::KiamV4Unanchored);
    assert_eq!(
        policy.base().unwrap().as_str(),
        "arn:aws:iam::123456789012:role/k8s-"
    );
    assert!(
        effective.contains("session-name: kiam-prod")
            && effective.contains("assume-role-arn: server"),
        "{effective}"
    );
}

#[test]
fn the_server_passes_over_the_flags_of_the_agent() {
    let line = "--host-cgroup /one --require-imdsv2 --pod-rate=5 --sts-rate 7";
    let (flags, warnings, _) = parse::<ServerFlags>("server", &words(line)).unwrap();
    assert_eq!((flags.common.aws.sts_rate.get(), warnings.len()), (7, 3));
    assert_eq!(
        warnings[0],
        "--host-cgroup does not apply to `interceptor server`"
    );
    assert!(parse::<ServerFlags>("server", &["--host-cgroups=/one"]).is_err());
}

#[test]
fn a_bad_setting_is_named() {
    for (line, expected) in [
        ("--iptables", "unexpected argument '--iptables'"),
        (
            "--profile=kube2iam --iam-role-session-ttl=5m",
            "sessions last twice this",
        ),
        (
            "--profile=kube2iam --iptables=maybe",
            "--iptables takes true or false",
        ),
        (
            "--profile=kube2iam --default-role=app",
            "there is no base ARN",
        ),
        ("--session-duration=13h", "from 15m to 12h"),
        ("--assume-role-arn=a --session-duration=2h", "1h at most"),
        (
            "--base-role-arn=arn:aws:iam::123456789012:user/",
            "must go on with role/",
        ),
        ("--exempt=label:app=cni", "add namespace=NAME"),
        (
            "--exempt=namespace=a,serviceaccount=b",
            "\"serviceaccount=b\" is repeated, or none of",
        ),
        ("--exempt=namespace=a,service-account=", "has no name"),
        ("--exempt=static,namespace=", "has no name"),
        (
            "--exempt=namespace=a,serviceAccount=b",
            "the chart's spelling",
        ),
        ("--take-from=interceptor", "it must be NAMESPACE/NAME"),
        ("--allow-metadata-regexp=", "it is empty"),
        ("--role-key=", "it is empty"),
        ("--profile=kube2iam --takeover-label=", "it is empty"),
        (
            "--profile=kube2iam --namespace-restrictions=",
            "--namespace-restrictions",
        ),
        ("--session-name={colour}", "{colour} is none of"),
        (
            "--source-identity={annotation}",
            "only the cluster's own facts",
        ),
        ("--session-tags=cluster", "need --cluster-name"),
        ("--config=/nowhere", "reading /nowhere"),
    ] {
        let error = error(&words(line));
        assert!(error.contains(expected), "{line}: {error}");
    }
}

#[test]
fn a_settings_file_reads_the_same_however_it_was_saved() {
    let clean = "profile: kube2iam\niam-role-session-ttl: 30m\nexempt:\n  - static\n  - namespace=a\nnamespace-restrictions: true\n";
    let effective = |bytes: &[u8], more: &[&str]| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        parse::<AgentFlags>(
            "agent",
            &[&["--config", file.path().to_str().unwrap()], more].concat(),
        )
        .unwrap()
        .2
    };
    let expected = effective(clean.as_bytes(), &[]);
    assert!(
        expected.contains("session-duration: 1h") && expected.contains("namespace=a"),
        "{expected}"
    );
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    assert_eq!(effective(windows.as_bytes(), &[]), expected);
    assert_eq!(
        effective(
            &windows
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect::<Vec<_>>(),
            &[]
        ),
        expected
    );
    assert_eq!(
        effective(expected.as_bytes(), &[]),
        expected,
        "what --check-config prints is a settings file"
    );
    assert!(
        effective(clean.as_bytes(), &["--namespace-restrictions=false"])
            .contains("namespace-restrictions: false")
    );
}

#[test]
fn a_setting_that_can_never_match_or_that_opens_much_is_a_warning() {
    for (flag, expected) in [
        ("--exempt=namespace=*", "exempts nobody"),
        ("--exempt=namespace=Shop", "exempts nobody"),
        (
            "--exempt=namespace=a,service-account=kube-system/x",
            "exempts nobody",
        ),
        ("--takeover-label=interceptor=true", "the key alone"),
        (
            "--discover-default-role",
            "gives the node's role to every pod",
        ),
        ("--uplink-guard=off", "can reach the real service"),
    ] {
        assert!(
            agent(&[flag]).warnings().concat().contains(expected),
            "{flag}"
        );
    }
    let sound = [
        "--exempt=namespace=a,label:k8s.io/App=x",
        "--takeover-label=example.com/take",
    ];
    assert_eq!(agent(&sound).warnings(), [""; 0]);
}
