//! The ways in which work on Postgres fails.

use std::error::Error as _;
use std::fmt;
use std::sync::Arc;

use tokio_postgres::error::{DbError, ErrorPosition, Severity, SqlState};

#[derive(Clone, Debug)]
pub enum Failure {
    /// Too much is waiting already, so it never reached Postgres.
    Shed,
    /// There is no connection to a primary.
    Unavailable(Arc<str>),
    Timeout,
    /// Postgres answered with an error.
    Rejected(Arc<DbError>),
    /// The answer is over the size limit.
    TooLarge,
    /// A statement that must return one row returned several.
    SeveralRows,
    /// A fault in Larder, or in a hand-written loader.
    Internal(Arc<str>),
}

impl Failure {
    /// Whether it says something about Postgres's health, rather than about the request.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Shed | Self::Unavailable(_) | Self::Timeout)
    }

    /// For the log of a request. Postgres's own words often repeat a stored or a sent value.
    pub fn without_values(&self) -> String {
        let Self::Rejected(error) = self else { return self.to_string() };
        // These two name only what the route's own text names, or what is in the catalog.
        let is_about_the_statement = matches!(error.position(), Some(ErrorPosition::Original(_)));
        if error.code().code().starts_with("42")
            && (is_about_the_statement || error.routine() == Some("aclcheck_error"))
        {
            return summary(error);
        }
        let function = error.where_().and_then(|context| {
            let line = context
                .lines()
                .rfind(|line| line.starts_with("PL/pgSQL function ") || line.starts_with("SQL function "))?;
            line.split_once("function ").map(|(_, function)| function)
        });
        let objects = [
            ("table", error.table()),
            ("column", error.column()),
            ("constraint", error.constraint()),
            ("type", error.datatype()),
            ("function", function),
            ("routine", error.routine()),
        ];
        let named = objects.into_iter().filter_map(|(kind, name)| Some(format!(", {kind} {}", name?)));
        format!("SQLSTATE {}{}", error.code().code(), named.collect::<String>())
    }
}

/// Whether a function raised it, so that its code says nothing about the server.
pub fn is_raised(error: &DbError) -> bool {
    error.routine() == Some("exec_stmt_raise")
}

/// Whether the server, or a pooler before it, can take no work at present. A limit that one
/// statement reaches, or another server that it cannot reach, is not that.
fn is_unavailable(error: &DbError) -> bool {
    let is_of_the_server =
        [SqlState::DISK_FULL, SqlState::IO_ERROR, SqlState::TOO_MANY_CONNECTIONS].contains(error.code());
    let is_last_word = matches!(error.parsed_severity(), Some(Severity::Fatal | Severity::Panic));
    // Only a pooler names no routine. A refused login does not mend itself, so it is no outage.
    let is_refused_login = ["28", "3D"].contains(&&error.code().code()[..2]);
    (is_of_the_server || is_last_word || error.routine().is_none()) && !is_refused_login && !is_raised(error)
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(rejection) = error.as_db_error() else {
            let lost = error.is_closed() || error.source().is_some_and(|cause| cause.is::<std::io::Error>());
            let text = describe(&error).into();
            return if lost { Self::Unavailable(text) } else { Self::Internal(text) };
        };
        if *rejection.code() == SqlState::QUERY_CANCELED {
            Self::Timeout
        } else if is_unavailable(rejection) {
            Self::Unavailable(describe(&error).into())
        } else {
            Self::Rejected(Arc::new(rejection.clone()))
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shed => formatter.write_str("too many queries are waiting for Postgres"),
            Self::Timeout => formatter.write_str("Postgres did not answer in time"),
            Self::TooLarge => formatter.write_str("the answer is over the size limit"),
            Self::SeveralRows => {
                formatter.write_str("the statement of a @one route, or a subquery, returned several rows")
            }
            Self::Unavailable(text) | Self::Internal(text) => formatter.write_str(text),
            Self::Rejected(error) => formatter.write_str(&summary(error)),
        }
    }
}

impl std::error::Error for Failure {}

/// The error with its cause, which its own `Display` leaves out.
pub fn describe(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(rejection), _) => summary(rejection),
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}

/// Without the DETAIL line, which can hold a whole row.
fn summary(error: &DbError) -> String {
    format!("{} (SQLSTATE {})", error.message(), error.code().code())
}
