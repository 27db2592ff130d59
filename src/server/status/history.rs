//! The recent past: traffic by the second, and troubles that have ended.

use std::collections::VecDeque;

use serde::Serialize;

use super::troubles::Trouble;
use crate::clock::Moment;

/// Samples are a second apart.
const MOST_SAMPLES: usize = 900;
const MOST_PAST: usize = 20;

/// Requests by outcome, in the order of [`OUTCOMES`].
pub type Totals = [u64; OUTCOMES.len()];
pub const OUTCOMES: [&str; 6] = ["hit", "miss", "bypass", "stale", "none", "error"];

#[derive(Clone, Serialize)]
pub struct Past {
    what: String,
    cause: String,
    since: Moment,
    until: Moment,
}

#[derive(Default)]
pub struct History {
    /// The totals so far, at each moment.
    pub samples: VecDeque<(Moment, Totals)>,
    /// Each with the time from which it has had its present cause.
    current: Vec<(Trouble, Moment)>,
    /// The latest first.
    pub past: VecDeque<Past>,
}

impl History {
    pub fn sample(&mut self, now: Moment, totals: Totals) {
        self.samples.push_back((now, totals));
        self.samples.drain(..self.samples.len().saturating_sub(MOST_SAMPLES));
    }

    /// Takes the troubles that there are `now`, and dates each by when it was first seen.
    pub fn update(&mut self, now: Moment, mut troubles: Vec<Trouble>) -> Vec<Trouble> {
        let mut earlier = std::mem::take(&mut self.current);
        for trouble in &mut troubles {
            let is_known = earlier.iter().any(|(it, _)| it.what == trouble.what);
            let is_same =
                |(it, _): &mut (Trouble, Moment)| it.what == trouble.what && it.cause == trouble.cause;
            let from = match earlier.extract_if(.., is_same).next() {
                Some((same, from)) => {
                    trouble.since = trouble.since.min(same.since);
                    from
                }
                None if is_known => now,
                None => trouble.since,
            };
            self.current.push((trouble.clone(), from));
        }
        // One that has only spread to more routes has not ended.
        let goes_on = |old: &Trouble| old.is_failure && troubles.iter().any(|it| it.cause == old.cause);
        for (Trouble { what, cause, .. }, since) in earlier.into_iter().filter(|(it, _)| !goes_on(it)) {
            self.past.push_front(Past { what, cause, since, until: now });
        }
        self.past.truncate(MOST_PAST);
        troubles
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trouble_keeps_its_date_and_its_earlier_cause_goes_to_the_past() {
        let trouble = |cause: &str, since| Trouble {
            is_failure: false,
            what: "Redis".into(),
            cause: cause.into(),
            affected: String::new(),
            action: "",
            since: Moment(since),
        };
        let mut history = History::default();
        history.update(Moment(2), vec![trouble("refused", 1)]);
        assert_eq!(history.update(Moment(3), vec![trouble("refused", 3)])[0].since, Moment(1));
        assert_eq!(history.update(Moment(4), vec![trouble("auth", 1)])[0].since, Moment(1));
        history.update(Moment(5), Vec::new());
        let past: Vec<_> = history.past.iter().map(|it| (&*it.cause, it.since.0, it.until.0)).collect();
        assert_eq!(past, [("auth", 4, 5), ("refused", 1, 4)]);
    }
}
