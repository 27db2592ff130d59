//! Errors as RFC 9457 problem details. This one type decides what a client may see.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::http::StatusCode;
use actix_web::http::header::{CACHE_CONTROL, HeaderMap, RETRY_AFTER, WWW_AUTHENTICATE};
use serde::Serialize;

use tracing::{error, info};

use crate::clock::{AtomicMoment, Moment};

#[derive(Debug)]
pub struct Problem {
    status: StatusCode,
    code: &'static str,
    detail: String,
    parameter: Option<String>,
    /// For the log only.
    cause: Option<String>,
}

#[derive(Serialize)]
struct Details<'a> {
    r#type: &'a str,
    title: &'a str,
    status: u16,
    code: &'a str,
    detail: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    parameter: Option<&'a str>,
    request_id: &'a str,
}

impl Problem {
    pub fn new(status: StatusCode, code: &'static str, detail: impl Into<String>) -> Self {
        Self { status, code, detail: detail.into(), parameter: None, cause: None }
    }

    /// A 400 about one parameter. `complaint` follows its name.
    pub fn parameter(code: &'static str, name: &str, complaint: &str) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, format!("`{name}` {complaint}.")).about(Some(name))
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

    pub(super) fn because(self, cause: String) -> Self {
        Self { cause: Some(cause), ..self }
    }

    pub(super) fn about(self, parameter: Option<&str>) -> Self {
        Self { parameter: parameter.map(str::to_owned), ..self }
    }

    /// Writes the log line, and builds the response.
    pub fn respond(self, request: &HeaderMap, route: &str) -> HttpResponse {
        let request_id = request_id(request);
        let (status, code, detail, cause) =
            (self.status.as_u16(), self.code, self.detail.as_str(), self.cause);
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
        let parameter = self.parameter.as_deref();
        response.json(Details {
            r#type: "about:blank",
            title,
            status,
            code,
            detail,
            parameter,
            request_id: &request_id,
        })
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
