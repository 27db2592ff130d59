//! Whether the order in which Postgres happens to meet rows can change more than the order of an answer.

use std::collections::{BTreeSet, HashMap};

use tokio_postgres::types::{Oid, Type};

use crate::compare::{Leeway, Picks};
use crate::dependencies::catalog::Catalog;
use crate::dependencies::tree::{Node, Value, entry};

/// Aggregates whose result is the same in any order, but for the order of an array's elements.
const ORDERLESS: [&str; 15] = [
    "array_agg",
    "avg",
    "bit_and",
    "bit_or",
    "bool_and",
    "bool_or",
    "count",
    "every",
    "json_agg",
    "json_object_agg",
    "jsonb_agg",
    "jsonb_object_agg",
    "max",
    "min",
    "sum",
];

/// A table, and the numbers of columns that no two of its rows share.
type UniqueKey = (Oid, Vec<i16>);

/// `builtins` names the built-in functions that the queries call.
pub fn leeway(queries: &[Node], catalog: &Catalog, builtins: &HashMap<Oid, String>) -> Leeway {
    let keys = catalog
        .tables
        .iter()
        .flat_map(|(&oid, table)| table.unique_keys.iter().map(move |key| (oid, key.clone())));
    let keys = &keys.collect::<Vec<UniqueKey>>();
    let name = |node: &Node, field: &str| builtins.get(&node.number(field)?).map(String::as_str);
    let is_fold = |node: &Node| {
        let is_float =
            [Type::FLOAT4, Type::FLOAT8].iter().any(|kind| node.number("aggtype") == Some(kind.oid()));
        name(node, "funcid") == Some("array_to_string")
            || node.kind == "AGGREF"
                && !node.has("aggorder")
                && (is_float || name(node, "aggfnoid") == Some("string_agg"))
    };
    let nodes = || queries.iter().flat_map(Node::descendants);
    // What is computed from a fold can differ in any way.
    let shown_folds = nodes()
        .filter(|node| node.kind == "TARGETENTRY")
        .filter_map(|target| target.child("expr"))
        .filter(|value| is_fold(value) || value.kind == "COALESCEEXPR" && is_fold(value.list("args")[0]))
        .count();
    let is_open = |node: &Node| match node.kind {
        "QUERY" => {
            let has_ties = |window: &&Node| {
                !is_total(node, &[window.list("partitionClause"), window.list("orderClause")].concat(), keys)
            };
            let counts_rows = |call: &Node| {
                call.kind == "WINDOWFUNC"
                    && !name(call, "winfnoid").is_some_and(|it| it.ends_with("rank") || it == "count")
            };
            node.list("windowClause").iter().any(has_ties) && node.descendants().any(counts_rows)
                || !std::ptr::eq(node, &queries[0]) && cuts_among_ties(node, keys)
        }
        "AGGREF" if !node.has("aggorder") && !is_fold(node) => {
            !name(node, "aggfnoid").is_some_and(|name| ORDERLESS.contains(&name))
        }
        "SUBSCRIPTINGREF" => node.child("refexpr").is_some_and(|array| array.kind != "VAR"),
        _ => false,
    };
    let picks = match queries.first() {
        _ if nodes().any(is_open) || nodes().filter(|node| is_fold(node)).count() > shown_folds => {
            Picks::Anything
        }
        Some(top) if cuts_among_ties(top, keys) => Picks::Rows(shown_key(top, keys)),
        _ => Picks::Nothing,
    };
    Leeway { folds: shown_folds > 0, picks }
}

/// Whether its LIMIT, OFFSET or DISTINCT ON may have to choose among ties.
fn cuts_among_ties(query: &Node, keys: &[UniqueKey]) -> bool {
    (query.has("limitCount") || query.has("limitOffset") || query.is("hasDistinctOn", "true"))
        && !is_total(query, &query.list("sortClause"), keys)
}

/// Whether no two rows tie in this order. A key of any one table counts, since the others are usually
/// joined to it one to one.
fn is_total(query: &Node, order: &[&Node], keys: &[UniqueKey]) -> bool {
    let references = |clauses: &[&Node]| -> BTreeSet<u32> {
        clauses.iter().filter_map(|item| item.number("tleSortGroupRef")).collect()
    };
    let (sorted, grouped, targets) =
        (references(order), references(&query.list("groupClause")), query.list("targetList"));
    let is_sorted = |target: &&Node| target.number("ressortgroupref").is_some_and(|it| sorted.contains(&it));
    let sorted_by = targets.iter().copied().filter(is_sorted).filter_map(|target| target.child("expr"));
    let columns: Vec<(Oid, i16)> =
        sorted_by.chain(fixed(query)).filter_map(|value| column(query, value)).collect();
    !grouped.is_empty() && grouped.is_subset(&sorted)
        || targets.iter().all(|target| is_sorted(target) || target.is("resjunk", "true"))
        || keys.iter().any(|(table, key)| key.iter().all(|&number| columns.contains(&(*table, number))))
}

/// What its WHERE equates with a parameter or a constant.
fn fixed(query: &Node) -> impl Iterator<Item = &Node> {
    /// Those of bool, int2, int4, text, int8, date, numeric and uuid, and between the integers.
    const EQUALS: [Oid; 14] = [91, 94, 96, 98, 410, 1093, 1752, 2972, 15, 416, 532, 533, 1862, 1868];
    let condition = query.child("jointree").and_then(|from| from.child("quals"));
    let conditions =
        condition.map_or(vec![], |it| if it.is("boolop", "and") { it.list("args") } else { vec![it] });
    let is_equality = |it: &&Node| {
        it.kind == "OPEXPR" && it.number("opno").is_some_and(|operator| EQUALS.contains(&operator))
    };
    conditions.into_iter().filter(is_equality).filter_map(|equality| match equality.list("args")[..] {
        [value, other] | [other, value] if ["PARAM", "CONST"].contains(&other.kind) => Some(value),
        _ => None,
    })
}

/// The names of columns of its answer that tell its rows apart, if it reads one table and has such.
fn shown_key(query: &Node, keys: &[UniqueKey]) -> Vec<String> {
    let targets = query.list("targetList");
    let name = |wanted: (Oid, i16)| {
        let shows = |it: &&&Node| {
            it.is("resjunk", "false") && it.child("expr").and_then(|it| column(query, it)) == Some(wanted)
        };
        match targets.iter().find(shows)?.get("resname") {
            Value::Word(name) => Some(name.replace('\\', "")),
            _ => None,
        }
    };
    let names = |(table, key): &UniqueKey| key.iter().map(|&number| name((*table, number))).collect();
    keys.iter().find_map(names).filter(|_| query.list("rtable").len() == 1).unwrap_or_default()
}

/// The table's column that an expression of `query` is.
fn column(query: &Node, expression: &Node) -> Option<(Oid, i16)> {
    if expression.kind == "RELABELTYPE" {
        return column(query, expression.child("arg")?);
    }
    let number = expression.number::<i16>("varattno").filter(|_| expression.is("varlevelsup", "0"))?;
    let index = usize::try_from(number).ok()?.checked_sub(1)?;
    let source =
        query.get("rtable").items().get(expression.number::<usize>("varno")?.checked_sub(1)?)?.node()?;
    match source.number("rtekind")? {
        entry::RELATION => Some((source.number("relid")?, number)),
        entry::SUBQUERY => {
            let inner = source.child("subquery")?;
            column(inner, inner.list("targetList").get(index)?.child("expr")?)
        }
        entry::JOIN => column(query, source.get("joinaliasvars").items().get(index)?.node()?),
        entry::GROUP => column(query, source.get("groupexprs").items().get(index)?.node()?),
        _ => None,
    }
}
