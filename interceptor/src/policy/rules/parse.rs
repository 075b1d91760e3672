//! Reads the named rules, and refuses any that a tenant could steer.
//!
//! They are taken whole or not at all. Only a denial can also be read alone, by `salvage`.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use serde::Deserialize;
use serde_json::Value;

use super::{
    AccessRule, AccessRules, RuleName, RuleSource, RuleTemplate, Selector, SessionRule,
    TextPattern,
    clashes::{self, Clash},
};
use crate::{
    model::{Base, Narrowing, RoleArn, Texts, is_label_key, is_object_name, quote},
    policy::{AllowList, NodeSecret, Sessions, Tag, annotation},
    support::yaml::{self, DuplicateKeyPolicy},
};

/// What a ConfigMap holds.
const LARGEST_TEXT: usize = 1024 * 1024;
/// About as many as fit in that.
const MOST_RULES: usize = 5000;
/// Room for a namespace's name and an account's.
const LONGEST_NAME: usize = 330;
/// STS's limits.
const LONGEST_TAG_KEY: usize = 128;
const LONGEST_TAG: usize = 256;

/// Why rules cannot be used. It names the rule and the field.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct InvalidRules(pub(super) anyhow::Error);

impl From<Clash> for InvalidRules {
    fn from(clash: Clash) -> Self {
        Self(clash.into())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a rule")]
struct Written {
    name: String,
    r#match: WrittenMatch,
    #[serde(default)]
    deny: bool,
    #[serde(default)]
    exempt: bool,
    role: Option<String>,
    #[serde(default)]
    allow: Vec<String>,
    #[serde(default)]
    metadata: Vec<String>,
    #[serde(default)]
    node_secrets: Vec<String>,
    session: Option<WrittenSession>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a map")]
struct WrittenMatch {
    namespace: Option<String>,
    namespace_labels: Option<Texts>,
    service_account: Option<String>,
    pod_labels: Option<Texts>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a map")]
struct WrittenSession {
    duration: Option<String>,
    #[serde(default)]
    tags: BTreeMap<String, String>,
    transitive_tags: Option<Vec<String>>,
    /// An object, or its JSON.
    policy: Option<Value>,
    policy_arns: Option<Vec<String>>,
}

impl AccessRules {
    /// From a list of rules, by itself or under `rules`.
    pub fn parse(text: &str) -> Result<Self, InvalidRules> {
        Self::parse_from(&RuleSource::Chart, text)
    }

    /// The same for any source, whose name then goes before each rule's.
    pub fn parse_from(source: &RuleSource, text: &str) -> Result<Self, InvalidRules> {
        let rules = all(source, text).map_err(InvalidRules)?;
        Ok(Self::new(text.into(), rules))
    }
}

fn list(text: &str) -> Result<Vec<Value>> {
    ensure!(
        text.len() <= LARGEST_TEXT,
        "they are larger than {LARGEST_TEXT} bytes"
    );
    let mut documents = yaml::documents(text, DuplicateKeyPolicy::Error)?;
    ensure!(
        documents.len() <= 1,
        "there must be one list of rules: take out each `---` between them"
    );
    list_in(documents.pop().unwrap_or_default())
}

/// The rules as they are written: the document itself, or what it has under `rules`.
pub(super) fn list_in(document: Value) -> Result<Vec<Value>> {
    match document {
        Value::Array(list) => Ok(list),
        Value::Object(mut file) => match file.remove("rules") {
            Some(Value::Null) => Ok(Vec::new()),
            Some(Value::Array(list)) => Ok(list),
            _ => bail!("there is no list under `rules`"),
        },
        _ => bail!("there must be one list of rules; for none, write `rules: []`"),
    }
}

fn all(source: &RuleSource, text: &str) -> Result<Vec<AccessRule>> {
    let written = list(text)?;
    ensure!(
        written.len() <= MOST_RULES,
        "there are {} rules, and the limit is {MOST_RULES}",
        written.len()
    );
    let mut names = HashSet::new();
    let read = |(index, written): (usize, Value)| {
        let name = written["name"]
            .as_str()
            .map(|name| format!(" ({})", quote(name)));
        let place = format!("rules[{index}]{}", name.unwrap_or_default());
        let rule = rule(source, &written).context(place.clone())?;
        ensure!(
            names.insert(rule.name.to_string()),
            "{place}: an earlier rule has that name"
        );
        Ok(rule)
    };
    let rules: Vec<_> = written
        .into_iter()
        .enumerate()
        .map(read)
        .collect::<Result<_>>()?;
    clashes::check(rules.iter())?;
    Ok(rules)
}

/// One item of such a list.
pub(super) fn rule(source: &RuleSource, value: &Value) -> Result<AccessRule> {
    if let Some(key) = key_without_value(value) {
        bail!("{} has no value: give it one, or leave it out", quote(key));
    }
    let written: Written = serde_path_to_error::deserialize(value)?;
    let is_name_character =
        |character: char| character.is_ascii_alphanumeric() || "-._".contains(character);
    let is_name = (1..=LONGEST_NAME).contains(&written.name.len())
        && written.name.chars().all(is_name_character);
    ensure!(is_name, "name: use letters, digits and -._");

    let selector = selector(&written.r#match).context("match")?;
    let role = written
        .role
        .as_deref()
        .map(|role| role_template(role, &selector).context("role"))
        .transpose()?;
    ensure!(
        !role.as_ref().is_some_and(RuleTemplate::is_pattern),
        "role: it names one role, so it holds no *"
    );
    let allow = written
        .allow
        .iter()
        .map(|pattern| role_template(pattern, &selector));
    let rule = AccessRule {
        is_last_resort: false,
        name: RuleName::Named(source.qualify(&written.name)),
        deny: written.deny,
        exempt: written.exempt,
        role,
        allow: allow.collect::<Result<_>>().context("allow")?,
        metadata: metadata(&written)?,
        session: written
            .session
            .as_ref()
            .map(session)
            .transpose()
            .context("session")?
            .unwrap_or_default(),
        selector,
    };
    check_effects(&rule, written.session.is_some())?;
    check_binding(&rule, &written.r#match)?;
    Ok(rule)
}

/// It would be read as if it were not there, which in `match` means "all".
fn key_without_value(value: &Value) -> Option<&str> {
    value
        .as_object()?
        .iter()
        .find_map(|(key, inner)| match inner {
            Value::Null => Some(key.as_str()),
            _ => key_without_value(inner),
        })
}

fn selector(written: &WrittenMatch) -> Result<Selector> {
    let name = |field: &str, typed: &Option<String>| {
        let Some(typed) = typed.as_deref().map(str::trim) else {
            return Ok(None);
        };
        ensure!(
            is_object_name(&typed.replace('*', "x")),
            "{field}: {} is no name, with or without a *",
            quote(typed)
        );
        Ok(Some(TextPattern::typed(typed)))
    };
    let labels = |field: &str, typed: &Option<Texts>| {
        ensure!(
            !typed.as_ref().is_some_and(Texts::is_empty),
            "{field} is empty, which would mean all"
        );
        let label = |(key, value): (&String, &String)| {
            let is_value =
                value.is_empty() || !value.contains('/') && is_label_key(&value.replace('*', "x"));
            ensure!(
                is_label_key(key) && is_value,
                "{field}: no label can be {}: {}",
                quote(key),
                quote(value)
            );
            Ok((key.clone(), TextPattern::typed(value)))
        };
        typed.iter().flatten().map(label).collect::<Result<_>>()
    };
    Ok(Selector {
        namespace: name("namespace", &written.namespace)?,
        namespace_labels: labels("namespaceLabels", &written.namespace_labels)?,
        service_account: name("serviceAccount", &written.service_account)?,
        pod_labels: labels("podLabels", &written.pod_labels)?,
        ..Selector::default()
    })
}

fn role_template(typed: &str, selector: &Selector) -> Result<RuleTemplate> {
    let typed = typed.trim();
    let template = RuleTemplate::parse(typed).with_context(|| quote(typed))?;
    ensure!(
        selector.one_namespace().is_some() || template.names_tenant() || !template.names_account(),
        "{}: any tenant can make an account of another's name, so add {{namespace}}",
        quote(typed)
    );
    let is_for_one_account = matches!(selector.service_account, Some(TextPattern::Exact(_)));
    ensure!(
        is_for_one_account || !template.is_tenants_choice(),
        "{}: a tenant could have any role, such as admin, by making an account of that name, so put {{namespace}}/ before it",
        quote(typed)
    );
    // A field or a `*` may stand for the account, so only the other ARNs can be checked here.
    let sample = template.sample();
    if !sample.to_lowercase().starts_with("arn:") || sample == typed {
        RoleArn::resolve(&sample, Some(&Base::unknown_account()))?;
    }
    Ok(template)
}

fn metadata(written: &Written) -> Result<Option<AllowList>> {
    let secret = |typed: &String| {
        NodeSecret::from_str(typed.trim(), false).map_err(|_| {
            anyhow!("nodeSecrets: {} is none of user-data, identity-signatures, identity-credentials and managed-ssh-keys", quote(typed))
        })
    };
    for glob in &written.metadata {
        let item = glob.trim().trim_matches('/');
        let can_match = ["*", "meta-data", "dynamic"]
            .iter()
            .any(|start| item.starts_with(start));
        ensure!(
            can_match,
            "metadata: {} must begin with meta-data/ or dynamic/; a secret goes in nodeSecrets",
            quote(glob)
        );
    }
    let secrets: Vec<_> = written
        .node_secrets
        .iter()
        .map(secret)
        .collect::<Result<_>>()?;
    let opens_something = !written.metadata.is_empty() || !secrets.is_empty();
    Ok(opens_something.then(|| AllowList::of(&written.metadata, secrets)))
}

fn session(written: &WrittenSession) -> Result<SessionRule> {
    let duration = |typed: &String| {
        let duration = humantime::parse_duration(typed.trim())?;
        ensure!(
            Sessions::DURATIONS.contains(&duration),
            "it must be from 15m to 12h"
        );
        Ok::<Duration, anyhow::Error>(duration)
    };
    let tags = written.tags.iter().map(|(key, value)| {
        Ok((
            key.clone(),
            tag(key, value).with_context(|| format!("tags: {}", quote(key)))?,
        ))
    });
    let session = SessionRule {
        duration: written
            .duration
            .as_ref()
            .map(duration)
            .transpose()
            .context("duration")?,
        tags: tags.collect::<Result<_>>()?,
        transitive_tags: written.transitive_tags.clone(),
        narrowing: narrowing(written)?,
    };
    let sets_something = session.duration.is_some()
        || !session.tags.is_empty()
        || session.transitive_tags.is_some()
        || session.narrowing.is_some();
    ensure!(sets_something, "it is empty");
    Ok(session)
}

fn tag(key: &str, value: &str) -> Result<RuleTemplate> {
    let is_tag_text = |text: &str, longest| {
        text.len() <= longest
            && text.chars().all(|character| {
                character.is_ascii_alphanumeric() || " _.:/=+-@".contains(character)
            })
    };
    let lower = key.to_lowercase();
    let is_reserved =
        lower.starts_with("aws:") || Tag::value_variants().iter().any(|tag| tag.key() == lower);
    ensure!(
        !is_reserved,
        "that key is AWS's, or one of the chart value session.tags"
    );
    let template = RuleTemplate::parse(value)?;
    ensure!(
        !key.is_empty()
            && is_tag_text(key, LONGEST_TAG_KEY)
            && is_tag_text(&template.sample(), LONGEST_TAG)
            && !template.is_pattern(),
        "a key has up to {LONGEST_TAG_KEY}, and a value up to {LONGEST_TAG}, letters, digits, spaces and _.:/=+-@"
    );
    Ok(template)
}

fn narrowing(written: &WrittenSession) -> Result<Option<Narrowing>> {
    if written.policy.is_none() && written.policy_arns.is_none() {
        return Ok(None);
    }
    let document = |policy: &Value| {
        annotation::policy_document(
            &policy
                .as_str()
                .map_or_else(|| policy.to_string(), Into::into),
        )
    };
    let policy = written
        .policy
        .as_ref()
        .map(document)
        .transpose()
        .context("policy")?;
    let arns = written
        .policy_arns
        .as_ref()
        .map(|arns| annotation::policy_arns(&serde_json::json!(arns).to_string()));
    let arns = arns.transpose().context("policyArns")?.unwrap_or_default();
    Ok(Some(annotation::narrowing(policy, arns)?))
}

fn check_effects(rule: &AccessRule, has_session: bool) -> Result<()> {
    let gives_more =
        rule.role.is_some() || !rule.allow.is_empty() || rule.metadata.is_some() || has_session;
    match [rule.deny, rule.exempt, gives_more]
        .into_iter()
        .filter(|&does| does)
        .count()
    {
        0 => bail!(
            "it does nothing: give it one of role, allow, metadata, nodeSecrets, session, exempt and deny"
        ),
        1 => Ok(()),
        _ => bail!("deny and exempt each leave nothing else to say, so they stand alone"),
    }
}

/// A tenant chooses its pods' labels and its accounts' names, but not its namespace.
fn check_binding(rule: &AccessRule, written: &WrittenMatch) -> Result<()> {
    /// Kubernetes puts it on every namespace.
    const NAME_LABEL: &str = "kubernetes.io/metadata.name";
    ensure!(
        written.namespace.is_some() || !rule.deny,
        "match needs a namespace, so that a change of labels cannot lift or spread a denial"
    );
    ensure!(
        written.namespace.is_some() || written.namespace_labels.is_some(),
        "match needs a namespace or namespaceLabels, since any tenant can choose an account's name and a pod's labels"
    );

    let selector = &rule.selector;
    let has_any_name = selector
        .namespace
        .as_ref()
        .is_none_or(TextPattern::matches_anything);
    let mut labels = selector.namespace_labels.iter();
    // A label with any value is one that every team's namespace may have.
    let is_for_every_tenant =
        has_any_name && labels.clone().all(|(_, value)| value.matches_anything());
    let is_everywhere = is_for_every_tenant && labels.all(|(key, _)| key == NAME_LABEL);
    let is_shared =
        rule.metadata.is_some() || rule.templates().any(|template| !template.names_tenant());
    ensure!(
        !(is_everywhere && rule.deny),
        "match: name the namespaces, since * is all of them"
    );
    ensure!(
        !(is_for_every_tenant && rule.exempt),
        "match: any tenant, such as one with an account of that name, would have the node's role, so name the namespaces or a label's value"
    );
    ensure!(
        !(is_for_every_tenant && is_shared && selector.is_steerable()),
        "match: under *, any tenant could choose that account or label, so name the namespaces or a label's value"
    );
    let gives_role = rule.role.is_some() || !rule.allow.is_empty();
    ensure!(
        rule.session.narrowing.is_none() || gives_role || !rule.selector.is_steerable(),
        "a pod could shed this policy by another account or label: match only namespaces, or give the role in the same rule"
    );
    Ok(())
}
