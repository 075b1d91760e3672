//! How a session shows in CloudTrail and to IAM conditions: its name, tags and source identity.

use std::{collections::BTreeMap, ops::RangeInclusive, str::FromStr, time::Duration};

use super::keys::SESSION_NAME;
use crate::model::{Pod, RoleArn, Texts, is_name_character};

/// STS's limits.
const LONGEST_NAME: usize = 64;
const LONGEST_TAG: usize = 256;
/// Enough that a tenant cannot find a name which ends as another's does.
const HASH_DIGITS: usize = 16;

/// The administrator's settings for every session.
#[derive(Clone)]
pub struct Sessions {
    pub duration: Duration,
    pub name: Template,
    /// For a pod that has a `session-name` annotation. Without it, the annotation is ignored.
    pub annotated_name: Option<Template>,
    /// Cut a name that is too long to this length, instead of ending it in a hash.
    pub cut_to: Option<usize>,
    pub source_identity: Option<Template>,
    pub tags: Vec<Tag>,
    pub cluster: String,
}

/// The keys are those of EKS Pod Identity, so that its ABAC policies carry over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Tag {
    Cluster,
    Namespace,
    ServiceAccount,
    PodName,
    PodUid,
}

impl Tag {
    /// As STS gets it.
    pub fn key(self) -> &'static str {
        match self {
            Self::Cluster => "eks-cluster-name",
            Self::Namespace => "kubernetes-namespace",
            Self::ServiceAccount => "kubernetes-service-account",
            Self::PodName => "kubernetes-pod-name",
            Self::PodUid => "kubernetes-pod-uid",
        }
    }
}

impl Sessions {
    /// STS's limits.
    pub const DURATIONS: RangeInclusive<Duration> =
        Duration::from_mins(15)..=Duration::from_hours(12);

    /// Always one that STS accepts.
    pub fn name(&self, pod: &Pod, role: &RoleArn) -> String {
        let annotated = pod
            .annotations
            .get(SESSION_NAME)
            .is_some_and(|name| !name.trim().is_empty());
        let template = self
            .annotated_name
            .as_ref()
            .filter(|_| annotated)
            .unwrap_or(&self.name);
        fit(template.render(self, pod, role), self.cut_to)
    }

    /// `None` unless a template is set.
    pub fn source_identity(&self, pod: &Pod, role: &RoleArn) -> Option<String> {
        self.source_identity
            .as_ref()
            .map(|template| fit(template.render(self, pod, role), None))
    }

    /// No annotation takes part, so a pod cannot forge one.
    pub fn tags(&self, pod: &Pod, of_rules: &Texts) -> BTreeMap<String, String> {
        let value = |tag: Tag| match tag {
            Tag::Cluster => &self.cluster,
            Tag::Namespace => &pod.namespace,
            Tag::ServiceAccount => &pod.service_account,
            Tag::PodName => &pod.name,
            Tag::PodUid => &pod.uid,
        };
        let own = self.tags.iter().map(|&tag| (tag.key(), value(tag)));
        let all = own.chain(of_rules.iter().map(|(key, value)| (key.as_str(), value)));
        all.map(|(key, value)| (key.into(), value.chars().take(LONGEST_TAG).collect()))
            .collect()
    }
}

/// Makes any text a valid session name. Two long names stay different.
fn fit(text: String, cut_to: Option<usize>) -> String {
    let name: String = text
        .chars()
        .map(|character| {
            if is_name_character(character) {
                character
            } else {
                '-'
            }
        })
        .collect();
    match cut_to {
        _ if name.len() <= LONGEST_NAME => format!("{name:-<2}"),
        Some(length) => name[..length].into(),
        None => {
            format!(
                "{}={}",
                &name[..LONGEST_NAME - HASH_DIGITS - 1],
                &digest(text.as_bytes())[..HASH_DIGITS]
            )
        }
    }
}

/// 128 bits of SHA-256, in hex. Agents and servers of all releases must agree on it.
pub fn digest(bytes: &[u8]) -> String {
    hex::encode(&ring::digest::digest(&ring::digest::SHA256, bytes).as_ref()[..16])
}

/// Text with `{fields}`.
#[derive(Clone, Debug)]
pub struct Template(String);

const FIELDS: [&str; 9] = [
    "namespace",
    "service-account",
    "pod",
    "uid",
    "node",
    "cluster",
    "role",
    "hash",
    "annotation",
];

impl Template {
    /// Whether it has `{field}`.
    pub fn uses(&self, field: &str) -> bool {
        self.0.contains(&format!("{{{field}}}"))
    }

    /// The pieces alternate: text, field, text.
    fn pieces(&self) -> impl Iterator<Item = (bool, &str)> {
        self.0
            .split(['{', '}'])
            .enumerate()
            .map(|(index, piece)| (index % 2 == 1, piece))
    }

    fn render(&self, sessions: &Sessions, pod: &Pod, role: &RoleArn) -> String {
        let hash = digest(format!("{}/{}", pod.namespace, pod.service_account).as_bytes());
        let annotation = pod
            .annotations
            .get(SESSION_NAME)
            .map_or("", |name| name.trim());
        let values: [&str; FIELDS.len()] = [
            &pod.namespace,
            &pod.service_account,
            &pod.name,
            &pod.uid,
            &pod.node,
            &sessions.cluster,
            role.name(),
            &hash[..8],
            annotation,
        ];
        let value = |field| {
            FIELDS
                .iter()
                .position(|&known| known == field)
                .map_or("", |index| values[index])
        };
        self.pieces()
            .map(|(is_field, piece)| if is_field { value(piece) } else { piece })
            .collect()
    }
}

/// What is wrong with the text of a template.
#[derive(Debug, thiserror::Error)]
pub enum InvalidTemplate {
    #[error("it is empty, or its braces do not pair up")]
    Malformed,
    #[error("{{{0}}} is none of {{{fields}}}", fields = FIELDS.join("}, {"))]
    UnknownField(String),
}

impl FromStr for Template {
    type Err = InvalidTemplate;

    fn from_str(text: &str) -> Result<Self, InvalidTemplate> {
        let braces: String = text.matches(['{', '}']).collect();
        if text.is_empty() || !braces.replace("{}", "").is_empty() {
            return Err(InvalidTemplate::Malformed);
        }
        let template = Self(text.into());
        if let Some((_, field)) = template
            .pieces()
            .find(|(is_field, piece)| *is_field && !FIELDS.contains(piece))
        {
            return Err(InvalidTemplate::UnknownField(field.into()));
        }
        Ok(template)
    }
}
