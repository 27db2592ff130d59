//! Finds the bindings in a level's conditions. One that would not be sound is kept with its obstacle.

use std::collections::BTreeSet;

use tokio_postgres::types::Oid;

use super::graph::{Arm, Binding, Obstacle, Rule, Source, Value};
use super::sides::Target;
use super::tree::Node;
use super::values::test_of;
use super::walk::{Walk, indexes, variable};

const EXISTS: &str = "0";
const IN: &str = "2";
const SUBLINK_OUTPUT: &str = "2";

/// Where a condition stands.
#[derive(Clone, Copy)]
struct Place<'s> {
    level: usize,
    /// How many levels up the rows are that it filters.
    levels_up: usize,
    /// The FROM items whose rows stay even if it is false, and why.
    kept: (&'s [usize], Rule),
}

type Found = Vec<(usize, Binding)>;

impl<'a> Walk<'a> {
    pub fn bind_join(&mut self, level: usize, join: &'a Node) -> Option<()> {
        ["fromlist", "larg", "rarg"]
            .iter()
            .flat_map(|field| join.list(field))
            .try_for_each(|it| self.bind_join(level, it))?;
        let (kept, rule) = match join.word("jointype") {
            None | Some("0") => (Vec::new(), Rule::OuterJoin),
            Some("1") => (indexes(join.child("larg")?), Rule::OuterJoin),
            Some("3") => (indexes(join.child("rarg")?), Rule::OuterJoin),
            Some(_) => (indexes(join), Rule::FullJoin),
        };
        join.child("quals")
            .into_iter()
            .for_each(|it| self.bind(Place { level, levels_up: 0, kept: (&kept, rule) }, it));
        Some(())
    }

    /// For a condition that every row of the level must meet.
    pub fn bind_all(&mut self, level: usize, condition: &'a Node) {
        self.bind(Place { level, levels_up: 0, kept: (&[], Rule::OuterJoin) }, condition);
    }

    fn bind(&mut self, place: Place<'_>, condition: &'a Node) {
        let found = self.bindings(place, condition).unwrap_or_default();
        self.conditions += 1;
        for (occurrence, binding) in found {
            self.occurrences[occurrence].bindings.push(Binding { number: self.conditions, ..binding });
        }
        self.note_filters(place.level, condition);
    }

    fn bindings(&mut self, place: Place<'_>, condition: &'a Node) -> Option<Found> {
        let (level, operands) = (place.level, condition.list("args"));
        match (condition.kind, &operands[..]) {
            ("BOOLEXPR", _) if condition.is("boolop", "and") => {
                Some(operands.into_iter().filter_map(|it| self.bindings(place, it)).flatten().collect())
            }
            ("BOOLEXPR", _) if condition.is("boolop", "or") => Some(self.either(place, &operands)),
            ("BOOLEXPR", [negated]) => Some(with_obstacle(self.bindings(place, negated)?, Rule::Negation)),
            ("OPEXPR", &[a, b]) => Some(
                [(a, b), (b, a)]
                    .into_iter()
                    .filter_map(|(a, b)| self.equality(place, condition, a, b))
                    .flatten()
                    .collect(),
            ),
            ("SCALARARRAYOPEXPR", &[column, array]) if condition.is("useOr", "true") => {
                let (targets, sources) = (self.targets_at(place, column)?, self.elements(level, array)?);
                self.equate(condition, targets, &sources)
            }
            ("SUBLINK", _) if condition.is("subLinkType", IN) && place.levels_up == 0 => {
                let test = condition.child("testexpr")?;
                let tests = if test.is("boolop", "and") { test.list("args") } else { vec![test] };
                Some(
                    tests
                        .into_iter()
                        .filter_map(|test| self.membership(place, condition, test))
                        .flatten()
                        .collect(),
                )
            }
            // A row passes only if the subquery's WHERE is true for some row.
            ("SUBLINK", _) if condition.is("subLinkType", EXISTS) => {
                let query = condition.child("subselect")?;
                let inner = Place {
                    level: self.subquery(level, query, None)?,
                    levels_up: place.levels_up + 1,
                    ..place
                };
                let found = self.bindings(inner, query.child("jointree")?.child("quals")?)?;
                let gives_a_row_anyway =
                    query.is("hasAggs", "true") || query.has("groupingSets") || query.has("havingQual");
                let found = found
                    .into_iter()
                    .filter(|(_, it)| it.obstacles.iter().all(|it| it.0 != Rule::OuterRow))
                    .collect();
                Some(if gives_a_row_anyway { with_obstacle(found, Rule::OuterRow) } else { found })
            }
            _ => None,
        }
    }

    fn equality(
        &mut self,
        place: Place<'_>,
        test: &Node,
        column: &'a Node,
        other: &'a Node,
    ) -> Option<Found> {
        let targets = self.targets_at(place, column)?;
        // `column = coalesce(:p, column)` is an optional filter.
        if let ("COALESCEEXPR", &[given, same]) =
            (self.uncast(other).kind, &self.uncast(other).list("args")[..])
            && variable(self.uncast(same)) == variable(self.uncast(column))
        {
            let value = self.value(place.level, given)?;
            let mut found = self.equate(test, targets, &[Source::One(value.clone())])?;
            found.iter_mut().for_each(|(_, binding)| binding.unless.push(test_of(&value, "is null")));
            return Some(found);
        }
        let sources = self.sources(place.level, other)?;
        let has_nullable_source = place.levels_up == 0
            && variable(self.uncast(other))
                .is_some_and(|(up, index, _)| up == 0 && !place.kept.0.contains(&index));
        let found = self.equate(test, targets, &sources)?;
        Some(found.into_iter().map(|(bound, it)| (bound, Binding { has_nullable_source, ..it })).collect())
    }

    /// `value in (select ...)` narrows each side by the other.
    fn membership(&mut self, place: Place<'_>, sublink: &'a Node, test: &'a Node) -> Option<Found> {
        let ("OPEXPR", &[value, output]) = (test.kind, &test.list("args")[..]) else { return None };
        let output =
            Some(self.uncast(output)).filter(|it| it.is("paramkind", SUBLINK_OUTPUT))?.number("paramid")?;
        let inner = self.subquery(place.level, sublink.child("subselect")?, None)?;
        let sides = [
            self.targets_at(place, value).zip(self.sublink_sources(place.level, sublink, output)),
            self.output_targets(inner, output).zip(self.sources(place.level, value)),
        ];
        Some(
            sides
                .into_iter()
                .flatten()
                .filter_map(|(targets, sources)| self.equate(test, targets, &sources))
                .flatten()
                .collect(),
        )
    }

    /// An OR binds an occurrence that each of its arms binds. An arm with no column in it is a way out.
    fn either(&mut self, place: Place<'_>, arms: &[&'a Node]) -> Found {
        let (mut unless, mut by_arm) = (Vec::<Value>::new(), Vec::<Found>::new());
        for arm in arms {
            match self.value(place.level, arm) {
                Some(value) => unless.push(value),
                None => by_arm.push(self.bindings(place, arm).unwrap_or_default()),
            }
        }
        let occurrences: BTreeSet<usize> =
            by_arm.iter().flatten().map(|(occurrence, _)| *occurrence).collect();
        let merged = |occurrence: usize| {
            let mut merged = Binding { unless: unless.clone(), ..Binding::default() };
            for found in &by_arm {
                let bindings =
                    found.iter().filter(|(bound, _)| *bound == occurrence).map(|(_, binding)| binding);
                let is_constant =
                    |arm: &Arm| matches!(&arm.source, Source::One(value) if !value.uses_a_parameter);
                match bindings.min_by_key(|it| (it.obstacles.len(), it.arms.iter().any(is_constant))).cloned()
                {
                    Some(Binding { arms, unless, obstacles, .. }) => {
                        merged.arms.extend(arms);
                        merged.unless.extend(unless);
                        merged.obstacles.extend(obstacles);
                    }
                    None => merged.obstacles.push(Obstacle(Rule::Or, String::new())),
                }
            }
            (occurrence, merged)
        };
        occurrences.into_iter().map(merged).collect()
    }

    fn targets_at(&mut self, place: Place<'_>, node: &'a Node) -> Option<Vec<Target>> {
        let column = self.uncast(node);
        let (levels_up, index, _) = variable(column)?;
        let mut targets = self.targets(self.above(place.level, levels_up)?, column)?;
        let rule = if levels_up == place.levels_up {
            place.kept.0.contains(&index).then_some(place.kept.1)
        } else {
            Some(Rule::OuterRow)
        };
        targets
            .iter_mut()
            .for_each(|target| target.obstacles.extend(rule.map(|rule| Obstacle(rule, String::new()))));
        Some(targets)
    }

    /// `None` unless the test is an equality.
    fn equate(&self, test: &Node, targets: Vec<Target>, sources: &[Source]) -> Option<Found> {
        let catalog = self.catalog;
        let operator =
            catalog.operators.get(&test.number("opno")?).filter(|it| it.full_name.ends_with(".="))?;
        let column = |occurrence: usize, number: i16| {
            catalog.tables[&self.occurrences[occurrence].table].column(number)
        };
        let bind = |Target { occurrence, column: number, mut obstacles }: Target| {
            let own = column(occurrence, number).filter(|it| it.made_from.is_none())?;
            let mut sides = vec![(own.kind, own.collation), (own.kind, test.number("inputcollid")?)];
            for source in sources {
                sides.push(match source {
                    Source::One(value) | Source::Many(value) => (value.kind, 0),
                    Source::Column(occurrence, number) => {
                        column(*occurrence, *number).map(|it| (it.kind, it.collation))?
                    }
                });
            }
            let family = catalog.family(own.kind).filter(|family| operator.hash_families.contains(family));
            let agrees = |&(kind, _): &(Oid, Oid)| family.is_some() && catalog.family(kind) == family;
            if !sides.iter().all(agrees) {
                obstacles.push(Obstacle(Rule::Types, own.name.clone()));
            } else if sides.iter().any(|(_, collation)| catalog.loose_collations.contains(collation)) {
                obstacles.push(Obstacle(Rule::Collation, own.name.clone()));
            }
            let arm = |source: &Source| Arm {
                column: number,
                source: source.clone(),
                operator: format!("operator({})", operator.full_name),
            };
            Some((
                occurrence,
                Binding { arms: sources.iter().map(arm).collect(), obstacles, ..Binding::default() },
            ))
        };
        Some(targets.into_iter().filter_map(bind).collect())
    }

    /// Notes the columns through which an index could lead Postgres to few rows.
    fn note_filters(&mut self, level: usize, condition: &'a Node) {
        let operands = condition.list("args");
        if let Some(column) = Some(condition).filter(|it| it.kind == "VAR") {
            for source in self.sources(level, column).unwrap_or_default() {
                if let Source::Column(occurrence, number) = source {
                    self.occurrences[occurrence].filtered.insert(number);
                }
            }
        } else if condition.kind != "OPEXPR" || !operands.iter().all(|it| self.uncast(it).kind == "VAR") {
            operands.into_iter().chain(condition.child("arg")).for_each(|it| self.note_filters(level, it));
        }
    }
}

fn with_obstacle(mut found: Found, rule: Rule) -> Found {
    found.iter_mut().for_each(|(_, binding)| binding.obstacles.push(Obstacle(rule, String::new())));
    found
}
