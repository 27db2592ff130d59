//! The outline of an expression: what builds JSON, and what cannot be null.

use tokio_postgres::types::{Oid, Type};

use super::rows::{Scope, names};
use super::{Form, Outline, is_json};
use crate::dependencies::tree::{Node, Value};
use crate::dependencies::type_of;
use crate::postgres::FIRST_USER_OID;

const NEVER_NULL: &str =
    "clock_timestamp concat count dense_rank gen_random_uuid now pg_sleep random rank row_number";
/// These are null only if an argument is, and as aggregates also if there is no row.
const NULL_FOR_NULL: &str = "abs avg bool_and bool_or btrim ceil char_length floor initcap left length lower ltrim \
    max md5 min replace right round rtrim string_agg substr sum trunc upper";
const PLAIN_OPERATORS: &str = "+ - * / % || = <> < <= > >= ~~ ~~*";
/// A range has no `lower` if it is open, and some geometric operators give null.
const PLAIN_TYPES: [Type; 14] = [
    Type::BOOL,
    Type::INT2,
    Type::INT4,
    Type::INT8,
    Type::NUMERIC,
    Type::FLOAT4,
    Type::FLOAT8,
    Type::TEXT,
    Type::VARCHAR,
    Type::UUID,
    Type::DATE,
    Type::TIMESTAMP,
    Type::TIMESTAMPTZ,
    Type::INTERVAL,
];
/// The header of a jsonb array with no items, on a little-endian server.
const EMPTY_JSONB_ARRAY: &[u8] = &[0, 0, 0, 0x40];

impl Scope<'_> {
    pub fn expression(&self, node: &Node) -> Outline {
        let proved = self.known.take_step().and_then(|()| self.prove(node));
        match (proved, result_type(node)) {
            (Some(proved), Some(oid)) => match self.known.kind(oid) {
                Some(kind) if !self.known.has_own_json(oid) => proved.cast(&kind),
                _ => Outline::UNKNOWN,
            },
            (None, Some(oid)) => self.typed(oid),
            (proved, None) => proved.unwrap_or(Outline::UNKNOWN),
        }
    }

    pub fn typed(&self, oid: Oid) -> Outline {
        self.known
            .kind(oid)
            .filter(|_| !self.known.has_own_json(oid))
            .map_or(Outline::UNKNOWN, |it| Outline::of(&it))
    }

    /// Where the form is unknown, the node's type then gives it.
    fn prove(&self, node: &Node) -> Option<Outline> {
        let all =
            |field: &str| node.list(field).into_iter().map(|it| self.expression(it)).collect::<Vec<_>>();
        let boolean = |is_nullable| Outline::new(Form::Scalar(Type::BOOL), is_nullable);
        Some(match node.kind {
            "VAR" => self.variable(node)?,
            "CONST" => constant(node),
            "TARGETENTRY" => all("expr").pop()?,
            "RELABELTYPE" | "COERCETODOMAIN" | "COLLATEEXPR" => all("arg").pop()?,
            "COERCEVIAIO" | "ARRAYCOERCEEXPR" => {
                let from = result_type(node.child("arg")?).and_then(|oid| self.known.kind(oid));
                let inner = all("arg").pop()?;
                if from.is_some_and(|it| is_json(&it)) {
                    inner
                } else {
                    Outline::new(Form::Unknown, inner.is_nullable)
                }
            }
            "COALESCEEXPR" | "MINMAXEXPR" => {
                let is_nullable = all("args").iter().all(|it| it.is_nullable);
                Outline::new(any_of(all("args")).form, is_nullable)
            }
            "CASEEXPR" => any_of([all("args"), all("defresult")].concat()),
            "CASEWHEN" => all("result").pop()?,
            "NULLTEST" | "BOOLEANTEST" | "DISTINCTEXPR" => boolean(false),
            "BOOLEXPR" => boolean(all("args").iter().any(|it| it.is_nullable)),
            "ARRAYEXPR" => any_of(all("elements")).array_of(),
            "ROWEXPR" => {
                let names = names(node.get("colnames")).chain(std::iter::repeat(String::new()));
                Outline::new(Form::Object(names.zip(all("args")).collect()), false)
            }
            "SUBLINK" => {
                let inner = self.inner(node.child("subselect")?)?;
                match node.word("subLinkType")? {
                    "0" => boolean(false),
                    "4" => inner.output(1)?.or_null_if(!inner.has_one_row()),
                    "6" => inner.output(1)?.array_of(),
                    _ => boolean(true),
                }
            }
            "OPEXPR" => {
                let oid = node.number("opno").filter(|&oid| oid < FIRST_USER_OID)?;
                let name = self.known.catalog.operators.get(&oid)?.full_name.rsplit('.').next()?;
                is_listed(PLAIN_OPERATORS, name).then(|| null_for_null(&all("args")))?
            }
            "FUNCEXPR" | "AGGREF" | "WINDOWFUNC" => self.call(node, all("args"))?,
            _ => return None,
        })
    }

    fn call(&self, node: &Node, mut arguments: Vec<Outline>) -> Option<Outline> {
        let oid: Oid = ["funcid", "aggfnoid", "winfnoid"].iter().find_map(|field| node.number(field))?;
        if oid >= FIRST_USER_OID {
            return self.body(node, oid);
        }
        let name = self.known.catalog.functions.get(&oid)?.name.replace("jsonb", "json");
        // What an aggregate only sorts by comes after its arguments.
        arguments.truncate(node.list("args").iter().filter(|it| !it.is("resjunk", "true")).count());
        let has_rows = node.kind == "FUNCEXPR"
            || node.is("agglevelsup", "0") && self.query.has("groupClause") && !node.has("aggfilter");
        let is_cast = node.word("funcformat").is_some_and(|it| ["1", "2"].contains(&it));
        let outline = match name.as_str() {
            _ if node.is("funcvariadic", "true") => return None,
            name if is_listed(NEVER_NULL, name) => return Some(Outline::new(Form::Unknown, false)),
            // An infinite timestamp has no time of day.
            "time" | "timetz" => return None,
            "to_json" | "row_to_json" | "array_to_json" => {
                let is_nullable = arguments.iter().any(|it| it.is_nullable);
                arguments.into_iter().next()?.or_null_if(is_nullable)
            }
            name if is_cast || is_listed(NULL_FOR_NULL, name) => null_for_null(&arguments),
            "json_agg" | "array_agg" => arguments.pop()?.array_of(),
            "json_build_array" => any_of(arguments).array_of(),
            "json_object_agg" => Outline::new(Form::Map(arguments.pop()?.into()), false),
            "json_build_object" => {
                let keys = node.list("args").into_iter().step_by(2).map(text);
                let fields = keys.zip(arguments.into_iter().skip(1).step_by(2));
                Outline::new(
                    Form::Object(fields.map(|(key, it)| Some((key?, it))).collect::<Option<_>>()?),
                    false,
                )
            }
            _ => return None,
        };
        Some(outline.or_null_if(!has_rows))
    }

    /// Of a function in SQL. One that returns a single value gives null if its body finds no row.
    fn body(&self, call: &Node, oid: Oid) -> Option<Outline> {
        let body = self.inner(self.known.catalog.bodies.get(&oid)?)?;
        let kind = self.known.kind(call.number("funcresulttype")?).filter(|it| *it != Type::RECORD)?;
        let outline = match body.row()? {
            Outline { form: Form::Object(mut only), .. } if only.len() == 1 => {
                // Its one column may be the whole row, or the row's only field.
                let is_ambiguous =
                    matches!(Outline::of(&kind).form, Form::Object(fields) if fields.len() == 1);
                only.pop().filter(|_| !is_ambiguous)?.1
            }
            row => row,
        };
        Some(outline.or_null_if(call.is("funcretset", "false")))
    }
}

fn result_type(node: &Node) -> Option<Oid> {
    let fields =
        ["aggtype", "wintype", "casetype", "minmaxtype", "array_typeid", "row_typeid", "refrestype", "type"];
    type_of(node).or_else(|| fields.into_iter().find_map(|field| node.number(field))).filter(|&oid| oid != 0)
}

fn is_listed(list: &str, name: &str) -> bool {
    list.split(' ').any(|it| it == name)
}

fn any_of(all: Vec<Outline>) -> Outline {
    all.into_iter().fold(Outline::new(Form::Nothing, false), Outline::or)
}

fn null_for_null(arguments: &[Outline]) -> Outline {
    let is_plain = |it: &Outline| matches!(&it.form, Form::Scalar(kind) if PLAIN_TYPES.contains(kind));
    Outline::new(Form::Unknown, !arguments.iter().all(|it| is_plain(it) && !it.is_nullable))
}

fn constant(node: &Node) -> Outline {
    let Value::Bytes(bytes) = node.get("constvalue") else { return Outline::new(Form::Nothing, true) };
    match (node.number("consttype").and_then(Type::from_oid), bytes.get(4..)) {
        (Some(Type::JSON), Some(b"[]")) | (Some(Type::JSONB), Some(EMPTY_JSONB_ARRAY)) => {
            any_of(Vec::new()).array_of()
        }
        // A bare string among the arguments of a function that takes any type.
        (Some(Type::UNKNOWN), _) => Outline::new(Form::Scalar(Type::TEXT), false),
        _ => Outline::new(Form::Unknown, false),
    }
}

/// The text of a constant.
fn text(node: &Node) -> Option<String> {
    let Value::Bytes(bytes) = node.get("constvalue") else { return None };
    let bytes = match Type::from_oid(node.number("consttype")?)? {
        Type::UNKNOWN => bytes.strip_suffix(&[0])?,
        Type::TEXT => bytes.get(4..)?,
        _ => return None,
    };
    String::from_utf8(bytes.to_vec()).ok()
}
