//! Whether the order in which Postgres happens to meet rows can change more than the order of an answer.

use std::collections::{BTreeSet, HashMap};

use tokio_postgres::types::{Oid, Type};

use super::tree::{Node, entry};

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
pub type UniqueKey = (Oid, Vec<i16>);

/// Whether some LIMIT, OFFSET or DISTINCT ON may have to choose among ties.
pub fn cuts_among_ties(queries: &[Node], keys: &[UniqueKey]) -> bool {
    let cuts = |node: &&Node| {
        node.kind == "QUERY"
            && (node.has("limitCount") || node.has("limitOffset") || node.is("hasDistinctOn", "true"))
    };
    queries.iter().flat_map(Node::descendants).filter(cuts).any(|query| !is_totally_ordered(query, keys))
}

/// Whether some value is made from rows in an order that the statement does not give.
pub fn folds_in_any_order(queries: &[Node], builtins: &HashMap<Oid, String>) -> bool {
    let name = |node: &Node, field: &str| builtins.get(&node.number(field)?).map(String::as_str);
    queries.iter().flat_map(Node::descendants).any(|node| match node.kind {
        "AGGREF" if !node.has("aggorder") => {
            let is_rounded =
                [Type::FLOAT4, Type::FLOAT8].iter().any(|kind| node.number("aggtype") == Some(kind.oid()));
            is_rounded || !name(node, "aggfnoid").is_some_and(|name| ORDERLESS.contains(&name))
        }
        "WINDOWFUNC" => !name(node, "winfnoid").is_some_and(|name| name.ends_with("rank") || name == "count"),
        "FUNCEXPR" => name(node, "funcid") == Some("array_to_string"),
        "SUBSCRIPTINGREF" => node.child("refexpr").is_some_and(|array| array.kind != "VAR"),
        _ => false,
    })
}

/// A key of any one table counts, since the others are usually joined to it one to one.
fn is_totally_ordered(query: &Node, keys: &[UniqueKey]) -> bool {
    let references = |clause: &str| -> BTreeSet<u32> {
        query.list(clause).iter().filter_map(|item| item.number("tleSortGroupRef")).collect()
    };
    let (sorted, grouped, targets) =
        (references("sortClause"), references("groupClause"), query.list("targetList"));
    let is_sorted = |target: &&Node| target.number("ressortgroupref").is_some_and(|it| sorted.contains(&it));
    let columns: Vec<(Oid, i16)> = targets
        .iter()
        .copied()
        .filter(is_sorted)
        .filter_map(|target| column(query, target.child("expr")?))
        .collect();
    !grouped.is_empty() && grouped.is_subset(&sorted)
        || targets.iter().all(|target| is_sorted(target) || target.is("resjunk", "true"))
        || keys.iter().any(|(table, key)| key.iter().all(|&number| columns.contains(&(*table, number))))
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
