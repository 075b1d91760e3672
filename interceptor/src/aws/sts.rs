//! Calls STS. The SDK never retries: the cache does, for each request by itself.

use std::{
    num::NonZeroU32,
    sync::{Arc, Weak},
    time::Duration,
};

use anyhow::{Context, Result};
use aws_config::BehaviorVersion;
use aws_credential_types::Credentials;
use aws_sdk_sts::{
    Client, Config,
    config::{IdentityCache, Region, retry::RetryConfig, timeout::TimeoutConfig},
    error::{ProvideErrorMetadata, SdkError},
    operation::RequestId,
    types::Tag,
};
use aws_smithy_http_client::proxy::ProxyConfig;
use futures::future::BoxFuture;
use governor::Quota;
use tokio::{
    sync::{Mutex, OnceCell},
    time::Instant,
};
use tracing::warn;

use super::{
    error::{STALE_CALLER, StsError},
    http_client::http_client,
    own_credentials::OwnCredentials,
    pod_token::pod_token,
    providers::Providers,
    sdk_types::{policy_arns, session, signing_with, unless_empty},
    trust,
};
use crate::{
    cluster::Api,
    model::{
        AssumeRole, Base, Failure, FailureKind, Narrowing, Request, RoleArn, Session, Source,
        WebIdentity,
    },
    support::{
        limiter::{self, Limiter},
        metrics,
    },
};

/// The fewest and the most calls at once. The most is enough for the default rate.
const CAPACITY: (u32, u32) = (4, 64);
/// STS answers in under a second when it is well.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const ALWAYS_ALLOWED_SECONDS: u64 = 3600;
/// STS rejects a good token whenever it fails to fetch the issuer's keys. These fit in a held call.
const TOKEN_RETRIES: [Duration; 3] = [
    Duration::from_millis(50),
    Duration::from_millis(200),
    Duration::from_millis(600),
];
/// The longest that STS allows a chained session.
const FIRST_HOP_SECONDS: u64 = 3600;
const FILE_CHECK_PERIOD: Duration = Duration::from_secs(5);

/// How STS is reached, and as whom.
pub struct StsSettings {
    pub region: String,
    pub endpoint: Option<String>,
    pub proxy: Option<String>,
    pub ca_bundle: Option<Vec<u8>>,
    /// Where the node's own credentials are. `None` off EC2.
    pub metadata: Option<String>,
    /// A role to assume first, so that it is the principal that other roles trust.
    pub principal: Option<RoleArn>,
    pub calls_per_second: NonZeroU32,
}

/// A [`Source`] of sessions, within a rate.
pub struct Sts {
    client: Client,
    providers: Providers,
    own: OwnCredentials,
    principal: Option<(RoleArn, OwnCredentials)>,
    caller: OnceCell<String>,
    /// Calls wait for it in the order in which they came.
    rate: Mutex<Limiter>,
    capacity: usize,
    /// For service account tokens.
    api: Arc<Api>,
}

impl Sts {
    pub async fn new(settings: StsSettings, api: Arc<Api>) -> Result<Arc<Self>> {
        let proxy = settings
            .proxy
            .as_ref()
            .map_or(Ok(ProxyConfig::from_env()), ProxyConfig::all)
            .context("reading --sts-proxy")?;
        let http = http_client(proxy, settings.ca_bundle.clone())?;
        let providers = Providers::new(&settings, http.clone()).await?;
        let mut config = Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .region(Region::new(settings.region))
            .http_client(http)
            .identity_cache(IdentityCache::no_cache())
            .retry_config(RetryConfig::disabled())
            .timeout_config(
                TimeoutConfig::builder()
                    .connect_timeout(CALL_TIMEOUT / 3)
                    .operation_timeout(CALL_TIMEOUT)
                    .build(),
            );
        config
            .set_use_fips(providers.use_fips)
            .set_use_dual_stack(providers.use_dual_stack)
            .set_endpoint_url(settings.endpoint);
        let sts = Arc::new(Self {
            client: Client::from_conf(config.build()),
            providers,
            own: OwnCredentials::default(),
            principal: settings
                .principal
                .map(|role| (role, OwnCredentials::default())),
            caller: OnceCell::new(),
            rate: limiter::direct(pace(settings.calls_per_second)).into(),
            capacity: capacity(settings.calls_per_second),
            api,
        });
        if sts.providers.file().is_some() {
            tokio::spawn(Self::watch_file(Arc::downgrade(&sts)));
        }
        Ok(sts)
    }

    /// So that a broken renewal shows at once, and not only at the next call to STS.
    async fn watch_file(sts: Weak<Self>) {
        while let Some(sts) = sts.upgrade() {
            let _kept_as_fault = sts.own_credentials().await;
            drop(sts);
            tokio::time::sleep(FILE_CHECK_PERIOD).await;
        }
    }

    /// The account that this process's own credentials belong to.
    pub async fn account(&self) -> Result<Base> {
        let caller = self.caller().await?.replacen(":sts:", ":iam:", 1);
        Ok(Base::of_account(&caller)?)
    }

    /// The ARN that STS sees calls come from: its role's, with the path, if that was given to us.
    async fn caller(&self) -> Result<&str, Failure> {
        let ask = || async {
            let session = self.session_of(self.credentials().await?).await?;
            Ok(self
                .principal
                .as_ref()
                .map_or(session, |(role, _)| role.to_string()))
        };
        self.caller.get_or_try_init(ask).await.map(String::as_str)
    }

    /// The ARN that STS knows these credentials by.
    async fn session_of(&self, credentials: Credentials) -> Result<String, Failure> {
        let signed = Config::builder().credentials_provider(credentials);
        let call = self
            .client
            .get_caller_identity()
            .customize()
            .config_override(signed)
            .send();
        let identity = self.call("GetCallerIdentity", None, call).await?;
        Ok(identity.arn.unwrap_or_default())
    }

    async fn own_credentials(&self) -> Result<Credentials, Failure> {
        let missing = |error| {
            Failure::unavailable(format!(
                "Interceptor finds no AWS credentials of its own: {error:#}"
            ))
        };
        let load = |in_use: Option<Credentials>| async move {
            let loaded = self.providers.load().await.map_err(missing)?;
            // A person may have typed them, and must not lose the good ones by that.
            if in_use.is_some_and(|in_use| in_use != loaded) && self.providers.file().is_some() {
                self.session_of(loaded.clone()).await?;
            }
            Ok(loaded)
        };
        self.own.get(load).await
    }

    /// Those that calls are signed with.
    async fn credentials(&self) -> Result<Credentials, Failure> {
        let own = self.own_credentials();
        let Some((role, identity)) = &self.principal else {
            return own.await;
        };
        let assume = async {
            let request = first_hop(role, "interceptor");
            Ok(signing_with(&self.assume(own.await?, &request).await?))
        };
        identity.get(|_| assume).await
    }

    async fn assume_role(&self, request: &AssumeRole) -> Result<Session, Failure> {
        let credentials = self.credentials().await?;
        let Some(via) = &request.via else {
            return self.assume_as_caller(credentials, request).await;
        };
        // Transitive tags and the source identity pass down the chain by themselves.
        let first = AssumeRole {
            tags: request.tags.clone(),
            intransitive_tags: request.intransitive_tags.clone(),
            source_identity: request.source_identity.clone(),
            ..first_hop(via, &request.session_name)
        };
        let between = self.assume_as_caller(credentials, &first).await?;
        let mut second = request.clone();
        second
            .tags
            .retain(|key, _| request.intransitive_tags.contains(key));
        let outcome = self.assume(signing_with(&between), &second).await;
        outcome.map_err(|error| error.blaming(via.as_str(), request))
    }

    async fn assume_as_caller(
        &self,
        credentials: Credentials,
        request: &AssumeRole,
    ) -> Result<Session, Failure> {
        let mut outcome = self.assume(credentials.clone(), request).await;
        // A caller that is a session itself, as by IRSA, gets an hour at most. So does a role, unless it is set to more.
        if request.seconds > ALWAYS_ALLOWED_SECONDS
            && outcome.as_ref().is_err_and(|error| error.is_too_long)
        {
            warn!(role = %request.role, seconds = request.seconds, "STS refuses so long a session, so it lasts an hour");
            let shorter = AssumeRole {
                seconds: ALWAYS_ALLOWED_SECONDS,
                ..request.clone()
            };
            outcome = self.assume(credentials, &shorter).await;
        }
        match outcome {
            Err(error) if error.is_access_denied => {
                let caller = self
                    .caller()
                    .await
                    .unwrap_or("THE NODE'S OR THE SERVER'S ROLE");
                Err(error.blaming(caller, request))
            }
            outcome => Ok(outcome?),
        }
    }

    async fn assume(
        &self,
        credentials: Credentials,
        request: &AssumeRole,
    ) -> Result<Session, StsError> {
        let tags = request
            .tags
            .iter()
            .filter_map(|(key, value)| Tag::builder().key(key).value(value).build().ok());
        let transitive = request
            .tags
            .keys()
            .filter(|&key| !request.intransitive_tags.contains(key));
        let call = (self.client.assume_role())
            .role_arn(request.role.as_str())
            .role_session_name(&request.session_name)
            .duration_seconds(request.seconds as i32)
            .set_external_id(request.external_id.clone())
            .set_tags(unless_empty(tags))
            .set_transitive_tag_keys(unless_empty(transitive.cloned()))
            .set_source_identity(request.source_identity.clone())
            .set_policy(request.narrowing.policy.clone())
            .set_policy_arns(policy_arns(&request.narrowing));
        let call = call
            .customize()
            .config_override(Config::builder().credentials_provider(credentials))
            .send();
        let answer = self.call("AssumeRole", Some(&request.role), call).await?;
        Ok(session(
            &request.role,
            &request.session_name,
            request.seconds,
            answer.credentials(),
            answer.request_id(),
        )?)
    }

    async fn assume_with_token(&self, request: &WebIdentity) -> Result<Session, Failure> {
        for pause in TOKEN_RETRIES {
            match self.try_token(request).await {
                Err(error) if error.is_token_rejected => tokio::time::sleep(pause).await,
                outcome => return Ok(outcome?),
            }
        }
        Ok(self.try_token(request).await?)
    }

    async fn try_token(&self, request: &WebIdentity) -> Result<Session, StsError> {
        let token = pod_token(&self.api, request).await;
        let token = token.map_err(|error| {
            Failure::unavailable(format!("requesting the pod's token: {error:#}"))
        })?;
        let call = (self.client.assume_role_with_web_identity())
            .role_arn(request.role.as_str())
            .role_session_name(&request.session_name)
            .duration_seconds(request.seconds as i32)
            .web_identity_token(&token)
            .set_policy(request.narrowing.policy.clone())
            .set_policy_arns(policy_arns(&request.narrowing));
        let answer = self
            .call(
                "AssumeRoleWithWebIdentity",
                Some(&request.role),
                call.send(),
            )
            .await;
        let answer = answer.map_err(|mut error| {
            if error.is_access_denied {
                error.failure.trust_policy = trust::for_web_identity(&token, request);
            }
            error
        })?;
        Ok(session(
            &request.role,
            &request.session_name,
            request.seconds,
            answer.credentials(),
            answer.request_id(),
        )?)
    }

    async fn wait_for_rate(&self) {
        let rate = self.rate.lock().await;
        while let Err(refused) = rate.check() {
            tokio::time::sleep(refused.wait_time_from(Instant::now().into_std())).await;
        }
    }

    async fn call<T, E>(
        &self,
        action: &str,
        role: Option<&RoleArn>,
        call: impl Future<Output = Result<T, SdkError<E>>>,
    ) -> Result<T, StsError>
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        self.wait_for_rate().await;
        let began = Instant::now();
        let outcome = Box::pin(call).await;
        let code = outcome.as_ref().map_or_else(
            |error| error.code().unwrap_or("UnknownError"),
            |_| "Success",
        );
        metrics().sts_call(action, role, code, began.elapsed());
        if STALE_CALLER.contains(&code) {
            self.own.forget();
            self.principal
                .iter()
                .for_each(|(_, identity)| identity.forget());
        }
        outcome.map_err(|error| StsError::new(action, role, &error))
    }
}

impl Source for Sts {
    fn warning(&self) -> Option<String> {
        self.own.fault.get()
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn principal(self: Arc<Self>) -> BoxFuture<'static, Result<String, Failure>> {
        Box::pin(async move { Ok(trust::principal(self.caller().await?)) })
    }

    fn fetch(
        self: Arc<Self>,
        request: Arc<Request>,
    ) -> BoxFuture<'static, Result<Session, Failure>> {
        Box::pin(async move {
            let session = match &*request {
                Request::AssumeRole(request) => self.assume_role(request).await,
                Request::WebIdentity(request) => self.assume_with_token(request).await,
                Request::Delegated(_) => Err(Failure::new(
                    FailureKind::Refused,
                    "there is no server to ask",
                )),
            };
            Ok(Session {
                terms: request.terms(),
                ..session?
            })
        })
    }
}

/// Enough for the rate while STS takes a third of a second. More would only queue for the rate, ahead of
/// other namespaces.
pub fn capacity(per_second: NonZeroU32) -> usize {
    let (fewest, most) = CAPACITY;
    (per_second.get() / 3).clamp(fewest, most) as usize
}

/// A whole second's burst would double the rate in the first second, when every replica is cold at once.
fn pace(per_second: NonZeroU32) -> Quota {
    Quota::per_second(per_second)
        .allow_burst(per_second.div_ceil(NonZeroU32::new(10).expect("not zero")))
}

fn first_hop(role: &RoleArn, session_name: &str) -> AssumeRole {
    AssumeRole {
        role: role.clone(),
        via: None,
        session_name: session_name.into(),
        seconds: FIRST_HOP_SECONDS,
        external_id: None,
        tags: [].into(),
        intransitive_tags: [].into(),
        source_identity: None,
        narrowing: Narrowing::default(),
    }
}
