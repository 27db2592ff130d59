//! The read path: memory, then Redis, then a source. It knows nothing of SQL or HTTP.

mod audit;
mod decision;
mod entry;
mod key;
mod load;
mod memory;
mod misses;
mod read;
mod refresh;
mod rules;
mod sharing;
mod slots;
mod source;
#[cfg(test)]
mod tests;
mod tiers;
mod unshared;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

pub use self::decision::{Bypass, Outcome, Tier};
pub use self::entry::LARGEST_BODY;
pub use self::key::KeySpace;
pub use self::misses::Misses;
pub use self::read::Request;
pub use self::rules::{Rules, Trust};
pub use self::source::{Basis, ErrorKind, Load, Loaded, Reuse, Source, SourceError};
use self::{load::KeyLoader, memory::Memory, sharing::SharedLoad, slots::Slots, tiers::Tiers};
use crate::activity::Activity;
use crate::changes::Feed;
use crate::clock::{AtomicMoment, Moment};
use crate::metrics::Metrics;
use crate::redis::Redis;
use crate::settings::Settings;

pub struct Cache {
    tiers: Arc<Tiers>,
    loads: Slots<Arc<SharedLoad>>,
    feed: Arc<Feed>,
    activity: Arc<Activity>,
    metrics: Arc<Metrics>,
    ttl: Duration,
    audit_interval: Duration,
    next_audit: AtomicMoment,
}

impl Cache {
    pub fn new(
        settings: &Settings,
        feed: Arc<Feed>,
        redis: Arc<Redis>,
        activity: Arc<Activity>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let memory_bytes = u64::from(settings.memory_mb) << 20;
        metrics.memory_limit_bytes.set(memory_bytes.cast_signed());
        let first_audit = if settings.audit_interval_ms == 0 { Moment::LATEST } else { Moment::EARLIEST };
        Self {
            tiers: Arc::new(Tiers::new(Memory::new(memory_bytes), redis, feed.clone())),
            loads: Slots::default(),
            feed,
            activity,
            metrics,
            ttl: Duration::from_secs(settings.ttl_seconds.into()),
            audit_interval: Duration::from_millis(settings.audit_interval_ms),
            next_audit: AtomicMoment::new(first_audit),
        }
    }

    pub fn update_gauges(&self) {
        let (entries, bytes) = self.tiers.memory.size();
        self.metrics.memory_entries.set(entries as i64);
        self.metrics.memory_bytes.set(bytes.cast_signed());
    }

    fn loader(&self, rules: &Arc<Rules>, request: &Request, source: Rc<dyn Source>) -> KeyLoader {
        let (tiers, rules) = (self.tiers.clone(), rules.clone());
        KeyLoader { tiers, rules, key: request.key, encoding: request.encoding, source, ttl: self.ttl }
    }
}
