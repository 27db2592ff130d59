//! Writes an expression as SQL again, if it has one result for a request.

use postgres_protocol::escape::escape_literal;
use tokio_postgres::types::{Oid, Type};

use super::claims::{is_of_the_request, reads_only_claims};
use super::graph::Value;
use super::tree::{self, Node};
use super::walk::{Walk, variable};
use crate::postgres::{FIRST_USER_OID, holds_a_date};

pub const SCALAR_SUBLINK: &str = "4";
const DEFAULT_COLLATION: Oid = 100;
/// No setting changes how these are read from text.
const PLAIN_TYPES: [Type; 5] = [Type::INT4, Type::INT8, Type::JSON, Type::JSONB, Type::UUID];

impl<'a> Walk<'a> {
    pub fn value(&self, level: usize, node: &'a Node) -> Option<Value> {
        let parts = |field: &str| {
            node.list(field).into_iter().map(|part| self.value(level, part)).collect::<Option<Vec<_>>>()
        };
        let is_own_text = self.levels[level].context.functions.is_empty();
        let is_foreign = self.levels[level].context.has_other_settings;
        if node
            .number("inputcollid")
            .is_some_and(|collation: Oid| ![0, DEFAULT_COLLATION].contains(&collation))
        {
            return None;
        }
        match node.kind {
            // A literal in a recorded statement's own text stands for any value.
            "CONST"
                if self.is_recorded
                    && is_own_text
                    && !node.is("location", "-1")
                    && node.number("consttype") != Some(Type::BOOL.oid()) =>
            {
                None
            }
            "CONST" => self.constant(node),
            "PARAM"
                if self.is_recorded
                    && node.number("paramtype").is_some_and(|kind| !self.is_read_alike(kind)) =>
            {
                None
            }
            "PARAM" | "VAR" if let Some((level, argument)) = self.argument(level, node) => {
                self.value(level, argument)
            }
            "PARAM" if node.is("paramkind", "0") && is_own_text => {
                let number: usize = node.number("paramid")?;
                Some(parameter(number - 1, self.parameters.get(number - 1)?, node.number("paramtype")?))
            }
            "RELABELTYPE" | "COERCEVIAIO" | "COERCETODOMAIN"
                if !is_foreign
                    || node.kind == "RELABELTYPE"
                    || PLAIN_TYPES.iter().any(|it| node.number("resulttype") == Some(it.oid())) =>
            {
                let (inner, kind) = (parts("arg")?.pop()?, node.number("resulttype")?);
                let text_family = self.catalog.family(Type::TEXT.oid());
                // Between other types, a cast could find a function where the statement went through text.
                if node.kind == "COERCEVIAIO"
                    && [inner.kind, kind].iter().all(|&it| self.catalog.family(it) != text_family)
                {
                    return None;
                }
                let sql = format!("({})::{}", inner.sql, self.catalog.types.get(&kind)?.full_name.as_ref()?);
                Some(Value { sql, kind, can_fail: inner.can_fail || node.kind != "RELABELTYPE", ..inner })
            }
            "FUNCEXPR" | "OPEXPR" if !node.is("funcretset", "true") && !node.is("opretset", "true") => {
                self.call(level, node)
            }
            "COALESCEEXPR" => {
                Some(function("coalesce", "coalesce", &parts("args")?, node.number("coalescetype")?))
            }
            "NULLIFEXPR" if node.number::<Oid>("opno")? < FIRST_USER_OID => {
                Some(function("nullif", "nullif", &parts("args")?, node.number("opresulttype")?))
            }
            "NULLTEST" => {
                let test = if node.is("nulltesttype", "0") { "is null" } else { "is not null" };
                Some(test_of(&parts("arg")?.pop()?, test))
            }
            "ARRAYEXPR" if node.has("elements") => {
                let list = function("", "", &parts("elements")?, node.number("array_typeid")?);
                let brackets = |text: &str| format!("array[{}]", &text[1..text.len() - 1]);
                Some(Value { sql: brackets(&list.sql), shown: brackets(&list.shown), ..list })
            }
            "SQLVALUEFUNCTION" if !is_foreign => {
                let name = ["current_role", "current_user", "user", "session_user"]
                    .get(node.number::<usize>("op")?.checked_sub(9)?)?;
                Some(Value {
                    sql: (*name).into(),
                    shown: (*name).into(),
                    uses_a_parameter: true,
                    ..function("", "", &[], Type::NAME.oid())
                })
            }
            // `(select auth.uid())`, as policies are often written.
            "SUBLINK" if node.is("subLinkType", SCALAR_SUBLINK) => {
                let query = node.child("subselect")?;
                let is_bare = ["rtable", "havingQual", "limitCount", "limitOffset"]
                    .iter()
                    .all(|field| !query.has(field))
                    && query.descendants().all(|it| it.kind != "VAR" && !it.has("quals"));
                self.value(level, query.nth("targetList", 1).filter(|_| is_bare)?.child("expr")?)
            }
            _ => None,
        }
    }

    /// Whether a value of this type means the same under any settings. A date does if it is written year first.
    fn is_read_alike(&self, kind: Oid) -> bool {
        let family = |kind: Oid| self.catalog.family(kind);
        match (Type::from_oid(kind), self.catalog.types.get(&kind)) {
            (Some(known), _) => {
                known == Type::DATE
                    || !holds_a_date(&known)
                        && !["interval", "money", "reg"].iter().any(|it| known.name().contains(it))
            }
            (None, Some(own)) if own.element != 0 => self.is_read_alike(own.element),
            (None, Some(own)) => {
                !own.labels.is_empty()
                    || own.full_name.as_ref().is_some_and(|it| it.ends_with(".citext"))
                    || [Type::INT8, Type::TEXT, Type::UUID]
                        .iter()
                        .any(|it| family(kind).is_some() && family(it.oid()) == family(kind))
            }
            (None, None) => false,
        }
    }

    /// A call whose arguments are values. It may return a set.
    pub fn call(&self, level: usize, node: &'a Node) -> Option<Value> {
        let is_operator = node.kind == "OPEXPR";
        let oid = if is_operator {
            self.catalog.operators.get(&node.number("opno")?)?.function
        } else {
            node.number("funcid")?
        };
        let (called, kind) = (
            self.catalog.functions.get(&oid)?,
            node.number("funcresulttype").or(node.number("opresulttype"))?,
        );
        let is_constant = called.volatility == 'i' && oid < FIRST_USER_OID;
        let context = &self.levels[level].context;
        let is_same_outside = || {
            !context.has_other_claims && is_of_the_request(node).unwrap_or_else(|| reads_only_claims(called))
        };
        if called.volatility == 'v' || context.has_other_settings && !is_constant && !is_same_outside() {
            return None;
        }
        let mut arguments =
            node.list("args").into_iter().map(|it| self.value(level, it)).collect::<Option<Vec<_>>>()?;
        if let Some(last) = arguments.last_mut().filter(|_| node.is("funcvariadic", "true")) {
            last.sql.insert_str(0, "variadic ");
        }
        let mut call = function(called.full_name.as_ref()?, &called.name, &arguments, kind);
        match &arguments[..] {
            [left, right] if is_operator => {
                let name = self.catalog.operators[&node.number("opno")?].full_name.rsplit('.').next()?;
                call.shown = format!("{} {name} {}", left.shown, right.shown);
            }
            [cast, ..] if !is_operator && !node.is("funcformat", "0") => call.shown.clone_from(&cast.shown),
            _ => {}
        }
        Some(Value { can_fail: true, uses_a_parameter: call.uses_a_parameter || !is_constant, ..call })
    }

    /// The argument, and its level, that a function's parameter stands for.
    pub fn argument(&self, level: usize, node: &'a Node) -> Option<(usize, &'a Node)> {
        if let Some((levels_up, index, column)) = variable(node) {
            let level = self
                .above(level, levels_up)
                .filter(|&body| body > 0 && index == 1 && self.above(body, 1).is_none())?;
            let named =
                self.entry(level, 1)?.child("subquery")?.nth("targetList", column.try_into().ok()?)?;
            return self.argument(level, named.child("expr")?);
        }
        let (caller, call) = self.levels[level].context.call.filter(|_| node.is("paramkind", "0"))?;
        let place: usize = node.number("paramid")?;
        let by_name = call.list("args").into_iter().find(|it| it.number("argnumber") == Some(place - 1));
        let by_place = || call.nth("args", place).filter(|it| it.kind != "NAMEDARGEXPR");
        Some((caller, by_name.map_or_else(by_place, |named| named.child("arg"))?))
    }

    /// The bytes are as they lie in a little-endian server's memory.
    fn constant(&self, node: &Node) -> Option<Value> {
        let kind: Oid = node.number("consttype")?;
        let described = self.catalog.types.get(&kind)?;
        let name = described.full_name.as_ref()?;
        let literal = |text: &str| format!("{}::{name}", escape_literal(text));
        let (sql, shown) = match (node.get("constvalue"), Type::from_oid(kind)) {
            (tree::Value::Null, _) => (format!("null::{name}"), "null".to_owned()),
            (tree::Value::Bytes(bytes), known) => {
                let number = bytes.first_chunk().copied().map(i64::from_le_bytes);
                let text = match known {
                    Some(Type::INT8) => number?.to_string(),
                    Some(Type::INT4) => (number? as i32).to_string(),
                    Some(Type::INT2) => (number? as i16).to_string(),
                    Some(Type::BOOL) => (bytes.first()? != &0).to_string(),
                    Some(Type::UUID) => bytes.iter().map(|byte| format!("{byte:02x}")).collect(),
                    // A Julian day, which no DateStyle changes.
                    Some(Type::DATE) => {
                        format!("J{}", (number? as i32).checked_add(2_451_545).filter(|&day| day > 0)?)
                    }
                    _ if !described.labels.is_empty() => described.labels.get(&(number? as Oid))?.clone(),
                    // Another encoding's text is UTF-8 only where it is ASCII.
                    Some(Type::TEXT | Type::VARCHAR | Type::BPCHAR) => {
                        let (length, text) = bytes
                            .split_first_chunk()
                            .filter(|(_, text)| text.is_ascii() || self.catalog.is_utf8)?;
                        str::from_utf8(text)
                            .ok()
                            .filter(|_| u32::from_le_bytes(*length) as usize == bytes.len() << 2)?
                            .into()
                    }
                    _ => return None,
                };
                let is_bare = node.is("constbyval", "true") && described.labels.is_empty();
                (
                    literal(&text),
                    if kind == Type::DATE.oid() {
                        "a date".into()
                    } else if is_bare {
                        text
                    } else {
                        escape_literal(&text)
                    },
                )
            }
            _ => return None,
        };
        Some(Value { sql, shown, kind, uses_a_parameter: false, can_fail: false })
    }
}

pub fn parameter(index: usize, name: &str, kind: Oid) -> Value {
    Value {
        sql: format!("${}", index + 1),
        shown: format!(":{name}"),
        kind,
        uses_a_parameter: true,
        can_fail: false,
    }
}

/// `test` is what follows the value, such as `is null`.
pub fn test_of(value: &Value, test: &str) -> Value {
    let (sql, shown) = (format!("({} {test})", value.sql), format!("{} {test}", value.shown));
    Value { sql, shown, kind: Type::BOOL.oid(), ..*value }
}

fn function(name: &str, shown: &str, arguments: &[Value], kind: Oid) -> Value {
    let list = |part: fn(&Value) -> &str| arguments.iter().map(part).collect::<Vec<_>>().join(", ");
    Value {
        sql: format!("{name}({})", list(|it| &it.sql)),
        shown: format!("{shown}({})", list(|it| &it.shown)),
        kind,
        uses_a_parameter: arguments.iter().any(|it| it.uses_a_parameter),
        can_fail: arguments.iter().any(|it| it.can_fail),
    }
}
