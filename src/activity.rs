//! Whether anyone is using the cache, so that an idle instance can leave its servers alone.

use std::time::Duration;

use crate::clock::{AtomicMoment, Moment};

const IDLE_AFTER: Duration = Duration::from_secs(30);

pub struct Activity(AtomicMoment);

impl Default for Activity {
    fn default() -> Self {
        Self(AtomicMoment::new(Moment::now()))
    }
}

impl Activity {
    /// It seldom writes, so workers do not fight over the cache line.
    pub fn note(&self, now: Moment) {
        if now.since(self.0.get()) > IDLE_AFTER / 100 {
            self.0.set(now);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.0.get().elapsed() > IDLE_AFTER
    }
}
