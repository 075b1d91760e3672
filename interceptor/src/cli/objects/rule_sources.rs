//! A release's ConfigMaps of access rules, in a cluster or among manifests.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use kube::core::{Request, params::ListParams};
use serde::Deserialize;
use serde_json::Value;

use super::{namespace_of, of_kind, title};
use crate::{
    cli::{output, release::Release},
    cluster::{config_map::RawData, describe},
    model::Texts,
    policy::{Edition, RuleSource, RulesConfigMap, RulesInForce, SourceRules},
};

/// It marks the chart's, in every release.
const COMPONENT: &str = "app.kubernetes.io/component";

/// Each source's data, with its version.
#[derive(Clone)]
pub struct RuleSources {
    pub chart: RulesConfigMap,
    texts: BTreeMap<RuleSource, (Texts, u64)>,
    /// Whether the chart's ConfigMap was found.
    pub has_charts: bool,
}

impl RuleSources {
    /// Only those beside its agents count, since anyone could put the label on a ConfigMap elsewhere.
    pub async fn of(client: &kube::Client, release: &Release) -> Result<Self> {
        let chart = &release.rules;
        let path = format!("/api/v1/namespaces/{}/configmaps", chart.namespace);
        let mut objects = Vec::new();
        for selector in [chart.selector(), format!("{COMPONENT}=rules")] {
            let request = Request::new(&path).list(&ListParams::default().labels(&selector))?;
            let list = client.request::<Value>(request).await.map_err(describe);
            let mut list = list.context("reading the access rules")?;
            objects.extend(serde_json::from_value::<Vec<Value>>(list["items"].take())?);
        }
        Ok(Self::of_config_maps(
            chart.clone(),
            objects.iter(),
            release.follows_other_sources,
        ))
    }

    /// Without a `release`, the ConfigMaps themselves say whose they are.
    pub fn among(objects: &[Value], release: Option<&Release>) -> Self {
        let config_maps = || of_kind(objects, "ConfigMap");
        let of_chart = |object: &Value| {
            let is_charts = object["metadata"]["labels"][COMPONENT] == "rules";
            let name = object["metadata"]["name"].as_str().filter(|_| is_charts)?;
            Some(RulesConfigMap {
                namespace: namespace_of(object),
                name: name.into(),
            })
        };
        let of_other = |object: &Value| {
            let release = object["metadata"]["labels"][RulesConfigMap::LABEL].as_str()?;
            Some(RulesConfigMap::of_release(&namespace_of(object), release))
        };
        let chart = release
            .map(|release| release.rules.clone())
            .or_else(|| config_maps().find_map(of_chart))
            .or_else(|| config_maps().find_map(of_other))
            .unwrap_or_else(|| RulesConfigMap::of_release("kube-system", "interceptor"));
        for astray in
            config_maps().filter(|object| of_other(object).is_some_and(|whose| whose != chart))
        {
            output::warning(&format!(
                "the rules in {}/{} do not count: they are not in the namespace of the release {}/{}, with its name in their label",
                namespace_of(astray),
                title(astray),
                chart.namespace,
                chart.release()
            ));
        }
        let with_others = release.is_none_or(|release| release.follows_other_sources);
        Self::of_config_maps(chart, config_maps(), with_others)
    }

    fn of_config_maps<'a>(
        chart: RulesConfigMap,
        all: impl Iterator<Item = &'a Value>,
        with_others: bool,
    ) -> Self {
        let text_of = |object: &Value| {
            let metadata = &object["metadata"];
            let source = chart.source_called(metadata["name"].as_str()?);
            let is_other =
                with_others && metadata["labels"][RulesConfigMap::LABEL] == chart.release();
            let counts = namespace_of(object) == chart.namespace
                && (source == RuleSource::Chart || is_other);
            let data = RawData::deserialize(object).map(RawData::into_texts);
            let version = metadata["resourceVersion"]
                .as_str()
                .and_then(|text| text.parse().ok());
            counts.then(|| {
                (
                    source,
                    (data.unwrap_or_default(), version.unwrap_or_default()),
                )
            })
        };
        let mut texts: BTreeMap<_, _> = all.filter_map(text_of).collect();
        let has_charts = texts.contains_key(&RuleSource::Chart);
        texts
            .entry(RuleSource::Chart)
            .or_insert((data_of("[]".into()), 0));
        Self {
            chart,
            texts,
            has_charts,
        }
    }

    /// The same, after the chart's rules have been edited to this `text`.
    #[must_use]
    pub fn with_charts(mut self, text: String) -> Self {
        self.texts
            .insert(RuleSource::Chart, (data_of(text), u64::MAX));
        self
    }

    /// The same, for daemons that follow no other source.
    #[must_use]
    pub fn only_charts(mut self) -> Self {
        self.texts.retain(|source, _| *source == RuleSource::Chart);
        self
    }

    /// What an agent that has the rules `before` would make of them, and why it would refuse any.
    pub fn applied_to(&self, before: &RulesInForce) -> (RulesInForce, Vec<anyhow::Error>) {
        let editions: Vec<_> = (self.texts.iter())
            .map(|(source, (data, version))| Edition {
                source: source.clone(),
                data,
                version: *version,
            })
            .collect();
        let mut after = RulesInForce::none().clone();
        let mut faults = Vec::new();
        for (edition, verdict) in editions.iter().zip(before.judge(&editions)) {
            let rules = match verdict {
                Ok(usable) => SourceRules::of(usable, edition.version),
                Err(why) => {
                    let name = self.chart.name_of(&edition.source);
                    faults.push(
                        anyhow::Error::new(why)
                            .context(format!("reading the rules in the ConfigMap {name}")),
                    );
                    // Manifests have no versions, and these are newer than any usable rules.
                    let newest = Edition {
                        version: u64::MAX,
                        ..edition.clone()
                    };
                    newest.denials()
                }
            };
            after
                .sources
                .entry(edition.source.clone())
                .or_default()
                .merge(rules);
        }
        (after, faults)
    }
}

fn data_of(rules: String) -> Texts {
    [(RulesConfigMap::KEY.into(), rules)].into()
}
