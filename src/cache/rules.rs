//! The rules by which one route's entries are judged.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use super::entry::Entry;
use super::key::KeySpace;
use crate::changes::{Dependencies, SchemaCheck};
use crate::clock::Moment;

pub struct Rules {
    /// The route's pattern, for the log.
    pub name: String,
    pub keys: KeySpace,
    pub schema: Arc<SchemaCheck>,
    pub dependencies: Dependencies,
    /// False while a trigger or the log is missing. Loads are then shared, and not kept.
    pub is_logged: bool,
    /// How far behind the source an answer may be.
    pub bound: Duration,
    /// Whether something that it reads cannot be watched, so that an entry's age is bounded too.
    pub is_timed: bool,
    /// How long after it was last known to be good an entry may serve while the source is unreachable.
    pub stale_if_error: Duration,
    /// Whether two right answers can differ in more than the order of their rows.
    pub is_order_open: bool,
    /// Set when the audit has found a wrong answer. No entry is used after that.
    pub is_distrusted: Arc<AtomicBool>,
}

impl Rules {
    /// Whether the changes to what it reads are being followed.
    pub fn is_watched(&self) -> bool {
        self.is_logged
            && self.schema.holds()
            && self.dependencies.epoch.ended_at().is_none()
            && !self.is_distrusted.load(SeqCst)
    }

    /// Whether no change that the feed has seen touches the entry.
    pub(super) fn is_unchanged(&self, entry: &Entry) -> bool {
        self.is_watched()
            && entry.loaded_at > self.dependencies.epoch.distrusted_at()
            && self.dependencies.unchanged(entry.stamp, &entry.tags)
    }

    /// Whether the entry reflects every commit before `since`. The feed must have seen that moment.
    pub(super) fn is_fresh(&self, entry: &Entry, since: Moment, now: Moment) -> bool {
        now < entry.expires_at() && (!self.is_timed || entry.loaded_at >= since) && self.is_unchanged(entry)
    }

    /// Whether the entry may stand in for an unreachable source. `seen` is when the feed last polled.
    pub(super) fn may_serve_stale(&self, entry: &Entry, seen: Moment, now: Moment) -> bool {
        let good_until = if self.is_timed { entry.loaded_at + self.bound } else { seen };
        now.since(good_until) <= self.stale_if_error && self.is_unchanged(entry)
    }
}
