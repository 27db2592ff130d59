//! The ways in which an inspection ends early.

use tokio_postgres::error::{DbError, SqlState};
use tokio_postgres::types::Type;

use crate::postgres::Failure;

/// What is wrong with a declaration.
#[derive(Debug)]
pub enum RouteError {
    Sql(Box<DbError>),
    /// Every request would fail. The reason, and any advice.
    CannotRun(String, Option<String>),
    /// Its role cannot be taken, for this reason.
    Role(String),
    /// This parameter is the whole body, and it stands where a single value of this type is needed.
    NotJson(usize, Type),
    /// The index of the parameter, and the reason.
    Default(usize, String),
    /// The index in `reads`, and the reason.
    Reads(usize, String),
    /// The index in `watches`, and the reason.
    Watch(usize, String),
}

impl std::fmt::Display for RouteError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Sql(error) => formatter.write_str(error.message()),
            Self::NotJson(_, kind) => write!(
                formatter,
                "`:body` is the whole JSON body, and it stands for a value of type {}",
                kind.name()
            ),
            Self::CannotRun(reason, _)
            | Self::Role(reason)
            | Self::Default(_, reason)
            | Self::Reads(_, reason)
            | Self::Watch(_, reason) => formatter.write_str(reason),
        }
    }
}

/// A route error is about one declaration. A failure, which may pass, is about the database.
pub enum Stop {
    Route(RouteError),
    Failure(Failure),
}

impl From<tokio_postgres::Error> for Stop {
    fn from(error: tokio_postgres::Error) -> Self {
        match Failure::from(error) {
            Failure::Rejected(error) => Self::Route(RouteError::Sql(Box::new((*error).clone()))),
            failure => Self::Failure(failure),
        }
    }
}

impl Stop {
    /// Blames a line of the author's for an error that Postgres gave.
    pub fn blame(self, blamed: impl FnOnce(String) -> RouteError) -> Self {
        match self {
            Self::Route(RouteError::Sql(error)) if *error.code() != SqlState::LOCK_NOT_AVAILABLE => {
                Self::Route(blamed(error.message().to_owned()))
            }
            other => other,
        }
    }
}

/// `None` if Postgres refused it for a reason that will stay.
pub fn unless_refused<T>(result: Result<T, Stop>) -> Result<Option<T>, Stop> {
    match result {
        Err(Stop::Route(error)) if !error.is_passing() => Ok(None),
        other => other.map(Some),
    }
}

impl RouteError {
    /// Whether it is only that a table was locked, as during a migration.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::Sql(error) if *error.code() == SqlState::LOCK_NOT_AVAILABLE)
    }
}
