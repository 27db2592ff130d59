//! One request's way through the tiers: it gathers the facts, and takes the steps that they lead to.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Cache;
use super::decision::{
    Bypass, CopyState, Facts, FeedState, Outcome, RedisState, RouteState, Step, Tier, next_step,
};
use super::entry::Entry;
use super::key::EntryKey;
use super::load::KeyLoader;
use super::rules::Rules;
use super::sharing::{Need, share_load};
use super::source::{ErrorKind, Source, SourceError};
use crate::body::Encoding;
use crate::clock::Moment;
use crate::redis::Availability;

#[derive(Clone, Copy)]
pub struct Request {
    pub key: EntryKey,
    pub arrived: Moment,
    /// Whether the answer must be as current as a direct load, whatever the route allows.
    pub must_confirm: bool,
    pub encoding: Encoding,
}

type Answer = Result<(Arc<Entry>, Outcome), SourceError>;

impl Cache {
    /// A hit in memory that needs no waiting. `source` is called only for background work.
    pub fn hit(
        &self,
        rules: &Arc<Rules>,
        request: &Request,
        source: impl FnOnce() -> Rc<dyn Source>,
    ) -> Option<Arc<Entry>> {
        let (facts, copy) = Read::new(self, rules, request).facts();
        let entry =
            copy.filter(|entry| entry.body.as_ref().is_none_or(|body| body.is_ready_for(request.encoding)))?;
        if next_step(facts) != Step::Answer(Outcome::Hit(Tier::Memory)) {
            return None;
        }
        self.metrics.memory_hits.inc();
        self.refresh_or_audit_if_due(rules, &entry, request.arrived, || {
            self.loader(rules, request, source())
        });
        Some(entry)
    }

    /// Any read. The entry's body is ready for the encoding that was asked for.
    pub async fn read(&self, rules: &Arc<Rules>, request: &Request, source: Rc<dyn Source>) -> Answer {
        let loader = self.loader(rules, request, source);
        let (entry, outcome) = Read::new(self, rules, request).run(&loader).await?;
        if let Outcome::Hit(tier) = outcome {
            if tier == Tier::Memory { &self.metrics.memory_hits } else { &self.metrics.redis_hits }.inc();
        }
        // Those who shared the call to Redis would also share the load.
        if outcome == Outcome::Hit(Tier::Redis) && !entry.is_cost_counted.swap(true, Relaxed) {
            self.metrics.redis_saved_seconds.inc_by(entry.cost.as_secs_f64());
        }
        let is_kept =
            !matches!(outcome, Outcome::Stale | Outcome::Bypass(Bypass::FeedLate | Bypass::Unwatched));
        if is_kept {
            self.refresh_or_audit_if_due(rules, &entry, request.arrived, || loader.clone());
        }
        if let Some(body) = entry.body.as_ref().filter(|body| !body.is_ready_for(request.encoding)) {
            let was_shrunk = body.form(Encoding::Identity).is_none();
            // The entry has grown, so it is weighed again. Other instances get a new encoding too.
            match body.prepare(request.encoding).await && is_kept && rules.is_unchanged(&entry) {
                true if was_shrunk => self.tiers.memory.insert(request.key, &entry),
                true => loader.keep_in_background(&entry),
                false => {}
            }
        }
        Ok((entry, outcome))
    }
}

/// What one request has done so far.
struct Read<'a> {
    cache: &'a Cache,
    rules: &'a Rules,
    request: &'a Request,
    feed_is_late: bool,
    /// What Redis had, once it has been asked. It is an error if the call failed.
    in_redis: Option<Result<Option<Arc<Entry>>, ()>>,
    /// The error of a load for which the last copy may stand in.
    outage: Option<SourceError>,
}

impl<'a> Read<'a> {
    fn new(cache: &'a Cache, rules: &'a Rules, request: &'a Request) -> Self {
        cache.activity.note(request.arrived);
        Self { cache, rules, request, feed_is_late: false, in_redis: None, outage: None }
    }

    /// The answer must reflect every commit before this.
    fn since(&self) -> Moment {
        let Request { arrived, must_confirm, .. } = *self.request;
        if must_confirm { arrived } else { arrived - self.rules.bound }
    }

    /// And the feed must have seen this.
    fn must_see(&self) -> Moment {
        self.cache.feed.must_see(self.since(), self.rules.reaches, self.request.arrived)
    }

    /// The facts, and the copy that they speak of. The feed is read first, so the marks are no older.
    fn facts(&self) -> (Facts, Option<Arc<Entry>>) {
        let (Cache { feed, tiers, .. }, Request { key, arrived, must_confirm, .. }) =
            (self.cache, *self.request);
        let feed_state = match () {
            () if self.feed_is_late => FeedState::Late,
            () if feed.has_seen(arrived) => FeedState::Confirmed,
            () if feed.has_seen(self.must_see()) => FeedState::Current,
            () => FeedState::Behind,
        };
        let route = match () {
            () if self.outage.is_some() => RouteState::Unreachable,
            () if self.rules.is_watched() => RouteState::Watched,
            () => RouteState::Unwatched,
        };
        let link = tiers.with_link(&key, |link| link.id);
        let redis = match (&self.in_redis, &link) {
            (Some(Ok(_)), _) => RedisState::Asked,
            (Some(Err(())), _) => RedisState::Failed,
            (None, Availability::Up(_)) => RedisState::Up,
            (None, Availability::Down) => RedisState::BreakerOpen,
            (None, Availability::Absent) => RedisState::Absent,
        };

        let may_serve = |entry: &Arc<Entry>| match self.outage {
            Some(_) => self.rules.may_serve_stale(entry, feed.seen(), Moment::now()),
            None => self.rules.is_fresh(entry, self.since(), arrived),
        };
        let (copy, entry) = match &self.in_redis {
            Some(Ok(Some(entry))) if may_serve(entry) => (CopyState::Redis, Some(entry.clone())),
            _ => match (tiers.memory.get(&key).filter(may_serve), link) {
                (None, _) => (CopyState::Nowhere, None),
                (Some(entry), Availability::Up(link)) if entry.shared_through.load(Relaxed) == link => {
                    (CopyState::Both, Some(entry))
                }
                (entry, _) => (CopyState::Memory, entry),
            },
        };
        (Facts { feed: feed_state, redis, copy, route, must_confirm }, entry)
    }

    async fn run(mut self, loader: &KeyLoader) -> Answer {
        let (Cache { feed, tiers, loads, .. }, Request { key, arrived, .. }) = (self.cache, *self.request);
        let mut slot = None;
        loop {
            let (facts, copy) = self.facts();
            let copy = || copy.expect("the facts speak of a copy");
            let (need, outcome) = match next_step(facts) {
                step @ (Step::AwaitPoll | Step::AwaitNewPoll) => {
                    let moment = if step == Step::AwaitPoll { self.must_see() } else { arrived };
                    self.feed_is_late = !feed.catch_up(moment, arrived).await;
                    continue;
                }
                Step::AskRedis => {
                    slot.get_or_insert_with(|| loads.hold(key));
                    self.in_redis = Some(tiers.fetch(key).await.map_err(drop));
                    continue;
                }
                Step::Answer(outcome) => {
                    let entry = copy();
                    if outcome == Outcome::Hit(Tier::Redis) {
                        tiers.memory.insert(key, &entry);
                    }
                    return Ok((entry, outcome));
                }
                Step::StoreAndAnswer(outcome) => {
                    let entry = copy();
                    loader.keep_in_background(&entry);
                    return Ok((entry, outcome));
                }
                Step::Fail => return Err(self.outage.expect("only an outage fails here")),
                Step::LoadAndKeep(outcome) => {
                    let outdated = self
                        .in_redis
                        .clone()
                        .and_then(Result::ok)
                        .flatten()
                        .or_else(|| tiers.memory.get(&key));
                    self.rules
                        .misses
                        .count(outdated.map(|entry| self.rules.change_to(&entry)), &self.rules.epoch);
                    (Need { arrived, since: Some(self.since()), keeps: true }, outcome)
                }
                Step::LoadAnew(outcome) => (Need { arrived, since: None, keeps: false }, outcome),
            };
            match share_load(loader, slot.get_or_insert_with(|| loads.hold(key)), need).await {
                Ok(entry) if need.keeps && !entry.reuse.may_be_kept() => {
                    return Ok((entry, Outcome::Bypass(Bypass::Unwatched)));
                }
                Ok(entry) => return Ok((entry, outcome)),
                Err(error) if self.allows_last_copy(&error) => self.outage = Some(error),
                Err(error) => return Err(error),
            }
        }
    }

    /// A source that is only slow or busy still has a feed that works.
    fn allows_last_copy(&self, error: &SourceError) -> bool {
        !self.rules.stale_if_error.is_zero()
            && match error.kind {
                ErrorKind::Unreachable => true,
                ErrorKind::Overloaded | ErrorKind::Timeout => self.cache.feed.is_late(self.rules.bound),
                ErrorKind::Failed => false,
            }
    }
}
