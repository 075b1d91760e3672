//! Where this process's own credentials come from: the SDK's providers, in the SDK's order.

use std::{env, path::PathBuf};

use anyhow::{Context, Result};
use aws_config::{
    default_provider::{use_dual_stack::use_dual_stack_provider, use_fips::use_fips_provider},
    ecs::EcsCredentialsProvider,
    environment::EnvironmentVariableCredentialsProvider,
    imds::{self, credentials::ImdsCredentialsProvider},
    meta::credentials::CredentialsProviderChain,
    profile::ProfileFileCredentialsProvider,
    provider_config::ProviderConfig,
    web_identity_token::WebIdentityTokenCredentialsProvider,
};
use aws_credential_types::{Credentials, provider::ProvideCredentials};
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_sdk_sts::config::{Region, SharedHttpClient};

use super::StsSettings;
use crate::support::{files::read_text, http::causes};

const FILE_VARIABLE: &str = "AWS_SHARED_CREDENTIALS_FILE";
/// As much as a Secret holds.
const LARGEST_FILE: u64 = 1024 * 1024;

/// What the providers are made from.
pub struct Providers {
    /// Which kinds of STS endpoint the environment asks for.
    pub use_fips: Option<bool>,
    pub use_dual_stack: Option<bool>,
    /// For those that call STS.
    outward: ProviderConfig,
    /// For those on this node, which no proxy can reach, and whose tokens none may see.
    local: ProviderConfig,
    /// `None` off EC2.
    metadata: Option<imds::Client>,
}

impl Providers {
    /// STS is reached by `http`.
    pub async fn new(settings: &StsSettings, http: SharedHttpClient) -> Result<Self> {
        let region = Region::new(settings.region.clone());
        let environment = ProviderConfig::without_region().with_region(Some(region));
        // The SDK refuses these two beside an endpoint, which says more than they do.
        let unless_given = |_: &bool| settings.endpoint.is_none();
        let use_fips = use_fips_provider(&environment).await.filter(unless_given);
        let use_dual_stack = use_dual_stack_provider(&environment)
            .await
            .filter(unless_given);
        let direct = aws_smithy_http_client::Builder::new().build_http();
        let local = environment.clone().with_http_client(direct);
        let client = |endpoint| {
            let builder = imds::Client::builder().configure(&local).max_attempts(2);
            builder.endpoint(endpoint).map(|builder| builder.build())
        };
        Ok(Self {
            use_fips,
            use_dual_stack,
            metadata: settings
                .metadata
                .as_ref()
                .map(client)
                .transpose()
                .map_err(anyhow::Error::from_boxed)?,
            outward: environment
                .with_http_client(http)
                .with_use_fips(use_fips)
                .with_use_dual_stack(use_dual_stack),
            local,
        })
    }

    /// The chain is made anew each time, since its provider for files reads them only once.
    pub async fn load(&self) -> Result<Credentials> {
        let files = ProfileFileCredentialsProvider::builder()
            .configure(&self.outward)
            .profile_files(self.files()?);
        let web_identity = WebIdentityTokenCredentialsProvider::builder().configure(&self.outward);
        let container = EcsCredentialsProvider::builder().configure(&self.local);
        let mut chain = CredentialsProviderChain::first_try(
            "environment",
            EnvironmentVariableCredentialsProvider::new(),
        )
        .or_else("file", files.build())
        .or_else("web identity", web_identity.build())
        .or_else("container", container.build());
        if let Some(client) = &self.metadata {
            let instance = ImdsCredentialsProvider::builder().configure(&self.local);
            chain = chain.or_else("instance", instance.imds_client(client.clone()).build());
        }
        let loaded = chain.provide_credentials().await;
        loaded.map_err(|error| anyhow::anyhow!(causes(&error)))
    }

    /// The SDK would pass over a file that is missing without a word, and refuse one with a byte order mark.
    fn files(&self) -> Result<EnvConfigFiles> {
        let named = env::var_os(FILE_VARIABLE).map(PathBuf::from);
        let Some(file) = named.filter(|file| self.metadata.is_none() || file.exists()) else {
            return Ok(EnvConfigFiles::default());
        };
        let text = read_text(&file, LARGEST_FILE).with_context(|| {
            format!(
                "reading {} (a Secret must have the key `credentials`)",
                file.display()
            )
        })?;
        Ok(EnvConfigFiles::builder()
            .include_default_config_file(true)
            .with_contents(EnvConfigFileKind::Credentials, text)
            .build())
    }
}
