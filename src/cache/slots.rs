//! For each key that requests are working on, a place in which they find each other's work.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use parking_lot::Mutex;

use super::key::EntryKey;

struct Held<T> {
    holders: usize,
    latest: Option<T>,
}

pub struct Slots<T>(Arc<Mutex<HashMap<EntryKey, Held<T>>>>);

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Slots<T> {
    pub fn hold(&self, key: EntryKey) -> Slot<T> {
        self.0.lock().entry(key).or_insert(Held { holders: 0, latest: None }).holders += 1;
        Slot { slots: Self(self.0.clone()), key }
    }
}

/// A key's latest work is remembered for as long as someone holds its slot. So a request that
/// holds the slot before it looks elsewhere cannot just miss that work.
pub struct Slot<T> {
    slots: Slots<T>,
    key: EntryKey,
}

impl<T: Clone> Slot<T> {
    /// The latest work, if it `will_do`. Otherwise what `new` gives, and true. Neither closure may
    /// hold or drop a slot.
    pub fn join(&self, will_do: impl FnOnce(&T) -> bool, new: impl FnOnce() -> T) -> (T, bool) {
        let mut slots = self.slots.0.lock();
        match &mut slots.get_mut(&self.key).expect("a slot stays while it is held").latest {
            Some(latest) if will_do(latest) => (latest.clone(), false),
            latest => (latest.insert(new()).clone(), true),
        }
    }
}

impl<T> Clone for Slot<T> {
    fn clone(&self) -> Self {
        self.slots.hold(self.key)
    }
}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        if let Entry::Occupied(mut held) = self.slots.0.lock().entry(self.key) {
            held.get_mut().holders -= 1;
            if held.get().holders == 0 {
                held.remove();
            }
        }
    }
}
