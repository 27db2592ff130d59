//! Keeps each endpoint's plan in step with the schema.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tracing::{info, warn};

use super::retries::Retries;
use super::{Endpoint, Plan, Shared, Verdict};
use crate::cache::Cache;
use crate::changes::SchemaWatch;
use crate::clock::Moment;
use crate::inspect::{Flaw, Subject, inspect};
use crate::metrics::Metrics;
use crate::postgres::Failure;

/// A first poll may have minutes of log to read.
const POLL_PATIENCE: Duration = Duration::from_secs(10);

pub struct Planner {
    cache: Arc<Cache>,
    metrics: Arc<Metrics>,
    endpoints: Mutex<Vec<Weak<Shared>>>,
}

impl Planner {
    pub fn new(cache: Arc<Cache>, metrics: Arc<Metrics>) -> Self {
        Self { cache, metrics, endpoints: Mutex::default() }
    }

    /// Gives new endpoints their first plans, and keeps them planned for as long as they live.
    /// Returns the flaw of each that has one.
    pub async fn adopt(&self, endpoints: &[Endpoint]) -> Result<Vec<Option<Flaw>>, Failure> {
        {
            let mut known = self.endpoints.lock();
            known.retain(|endpoint| endpoint.strong_count() > 0);
            known.extend(endpoints.iter().map(|endpoint| Arc::downgrade(&endpoint.0)));
        }
        self.plan(endpoints).await
    }

    /// The endpoints that have a plan.
    pub fn endpoints(&self) -> Vec<Endpoint> {
        let known = self.endpoints.lock();
        known
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|shared| shared.plan.load().is_some())
            .map(Endpoint)
            .collect()
    }

    /// Runs for ever. Until an endpoint has its new plan, it runs its old statement uncached.
    pub async fn follow_schema(self: Arc<Self>) {
        let mut retries = Retries::default();
        loop {
            let mut outdated = self.endpoints();
            outdated.retain(|endpoint| {
                endpoint.0.plan.load().as_ref().is_some_and(|plan| plan.schema.is_broken())
            });
            retries.keep_only(outdated.iter().map(Endpoint::id));
            outdated.retain(|endpoint| retries.is_due(endpoint.id(), Moment::now()));
            if !outdated.is_empty() {
                let flaws = self.plan(&outdated).await;
                for (index, endpoint) in outdated.iter().enumerate() {
                    let trouble = match flaws.as_ref().map(|flaws| &flaws[index]) {
                        Ok(Some(flaw)) => {
                            format!("it does not fit the schema any more: {flaw}; run `larder check`")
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
            retries.next_due(Moment::now()).limit(self.cache.feed.schema_changed()).await;
        }
    }

    async fn plan(&self, endpoints: &[Endpoint]) -> Result<Vec<Option<Flaw>>, Failure> {
        let Cache { database, feed, .. } = &*self.cache;
        let subjects: Vec<&Subject> =
            endpoints.iter().map(|endpoint| &endpoint.0.definition.subject).collect();
        let findings = inspect(&database.connector, None, &subjects).await?;
        feed.catch_up_within(Moment::now(), POLL_PATIENCE).await;
        let era = feed.era().ok_or(Failure::Unavailable("the change feed has not connected".into()))?;

        let mut plans = Vec::new();
        let mut flaws = Vec::new();
        for (Endpoint(shared), finding) in endpoints.iter().zip(findings) {
            // DDL that is undone brings back old keys, and entries loaded in between must stay unused.
            let is_after_ddl =
                shared.plan.load().as_ref().is_some_and(|old| Arc::ptr_eq(&old.schema.era, &era));
            let floor = if is_after_ddl { era.position() } else { 0 };
            let planned = finding.map(|finding| {
                let schema = Arc::new(SchemaWatch::new(era.clone(), finding.versions.clone()));
                plans.push((shared, Plan::new(shared, finding, schema, floor)));
            });
            flaws.push(planned.err());
        }
        feed.register(plans.iter().map(|(_, plan)| Arc::downgrade(&plan.schema)).collect()).await;
        feed.catch_up_within(Moment::now(), POLL_PATIENCE).await;

        if !plans.is_empty() {
            database.forget_statements();
        }
        for (shared, plan) in plans {
            let plan = Arc::new(plan);
            shared.was_cached.fetch_or(plan.scope.is_some(), SeqCst);
            let old = shared.plan.swap(Some(plan.clone()));
            let (route, verdict) = (&shared.definition.pattern, plan.verdict.to_string());
            match (old.as_ref().map(|old| &old.verdict), &plan.verdict) {
                (Some(old), new) if old == new => {}
                (_, Verdict::Unlogged(_) | Verdict::Unwatchable(_)) => {
                    warn!(route, verdict, "served from Postgres")
                }
                (Some(_), _) => info!(route, verdict, "the route was read again"),
                (None, _) => {}
            }
        }
        Ok(flaws)
    }

    pub fn update_gauges(&self) {
        let is_unlogged = |endpoint: &&Endpoint| {
            endpoint.0.plan.load().as_ref().is_some_and(|plan| match plan.verdict {
                Verdict::Unlogged(_) => true,
                Verdict::Cached { .. } => plan.schema.is_broken(),
                Verdict::Unwatchable(_) => endpoint.0.was_cached.load(SeqCst),
                Verdict::Off => false,
            })
        };
        self.metrics.routes_missing_triggers.set(self.endpoints().iter().filter(is_unlogged).count() as i64);
    }
}
