//! Errors as RFC 9457 problem details. This one type decides what a client may see.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::http::StatusCode;
use actix_web::http::header::{CACHE_CONTROL, HeaderMap, RETRY_AFTER, WWW_AUTHENTICATE};
use serde::{Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use tracing::{error, info};

use crate::clock::{AtomicMoment, Moment};

#[derive(Debug)]
pub struct Problem {
    status: StatusCode,
    code: &'static str,
    detail: String,
    parameter: Option<String>,
    /// Further members, and some that replace the usual ones.
    members: BTreeMap<String, Box<RawValue>>,
    /// For the log only.
    cause: Option<Box<str>>,
}

/// Why a request failed on the server. It travels in the response's extensions, and is not sent.
pub struct Cause(pub String);

/// The members in their order, each as it was written.
struct Members(Vec<(String, Box<RawValue>)>);

impl Serialize for Members {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

fn raw(value: Value) -> Box<RawValue> {
    to_raw_value(&value).expect("it is JSON")
}

impl Problem {
    pub fn new(status: StatusCode, code: &'static str, detail: impl Into<String>) -> Self {
        Self { status, code, detail: detail.into(), parameter: None, members: BTreeMap::new(), cause: None }
    }

    /// A 400 about one parameter. `complaint` follows its name.
    pub fn parameter(code: &'static str, name: &str, complaint: &str) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, format!("`{name}` {complaint}."))
            .about(Some(name), complaint)
    }

    /// A 401. `complaint` follows "The token".
    pub fn token(code: &'static str, complaint: &str) -> Self {
        let advice = if code == "missing_token" { " Send `Authorization: Bearer <token>`." } else { "" };
        Self::new(StatusCode::UNAUTHORIZED, code, format!("The token {complaint}.{advice}"))
            .listing("token", complaint)
    }

    pub fn bad_claim(name: &str) -> Self {
        let detail =
            format!("The token's claim `{name}` is missing, or not of the kind that this route needs.");
        Self::new(StatusCode::FORBIDDEN, "invalid_claim", detail)
    }

    pub fn overloaded(detail: &str) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "overloaded", detail)
    }

    pub fn is_server_error(&self) -> bool {
        self.status.is_server_error()
    }

    pub fn because(self, cause: String) -> Self {
        Self { cause: Some(cause.into()), ..self }
    }

    pub(super) fn about(self, parameter: Option<&str>, complaint: &str) -> Self {
        let Some(name) = parameter else { return self };
        Self { parameter: Some(name.to_owned()), ..self }.listing(name, complaint)
    }

    /// In the form that clients show beside a field.
    fn listing(mut self, field: &str, complaint: &str) -> Self {
        self.members.insert("errors".into(), raw(json!({field: [complaint]})));
        self
    }

    /// Adds the members of `json`, if that is an object.
    pub(super) fn extended(mut self, json: &str) -> Self {
        self.members = serde_json::from_str(json).unwrap_or_default();
        self.members.retain(|name, _| !["status", "request_id"].contains(&name.as_str()));
        self
    }

    /// Writes the log line, and builds the response.
    pub fn respond(mut self, request: &HeaderMap, route: &str) -> HttpResponse {
        let request_id = request_id(request);
        let (status, code, detail, cause) =
            (self.status.as_u16(), self.code, self.detail.as_str(), self.cause.as_deref());
        match log_turn(self.status) {
            Some(skipped) if self.status.is_server_error() => {
                error!(request_id, route, status, code, cause, skipped, "request failed");
            }
            Some(skipped) => {
                // A function's own message is for its caller, and may hold anything.
                let detail = (code != "raised").then_some(detail);
                info!(request_id, route, status, code, detail, cause, skipped, "request refused");
            }
            None => {}
        }

        let mut response = HttpResponse::build(self.status);
        if self.status.is_server_error() {
            response.extensions_mut().insert(Cause(cause.unwrap_or(code).to_owned()));
        }
        response.content_type("application/problem+json");
        response
            .insert_header((CACHE_CONTROL, "no-store"))
            .insert_header(("x-request-id", request_id.as_str()));
        match (self.status, code) {
            (StatusCode::SERVICE_UNAVAILABLE, _) => response.insert_header((RETRY_AFTER, "1")),
            (StatusCode::UNAUTHORIZED, "invalid_token") => {
                response.insert_header((WWW_AUTHENTICATE, "Bearer error=\"invalid_token\""))
            }
            (StatusCode::UNAUTHORIZED, _) => response.insert_header((WWW_AUTHENTICATE, "Bearer")),
            _ => &mut response,
        };
        let title = self.status.canonical_reason().unwrap_or("Error");
        let usual = [
            ("type", json!("about:blank")),
            ("title", json!(title)),
            ("status", json!(status)),
            ("code", json!(code)),
            ("detail", json!(detail)),
            ("parameter", json!(self.parameter)),
            ("request_id", json!(request_id)),
        ];
        let member = |(name, value): (&str, Value)| {
            self.members
                .remove_entry(name)
                .or_else(|| (!value.is_null()).then(|| (name.to_owned(), raw(value))))
        };
        let mut members: Vec<_> = usual.into_iter().filter_map(member).collect();
        members.extend(self.members);
        response.json(Members(members))
    }
}

/// The id that a proxy in front gave, if it is harmless, so that both logs can be searched by it.
fn request_id(request: &HeaderMap) -> String {
    let is_harmless = |id: &&str| {
        (1..=64).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let given = request.get("x-request-id").and_then(|id| id.to_str().ok()).filter(is_harmless);
    given.map_or_else(|| format!("{:016x}", fastrand::u64(..)), str::to_owned)
}

/// Allows bursts of 500 lines and 100 a second after that, apart for 4xx and 5xx, so that a flood
/// of errors costs little. Gives the number of lines that were skipped before this one, if any.
fn log_turn(status: StatusCode) -> Option<Option<u64>> {
    const GAP: Duration = Duration::from_millis(10);
    const BURST: Duration = Duration::from_secs(5);
    static LIMITS: LazyLock<[(AtomicMoment, AtomicU64); 2]> =
        LazyLock::new(|| [(); 2].map(|()| (AtomicMoment::new(Moment::EARLIEST), AtomicU64::new(0))));
    let ((spent_until, skipped), now) = (&LIMITS[usize::from(status.is_server_error())], Moment::now());
    let spent = spent_until.get().max(now - BURST);
    if spent > now {
        skipped.fetch_add(1, Relaxed);
        return None;
    }
    spent_until.set(spent + GAP);
    Some(Some(skipped.swap(0, Relaxed)).filter(|&count| count > 0))
}
