//! What a route takes.

use actix_web::http::Method;
use serde_json::{Value, json};

use super::schema::{example, of_parameter, or_null};
use crate::inspect::Inspection;
use crate::routes::{Origin, RouteFile};

/// The name, origin and schema of each of the statement's parameters.
fn all<'a>(
    file: &'a RouteFile,
    inspection: &'a Inspection,
) -> impl Iterator<Item = (&'a str, &'a Origin, Value)> {
    file.parameter_names().zip(&file.origins).zip(&inspection.parameters).map(|((name, origin), kind)| {
        let mut schema = of_parameter(kind);
        if let Some(Some(text)) = origin.default().filter(|_| schema["type"] != "array") {
            match (schema["type"].as_str(), serde_json::from_str::<Value>(text)) {
                (Some("string"), _) => schema["default"] = json!(text),
                (Some("boolean"), Ok(Value::Number(_))) | (_, Err(_)) => {}
                (_, Ok(typed)) => schema["default"] = typed,
            }
        }
        (name, origin, schema)
    })
}

fn takes_a_query(file: &RouteFile) -> bool {
    [Method::GET, Method::DELETE].contains(&file.method)
}

pub fn parameters(file: &RouteFile, inspection: &Inspection) -> Vec<Value> {
    let in_path = file.path.split('/').filter_map(|it| it.strip_prefix('{')?.strip_suffix('}')).map(|name| {
        let schema =
            all(file, inspection).find(|it| it.0 == name).map_or(json!({"type": "string"}), |it| it.2);
        json!({"name": name, "in": "path", "required": true, "schema": schema})
    });
    let in_query = all(file, inspection).filter(|it| takes_a_query(file) && matches!(it.1, Origin::Named { .. })).map(
        |(name, origin, schema)| json!({"name": name, "in": "query", "required": origin.default().is_none(), "schema": schema}),
    );
    in_path.chain(in_query).collect()
}

pub fn body(file: &RouteFile, inspection: &Inspection) -> Option<Value> {
    let (mut body, mut takes_any) = (json!({}), false);
    for (name, origin, schema) in all(file, inspection) {
        let is_required = origin.default().is_none();
        match origin {
            Origin::WholeBody => takes_any = true,
            Origin::Named { .. } if !takes_a_query(file) => {
                add_field(&mut body, &[name.into()], schema, is_required)
            }
            Origin::Field { path, .. } => add_field(&mut body, path, schema, is_required),
            _ => {}
        }
    }
    (takes_any || body.get("properties").is_some()).then(|| {
        json!({
            "required": takes_any || body.get("required").is_some(),
            "content": {"application/json": {"example": example(&body), "schema": body}},
        })
    })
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
