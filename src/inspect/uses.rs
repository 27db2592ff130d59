//! What a statement does with each parameter, so that an error is blamed only on one that can cause it.

use std::collections::HashMap;

use tokio_postgres::types::{Oid, Type};

use super::tree::Node;
use crate::postgres::Uses;

/// Built-in functions that pass text on, and cannot fail.
const TRANSPARENT: [&str; 8] =
    ["anytextcat", "btrim", "concat", "lower", "textanycat", "textcat", "upper", "text"];
const IMPLICIT_CAST: &str = "2";

/// One for each of `count` parameters. `builtins` names the built-in functions that the queries call.
pub fn parameter_uses(queries: &[Node], builtins: &HashMap<Oid, String>, count: usize) -> Vec<Uses> {
    let mut walk = Walk { builtins, found: vec![Uses::default(); count] };
    queries.iter().for_each(|query| walk.visit(query, Uses::PASSED));
    walk.found
}

struct Walk<'a> {
    builtins: &'a HashMap<Oid, String>,
    found: Vec<Uses>,
}

impl Walk<'_> {
    /// `uses` is what becomes of the node's value.
    fn visit(&mut self, node: &Node, uses: Uses) {
        if node.kind == "PARAM" && node.is("paramkind", "0") {
            let index = node.number::<usize>("paramid").and_then(|id| id.checked_sub(1));
            if let Some(found) = index.and_then(|index| self.found.get_mut(index)) {
                *found = *found | uses;
            }
        }
        for (field, value) in node.fields() {
            for (place, child) in value.nodes().into_iter().enumerate() {
                let uses = match (node.kind, field) {
                    ("QUERY", "limitCount" | "limitOffset") => Uses::COUNT,
                    ("QUERY", "rtable" | "cteList") => Uses::PASSED,
                    ("NULLTEST" | "DISTINCTEXPR" | "ROWCOMPAREEXPR", _) | (_, "quals" | "havingQual") => {
                        Uses::default()
                    }
                    ("COERCEVIAIO" | "COERCETODOMAIN" | "SUBSCRIPTINGREF" | "XMLEXPR" | "JSONEXPR", _) => {
                        uses | Uses::COMPUTED
                    }
                    ("FUNCEXPR" | "OPEXPR" | "SCALARARRAYOPEXPR" | "WINDOWFUNC", _) => {
                        self.argument(node, place, uses)
                    }
                    _ => uses,
                };
                self.visit(child, uses);
            }
        }
    }

    fn argument(&self, call: &Node, place: usize, uses: Uses) -> Uses {
        let function =
            ["funcid", "opfuncid", "winfnoid"].into_iter().find_map(|field| call.number::<Oid>(field));
        let is_test =
            call.kind == "SCALARARRAYOPEXPR" || call.number("opresulttype") == Some(Type::BOOL.oid());
        match function.and_then(|function| self.builtins.get(&function)) {
            Some(name) if ["regex", "like", "similar"].iter().any(|part| name.contains(part)) => {
                Uses::PATTERN
            }
            _ if is_test => Uses::default(),
            None => Uses::PASSED,
            Some(name) if TRANSPARENT.contains(&name.as_str()) => uses,
            // A cast that makes a value comparable only widens it.
            _ if call.is("funcformat", IMPLICIT_CAST) && !uses.has(Uses::PASSED) => uses,
            Some(name) if place == 1 && (name.contains("div") || name.ends_with("mod")) => {
                uses | Uses::DIVISOR | Uses::COMPUTED
            }
            Some(_) => uses.without(Uses::PASSED) | Uses::COMPUTED,
        }
    }
}
