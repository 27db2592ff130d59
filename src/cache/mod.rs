//! The read path: memory, then Redis, then Postgres. It knows nothing of routes or HTTP.

mod audit;
mod body;
mod entry;
mod flights;
mod key;
mod load;
mod memory;
mod read;
mod scope;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use prometheus::IntCounter;

pub use self::body::{Body, Encoding};
pub use self::entry::Entry;
pub use self::key::{Key, KeySpace};
pub use self::read::{Ask, Bypass, Outcome, Tier};
pub use self::scope::Scope;
use self::{flights::Flights, load::Landing, memory::Memory};
use crate::changes::{Feed, Tags};
use crate::clock::{AtomicMoment, Moment};
use crate::metrics::Metrics;
use crate::postgres::{Connection, Database, Failure};
use crate::redis::Redis;
use crate::settings::Settings;

/// Produces one key's value.
pub trait Source {
    fn load<'a>(&'a self, connection: &'a Connection) -> LocalBoxFuture<'a, Result<Loaded, Failure>>;

    /// Counts the loads that were made for requests.
    fn queries(&self) -> &IntCounter;
}

pub struct Loaded {
    /// `None` when there is no such thing, which is cached too.
    pub json: Option<Bytes>,
    pub tags: Tags,
    /// The server that answered, when the value may be cached.
    pub origin: Option<String>,
}

pub struct Cache {
    pub database: Arc<Database>,
    pub feed: Arc<Feed>,
    pub redis: Redis,
    metrics: Arc<Metrics>,
    memory: Memory,
    lookups: Flights<load::Lookup>,
    loads: Flights<Arc<Landing>>,
    ttl: Duration,
    audit_interval: Duration,
    next_audit: AtomicMoment,
}

impl Cache {
    pub fn new(
        settings: &Settings,
        database: Arc<Database>,
        feed: Arc<Feed>,
        redis: Redis,
        metrics: Arc<Metrics>,
    ) -> Self {
        let memory_bytes = u64::from(settings.memory_mb) << 20;
        metrics.memory_limit_bytes.set(memory_bytes.cast_signed());
        Self {
            database,
            feed,
            redis,
            metrics,
            memory: Memory::new(memory_bytes),
            lookups: Flights::default(),
            loads: Flights::default(),
            ttl: Duration::from_secs(settings.ttl_seconds.into()),
            audit_interval: Duration::from_millis(settings.audit_interval_ms),
            next_audit: AtomicMoment::new(if settings.audit_interval_ms == 0 {
                Moment::LATEST
            } else {
                Moment::EARLIEST
            }),
        }
    }

    pub fn update_gauges(&self) {
        let (entries, bytes) = self.memory.size();
        self.metrics.memory_entries.set(entries as i64);
        self.metrics.memory_bytes.set(bytes.cast_signed());
        self.metrics.feed_lag.set(self.feed.lag().as_secs_f64());
        self.database.update_gauges();
    }
}
