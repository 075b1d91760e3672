//! Flags that the agent, the server and `plan` share.

use std::{net::SocketAddr, num::NonZeroU32, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::{Args, builder::RangedU64ValueParser};
use tracing::level_filters::LevelFilter;

use crate::{
    compat::{Dialect, Profile},
    model::{Base, RoleArn},
    policy::{
        self, AccessRule, AllowedRoles, Discovered, Exemption, Keys, Permissions, Permitted,
        Platform, Policy, Selector, Sessions, Tag, Template,
    },
    support::logs,
};

/// Where the chart projects a token for the server's audience.
pub const SERVER_TOKEN: &str = "/var/run/secrets/interceptor/token";

#[derive(Args, Clone)]
pub struct CommonFlags {
    /// Take this tool's flags, annotations and defaults
    #[arg(long, value_enum, default_value = "default")]
    pub profile: Profile,
    /// A YAML or JSON file of flags, as `name: value`; the command line wins
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Print the effective settings and exit, touching neither kernel nor network
    #[arg(long)]
    pub check_config: bool,
    /// error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: LevelFilter,
    /// The form of log lines
    #[arg(long, value_enum, value_name = "FORMAT", default_value = "text")]
    pub log_format: logs::Format,
    /// Where to serve /metrics and the health routes
    #[arg(long, value_name = "ADDRESS", value_parser = listen_address)]
    pub metrics_address: Option<SocketAddr>,
    /// Go ahead although pods of this namespace, or * for all, lose their credentials; it counts for one change
    #[arg(
        long,
        value_name = "NAMESPACE",
        env = "INTERCEPTOR_ACCEPT_LOSS",
        value_delimiter = ','
    )]
    pub accept_loss: Vec<super::AcceptedLoss>,
    /// Follow the access rules in this ConfigMap, as NAMESPACE/NAME
    #[arg(long, value_name = "CONFIGMAP", env = "INTERCEPTOR_RULES")]
    pub rules_config_map: Option<super::Namespaced>,
    /// Follow every ConfigMap of that namespace with the label interceptor/rules=NAME, less its -rules; it needs the label too
    #[arg(long, env = "INTERCEPTOR_RULE_SOURCES")]
    pub rule_sources: bool,
    /// Whose status codes, Event reasons and metric names to use
    #[arg(long, value_enum, default_value = "interceptor")]
    pub dialect: Dialect,
    #[command(flatten, next_help_heading = "Policy")]
    pub policy: PolicyFlags,
    #[command(flatten, next_help_heading = "AWS")]
    pub aws: AwsFlags,
    #[command(flatten, next_help_heading = "Kubernetes")]
    pub api: ApiFlags,
}

#[derive(Args, Clone)]
pub struct PolicyFlags {
    /// What goes before a role's name, such as arn:aws:iam::123456789012:role/
    #[arg(long, value_name = "ARN")]
    pub base_role_arn: Option<Base>,
    /// Like --base-role-arn, with no slash added, so that it can hold the start of a name
    #[arg(long, value_name = "ARN", value_parser = Base::prefix, conflicts_with = "base_role_arn")]
    pub role_arn_prefix: Option<Base>,
    /// Without either, use the account of the node's instance profile
    #[arg(long, default_value = "true")]
    pub discover_base_role_arn: bool,
    /// The role of a pod that names none; every namespace allows it
    #[arg(long, value_name = "ROLE")]
    pub default_role: Option<String>,
    /// Make the node's own role the default role, and follow a new instance profile within a minute
    #[arg(long)]
    pub discover_default_role: bool,
    /// The pod annotation that names its role
    #[arg(long, value_name = "KEY", default_value = policy::ROLE, value_parser = not_empty)]
    pub role_key: String,
    /// The pod annotation that holds its external ID
    #[arg(long, value_name = "KEY", default_value = policy::EXTERNAL_ID, value_parser = not_empty)]
    pub external_id_key: String,
    /// The namespace annotation that lists allowed roles
    #[arg(long, value_name = "KEY", default_value = policy::ALLOWED_ROLES, value_parser = not_empty)]
    pub allowed_roles_key: String,
    /// Give a pod only the roles that its namespace allows
    #[arg(long, default_value = "true")]
    pub namespace_restrictions: bool,
    /// Let a namespace's annotations allow roles; without this, only access rules do
    #[arg(long, default_value = "true")]
    pub namespace_annotations: bool,
    /// How to read a namespace's list of allowed roles
    #[arg(long, value_enum, value_name = "FORMAT", default_value = "glob")]
    pub allowed_roles_format: AllowedRoles,
    /// How to read a namespace's `permitted` expression
    #[arg(long, value_enum, value_name = "FORMAT", default_value = "whole")]
    pub permitted_format: Permitted,
    /// Read namespace annotations exactly: only JSON lists, and no trimming
    #[arg(long)]
    pub exact_namespace_rules: bool,
    /// Let pods use the node's role: namespace=NAME[,service-account=NAME][,label:KEY=VALUE], or static
    #[arg(long, value_name = "RULE")]
    pub exempt: Vec<Exemption>,
    /// Exempt this platform's add-ons if they have no other credentials, and use its audience for web identity
    #[arg(long, value_enum)]
    pub platform: Option<Platform>,
    /// Let hostNetwork pods that name no role use the node's
    #[arg(long)]
    pub exempt_unannotated_host_network: bool,
    /// The length of a session, from 15m to 12h; only 1h or less works for every caller
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = session_duration)]
    pub session_duration: Duration,
    /// With {namespace}, {service-account}, {pod}, {uid}, {node}, {cluster}, {role} or {hash}
    #[arg(long, value_name = "TEMPLATE", default_value = "{namespace}@{service-account}", value_parser = from_facts)]
    pub session_name: Template,
    /// The name for a pod with a session-name annotation, which is {annotation}
    #[arg(long, value_name = "TEMPLATE")]
    pub annotated_session_name: Option<Template>,
    /// Cut a name that is too long to this length, instead of ending it in a hash
    #[arg(long, value_name = "LENGTH", value_parser = RangedU64ValueParser::<usize>::new().range(2..=64))]
    pub session_name_cut: Option<usize>,
    /// Tag sessions with these facts, under the keys of EKS Pod Identity
    #[arg(long, value_enum, value_name = "TAG", value_delimiter = ',')]
    pub session_tags: Vec<Tag>,
    /// Set a source identity, from a template like --session-name's
    #[arg(long, value_name = "TEMPLATE", value_parser = from_facts)]
    pub source_identity: Option<Template>,
    /// For the cluster tag and {cluster}
    #[arg(long, value_name = "NAME")]
    pub cluster_name: Option<String>,
    /// Let pods narrow their role with the session-policy and policy-arns annotations
    #[arg(long)]
    pub session_policies: bool,
    /// Let pods go on to a second role with the target-role annotation
    #[arg(long)]
    pub role_chaining: bool,
    /// Let pods give each container a role, or none, with the container-roles annotation
    #[arg(long)]
    pub container_roles: bool,
}

#[derive(Args, Clone)]
pub struct AwsFlags {
    /// The region of the STS endpoint [default: AWS_DEFAULT_REGION, else the node's]
    #[arg(long, env = "AWS_REGION")]
    pub region: Option<String>,
    /// A VPC or FIPS endpoint, instead of the regional one
    #[arg(long, value_name = "URL", env = "AWS_ENDPOINT_URL_STS", value_parser = url)]
    pub sts_endpoint: Option<String>,
    /// A proxy for STS [default: HTTPS_PROXY, less NO_PROXY]
    #[arg(long, value_name = "URL", value_parser = url)]
    pub sts_proxy: Option<String>,
    /// Trust these PEM certificates for STS, instead of the system's
    #[arg(long, value_name = "FILE", env = "AWS_CA_BUNDLE")]
    pub sts_ca_bundle: Option<PathBuf>,
    /// The most STS calls a second from this process; it may spend a tenth of them at once
    #[arg(long, value_name = "COUNT", default_value = "200")]
    pub sts_rate: NonZeroU32,
    /// Assume this role first, so that it is the principal that other roles trust
    #[arg(long, value_name = "ROLE")]
    pub assume_role_arn: Option<String>,
    /// The nodes are not on EC2: make up an instance in --region, and find our own credentials as an SDK does
    #[arg(long)]
    pub off_ec2: bool,
    /// The real metadata service
    #[arg(long, value_name = "URL", default_value = "http://169.254.169.254", value_parser = url)]
    pub metadata_endpoint: String,
}

#[derive(Args, Clone)]
pub struct ApiFlags {
    /// Use this file instead of the pod's service account
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The API server's own address, for when the service IP depends on a CNI that depends on us
    #[arg(long, value_name = "URL", value_parser = url)]
    pub api_server: Option<String>,
    /// A bearer token for --api-server
    #[arg(long, value_name = "TOKEN", requires = "api_server")]
    pub api_token: Option<String>,
    /// Do not verify the API server's certificate
    #[arg(long)]
    pub api_insecure: bool,
    /// A silent watch is replaced within this time and 5 s more
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = watch_period)]
    pub watch_period: Duration,
}

impl CommonFlags {
    /// Whatever can be checked without the network, with a stand-in for what would be discovered.
    pub fn check(&self) -> Result<()> {
        if self.aws.off_ec2 {
            self.check_off_ec2()?;
        }
        let mut policy = self.policy.as_given()?;
        if self.policy.discover_base_role_arn || self.policy.discover_default_role {
            policy.given_base.get_or_insert_with(Base::unknown_account);
        }
        for (flag, role) in [
            ("--default-role", &self.policy.default_role),
            ("--assume-role-arn", &self.aws.assume_role_arn),
        ] {
            let resolved = role
                .as_ref()
                .map(|role| RoleArn::resolve(role, policy.base()))
                .transpose();
            resolved.with_context(|| format!("{flag} is not valid"))?;
        }
        ensure!(
            self.aws.assume_role_arn.is_none()
                || policy.sessions.duration <= Duration::from_hours(1),
            "with --assume-role-arn every session is chained, so STS allows a --session-duration of 1h at most"
        );
        Ok(())
    }

    fn check_off_ec2(&self) -> Result<()> {
        ensure!(
            self.aws.given_region().is_some(),
            "--off-ec2 needs --region, which is sts.region in the chart"
        );
        ensure!(
            !self.policy.discover_default_role,
            "with --off-ec2 the node has no role for --discover-default-role to find"
        );
        let base = self.policy.as_given()?.given_base;
        let resolve = |role: &String| RoleArn::resolve(role, base.as_ref());
        let principal = self.aws.assume_role_arn.as_ref().map(resolve).transpose();
        principal
            .map(drop)
            .context("with --off-ec2, give --assume-role-arn a whole ARN")
    }
}

impl AwsFlags {
    /// `None` if it is left to the real metadata service.
    pub fn given_region(&self) -> Option<String> {
        let given = self
            .region
            .clone()
            .or(std::env::var("AWS_DEFAULT_REGION").ok());
        given
            .map(|region| region.trim().to_owned())
            .filter(|region| !region.is_empty())
    }
}

impl PolicyFlags {
    /// The policy without what the metadata service would add.
    pub fn as_given(&self) -> Result<Policy> {
        let templates = [
            Some(&self.session_name),
            self.annotated_session_name.as_ref(),
            self.source_identity.as_ref(),
        ];
        let names_cluster = self.session_tags.contains(&Tag::Cluster)
            || templates
                .iter()
                .flatten()
                .any(|template| template.uses("cluster"));
        ensure!(
            !names_cluster || self.cluster_name.is_some(),
            "the cluster tag and {{cluster}} need --cluster-name"
        );
        ensure!(
            !self.discover_default_role || self.default_role.is_none(),
            "--default-role cannot also be discovered"
        );
        let of_platform = self.platform.into_iter().flat_map(Platform::label_keys);
        let labels = self
            .exempt
            .iter()
            .flat_map(Exemption::label_keys)
            .chain(of_platform)
            .collect();
        let on_host = self.exempt_unannotated_host_network.then(|| {
            let selector = Selector {
                host_network: true,
                names_no_role: true,
                ..Selector::default()
            };
            AccessRule::exempting("--exempt-unannotated-host-network".into(), selector)
        });
        let default_role = self
            .default_role
            .as_deref()
            .map(|role| AccessRule::default_role("--default-role", role));
        let flag_rules = self
            .exempt
            .iter()
            .map(Exemption::rule)
            .chain(self.platform.into_iter().flat_map(Platform::rules))
            .chain(on_host)
            .chain(default_role);
        Ok(Policy {
            keys: Arc::new(Keys::new(
                [
                    &self.role_key,
                    &self.external_id_key,
                    &self.allowed_roles_key,
                ],
                labels,
            )),
            role_key: self.role_key.clone(),
            external_id_key: self.external_id_key.clone(),
            given_base: self.base_role_arn.clone().or(self.role_arn_prefix.clone()),
            discovered: Discovered::default().into(),
            flag_rules: flag_rules.collect(),
            rules_config_map: None,
            permissions: Permissions {
                enforced: self.namespace_restrictions,
                by_annotations: self.namespace_annotations,
                allowed_roles_key: self.allowed_roles_key.clone(),
                allowed_roles: self.allowed_roles_format,
                permitted: self.permitted_format,
                exact: self.exact_namespace_rules,
            },
            sessions: Sessions {
                duration: self.session_duration,
                name: self.session_name.clone(),
                annotated_name: self.annotated_session_name.clone(),
                cut_to: self.session_name_cut,
                source_identity: self.source_identity.clone(),
                tags: self.session_tags.clone(),
                cluster: self.cluster_name.clone().unwrap_or_default(),
            },
            session_policies: self.session_policies,
            role_chaining: self.role_chaining,
            container_roles: self.container_roles,
            web_identity: false,
            token_audience: Platform::token_audience(self.platform),
            delegate: false,
        })
    }

    /// What these flags do that their writer may not have meant.
    pub fn warnings(&self) -> Vec<String> {
        let node_role = self.discover_default_role.then(|| {
            "--discover-default-role gives the node's role to every pod that names none, \
 and with it each role that the node may assume"
                .to_owned()
        });
        let exemptions = self.exempt.iter().filter_map(Exemption::doubt);
        node_role
            .into_iter()
            .chain(self.replaced_base())
            .chain(exemptions)
            .collect()
    }

    /// A warning, if one flag makes another void. kube2iam's does the same.
    pub fn replaced_base(&self) -> Option<String> {
        let given = self
            .base_role_arn
            .as_ref()
            .or(self.role_arn_prefix.as_ref())?;
        self.discover_default_role.then(|| {
            format!(
                "--discover-default-role replaces the base ARN {} with that of the node's account",
                given.as_str()
            )
        })
    }
}

/// A time from `least` to `most`.
pub fn within(text: &str, least: Duration, most: Duration) -> Result<Duration> {
    let time = humantime::parse_duration(text)?;
    let show = humantime::format_duration;
    ensure!(
        (least..=most).contains(&time),
        "it must be from {} to {}",
        show(least),
        show(most)
    );
    Ok(time)
}

/// For a flag whose empty value would mean every pod, path or node.
pub fn not_empty(text: &str) -> Result<String> {
    ensure!(
        !text.trim().is_empty(),
        "it is empty: give a value, or leave the flag out"
    );
    Ok(text.trim().into())
}

fn session_duration(text: &str) -> Result<Duration> {
    within(
        text,
        *Sessions::DURATIONS.start(),
        *Sessions::DURATIONS.end(),
    )
}

/// kube refuses a watch of 295 s or more.
fn watch_period(text: &str) -> Result<Duration> {
    within(text, Duration::from_secs(2), Duration::from_secs(290))
}

fn from_facts(text: &str) -> Result<Template> {
    let template: Template = text.parse()?;
    ensure!(
        !template.uses("annotation"),
        "only the cluster's own facts may go here"
    );
    Ok(template)
}

fn url(text: &str) -> Result<String> {
    let uri: hyper::Uri = text.trim().parse()?;
    ensure!(
        matches!(uri.scheme_str(), Some("http" | "https")),
        "it must begin with http:// or https://"
    );
    Ok(text.trim().trim_end_matches('/').into())
}

/// Go's forms too: `:9620` and `localhost:9620`.
pub fn listen_address(text: &str) -> Result<SocketAddr> {
    let numeric = match text.trim().rsplit_once(':') {
        Some(("", port)) => format!("[::]:{port}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        _ => text.trim().into(),
    };
    numeric
        .parse()
        .context("it must be an address such as :9620 or 127.0.0.1:9620")
}
