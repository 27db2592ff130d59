//! One unbroken stretch of a database's change log, and what has changed in it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use parking_lot::RwLock;

use super::marks::{Change, Dependency, Marks};
use super::schema::SchemaCheck;
use crate::clock::{AtomicMoment, Moment};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LogState {
    /// Every commit is in the log.
    Live,
    /// There is no `larder` schema, or this role may not use it.
    Missing,
    /// The `larder` schema has this version, which is not ours.
    OtherVersion(i32),
    /// A transaction that may have written without leaving log rows is still open.
    Waiting,
}

impl LogState {
    /// The version of the `larder` schema that this release installs and reads.
    const VERSION: i32 = 2;

    pub fn of_version(version: Option<i32>) -> Self {
        match version {
            None => Self::Missing,
            Some(Self::VERSION) => Self::Live,
            Some(other) => Self::OtherVersion(other),
        }
    }

    /// Why the log cannot be used, and what mends that.
    pub fn trouble(self) -> Option<String> {
        Some(match self {
            Self::Live => return None,
            Self::Missing => "this role finds no change log that works; run `larder install`".into(),
            Self::OtherVersion(found) => format!(
                "the larder schema has version {found}, and this release uses {}; {}",
                Self::VERSION,
                if found < Self::VERSION { "run `larder install`" } else { "run a newer release of Larder" }
            ),
            Self::Waiting => {
                "a transaction that is older than the change log is still open; caching resumes when it ends"
                    .into()
            }
        })
    }
}

/// Why an entry is no longer fresh.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Changed {
    Table(i32),
    /// The log has been pruned past it.
    Unknown,
}

/// A stretch of one database's history in which no log row was lost. Positions from two epochs
/// cannot be compared, so each has its own marks and its own cache keys.
pub struct Epoch {
    /// What [`SERVER`](crate::postgres::SERVER) gives there.
    pub server: String,
    /// Absent if there is no usable log.
    pub id: Option<String>,
    pub log: LogState,
    pub began_at: Moment,
    ended_at: AtomicMoment,
    position: AtomicI64,
    floor: AtomicI64,
    distrusted_at: AtomicMoment,
    marks: RwLock<Marks>,
    table_names: RwLock<HashMap<i32, String>>,
    /// Those that entries may name, by their ids.
    checks: RwLock<HashMap<u128, Weak<SchemaCheck>>>,
}

impl Epoch {
    pub fn new(server: String, id: Option<String>, log: LogState) -> Self {
        Self {
            server,
            id,
            log,
            began_at: Moment::now(),
            ended_at: AtomicMoment::new(Moment::LATEST),
            position: AtomicI64::new(0),
            floor: AtomicI64::new(0),
            distrusted_at: AtomicMoment::new(Moment::EARLIEST),
            marks: RwLock::default(),
            table_names: RwLock::default(),
            checks: RwLock::default(),
        }
    }

    /// Every commit up to this position is in the marks, and visible to a query sent from now on.
    pub fn position(&self) -> i64 {
        self.position.load(SeqCst)
    }

    /// Takes in one poll. The log is complete only after `horizon`, which pruning moves.
    pub fn apply(&self, position: i64, horizon: i64, changes: impl Iterator<Item = Change>) {
        if self.position() < horizon {
            self.floor.fetch_max(horizon, SeqCst);
        }
        // In batches, so that a long poll does not hold up hits. They see at worst marks that are early.
        let mut changes = changes.peekable();
        while changes.peek().is_some() {
            let mut marks = self.marks.write();
            changes.by_ref().take(1024).for_each(|change| marks.note(position, change));
        }
        self.position.store(position, SeqCst);
    }

    pub fn name_tables(&self, names: impl Iterator<Item = (i32, String)>) {
        self.table_names.write().extend(names);
    }

    pub fn table_name(&self, id: i32) -> Option<String> {
        self.table_names.read().get(&id).cloned()
    }

    /// Lets entries that name these checks be judged, for as long as the checks live.
    pub fn add_checks<'a>(&self, new: impl Iterator<Item = &'a Arc<SchemaCheck>>) {
        let mut checks = self.checks.write();
        checks.retain(|_, check| check.strong_count() > 0);
        checks.extend(new.map(|check| (check.id, Arc::downgrade(check))));
    }

    pub fn check(&self, id: u128) -> Option<Arc<SchemaCheck>> {
        self.checks.read().get(&id)?.upgrade()
    }

    pub(super) fn end(&self) {
        self.ended_at.set(Moment::now());
    }

    /// When the feed went on to another epoch, if it has.
    pub fn ended_at(&self) -> Option<Moment> {
        Some(self.ended_at.get()).filter(|&at| at != Moment::LATEST)
    }

    /// Makes every entry that has been loaded so far stale.
    pub fn distrust(&self) {
        self.distrusted_at.advance(Moment::now());
    }

    pub fn distrusted_at(&self) -> Moment {
        self.distrusted_at.get()
    }

    /// The position up to which nothing has touched `dependencies`, given that nothing had up to `known`.
    pub fn unchanged_until(&self, dependencies: &[Dependency], known: i64) -> Result<i64, Changed> {
        let position = self.position();
        if known >= position {
            return Ok(known);
        } else if known < self.floor.load(SeqCst) {
            return Err(Changed::Unknown);
        }
        let marks = self.marks.read();
        dependencies
            .iter()
            .find(|it| marks.has_changed(it, known))
            .map_or(Ok(position), |it| Err(Changed::Table(it.table)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn falling_behind_the_horizon_raises_the_floor() {
        let epoch = Epoch::new(String::new(), None, LogState::Live);
        epoch.apply(10, 0, [].into_iter());
        epoch.apply(20, 10, [].into_iter());
        assert_eq!(epoch.unchanged_until(&[], 5), Ok(20));
        epoch.apply(40, 30, [].into_iter());
        assert_eq!([29, 30].map(|known| epoch.unchanged_until(&[], known)), [Err(Changed::Unknown), Ok(40)]);
    }
}
