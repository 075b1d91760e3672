//! Rules as an administrator writes them, against pods as a tenant makes them.

mod clashes;
mod in_force;
mod presets;
mod sources;
mod steering;

use super::{AccessRules, RulesConfigMap, RulesInForce};
use crate::{
    model::{AssumeRole, Pod, Request, ServiceAccount, Texts},
    policy::{Decision, Facts, MetadataPath, NamespaceRules, Policy},
    settings::tests::{BASE, policy},
};

const RULES: &str = r#"
rules:
  - {name: previews, match: {namespace: "preview-*", serviceAccount: app}, role: "preview/{namespace}"}
  - {name: later, match: {namespace: "preview-*"}, role: second}
  - {name: teams, match: {namespaceLabels: {team: "*"}}, allow: ["{namespace-label:team}/*"]}
  - {name: stages, match: {namespace: staged}, role: "{namespace-label:stage}@app"}
  - {name: inventory, match: {namespace: ops, podLabels: {app: collector}}, metadata: ["meta-data/tags/*"]}
  - {name: boot, match: {namespace: ops}, nodeSecrets: [user-data]}
  - {name: cni, match: {namespace: kube-system}, exempt: true}
  - {name: incident, match: {namespace: kube-system, serviceAccount: "in*"}, deny: true}
"#;
const POLICY: &str = r#"{"Statement":{"Action":"*"}}"#;

fn texts<Map: FromIterator<(String, String)>>(pairs: &str) -> Map {
    let pairs = pairs
        .split_whitespace()
        .filter_map(|pair| pair.split_once('='));
    pairs
        .map(|(key, value)| (key.into(), value.into()))
        .collect()
}

/// One pod under some flags and rules. Its namespace allows the role `listed`.
struct Case {
    policy: Policy,
    rules: RulesInForce,
    pod: Pod,
    namespace: Option<NamespaceRules>,
    account: Option<ServiceAccount>,
}

/// `who` is `NAMESPACE/ACCOUNT`.
fn case(rules: &str, who: &str) -> Case {
    let (namespace, account) = who.split_once('/').unwrap();
    let pod = Pod {
        namespace: namespace.into(),
        service_account: account.into(),
        ..Pod::default()
    };
    let case = Case {
        policy: policy(&[]),
        rules: RulesInForce::of(AccessRules::parse(rules).unwrap().into(), 1),
        pod,
        namespace: None,
        account: None,
    };
    case.flags("").labels("")
}

impl Case {
    fn flags(mut self, flags: &str) -> Self {
        let config_map = RulesConfigMap {
            namespace: "kube-system".into(),
            name: "interceptor-rules".into(),
        };
        self.policy = Policy {
            rules_config_map: Some(config_map),
            web_identity: true,
            ..policy(&Vec::from_iter(flags.split_whitespace()))
        };
        self
    }

    fn labels(mut self, of_namespace: &str) -> Self {
        self.namespace = Some(NamespaceRules::new(
            texts("iam.amazonaws.com/allowed-roles=listed"),
            texts(of_namespace),
        ));
        self
    }

    fn annotate(mut self, key: &str, value: &str) -> Self {
        self.pod
            .annotations
            .insert(format!("iam.amazonaws.com/{key}"), value.into());
        self
    }

    fn with_web_identity(mut self) -> Self {
        self.account = Some(ServiceAccount {
            annotations: texts("eks.amazonaws.com/role-arn=irsa"),
            ..ServiceAccount::default()
        });
        self
    }

    fn facts(&self) -> Facts<'_> {
        Facts {
            pod: &self.pod,
            namespace: self.namespace.as_ref(),
            service_account: self.account.as_ref(),
            rules: &self.rules,
        }
    }

    fn decision(&self) -> Decision {
        self.policy.own_decisions(self.facts()).remove(0).decision
    }

    /// Its role, or why it is refused.
    fn gets(&self) -> String {
        match &self.decision() {
            Decision::Refused(refusal) => refusal.to_string(),
            decision => decision.to_string().replace(BASE, ""),
        }
    }

    fn request(&self) -> AssumeRole {
        match &self.decision() {
            Decision::Granted(request) if let Request::AssumeRole(request) = &**request => {
                request.clone()
            }
            other => panic!("{other:?}"),
        }
    }

    fn may_read(&self, item: &str) -> bool {
        let path = MetadataPath::parse(&format!("/latest/{item}")).unwrap();
        self.policy
            .matched(self.facts())
            .metadata()
            .upstream_path(&path)
            .is_some()
    }

    #[track_caller]
    fn is_refused(&self, why: &str) {
        assert!(
            matches!(self.decision(), Decision::Refused(_)) && self.gets().contains(why),
            "{}",
            self.gets()
        );
    }
}

#[test]
fn the_order_is_deny_exempt_annotation_web_identity_rule_default() {
    let preview =
        |account: &str| case(RULES, &format!("preview-7/{account}")).flags("--default-role=low");
    assert_eq!(case(RULES, "shop/app").gets(), "none");
    assert_eq!(
        case(RULES, "shop/app").flags("--default-role=low").gets(),
        "low"
    );
    assert_eq!(preview("other").gets(), "second");
    assert_eq!(preview("app").gets(), "preview/preview-7");
    assert_eq!(preview("app").with_web_identity().gets(), "irsa");
    assert_eq!(
        preview("app")
            .with_web_identity()
            .annotate("role", "listed")
            .gets(),
        "listed"
    );
    preview("app")
        .annotate("role", "admin")
        .is_refused("does not allow the role");
    assert_eq!(
        case(RULES, "kube-system/cni")
            .annotate("role", "listed")
            .gets(),
        "the node's role"
    );
    case(RULES, "kube-system/infected")
        .flags("--exempt=namespace=kube-system")
        .is_refused("the rule incident denies");
}

#[test]
fn each_platform_has_its_token_audience() {
    for (flags, audience) in [
        ("", "sts.amazonaws.com"),
        ("--platform=eks", "sts.amazonaws.com"),
        ("--platform=kops", "amazonaws.com"),
    ] {
        let decision = case("[]", "shop/app")
            .flags(flags)
            .with_web_identity()
            .decision();
        assert!(
            matches!(decision, Decision::Granted(request) if matches!(&*request, Request::WebIdentity(request) if request.audience == audience))
        );
    }
}

#[test]
fn a_denial_never_matches_our_own_pods() {
    for account in ["interceptor", "interceptor-server"] {
        assert_eq!(
            case(RULES, &format!("kube-system/{account}")).gets(),
            "the node's role"
        );
    }
    case(RULES, "kube-system/interceptor-like").is_refused("denies");
    case(
        "[{name: a, match: {namespace: shop}, deny: true}]",
        "shop/interceptor",
    )
    .is_refused("denies");
}

#[test]
fn allow_and_metadata_add_up() {
    let of_team = |role| {
        case(RULES, "shop/app")
            .labels("team=pay")
            .annotate("role", role)
    };
    assert_eq!(of_team("pay/cart").gets(), "pay/cart");
    assert_eq!(of_team("listed").gets(), "listed");
    of_team("payroll/cart").is_refused("the rule teams: ");
    for flags in [
        "--namespace-annotations=false",
        "--namespace-annotations=false --namespace-restrictions=false",
    ] {
        assert_eq!(of_team("pay/cart").flags(flags).gets(), "pay/cart");
        of_team("listed")
            .flags(flags)
            .is_refused("no rule allows the role");
    }

    let mut collector = case(RULES, "ops/app");
    assert!(collector.may_read("user-data") && !collector.may_read("meta-data/tags/instance"));
    collector.pod.labels = texts("app=collector");
    assert!(collector.may_read("user-data") && collector.may_read("meta-data/tags/instance"));
    assert!(
        !collector.may_read("dynamic/instance-identity/pkcs7")
            && !case(RULES, "shop/app").may_read("user-data")
    );
}

#[test]
fn what_is_not_known_refuses_the_pod() {
    assert_eq!(
        case(RULES, "staged/app").labels("stage=dev").gets(),
        "dev@app"
    );
    for labels in ["", "stage="] {
        case(RULES, "staged/app")
            .flags("--default-role=low")
            .labels(labels)
            .is_refused("has no label stage");
    }
    case(RULES, "shop/app")
        .labels("team=*")
        .annotate("role", "pay/cart")
        .is_refused("no valid name or label");
    Case {
        namespace: None,
        ..case(RULES, "preview-1/app")
    }
    .is_refused("is not known yet");

    let unread = |who, flags| Case {
        rules: RulesInForce::default(),
        ..case(RULES, who).flags(flags)
    };
    unread("shop/app", "--default-role=low").is_refused("have not been read");
    unread("kube-system/cni", "").is_refused("have not been read");
    assert_eq!(
        unread("kube-system/cni", "--exempt=namespace=kube-system").gets(),
        "the node's role"
    );
}

#[test]
fn a_rules_policy_cannot_be_dropped_or_widened() {
    let rules = format!(
        "[{{name: vpc, match: {{namespace: '*'}}, session: {{policy: {POLICY}}}}},
          {{name: roles, match: {{namespace: shop}}, role: app, allow: [far]}},
          {{name: wide, match: {{namespace: shop, serviceAccount: wide}}, role: app, session: {{policyArns: ['arn:aws:iam::aws:policy/All']}}}}]"
    );
    let app = |account: &str| {
        case(&rules, &format!("shop/{account}")).flags("--session-policies --role-chaining")
    };
    for case in [
        app("app"),
        app("app").annotate("role", "listed"),
        app("app").annotate("target-role", "far"),
    ] {
        assert_eq!(case.request().narrowing.policy.as_deref(), Some(POLICY));
    }
    let Decision::Granted(request) = app("app").with_web_identity().decision() else {
        panic!("refused")
    };
    assert!(
        matches!(&*request, Request::WebIdentity(request) if request.narrowing.policy.as_deref() == Some(POLICY))
    );
    app("app")
        .annotate("session-policy", POLICY)
        .is_refused("the rule vpc sets a session policy");
    app("app")
        .annotate("policy-arns", "arn:aws:iam::aws:policy/All")
        .is_refused("the rule vpc sets a session policy");
    app("wide").is_refused("the rule vpc and the rule wide set different");
}

#[test]
fn the_first_duration_and_the_first_value_of_each_tag_count() {
    let rules = "
- {name: a, match: {namespace: shop}, role: app, session: {duration: 2h, tags: {team: '{namespace-label:team}'}}}
- {name: b, match: {namespace: shop}, session: {duration: 3h, tags: {Team: other, env: prod}, transitiveTags: [team]}}";
    let request = case(rules, "shop/app")
        .flags("--session-tags=namespace")
        .labels("team=pay")
        .request();
    assert_eq!(request.seconds, 7200);
    assert_eq!(
        request.tags,
        texts("team=pay env=prod kubernetes-namespace=shop")
    );
    assert_eq!(
        Vec::from_iter(request.intransitive_tags),
        ["env", "kubernetes-namespace"]
    );
    case(rules, "shop/app").is_refused("has no label team");
}

#[test]
fn only_a_change_that_bears_on_a_pods_role_changes_its_fingerprint() {
    let fingerprint = |rules: &str, who| {
        let case = case(rules, who);
        case.policy.matched(case.facts()).fingerprint()
    };
    assert_eq!(fingerprint(RULES, "ops/app"), "");
    let known = fingerprint(RULES, "preview-1/app");
    assert_eq!(
        known,
        fingerprint(
            &RULES
                .replace("name: previews", "name: renamed")
                .replace("user-data", "managed-ssh-keys"),
            "preview-1/app"
        )
    );
    assert_ne!(
        known,
        fingerprint(&RULES.replace("preview/{", "other/{"), "preview-1/app")
    );
}
