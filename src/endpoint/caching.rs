//! Whether an endpoint is cached, and what that needs.

use std::collections::BTreeSet;
use std::fmt;

use super::definition::Definition;
use super::statement::Statement;
use crate::changes::LogState;
use crate::inspect::{Inspection, TableUse};
use crate::install::Trigger;

/// Whether an endpoint is cached, and if not, why.
#[derive(Debug, PartialEq)]
pub enum Caching {
    Off,
    /// The answer can change with no write to a table.
    Unwatchable(String),
    /// Changes to its tables are not being logged, which can be mended.
    Unlogged(String),
    /// `timed` says why entries also expire by `@fresh-within`.
    Cached {
        watches: String,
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

    pub fn new(definition: &Definition, inspection: &Inspection, log: LogState) -> Self {
        let names = |logged: bool, name: fn(&TableUse, &Definition) -> String| -> Vec<String> {
            let tables = inspection.tables.iter().filter(|table| is_followed(table, log) == logged);
            tables.map(|table| name(table, definition)).collect()
        };
        let unlogged = names(false, |table, _| table.name.clone()).join(", ");
        let unlogged = log.trouble().or_else(|| {
            (!unlogged.is_empty()).then(|| format!("{unlogged} has no working trigger; run `larder install`"))
        });
        let unwatchable = (!inspection.unwatchable.is_empty()).then(|| inspection.unwatchable.join("; "));
        let watches = names(true, describe).join(", ");
        let allows_age = definition.policy.fresh_within.is_some_and(|bound| !bound.is_zero());
        match (unwatchable, unlogged) {
            _ if !definition.wants_cache() || !Statement::can_be_cached(definition, inspection) => Self::Off,
            (Some(reason), _) if !allows_age => Self::Unwatchable(reason),
            // Time must not stand in while the log is only waiting, or a route that always shows its
            // instance's own writes would briefly stop doing so.
            (_, Some(reason)) if !allows_age || log == LogState::Waiting => Self::Unlogged(reason),
            (unwatchable, unlogged) => Self::Cached { watches, timed: unwatchable.or(unlogged) },
        }
    }
}

/// The triggers that let these endpoints be cached.
pub fn needed_triggers<'a>(
    endpoints: impl Iterator<Item = (&'a Definition, &'a Inspection)>,
) -> BTreeSet<Trigger> {
    endpoints
        .filter(|(definition, inspection)| Caching::new(definition, inspection, LogState::Live).is_possible())
        .flat_map(|(_, inspection)| &inspection.tables)
        .flat_map(TableUse::triggers)
        .collect()
}

/// What the endpoint watches once all of its triggers are there.
pub fn all_watches(definition: &Definition, inspection: &Inspection) -> String {
    inspection.tables.iter().map(|table| describe(table, definition)).collect::<Vec<_>>().join(", ")
}

pub fn is_followed(table: &TableUse, log: LogState) -> bool {
    table.is_logged && log == LogState::Live
}

fn describe(table: &TableUse, definition: &Definition) -> String {
    let watches: Vec<String> = table
        .watches
        .iter()
        .map(|watch| format!("{}.{} = :{}", table.name, watch.column, definition.parameters[watch.parameter]))
        .collect();
    if watches.is_empty() { format!("all of {}", table.name) } else { watches.join(", ") }
}

impl fmt::Display for Caching {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Off => write!(formatter, "not cached"),
            Self::Unwatchable(reason) => {
                write!(formatter, "not cached: {reason}. `@fresh-within 60s` would cache it by time")
            }
            Self::Unlogged(reason) => write!(formatter, "not cached: {reason}"),
            Self::Cached { watches, timed } => {
                match timed {
                    Some(reason) => write!(formatter, "cached by time, as {reason}")?,
                    None => write!(formatter, "cached")?,
                }
                write!(formatter, "; watches {}", if watches.is_empty() { "no table" } else { watches })
            }
        }
    }
}
