//! Which node an agent is on, by the API server's word about its token.

use std::{collections::HashMap, sync::Arc, time::Duration};

use hyper::{HeaderMap, header::AUTHORIZATION};
use k8s_openapi::api::authentication::v1::TokenReview;
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use serde_json::json;
use tokio::{
    sync::{OnceCell, Semaphore},
    time::Instant,
};

use super::NAME;
use crate::{cluster::Api, credentials::Failure};

const NODE_CLAIM: &str = "authentication.kubernetes.io/node-name";
/// How long a review stands, and so how long the token of a deleted agent still works.
const REMEMBERED: Duration = Duration::from_secs(300);
/// Anyone who can reach the port can cause a review, so their number is bounded.
const REVIEWS_AT_ONCE: usize = 32;

type Review = Arc<OnceCell<Result<String, Failure>>>;

pub struct Agents {
    api: Arc<Api>,
    user: String,
    /// By the token's digest. Only good reviews, and those under way, are kept.
    reviews: Mutex<HashMap<Vec<u8>, (Instant, Review)>>,
    at_once: Semaphore,
}

impl Agents {
    pub fn new(api: Arc<Api>, (namespace, name): &(String, String)) -> Self {
        let user = format!("system:serviceaccount:{namespace}:{name}");
        Self { api, user, reviews: Mutex::default(), at_once: Semaphore::new(REVIEWS_AT_ONCE) }
    }

    pub async fn node_of(&self, headers: &HeaderMap) -> Result<String, Failure> {
        let token = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        let token = token.ok_or_else(|| Failure::unavailable("the request has no bearer token"))?;
        let key = digest(&SHA256, token.as_bytes()).as_ref().to_vec();
        let review = {
            let mut reviews = self.reviews.lock();
            if reviews.get(&key).is_none_or(|(at, _)| at.elapsed() > REMEMBERED) {
                reviews.retain(|_, (at, it)| {
                    at.elapsed() <= REMEMBERED && (it.initialized() || Arc::strong_count(it) > 1)
                });
            }
            reviews.entry(key.clone()).or_insert_with(|| (Instant::now(), Arc::default())).1.clone()
        };
        review
            .get_or_init(|| self.review(token))
            .await
            .clone()
            .inspect_err(|_| drop(self.reviews.lock().remove(&key)))
    }

    async fn review(&self, token: &str) -> Result<String, Failure> {
        let _turn = self.at_once.acquire().await;
        let question = json!({"spec": {"token": token, "audiences": [NAME]}});
        let review =
            self.api.create::<TokenReview>("/apis/authentication.k8s.io/v1/tokenreviews", &question).await;
        let rejected =
            |why: &str| Failure::unavailable(format!("the server does not accept the agent's token: {why}"));
        let status = review.map_err(|error| rejected(&format!("{error:#}")))?.status.unwrap_or_default();
        if status.authenticated != Some(true) || !status.audiences.iter().flatten().any(|it| it == NAME) {
            return Err(rejected(&format!("it is not a valid token for the audience {NAME}")));
        }
        let user = status.user.filter(|user| user.username.as_ref() == Some(&self.user));
        let user = user.ok_or_else(|| rejected(&format!("it is not of {}", self.user)))?;
        let node = user.extra.and_then(|mut extra| extra.remove(NODE_CLAIM)?.pop());
        node.ok_or_else(|| rejected("it names no node, as a pod's token does from Kubernetes 1.30"))
    }
}
