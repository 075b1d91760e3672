//! Which node an agent is on, by the API server's word about its token.

use std::{collections::HashMap, net::IpAddr, num::NonZeroU32, sync::Arc, time::Duration};

use governor::Quota;
use hyper::{HeaderMap, header::AUTHORIZATION};
use k8s_openapi::api::authentication::v1::{
    TokenReview, TokenReviewSpec, TokenReviewStatus, UserInfo,
};
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use tokio::{sync::Semaphore, time::Instant};

use crate::{
    broker::Roster,
    cluster::Api,
    formats::server::SERVER_NAME,
    model::Failure,
    settings::Namespaced,
    support::{
        jwt,
        limiter::{self, KeyedLimiter},
    },
};

const NODE_CLAIM: &str = "authentication.kubernetes.io/node-name";
/// How long a review stands, and so how long the token of a deleted agent still works.
const REMEMBERED: Duration = Duration::from_secs(300);
/// How long it stands while the API server cannot be asked, so that renewals go on.
const THROUGH_OUTAGE: Duration = Duration::from_secs(6 * 3600);
/// So that a fleet's restart does not flood the API server.
const REVIEWS_AT_ONCE: usize = 32;
/// Anyone who can reach the port can cause a review, so each presenter has an allowance of new tokens.
const NEW_TOKENS: Quota =
    Quota::per_second(NonZeroU32::MIN).allow_burst(NonZeroU32::new(10).unwrap());

struct Review {
    node: String,
    confirmed: Instant,
    asked: Instant,
}

/// Whose allowance a new token counts against.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Presenter {
    /// The token names the pod of a real agent, whose UID a tenant does not know.
    AgentPod(String),
    Address(IpAddr),
}

/// Requests with one token share a review.
type Slot = Arc<tokio::sync::Mutex<Option<Review>>>;

/// Reviews tokens, and remembers the good ones.
pub struct Agents {
    api: Arc<Api>,
    roster: Arc<Roster>,
    user: String,
    /// By the token's digest. Only good reviews, and those under way, are kept.
    reviews: Mutex<HashMap<Vec<u8>, Slot>>,
    new_tokens: KeyedLimiter<Presenter>,
    at_once: Semaphore,
}

fn rejected(why: impl std::fmt::Display) -> Failure {
    Failure::unavailable(format!(
        "the server does not accept the agent's token: {why:#}"
    ))
}

fn bearer(headers: &HeaderMap) -> Result<&str, Failure> {
    let token = headers
        .get(AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    token.ok_or_else(|| rejected("there is none"))
}

fn user_name(namespace: &str, account: &str) -> String {
    format!("system:serviceaccount:{namespace}:{account}")
}

/// The reviewed token's user, if it is the `expected` one and the token is meant for us.
fn user_in(status: TokenReviewStatus, expected: &str) -> Result<UserInfo, Failure> {
    let is_for_us = status
        .audiences
        .iter()
        .flatten()
        .any(|audience| audience == SERVER_NAME);
    if status.authenticated != Some(true) || !is_for_us {
        return Err(rejected(format_args!(
            "it is not a valid token for the audience {SERVER_NAME}"
        )));
    }
    let user = status
        .user
        .filter(|user| user.username.as_deref() == Some(expected));
    user.ok_or_else(|| rejected(format_args!("it is not of {expected}")))
}

impl Agents {
    /// Only tokens of this service `account` are accepted.
    pub fn new(api: Arc<Api>, roster: Arc<Roster>, account: &Namespaced) -> Self {
        let user = user_name(&account.namespace, &account.name);
        let at_once = Semaphore::new(REVIEWS_AT_ONCE);
        Self {
            api,
            roster,
            user,
            reviews: Mutex::default(),
            new_tokens: limiter::keyed(NEW_TOKENS),
            at_once,
        }
    }

    /// The node that the request's token was issued for.
    pub async fn node_of(&self, peer: IpAddr, headers: &HeaderMap) -> Result<String, Failure> {
        let token = bearer(headers)?;
        let mut known = self.slot(peer, token)?.lock_owned().await;
        if let Some(review) = known
            .as_ref()
            .filter(|review| review.asked.elapsed() < REMEMBERED)
        {
            return Ok(review.node.clone());
        }
        let answer = self.review(token).await;
        let review = match (answer, known.take()) {
            (Ok(status), _) => Review {
                node: self.node_in(status)?,
                confirmed: Instant::now(),
                asked: Instant::now(),
            },
            (Err(_), Some(last)) if last.confirmed.elapsed() < THROUGH_OUTAGE => Review {
                asked: Instant::now(),
                ..last
            },
            (Err(error), _) => return Err(rejected(error)),
        };
        Ok(known.insert(review).node.clone())
    }

    fn slot(&self, peer: IpAddr, token: &str) -> Result<Slot, Failure> {
        let key = digest(&SHA256, token.as_bytes()).as_ref().to_vec();
        let mut reviews = self.reviews.lock();
        let is_good = |slot: &Slot| {
            let recent = |review: &Review| review.asked.elapsed() < THROUGH_OUTAGE;
            Arc::strong_count(slot) > 1
                || slot
                    .try_lock()
                    .is_ok_and(|review| review.as_ref().is_some_and(recent))
        };
        if !reviews.get(&key).is_some_and(is_good) {
            self.count_new_token(peer, token)?;
            reviews.retain(|_, slot| is_good(slot));
        }
        Ok(reviews.entry(key).or_default().clone())
    }

    /// Fails unless the request comes from another replica, which has the account of this `instance`.
    pub async fn check_replica(
        &self,
        peer: IpAddr,
        headers: &HeaderMap,
        instance: &str,
    ) -> Result<(), Failure> {
        let token = bearer(headers)?;
        let own = self
            .roster
            .get(instance)
            .ok_or_else(|| rejected("this replica does not know its own pod"))?;
        self.count_new_token(peer, token)?;
        let status = self.review(token).await.map_err(rejected)?;
        user_in(
            status,
            &user_name(&own.pod.namespace, &own.pod.service_account),
        )
        .map(drop)
    }

    fn count_new_token(&self, peer: IpAddr, token: &str) -> Result<(), Failure> {
        let presenter = self
            .agent_pod_in(token)
            .map_or(Presenter::Address(peer), Presenter::AgentPod);
        self.new_tokens.retain_recent();
        self.new_tokens
            .check_key(&presenter)
            .map_err(|_| rejected("its address presents too many"))
    }

    /// Nothing is verified here: the claim only chooses an allowance.
    fn agent_pod_in(&self, token: &str) -> Option<String> {
        let claims = jwt::unverified_claims(token)?;
        let pod = &self
            .roster
            .get(claims["kubernetes.io"]["pod"]["uid"].as_str()?)?
            .pod;
        let user = user_name(&pod.namespace, &pod.service_account);
        (user == self.user).then(|| pod.uid.clone())
    }

    async fn review(&self, token: &str) -> anyhow::Result<TokenReviewStatus> {
        let _turn = self.at_once.acquire().await;
        let spec = TokenReviewSpec {
            token: Some(token.into()),
            audiences: Some(vec![SERVER_NAME.into()]),
        };
        let review = TokenReview {
            spec,
            ..TokenReview::default()
        };
        // Boxed, or every connection would hold room for this rare, large future.
        let reviewed = Box::pin(self.api.create(review)).await?;
        Ok(reviewed.status.unwrap_or_default())
    }

    fn node_in(&self, status: TokenReviewStatus) -> Result<String, Failure> {
        let user = user_in(status, &self.user)?;
        let node = user
            .extra
            .and_then(|mut extra| extra.remove(NODE_CLAIM)?.pop());
        node.ok_or_else(|| rejected("it names no node, as a pod's token does from Kubernetes 1.30"))
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
    use serde_json::json;
    use tokio::time::sleep;

    use super::*;

    use crate::{
        broker::tests::{FakeSource, put, roster},
        settings::tests::policy,
    };

    const PEER: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

    /// Their API server accepts connections, and never answers.
    fn in_an_outage() -> (Agents, TcpListener) {
        let silent = TcpListener::bind((PEER, 0)).unwrap();
        let config = kube::Config::new(
            format!("http://{}", silent.local_addr().unwrap())
                .parse()
                .unwrap(),
        );
        let roster = roster(policy(&[]), FakeSource::new());
        (
            Agents::new(
                Api::new(config),
                roster,
                &"kube-system/interceptor".parse().unwrap(),
            ),
            silent,
        )
    }

    fn reviewed(agents: &Agents, token: &str) {
        let review = Review {
            node: "node1".into(),
            confirmed: Instant::now(),
            asked: Instant::now(),
        };
        *agents.slot(PEER, token).unwrap().try_lock().unwrap() = Some(review);
    }

    async fn node_of(agents: &Agents, token: &str) -> Result<String, String> {
        let headers =
            HeaderMap::from_iter([(AUTHORIZATION, format!("Bearer {token}").parse().unwrap())]);
        agents
            .node_of(PEER, &headers)
            .await
            .map_err(|failure| failure.message)
    }

    #[tokio::test(start_paused = true)]
    async fn a_review_stands_through_six_hours_of_an_outage() {
        let (agents, _api) = in_an_outage();
        reviewed(&agents, "good");
        for _hour in 1..6 {
            sleep(Duration::from_secs(3600)).await;
            assert_eq!(node_of(&agents, "good").await.unwrap(), "node1");
        }
        assert!(
            node_of(&agents, "new")
                .await
                .unwrap_err()
                .contains("cannot reach the API server")
        );
        sleep(Duration::from_secs(3600)).await;
        assert!(
            node_of(&agents, "good")
                .await
                .unwrap_err()
                .contains("cannot reach the API server")
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_new_tokens_spares_the_known_ones() {
        let (agents, _api) = in_an_outage();
        reviewed(&agents, "good");
        assert!((0..1000).any(|index| agents.slot(PEER, &index.to_string()).is_err()));
        assert_eq!(node_of(&agents, "good").await.unwrap(), "node1");

        // The flood came from the node's own address, and the agent's token has just been renewed.
        let token_of = async |uid: &str, namespace: &str| {
            let pod = crate::model::Pod {
                uid: uid.into(),
                namespace: namespace.into(),
                service_account: "interceptor".into(),
                ..Default::default()
            };
            agents.roster.on_pods(put(pod)).await;
            format!(
                "e30.{}.x",
                URL_SAFE_NO_PAD.encode(json!({"kubernetes.io": {"pod": {"uid": uid}}}).to_string())
            )
        };
        assert!(
            agents
                .slot(PEER, &token_of("agent", "kube-system").await)
                .is_ok()
        );
        assert!(
            agents
                .slot(PEER, &token_of("tenant", "shop").await)
                .is_err()
        );
    }
}
