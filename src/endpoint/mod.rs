//! An endpoint: the cache, the headers and the metrics around one statement or loader.
//! Route files and hand-written handlers both answer through it.

mod answer;
mod builder;
mod conditional;
mod loader;
mod meter;
mod plan;
mod planner;
mod retries;
mod statement;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use actix_web::http::{Method, StatusCode};
use arc_swap::ArcSwapOption;

pub use self::answer::Input;
pub use self::builder::EndpointBuilder;
pub use self::loader::{Key, LoadError};
pub use self::meter::Meter;
pub use self::plan::{Plan, Verdict, all_watches};
pub use self::planner::Planner;
pub use self::statement::{RunStatement, wrapped};
use crate::cache::Cache;
use crate::http::CacheRules;
use crate::inspect::Subject;
use crate::metrics::Metrics;

/// How far behind Postgres an answer may be, unless its endpoint says otherwise.
const DEFAULT_BOUND: Duration = Duration::from_millis(100);

/// What an endpoint's author decides, apart from the statement.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    pub is_public: bool,
    pub max_age: Option<u32>,
    pub cache: Option<bool>,
    pub fresh_within: Option<Duration>,
    pub stale_if_error: Option<Duration>,
    pub status: Option<StatusCode>,
    /// For a single object, the status when there is none. Otherwise the answer is an array.
    pub one: Option<StatusCode>,
}

pub struct Definition {
    pub method: Method,
    /// The `route` label in metrics and logs.
    pub pattern: String,
    pub policy: Policy,
    pub subject: Subject,
    /// The names of the statement's parameters, in order.
    pub parameters: Vec<String>,
}

impl Definition {
    pub fn is_read(&self) -> bool {
        self.method == Method::GET
    }

    pub fn wants_cache(&self) -> bool {
        self.is_read() && self.policy.cache.unwrap_or(self.policy.is_public)
    }
}

/// One cached resource of an actix-web service, made with [`Larder::endpoint`](crate::Larder::endpoint).
///
/// Clones are cheap, and share everything.
#[derive(Clone)]
pub struct Endpoint(pub(crate) Arc<Shared>);

pub struct Shared {
    pub definition: Definition,
    pub meter: Meter,
    /// Replaced when the schema changes.
    pub plan: ArcSwapOption<Plan>,
    /// Losing the cache to a change of the schema is worth an alert. Never having had it is not.
    was_cached: AtomicBool,
    /// Set by the audit, and never cleared: a reload makes a new endpoint.
    is_distrusted: Arc<AtomicBool>,
    rules: CacheRules,
    cache: Arc<Cache>,
}

impl Endpoint {
    /// The same for all clones.
    fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// How it is cached at present, in words.
    pub(crate) fn caching(&self) -> String {
        match &*self.0.plan.load() {
            _ if self.0.is_distrusted.load(SeqCst) => {
                "not cached: the audit found a wrong answer; correct the route, and reload it".into()
            }
            Some(plan) if !plan.schema.is_broken() => plan.verdict.to_string(),
            _ => "being read again after a change of the schema".into(),
        }
    }

    pub(crate) fn new(definition: Definition, cache: Arc<Cache>, metrics: &Arc<Metrics>) -> Self {
        let rules = if definition.is_read() {
            CacheRules::for_reads(definition.policy.is_public, definition.policy.max_age)
        } else {
            CacheRules::for_writes()
        };
        let meter = Meter::for_endpoint(&definition, metrics);
        Self(Arc::new(Shared {
            definition,
            meter,
            plan: ArcSwapOption::empty(),
            was_cached: AtomicBool::new(false),
            is_distrusted: Arc::default(),
            rules,
            cache,
        }))
    }
}
