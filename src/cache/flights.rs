//! Lets concurrent requests for one key share one piece of work.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use super::Key;

pub type Flight<T> = Shared<BoxFuture<'static, T>>;

struct Slot<T> {
    tickets: usize,
    latest: Option<Flight<T>>,
}

/// A key's latest flight is remembered for as long as someone holds a ticket for the key. So a
/// request that takes its ticket before it looks elsewhere cannot just miss a flight.
pub struct Flights<T>(Arc<Mutex<HashMap<Key, Slot<T>>>>);

impl<T> Default for Flights<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Flights<T> {
    pub fn ticket(&self, key: Key) -> Ticket<T> {
        self.0.lock().entry(key).or_insert(Slot { tickets: 0, latest: None }).tickets += 1;
        Ticket { flights: Self(self.0.clone()), key }
    }
}

pub struct Ticket<T> {
    flights: Flights<T>,
    key: Key,
}

impl<T: Clone> Ticket<T> {
    /// The latest flight, if it is under way or its result `will_do`. Otherwise a new one.
    /// Neither closure may take or drop a ticket.
    pub fn join(
        &self,
        will_do: impl FnOnce(&T) -> bool,
        start: impl FnOnce() -> BoxFuture<'static, T>,
    ) -> Flight<T> {
        let mut slots = self.flights.0.lock();
        let latest = &mut slots.get_mut(&self.key).expect("a ticket keeps its slot").latest;
        match latest {
            Some(flight) if flight.peek().is_none_or(will_do) => flight.clone(),
            _ => latest.insert(start().shared()).clone(),
        }
    }
}

impl<T> Drop for Ticket<T> {
    fn drop(&mut self) {
        if let Entry::Occupied(mut slot) = self.flights.0.lock().entry(self.key) {
            slot.get_mut().tickets -= 1;
            if slot.get().tickets == 0 {
                slot.remove();
            }
        }
    }
}
