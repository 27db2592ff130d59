//! The problem that a client sees for each way in which work on Postgres fails.

use actix_web::http::StatusCode;
use tokio_postgres::error::DbError;
use tokio_postgres::types::{Kind, Type};

use super::Problem;
use super::blame::{Parameter, suspects};
use crate::postgres::{Failure, base_type, is_raised};

impl Problem {
    /// `parameters` are the statement's, in order.
    pub fn from_failure(failure: &Failure, parameters: &[Parameter<'_>], is_read: bool) -> Self {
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
            Failure::SeveralRows => Some(several_rows()),
            Failure::Rejected(error) => from_rejection(error, parameters, is_read),
            Failure::Internal(_) => None,
        };
        problem
            .unwrap_or_else(|| internal("internal", "The request failed. The log has the cause."))
            .because(failure.without_values())
    }
}

/// Uses the error's code and nothing of its text, unless a function raised it for the client.
fn from_rejection(error: &DbError, parameters: &[Parameter<'_>], is_read: bool) -> Option<Problem> {
    let code = error.code().code();
    if let Some(status) = code.strip_prefix("PT").and_then(|status| status.parse::<StatusCode>().ok()) {
        return (400..600).contains(&status.as_u16()).then(|| {
            Problem::new(status, "raised", error.message()).extended(error.detail().unwrap_or_default())
        });
    }
    let unparsed = unparsed_parameter(error).and_then(|index| parameters.get(index));
    if let Some(claim) = unparsed.and_then(|parameter| parameter.name.strip_prefix("auth.")) {
        return Some(Problem::bad_claim(claim));
    }
    // Postgres names a constraint after its columns, which are often named like the parameters.
    let is_constrained = |name: &&str| {
        error.column() == Some(name)
            || error.constraint().is_some_and(|constraint| constraint.contains(&format!("_{name}_")))
    };
    let constrained = parameters
        .iter()
        .map(|parameter| parameter.name)
        .filter(is_constrained)
        .max_by_key(|name| name.len());
    let culprit = unparsed.map(|parameter| parameter.name).or(constrained);
    let subject = culprit.map_or("A value".to_owned(), |name| format!("`{name}`"));
    let blame = |status: StatusCode, code: &'static str, complaint: &str| {
        Some(Problem::new(status, code, format!("{subject} {complaint}.")).about(culprit, complaint))
    };
    match (code, unparsed) {
        // No value of the request went into what was refused.
        (_, None) if code.starts_with("23") && is_read && suspects(error, parameters).is_empty() => None,
        ("23502", None) if parameters.is_empty() => None,
        ("23505" | "23P01", _) => {
            blame(StatusCode::CONFLICT, "already_exists", "conflicts with an existing row")
        }
        ("23503" | "23001", _) => blame(
            StatusCode::CONFLICT,
            "foreign_key",
            "refers to something that does not exist, or is still referred to",
        ),
        ("23502", _) => blame(StatusCode::UNPROCESSABLE_ENTITY, "not_null", "must not be null"),
        ("23514" | "44000", _) => blame(StatusCode::UNPROCESSABLE_ENTITY, "check_failed", "is not allowed"),
        ("40001" | "40P01" | "55P03", _) => Some(Problem::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "try_again",
            "The request clashed with another one.",
        )),
        ("42501", _) if error.routine() == Some("ExecWithCheckOptions") => {
            Some(Problem::new(StatusCode::FORBIDDEN, "forbidden", "A row security policy forbids this."))
        }
        ("42501", _) if is_raised(error) => {
            Some(Problem::new(StatusCode::FORBIDDEN, "forbidden", "The database forbids this."))
        }
        (_, Some(parameter)) => {
            let complaint = complaint(code)
                .map_or_else(|| format!("must be {}", expectation(parameter.kind)), str::to_owned);
            blame(StatusCode::BAD_REQUEST, "invalid_parameter", &complaint)
        }
        ("21000", _)
            if !error
                .routine()
                .is_some_and(|routine| routine.contains("Conflict") || routine.contains("Merge")) =>
        {
            Some(several_rows())
        }
        _ if code.starts_with("22")
            || ["21000", "54000"].contains(&code)
            || error.routine().is_some_and(|routine| {
                ["tsquery", "tsvector", "makepol", "gettoken"].iter().any(|part| routine.contains(part))
            }) =>
        {
            from_running_statement(code, &suspects(error, parameters))
        }
        _ => None,
    }
}

fn several_rows() -> Problem {
    Problem::new(
        StatusCode::INTERNAL_SERVER_ERROR,
        "several_rows",
        "The route found several rows where it expects one.",
    )
}

fn from_running_statement(code: &str, suspects: &[&Parameter<'_>]) -> Option<Problem> {
    let (claims, sent): (Vec<&str>, Vec<&str>) =
        suspects.iter().map(|suspect| suspect.name).partition(|name| name.starts_with("auth."));
    let complaint = complaint(code).unwrap_or("cannot be used");
    match sent[..] {
        [] => Some(Problem::bad_claim(claims.first()?.strip_prefix("auth.")?)),
        [only] => Some(Problem::parameter("invalid_parameter", only, complaint)),
        _ => Some(Problem::new(
            StatusCode::BAD_REQUEST,
            "invalid_parameter",
            format!("One of `{}` {complaint}.", sent.join("`, `")),
        )),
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

fn complaint(code: &str) -> Option<&'static str> {
    match code {
        "21000" => Some("repeats a key, so one row would be changed twice"),
        "22001" => Some("is too long"),
        "54000" => Some("is too large to be stored or indexed"),
        "22003" | "22008" | "22015" => Some("is out of range"),
        "22021" | "22P05" => Some("has a character that cannot be stored"),
        "2201W" | "2201X" => Some("gives a negative limit or offset"),
        "22012" => Some("causes a division by zero"),
        _ => None,
    }
}

fn expectation(kind: &Type) -> String {
    let kind = base_type(kind);
    match (kind, kind.kind()) {
        (_, Kind::Array(element)) => format!("{} each time that it is given", expectation(element)),
        (_, Kind::Enum(labels)) => format!("one of {}", labels.join(", ")),
        (&Type::INT2 | &Type::INT4 | &Type::INT8, _) => "a whole number".into(),
        (&Type::NUMERIC | &Type::FLOAT4 | &Type::FLOAT8, _) => "a number".into(),
        (_, Kind::Composite(fields)) => {
            let fields: Vec<String> =
                fields.iter().map(|field| format!("{} ({})", field.name(), field.type_().name())).collect();
            format!("an object with the fields {}", fields.join(", "))
        }
        (&Type::BOOL, _) => "true or false".into(),
        (&Type::DATE, _) => "a date, such as 2027-01-31".into(),
        (&Type::TIMESTAMP | &Type::TIMESTAMPTZ, _) => {
            "a time, such as 2027-01-31T12:00:00Z; in a URL, write + as %2B".into()
        }
        _ => format!("a valid {}", kind.name()),
    }
}
