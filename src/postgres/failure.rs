//! The ways in which work on Postgres fails.

use std::error::Error as _;
use std::fmt;
use std::sync::Arc;

use tokio_postgres::error::{DbError, SqlState};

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
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(rejection) = error.as_db_error() else {
            let lost = error.is_closed() || error.source().is_some_and(|cause| cause.is::<std::io::Error>());
            let text = describe(&error).into();
            return if lost { Self::Unavailable(text) } else { Self::Internal(text) };
        };
        let code = rejection.code();
        if *code == SqlState::QUERY_CANCELED {
            Self::Timeout
        } else if ["08", "53", "57", "58"].contains(&&code.code()[..2]) {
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
