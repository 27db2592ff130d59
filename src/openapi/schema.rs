//! JSON schemas, for Postgres's types and for outlines.

use serde_json::{Map, Value, json};
use tokio_postgres::types::{Field, Kind, Type};

use crate::outline::{Form, Outline};
use crate::postgres::base_type;

/// Swagger UI would show a schema with nothing in it as a string.
fn any() -> Value {
    json!({"description": "Any JSON.", "examples": [{}]})
}

pub fn of_outline(Outline { form, is_nullable }: &Outline) -> Value {
    let schema = match form {
        Form::Unknown | Form::Nothing => any(),
        // JSON has no number for these three.
        Form::Scalar(Type::NUMERIC | Type::FLOAT4 | Type::FLOAT8) => {
            json!({"type": ["number", "string"], "pattern": "^(NaN|-?Infinity)$", "examples": [1.5]})
        }
        Form::Scalar(kind) => of_scalar(kind),
        Form::Array(item) => json!({"type": "array", "items": of_outline(item)}),
        Form::Map(value) => json!({"type": "object", "additionalProperties": of_outline(value)}),
        Form::Object(fields) => of_fields(fields),
    };
    if *is_nullable { or_null(schema) } else { schema }
}

pub fn of_fields(fields: &[(String, Outline)]) -> Value {
    let properties: Map<String, Value> =
        fields.iter().map(|(name, it)| (name.clone(), of_outline(it))).collect();
    json!({"type": "object", "required": properties.keys().collect::<Vec<_>>(), "properties": properties})
}

pub fn of_parameter(kind: &Type) -> Value {
    let (kind, text_like) =
        (base_type(kind), |example: &str| json!({"type": "string", "examples": [example]}));
    match (kind, kind.kind()) {
        (&Type::INT2, _) => {
            json!({"type": "integer", "minimum": i16::MIN, "maximum": i16::MAX, "examples": [1]})
        }
        (&Type::NUMERIC | &Type::FLOAT4 | &Type::FLOAT8, _) => json!({"type": "number"}),
        (&Type::JSON | &Type::JSONB, _) | (_, Kind::Pseudo) => any(),
        (&Type::TIMESTAMP, _) => text_like("2027-01-31T12:00:00"),
        (&Type::TIME | &Type::TIMETZ, _) => text_like("12:00:00"),
        (&Type::INTERVAL, _) => text_like("1 day"),
        (&Type::INET | &Type::CIDR, _) => text_like("192.0.2.1"),
        (_, Kind::Array(element)) => json!({"type": "array", "items": of_parameter(element)}),
        (_, Kind::Composite(fields)) => {
            let field = |field: &Field| (field.name().to_owned(), or_null(of_parameter(field.type_())));
            let properties: Map<String, Value> = fields.iter().map(field).collect();
            json!({"type": "object", "properties": properties, "additionalProperties": false})
        }
        _ => of_scalar(kind),
    }
}

fn of_scalar(kind: &Type) -> Value {
    match (kind, kind.kind()) {
        (&Type::BOOL, _) => json!({"type": "boolean"}),
        (&Type::INT2 | &Type::INT4, _) => json!({"type": "integer", "format": "int32", "examples": [1]}),
        (&Type::INT8, _) => json!({"type": "integer", "format": "int64", "examples": [1]}),
        (&Type::UUID, _) => json!({"type": "string", "format": "uuid"}),
        (&Type::DATE, _) => json!({"type": "string", "format": "date"}),
        (&Type::TIMESTAMPTZ, _) => json!({"type": "string", "format": "date-time"}),
        (_, Kind::Enum(labels)) => json!({"type": "string", "enum": labels}),
        _ => json!({"type": "string"}),
    }
}

pub fn or_null(mut schema: Value) -> Value {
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

/// With only what is required, so that sending it as it is changes no more than it must.
pub fn example(schema: &Value) -> Value {
    match (schema["type"].as_str(), schema["format"].as_str()) {
        _ if !schema["enum"].is_null() => schema["enum"][0].clone(),
        (Some("integer" | "number"), _) => json!(1),
        (Some("boolean"), _) => json!(false),
        (Some("array"), _) => json!([]),
        (_, Some("uuid")) => json!("00000000-0000-0000-0000-000000000000"),
        (_, Some("date")) => json!("2027-01-31"),
        (_, Some("date-time")) => json!("2027-01-31T12:00:00Z"),
        (Some("string"), _) => schema["examples"].get(0).cloned().unwrap_or(json!("example")),
        _ => {
            let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
            Value::Object(
                required.map(|name| (name.to_owned(), example(&schema["properties"][name]))).collect(),
            )
        }
    }
}
