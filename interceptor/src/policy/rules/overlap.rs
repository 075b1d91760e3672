//! Finds a role that fits two patterns, under two different names.
//!
//! Both patterns are read side by side, a character at a time, shortest role first. Each has one
//! marked part, its tenant's name, and the search keeps what each has read into that.

use std::collections::{HashMap, VecDeque};

use super::template::Piece;

/// What a wildcard is tried with. Two letters can make any two names differ.
const FILLERS: [char; 2] = ['a', 'b'];

/// One step of a pattern.
#[derive(Clone)]
enum Step {
    Character(char),
    /// Any number of the characters that this piece can hold.
    Wildcard(Piece),
    /// A field's value begins or ends. Kubernetes wants a letter or a digit at both ends.
    Begin,
    End,
}

/// The roles that a template can give, in lower case, since case makes no difference to IAM.
#[derive(Default)]
pub struct Pattern {
    steps: Vec<Step>,
    /// The steps that spell its tenant's name.
    name_steps: std::ops::Range<usize>,
    /// That name, if the rule fixes it and the role does not show it.
    hidden_name: String,
}

impl Pattern {
    /// `form_of` gives the glob that a field's value must fit. The tenant's name is that of `name`.
    pub fn new(pieces: &[Piece], name: Option<&Piece>, form_of: impl Fn(&Piece) -> String) -> Self {
        let mut pattern = Self::default();
        for piece in pieces {
            let first = pattern.steps.len();
            match piece {
                Piece::Text(text) => pattern
                    .steps
                    .extend(text.to_lowercase().chars().map(Step::Character)),
                Piece::Star => pattern.steps.push(Step::Wildcard(Piece::Star)),
                field => pattern.add_field(field, &form_of(field)),
            }
            if Some(piece) == name && pattern.name_steps.is_empty() {
                pattern.name_steps = first..pattern.steps.len();
            }
        }
        if let Some(name) = name.filter(|_| pattern.name_steps.is_empty()) {
            pattern.hidden_name = form_of(name).to_lowercase();
        }
        pattern
    }

    fn add_field(&mut self, field: &Piece, form: &str) {
        let step = |character| match character {
            '*' => Step::Wildcard(field.clone()),
            _ => Step::Character(character),
        };
        self.steps.push(Step::Begin);
        self.steps.extend(form.to_lowercase().chars().map(step));
        self.steps.push(Step::End);
    }

    /// The text that all of its roles begin with, and the text that all end with.
    pub fn fixed_ends(&self) -> (String, String) {
        fn fixed<'a>(steps: impl Iterator<Item = &'a Step>) -> Vec<char> {
            let steps = steps.take_while(|step| !matches!(step, Step::Wildcard(_)));
            steps.filter_map(Step::character).collect()
        }
        let end = fixed(self.steps.iter().rev());
        (
            String::from_iter(fixed(self.steps.iter())),
            end.into_iter().rev().collect(),
        )
    }
}

impl Step {
    fn character(&self) -> Option<char> {
        match self {
            Self::Character(character) => Some(*character),
            _ => None,
        }
    }
}

/// A role that fits both patterns.
#[derive(Clone, Default)]
pub struct Overlap {
    pub role: String,
    pub tenants: [Tenant; 2],
}

/// Who gets that role by one of the patterns.
#[derive(Clone, Default)]
pub struct Tenant {
    /// Empty if its pattern has none.
    pub name: String,
    /// A wildcard of the other pattern had a part in that name. Otherwise the other spells it out.
    pub is_unforeseen: bool,
    place: usize,
    /// A field has begun, and has no character yet.
    is_field_empty: bool,
}

/// The shortest overlap that is `wanted`. Of the names, that may ask only whether they differ.
pub fn find(patterns: [&Pattern; 2], wanted: impl Fn(&Overlap) -> bool) -> Option<Overlap> {
    let mut start = Overlap::default();
    for (tenant, pattern) in start.tenants.iter_mut().zip(patterns) {
        tenant.name.clone_from(&pattern.hidden_name);
    }
    // Any way on from a state evens out one difference of the names at most, so two are enough.
    let mut differences = HashMap::<_, Vec<_>>::new();
    let mut queue = VecDeque::from([start]);
    while let Some(overlap) = queue.pop_front() {
        let known = differences.entry(overlap.state()).or_default();
        let difference = overlap.difference();
        if known.len() == 2 || known.contains(&difference) {
            continue;
        }
        known.push(difference);
        let [left, right] = &overlap.tenants;
        let has_ended = [left.place, right.place] == patterns.map(|pattern| pattern.steps.len());
        if has_ended && wanted(&overlap) {
            return Some(overlap);
        }
        for (side, pattern) in patterns.into_iter().enumerate() {
            if let Some(next) = overlap.skipping(side, pattern) {
                queue.push_front(next);
            }
        }
        queue.extend(overlap.reading(patterns));
    }
    None
}

impl Overlap {
    fn ends_in_letter(&self) -> bool {
        self.role.ends_with(char::is_alphanumeric)
    }

    /// All but the names that bears on how it can go on.
    fn state(&self) -> ([(usize, bool, bool); 2], bool) {
        let of_tenant =
            |tenant: &Tenant| (tenant.place, tenant.is_field_empty, tenant.is_unforeseen);
        (
            self.tenants.each_ref().map(of_tenant),
            self.ends_in_letter(),
        )
    }

    /// The two names without their common start.
    fn difference(&self) -> [String; 2] {
        let [left, right] = self.tenants.each_ref().map(|tenant| &tenant.name);
        let common = left
            .chars()
            .zip(right.chars())
            .take_while(|(left, right)| left == right)
            .count();
        [left, right].map(|name| name.chars().skip(common).collect())
    }

    /// One side goes a step on without a character, if it can.
    fn skipping(&self, side: usize, pattern: &Pattern) -> Option<Self> {
        let mut next = self.clone();
        let tenant = &mut next.tenants[side];
        match pattern.steps.get(tenant.place)? {
            Step::Character(_) => return None,
            Step::End if tenant.is_field_empty || !self.ends_in_letter() => return None,
            Step::Begin => tenant.is_field_empty = true,
            Step::End | Step::Wildcard(_) => {}
        }
        tenant.place += 1;
        Some(next)
    }

    /// Each way for both sides to read one more character.
    fn reading(&self, patterns: [&Pattern; 2]) -> Vec<Self> {
        let [Some(left), Some(right)] =
            [0, 1].map(|side| patterns[side].steps.get(self.tenants[side].place))
        else {
            return Vec::new();
        };
        let demanded = left.character().or(right.character());
        let read = |character: char| {
            let mut next = self.clone();
            next.role.push(character);
            for ((tenant, pattern), other) in
                next.tenants.iter_mut().zip(patterns).zip([right, left])
            {
                if std::mem::take(&mut tenant.is_field_empty) && !character.is_alphanumeric() {
                    return None;
                }
                if pattern.name_steps.contains(&tenant.place) {
                    tenant.name.push(character);
                    tenant.is_unforeseen |= other.character().is_none();
                }
                match &pattern.steps[tenant.place] {
                    Step::Character(own) if *own == character => tenant.place += 1,
                    Step::Wildcard(piece) if piece.can_hold(character) => {}
                    _ => return None,
                }
            }
            Some(next)
        };
        let characters = demanded.as_ref().map_or(&FILLERS[..], std::slice::from_ref);
        characters.iter().copied().filter_map(read).collect()
    }
}
