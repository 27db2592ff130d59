//! What a statement does with each parameter, so that an error is blamed only on one that can cause it.

use std::collections::HashMap;

use tokio_postgres::types::{Oid, Type};

use super::dates::parses_a_date;
use crate::dependencies::tree::Node;
use crate::postgres::Uses;

/// Built-in functions that pass text on, and cannot fail.
const TRANSPARENT: [&str; 4] = ["btrim", "lower", "upper", "text"];
const JOINING: [&str; 4] = ["anytextcat", "concat", "textanycat", "textcat"];
const NOT_FOR_ALL_NUMBERS: [&str; 9] =
    ["ln", "log", "log10", "sqrt", "power", "pow", "dpow", "numeric_power", "dsqrt"];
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
        if node.is_parameter() {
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
                    _ if parses_a_date(node) => uses | Uses::COMPUTED | Uses::DATE,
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
            Some(name) if JOINING.contains(&name.as_str()) => uses | Uses::PART,
            // A cast that makes a value comparable only widens it.
            _ if call.is("funcformat", IMPLICIT_CAST) && !uses.has(Uses::PASSED) => uses,
            Some(name)
                if place == 1 && (name.contains("div") || name.ends_with("mod"))
                    || NOT_FOR_ALL_NUMBERS.contains(&name.as_str()) =>
            {
                uses | Uses::DIVISOR | Uses::COMPUTED
            }
            Some(_) if uses.has(Uses::DIVISOR) && call.kind == "OPEXPR" => {
                uses.without(Uses::PASSED) | Uses::PART
            }
            Some(_) => uses.without(Uses::PASSED) | Uses::COMPUTED,
        }
    }
}

/// Whether a statement turns a jsonb parameter into text.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum AsText {
    Never,
    /// By a cast, by joining it to text, or somewhere after it has passed through an expression.
    Perhaps,
    Silently,
}

pub fn as_text(queries: &[Node], index: usize) -> AsText {
    const JOINS_TEXT: [Oid; 2] = [2003, 2004];
    fn is_parameter(node: &Node, index: usize) -> bool {
        node.is_parameter() && node.number("paramid") == Some(index + 1)
            || node.kind == "COALESCEEXPR" && node.list("args").iter().any(|it| is_parameter(it, index))
    }
    let how = |node: &Node| match node.kind {
        _ if !["arg", "args"].iter().flat_map(|field| node.list(field)).any(|it| is_parameter(it, index)) => {
            if node.kind == "COERCEVIAIO" && node.is("coerceformat", IMPLICIT_CAST) {
                AsText::Perhaps
            } else {
                AsText::Never
            }
        }
        "COERCEVIAIO" if node.number("resulttype") == Some(Type::JSON.oid()) => AsText::Never,
        "COERCEVIAIO" if node.is("coerceformat", IMPLICIT_CAST) => AsText::Silently,
        "COERCEVIAIO" => AsText::Perhaps,
        _ if node.number("opfuncid").is_some_and(|it| JOINS_TEXT.contains(&it)) => AsText::Perhaps,
        _ => AsText::Never,
    };
    queries.iter().flat_map(Node::descendants).map(how).max().unwrap_or(AsText::Never)
}
