//! kube2iam and kiam, as translations into our own flags.

use anyhow::{Context, Result, ensure};

use crate::{
    model::Pod,
    policy::{Policy, SESSION_NAME},
};

/// Whose flags and defaults are used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Profile {
    Default,
    Kube2iam,
    Kiam,
}

/// A flag of the previous tool. One that has the same name and meaning as ours is not listed.
struct Foreign {
    name: &'static str,
    is_switch: bool,
    meaning: Meaning,
}

/// What a flag of the previous tool means to us.
pub enum Translation<'a> {
    /// These flags of ours, without their dashes. There may be none.
    Ours {
        name: &'a str,
        flags: Vec<String>,
    },
    Obsolete {
        name: &'a str,
        why: &'static str,
    },
}

enum Meaning {
    Renamed(&'static str),
    /// Takes the value, which for a switch is `true` or `false`, and gives flags without their dashes.
    Converted(fn(&str) -> Result<Vec<String>>),
    /// Why it no longer applies.
    Obsolete(&'static str),
}

use Meaning::{Converted, Obsolete, Renamed};

const fn value(name: &'static str, meaning: Meaning) -> Foreign {
    Foreign {
        name,
        is_switch: false,
        meaning,
    }
}

const fn switch(name: &'static str, meaning: Meaning) -> Foreign {
    Foreign {
        name,
        is_switch: true,
        meaning,
    }
}

const NO_IPTABLES: Meaning = Obsolete("calls are redirected by eBPF, on every interface");
const NO_IPS: Meaning = Obsolete("pods are known by cgroup, not by IP address");
const HELD: Meaning = Obsolete("a call is held until its pod is known");
const NO_RESYNC: Meaning = Obsolete("a dead watch is noticed and replaced");
const NO_GRPC: Meaning =
    Obsolete("agents find and verify servers through the server directory, without gRPC");
const NO_DEBUG: Meaning = Obsolete("use `interceptor status` and `interceptor explain`");
const NO_PUSH: Meaning = Obsolete("metrics are read from /metrics when they are scraped");
const NO_QUEUE: Meaning = Obsolete("every session is fetched ahead, within --sts-rate");

impl Profile {
    /// Flags that come before the user's. Those that a command lacks are left out.
    pub fn defaults(self) -> &'static [&'static str] {
        match self {
            Self::Default => &[],
            Self::Kube2iam => &[
                "dialect=kube2iam",
                "discover-base-role-arn=false",
                "namespace-restrictions=false",
                "permitted-format=ignore",
                "exact-namespace-rules=true",
                "exempt-unannotated-host-network=true",
                "session-duration=30m",
                "session-name={hash}-{role}",
                "session-name-cut=64",
                "role-listing=relative",
                "foreign-tokens=true",
                "allow-metadata=meta-data/tags*",
                "allow-metadata=meta-data/public-keys*",
                "allow-metadata=dynamic/fws*",
                "inherited-address=:8181",
            ],
            Self::Kiam => &[
                "dialect=kiam",
                "allowed-roles-format=ignore",
                "permitted-format=kiam-v4",
                "exact-namespace-rules=true",
                "exempt-unannotated-host-network=true",
                "session-duration=15m",
                // It is not on the host's network, and must keep serving the nodes that have not moved.
                "exempt=namespace=kube-system,service-account=kiam-server",
                "session-name=kiam-kiam",
                "annotated-session-name=kiam-{annotation}",
                "session-name-cut=63",
                "role-listing=annotation",
                "foreign-tokens=true",
                "harmless-metadata=false",
            ],
        }
    }

    /// Translates `argument` if it is one of this tool's own flags, taking its value from `rest` if need be.
    pub fn translate<'a>(
        self,
        argument: &'a str,
        rest: &mut impl Iterator<Item = &'a str>,
    ) -> Result<Option<Translation<'a>>> {
        let Some((flag, value)) = self.recognise(argument) else {
            return Ok(None);
        };
        let name = flag.name;
        let value = if flag.is_switch {
            truth(value.unwrap_or("true"))
                .with_context(|| format!("--{name} takes true or false"))?
        } else {
            value
                .or_else(|| rest.next())
                .with_context(|| format!("--{name} needs a value"))?
        };
        let flags = match flag.meaning {
            Obsolete(why) => return Ok(Some(Translation::Obsolete { name, why })),
            _ if value.is_empty() => Vec::new(),
            Renamed(ours) => vec![format!("{ours}={value}")],
            Converted(convert) => {
                convert(value).with_context(|| format!("--{name}={value} is not valid"))?
            }
        };
        Ok(Some(Translation::Ours { name, flags }))
    }

    /// As people type it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Default => "default",
            Self::Kube2iam => "kube2iam",
            Self::Kiam => "kiam",
        }
    }

    /// The flag that chooses it.
    pub fn as_flag(self) -> String {
        format!("--profile={}", self.name())
    }

    /// Those of this tool's flags that differ from ours.
    pub fn flag_names<'a>(self) -> impl Iterator<Item = &'a str> {
        self.flags().iter().map(|flag| flag.name)
    }

    /// Whether this tool reads `--NAME=` as if the flag were not there.
    pub fn takes_empty_for_none(self) -> bool {
        self != Self::Default
    }

    /// The pod as this tool reads it: without the annotations that only we know. `None` if it cannot use its role.
    pub fn view_of(self, pod: &Pod, policy: &Policy) -> Option<Pod> {
        let mut pod = pod.clone();
        pod.annotations
            .retain(|key, _| *key == policy.role_key || key == SESSION_NAME);
        let bad_start = if self == Self::Kiam { "ARN:" } else { "/" };
        let is_usable = |role: &String| role.trim() == role && !role.starts_with(bad_start);
        pod.annotations
            .get(&policy.role_key)
            .is_none_or(is_usable)
            .then_some(pod)
    }

    fn recognise(self, argument: &str) -> Option<(&'static Foreign, Option<&str>)> {
        let argument = argument.strip_prefix("--")?;
        let (name, value) = argument
            .split_once('=')
            .map_or((argument, None), |(name, value)| (name, Some(value)));
        if let Some(flag) = self.flags().iter().find(|flag| flag.name == name) {
            return Some((flag, value));
        }
        let negated = name.strip_prefix("no-")?;
        Some((
            self.flags()
                .iter()
                .find(|flag| flag.is_switch && flag.name == negated)?,
            Some("false"),
        ))
    }

    fn flags(self) -> &'static [Foreign] {
        match self {
            Self::Default => &[],
            Self::Kube2iam => KUBE2IAM,
            Self::Kiam => KIAM,
        }
    }
}

const KUBE2IAM: &[Foreign] = &[
    value("app-port", Converted(inherited_port)),
    value("metrics-port", Converted(inherited_port)),
    switch("insecure", Renamed("api-insecure")),
    switch("auto-discover-base-arn", Renamed("discover-base-role-arn")),
    switch(
        "auto-discover-default-role",
        Renamed("discover-default-role"),
    ),
    value("iam-role-key", Renamed("role-key")),
    value("iam-external-id", Renamed("external-id-key")),
    value("namespace-key", Renamed("allowed-roles-key")),
    value(
        "namespace-restriction-format",
        Converted(restriction_format),
    ),
    value("iam-role-session-ttl", Converted(doubled_ttl)),
    value(
        "metadata-addr",
        Converted(|address| Ok(vec![format!("metadata-endpoint=http://{address}")])),
    ),
    value("log-level", Converted(logrus_level)),
    switch("verbose", Converted(|on| when(on, "log-level=debug"))),
    value("cache-resync-period", NO_RESYNC),
    switch("resolve-duplicate-cache-ips", NO_IPS),
    value(
        "iam-role-error-ttl",
        Obsolete("each role's retries back off by themselves"),
    ),
    switch(
        "use-regional-sts-endpoint",
        Obsolete("the regional endpoint is always used"),
    ),
    value("backoff-max-interval", HELD),
    value("backoff-max-elapsed-time", HELD),
    switch("iptables", NO_IPTABLES),
    value("host-interface", NO_IPTABLES),
    switch("debug", NO_DEBUG),
];

/// Those of kiam's agent and of its server, since our agent can do the work of both.
const KIAM: &[Foreign] = &[
    switch("json-log", Converted(|on| when(on, "log-format=json"))),
    value("level", Renamed("log-level")),
    value(
        "prometheus-listen-addr",
        Converted(|at| {
            Ok(vec![
                format!("inherited-address={at}"),
                format!("server:metrics-address={at}"),
            ])
        }),
    ),
    value("port", Converted(inherited_port)),
    value("host", Renamed("host-ip")),
    value("allow-route-regexp", Renamed("allow-metadata-regexp")),
    value("whitelist-route-regexp", Renamed("allow-metadata-regexp")),
    value("bind", Renamed("listen")),
    value("role-base-arn", Renamed("role-arn-prefix")),
    switch(
        "role-base-arn-autodetect",
        Renamed("discover-base-role-arn"),
    ),
    value(
        "session",
        Converted(|name| {
            Ok(vec![format!(
                "session-name=kiam-{}",
                name.replace(['{', '}'], "-")
            )])
        }),
    ),
    switch(
        "disable-strict-namespace-regexp",
        Converted(|on| when(on, "permitted-format=kiam-v4-unanchored")),
    ),
    value(
        "session-refresh",
        Obsolete("sessions are renewed near halfway, and kept until they expire"),
    ),
    value("fetchers", NO_QUEUE),
    value("prefetch-buffer-size", NO_QUEUE),
    value("sync", NO_RESYNC),
    switch("iptables", NO_IPTABLES),
    switch("iptables-remove", NO_IPTABLES),
    value("host-interface", NO_IPTABLES),
    switch("allow-ip-query", NO_IPS),
    value("pprof-listen-addr", NO_DEBUG),
    value("prometheus-sync-interval", NO_PUSH),
    value("statsd", NO_PUSH),
    value("statsd-prefix", NO_PUSH),
    value("statsd-interval", NO_PUSH),
    value("cert", NO_GRPC),
    value("key", NO_GRPC),
    value("ca", NO_GRPC),
    value("server-address", NO_GRPC),
    value("server-address-refresh", NO_GRPC),
    value("gateway-timeout-creation", NO_GRPC),
    value("grpc-keepalive-time-duration", NO_GRPC),
    value("grpc-keepalive-timeout-duration", NO_GRPC),
    value("grpc-keepalive-time-ms", NO_GRPC),
    value("grpc-keepalive-timeout-ms", NO_GRPC),
    switch("grpc-keepalive-permit-without-stream", NO_GRPC),
    value("grpc-max-connection-idle-duration", NO_GRPC),
    value("grpc-max-connection-age-duration", NO_GRPC),
    value("grpc-max-connection-age-grace-duration", NO_GRPC),
];

/// As Go reads a boolean.
fn truth(text: &str) -> Option<&'static str> {
    match text.to_lowercase().as_str() {
        "1" | "t" | "true" => Some("true"),
        "0" | "f" | "false" => Some("false"),
        _ => None,
    }
}

fn when(on: &str, flag: &str) -> Result<Vec<String>> {
    Ok(if on == "true" {
        vec![flag.into()]
    } else {
        vec![]
    })
}

fn inherited_port(port: &str) -> Result<Vec<String>> {
    Ok(vec![format!("inherited-address=:{}", port.parse::<u16>()?)])
}

fn restriction_format(format: &str) -> Result<Vec<String>> {
    Ok(vec![format!(
        "allowed-roles-format={}",
        if format.eq_ignore_ascii_case("regexp") {
            "regexp"
        } else {
            "glob"
        }
    )])
}

/// kube2iam caches for its TTL, and asks STS for twice that.
fn doubled_ttl(ttl: &str) -> Result<Vec<String>> {
    let seconds = humantime::parse_duration(ttl)?.as_secs().saturating_mul(2);
    ensure!(
        (900..=43200).contains(&seconds),
        "sessions last twice this, and STS allows 15m to 12h"
    );
    Ok(vec![format!(
        "session-duration={}",
        humantime::format_duration(std::time::Duration::from_secs(seconds))
    )])
}

fn logrus_level(level: &str) -> Result<Vec<String>> {
    let level = level.to_lowercase();
    let ours = match level.as_str() {
        "warning" => "warn",
        "fatal" | "panic" => "error",
        same => same,
    };
    Ok(vec![format!("log-level={ours}")])
}
