//! The memory tier.

use std::sync::Arc;

use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{OptionsBuilder, Weighter};

use super::{Entry, Key};

/// An entry's struct, its ETags, and its place in the table.
const OVERHEAD: u64 = 900;
/// An entry that is larger than a shard is refused, so shards are few and large.
const SMALLEST_SHARD: u64 = 32 << 20;

/// The weight is fixed when the entry goes in, because an entry grows as it gains encodings.
#[derive(Clone)]
struct Weighed(Arc<Entry>, u64);

#[derive(Clone)]
struct ByWeight;

impl Weighter<Key, Weighed> for ByWeight {
    fn weight(&self, _: &Key, value: &Weighed) -> u64 {
        value.1
    }
}

pub struct Memory(Option<Cache<Key, Weighed, ByWeight>>);

impl Memory {
    pub fn new(bytes: u64) -> Self {
        Self((bytes > 0).then(|| {
            let options = OptionsBuilder::new()
                .weight_capacity(bytes)
                .estimated_items_capacity((bytes / 4096) as usize)
                .shards(1 << (bytes / SMALLEST_SHARD).clamp(1, 64).ilog2())
                .build()
                .expect("the options are complete");
            Cache::with_options(options, ByWeight, Default::default(), DefaultLifecycle::default())
        }))
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Entry>> {
        Some(self.0.as_ref()?.get(key)?.0)
    }

    pub fn insert(&self, key: Key, entry: &Arc<Entry>) {
        if let Some(cache) = &self.0 {
            // The allocator rounds each size up, by an eighth on average.
            let size = entry.size() as u64;
            cache.insert(key, Weighed(entry.clone(), size + size / 8 + OVERHEAD));
        }
    }

    /// Entries and bytes.
    pub fn size(&self) -> (usize, u64) {
        self.0.as_ref().map_or((0, 0), |cache| (cache.len(), cache.weight()))
    }
}
