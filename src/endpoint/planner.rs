//! Keeps each endpoint's plan in step with the schema and the epoch.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tracing::{info, warn};

use super::caching::Caching;
use super::definition::Definition;
use super::plan::Plan;
use super::retries::Retries;
use super::state::{Endpoint, Parts, State};
use crate::cache::Trust;
use crate::changes::SchemaCheck;
use crate::clock::Moment;
use crate::inspect::{Declaration, RouteError, inspect};
use crate::metrics::Metrics;
use crate::postgres::Failure;

/// A first poll may have minutes of log to read.
const POLL_PATIENCE: Duration = Duration::from_secs(10);

pub struct Planner {
    parts: Parts,
    metrics: Arc<Metrics>,
    endpoints: Mutex<Vec<Weak<State>>>,
}

impl Planner {
    pub fn new(parts: Parts, metrics: Arc<Metrics>) -> Self {
        Self { parts, metrics, endpoints: Mutex::default() }
    }

    /// An endpoint with no plan yet, for [`Self::adopt`].
    pub fn declare(&self, definition: Definition) -> Endpoint {
        let is_same = |old: &Arc<State>| {
            let old = &old.definition;
            old.is_read()
                && old.pattern == definition.pattern
                && old.policy.is_public == definition.policy.is_public
        };
        let earlier = self.endpoints.lock().iter().filter_map(Weak::upgrade).rfind(is_same);
        let trust = Trust::after(earlier.as_ref().map(|earlier| &*earlier.trust));
        Endpoint::new(definition, trust, self.parts.clone(), &self.metrics)
    }

    /// Gives new endpoints their first plans, and keeps them planned for as long as they live.
    /// Returns the error of each that has one.
    pub async fn adopt(&self, endpoints: &[Endpoint]) -> Result<Vec<Option<RouteError>>, Failure> {
        {
            let mut known = self.endpoints.lock();
            known.retain(|endpoint| endpoint.strong_count() > 0);
            known.extend(endpoints.iter().map(|endpoint| Arc::downgrade(&endpoint.0)));
        }
        let errors = self.plan(endpoints).await;
        // The epoch may have ended meanwhile, while they had no plan to be found outdated.
        endpoints.iter().for_each(|endpoint| self.follow_epoch(endpoint));
        errors
    }

    /// The endpoints that have a plan.
    pub fn endpoints(&self) -> Vec<Endpoint> {
        let known = self.endpoints.lock();
        known
            .iter()
            .filter_map(Weak::upgrade)
            .map(Endpoint)
            .filter(|endpoint| endpoint.plan().is_some())
            .collect()
    }

    pub fn is_up_to_date(&self) -> bool {
        self.endpoints()
            .iter()
            .all(|endpoint| endpoint.plan().as_ref().is_some_and(|plan| !plan.is_outdated()))
    }

    /// Runs for ever. Until an endpoint has its new plan, it runs its old statement uncached.
    pub async fn follow_schema(self: Arc<Self>) {
        let mut retries = Retries::default();
        loop {
            let mut outdated = self.endpoints();
            outdated.iter().for_each(|endpoint| self.follow_epoch(endpoint));
            outdated.retain(|endpoint| {
                endpoint.plan().as_ref().is_some_and(|plan| plan.schema.broken_at().is_some())
            });
            retries.keep_only(outdated.iter().map(Endpoint::id));
            outdated.retain(|endpoint| retries.is_due(endpoint.id(), Moment::now()));
            if !outdated.is_empty() {
                let errors = self.plan(&outdated).await;
                for (index, endpoint) in outdated.iter().enumerate() {
                    let trouble = match errors.as_ref().map(|errors| &errors[index]) {
                        Ok(Some(error)) => {
                            if !error.is_passing() {
                                *endpoint.0.misfit.lock() =
                                    Some(format!("it does not fit the schema: {error}"));
                            }
                            format!("it does not fit the schema any more: {error}; run `larder check`")
                        }
                        Ok(None) => {
                            "its schema keeps changing, or LARDER_FEED_URL has another role or database"
                                .into()
                        }
                        Err(error) => format!("Postgres cannot be asked: {error}"),
                    };
                    if retries.tried(endpoint.id(), &trouble, Moment::now()) {
                        warn!(
                            route = endpoint.0.definition.pattern,
                            error = trouble,
                            "cannot read the route again after a change"
                        );
                    }
                }
            }
            drop(outdated);
            retries.next_due(Moment::now()).limit(self.parts.feed.plans_outdated()).await;
        }
    }

    /// A new epoch with the same schema needs new keys and marks, and no new inspection.
    fn follow_epoch(&self, endpoint: &Endpoint) {
        if let Some(old) = &*endpoint.plan()
            && old.epoch.ended_at().is_some()
            && old.schema.broken_at().is_none()
            && let Some(epoch) = self.parts.feed.epoch()
        {
            let (State { definition, trust, .. }, inspection) = (&*endpoint.0, old.inspection.clone());
            publish(
                endpoint,
                Plan::new(definition, inspection, old.schema.clone(), epoch, 0, trust, &self.metrics),
            );
        }
    }

    async fn plan(&self, endpoints: &[Endpoint]) -> Result<Vec<Option<RouteError>>, Failure> {
        let declarations: Vec<&Declaration> =
            endpoints.iter().map(|endpoint| &endpoint.0.definition.declaration).collect();
        let mut errors = Vec::new();
        let mut inspected = Vec::new();
        for (endpoint, inspection) in
            endpoints.iter().zip(inspect(&self.parts.database.connector, None, &declarations).await?)
        {
            let sound = inspection.map(|it| {
                inspected.push((
                    endpoint,
                    Arc::new(SchemaCheck::new(it.objects.clone(), it.versions.clone())),
                    it,
                ))
            });
            errors.push(sound.err());
        }
        self.parts
            .feed
            .register(inspected.iter().map(|(_, schema, _)| Arc::downgrade(schema)).collect())
            .await;
        let now = Moment::now();
        self.parts.feed.catch_up_within(now, now, POLL_PATIENCE).await;
        let epoch = self
            .parts
            .feed
            .epoch()
            .ok_or(Failure::Unavailable("the change feed has not connected".into()))?;

        for (endpoint, schema, inspection) in inspected {
            // DDL that is undone brings back old keys, and entries loaded in between must stay unused.
            let is_after_ddl = endpoint.plan().as_ref().is_some_and(|old| Arc::ptr_eq(&old.epoch, &epoch));
            let floor = if is_after_ddl { epoch.position() } else { 0 };
            let State { definition, trust, .. } = &*endpoint.0;
            publish(
                endpoint,
                Plan::new(definition, inspection.into(), schema, epoch.clone(), floor, trust, &self.metrics),
            );
        }
        Ok(errors)
    }

    pub fn update_gauges(&self) {
        let mut unlogged = self.endpoints();
        unlogged.retain(Endpoint::lacks_a_trigger);
        self.metrics.routes_missing_triggers.set(unlogged.len() as i64);
        self.metrics.table_missing_trigger.reset();
        for table in unlogged.iter().filter_map(Endpoint::reported_unlogged_table) {
            self.metrics.table_missing_trigger.with_label_values(&[table]).set(1);
        }
        for plan in unlogged.iter().filter_map(|endpoint| endpoint.plan().clone()) {
            for read in plan.inspection.derived.reads.iter().filter(|read| read.watched.is_err()) {
                self.metrics.table_missing_trigger.with_label_values(&[&read.table]).set(1);
            }
        }
    }
}

fn publish(endpoint: &Endpoint, plan: Plan) {
    let plan = Arc::new(plan);
    let old = endpoint.set_plan(plan.clone());
    let (route, caching) = (&endpoint.0.definition.pattern, plan.caching.to_string());
    match (old.as_ref().map(|old| &old.caching), &plan.caching) {
        (Some(old), new) if old == new => {}
        (_, Caching::Unlogged(_) | Caching::Unwatchable { .. }) => {
            warn!(route, caching, "served from Postgres")
        }
        (Some(_), _) => info!(route, caching, "the route was read again"),
        (None, _) => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::Engine;
    use crate::local::Postgres;
    use crate::settings::Settings;
    use crate::{endpoint::EndpointBuilder, endpoint::needed_triggers, eventually, install::Installation};

    #[tokio::test]
    async fn only_a_change_to_its_own_schema_has_an_endpoint_inspected_again() {
        let folder = tempfile::tempdir().unwrap();
        let server = Postgres::start(folder.path(), &[]).unwrap();
        let engine = Engine::start(Settings::new(server.url()), false).await.unwrap();
        let session = engine.database.connector.session(None).await.unwrap();
        session.batch_execute("create table a (); create table b ()").await.unwrap();
        let build = |table| EndpointBuilder::new(engine.planner.clone(), table).reads(table).build();
        let endpoints = [build("a").await.unwrap(), build("b").await.unwrap()];
        let plans = || endpoints.each_ref().map(|endpoint| endpoint.plan().clone().unwrap());
        let after = async |sql: &str| {
            let before = plans();
            session.batch_execute(sql).await.unwrap();
            eventually(|| !Arc::ptr_eq(&before[0], &plans()[0]) && engine.planner.is_up_to_date()).await;
            eventually(|| plans().iter().all(|plan| plan.caching.is_cached())).await;
            [0, 1].map(|index| !Arc::ptr_eq(&before[index].inspection, &plans()[index].inspection))
        };

        let first = plans();
        assert!(matches!(first[0].caching, Caching::Unlogged(_)));
        let mut installation = Installation::default();
        endpoints
            .iter()
            .zip(&first)
            .for_each(|(it, plan)| installation.extend(needed_triggers(it.definition(), &plan.inspection)));
        assert_eq!(after(&format!("begin; {} commit", installation.script())).await, [true, true]);
        assert_eq!(after("alter table a add n int").await, [true, false]);
        assert_eq!(after("delete from larder.larder_epoch").await, [false, false]);

        drop(endpoints);
        eventually(|| engine.planner.endpoints().is_empty()).await;
    }
}
