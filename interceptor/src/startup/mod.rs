//! What both daemons do as they start: turn their settings into clients, and ask the node what the
//! settings left open.
//!
//! May use: aws, cluster, compat, policy, settings.

use std::{collections::BTreeMap, fs, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use kube::config::KubeConfigOptions;
use rustls::pki_types::{CertificateDer, pem::PemObject};

use crate::{
    aws::{MadeUpInstance, MetadataService, REDISCOVERY, Sts, StsSettings},
    cluster::{Api, kubeconfig},
    model::{Base, RoleArn},
    policy::{Discovered, LastDiscovered, Policy, RulesConfigMap},
    settings::{ApiFlags, AwsFlags, CommonFlags, Namespaced, PolicyFlags},
    support::{logs, metrics},
};

/// Between two looks at the instance's profile.
pub const PROFILE_PERIOD: Duration = Duration::from_secs(30);

/// Starts logs and metrics, and takes all the descriptors that the process may have.
pub fn prepare_process(flags: &CommonFlags) -> Result<()> {
    if let Some(observer) = flags.dialect.metrics() {
        metrics().observe_with(observer);
    }
    logs::start(flags.log_level, flags.log_format)?;
    // Each listener takes two, and some runtimes start a container with 1024.
    rlimit::increase_nofile_limit(u64::MAX).context("raising the limit on descriptors")?;
    Ok(())
}

/// A client of the API server. Nothing is sent yet.
pub async fn connect(flags: &ApiFlags) -> Result<Arc<Api>> {
    let address = flags.api_server.as_deref().map(str::parse).transpose()?;
    let mut config = match (&flags.kubeconfig, &flags.api_token, address.clone()) {
        (Some(file), ..) => {
            kube::Config::from_custom_kubeconfig(
                kubeconfig::read(Some(file))?,
                &KubeConfigOptions::default(),
            )
            .await?
        }
        (None, Some(token), Some(address)) => {
            let mut config = kube::Config::new(address);
            config.auth_info.token = Some(token.as_str().into());
            config
        }
        _ => kube::Config::incluster()
            .context("this is no pod with a service account: set --kubeconfig")?,
    };
    config.cluster_url = address.unwrap_or(config.cluster_url);
    config.accept_invalid_certs |= flags.api_insecure;
    Ok(Api::new(config))
}

/// The policy, which gives no role until it has what [`discover`] finds.
pub fn policy(common: &CommonFlags) -> Result<Policy> {
    let rules_config_map = common.rules_config_map.clone();
    Ok(Policy {
        rules_config_map: rules_config_map
            .map(|Namespaced { namespace, name }| RulesConfigMap { namespace, name }),
        discovered: LastDiscovered::default(),
        ..common.policy.as_given()?
    })
}

/// The real metadata service, or off EC2 one that is made up for the `node` at this `address`.
/// `known` is what an earlier process has learnt from it.
pub fn metadata_service(
    flags: &AwsFlags,
    node: &str,
    address: Option<String>,
    known: BTreeMap<String, String>,
) -> MetadataService {
    match flags.given_region().filter(|_| flags.off_ec2) {
        Some(region) => {
            MetadataService::made_up(MadeUpInstance::new(&region, node, address), known)
        }
        None => MetadataService::new(flags.metadata_endpoint.clone(), known),
    }
}

/// A client of STS, and what the settings leave open. Off EC2, STS is given this `patience` to name a new account.
pub async fn reach_sts(
    common: &CommonFlags,
    metadata: &MetadataService,
    api: Arc<Api>,
    patience: Duration,
) -> Result<(Arc<Sts>, Discovered)> {
    let given_base = common.policy.as_given()?.given_base;
    if common.aws.off_ec2 {
        let sts = sts(&common.aws, given_base.as_ref(), metadata, api).await?;
        metadata.learn_account(sts.account(), patience).await?;
        return Ok((sts, discover(&common.policy, metadata, REDISCOVERY).await?));
    }
    let discovered = discover(&common.policy, metadata, REDISCOVERY).await?;
    let base = discovered.base().or(given_base.as_ref());
    Ok((sts(&common.aws, base, metadata, api).await?, discovered))
}

/// The base and the default role, if the settings leave them to the real metadata service.
/// What it said before stands in for an answer that does not come within `patience`.
pub async fn discover(
    flags: &PolicyFlags,
    metadata: &MetadataService,
    patience: Duration,
) -> Result<Discovered> {
    let (mut base, mut nodes_role) = (None, None);
    let is_base_given = flags.base_role_arn.is_some() || flags.role_arn_prefix.is_some();
    if flags.discover_default_role || flags.discover_base_role_arn && !is_base_given {
        let info = metadata
            .rediscover("meta-data/iam/info", patience)
            .await
            .context("finding the base ARN (or set --base-role-arn)")?;
        let info: serde_json::Value = serde_json::from_str(&info).context("reading iam/info")?;
        let profile = info["InstanceProfileArn"].as_str().unwrap_or_default();
        base = Some(Base::of_account(profile).context("reading iam/info")?);
    }
    if flags.discover_default_role {
        nodes_role = Some(metadata.nodes_role(patience).await?).filter(|role| !role.is_empty());
    }
    Ok(Discovered::new(base, nodes_role))
}

/// A client of STS, in the node's region unless another is set.
async fn sts(
    flags: &AwsFlags,
    base: Option<&Base>,
    metadata: &MetadataService,
    api: Arc<Api>,
) -> Result<Arc<Sts>> {
    let region = match flags.given_region() {
        Some(region) => region,
        None => metadata
            .fact("meta-data/placement/region")
            .await
            .context("finding the region (or set --region)")?,
    };
    let principal = flags
        .assume_role_arn
        .as_ref()
        .map(|role| RoleArn::resolve(role, base));
    let settings = StsSettings {
        region,
        endpoint: flags.sts_endpoint.clone(),
        proxy: flags.sts_proxy.clone(),
        ca_bundle: flags
            .sts_ca_bundle
            .as_deref()
            .map(read_certificates)
            .transpose()?,
        metadata: (!flags.off_ec2).then(|| flags.metadata_endpoint.clone()),
        principal: principal
            .transpose()
            .context("--assume-role-arn is not valid")?,
        calls_per_second: flags.sts_rate,
    };
    Sts::new(settings, api).await
}

fn read_certificates(file: &Path) -> Result<Vec<u8>> {
    let pem = fs::read(file).with_context(|| format!("reading {}", file.display()))?;
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&pem).collect();
    let is_valid = certificates.is_ok_and(|certificates| !certificates.is_empty());
    ensure!(
        is_valid,
        "{} holds no valid PEM certificates",
        file.display()
    );
    Ok(pem)
}
