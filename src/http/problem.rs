//! Errors as RFC 9457 problem details. This one type decides what a client may see.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::http::StatusCode;
use actix_web::http::header::{CACHE_CONTROL, HeaderMap, RETRY_AFTER, WWW_AUTHENTICATE};
use serde::Serialize;
use tokio_postgres::error::DbError;
use tracing::{error, info};

use crate::clock::{AtomicMoment, Moment};
use crate::postgres::Failure;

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

    /// `parameters` are the statement's, in order.
    pub fn from_failure(failure: &Failure, parameters: &[String]) -> Self {
        let internal =
            |code: &'static str, detail: &str| Self::new(StatusCode::INTERNAL_SERVER_ERROR, code, detail);
        let problem = match failure {
            Failure::Shed => Some(Self::overloaded("The database is busy.")),
            Failure::Unavailable(_) => Some(Self::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "database_unavailable",
                "The database cannot be reached.",
            )),
            Failure::Timeout => Some(Self::new(
                StatusCode::GATEWAY_TIMEOUT,
                "query_timeout",
                "The database did not answer in time.",
            )),
            Failure::TooLarge => Some(internal("response_too_large", "The answer is larger than 16 MiB.")),
            Failure::SeveralRows => {
                Some(internal("several_rows", "The route found several rows where it expects one."))
            }
            Failure::Rejected(error) => Self::from_rejection(error, parameters),
            Failure::Internal(_) => None,
        };
        let problem =
            problem.unwrap_or_else(|| internal("internal", "The request failed. The log has the cause."));
        // What a client did wrong is in the detail already, and Postgres's words would repeat its values.
        Self { cause: problem.status.is_server_error().then(|| failure.to_string()), ..problem }
    }

    /// Uses the error's code and nothing of its text, unless a function raised it for the client.
    fn from_rejection(error: &DbError, parameters: &[String]) -> Option<Self> {
        let code = error.code().code();
        if let Some(status) = code.strip_prefix("PT").and_then(|status| status.parse::<StatusCode>().ok()) {
            return (400..600)
                .contains(&status.as_u16())
                .then(|| Self::new(status, "raised", error.message()));
        }
        let unparsed = unparsed_parameter(error).and_then(|index| parameters.get(index));
        if let Some(claim) = unparsed.and_then(|name| name.strip_prefix("auth.")) {
            return Some(Self::bad_claim(claim));
        }
        // Postgres names a constraint after its columns, which are often named like the parameters.
        let constrained = parameters.iter().filter(|&name| {
            error.column() == Some(name)
                || error.constraint().is_some_and(|constraint| constraint.contains(&format!("_{name}_")))
        });
        let culprit = unparsed.or(constrained.max_by_key(|name| name.len())).map(String::as_str);
        let subject = culprit.map_or("A value".to_owned(), |name| format!("`{name}`"));
        let blame = |status: StatusCode, code: &'static str, complaint: &str| {
            Some(Self::new(status, code, format!("{subject} {complaint}.")).about(culprit))
        };
        match code {
            "23505" | "23P01" => {
                blame(StatusCode::CONFLICT, "already_exists", "conflicts with an existing row")
            }
            "23503" | "23001" => blame(
                StatusCode::CONFLICT,
                "foreign_key",
                "refers to something that does not exist, or is still referred to",
            ),
            "23502" => blame(StatusCode::UNPROCESSABLE_ENTITY, "not_null", "must not be null"),
            "23514" | "44000" => blame(StatusCode::UNPROCESSABLE_ENTITY, "check_failed", "is not allowed"),
            "40001" | "40P01" | "55P03" => Some(Self::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "try_again",
                "The request clashed with another one.",
            )),
            "42501" if error.routine() == Some("ExecWithCheckOptions") => {
                Some(Self::new(StatusCode::FORBIDDEN, "forbidden", "A row security policy forbids this."))
            }
            _ if unparsed.is_some() => {
                blame(StatusCode::BAD_REQUEST, "invalid_parameter", value_complaint(code))
            }
            _ if code.starts_with("22") && !parameters.is_empty() => {
                // Postgres does not say which value it was, once the statement is running.
                let suspects: Vec<&str> =
                    parameters.iter().map(String::as_str).filter(|name| !name.starts_with("auth.")).collect();
                let complaint = value_complaint(code);
                Some(match suspects[..] {
                    [] => return None,
                    [only] => Self::parameter("invalid_parameter", only, complaint),
                    _ => {
                        let detail = format!("One of `{}` {complaint}.", suspects.join("`, `"));
                        Self::new(StatusCode::BAD_REQUEST, "invalid_parameter", detail)
                    }
                })
            }
            _ => None,
        }
    }

    fn about(self, parameter: Option<&str>) -> Self {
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
            Some(skipped) => info!(request_id, route, status, code, detail, skipped, "request refused"),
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

/// The index of the parameter that Postgres could not parse, from a context such as
/// `unnamed portal parameter $2 = '...'`.
fn unparsed_parameter(error: &DbError) -> Option<usize> {
    let line = error.where_()?.lines().next_back()?;
    let (before, after) = line.split_once('$')?;
    let digits = after.split(|character: char| !character.is_ascii_digit()).next()?;
    // The same words in other languages have no quotes or brackets either, unlike a function's context.
    (!before.contains(['"', '('])).then_some(digits.parse::<usize>().ok()?.checked_sub(1)?)
}

fn value_complaint(code: &str) -> &'static str {
    match code {
        "22001" => "is too long",
        "22003" | "22008" | "22015" => "is out of range",
        "22007" => "is not a date or time",
        "22021" | "22P05" => "has a character that cannot be stored",
        "2201W" | "2201X" => "gives a negative limit or offset",
        "22012" => "causes a division by zero",
        _ => "is not a valid value of its type",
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
