use std::time::Duration;

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::{Token, Tokens};
use crate::{fuzz, policy::MetadataPath, settings::tests::agent};

fn upstream(flags: &[&str], raw: &str) -> Option<String> {
    agent(flags)
        .imds
        .allow_list()
        .upstream_path(&MetadataPath::parse(raw)?)
}

#[test]
fn every_spelling_of_a_harmless_path_goes_upstream_as_one() {
    for raw in [
        "/latest/meta-data/placement/region",
        "/2021-03-23/meta-data/placement/region/",
        "//1.0//meta-data/./placement///region",
        "/latest/user-data/../meta-data/placement/%72egion",
        "/../latest%2Fmeta-data/placement/region",
    ] {
        assert_eq!(
            upstream(&[], raw).as_deref(),
            Some("/latest/meta-data/placement/region"),
            "{raw}"
        );
    }
}

#[test]
fn a_secret_needs_its_own_flag_and_the_nodes_role_has_none() {
    let everything = ["--allow-metadata=*", "--allow-metadata-regexp=.*"];
    for raw in [
        "/latest/user-data",
        "/latest/USER-DATA/",
        "/latest/meta-data/placement/%2e%2e/%2E%2E/user-data",
        "/latest/meta-data/placement/%252e%252e/%252e%252e/user-data",
        "/2018-05-23/meta-data/identity-credentials/ec2/security-credentials/ec2-instance",
        "/latest/dynamic/instance-identity/document/../pkcs7",
        "/latest/meta-data/IAM/security-credentials/node",
        "/latest/meta-data/iam/security-credentials-extended/node",
    ] {
        assert_eq!(upstream(&everything, raw), None, "{raw}");
    }
    assert_eq!(
        upstream(&["--allow-node-secret=user-data"], "/1.0/user-data").as_deref(),
        Some("/latest/user-data")
    );
    assert_eq!(
        upstream(
            &["--allow-node-secret=user-data"],
            "/latest/dynamic/instance-identity/pkcs7"
        ),
        None
    );
}

#[test]
fn profiles_pass_what_their_tools_passed() {
    let passes =
        |flags, item: &str| upstream(flags, &format!("/latest/meta-data/{item}")).is_some();
    assert!(
        !passes(&[], "tags/instance/Name") && passes(&["--profile=kube2iam"], "tags/instance/Name")
    );
    assert!(!passes(&["--profile=kiam"], "instance-id"));
    assert!(passes(
        &[
            "--profile=kiam",
            "--allow-route-regexp=^/latest/meta-data/instance-id$"
        ],
        "instance-id"
    ));
}

#[tokio::test(start_paused = true)]
async fn a_token_is_for_one_pod_one_key_and_its_time() {
    let tokens = Tokens::new(b"node");
    let token = tokens.issue("a", 60);
    assert_eq!(
        Tokens::new(b"node").check(token.as_bytes(), "a"),
        Token::Valid
    );
    assert_eq!(tokens.check(token.as_bytes(), "b"), Token::Invalid);
    assert_eq!(
        Tokens::new(b"other").check(token.as_bytes(), "a"),
        Token::Invalid
    );
    assert_eq!(
        tokens.check(b"AQAEAFTNrA4eEGx0AQgJ1arIq", "a"),
        Token::Foreign
    );
    // Its expiry is signed too, so no character can change.
    for place in "interceptor1-".len()..token.len() {
        let mut altered = token.clone().into_bytes();
        altered[place] = if altered[place] == b'A' { b'Q' } else { b'A' };
        assert_eq!(
            tokens.check(&altered, "a"),
            Token::Invalid,
            "altered at {place}"
        );
    }
    tokio::time::sleep(Duration::from_secs(60)).await;
    assert_eq!(tokens.check(token.as_bytes(), "a"), Token::Invalid);
}

#[test]
fn a_token_is_as_long_as_ec2s_and_no_shorter_one_passes() {
    let tokens = Tokens::new(b"node");
    let token = tokens.issue("a", 60);
    assert_eq!(token.len(), 56);
    for length in "interceptor1-".len()..token.len() {
        assert_eq!(
            tokens.check(&token.as_bytes()[..length], "a"),
            Token::Invalid
        );
    }
}

#[test]
fn a_token_with_its_whole_mac_passes() {
    // For the pod `a`, under the key `node`, until the year 2100.
    let token = "interceptor1-AAADuyzD2ABD5J4g0b0ydtM8kWtqZXgqa09J9dRlf1yJEhOgWVZh5Q";
    assert_eq!(
        Tokens::new(b"node").check(token.as_bytes(), "a"),
        Token::Valid
    );
}

fn spliced(pieces: &'static [&'static str], most: usize) -> impl Strategy<Value = String> {
    prop::collection::vec(prop::sample::select(pieces), 0..most).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(Config { cases: 5000, rng_seed: RngSeed::Fixed(169), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_request_leads_to_a_secret_path(
        start in prop::sample::select(&["/latest/", "/latest/meta-data/", "/2021-03-23/dynamic/instance-identity/", "/"][..]),
        rest in spliced(&[
            "/", "/", "//", "../", "./", "%2e%2e/", "%252e", "%2F", "\\", ";", "?", "%00", "user-data", "User-Data", "%75ser-data",
            "meta-data/", "placement/", "iam/", "IAM/", "identity-credentials", "document", "pkcs7", "latest/",
        ], 7),
    ) {
        fuzz::path(&format!("{start}{rest}"));
    }

    #[test]
    fn no_annotation_leads_to_another_role(
        text in spliced(&["app", "app", "admin", "\n", "\n", "\r", "/", "../", "*", " ", ": ", "[", "]", "{", "}", "é", "ARN:aws:iam::123456789012:role/"], 8),
    ) {
        fuzz::annotations(&text);
    }

    #[test]
    fn no_cgroup_name_or_token_is_taken_for_another(name in spliced(&["pod", "other", "/", "kubepods", "burstable", "-", ".slice"], 8), bytes: Vec<u8>) {
        fuzz::cgroup(&name);
        fuzz::token(&bytes);
    }
}
