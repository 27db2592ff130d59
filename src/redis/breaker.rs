//! The circuit breaker: a pure state machine that is told the time.

use std::time::Duration;

use crate::clock::Moment;

const FAILED_PROBES_TO_OPEN: u8 = 3;
const GOOD_PROBES_TO_CLOSE: u8 = 3;
const FAILED_CALLS_TO_OPEN: u8 = 3;
/// Calls that fail together had one cause, such as one slow reply, and count as one.
const SAME_INCIDENT: Duration = Duration::from_millis(100);

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Closed,
    HalfOpen,
    Open,
}

impl State {
    pub const ALL: [Self; 3] = [Self::Closed, Self::HalfOpen, Self::Open];

    pub fn label(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::HalfOpen => "half_open",
            Self::Open => "open",
        }
    }
}

/// What handlers do with Redis. Each is judged alone: good reads must not hide failing writes.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    Get,
    Set,
}

#[derive(Clone, Copy, Debug, Default)]
struct Streak {
    failures: u8,
    counted_at: Option<Moment>,
}

/// Each method that can change the state returns the new state when it does.
#[derive(Debug)]
pub struct Breaker {
    state: State,
    /// Failed probes in a row while closed; good probes in a row while half-open.
    probes: u8,
    calls: [Streak; 2],
}

impl Breaker {
    /// Nothing is known yet, so the first probe decides.
    pub fn new() -> Self {
        Self { state: State::HalfOpen, probes: GOOD_PROBES_TO_CLOSE - 1, calls: Default::default() }
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn probe_succeeded(&mut self) -> Option<State> {
        match self.state {
            State::Closed => {
                self.probes = 0;
                None
            }
            State::Open => self.enter(State::HalfOpen),
            State::HalfOpen => self.count_probe(GOOD_PROBES_TO_CLOSE, State::Closed),
        }
    }

    pub fn probe_failed(&mut self) -> Option<State> {
        match self.state {
            State::Closed => self.count_probe(FAILED_PROBES_TO_OPEN, State::Open),
            State::HalfOpen => self.enter(State::Open),
            State::Open => None,
        }
    }

    pub fn call_succeeded(&mut self, call: Call) {
        self.calls[call as usize] = Streak::default();
    }

    pub fn call_failed(&mut self, call: Call, now: Moment) -> Option<State> {
        let streak = &mut self.calls[call as usize];
        if self.state != State::Closed
            || streak.counted_at.is_some_and(|then| now.since(then) < SAME_INCIDENT)
        {
            return None;
        }
        *streak = Streak { failures: streak.failures + 1, counted_at: Some(now) };
        if streak.failures < FAILED_CALLS_TO_OPEN { None } else { self.enter(State::Open) }
    }

    fn count_probe(&mut self, needed: u8, next: State) -> Option<State> {
        self.probes += 1;
        if self.probes < needed { None } else { self.enter(next) }
    }

    fn enter(&mut self, state: State) -> Option<State> {
        *self = Self { state, probes: u8::from(state == State::HalfOpen), calls: Default::default() };
        Some(state)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn closed() -> Breaker {
        let mut breaker = Breaker::new();
        assert_eq!(breaker.probe_succeeded(), Some(State::Closed));
        breaker
    }

    fn at(millis: u64) -> Moment {
        Moment(0) + Duration::from_millis(millis)
    }

    #[test]
    fn a_first_probe_that_fails_opens_it() {
        assert_eq!(Breaker::new().probe_failed(), Some(State::Open));
    }

    #[test]
    fn a_thousand_calls_that_fail_together_count_once() {
        let mut breaker = closed();
        assert!((0..1000).all(|n| breaker.call_failed(Call::Get, at(n / 20)).is_none()));
    }

    #[test]
    fn good_reads_and_probes_do_not_hide_failing_writes() {
        let mut breaker = closed();
        let changes = [0, 100, 200].map(|millis| {
            breaker.call_succeeded(Call::Get);
            breaker.probe_succeeded();
            breaker.call_failed(Call::Set, at(millis))
        });
        assert_eq!(changes, [None, None, Some(State::Open)]);
    }

    #[test]
    fn a_good_call_ends_a_streak() {
        let mut breaker = closed();
        for second in 0..10 {
            assert_eq!(breaker.call_failed(Call::Get, at(second * 1000)), None);
            breaker.call_succeeded(Call::Get);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_changes_state_exactly_on_three_like_probes(probes in prop::collection::vec(any::<bool>(), 0..80)) {
            let mut breaker = closed();
            let mut expected_closed = true;
            for (index, &good) in probes.iter().enumerate() {
                let before = breaker.state();
                let change = if good { breaker.probe_succeeded() } else { breaker.probe_failed() };
                if probes[..=index].ends_with(&[good; 3]) {
                    expected_closed = good;
                }
                prop_assert_eq!(breaker.state() == State::Closed, expected_closed);
                prop_assert_eq!(change, Some(breaker.state()).filter(|&after| after != before));
            }
        }

        #[test]
        fn calls_never_move_a_breaker_that_is_not_closed(half_open: bool, calls in prop::collection::vec(any::<bool>(), 0..30)) {
            let mut breaker = Breaker::new();
            breaker.probe_failed();
            if half_open {
                breaker.probe_succeeded();
            }
            let before = breaker.state();
            for (second, good) in (0..).zip(calls) {
                if good { breaker.call_succeeded(Call::Get) } else { _ = breaker.call_failed(Call::Get, at(second * 1000)) }
                prop_assert_eq!(breaker.state(), before);
            }
        }
    }
}
