//! Chooses one binding for each occurrence: that with the fewest rows, and with no cycle.

use super::catalog::{Catalog, Column, Table};
use super::graph::{Arm, Binding, Obstacle, Occurrence, Rule, Source, Value};

/// How many values an array is guessed to have.
const USUAL_ARRAY: f64 = 10.0;
/// A constant, such as a status, usually names one of the commonest values.
const CONSTANT_SHARE: f64 = 0.3;

/// The rows of an occurrence that matter. A source that is a column has to be fetched.
pub struct Choice {
    pub arms: Vec<Arm>,
    pub unless: Vec<Value>,
    number: usize,
    rows: f64,
}

pub struct Choices<'a> {
    pub occurrences: &'a [Occurrence],
    pub catalog: &'a Catalog,
    /// Absent where every row matters.
    pub chosen: Vec<Option<Choice>>,
    /// The bound occurrences, each after its sources.
    pub order: Vec<usize>,
    /// A rule that is not applied, so that a test can show that it is needed.
    ignored: Option<Rule>,
}

impl<'a> Choices<'a> {
    /// A binding by columns that `is_key` accepts beats any other.
    pub fn new(
        occurrences: &'a [Occurrence],
        catalog: &'a Catalog,
        ignored: Option<Rule>,
        is_key: impl Fn(usize, &Column) -> bool,
    ) -> Self {
        let chosen = occurrences.iter().map(|_| None).collect();
        let mut choices = Self { occurrences, catalog, chosen, order: Vec::new(), ignored };
        loop {
            let open = (0..occurrences.len()).filter(|&index| choices.chosen[index].is_none());
            let possible = open
                .flat_map(|index| occurrences[index].bindings.iter().map(move |binding| (index, binding)));
            let costed = possible.filter_map(|(index, binding)| {
                let choice = choices.try_binding(index, binding)?.ok()?;
                let lacks_a_key =
                    !choice.arms.iter().all(|arm| is_key(index, choices.column(index, arm.column)));
                Some((lacks_a_key, index, choice))
            });
            let best = costed.min_by(|a, b| a.0.cmp(&b.0).then(a.2.rows.total_cmp(&b.2.rows)));
            let Some((_, index, choice)) = best else { return choices };
            choices.chosen[index] = Some(choice);
            choices.order.push(index);
        }
    }

    pub fn table(&self, index: usize) -> &'a Table {
        &self.catalog.tables[&self.occurrences[index].table]
    }

    pub fn column(&self, index: usize, number: i16) -> &'a Column {
        self.table(index).column(number).expect("a binding names columns that exist")
    }

    /// `None` while one of its sources is not bound.
    pub fn try_binding(&self, index: usize, binding: &Binding) -> Option<Result<Choice, Obstacle>> {
        let mut choice =
            Choice { arms: Vec::new(), unless: binding.unless.clone(), number: binding.number, rows: 0.0 };
        for arm in &binding.arms {
            let Source::Column(other, number) = arm.source else {
                choice.arms.push(arm.clone());
                continue;
            };
            let source = self.chosen[other].as_ref()?;
            // The column that binds the other has values that are known without fetching them.
            if source.arms.iter().all(|it| it.column == number) {
                choice
                    .arms
                    .extend(source.arms.iter().map(|it| Arm { source: it.source.clone(), ..arm.clone() }));
                choice.unless.extend(source.unless.iter().cloned());
            } else {
                choice.arms.push(arm.clone());
            }
        }
        let of_fetching = choice.arms.iter().flat_map(|arm| match arm.source {
            Source::Column(other, number) => self.obstacles_to_fetching(other, number, index),
            _ => Vec::new(),
        });
        // An outer join keeps no row by itself if a condition above it refuses nulls from the other side.
        let refuses_nulls = |arm: &Arm| {
            matches!(arm.source, Source::Column(other, _)
                if self.chosen[other].as_ref().is_some_and(|it| it.number > binding.number && it.unless.is_empty()))
        };
        let is_inner = binding.has_nullable_source && binding.arms.iter().all(refuses_nulls);
        let own = binding.obstacles.iter().filter(|it| !(is_inner && it.0 == Rule::OuterJoin));
        if let Some(obstacle) = own.cloned().chain(of_fetching).find(|it| Some(it.0) != self.ignored) {
            return Some(Err(obstacle));
        }
        let share = |arm: &Arm| {
            let (distinct, rows) = (self.column(index, arm.column).distinct, self.table(index).rows);
            match &arm.source {
                Source::One(value) if !value.uses_a_parameter && distinct < rows => {
                    CONSTANT_SHARE.max(1.0 / distinct)
                }
                Source::One(_) => 1.0 / distinct,
                Source::Many(_) => USUAL_ARRAY / distinct,
                // Between equals, a value that need not be fetched wins.
                Source::Column(other, _) => {
                    self.chosen[*other].as_ref().map_or(1.0, |it| it.rows.max(1.0)) * 1.01 / distinct
                }
            }
        };
        let optional = if choice.unless.is_empty() { 1.0 } else { USUAL_ARRAY };
        choice.rows = choice.arms.iter().map(share).sum::<f64>() * self.table(index).rows * optional;
        Some(Ok(choice))
    }

    /// The bindings of an occurrence, beside the chosen one, that a query for its rows can use too.
    pub fn filters(&self, index: usize) -> impl Iterator<Item = &'a Binding> {
        let is_usable = move |arm: &Arm| {
            !matches!(arm.source, Source::Column(..)) && self.column(index, arm.column).is_readable
        };
        self.occurrences[index]
            .bindings
            .iter()
            .filter(move |it| it.obstacles.is_empty() && it.arms.iter().all(is_usable))
    }

    /// Why a column of the `source`'s rows cannot be fetched for `target`.
    fn obstacles_to_fetching(&self, source: usize, number: i16, target: usize) -> Vec<Obstacle> {
        let (occurrence, table) = (&self.occurrences[source], self.table(source));
        let arms = self.chosen[source].as_ref().map_or(&[][..], |choice| &choice.arms);
        let is_readable =
            arms.iter().map(|arm| arm.column).chain([number]).all(|it| self.column(source, it).is_readable);
        let has_index = |arms: &[Arm]| arms.iter().all(|arm| self.column(source, arm.column).leads_an_index);
        let is_scan =
            !has_index(arms) && !self.filters(source).any(|it| it.unless.is_empty() && has_index(&it.arms));
        let found_by = || {
            arms.first().map_or(String::new(), |arm| {
                format!("{} ({})", table.name, self.column(source, arm.column).name)
            })
        };
        let obstacles = [
            (!is_readable).then(|| Obstacle(Rule::Rights, table.name.clone())),
            (table.hides_rows && !occurrence.is_read_as_caller)
                .then(|| Obstacle(Rule::HiddenRows, table.name.clone())),
            // The policy hides the very rows that a change to the target could bring in.
            self.occurrences[target]
                .in_policy_of
                .contains(&source)
                .then(|| Obstacle(Rule::Policy, table.name.clone())),
            (is_scan && self.may_avoid_a_scan(source, arms)).then(|| Obstacle(Rule::NoIndex, found_by())),
        ];
        obstacles.into_iter().flatten().collect()
    }

    /// Whether the statement has another way to few of the occurrence's rows than the `arms`.
    fn may_avoid_a_scan(&self, index: usize, arms: &[Arm]) -> bool {
        let is_indexed =
            |index: usize, number: i16| self.table(index).column(number).is_some_and(|it| it.is_in_an_index);
        let is_filtered = |index: usize, except: &[Arm]| {
            let is_other = |number: i16| except.iter().all(|arm| arm.column != number);
            self.occurrences[index]
                .filtered
                .iter()
                .any(|&number| is_other(number) && is_indexed(index, number))
        };
        let leads_in = |arm: &Arm| {
            matches!(arm.source, Source::Column(other, _) if is_filtered(other, &[]))
                && self.column(index, arm.column).leads_an_index
        };
        let occurrence = &self.occurrences[index];
        occurrence.stops_early
            || is_filtered(index, arms)
            || occurrence.bindings.iter().flat_map(|it| &it.arms).any(leads_in)
    }
}
