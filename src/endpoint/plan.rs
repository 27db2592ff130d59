//! How an endpoint is served on the schema as it is now, in one epoch.

use std::sync::Arc;
use std::time::Duration;

use actix_web::http::StatusCode;
use serde::Serialize;

use super::caching::{Caching, is_followed};
use super::definition::Definition;
use super::statement::Statement;
use crate::cache::{KeySpace, Rules, Trust};
use crate::changes::{Dependencies, Epoch, LogState, SchemaCheck, Versions};
use crate::clock::Moment;
use crate::inspect::Inspection;

/// How far behind Postgres an answer may be, unless its endpoint says otherwise.
const DEFAULT_BOUND: Duration = Duration::from_millis(100);

pub struct Plan {
    pub inspection: Arc<Inspection>,
    pub caching: Caching,
    pub status: StatusCode,
    pub(super) schema: Arc<SchemaCheck>,
    pub(super) epoch: Arc<Epoch>,
    /// Present if it is cached, or would be after `install`.
    pub(super) rules: Option<Arc<Rules>>,
    pub(super) statement: Statement,
}

/// Everything but a request that decides what an entry holds and how it is judged.
#[derive(Serialize)]
struct Identity<'a> {
    server: &'a str,
    epoch: Option<&'a str>,
    versions: &'a Versions,
    settings: &'a [String],
    /// The statement, or a loader's name.
    producer: &'a str,
    is_object: bool,
    is_timed: bool,
    tables: &'a [(u32, bool)],
    tags: &'a [&'a str],
}

impl Plan {
    /// Entries stamped before `floor` are not used.
    pub(super) fn new(
        definition: &Definition,
        inspection: Arc<Inspection>,
        schema: Arc<SchemaCheck>,
        epoch: Arc<Epoch>,
        floor: i64,
        trust: &Arc<Trust>,
    ) -> Self {
        let (policy, caching) = (&definition.policy, Caching::new(definition, &inspection, epoch.log));
        let followed = || inspection.tables.iter().filter(|table| is_followed(table, epoch.log));
        let tags: Vec<&str> = followed()
            .flat_map(|table| &table.watches)
            .flat_map(|watch| &watch.tags)
            .map(String::as_str)
            .collect();
        let statement = Statement::new(definition, &inspection, caching.is_cached().then_some(&tags));
        let tables: Vec<(u32, bool)> = followed()
            .flat_map(|table| table.members.iter().map(|&member| (member, !table.watches.is_empty())))
            .collect();
        let is_timed = matches!(caching, Caching::Cached { timed: Some(_), .. });
        let identity = Identity {
            server: &epoch.server,
            epoch: epoch.id.as_deref(),
            versions: &inspection.versions,
            settings: &inspection.settings,
            producer: definition.declaration.sql.as_ref().unwrap_or(&definition.pattern),
            is_object: policy.one.is_some(),
            is_timed,
            tables: &tables,
            tags: &tags,
        };
        let default_stale =
            Duration::from_secs(policy.max_age.filter(|_| policy.is_public).unwrap_or(0).into());
        let rules = caching.is_possible().then(|| {
            Arc::new(Rules {
                name: definition.pattern.clone(),
                keys: KeySpace::new(&identity),
                schema: schema.clone(),
                dependencies: Dependencies::new(epoch.clone(), tables.iter().copied(), floor),
                is_logged: caching.is_cached(),
                bound: policy.fresh_within.unwrap_or(DEFAULT_BOUND),
                is_timed,
                stale_if_error: policy.stale_if_error.unwrap_or(default_stale),
                leeway: inspection.leeway.clone(),
                trust: trust.clone(),
            })
        });
        let usual = if statement.has_answer() { StatusCode::OK } else { StatusCode::NO_CONTENT };
        Self { status: policy.status.unwrap_or(usual), inspection, caching, schema, epoch, rules, statement }
    }

    pub(super) fn is_outdated(&self) -> bool {
        self.schema.broken_at().or(self.epoch.ended_at()).is_some()
    }

    /// Since when another plan has been on its way, if one is.
    pub(super) fn unsettled_since(&self) -> Option<Moment> {
        let waiting = (self.epoch.log == LogState::Waiting).then_some(self.epoch.began_at);
        self.schema.broken_at().or(self.epoch.ended_at()).or(waiting)
    }
}
