//! What a route can answer.

use actix_web::http::{Method, StatusCode};
use serde_json::{Value, json};

use super::schema::of_fields;
use crate::inspect::Inspection;
use crate::routes::{Origin, RouteFile};

pub fn responses(file: &RouteFile, inspection: &Inspection) -> Value {
    let policy = &file.directives.policy;
    let status = policy.success(policy.upstream.is_some() || !inspection.columns.is_empty());
    let mut success = json!({"description": status.canonical_reason(), "headers": headers(file)});
    if policy.upstream.is_some() {
        return json!({"200": success, "default": {"description": "What the app answers, or a 502, 503 or 504."}});
    } else if !inspection.columns.is_empty() && status != StatusCode::NO_CONTENT {
        success["content"] = json!({"application/json": {"schema": answer(file, inspection)}});
    }
    let mut responses = json!({status.as_str(): success});
    if file.method == Method::GET {
        responses["304"] = json!({"description": "The ETag in If-None-Match is still current."});
    }
    let raised =
        inspection.raises.iter().map(|status| (status.to_string(), "`raised`: a function refused it."));
    let others = [("4XX".into(), "Another fault in the request."), ("5XX".into(), "A fault in the server.")];
    for (status, text) in errors(file).chain(raised).chain(others) {
        let before = responses[&status]["description"].as_str().map_or(String::new(), |it| format!("{it} "));
        responses[&status] = json!({
            "description": before + text,
            "content": {"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}},
        });
    }
    responses
}

fn answer(file: &RouteFile, inspection: &Inspection) -> Value {
    let mut row = of_fields(&inspection.outlines);
    if let Some(token) = &file.directives.token {
        let field =
            token.path.iter().try_fold(&mut row, |schema, name| schema.get_mut("properties")?.get_mut(name));
        let policy = &file.directives.policy;
        let kind = if policy.is_public || policy.has_optional_token {
            json!(["string", "null"])
        } else {
            json!("string")
        };
        field.into_iter().for_each(|field| *field = json!({"type": kind, "description": "A token."}));
    }
    if file.directives.policy.one.is_some() { row } else { json!({"type": "array", "items": row}) }
}

fn headers(file: &RouteFile) -> Value {
    let (policy, is_read) = (&file.directives.policy, file.method == Method::GET);
    let mut headers = json!({});
    for declared in &policy.headers {
        headers[&declared.name] = json!({"schema": {"type": "string"}});
    }
    if is_read {
        headers["ETag"] =
            json!({"description": "For If-None-Match and If-Match.", "schema": {"type": "string"}});
    }
    if is_read
        && policy.cache.unwrap_or(policy.is_public || policy.has_optional_token || policy.upstream.is_some())
    {
        headers["X-Cache"] = json!({
            "description": "HIT, MISS and BYPASS are current. STALE is the last copy, while the source is unreachable.",
            "schema": {"type": "string", "enum": ["HIT", "MISS", "BYPASS", "STALE"]},
        });
    }
    headers
}

fn errors(file: &RouteFile) -> impl Iterator<Item = (String, &'static str)> {
    let (policy, is_write) = (&file.directives.policy, file.method != Method::GET);
    let is_a_claim = |origin: &Origin| matches!(origin, Origin::Claim(_));
    let (has_one, no_row) = (policy.one.is_some(), policy.one.unwrap_or_default().as_u16());
    let all = [
        (
            400,
            !file.origins.iter().all(is_a_claim),
            "`missing_parameter`, `invalid_parameter`: a value is absent or wrong.",
        ),
        (401, !policy.is_public, "`missing_token`, `invalid_token`: the token is absent, bad or expired."),
        (403, !file.directives.requirements.is_empty(), "`forbidden`: the token lacks a required claim."),
        (
            403,
            file.origins.iter().any(is_a_claim),
            "`invalid_claim`: a claim is missing, or of the wrong type.",
        ),
        (no_row, has_one && no_row == 404, "`not_found`: there is no such thing."),
        (no_row, has_one && no_row != 404, "`no_row`: no row met the route's conditions."),
        (409, is_write, "`already_exists`, `foreign_key`: it conflicts with another row."),
        (412, is_write, "`precondition_failed`: If-Match or If-None-Match does not hold."),
        (422, is_write, "`check_failed`, `not_null`: a value is not allowed."),
        (503, true, "`overloaded`, `database_unavailable`, `try_again`: repeat it after Retry-After."),
        (504, true, "`query_timeout`: the database did not answer in time."),
    ];
    all.into_iter().filter(|(_, applies, _)| *applies).map(|(status, _, text)| (status.to_string(), text))
}

pub fn problem() -> Value {
    let text = json!({"type": "string"});
    json!({
        "type": "object",
        "description": "An error, as in RFC 9457. `code` is stable.",
        "required": ["title", "status", "code", "detail", "request_id"],
        "properties": {
            "type": text, "title": text, "status": {"type": "integer"}, "code": text, "detail": text,
            "parameter": text, "request_id": text,
            "errors": {"description": "The complaints about each field, unless a function gives its own.", "examples": [{}]},
        },
    })
}
