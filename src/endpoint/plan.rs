//! How an endpoint is served on the schema as it is now, in one epoch.

use std::sync::Arc;
use std::time::Duration;

use actix_web::http::StatusCode;
use serde::Serialize;

use super::caching::Caching;
use super::definition::Definition;
use super::statement::{Extras, Statement};
use crate::cache::{KeySpace, Misses, Rules, Trust};
use crate::changes::{Dependency, Epoch, LogState, SchemaCheck, TableSet, Versions};
use crate::clock::Moment;
use crate::http::HeaderTemplate;
use crate::inspect::Inspection;
use crate::metrics::Metrics;
use crate::postgres::{Failure, Locals};

/// How far behind Postgres an answer may be, unless its endpoint says otherwise.
const DEFAULT_BOUND: Duration = Duration::from_millis(100);

pub struct Plan {
    pub inspection: Arc<Inspection>,
    pub caching: Caching,
    pub status: StatusCode,
    /// Why every request fails, after DDL that `check` would refuse the route for.
    pub(super) refusal: Option<String>,
    pub(super) schema: Arc<SchemaCheck>,
    pub epoch: Arc<Epoch>,
    /// Present if it is cached, or would be after `install`.
    pub(super) rules: Option<Arc<Rules>>,
    pub(super) statement: Statement,
    /// The statement without its tags, for when those fail, and the tags without the statement.
    pub(super) halves: Option<[Statement; 2]>,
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
    role: Option<&'a str>,
    headers: &'a [HeaderTemplate],
    varies_by: Vec<&'a str>,
    longest_life: Option<Duration>,
    is_object: bool,
    is_timed: bool,
    /// The table and the mask of each dependency, and the SQL for its tags.
    reads: Vec<(i32, i64, Option<&'a str>)>,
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
        metrics: &Metrics,
    ) -> Self {
        let (policy, caching) = (&definition.policy, Caching::new(definition, &inspection, epoch.log));
        let watched = || inspection.derived.watched();
        let is_known = definition.declaration.sql.is_some();
        let has_tags = is_known && caching.is_cached() && watched().any(|(_, it)| it.tags.is_some());
        let statement = |extras| Statement::new(definition, &inspection, extras);
        let halves = has_tags.then(|| [Extras::Server, Extras::OnlyTags].map(statement));
        let extras = if is_known { Extras::ServerAndTags } else { Extras::Server };
        let statement = statement(if caching.is_cached() { extras } else { Extras::Nothing });
        let is_timed = matches!(caching, Caching::Cached { timed: Some(_), .. });
        let identity = Identity {
            server: &epoch.server,
            epoch: epoch.id.as_deref(),
            versions: &inspection.versions,
            settings: &inspection.settings,
            producer: definition.declaration.sql.as_ref().unwrap_or(&definition.pattern),
            role: definition.declaration.role.as_deref(),
            headers: &policy.headers,
            varies_by: policy.varies_by(),
            longest_life: policy.upstream,
            is_object: policy.one.is_some(),
            is_timed,
            reads: watched().map(|(_, it)| (it.id, it.mask, it.tags.as_deref())).collect(),
        };
        epoch.name_tables(inspection.derived.names());
        let default_stale =
            Duration::from_secs(policy.max_age.filter(|_| policy.is_public).unwrap_or(0).into());
        let rules = caching.is_possible().then(|| {
            let misses = Misses::new(metrics, &definition.pattern);
            watched().for_each(|(read, _)| drop(misses.by_table(&read.table)));
            Arc::new(Rules {
                name: definition.pattern.clone(),
                keys: KeySpace::new(&identity),
                schema: schema.clone(),
                epoch: epoch.clone(),
                floor,
                tables: is_known
                    .then(|| watched().map(|(_, it)| Dependency::new(it.id, it.mask, None)).collect()),
                reaches: if is_known { inspection.tables } else { TableSet::ALL },
                unshared: Default::default(),
                longest_life: policy.upstream,
                is_life_final: policy.upstream.is_some() && !policy.is_public,
                misses,
                is_logged: caching.is_cached(),
                bound: policy.fresh_within.unwrap_or(DEFAULT_BOUND),
                is_timed,
                stale_if_error: policy.stale_if_error.unwrap_or(default_stale),
                leeway: inspection.leeway.clone(),
                trust: trust.clone(),
            })
        });
        Self {
            status: policy.success(statement.has_answer()),
            refusal: definition.forbidden_bypass(&inspection),
            inspection,
            caching,
            schema,
            epoch,
            rules,
            statement,
            halves,
        }
    }

    /// What its statement runs under. Where entries are kept, it sees the claims only if keys hold them.
    pub(super) fn locals<'a>(&'a self, claims: Option<&'a str>) -> Result<Locals<'a>, Failure> {
        if let Some(reason) = &self.refusal {
            return Err(Failure::Internal(format!("{reason}; run `larder check`").into()));
        }
        let sees_claims = self.inspection.sees_claims || self.rules.is_none() && !self.schema.holds();
        Ok(self.statement.locals(sees_claims, claims))
    }

    /// Whether it runs no code that could leave anything in the session, or write to a table out of sight.
    /// After DDL it may run code that it did not run when it was inspected.
    pub(super) fn is_contained(&self) -> bool {
        self.inspection.is_contained && self.schema.holds()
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
