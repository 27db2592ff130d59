//! Remembers the keys whose answers cannot be shared, so that their requests do not queue behind each other.

use std::sync::OnceLock;
use std::time::Duration;

use quick_cache::sync::Cache;

use super::key::EntryKey;
use crate::clock::Moment;

const MEMORY: Duration = Duration::from_secs(30);
const MOST_KEYS: usize = 4096;

/// Most routes never have one, and take no room.
#[derive(Default)]
pub struct Unshared(OnceLock<Cache<EntryKey, Moment>>);

impl Unshared {
    pub(super) fn has(&self, key: &EntryKey) -> bool {
        self.0.get().and_then(|keys| keys.get(key)).is_some_and(|noted| noted.elapsed() < MEMORY)
    }

    pub(super) fn note(&self, key: EntryKey, is_unshared: bool) {
        if is_unshared {
            self.0.get_or_init(|| Cache::new(MOST_KEYS)).insert(key, Moment::now());
        } else if let Some(keys) = self.0.get() {
            keys.remove(&key);
        }
    }
}
