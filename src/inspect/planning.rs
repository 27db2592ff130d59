//! Finds out from a statement's tree whether one plan can serve all of its values.

use tokio_postgres::types::Oid;

use crate::dependencies::catalog::Catalog;
use crate::dependencies::tree::{Node, entry};
use crate::dependencies::variable;
use crate::postgres::Planning;

const INSERT: &str = "3";

type Column = (Oid, i16);

pub fn of(queries: &[Node], catalog: &Catalog) -> Planning {
    let mut walk = Walk { catalog, levels: Vec::new(), columns: Vec::new(), joins: Vec::new() };
    if queries.iter().try_for_each(|query| walk.query(query, false)).is_none() {
        return Planning::EachTime;
    }
    // Postgres carries a value across a join, to the column that it must equal.
    let Walk { mut columns, mut joins, .. } = walk;
    while let Some(at) = joins.iter().position(|pair| pair.iter().any(|column| columns.contains(column))) {
        columns.extend(joins.swap_remove(at));
    }
    let is_unique = |&(table, number): &Column| {
        catalog.tables.get(&table).is_some_and(|it| it.unique_keys.contains(&vec![number]))
    };
    columns.retain(|column| !is_unique(column));
    columns.sort_unstable();
    columns.dedup();
    Planning::OnceUnlessSkewed(columns)
}

/// Each step gives `None` at a parameter whose value can change which plan is best, however even the data is.
struct Walk<'a> {
    catalog: &'a Catalog,
    levels: Vec<&'a Node>,
    /// Those that must equal a parameter.
    columns: Vec<Column>,
    joins: Vec<[Column; 2]>,
}

impl<'a> Walk<'a> {
    /// If it `is_a_source`, an outer query can make conditions of its columns.
    fn query(&mut self, query: &'a Node, is_a_source: bool) -> Option<()> {
        let is_select = query.is("commandType", "1");
        self.levels.push(query);
        for (field, value) in query.fields() {
            let is_condition = ["jointree", "havingQual", "limitCount", "limitOffset", "mergeJoinCondition"]
                .contains(&field)
                || field == "targetList" && is_a_source && is_select;
            for node in value.nodes() {
                match field {
                    "rtable" | "cteList" => self.source(node, !query.is("commandType", INSERT))?,
                    _ => self.expression(node, is_condition)?,
                }
            }
        }
        self.levels.pop().map(drop)
    }

    fn source(&mut self, item: &'a Node, is_a_source: bool) -> Option<()> {
        // A function in SQL is planned as a part of the statement, and an IMMUTABLE one becomes a constant.
        let is_planned = |call: &Node| {
            let function = call.number("funcid").and_then(|oid| self.catalog.functions.get(&oid));
            function.is_none_or(|it| {
                it.language == "sql" && !it.source.is_empty() && it.volatility != 'v'
                    || it.volatility == 'i' && call.is("funcretset", "false")
            })
        };
        let calls = item.list("functions").into_iter().filter_map(|function| function.child("funcexpr"));
        let values = item.list("values_lists").into_iter().filter(|_| is_a_source);
        if calls.filter(|call| is_planned(call)).chain(values).any(|node| has(node, Node::is_parameter)) {
            return None;
        }
        item.child("subquery")
            .or(item.child("ctequery"))
            .map_or(Some(()), |query| self.query(query, is_a_source))
    }

    fn expression(&mut self, node: &'a Node, is_condition: bool) -> Option<()> {
        let is_fixed = |node: &Node| !has(node, |it| it.kind == "VAR");
        match (node.kind, &node.list("args")[..]) {
            ("QUERY", _) => self.query(node, false),
            _ if is_condition && node.is_parameter() => None,
            ("OPEXPR" | "SCALARARRAYOPEXPR", &([column, value] | [value, column]))
                if is_condition
                    && self.is_equality(node)
                    && has(value, Node::is_parameter)
                    && is_fixed(value)
                    && let Some(column) = column_of(column, &self.levels) =>
            {
                self.columns.push(column);
                Some(())
            }
            _ => {
                self.joins.extend(self.joined(node));
                let is_and = node.is("boolop", "and");
                let mut children = node
                    .fields()
                    .flat_map(|(field, value)| value.nodes().into_iter().map(move |it| (field, it)));
                // A whole condition with no column is tested once, before any row is read.
                children.try_for_each(|(field, child)| {
                    self.expression(child, is_condition && !((is_and || field == "quals") && is_fixed(child)))
                })
            }
        }
    }

    /// The columns of `a = b`, or of `a in (select b ...)`.
    fn joined(&self, node: &'a Node) -> Option<[Column; 2]> {
        let test = Some(node.child("testexpr").unwrap_or(node)).filter(|test| self.is_equality(test))?;
        let [left, right] = test.list("args")[..] else { return None };
        let right = match node.child("subselect") {
            Some(inner) => {
                column_of(inner.nth("targetList", 1)?.child("expr")?, &[&self.levels[..], &[inner]].concat())
            }
            None => column_of(right, &self.levels),
        };
        Some([column_of(left, &self.levels)?, right?])
    }

    fn is_equality(&self, test: &Node) -> bool {
        let operator = test.number("opno").and_then(|oid| self.catalog.operators.get(&oid));
        operator.is_some_and(|operator| operator.full_name.ends_with(".="))
    }
}

fn has(node: &Node, is_wanted: fn(&Node) -> bool) -> bool {
    node.descendants().any(is_wanted)
}

/// The table and the column that an expression is, through any views and joins.
fn column_of(node: &Node, levels: &[&Node]) -> Option<Column> {
    if node.kind == "RELABELTYPE" {
        return column_of(node.child("arg")?, levels);
    }
    let (levels_up, index, number) = variable(node)?;
    let levels = &levels[..levels.len().checked_sub(levels_up)?];
    let item = levels.last()?.nth("rtable", index)?;
    match item.number("rtekind")? {
        entry::RELATION => Some((item.number("relid")?, number)),
        entry::JOIN => column_of(item.nth("joinaliasvars", number.try_into().ok()?)?, levels),
        entry::SUBQUERY => {
            let inner = item.child("subquery").filter(|inner| !inner.has("setOperations"))?;
            column_of(
                inner.nth("targetList", number.try_into().ok()?)?.child("expr")?,
                &[levels, &[inner]].concat(),
            )
        }
        _ => None,
    }
}
