//! The rules by which one route's entries are judged.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use super::{Entry, KeySpace};
use crate::changes::{Dependencies, SchemaWatch};
use crate::clock::Moment;

pub struct Scope {
    /// The route's pattern, for the log.
    pub name: String,
    pub keys: KeySpace,
    pub schema: Arc<SchemaWatch>,
    pub dependencies: Dependencies,
    /// How far behind Postgres an answer may be.
    pub bound: Duration,
    /// Whether something that it reads cannot be watched, so that an entry's age is bounded too.
    pub is_timed: bool,
    /// How long after it was last known to be good an entry may serve while Postgres is unreachable.
    pub stale_if_error: Duration,
    /// Whether two right answers can differ in more than the order of their rows.
    pub is_order_open: bool,
    /// Set when the audit has found a wrong answer. No entry is used after that.
    pub is_distrusted: Arc<AtomicBool>,
}

impl Scope {
    /// Whether the changes to what it reads are being followed.
    pub(super) fn is_watched(&self) -> bool {
        self.schema.holds() && !self.is_distrusted.load(SeqCst)
    }

    /// Whether no change that the feed has seen touches the entry.
    pub(super) fn is_unchanged(&self, entry: &Entry) -> bool {
        self.is_watched()
            && entry.loaded_at > self.dependencies.era.distrusted_at()
            && self.dependencies.unchanged(entry.stamp, &entry.tags)
    }

    /// Whether the entry reflects every commit before `since`. The feed must have seen that moment.
    pub(super) fn is_fresh(&self, entry: &Entry, since: Moment, now: Moment) -> bool {
        now < entry.expires_at() && (!self.is_timed || entry.loaded_at >= since) && self.is_unchanged(entry)
    }
}
