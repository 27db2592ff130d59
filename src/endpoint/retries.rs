//! When the planner tries each outdated endpoint again, and when it says that one stays so.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use crate::clock::Moment;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LAST_PAUSE: Duration = Duration::from_secs(2);
/// A short migration is over before this many tries.
const TRIES_BEFORE_TELLING: u32 = 4;

struct Retry {
    tries: u32,
    due: Moment,
    told: Option<String>,
}

/// Each endpoint has its own, so one that stays broken neither delays nor hides another.
#[derive(Default)]
pub struct Retries(HashMap<usize, Retry>);

impl Retries {
    /// Forgets the endpoints that are no longer outdated.
    pub fn keep_only(&mut self, outdated: impl Iterator<Item = usize>) {
        let outdated: HashSet<usize> = outdated.collect();
        self.0.retain(|endpoint, _| outdated.contains(endpoint));
    }

    pub fn is_due(&self, endpoint: usize, now: Moment) -> bool {
        self.0.get(&endpoint).is_none_or(|retry| retry.due <= now)
    }

    /// Notes a try. `trouble` is the reason if the endpoint is still outdated. True if that is news.
    pub fn tried(&mut self, endpoint: usize, trouble: &str, now: Moment) -> bool {
        let retry = self.0.entry(endpoint).or_insert(Retry { tries: 0, due: now, told: None });
        retry.due = now + (FIRST_PAUSE * (1 << retry.tries.min(8))).min(LAST_PAUSE);
        retry.tries += 1;
        retry.tries >= TRIES_BEFORE_TELLING
            && retry.told.replace(trouble.to_owned()).as_deref() != Some(trouble)
    }

    pub fn next_due(&self, now: Moment) -> Moment {
        self.0.values().map(|retry| retry.due).min().unwrap_or(now + LAST_PAUSE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Moment = Moment(0);

    #[test]
    fn each_endpoint_is_told_of_once_for_each_trouble() {
        let mut retries = Retries::default();
        for endpoint in [1, 2] {
            let told = ["a", "a", "a", "a", "a", "b"].map(|trouble| retries.tried(endpoint, trouble, NOW));
            assert_eq!(told, [false, false, false, true, false, true]);
        }
    }

    #[test]
    fn one_that_stays_broken_delays_no_other() {
        let mut retries = Retries::default();
        (0..20).for_each(|_| _ = retries.tried(1, "a", NOW));
        assert_eq!(retries.next_due(NOW), NOW + LAST_PAUSE);
        assert!(!retries.is_due(1, NOW + FIRST_PAUSE) && retries.is_due(2, NOW));
        retries.tried(2, "a", NOW);
        assert_eq!(retries.next_due(NOW), NOW + FIRST_PAUSE);
    }

    #[test]
    fn one_that_was_mended_starts_afresh() {
        let mut retries = Retries::default();
        (0..20).for_each(|_| _ = retries.tried(1, "a", NOW));
        retries.keep_only([].into_iter());
        assert!(retries.is_due(1, NOW) && !retries.tried(1, "b", NOW));
    }
}
