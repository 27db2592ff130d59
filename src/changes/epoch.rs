//! For each table and watched value, the position at which it last changed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use parking_lot::Mutex;
use tokio_postgres::types::Oid;

use crate::clock::{AtomicMoment, Moment};

/// Values that share a slot invalidate each other, which costs a miss and nothing else.
const VALUE_SLOTS: usize = 1 << 18;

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
            Self::Missing => "this role finds no change log; run `larder install`".into(),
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

/// The hashes of the watched values that an entry depends on. `None` means every row.
pub type Tags = Option<Box<[i64]>>;

/// One log row: the table, and the watched value before and after, or `None` for every row.
pub type Change = (Oid, Option<(i64, i64)>);

#[derive(Default)]
struct TableMarks {
    any: AtomicI64,
    all: AtomicI64,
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
    tables: Mutex<HashMap<Oid, Arc<TableMarks>>>,
    values: Box<[AtomicI64]>,
}

impl Epoch {
    pub fn new(server: String, id: Option<String>, log: LogState) -> Self {
        let slots = if log == LogState::Live { VALUE_SLOTS } else { 1 };
        Self {
            server,
            id,
            log,
            began_at: Moment::now(),
            ended_at: AtomicMoment::new(Moment::LATEST),
            position: AtomicI64::new(0),
            floor: AtomicI64::new(0),
            distrusted_at: AtomicMoment::new(Moment::EARLIEST),
            tables: Mutex::default(),
            values: (0..slots).map(|_| AtomicI64::new(0)).collect(),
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
        let mut tables = self.tables.lock();
        for (table, values) in changes {
            let marks = tables.entry(table).or_default();
            marks.any.store(position, SeqCst);
            match values {
                Some(values) => {
                    <[i64; 2]>::from(values).iter().for_each(|&tag| self.slot(tag).store(position, SeqCst))
                }
                None => marks.all.store(position, SeqCst),
            }
        }
        self.position.store(position, SeqCst);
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

    fn slot(&self, tag: i64) -> &AtomicI64 {
        &self.values[tag as usize & (self.values.len() - 1)]
    }
}

/// The marks that one route's entries are judged by.
pub struct Dependencies {
    pub epoch: Arc<Epoch>,
    /// Each table, and whether only its watched values matter.
    tables: Vec<(Arc<TableMarks>, bool)>,
    floor: i64,
}

impl Dependencies {
    /// Entries stamped before `floor` are stale whatever the marks say.
    pub fn new(epoch: Arc<Epoch>, tables: impl Iterator<Item = (Oid, bool)>, floor: i64) -> Self {
        let tables = {
            let mut marks = epoch.tables.lock();
            tables.map(|(table, by_value)| (marks.entry(table).or_default().clone(), by_value)).collect()
        };
        Self { epoch, tables, floor }
    }

    /// Whether no known commit after `stamp` touched what an entry with these tags read.
    pub fn unchanged(&self, stamp: i64, tags: &Tags) -> bool {
        let seen = |mark: &AtomicI64| stamp >= mark.load(SeqCst);
        let only_other_values_changed = |tags: &[i64]| {
            self.tables.iter().all(|(table, by_value)| seen(if *by_value { &table.all } else { &table.any }))
                && tags.iter().all(|&tag| seen(self.epoch.slot(tag)))
        };
        stamp >= self.floor
            && seen(&self.epoch.floor)
            && (self.tables.iter().all(|(table, _)| seen(&table.any))
                || tags.as_deref().is_some_and(only_other_values_changed))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn epoch() -> Arc<Epoch> {
        Arc::new(Epoch::new(String::new(), None, LogState::Live))
    }

    #[test]
    fn falling_behind_the_horizon_raises_the_floor() {
        let epoch = epoch();
        let dependencies = Dependencies::new(epoch.clone(), [].into_iter(), 0);
        epoch.apply(10, 0, [].into_iter());
        epoch.apply(20, 10, [].into_iter());
        assert!(dependencies.unchanged(5, &None));
        epoch.apply(40, 30, [].into_iter());
        assert!(!dependencies.unchanged(29, &None) && dependencies.unchanged(30, &None));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_entry_is_stale_exactly_when_a_later_change_touches_it(
            changes in prop::collection::vec((1..3u32, prop::option::weighted(0.9, (0..6i64, 0..6i64))), 0..8),
            stamp in 0..9i64,
            tag in prop::option::of(0..6i64),
        ) {
            let epoch = epoch();
            let dependencies = Dependencies::new(epoch.clone(), [(1, true)].into_iter(), 0);
            let mut touched = false;
            for (position, (table, values)) in (1..).zip(changes) {
                // Each table's trigger has a seed of its own.
                let seed = (i64::from(table) - 1) * 100;
                epoch.apply(position, 0, [(table, values.map(|(old, new)| (old + seed, new + seed)))].into_iter());
                touched |= position > stamp && table == 1 && values.zip(tag).is_none_or(|((old, new), tag)| tag == old || tag == new);
            }
            prop_assert_eq!(dependencies.unchanged(stamp, &tag.map(|tag| [tag].into())), !touched);
        }
    }
}
