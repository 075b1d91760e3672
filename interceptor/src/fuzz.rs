//! What must hold for any input to the parsers that we wrote. Fuzzers and property tests share it.

use std::{collections::BTreeMap, sync::LazyLock};

use clap::{Args, FromArgMatches};

use crate::{
    identity::PodCgroup,
    imds::{Token, Tokens},
    model::{Few, Pod},
    policy::{AllowList, Decision, Decisions, Facts, MetadataPath, NamespaceRules, Policy},
    settings::PolicyFlags,
};

/// Even when an administrator allows everything by pattern, no path leads to a secret.
pub fn path(raw: &str) {
    let Some(path) = MetadataPath::parse(raw) else {
        return;
    };
    assert_eq!(
        MetadataPath::parse(&path.rebuilt()).map(|again| again.rebuilt()),
        Some(path.rebuilt())
    );
    let everything = AllowList {
        built_in: true,
        globs: vec![wildmatch::WildMatch::new("*")],
        expression: None,
        secrets: vec![],
    };
    let Some(upstream) = everything
        .upstream_path(&path)
        .map(|path| path.to_lowercase())
    else {
        return;
    };
    assert!(
        !upstream.contains(['%', '\\', '?', '#', ';', ' ']) && !upstream.contains("//"),
        "{upstream}"
    );
    assert!(
        upstream
            .split('/')
            .all(|segment| segment != "." && segment != ".."),
        "{upstream}"
    );
    for secret in [
        "user-data",
        "meta-data/iam",
        "meta-data/identity-credentials",
        "meta-data/managed-ssh-keys",
    ] {
        assert!(
            !upstream.starts_with(&format!("/latest/{secret}")),
            "{upstream}"
        );
    }
    let below_identity = upstream.strip_prefix("/latest/dynamic/instance-identity/");
    assert!(
        below_identity.is_none_or(|item| ["", "document", "document/"].contains(&item)),
        "{upstream}"
    );
    assert!(
        upstream == "/" || upstream.starts_with("/latest"),
        "{upstream}"
    );
}

/// Whatever a pod writes, a namespace that allows one role gives no other. Lines are annotations.
pub fn annotations(text: &str) {
    static POLICY: LazyLock<Option<Policy>> = LazyLock::new(|| {
        let flags = [
            "",
            "--base-role-arn=arn:aws:iam::123456789012:role/",
            "--session-policies",
            "--role-chaining",
            "--container-roles",
        ];
        let matches = PolicyFlags::augment_args(clap::Command::new("")).get_matches_from(flags);
        PolicyFlags::from_arg_matches(&matches)
            .ok()?
            .as_given()
            .ok()
    });
    let Some(policy) = POLICY.as_ref() else {
        unreachable!("the flags are valid")
    };
    let keys = [
        "role",
        "external-id",
        "container-roles",
        "session-policy",
        "policy-arns",
        "target-role",
        "allowed-roles",
        "permitted",
    ];
    let annotation = |(key, value): (&&str, &str)| {
        (
            format!("iam.amazonaws.com/{key}"),
            value.replace('\r', "\n"),
        )
    };
    let typed: BTreeMap<_, _> = keys
        .iter()
        .zip(text.split('\n'))
        .filter(|(_, value)| !value.is_empty())
        .map(annotation)
        .collect();
    let pod = Pod {
        annotations: Few::from_iter(typed.clone()),
        containers: Few::from_iter([("app".into(), None)]),
        ..Pod::default()
    };
    let rule = |annotations| {
        let namespace = NamespaceRules::new(annotations, [].into());
        policy.decide(Facts::new(&pod, Some(&namespace)))
    };
    rule(typed);
    let decisions = match rule([annotation((&"allowed-roles", "[app]"))].into()) {
        Decisions::Pod(decision) => vec![decision],
        Decisions::Containers(all) => all.into_values().collect(),
    };
    for decision in decisions {
        if let Decision::Granted(request) = decision {
            assert_eq!(
                request.role().map(|role| role.as_str()),
                Some("arn:aws:iam::123456789012:role/app")
            );
        }
    }
}

/// Nothing that a container puts below its own cgroup changes its pod.
pub fn cgroup(child: &str) {
    let kubepods = std::path::Path::new("/kubepods");
    PodCgroup::at(kubepods, format!("/kubepods/{child}").as_ref());
    let pod = PodCgroup::at(
        kubepods,
        format!("/kubepods/burstable/podours/container/{child}").as_ref(),
    );
    assert_eq!(pod.map(|pod| pod.uid).as_deref(), Some("ours"));
}

/// No token is valid unless it was issued.
pub fn token(bytes: &[u8]) {
    assert_ne!(
        Tokens::new(b"key").check(&[b"interceptor1-", bytes].concat(), "pod"),
        Token::Valid
    );
}
