//! The writes of this instance that no poll may have seen yet. Either a write waits for a poll, or the
//! next reads of its tables do, whichever makes fewer requests wait.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use tokio_postgres::types::Oid;

use crate::clock::{AtomicMoment, Moment};

/// More reads than this behind one write are a crowd.
const FEW_READS: u32 = 4;
/// After a crowd, writes to its tables wait for this long before reads are tried again.
const CROWD_MEMORY: Duration = Duration::from_secs(1);

/// Some tables. It may seem to hold others too.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TableSet(u64);

impl TableSet {
    pub const ALL: Self = Self(u64::MAX);
}

impl FromIterator<Oid> for TableSet {
    fn from_iter<T: IntoIterator<Item = Oid>>(tables: T) -> Self {
        Self(tables.into_iter().fold(0, |bits, table| bits | 1 << (table.wrapping_mul(0x9e37_79b9) >> 26)))
    }
}

/// The tables that share one bit of a [`TableSet`].
struct Slot {
    written_at: AtomicMoment,
    waiting_reads: AtomicU32,
    crowded_until: AtomicMoment,
}

pub struct OwnWrites {
    last: AtomicMoment,
    slots: [Slot; 64],
}

impl Default for OwnWrites {
    fn default() -> Self {
        let never = || AtomicMoment::new(Moment::EARLIEST);
        let slot = |_| Slot { written_at: never(), waiting_reads: 0.into(), crowded_until: never() };
        Self { last: never(), slots: std::array::from_fn(slot) }
    }
}

impl OwnWrites {
    fn slots(&self, TableSet(bits): TableSet) -> impl Iterator<Item = &Slot> {
        self.slots.iter().enumerate().filter(move |(bit, _)| bits & 1 << bit != 0).map(|(_, slot)| slot)
    }

    pub fn note(&self, tables: TableSet, now: Moment) {
        for slot in self.slots(tables) {
            slot.written_at.advance(now);
            slot.waiting_reads.store(0, Relaxed);
        }
        self.last.advance(now);
    }

    /// The end of the last write to any of `tables`, if that came after `seen`.
    pub fn last_after(&self, seen: Moment, tables: TableSet) -> Option<Moment> {
        if self.last.get() <= seen {
            return None;
        }
        self.slots(tables).map(|slot| slot.written_at.get()).max().filter(|&at| at > seen)
    }

    /// Counts a read of `tables` that waits for the writes after `seen`.
    pub fn note_waiting(&self, seen: Moment, tables: TableSet, now: Moment) {
        for slot in self.slots(tables).filter(|slot| slot.written_at.get() > seen) {
            if slot.waiting_reads.fetch_add(1, Relaxed) >= FEW_READS {
                slot.crowded_until.set(now + CROWD_MEMORY);
            }
        }
    }

    pub fn is_crowded(&self, tables: TableSet, now: Moment) -> bool {
        self.slots(tables).any(|slot| now < slot.crowded_until.get())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_reads_of_written_tables_wait_and_a_crowd_of_them_makes_writes_wait_for_a_while() {
        let [written, other, both] =
            [&[16_400][..], &[16_410], &[16_400, 16_410]].map(|oids| oids.iter().copied().collect());
        let (writes, seen, now) = (OwnWrites::default(), Moment(1), Moment(2));
        writes.note(written, now);
        let last = [written, other, both, TableSet::ALL].map(|tables| writes.last_after(seen, tables));
        assert_eq!(last, [Some(now), None, Some(now), Some(now)]);
        assert_eq!(writes.last_after(now, written), None);

        for _ in 0..100 {
            writes.note(written, now);
            writes.note_waiting(seen, both, now);
        }
        assert!(!writes.is_crowded(written, now));
        (0..FEW_READS).for_each(|_| writes.note_waiting(seen, both, now));
        assert!(writes.is_crowded(written, now) && !writes.is_crowded(other, now));
        assert!(!writes.is_crowded(written, now + CROWD_MEMORY));
    }
}
