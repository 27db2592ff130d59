//! One load of one key, from its start to its place in the tiers.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::entry::Entry;
use super::key::EntryKey;
use super::rules::Rules;
use super::source::{Load, Loaded, Reuse, Source, SourceError};
use super::tiers::Tiers;
use crate::body::Encoding;
use crate::clock::Moment;

/// What was known just before a source began to read.
#[derive(Clone, Copy, Debug)]
pub struct Start {
    pub stamp: i64,
    pub at: Moment,
}

pub type LoadResult = Result<Arc<Entry>, SourceError>;

/// Everything that is needed to load and keep one key's entry.
#[derive(Clone)]
pub struct KeyLoader {
    pub tiers: Arc<Tiers>,
    pub rules: Arc<Rules>,
    pub key: EntryKey,
    pub encoding: Encoding,
    pub source: Rc<dyn Source>,
    pub ttl: Duration,
}

impl KeyLoader {
    /// Fills in `start` when the source begins to read.
    pub async fn load(&self, asked: Moment, is_audit: bool, start: &Mutex<Option<Start>>) -> LoadResult {
        let rules = &self.rules;
        let starting = || *start.lock() = Some(Start { stamp: rules.epoch.position(), at: Moment::now() });
        let loaded =
            self.source.load(Load { asked, encoding: self.encoding, is_audit, starting: &starting }).await;
        let Loaded { body, basis, cost } = loaded?;
        let Start { stamp, at } = start.lock().expect("a source says when it starts");
        let bound = (rules.is_timed || basis.reuse == Reuse::Timed).then_some(rules.bound);
        let longest = bound.into_iter().chain(rules.longest_life).fold(self.ttl, Duration::min);
        // The jitter keeps entries that were loaded together from expiring together.
        let mut entry = Entry::new(body, stamp, basis, at, longest.mul_f64(1.0 - fastrand::f64() / 5.0));
        entry.cost = cost;
        Ok(Arc::new(entry))
    }

    /// Puts the entry in memory. The future, if there is one, stores it in Redis.
    pub fn keep(&self, entry: &Arc<Entry>) -> Option<impl Future<Output = ()> + use<>> {
        self.tiers.keep(self.key, entry, self.rules.stale_if_error)
    }

    pub fn keep_in_background(&self, entry: &Arc<Entry>) {
        self.keep(entry).map(actix::spawn);
    }
}
