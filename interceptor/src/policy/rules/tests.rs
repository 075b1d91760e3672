//! Rules as an administrator writes them, against pods as a tenant makes them.

use std::collections::HashMap;

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::{AccessRules, RuleBook, selector::Glob, template::RuleTemplate};
use crate::{
    model::{AssumeRole, Pod, Request, ServiceAccount, Texts},
    policy::{Facts, Holding, MetadataPath, NamespaceRules, Policy},
    settings::tests::{BASE, policy},
};

const RULES: &str = r#"
rules:
  - {name: previews, match: {namespace: "preview-*", serviceAccount: app}, role: "preview/{namespace}"}
  - {name: later, match: {namespace: "preview-*"}, role: second}
  - {name: teams, match: {namespaceLabels: {team: "*"}}, allow: ["{namespace-label:team}/*"]}
  - {name: stages, match: {namespace: staged}, role: "{namespace-label:stage}/app"}
  - {name: inventory, match: {namespace: ops, podLabels: {app: collector}}, metadata: ["meta-data/tags/*"]}
  - {name: boot, match: {namespace: ops}, nodeSecrets: [user-data]}
  - {name: cni, match: {namespace: kube-system}, exempt: true}
  - {name: incident, match: {namespace: kube-system, serviceAccount: "in*"}, deny: true}
"#;
const POLICY: &str = r#"{"Statement":{"Action":"*"}}"#;

fn texts(pairs: &str) -> Texts {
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
    rules: Option<AccessRules>,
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
        rules: Some(AccessRules::parse(rules).unwrap()),
        pod,
        namespace: None,
        account: None,
    };
    case.flags("").labels("")
}

impl Case {
    fn flags(mut self, flags: &str) -> Self {
        let book = RuleBook {
            namespace: "kube-system".into(),
            name: "interceptor-rules".into(),
        };
        self.policy = Policy {
            rule_book: Some(book),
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
            rules: self.rules.as_ref(),
        }
    }

    fn holding(&self) -> Holding {
        self.policy.standings(self.facts()).remove(0).holding
    }

    /// Its role, or why it is refused.
    fn gets(&self) -> String {
        match &self.holding() {
            Holding::Refusal(refusal) => refusal.to_string(),
            holding => holding.to_string().replace(BASE, ""),
        }
    }

    fn request(&self) -> AssumeRole {
        match &self.holding() {
            Holding::Session(request) if let Request::AssumeRole(request) = &**request => {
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
            matches!(self.holding(), Holding::Refusal(_)) && self.gets().contains(why),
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
        let holding = case("[]", "shop/app")
            .flags(flags)
            .with_web_identity()
            .holding();
        assert!(
            matches!(holding, Holding::Session(request) if matches!(&*request, Request::WebIdentity(request) if request.audience == audience))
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
        "dev/app"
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
        rules: None,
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
    let Holding::Session(request) = app("app").with_web_identity().holding() else {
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

#[test]
fn a_bad_rule_is_refused_by_name() {
    for (rule, why) in [
        ("match: {namespace: a}, rol: x", "unknown field `rol`"),
        (
            "match: {namespace: a, serviceaccount: b}, role: x",
            "unknown field `serviceaccount`",
        ),
        (
            "match: {namespace: a, serviceAccount: }, exempt: true",
            "\"serviceAccount\" has no value",
        ),
        (
            "match: {namespace: a, serviceAccount: ''}, exempt: true",
            "serviceAccount: \"\" is no name",
        ),
        (
            "match: {namespace: a, podLabels: {}}, exempt: true",
            "would mean all",
        ),
        (
            "match: {namespace: a, podLabels: {on: true}}, role: x",
            "match.podLabels.on: invalid type",
        ),
        ("match: {namespace: 'a,b'}, role: x", "is no name"),
        ("match: {namespace: a}, deny: false", "does nothing"),
        ("match: {namespace: a}, deny: true, role: x", "stand alone"),
        (
            "match: {serviceAccount: a}, role: x",
            "needs a namespace or namespaceLabels",
        ),
        (
            "match: {podLabels: {a: b}}, metadata: ['*']",
            "needs a namespace",
        ),
        (
            "match: {namespaceLabels: {a: b}}, deny: true",
            "needs a namespace,",
        ),
        ("match: {namespace: '*'}, deny: true", "name the namespaces"),
        (
            "match: {namespaceLabels: {kubernetes.io/metadata.name: '*'}}, exempt: true",
            "name the namespaces",
        ),
        (
            "match: {namespace: '**', serviceAccount: a}, exempt: true",
            "name the namespaces",
        ),
        (
            "match: {namespace: '*', serviceAccount: a}, role: admin",
            "any tenant could choose",
        ),
        (
            "match: {namespace: 'a*'}, role: '{service-account}'",
            "add {namespace}",
        ),
        (
            "match: {namespace: 'a*'}, role: '{namespace}-{service-account}'",
            "one tenant could reach",
        ),
        (
            "match: {namespace: 'a*'}, allow: ['{namespace}-*']",
            "one tenant could reach",
        ),
        (
            "match: {namespace: 'a*'}, allow: ['*{namespace}']",
            "one tenant could reach",
        ),
        ("match: {namespace: a}, role: '{pod}'", "is none of"),
        ("match: {namespace: a}, role: 'a*'", "holds no *"),
        ("match: {namespace: a}, role: 'a b'", "is not a role name"),
        (
            "match: {namespace: a}, metadata: [user-data]",
            "goes in nodeSecrets",
        ),
        (
            "match: {namespace: a}, nodeSecrets: [keys]",
            "is none of user-data",
        ),
        (
            "match: {namespace: a}, session: {duration: 5m}",
            "from 15m to 12h",
        ),
        (
            "match: {namespace: a}, session: {tags: {Kubernetes-Namespace: b}}",
            "that key is",
        ),
        (
            "match: {namespace: a}, session: {policy: {}}",
            "needs a Statement",
        ),
        (
            "match: {namespace: a, podLabels: {a: b}}, session: {policy: {Statement: {}}}",
            "could shed this policy",
        ),
    ] {
        let error = AccessRules::parse(&format!("- {{name: bad, {rule}}}"))
            .err()
            .expect(rule)
            .to_string();
        assert!(
            error.starts_with("rules[0] (\"bad\"): ") && error.contains(why),
            "{rule}: {error}"
        );
    }
    let twice = "- {name: a, match: {namespace: a}, role: x}\n";
    for (text, why) in [
        ("", "one list"),
        ("image: {}", "no list under"),
        (&twice.repeat(2), "earlier rule"),
        (&twice.repeat(5001), "limit is 5000"),
    ] {
        assert!(
            AccessRules::parse(text)
                .err()
                .unwrap()
                .to_string()
                .contains(why),
            "{why}"
        );
    }
}

fn template() -> impl Strategy<Value = String> {
    let pieces = [
        "{namespace}",
        "{service-account}",
        "{namespace-label:team}",
        "*",
        "-",
        "a",
        "/",
        "_",
        ".",
        "-a/",
    ];
    prop::collection::vec(prop::sample::select(pieces.to_vec()), 1..6)
        .prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(14), failure_persistence: None, ..Config::default() })]

    /// Each tenant tries every account, and every text for each `*`, from names that are made to collide.
    #[test]
    fn no_accepted_template_gives_two_tenants_the_same_role(typed in template()) {
        let Ok(template) = RuleTemplate::parse(&typed) else { return Ok(()) };
        let mut owners = HashMap::new();
        let mut patterns = Vec::new();
        for namespace in ["a", "a-a", "aa", "a-a-a"] {
            for team in ["a", "a-a", "a.a", "a_a", "aa"] {
                for account in ["a", "a-a", "a.a", "aa"] {
                    let pod = Pod { namespace: namespace.into(), service_account: account.into(), ..Pod::default() };
                    let labels = NamespaceRules::new(Texts::new(), texts(&format!("team={team}")));
                    let pattern = template.fill(Facts::new(&pod, Some(&labels))).unwrap();
                    let tenant = (typed.contains("{namespace}").then_some(namespace), typed.contains("team").then_some(team));
                    owners.extend(["", "a", "-a", "a/a"].map(|text| (pattern.replace('*', text), tenant)));
                    patterns.push((Glob::new(&pattern), tenant));
                }
            }
        }
        for (role, owner) in &owners {
            let intruder = patterns.iter().find(|(pattern, tenant)| tenant != owner && pattern.matches(role));
            prop_assert!(intruder.is_none(), "{role} is of {owner:?} and of {intruder:?}");
        }
    }

    #[test]
    fn nothing_that_a_tenant_writes_gets_it_past_its_namespaces_rules(
        account in "app|cni|in|interceptor|[a-c.-]{1,5}",
        labels in "(app=collector |team=root )*",
        role in prop::option::of("(pay|root|preview|\\*|\\.\\.)(/[a-c*]{1,2}|/preview-1)?|second"),
        key in prop::option::of("target-role|container-roles|session-policy|policy-arns"),
    ) {
        let mut case = case(RULES, &format!("shop/{account}")).labels("team=pay").flags("--role-chaining --container-roles --session-policies");
        case.pod.labels = texts(&labels);
        for (key, value) in [(Some("role"), role.as_deref()), (key.as_deref(), Some("root/admin"))] {
            if let Some((key, value)) = key.zip(value) {
                case = case.annotate(key, value);
            }
        }
        for standing in case.policy.standings(case.facts()) {
            prop_assert_ne!(&standing.holding, &Holding::NodeRole);
            let role = standing.holding.role().map(|role| role.as_str().replace(BASE, ""));
            prop_assert!(role.as_ref().is_none_or(|role| role.starts_with("pay/")), "{role:?}");
        }
        prop_assert!(!case.may_read("user-data") && !case.may_read("meta-data/tags/instance"));
    }
}
