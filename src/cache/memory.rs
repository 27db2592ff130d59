//! The memory tier. When it is full, entries that are seldom read stay in compressed form.

use std::sync::Arc;
use std::time::Duration;

use quick_cache::sync::Cache;
use quick_cache::{DefaultHashBuilder, Lifecycle, OptionsBuilder, Weighter};

use super::entry::Entry;
use super::key::EntryKey;
use crate::clock::{AtomicMoment, Moment};

/// An entry's struct, its ETags, and its place in the table.
const OVERHEAD: u64 = 900;
/// An entry that is larger than a shard is refused, so shards are few and large.
const SMALLEST_SHARD: u64 = 32 << 20;
/// A large entry can evict thousands, and its request must not compress them all.
const MOST_SHRUNK: usize = 8;
/// Memory counts as short for this long after it has evicted an entry that had life left.
const SHORTAGE: Duration = Duration::from_secs(10);
/// An entry that is read again this soon after it shrank is worth its whole size.
const OFTEN: Duration = Duration::from_millis(20);

/// The weight is fixed when the entry goes in, because an entry grows as it gains encodings.
#[derive(Clone)]
struct Weighed(Arc<Entry>, u64);

#[derive(Clone)]
struct ByWeight;

impl Weighter<EntryKey, Weighed> for ByWeight {
    fn weight(&self, _: &EntryKey, value: &Weighed) -> u64 {
        value.1
    }
}

impl From<Arc<Entry>> for Weighed {
    fn from(entry: Arc<Entry>) -> Self {
        // The allocator rounds each size up, by an eighth on average.
        let size = entry.size() as u64;
        Self(entry, size + size / 8 + OVERHEAD)
    }
}

#[derive(Clone)]
struct ListEvicted;

impl Lifecycle<EntryKey, Weighed> for ListEvicted {
    type RequestState = Vec<(EntryKey, Weighed)>;

    fn on_evict(&self, evicted: &mut Self::RequestState, key: EntryKey, value: Weighed) {
        evicted.push((key, value));
    }
}

pub struct Memory {
    entries: Option<Cache<EntryKey, Weighed, ByWeight, DefaultHashBuilder, ListEvicted>>,
    short_until: AtomicMoment,
}

impl Memory {
    pub fn new(bytes: u64) -> Self {
        let entries = (bytes > 0).then(|| {
            let options = OptionsBuilder::new()
                .weight_capacity(bytes)
                .estimated_items_capacity((bytes / 4096) as usize)
                .shards(1 << (bytes / SMALLEST_SHARD).clamp(1, 64).ilog2())
                .build()
                .expect("the options are complete");
            Cache::with_options(options, ByWeight, Default::default(), ListEvicted)
        });
        Self { entries, short_until: AtomicMoment::new(Moment::EARLIEST) }
    }

    pub fn get(&self, key: &EntryKey) -> Option<Arc<Entry>> {
        Some(self.entries.as_ref()?.get(key)?.0)
    }

    pub fn insert(&self, key: EntryKey, entry: &Arc<Entry>) {
        let Some(cache) = &self.entries else { return };
        let (now, mut evicted) = (Moment::now(), Vec::new());
        let must_shrink = now < self.short_until.get() && now.since(entry.shrunk_at) > OFTEN;
        let shrunk = must_shrink.then(|| entry.shrunk()).flatten();
        cache.insert_with_lifecycle(key, shrunk.map_or_else(|| entry.clone(), Arc::new).into(), &mut evicted);
        for _ in 0..MOST_SHRUNK {
            evicted.retain(|(_, Weighed(entry, _))| now < entry.expires_at());
            let Some((key, Weighed(entry, _))) = evicted.pop() else { return };
            self.short_until.set(now + SHORTAGE);
            if let Some(shrunk) = entry.shrunk().filter(|_| !cache.contains_key(&key)) {
                cache.insert_with_lifecycle(key, Arc::new(shrunk).into(), &mut evicted);
            }
        }
    }

    /// Entries and bytes.
    pub fn size(&self) -> (usize, u64) {
        self.entries.as_ref().map_or((0, 0), |cache| (cache.len(), cache.weight()))
    }
}
