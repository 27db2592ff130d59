//! The position at which each table and tag last changed, for each set of columns, in bounded memory.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::mem;

use super::mask;

/// What fits in a table of 2^19 slots of 17 bytes. There are two, so the last this many are always known.
const GENERATION: usize = 458_752;
/// Further sets of columns of a table are noted column by column.
const MOST_MASKS: usize = 32;
/// What any key's null hashes to. Null equals nothing, so no answer depends on it.
const NULL_TAG: i64 = 31;

/// A row's change, or one of its tags. No tag stands for every row.
#[derive(Clone, Copy, Debug)]
pub struct Change {
    pub table: i32,
    pub mask: i64,
    pub tag: Option<i64>,
}

/// The columns in `mask` of the rows with one of `tags`, or else of every row.
#[derive(Clone, Debug, PartialEq)]
pub struct Dependency {
    pub table: i32,
    pub mask: i64,
    pub tags: Option<Box<[i64]>>,
}

impl Dependency {
    pub fn new(table: i32, mask: i64, mut tags: Option<Vec<i64>>) -> Self {
        if let Some(tags) = &mut tags {
            tags.sort_unstable();
            tags.dedup();
        }
        Self { table, mask, tags: tags.map(Into::into) }
    }
}

/// The changes of one table to one set of columns.
struct MaskMarks {
    mask: i64,
    any_row: i64,
    every_row: i64,
}

#[derive(Default)]
struct Generation {
    /// By tag and mask.
    positions: HashMap<u64, i64, BuildHasherDefault<AlreadyHashed>>,
    /// Each table's last position in it.
    latest: HashMap<i32, i64>,
}

pub struct Marks {
    tables: HashMap<i32, Vec<MaskMarks>>,
    /// Up to this position, a table's tags have been dropped.
    floors: HashMap<i32, i64>,
    /// The newer first.
    generations: [Generation; 2],
    generation_size: usize,
}

impl Default for Marks {
    fn default() -> Self {
        Self {
            tables: HashMap::new(),
            floors: HashMap::new(),
            generations: Default::default(),
            generation_size: GENERATION,
        }
    }
}

impl Marks {
    pub fn note(&mut self, position: i64, change: Change) {
        let masks = self.tables.entry(change.table).or_default();
        let is_simple = change.mask == mask::ALL || change.mask.count_ones() == 1;
        let index = match masks.iter().position(|marks| marks.mask == change.mask) {
            Some(index) => index,
            None if is_simple || masks.len() < MOST_MASKS => {
                masks.push(MaskMarks { mask: change.mask, any_row: 0, every_row: 0 });
                masks.len() - 1
            }
            None => {
                let bits = (0..64).map(|bit| change.mask & 1 << bit).filter(|&mask| mask != 0);
                return bits.for_each(|mask| self.note(position, Change { mask, ..change }));
            }
        };
        masks[index].any_row = position;
        match change.tag {
            None => masks[index].every_row = position,
            Some(NULL_TAG) => {}
            Some(tag) => {
                if self.generations[0].positions.len() >= self.generation_size {
                    self.generations.swap(0, 1);
                    self.floors.extend(mem::take(&mut self.generations[0].latest));
                    self.generations[0].positions.clear();
                }
                self.generations[0].positions.insert(key(tag, change.mask), position);
                self.generations[0].latest.insert(change.table, position);
            }
        }
    }

    /// Whether it may have changed after `position`.
    pub fn has_changed(&self, Dependency { table, mask, tags }: &Dependency, position: i64) -> bool {
        let is_later =
            |positions: &HashMap<i32, i64>| positions.get(table).is_some_and(|&mark| mark > position);
        let has_a_tag = |generation: &Generation, tags: &[i64], mask: i64| {
            is_later(&generation.latest)
                && tags.iter().any(|&tag| {
                    generation.positions.get(&key(tag, mask)).is_some_and(|&mark| mark > position)
                })
        };
        let mut changed = self
            .tables
            .get(table)
            .into_iter()
            .flatten()
            .filter(|it| it.mask & mask != 0 && it.any_row > position);
        changed.any(|marks| {
            tags.as_deref().is_none_or(|tags| {
                marks.every_row > position
                    || is_later(&self.floors)
                    || self.generations.iter().any(|it| has_a_tag(it, tags, marks.mask))
            })
        })
    }
}

/// Two that collide cost a miss, and nothing else.
fn key(tag: i64, mask: i64) -> u64 {
    let mixed =
        u128::from((tag ^ mask.wrapping_mul(0x2545_f491_4f6c_dd1d)).cast_unsigned()) * 0x9e37_79b9_7f4a_7c15;
    mixed as u64 ^ (mixed >> 64) as u64
}

#[derive(Default)]
struct AlreadyHashed(u64);

impl Hasher for AlreadyHashed {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = u64::from_ne_bytes(bytes.try_into().expect("it hashes only a u64"));
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_hundred_tags_outlive_a_hundred_thousand_other_rows_and_memory_stays_bounded() {
        let mut marks = Marks::default();
        let entry = Dependency { table: 1, mask: mask::ALL, tags: Some((-100..0).collect()) };
        for tag in 0..1_500_000 {
            marks.note(tag + 1, Change { table: 1, mask: 1, tag: Some(tag) });
            if tag == 400_000 {
                assert!(!marks.has_changed(&entry, 0));
            }
        }
        assert!(marks.has_changed(&entry, 0) && !marks.has_changed(&entry, 1_100_000));
        assert!(marks.generations.iter().all(|it| it.positions.capacity() == GENERATION));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_change_is_never_missed_and_none_is_made_up_while_tags_are_kept(
            changes in prop::collection::vec((1..3i32, 1..256i64, prop::option::weighted(0.98, 0..30i64)), 0..120),
            (since, mask, tag) in (0..120i64, 0..8u8, prop::option::weighted(0.9, 0..30i64)),
            generation_size in prop::sample::select(&[5, GENERATION][..]),
        ) {
            let (mut marks, mut touched) = (Marks { generation_size, ..Marks::default() }, false);
            for (position, (table, changed, changed_tag)) in (1..).zip(changes) {
                // Each table's keys have seeds of their own.
                marks.note(position, Change { table, mask: changed, tag: changed_tag.map(|tag| tag + 100 * i64::from(table - 1)) });
                touched |= position > since && table == 1 && changed & 1 << mask != 0 && changed_tag.zip(tag).is_none_or(|(a, b)| a == b);
            }
            let found = marks.has_changed(&Dependency { table: 1, mask: 1 << mask, tags: tag.map(|tag| [tag].into()) }, since);
            prop_assert!(found == touched || found && generation_size < GENERATION);
        }
    }
}
