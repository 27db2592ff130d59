//! How an endpoint is served on the schema as it is now.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use actix_web::http::StatusCode;

use super::statement::Statement;
use super::{DEFAULT_BOUND, Definition, Shared};
use crate::cache::{KeySpace, Scope};
use crate::changes::{Dependencies, LogState, SchemaWatch};
use crate::inspect::{Finding, TableUse};

/// Whether an endpoint is cached, and if not, why.
#[derive(Debug, PartialEq)]
pub enum Verdict {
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

impl Verdict {
    pub fn new(definition: &Definition, finding: &Finding, log: LogState) -> Self {
        let names = |logged: bool, name: fn(&TableUse, &Definition) -> String| -> Vec<String> {
            let tables = finding.tables.iter().filter(|table| is_followed(table, log) == logged);
            tables.map(|table| name(table, definition)).collect()
        };
        let unlogged = names(false, |table, _| table.name.clone()).join(", ");
        let unlogged = log.trouble().or_else(|| {
            (!unlogged.is_empty()).then(|| format!("{unlogged} has no working trigger; run `larder install`"))
        });
        let unwatchable = (!finding.unwatchable.is_empty()).then(|| finding.unwatchable.join("; "));
        let watches = names(true, describe).join(", ");
        let allows_age = definition.policy.fresh_within.is_some_and(|bound| !bound.is_zero());
        match (unwatchable, unlogged) {
            _ if !definition.wants_cache() || !Statement::can_be_cached(definition, finding) => Self::Off,
            (Some(reason), _) if !allows_age => Self::Unwatchable(reason),
            // Time must not stand in while the log is only waiting, or a route that always shows its
            // instance's own writes would briefly stop doing so.
            (_, Some(reason)) if !allows_age || log == LogState::Waiting => Self::Unlogged(reason),
            (unwatchable, unlogged) => Self::Cached { watches, timed: unwatchable.or(unlogged) },
        }
    }
}

/// What the endpoint watches once all of its triggers are there.
pub fn all_watches(definition: &Definition, finding: &Finding) -> String {
    finding.tables.iter().map(|table| describe(table, definition)).collect::<Vec<_>>().join(", ")
}

fn is_followed(table: &TableUse, log: LogState) -> bool {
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

impl fmt::Display for Verdict {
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

pub struct Plan {
    pub finding: Finding,
    pub verdict: Verdict,
    pub status: StatusCode,
    pub schema: Arc<SchemaWatch>,
    /// Present when it is cached.
    pub(super) scope: Option<Arc<Scope>>,
    pub(super) statement: Statement,
}

impl Plan {
    /// Entries stamped before `floor` are not used.
    pub(super) fn new(
        Shared { definition, is_distrusted, .. }: &Shared,
        finding: Finding,
        schema: Arc<SchemaWatch>,
        floor: i64,
    ) -> Self {
        let (policy, era) = (&definition.policy, &schema.era);
        let verdict = Verdict::new(definition, &finding, era.log);
        let followed = || finding.tables.iter().filter(|table| is_followed(table, era.log));
        let tags: Vec<&str> = followed()
            .flat_map(|table| &table.watches)
            .flat_map(|watch| &watch.tags)
            .map(String::as_str)
            .collect();
        let statement =
            Statement::new(definition, &finding, matches!(verdict, Verdict::Cached { .. }).then_some(&tags));

        let mut scope = None;
        if let Verdict::Cached { timed, .. } = &verdict {
            let members = followed()
                .flat_map(|table| table.members.iter().map(|&member| (member, !table.watches.is_empty())));
            let producer = definition.subject.sql.as_ref().unwrap_or(&definition.pattern);
            let shape = if policy.one.is_some() { "object" } else { "array" };
            let default_stale = policy.max_age.filter(|_| policy.is_public).unwrap_or(0);
            let (tags, verdict) = (tags.concat(), verdict.to_string());
            let mut parts = vec![producer.as_str(), shape, &tags, &verdict];
            parts.extend(finding.settings.iter().map(String::as_str));
            scope = Some(Arc::new(Scope {
                name: definition.pattern.clone(),
                keys: KeySpace::new(era, &finding.versions, &parts),
                is_distrusted: is_distrusted.clone(),
                is_order_open: finding.is_order_open,
                schema: schema.clone(),
                dependencies: Dependencies::new(era.clone(), members, floor),
                bound: policy.fresh_within.unwrap_or(DEFAULT_BOUND),
                is_timed: timed.is_some(),
                stale_if_error: policy.stale_if_error.unwrap_or(Duration::from_secs(default_stale.into())),
            }));
        }
        let usual = if statement.has_answer() { StatusCode::OK } else { StatusCode::NO_CONTENT };
        Self { status: policy.status.unwrap_or(usual), finding, verdict, schema, scope, statement }
    }
}
