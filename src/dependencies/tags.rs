//! Writes the SQL that gives an answer's tags. It runs in the answer's own statement, and so in its snapshot.

use std::collections::{BTreeMap, BTreeSet};

use postgres_protocol::escape::escape_identifier;

use super::choose::Choices;
use super::graph::{Arm, Source, Value};

/// A query along a join that finds more rows than this stops, and every row of the next table matters.
pub const MOST_FETCHED: usize = 1000;

pub struct TagsSql<'a> {
    choices: &'a Choices<'a>,
    /// For each occurrence whose rows are fetched: its columns, each as it is or hashed with a seed.
    fetched: BTreeMap<usize, BTreeSet<(i16, Option<i64>)>>,
    /// Whether it may fail where the statement alone would not.
    pub can_fail: bool,
}

impl<'a> TagsSql<'a> {
    pub fn new(choices: &'a Choices<'a>) -> Self {
        Self { choices, fetched: BTreeMap::new(), can_fail: false }
    }

    /// An expression for an array of the occurrence's tags, which is null if every row matters.
    /// `None` if that is always so, because it is not bound or a column has no `seed`.
    pub fn tags(&mut self, index: usize, seed: impl Fn(&str) -> Option<i64>) -> Option<String> {
        let choices = self.choices;
        let choice = choices.chosen[index].as_ref()?;
        let seeds = choice
            .arms
            .iter()
            .map(|arm| seed(&choices.column(index, arm.column).name))
            .collect::<Option<Vec<_>>>()?;
        let mut arrays = vec!["'{}'::pg_catalog.int8[]".to_owned()];
        for (arm, seed) in choice.arms.iter().zip(seeds) {
            arrays.push(match &arm.source {
                Source::One(value) => format!("array[{}]", hash(&self.sql(value), seed)),
                Source::Many(value) => {
                    format!(
                        "array(select {} from (select pg_catalog.unnest({})) as e (v))",
                        hash("e.v", seed),
                        self.sql(value)
                    )
                }
                Source::Column(other, number) => self.fetch(*other, *number, Some(seed)),
            });
        }
        let all = arrays.into_iter().reduce(|a, b| format!("pg_catalog.array_cat({a}, {b})"))?;
        Some(format!("case when not {} then {all} end", self.is_whole(index)))
    }

    /// The FROM items that the expressions refer to, each after a comma.
    pub fn lateral_items(&mut self) -> String {
        let mut items = Vec::new();
        // Last first, since each adds to what is fetched of its sources.
        for &index in self.choices.order.iter().rev() {
            if let Some(wanted) = self.fetched.remove(&index) {
                items.push(self.lateral_item(index, &wanted));
            }
        }
        items.into_iter().rev().collect()
    }

    fn lateral_item(&mut self, index: usize, wanted: &BTreeSet<(i16, Option<i64>)>) -> String {
        let choices = self.choices;
        let (table, is_whole) = (choices.table(index), self.is_whole(index));
        self.can_fail |= table.hides_rows;
        let mut conditions = BTreeSet::from([format!("not {is_whole}")]);
        conditions
            .extend(choices.chosen[index].iter().map(|choice| self.condition(index, &choice.arms, &[])));
        conditions.extend(
            choices.filters(index).map(|binding| self.condition(index, &binding.arms, &binding.unless)),
        );
        let numbers: BTreeSet<i16> = wanted.iter().map(|&(number, _)| number).collect();
        let columns = numbers.iter().map(|&number| format!("{} as c{number}", self.column(index, number)));
        let aggregates = wanted.iter().map(|&(number, seed)| {
            let value = seed.map_or(format!("r.c{number}"), |seed| hash(&format!("r.c{number}"), seed));
            format!(", pg_catalog.array_agg({value}) as {}", name(number, seed))
        });
        format!(
            ",\nlateral (select {is_whole} or pg_catalog.count(*) operator(pg_catalog.>) {MOST_FETCHED} as is_whole{} \
             from (select {} from {} as t where {} limit {}) as r) as larder_{index}",
            aggregates.collect::<String>(),
            columns.collect::<Vec<_>>().join(", "),
            table.full_name,
            Vec::from_iter(conditions).join(" and "),
            MOST_FETCHED + 1
        )
    }

    fn condition(&mut self, index: usize, arms: &[Arm], unless: &[Value]) -> String {
        let mut tests = vec!["false".to_owned()];
        tests.extend(unless.iter().map(|value| self.sql(value)));
        for Arm { column, source, operator } in arms {
            let other = match source {
                Source::One(value) => format!("({})", self.sql(value)),
                Source::Many(value) => format!("any({})", self.sql(value)),
                Source::Column(other, number) => format!("any({})", self.fetch(*other, *number, None)),
            };
            tests.push(format!("{} {operator} {other}", self.column(index, *column)));
        }
        format!("({})", tests.join(" or "))
    }

    /// A condition, never null, under which every row of a bound occurrence matters after all.
    fn is_whole(&mut self, index: usize) -> String {
        let mut conditions = BTreeSet::from(["false".to_owned()]);
        if let Some(choice) = &self.choices.chosen[index] {
            conditions.extend(choice.unless.iter().map(|value| format!("{} is true", self.sql(value))));
            conditions.extend(choice.arms.iter().filter_map(|arm| match arm.source {
                Source::Column(other, _) => Some(format!("larder_{other}.is_whole")),
                _ => None,
            }));
        }
        format!("({})", Vec::from_iter(conditions).join(" or "))
    }

    fn fetch(&mut self, index: usize, number: i16, seed: Option<i64>) -> String {
        self.fetched.entry(index).or_default().insert((number, seed));
        format!("larder_{index}.{}", name(number, seed))
    }

    fn column(&self, index: usize, number: i16) -> String {
        format!("t.{}", escape_identifier(&self.choices.column(index, number).name))
    }

    fn sql(&mut self, value: &Value) -> String {
        self.can_fail |= value.can_fail;
        value.sql.clone()
    }
}

/// As the trigger computes it.
fn hash(value: &str, seed: i64) -> String {
    format!("pg_catalog.hash_array_extended(array[{value}], {seed})")
}

fn name(number: i16, seed: Option<i64>) -> String {
    seed.map_or(format!("c{number}"), |seed| format!("c{number}_{seed}"))
}
