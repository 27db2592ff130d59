//! What a request does next, from what is known so far. `read.rs` gathers the facts and takes the steps.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Hit(Tier),
    /// Redis had no fresh entry. It has been loaded, or taken from memory, and stored.
    Miss,
    Bypass(Bypass),
    /// The source is unreachable, and this is the last copy.
    Stale,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tier {
    Memory,
    Redis,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bypass {
    BreakerOpen,
    RedisFailed,
    FeedLate,
    /// The route's changes cannot be followed at present.
    Unwatched,
}

#[derive(Clone, Copy, Debug)]
pub struct Facts {
    pub feed: FeedState,
    pub redis: RedisState,
    pub copy: CopyState,
    pub route: RouteState,
    /// Whether the answer must be as current as a direct load, whatever the route allows.
    pub must_confirm: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FeedState {
    /// Its last poll began after the request arrived.
    Confirmed,
    /// Its last poll is within the route's bound.
    Current,
    Behind,
    /// The request has waited for a poll in vain.
    Late,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RedisState {
    Absent,
    Up,
    /// It has answered this request. A request asks it once at most.
    Asked,
    BreakerOpen,
    /// This request's call failed.
    Failed,
}

/// Where there is an entry that may be served.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CopyState {
    Nowhere,
    /// In memory, and not known to be in Redis.
    Memory,
    Both,
    /// Redis has just given it.
    Redis,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RouteState {
    Watched,
    Unwatched,
    /// Its load has found the source unreachable, and it allows its last copy.
    Unreachable,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Share a poll that is within the route's bound.
    AwaitPoll,
    /// Share a poll that begins after the request arrived.
    AwaitNewPoll,
    AskRedis,
    Answer(Outcome),
    /// Answer, and store the copy in Redis in the background.
    StoreAndAnswer(Outcome),
    /// Share a load that the feed finds fresh, and keep it.
    LoadAndKeep(Outcome),
    /// Share a load that begins after the request arrived, and keep nothing.
    LoadAnew(Outcome),
    Fail,
}

pub fn next_step(Facts { feed, redis, copy, route, must_confirm }: Facts) -> Step {
    let bypass = match redis {
        RedisState::BreakerOpen => Some(Outcome::Bypass(Bypass::BreakerOpen)),
        RedisState::Failed => Some(Outcome::Bypass(Bypass::RedisFailed)),
        _ => None,
    };
    match (route, feed, copy, redis) {
        (RouteState::Unreachable, _, CopyState::Nowhere, RedisState::Up) => Step::AskRedis,
        (RouteState::Unreachable, _, CopyState::Nowhere, _) => Step::Fail,
        (RouteState::Unreachable, ..) => Step::Answer(Outcome::Stale),

        (_, FeedState::Late, ..) => Step::LoadAnew(Outcome::Bypass(Bypass::FeedLate)),
        (RouteState::Unwatched, ..) => Step::LoadAnew(Outcome::Bypass(Bypass::Unwatched)),
        // Without Redis, an answer is as current as a direct load.
        (_, FeedState::Current | FeedState::Behind, ..) if must_confirm || bypass.is_some() => {
            Step::AwaitNewPoll
        }
        (_, FeedState::Behind, ..) => Step::AwaitPoll,

        (.., CopyState::Redis, _) => Step::Answer(Outcome::Hit(Tier::Redis)),
        (.., CopyState::Nowhere | CopyState::Memory, RedisState::Up) => Step::AskRedis,
        (.., CopyState::Nowhere, _) => Step::LoadAndKeep(bypass.unwrap_or(Outcome::Miss)),
        // After an outage this fills Redis again with no load.
        (.., CopyState::Memory, RedisState::Asked) => Step::StoreAndAnswer(Outcome::Miss),
        // Another request's load ended while Redis was asked.
        (.., CopyState::Both, RedisState::Asked) => Step::Answer(Outcome::Miss),
        _ => Step::Answer(bypass.unwrap_or(Outcome::Hit(Tier::Memory))),
    }
}

#[cfg(test)]
mod tests {
    use super::{CopyState::*, FeedState::*, RedisState::*, RouteState::*, Step::*, *};

    const HIT: Outcome = Outcome::Hit(Tier::Memory);
    const OPEN: Outcome = Outcome::Bypass(Bypass::BreakerOpen);
    const FEEDS: &[FeedState] = &[Confirmed, Current, Behind, Late];
    const CURRENT: &[FeedState] = &[Confirmed, Current];
    const REDISES: &[RedisState] = &[Absent, Up, Asked, BreakerOpen, Failed];
    const COPIES: &[CopyState] = &[Nowhere, Memory, Both, Redis];

    #[track_caller]
    fn row(route: RouteState, feeds: &[FeedState], redises: &[RedisState], copies: &[CopyState], step: Step) {
        for (&feed, &redis) in feeds.iter().flat_map(|feed| redises.iter().map(move |redis| (feed, redis))) {
            for &copy in copies {
                let facts = Facts { feed, redis, copy, route, must_confirm: false };
                assert_eq!(next_step(facts), step, "{facts:?}");
            }
        }
    }

    #[test]
    fn with_redis_up_or_absent() {
        row(Watched, CURRENT, &[Absent], &[Memory, Both], Answer(HIT));
        row(Watched, CURRENT, &[Up], &[Both], Answer(HIT));
        row(Watched, CURRENT, &[Up], &[Nowhere, Memory], AskRedis);
        row(Watched, CURRENT, &[Asked], &[Redis], Answer(Outcome::Hit(Tier::Redis)));
        row(Watched, CURRENT, &[Asked], &[Memory], StoreAndAnswer(Outcome::Miss));
        row(Watched, CURRENT, &[Asked], &[Both], Answer(Outcome::Miss));
        row(Watched, CURRENT, &[Absent, Asked], &[Nowhere], LoadAndKeep(Outcome::Miss));
        row(Watched, &[Behind], &[Absent, Up, Asked], COPIES, AwaitPoll);
    }

    #[test]
    fn with_redis_down() {
        row(Watched, &[Current, Behind], &[BreakerOpen, Failed], COPIES, AwaitNewPoll);
        row(Watched, &[Confirmed], &[BreakerOpen], &[Memory, Both], Answer(OPEN));
        row(Watched, &[Confirmed], &[BreakerOpen], &[Nowhere], LoadAndKeep(OPEN));
        row(Watched, &[Confirmed], &[Failed], &[Memory], Answer(Outcome::Bypass(Bypass::RedisFailed)));
        row(Watched, &[Confirmed], &[Failed], &[Nowhere], LoadAndKeep(Outcome::Bypass(Bypass::RedisFailed)));
    }

    #[test]
    fn with_no_word_of_changes() {
        for route in [Watched, Unwatched] {
            row(route, &[Late], REDISES, COPIES, LoadAnew(Outcome::Bypass(Bypass::FeedLate)));
        }
        row(
            Unwatched,
            &[Confirmed, Current, Behind],
            REDISES,
            COPIES,
            LoadAnew(Outcome::Bypass(Bypass::Unwatched)),
        );
    }

    #[test]
    fn with_the_source_unreachable() {
        row(Unreachable, FEEDS, REDISES, &[Memory, Both, Redis], Answer(Outcome::Stale));
        row(Unreachable, FEEDS, &[Up], &[Nowhere], AskRedis);
        row(Unreachable, FEEDS, &[Absent, Asked, BreakerOpen, Failed], &[Nowhere], Fail);
    }

    #[test]
    fn a_request_that_must_be_confirmed_first_shares_a_new_poll() {
        let step =
            |feed| next_step(Facts { feed, redis: Up, copy: Both, route: Watched, must_confirm: true });
        assert_eq!([Behind, Current, Confirmed].map(step), [AwaitNewPoll, AwaitNewPoll, Answer(HIT)]);
    }
}
