//! Whether an endpoint is cached, and what that needs.

use std::fmt;

use super::definition::Definition;
use super::statement::Statement;
use crate::changes::LogState;
use crate::inspect::Inspection;
use crate::install::Trigger;

/// Whether an endpoint is cached, and if not, why.
#[derive(Debug, PartialEq)]
pub enum Caching {
    Off,
    /// The answer can change with no write to a table.
    Unwatchable {
        reason: String,
        decides_access: bool,
    },
    /// Changes to its tables are not being logged, which can be mended.
    Unlogged(String),
    /// `timed` says why entries also expire by `@fresh-within`.
    Cached {
        timed: Option<String>,
    },
}

impl Caching {
    pub fn is_cached(&self) -> bool {
        matches!(self, Self::Cached { .. })
    }

    /// Whether it is cached, or would be after `install`.
    pub fn is_possible(&self) -> bool {
        matches!(self, Self::Cached { .. } | Self::Unlogged(_))
    }

    /// As it is displayed, and if it is off, why.
    pub fn explain(&self, definition: &Definition) -> String {
        let reason = match (self, definition.is_read(), definition.policy.cache) {
            (Self::Off, false, _) => ": it is not a GET",
            (Self::Off, _, None) if !definition.policy.is_public => {
                ": it needs a token, and has no `@cache on`"
            }
            (Self::Off, _, Some(false)) => ": it has `@cache off`",
            (Self::Off, ..) => ": it is not a query with columns",
            (Self::Cached { timed: None }, ..) if definition.policy.upstream.is_some() => {
                " by what the app reports"
            }
            _ => "",
        };
        format!("{self}{reason}")
    }

    pub fn new(definition: &Definition, inspection: &Inspection, log: LogState) -> Self {
        // A loader's answers are judged by what it really reads.
        let mut untriggered: Vec<&str> = inspection
            .derived
            .reads
            .iter()
            .filter(|_| definition.declaration.sql.is_some())
            .filter_map(|it| it.watched.as_ref().err())
            .map(String::as_str)
            .collect();
        untriggered.sort_unstable();
        untriggered.dedup();
        let unlogged = log.trouble().or_else(|| {
            (!untriggered.is_empty()).then(|| format!("{}; run `larder install`", untriggered.join(", ")))
        });
        let unwatchable = (!inspection.unwatchable.is_empty()).then(|| inspection.unwatchable.join("; "));
        let allows_age = definition.policy.allows_age();
        let decides_access = inspection.has_row_security
            || !definition.policy.is_public
            || definition.policy.has_optional_token;
        match (unwatchable, unlogged) {
            _ if !definition.wants_cache() || !Statement::can_be_cached(definition, inspection) => Self::Off,
            (Some(reason), _) if !allows_age => Self::Unwatchable { reason, decides_access },
            // Time must not stand in while the log is only waiting, or a route that always shows its
            // instance's own writes would briefly stop doing so. Nor for a trigger that ends someone's access.
            (_, Some(reason)) if !allows_age || log == LogState::Waiting || inspection.has_row_security => {
                Self::Unlogged(reason)
            }
            (unwatchable, unlogged) => Self::Cached { timed: unwatchable.or(unlogged) },
        }
    }
}

/// The triggers that let an endpoint be cached.
pub fn needed_triggers(definition: &Definition, inspection: &Inspection) -> Vec<Trigger> {
    let is_possible = Caching::new(definition, inspection, LogState::Live).is_possible();
    inspection.derived.reads.iter().filter(|_| is_possible).map(|read| read.trigger.clone()).collect()
}

impl fmt::Display for Caching {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Off => write!(formatter, "not cached"),
            Self::Unwatchable { reason, decides_access: false } => {
                write!(formatter, "not cached: {reason}. `@fresh-within 60s` would cache it by time")
            }
            Self::Unwatchable { reason, .. } | Self::Unlogged(reason) => {
                write!(formatter, "not cached: {reason}")
            }
            Self::Cached { timed: Some(reason) } => write!(formatter, "cached by time, as {reason}"),
            Self::Cached { timed: None } => write!(formatter, "cached"),
        }
    }
}
