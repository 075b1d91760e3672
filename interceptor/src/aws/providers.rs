//! Where this process's own credentials come from: the SDK's providers, in the SDK's order.

use std::{
    env, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use aws_config::{
    default_provider::{use_dual_stack::use_dual_stack_provider, use_fips::use_fips_provider},
    ecs::EcsCredentialsProvider,
    environment::EnvironmentVariableCredentialsProvider,
    imds::{self, credentials::ImdsCredentialsProvider},
    meta::credentials::CredentialsProviderChain,
    profile::{self, ProfileFileCredentialsProvider},
    provider_config::ProviderConfig,
    web_identity_token::WebIdentityTokenCredentialsProvider,
};
use aws_credential_types::{
    Credentials,
    provider::{ProvideCredentials, error::CredentialsError},
};
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_sdk_sts::config::{Region, SharedHttpClient};
use aws_types::os_shim_internal::{Env, Fs};
use rustix::process::geteuid;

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
        let Some(file) = self.file() else {
            return self.load_with(EnvConfigFiles::default()).await;
        };
        let loaded = self.load_from(&file).await;
        loaded.with_context(|| format!("reading {}", file.display()))
    }

    /// The credentials file that the environment names. On EC2 the SDK passes over one that is missing.
    pub fn file(&self) -> Option<PathBuf> {
        let named = env::var_os(FILE_VARIABLE).map(PathBuf::from);
        named.filter(|file| self.metadata.is_none() || file.exists())
    }

    /// The SDK would not say why a file is of no use, and refuses one with a byte order mark.
    async fn load_from(&self, file: &Path) -> Result<Credentials> {
        let text = read_text(file, LARGEST_FILE).map_err(with_likely_cause)?;
        let files = EnvConfigFiles::builder()
            .include_default_config_file(true)
            .with_contents(EnvConfigFileKind::Credentials, text)
            .build();
        let profiles = profile::load(&Fs::real(), &Env::real(), &files, None).await;
        let profile = profiles
            .map_err(|error| anyhow!(causes(&error)))?
            .selected_profile()
            .to_owned();
        let credentials = self.load_with(files).await.with_context(|| {
            format!("its profile [{profile}] needs aws_access_key_id and aws_secret_access_key")
        })?;
        let keys = [
            credentials.access_key_id(),
            credentials.secret_access_key(),
            credentials.session_token().unwrap_or_default(),
        ];
        let is_quoted = keys.iter().any(|key| key.starts_with(['"', '\'']));
        ensure!(!is_quoted, "its keys stand in quotes: remove those");
        Ok(credentials)
    }

    async fn load_with(&self, files: EnvConfigFiles) -> Result<Credentials> {
        let files = ProfileFileCredentialsProvider::builder()
            .configure(&self.outward)
            .profile_files(files);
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
        loaded.map_err(|error| match error {
            // Its text lists each provider that was not meant to have any.
            CredentialsError::CredentialsNotLoaded(_) if self.file().is_some() => {
                anyhow!("none were found")
            }
            error => anyhow!(causes(&error)),
        })
    }
}

fn with_likely_cause(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref().map(io::Error::kind) {
        Some(io::ErrorKind::NotFound) => error.context(
            "the Secret or the file is missing, or the Secret lacks the key `credentials`",
        ),
        Some(io::ErrorKind::PermissionDenied) => {
            error.context(format!("let the user {} read it", geteuid().as_raw()))
        }
        _ => error,
    }
}
