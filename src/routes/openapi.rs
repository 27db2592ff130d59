//! An OpenAPI 3.1 document, made from the route files and the types that Postgres reports.

use actix_web::http::{Method, StatusCode};
use serde_json::{Map, Value, json};
use tokio_postgres::types::{Field, Kind, Type};

use super::file::Origin;
use super::{Route, RouteTable};
use crate::endpoint::Plan;
use crate::postgres::base_type;

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    In,
    Out,
}

pub fn openapi(table: &RouteTable, server: &str) -> Value {
    let mut paths = json!({});
    for route in table.routes.iter().filter(|route| route.file.directives.policy.upstream.is_none()) {
        if let Some(plan) = &*route.endpoint(true).plan() {
            paths[&route.file.path][route.file.method.as_str().to_lowercase()] = operation(route, plan);
        }
    }
    let text = json!({"type": "string"});
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Larder", "version": env!("CARGO_PKG_VERSION")},
        "servers": [{"url": server}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer", "bearerFormat": "JWT"}},
            "responses": {"Problem": {
                "description": "An error, as in RFC 9457.",
                "content": {"application/problem+json": {"schema": {
                    "type": "object",
                    "required": ["title", "status", "code", "detail", "request_id"],
                    "properties": {
                        "type": text, "title": text, "status": {"type": "integer"}, "code": text,
                        "detail": text, "parameter": text, "request_id": text,
                    },
                }}},
            }},
        },
    })
}

fn operation(route: &Route, plan: &Plan) -> Value {
    let file = &route.file;
    let (summary, description) = file.description.split_once('\n').unwrap_or((&file.description, ""));
    let words =
        file.path.split(|character: char| !character.is_alphanumeric()).filter(|word| !word.is_empty());
    let mut operation = json!({
        "operationId": words.fold(file.method.as_str().to_lowercase(), |id, word| format!("{id}_{word}")),
        "summary": summary,
        "description": description,
        "security": if file.directives.policy.is_public { json!([]) } else if file.directives.policy.has_optional_token { json!([{}, {"token": []}]) } else { json!([{"token": []}]) },
        "responses": responses(route, plan),
    });

    let (mut parameters, mut body, mut takes_any_body) = (Vec::new(), json!({}), false);
    for ((name, origin), kind) in file.parameter_names().zip(&file.origins).zip(&plan.inspection.parameters) {
        let (mut schema, is_required) = (schema(kind, Direction::In), origin.default().is_none());
        if let Some(Some(text)) = origin.default().filter(|_| schema["type"] != "array") {
            let typed = serde_json::from_str(text).ok().filter(|_| schema["type"] != "string");
            schema["default"] = typed.unwrap_or(json!(text));
        }
        match origin {
            Origin::Claim(_) => {}
            Origin::WholeBody => takes_any_body = true,
            Origin::Path(_) => {
                parameters.push(json!({"name": name, "in": "path", "required": true, "schema": schema}))
            }
            Origin::Named { .. } if [Method::GET, Method::DELETE].contains(&file.method) => parameters
                .push(json!({"name": name, "in": "query", "required": is_required, "schema": schema})),
            Origin::Named { .. } => add_field(&mut body, &[name.to_owned()], schema, is_required),
            Origin::Field { path, .. } => add_field(&mut body, path, schema, is_required),
        }
    }
    operation["parameters"] = parameters.into();
    if takes_any_body || body.get("properties").is_some() {
        let is_required = takes_any_body || body.get("required").is_some();
        operation["requestBody"] =
            json!({"required": is_required, "content": {"application/json": {"schema": body}}});
    }
    operation
}

/// Adds the field at `path` to the schema of an object.
fn add_field(object: &mut Value, path: &[String], schema: Value, is_required: bool) {
    let Some((name, rest)) = path.split_first() else {
        *object = if is_required { schema } else { or_null(schema) };
        return;
    };
    object["type"] = "object".into();
    if is_required {
        let mut required = object["required"].as_array().cloned().unwrap_or_default();
        required.retain(|listed| listed != name);
        required.push(name.as_str().into());
        object["required"] = required.into();
    }
    add_field(&mut object["properties"][name], rest, schema, is_required);
}

fn responses(route: &Route, plan: &Plan) -> Value {
    let mut success = json!({"description": plan.status.canonical_reason()});
    if !plan.inspection.columns.is_empty() && plan.status != StatusCode::NO_CONTENT {
        let row = object(plan.inspection.columns.iter().map(|(name, kind)| (name.as_str(), kind)));
        let schema = if route.file.directives.policy.one.is_some() {
            row
        } else {
            json!({"type": "array", "items": row})
        };
        success["content"] = json!({"application/json": {"schema": schema}});
    }
    let problem = json!({"$ref": "#/components/responses/Problem"});
    let mut responses = json!({plan.status.as_str(): success, "4XX": problem, "5XX": problem});
    if route.file.method == Method::GET {
        responses["304"] = json!({"description": "The ETag in If-None-Match is still current."});
    }
    responses
}

/// Postgres does not say which of a statement's columns can be null, so all can.
fn object<'a>(fields: impl Iterator<Item = (&'a str, &'a Type)>) -> Value {
    let properties: Map<String, Value> =
        fields.map(|(name, kind)| (name.to_owned(), or_null(schema(kind, Direction::Out)))).collect();
    json!({"type": "object", "required": properties.keys().collect::<Vec<_>>(), "properties": properties})
}

fn schema(kind: &Type, direction: Direction) -> Value {
    let kind = base_type(kind);
    let integer = |format: &str, most: i64| match direction {
        Direction::In => json!({"type": "integer", "format": format, "minimum": -most - 1, "maximum": most}),
        Direction::Out => json!({"type": "integer", "format": format}),
    };
    match (kind, kind.kind(), direction) {
        (&Type::BOOL, ..) => json!({"type": "boolean"}),
        (&Type::INT2, ..) => integer("int32", i16::MAX.into()),
        (&Type::INT4, ..) => integer("int32", i32::MAX.into()),
        (&Type::INT8, ..) => integer("int64", i64::MAX),
        (&Type::NUMERIC | &Type::FLOAT4 | &Type::FLOAT8, _, Direction::In) => json!({"type": "number"}),
        (&Type::NUMERIC | &Type::FLOAT4 | &Type::FLOAT8, ..) => {
            json!({"type": ["number", "string"], "pattern": "^(NaN|-?Infinity)$"})
        }
        (&Type::UUID, ..) => json!({"type": "string", "format": "uuid"}),
        (&Type::DATE, ..) => json!({"type": "string", "format": "date"}),
        (&Type::TIMESTAMPTZ, ..) => json!({"type": "string", "format": "date-time"}),
        (&Type::JSON | &Type::JSONB, ..) | (_, Kind::Pseudo, _) => json!({}),
        (_, Kind::Enum(labels), _) => json!({"type": "string", "enum": labels}),
        (_, Kind::Array(element), Direction::In) => {
            json!({"type": "array", "items": schema(element, direction)})
        }
        (_, Kind::Array(element), _) => {
            json!({"type": "array", "items": or_null(schema(element, direction))})
        }
        (_, Kind::Composite(fields), Direction::Out) => {
            object(fields.iter().map(|field| (field.name(), field.type_())))
        }
        (_, Kind::Composite(fields), Direction::In) => {
            let field = |field: &Field| (field.name().to_owned(), or_null(schema(field.type_(), direction)));
            let properties: Map<String, Value> = fields.iter().map(field).collect();
            json!({"type": "object", "properties": properties, "additionalProperties": false})
        }
        _ => json!({"type": "string"}),
    }
}

fn or_null(mut schema: Value) -> Value {
    match schema.get_mut("type") {
        Some(Value::Array(types)) => types.push("null".into()),
        Some(single) => *single = json!([single.clone(), "null"]),
        None => {}
    }
    if let Some(Value::Array(labels)) = schema.get_mut("enum") {
        labels.push(Value::Null);
    }
    schema
}
