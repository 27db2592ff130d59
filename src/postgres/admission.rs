//! Decides who may wait for a connection, so that overload ends in quick refusals.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::clock::Moment;

/// A query is refused at once if the queue ahead of it looks longer than this.
const LONGEST_EXPECTED_WAIT: Duration = Duration::from_millis(400);
/// And it gives up after this, in case the estimate was wrong.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_QUEUE: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// The queue for one kind of access. Neither kind may take every connection, so reads cannot
/// starve writes, nor writes reads.
pub struct Gate {
    permits: Arc<Semaphore>,
    width: usize,
    waiting: AtomicUsize,
    /// A moving average of how long a permit is held, in microseconds.
    typical_hold: AtomicU64,
}

impl Gate {
    pub fn new(pool_size: usize) -> Self {
        let width = (pool_size - pool_size.div_ceil(16)).max(1);
        Self {
            permits: Arc::new(Semaphore::new(width)),
            width,
            waiting: AtomicUsize::new(0),
            typical_hold: AtomicU64::new(0),
        }
    }

    /// `None` means that the query is shed.
    pub async fn enter(&self, deadline: Moment) -> Option<OwnedSemaphorePermit> {
        if let Ok(permit) = self.permits.clone().try_acquire_owned() {
            return Some(permit);
        }
        let ahead = self.waiting.fetch_add(1, Relaxed);
        let _place = Place(&self.waiting);
        let expected =
            Duration::from_micros(self.typical_hold.load(Relaxed) * ahead as u64 / self.width as u64);
        if ahead >= LONGEST_QUEUE || expected > LONGEST_EXPECTED_WAIT {
            return None;
        }
        deadline.min(Moment::now() + LONGEST_WAIT).limit(self.permits.clone().acquire_owned()).await?.ok()
    }

    pub fn record_hold(&self, held: Duration) {
        // A lost update only makes the average a little older. One very slow query must not
        // make the next burst of quick ones look hopeless.
        let typical = self.typical_hold.load(Relaxed);
        let sample = (held.as_micros() as u64).min(typical * 8 + 10_000);
        self.typical_hold.store((typical * 15 + sample) / 16, Relaxed);
    }

    pub fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    pub fn is_empty(&self) -> bool {
        self.permits.available_permits() == self.width
    }

    pub fn has_room(&self) -> bool {
        self.permits.available_permits() > 0
    }
}

struct Place<'a>(&'a AtomicUsize);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
