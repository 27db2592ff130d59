//! Follows the two sides of an equality: to the columns that it narrows, and to where its values come from.

use tokio_postgres::types::{Oid, Type};

use super::graph::{Obstacle, Rule, Source, Value};
use super::tree::Node;
use super::values::SCALAR_SUBLINK;
use super::walk::{Item, Level, Walk, indexes, variable};

const ARRAY_SUBLINK: &str = "6";
/// The casts among int2, int4 and int8.
const INTEGER_CASTS: [Oid; 6] = [313, 314, 480, 481, 714, 754];

/// A table's column that a condition narrows, unless there are obstacles.
#[derive(Clone)]
pub struct Target {
    pub occurrence: usize,
    pub column: i16,
    pub obstacles: Vec<Obstacle>,
}

impl<'a> Walk<'a> {
    /// Without the casts that keep both a value's equals and its hash.
    pub fn uncast(&self, node: &'a Node) -> &'a Node {
        let inner = match node.kind {
            "FUNCEXPR" if node.number("funcid").is_some_and(|it| INTEGER_CASTS.contains(&it)) => {
                node.nth("args", 1)
            }
            "RELABELTYPE" => node.child("arg").filter(|inner| {
                let family = |node: &Node| self.catalog.family(type_of(node)?);
                family(node).is_some() && family(node) == family(inner)
            }),
            _ => None,
        };
        inner.map_or(node, |inner| self.uncast(inner))
    }

    /// What a condition on this column of the level's FROM item narrows.
    pub fn targets(&mut self, level: usize, column: &'a Node) -> Option<Vec<Target>> {
        let (_, index, number) = variable(column)?;
        match self.item(level, index)? {
            Item::Table(occurrence) if number > 0 => {
                Some(vec![Target { occurrence, column: number, obstacles: Vec::new() }])
            }
            Item::Query(inner) if self.keeps_value(level, column, inner) => {
                self.output_targets(inner, number.try_into().ok()?)
            }
            _ => self.own_targets(level, self.alias(level, index, number)?),
        }
    }

    fn own_targets(&mut self, level: usize, node: &'a Node) -> Option<Vec<Target>> {
        self.targets(level, Some(self.uncast(node)).filter(|column| column.is("varlevelsup", "0"))?)
    }

    /// What a condition on one of the level's outputs narrows inside it.
    pub fn output_targets(&mut self, level: usize, place: usize) -> Option<Vec<Target>> {
        let output = self.levels[level].query.nth("targetList", place)?;
        let mut targets = match self.arms(level) {
            Some(arms) => {
                arms.into_iter().filter_map(|arm| self.output_targets(arm, place)).flatten().collect()
            }
            // A condition on an aggregate is not one on its argument. It is followed only to say so.
            None if let Some(argument) =
                output.child("expr")?.nth("args", 1).filter(|it| it.kind == "TARGETENTRY") =>
            {
                self.own_targets(level, argument.child("expr")?)?
            }
            None => self.own_targets(level, output.child("expr")?)?,
        };
        let Level { query, name, is_shared, .. } = &self.levels[level];
        let is_grouped = query.is("hasAggs", "true") || query.has("groupClause") || query.has("havingQual");
        let is_grouped_by = query
            .list("groupClause")
            .iter()
            .any(|it| it.word("tleSortGroupRef") == output.word("ressortgroupref"));
        for (rule, applies) in [
            (Rule::Limit, query.has("limitCount") || query.has("limitOffset")),
            (Rule::DistinctOn, query.is("hasDistinctOn", "true")),
            (Rule::Window, query.is("hasWindowFuncs", "true")),
            (Rule::SetFunction, query.is("hasTargetSRFs", "true")),
            (Rule::GroupingSets, query.has("groupingSets")),
            (Rule::GroupBy, is_grouped && !is_grouped_by),
            (Rule::SharedCte, *is_shared),
        ] {
            targets
                .iter_mut()
                .filter(|_| applies)
                .for_each(|it| it.obstacles.push(Obstacle(rule, name.clone())));
        }
        Some(targets)
    }

    /// Everything that the expression can be, apart from null.
    pub fn sources(&mut self, level: usize, node: &'a Node) -> Option<Vec<Source>> {
        let node = self.uncast(node);
        if let Some(value) = self.value(level, node) {
            return Some(vec![Source::One(value)]);
        }
        match node.kind {
            "PARAM" => {
                self.argument(level, node).and_then(|(caller, argument)| self.sources(caller, argument))
            }
            "COALESCEEXPR" => self.all_sources(level, node.list("args")),
            "SUBLINK" if node.is("subLinkType", SCALAR_SUBLINK) => self.sublink_sources(level, node, 1),
            "FUNCEXPR" if node.is("funcretset", "true") => {
                self.call(level, node).map(|set| vec![Source::Many(collected(set))])
            }
            "VAR" => {
                let (levels_up, index, number) = variable(node)?;
                let level = self.above(level, levels_up)?;
                match (self.item(level, index)?, &self.entry(level, index)?.list("functions")[..]) {
                    (Item::Table(occurrence), _) if number > 0 => {
                        Some(vec![Source::Column(occurrence, number)])
                    }
                    (_, [function])
                        if number == 1
                            && function.child("funcexpr").and_then(type_of) == type_of(node)
                            && let Some(set) = self.call(level, function.child("funcexpr")?) =>
                    {
                        Some(vec![Source::Many(collected(set))])
                    }
                    (Item::Query(inner), _) if self.keeps_value(level, node, inner) => {
                        self.output_sources(inner, number.try_into().ok()?)
                    }
                    _ => self.sources(level, self.alias(level, index, number)?),
                }
            }
            _ => None,
        }
    }

    /// Everything that an array can hold.
    pub fn elements(&mut self, level: usize, array: &'a Node) -> Option<Vec<Source>> {
        let keeps_elements =
            |cast: &'a Node| cast.child("elemexpr").is_some_and(|it| self.uncast(it).kind == "CASETESTEXPR");
        match array.kind {
            "ARRAYEXPR" if array.is("multidims", "false") => self.all_sources(level, array.list("elements")),
            "ARRAYCOERCEEXPR" if keeps_elements(array) => self.elements(level, array.child("arg")?),
            "SUBLINK" if array.is("subLinkType", ARRAY_SUBLINK) => self.sublink_sources(level, array, 1),
            _ => {
                let value = self.value(level, array)?;
                Some(vec![Source::Many(Value {
                    kind: self.catalog.types.get(&value.kind)?.element,
                    ..value
                })])
            }
        }
    }

    pub fn sublink_sources(&mut self, level: usize, sublink: &'a Node, place: usize) -> Option<Vec<Source>> {
        let inner = self.subquery(level, sublink.child("subselect")?, None)?;
        self.output_sources(inner, place)
    }

    fn output_sources(&mut self, level: usize, place: usize) -> Option<Vec<Source>> {
        match self.arms(level) {
            Some(arms) => Some(
                arms.into_iter()
                    .map(|arm| self.output_sources(arm, place))
                    .collect::<Option<Vec<_>>>()?
                    .concat(),
            ),
            None => self.sources(level, self.levels[level].query.nth("targetList", place)?.child("expr")?),
        }
    }

    fn all_sources(&mut self, level: usize, nodes: Vec<&'a Node>) -> Option<Vec<Source>> {
        Some(nodes.into_iter().map(|node| self.sources(level, node)).collect::<Option<Vec<_>>>()?.concat())
    }

    /// The levels that a set operation combines.
    fn arms(&self, level: usize) -> Option<Vec<usize>> {
        let arm = |index| if let Item::Query(arm) = self.item_of(level, index) { Some(arm) } else { None };
        indexes(self.levels[level].query.child("setOperations")?).into_iter().map(arm).collect()
    }

    /// A function casts what its body gives, which can round it or cut it.
    fn keeps_value(&self, level: usize, column: &Node, inner: usize) -> bool {
        let is_as_given = || {
            let given =
                self.levels[inner].query.nth("targetList", column.number("varattno")?)?.child("expr")?;
            let is_wide =
                [Type::INT4, Type::INT8, Type::TEXT].iter().any(|kind| type_of(column) == Some(kind.oid()));
            Some(
                is_wide
                    || type_of(given) == type_of(column)
                        && (column.is("vartypmod", "-1")
                            || column.get("vartypmod") == given.get("vartypmod")),
            )
        };
        column
            .number("varno")
            .and_then(|index| self.entry(level, index))
            .is_some_and(|entry| !entry.has("functions"))
            || is_as_given() == Some(true)
    }

    /// Whether its LIMIT can be filled before all rows are read.
    pub fn may_stop_early(&mut self, level: usize) -> bool {
        let query = self.levels[level].query;
        let first_key = query.nth("sortClause", 1).and_then(|key| {
            query
                .list("targetList")
                .into_iter()
                .find(|it| it.word("ressortgroupref") == key.word("tleSortGroupRef"))?
                .child("expr")
        });
        let has_index = |key| match self.sources(level, key).as_deref() {
            Some(&[Source::Column(occurrence, number)]) => self.catalog.tables
                [&self.occurrences[occurrence].table]
                .column(number)
                .is_some_and(|it| it.is_in_an_index),
            _ => false,
        };
        query.has("limitCount") && query.is("hasAggs", "false") && first_key.is_none_or(has_index)
    }
}

/// The rows of a call, as an array.
fn collected(call: Value) -> Value {
    Value { sql: format!("array(select {})", call.sql), ..call }
}

pub fn type_of(node: &Node) -> Option<Oid> {
    let fields = [
        "vartype",
        "resulttype",
        "paramtype",
        "consttype",
        "funcresulttype",
        "opresulttype",
        "coalescetype",
        "typeId",
    ];
    fields.into_iter().find_map(|field| node.number(field))
}
