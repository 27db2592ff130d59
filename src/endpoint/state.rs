//! An endpoint, and the plan that it has at present.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use arc_swap::{ArcSwapOption, Guard};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::definition::Definition;
use super::meter::Meter;
use super::plan::Plan;
use super::recording::LastAnswer;
use crate::admission::{Access, Queue};
use crate::cache::{Cache, Trust};
use crate::changes::Feed;
use crate::clock::Moment;
use crate::http::RouteHeaders;
use crate::metrics::Metrics;
use crate::postgres::Database;
use crate::recorded::Shapes;

/// For this long after a plan is outdated, reads wait for the next one instead of flooding Postgres.
const PLAN_PATIENCE: Duration = Duration::from_millis(500);

/// One cached resource of an actix-web service, made with [`Larder::endpoint`](crate::Larder::endpoint).
///
/// Clones are cheap, and share everything.
#[derive(Clone)]
pub struct Endpoint(pub(super) Arc<State>);

/// What all endpoints work with.
#[derive(Clone)]
pub struct Parts {
    pub cache: Arc<Cache>,
    pub database: Arc<Database>,
    pub feed: Arc<Feed>,
    pub shapes: Arc<Shapes>,
}

pub struct State {
    pub definition: Definition,
    pub meter: Meter,
    pub headers: RouteHeaders,
    pub queue: Queue,
    pub cache: Arc<Cache>,
    pub database: Arc<Database>,
    pub feed: Arc<Feed>,
    pub shapes: Arc<Shapes>,
    /// If its statements are known only after they have run.
    pub last_answer: Mutex<LastAnswer>,
    /// Losing the cache to a change of the schema is worth an alert. Never having had it is not.
    pub was_cached: AtomicBool,
    /// Why it cannot have a new plan, after DDL that its statement does not survive.
    pub misfit: Mutex<Option<String>>,
    pub trust: Arc<Trust>,
    plan: ArcSwapOption<Plan>,
    replanned: Notify,
}

impl Endpoint {
    pub(super) fn new(
        definition: Definition,
        trust: Arc<Trust>,
        Parts { cache, database, feed, shapes }: Parts,
        metrics: &Arc<Metrics>,
    ) -> Self {
        let policy = &definition.policy;
        let (headers, access) = if definition.is_read() {
            (RouteHeaders::for_reads(policy.is_public, policy.max_age, &policy.varies_by()), Access::Read)
        } else {
            (RouteHeaders::for_writes(), Access::Write)
        };
        Self(Arc::new(State {
            meter: Meter::for_endpoint(&definition, metrics),
            headers: headers.with(&policy.headers),
            definition,
            queue: Queue::new(access),
            cache,
            database,
            feed,
            shapes,
            last_answer: Mutex::default(),
            was_cached: false.into(),
            misfit: Mutex::default(),
            trust,
            plan: ArcSwapOption::empty(),
            replanned: Notify::new(),
        }))
    }

    /// The same for all clones.
    pub(super) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(crate) fn queue(&self) -> &Queue {
        &self.0.queue
    }

    pub(crate) fn definition(&self) -> &Definition {
        &self.0.definition
    }

    /// Absent until it has been inspected without an error.
    pub(crate) fn plan(&self) -> Guard<Option<Arc<Plan>>> {
        self.0.plan.load()
    }

    /// Returns the plan before.
    pub(super) fn set_plan(&self, plan: Arc<Plan>) -> Option<Arc<Plan>> {
        self.0.was_cached.fetch_or(plan.caching.is_cached(), SeqCst);
        *self.0.misfit.lock() = None;
        self.0.meter.failures.let_end();
        let old = self.0.plan.swap(Some(plan));
        self.0.replanned.notify_waiters();
        old
    }

    /// The plan for a request that may wait. The endpoint must have one.
    pub(crate) async fn current_plan(&self, arrived: Moment) -> Arc<Plan> {
        let plan = || self.0.plan.load_full().expect("an endpoint that serves has a plan");
        let first = plan();
        let Some(rules) = &first.rules else { return first };
        if rules.is_watched() {
            self.0.feed.catch_up_for_a_read(arrived - rules.bound, rules.reaches, arrived).await;
        }
        let patience = PLAN_PATIENCE.min(self.0.database.timeout / 4);
        loop {
            let (replanned, plan) = (self.0.replanned.notified(), plan());
            match plan.unsettled_since().map(|since| since.min(arrived) + patience) {
                Some(deadline) if Moment::now() < deadline => deadline.limit(replanned).await,
                _ => return plan,
            };
        }
    }
}
