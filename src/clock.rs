//! Monotonic time as a plain number, so that it fits in an atomic.

use std::ops::{Add, Sub};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use serde::{Serialize, Serializer};

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Nanoseconds since the process first read the clock. Earlier times are negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(pub i64);

impl Moment {
    pub const EARLIEST: Self = Self(i64::MIN);
    pub const LATEST: Self = Self(i64::MAX);

    pub fn now() -> Self {
        Self(nanos(START.elapsed()))
    }

    /// The time from `earlier` to this moment, or zero if it is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0).max(0).cast_unsigned())
    }

    pub fn elapsed(self) -> Duration {
        Self::now().since(self)
    }

    /// Runs `work` until this moment. `None` means that it did not finish.
    pub async fn limit<F: Future>(self, work: F) -> Option<F::Output> {
        tokio::time::timeout_at((*START + self.since(Self(0))).into(), work).await.ok()
    }
}

/// As seconds since 1970, to the millisecond, by the system's clock as it is now.
impl Serialize for Moment {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(unix_time().saturating_sub(self.elapsed()).as_millis() as f64 / 1000.0)
    }
}

/// The time since 1970, by the system's clock.
pub fn unix_time() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

fn nanos(duration: Duration) -> i64 {
    duration.as_nanos().try_into().unwrap_or(i64::MAX)
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanos(duration)))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(duration)))
    }
}

#[derive(Debug)]
pub struct AtomicMoment(AtomicI64);

impl AtomicMoment {
    pub fn new(moment: Moment) -> Self {
        Self(AtomicI64::new(moment.0))
    }

    pub fn get(&self) -> Moment {
        Moment(self.0.load(Ordering::SeqCst))
    }

    pub fn set(&self, moment: Moment) {
        self.0.store(moment.0, Ordering::SeqCst);
    }

    /// Moves it forward, never back.
    pub fn advance(&self, moment: Moment) {
        self.0.fetch_max(moment.0, Ordering::SeqCst);
    }

    /// A rate limit: true for one caller once this moment has come, which then moves by `pause`.
    pub fn take_turn(&self, now: Moment, pause: Duration) -> bool {
        let due = self.get();
        now >= due
            && self.0.compare_exchange(due.0, (now + pause).0, Ordering::SeqCst, Ordering::SeqCst).is_ok()
    }
}
