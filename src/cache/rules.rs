//! The rules by which one route's entries are judged.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::time::Duration;

use super::entry::Entry;
use super::key::KeySpace;
use super::misses::Misses;
use super::source::Reuse;
use super::unshared::Unshared;
use crate::changes::{Changed, Dependency, Epoch, SchemaCheck, TableSet};
use crate::clock::Moment;
use crate::compare::Leeway;

/// What the audit has found out about a route.
pub struct Trust {
    /// Set by a wrong answer. No entry is used after that.
    pub(super) is_lost: AtomicBool,
    /// Entries that were loaded before this are not used.
    since: Moment,
}

impl Trust {
    /// For a route that may take the place of an `earlier` one, whose wrong entries must not come back.
    pub fn after(earlier: Option<&Self>) -> Arc<Self> {
        let since =
            earlier.map_or(Moment::EARLIEST, |it| if it.is_lost() { Moment::now() } else { it.since });
        Arc::new(Self { is_lost: false.into(), since })
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost.load(SeqCst)
    }
}

pub struct Rules {
    /// The route's pattern, for the log.
    pub name: String,
    pub keys: KeySpace,
    pub schema: Arc<SchemaCheck>,
    pub epoch: Arc<Epoch>,
    /// Entries stamped before this are stale whatever the marks say.
    pub floor: i64,
    /// All that any of its entries can depend on, if that is known beforehand.
    pub tables: Option<Arc<[Dependency]>>,
    /// A write of this instance to one of these must show in the next read.
    pub reaches: TableSet,
    /// The keys whose last answers could serve only one request.
    pub unshared: Unshared,
    pub misses: Misses,
    /// False while a trigger or the log is missing. Loads are then shared, and not kept.
    pub is_logged: bool,
    /// How far behind the source an answer may be.
    pub bound: Duration,
    /// Whether something that it reads cannot be watched, so that an entry's age is bounded too.
    pub is_timed: bool,
    /// The bound on what its source may read out of sight.
    pub longest_life: Option<Duration>,
    /// Whether only its source knows if a caller still has access, so that no entry is served after its life.
    pub is_life_final: bool,
    /// How long after it was last known to be good an entry may serve while the source is unreachable.
    pub stale_if_error: Duration,
    pub leeway: Leeway,
    pub trust: Arc<Trust>,
}

impl Rules {
    /// Whether the changes to what it reads are being followed.
    pub fn is_watched(&self) -> bool {
        self.is_logged && self.schema.holds() && self.epoch.ended_at().is_none() && !self.trust.is_lost()
    }

    /// Whether no change that the feed has seen touches the entry.
    pub(super) fn is_unchanged(&self, entry: &Entry) -> bool {
        self.is_watched() && self.change_to(entry).is_none()
    }

    pub(super) fn change_to(&self, entry: &Entry) -> Option<Changed> {
        if entry.stamp < self.floor
            || entry.loaded_at <= self.epoch.distrusted_at().max(self.trust.since)
            || !entry.do_checks_hold(&self.epoch)
        {
            return Some(Changed::Unknown);
        }
        let known = entry.checked.load(Relaxed);
        match self.epoch.unchanged_until(&entry.dependencies, known) {
            Ok(checked) if checked > known => entry.checked.store(checked, Relaxed),
            Ok(_) => {}
            Err(changed) => return Some(changed),
        }
        None
    }

    pub(super) fn has_no_table_changed(&self, since: i64) -> bool {
        self.tables.as_ref().is_some_and(|tables| self.epoch.unchanged_until(tables, since).is_ok())
    }

    pub(super) fn is_timed(&self, entry: &Entry) -> bool {
        self.is_timed || entry.reuse == Reuse::Timed
    }

    /// Whether the entry reflects every commit before `since`. The feed must have seen that moment.
    pub(super) fn is_fresh(&self, entry: &Entry, since: Moment, now: Moment) -> bool {
        now < entry.expires_at()
            && (!self.is_timed(entry) || entry.loaded_at >= since)
            && self.is_unchanged(entry)
    }

    /// Whether the entry may stand in for an unreachable source. `seen` is when the feed last polled.
    pub(super) fn may_serve_stale(&self, entry: &Entry, seen: Moment, now: Moment) -> bool {
        let good_until = if self.is_timed(entry) { entry.loaded_at + self.bound } else { seen };
        let good_until = self.longest_life.map_or(good_until, |life| good_until.min(entry.loaded_at + life));
        now.since(good_until) <= self.stale_if_error
            && (!self.is_life_final || now < entry.expires_at())
            && self.is_unchanged(entry)
    }
}
