//! Checks the rules' roles against each other: no two tenants may come by the same one unawares.
//!
//! A role is a tenant's own if its template has a field, or spells out the name of the rule's one
//! namespace. Any other, such as `logs-reader` or `*`, is shared on purpose, unless another tenant
//! could reach it just by naming a service account.

use super::{
    AccessRule, RuleTemplate, TextPattern,
    overlap::{self, Overlap, Pattern, Tenant},
    template::Piece,
};
use crate::model::quote;

/// Templates that begin or end differently need no search. This many searches take about a second.
const MOST_SEARCHES: usize = 20_000;

/// Why rules cannot stand together.
#[derive(Debug, thiserror::Error)]
pub enum Clash {
    #[error(
        "{} and {} can give two tenants one role, such as {} to {} and to {}: \
         set each tenant's name off with a character that no name can hold, such as / or @",
        .claims[0], .claims[1], quote(.role), .tenants[0], .tenants[1]
    )]
    SameRole {
        claims: [String; 2],
        role: String,
        tenants: [String; 2],
    },
    #[error(
        "more than {MOST_SEARCHES} pairs of roles begin and end alike, which is too many to check against each other"
    )]
    TooMany,
}

/// One template by which a rule gives tenants roles of their own.
struct Claim<'a> {
    rule: &'a AccessRule,
    template: &'a RuleTemplate,
    /// What all of its roles begin with, after the account, and what they end with.
    start: String,
    end: String,
    /// Its text holds the name of the rule's one namespace.
    spells_namespace: bool,
    /// See [`fence`].
    fence: Option<String>,
}

/// Fails at the first pair that clashes.
pub fn check<'a>(rules: impl Iterator<Item = &'a AccessRule>) -> Result<(), Clash> {
    let mut claims: Vec<_> = rules.flat_map(Claim::all_of).collect();
    claims.sort_by(|left, right| left.start.cmp(&right.start));
    let mut searches = 0;
    for (place, first) in claims.iter().enumerate() {
        let later = claims[place + 1..]
            .iter()
            .take_while(|second| second.start.starts_with(&first.start));
        for second in later.filter(|second| first.may_clash_with(second)) {
            searches += 1;
            if searches > MOST_SEARCHES {
                return Err(Clash::TooMany);
            }
            check_pair([first, second])?;
        }
    }
    Ok(())
}

fn check_pair(claims: [&Claim; 2]) -> Result<(), Clash> {
    // The base is not known here, so an ARN may be in the account that a plain name gets.
    let are_arns = claims
        .iter()
        .all(|claim| claim.template.sample().contains(':'));
    for names in names_to_compare(claims) {
        let patterns = [0, 1].map(|side| claims[side].pattern(names[side].as_ref(), are_arns));
        let is_unawares = |overlap: &Overlap| {
            let [left, right] = &overlap.tenants;
            let is_one_tenant = names[0] == names[1] && left.name == right.name;
            !is_one_tenant
                && !(0..2).any(|side| {
                    claims[side].is_named_by(
                        claims[1 - side],
                        names[side].as_ref(),
                        &overlap.tenants[side],
                    )
                })
        };
        if let Some(Overlap { role, tenants }) = overlap::find(patterns.each_ref(), is_unawares) {
            return Err(Clash::SameRole {
                claims: claims.map(Claim::title),
                tenants: [0, 1].map(|side| tenant_title(names[side].as_ref(), &tenants[side].name)),
                role,
            });
        }
    }
    Ok(())
}

/// The fields by which two pods are known to be of different tenants.
fn names_to_compare(claims: [&Claim; 2]) -> Vec<[Option<Piece>; 2]> {
    let [left, right] = claims;
    let alike = |field: Piece| [Some(field.clone()), Some(field)];
    let in_both: Vec<_> = left
        .tenant_fields()
        .filter(|field| right.tenant_fields().any(|other| other == *field))
        .collect();
    let by_label = left
        .tenant_fields()
        .chain(right.tenant_fields())
        .chain(left.matched_labels());
    let mut by_label = by_label.filter(|field| claims.iter().all(|claim| claim.knows(field)));
    if !in_both.is_empty() {
        in_both.into_iter().map(alike).collect()
    } else if let Some(field) = by_label.next() {
        vec![alike(field)]
    } else {
        vec![claims.map(|claim| claim.tenant_fields().next())]
    }
}

fn tenant_title(field: Option<&Piece>, name: &str) -> String {
    match field {
        Some(Piece::NamespaceLabel(key)) => format!("a namespace labelled {key}={name}"),
        _ => format!("the namespace {name}"),
    }
}

/// The fixed text before `{namespace}`, if nothing or a separator follows that, as in `team/{namespace}/*`.
/// Templates with the same fence give a role only to the namespace that it names, so they need no search.
fn fence(template: &RuleTemplate) -> Option<String> {
    let (before, after) = match template.pieces() {
        [Piece::Namespace, after @ ..] => ("", after),
        [Piece::Text(before), Piece::Namespace, after @ ..] => (before.as_str(), after),
        _ => return None,
    };
    let is_set_off = match after.first() {
        None => true,
        Some(Piece::Text(text)) => text.starts_with(['/', '@']),
        Some(_) => false,
    };
    is_set_off.then(|| before.into())
}

fn text_of(template: &RuleTemplate) -> String {
    let pieces = template.without_account();
    pieces.iter().map(Piece::to_string).collect()
}

/// Whether `name` stands in `text` as whole words.
fn spells_out(text: &str, name: &str) -> bool {
    let words = text
        .to_lowercase()
        .replace(|mark: char| !mark.is_alphanumeric(), "-");
    format!("-{words}-").contains(&format!("-{name}-"))
}

impl<'a> Claim<'a> {
    fn all_of(rule: &'a AccessRule) -> impl Iterator<Item = Self> {
        let claim = move |template| {
            let mut claim = Self {
                rule,
                template,
                start: String::new(),
                end: String::new(),
                fence: fence(template),
                spells_namespace: rule
                    .selector
                    .one_namespace()
                    .is_some_and(|name| spells_out(&text_of(template), name)),
            };
            (claim.start, claim.end) = claim.pattern(None, false).fixed_ends();
            claim
        };
        rule.role
            .iter()
            .chain(&rule.allow)
            .map(claim)
            .filter(|claim| {
                claim.is_tenants_own()
                    || claim.is_one_role() && rule.selector.one_namespace().is_some()
            })
    }

    fn has_field(&self) -> bool {
        self.template.names_tenant() || self.template.names_account()
    }

    fn is_tenants_own(&self) -> bool {
        self.has_field() || self.spells_namespace
    }

    /// Whether its tenant chooses among roles whose names do not say whose they are.
    fn is_anonymous_choice(&self) -> bool {
        self.template.names_account()
            && self.form_of(&Piece::ServiceAccount).contains('*')
            && !self.template.names_tenant()
            && !self.spells_namespace
    }

    fn is_one_role(&self) -> bool {
        !self.has_field() && !self.template.is_pattern()
    }

    fn may_clash_with(&self, other: &Self) -> bool {
        if self.fence.is_some() && self.fence == other.fence {
            return false;
        }
        let counts_against =
            |claim: &Self, other: &Self| claim.is_tenants_own() || other.is_anonymous_choice();
        if !counts_against(self, other) || !counts_against(other, self) {
            return false;
        }
        let namespaces = [self, other].map(|claim| claim.rule.selector.one_namespace());
        let is_one_tenant = namespaces[0].is_some() && namespaces[0] == namespaces[1];
        let is_written_twice =
            !self.has_field() && self.template.pieces() == other.template.pieces();
        let ends_alike = self.end.ends_with(&other.end) || other.end.ends_with(&self.end);
        ends_alike && !is_one_tenant && !is_written_twice
    }

    /// Whether the administrator wrote this tenant's whole name into the `other` rule: as a
    /// label's value, which only administrators set, or in the name of one role.
    fn is_named_by(&self, other: &Self, field: Option<&Piece>, tenant: &Tenant) -> bool {
        let is_open = field.is_some_and(|field| self.form_of(field).contains('*'));
        let is_label = matches!(field, Some(Piece::NamespaceLabel(_)));
        // In `shop-admin`, the administrator meant the namespace `shop`, and not one of that whole name.
        let owner = other.rule.selector.one_namespace();
        let is_lookalike = owner.is_some_and(|owner| spells_out(&tenant.name, owner));
        is_open && !tenant.is_unforeseen && (is_label || other.is_one_role() && !is_lookalike)
    }

    /// Those in its template, and the namespace if its rule has just one.
    fn tenant_fields(&self) -> impl Iterator<Item = Piece> {
        let in_template = self
            .template
            .pieces()
            .iter()
            .filter(|piece| piece.names_tenant());
        in_template
            .cloned()
            .chain(self.rule.selector.one_namespace().map(|_| Piece::Namespace))
    }

    fn matched_labels(&self) -> impl Iterator<Item = Piece> {
        let labels = self.rule.selector.namespace_labels.iter();
        labels.map(|(key, _)| Piece::NamespaceLabel(key.clone()))
    }

    /// Whether the role, or else the rule, tells this field's value.
    fn knows(&self, field: &Piece) -> bool {
        self.template.pieces().contains(field) || !self.form_of(field).contains('*')
    }

    /// The glob that the rule's `match` holds a field to.
    fn form_of(&self, field: &Piece) -> String {
        let selector = &self.rule.selector;
        let matched = match field {
            Piece::Namespace => selector.namespace.as_ref(),
            Piece::ServiceAccount => selector.service_account.as_ref(),
            Piece::NamespaceLabel(wanted) => {
                let mut labels = selector.namespace_labels.iter();
                labels
                    .find(|(key, _)| key == wanted)
                    .map(|(_, value)| value)
            }
            Piece::Text(_) | Piece::Star => None,
        };
        matched.map_or("*".into(), TextPattern::text)
    }

    fn pattern(&self, name: Option<&Piece>, with_account: bool) -> Pattern {
        let pieces = if with_account {
            self.template.pieces().to_vec()
        } else {
            self.template.without_account()
        };
        Pattern::new(&pieces, name, |field| self.form_of(field))
    }

    fn title(&self) -> String {
        format!("{} ({})", self.rule.name, quote(&self.template.to_string()))
    }
}
