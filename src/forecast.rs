//! How busy the pool would be if Redis failed now.

use std::collections::VecDeque;
use std::time::Duration;

use crate::clock::Moment;

/// It looks back this far, or to when it was last asked if that is further.
const WINDOW: Duration = Duration::from_secs(10);

/// Shares of the pool.
pub struct Loss {
    /// What would be busy without Redis.
    pub load: f64,
    /// The part of that which Redis saves now.
    pub saved: f64,
}

/// Readings of a time for which connections were held, or would have been.
pub struct Forecast(VecDeque<(Moment, f64)>);

impl Forecast {
    pub fn new(now: Moment) -> Self {
        Self([(now, 0.0)].into())
    }

    /// How many connections that keeps busy, given the `seconds` so far.
    pub fn connections(&mut self, now: Moment, seconds: f64) -> f64 {
        while self.0.get(1).is_some_and(|&(at, _)| now.since(at) >= WINDOW) {
            self.0.pop_front();
        }
        if self.0.back().is_none_or(|&(at, _)| now.since(at) >= WINDOW / 20) {
            self.0.push_back((now, seconds));
        }
        let (since, before) = self.0[0];
        (seconds - before) / now.since(since).max(WINDOW).as_secs_f64()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_load_however_often_it_is_asked() {
        for step in [1, 5, 15, 60] {
            let mut forecast = Forecast::new(Moment(0));
            let mut at = |second: u32| {
                let seconds = 8 * second.min(120) + 2 * second.saturating_sub(120);
                forecast.connections(Moment(0) + Duration::from_secs(second.into()), seconds.into())
            };
            let all: Vec<f64> = (1..=240 / step).map(|turn| at(turn * step)).collect();
            assert_eq!((all[all.len() / 2 - 1], all[all.len() - 1]), (8.0, 2.0));
        }
    }
}
