//! One request's way through the tiers.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::load::{Job, Landing};
use super::{Body, Cache, Encoding, Entry, Key, Scope, Source};
use crate::clock::Moment;
use crate::postgres::Failure;
use crate::redis::{Availability, Link};

/// A shared load ends by the query timeout. This lets its own verdict arrive first.
const LOAD_GRACE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub struct Ask {
    pub key: Key,
    pub arrived: Moment,
    /// Whether the answer must be as current as a direct query, whatever the route allows.
    pub confirm: bool,
    pub encoding: Encoding,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Hit(Tier),
    /// Redis had no fresh entry. It has been loaded, or taken from memory, and stored.
    Miss,
    Bypass(Bypass),
    /// Postgres is unreachable, and this is the last copy.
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

type Answer = (Result<Arc<Entry>, Failure>, Outcome);

impl Cache {
    /// A hit in memory that needs no waiting. `source` is called only for background work.
    pub fn hit(
        self: &Arc<Self>,
        scope: &Arc<Scope>,
        ask: &Ask,
        source: impl FnOnce() -> Rc<dyn Source>,
    ) -> Option<Arc<Entry>> {
        let since = ask.arrived - scope.bound;
        if ask.confirm || !self.feed.has_seen(since) {
            return None;
        }
        let entry = self.memory.get(&ask.key)?;
        let is_shared = match self.redis.with_link(|| ask.key.name(), |link| link.id) {
            Availability::Absent => true,
            Availability::Down => false,
            Availability::Up(link) => entry.shared_through.load(Relaxed) == link,
        };
        let is_ready = entry.body.as_ref().is_none_or(|body| body.is_ready_for(ask.encoding));
        if !(is_shared && is_ready && scope.is_fresh(&entry, since, ask.arrived)) {
            return None;
        }
        self.metrics.memory_hits.inc();
        self.tend(scope, &entry, ask.arrived, || self.job(scope, ask, source()));
        Some(entry)
    }

    /// Any read. The entry's body is ready for the encoding that was asked for.
    pub async fn read(self: &Arc<Self>, scope: &Arc<Scope>, ask: Ask, source: Rc<dyn Source>) -> Answer {
        let mut read = Read {
            job: self.job(scope, &ask, source),
            arrived: ask.arrived,
            since: if ask.confirm { ask.arrived } else { ask.arrived - scope.bound },
            redis: self.redis.with_link(|| ask.key.name(), Arc::clone),
            redis_failed: false,
            in_redis: None,
        };
        let (mut result, mut outcome) = read.current().await;
        if let Err(failure) = &result
            && let Some(entry) = read.last_copy(failure).await
        {
            (result, outcome) = (Ok(entry), Outcome::Stale);
        }

        let Ok(entry) = &result else { return (result, outcome) };
        if let Outcome::Hit(tier) = outcome {
            if tier == Tier::Memory { &self.metrics.memory_hits } else { &self.metrics.redis_hits }.inc();
        }
        if !matches!(outcome, Outcome::Stale | Outcome::Bypass(Bypass::FeedLate | Bypass::Unwatched)) {
            self.tend(scope, entry, ask.arrived, || read.job.clone());
        }
        if let Some(body) = entry.body.as_ref().filter(|body| !body.is_ready_for(ask.encoding))
            && body.prepare(ask.encoding).await
            && matches!(outcome, Outcome::Hit(_) | Outcome::Miss | Outcome::Bypass(Bypass::BreakerOpen))
            && scope.is_unchanged(entry)
        {
            read.job.keep_in_background(entry);
        }
        (result, outcome)
    }

    /// Loads the key's entry again and stores it, unless memory has it with this content.
    pub async fn replace(
        self: &Arc<Self>,
        scope: &Arc<Scope>,
        ask: &Ask,
        source: Rc<dyn Source>,
        current: Option<&Body>,
    ) {
        let digest = |body: Option<&Body>| body.map(|body| body.digest);
        if self.memory.get(&ask.key).is_none_or(|entry| digest(entry.body.as_ref()) != digest(current)) {
            let (job, now) = (self.job(scope, ask, source), Moment::now());
            let ticket = self.loads.ticket(ask.key);
            while job.share_load(&ticket, |landing| landing.began >= now).await.began < now {}
        }
    }

    fn job(self: &Arc<Self>, scope: &Arc<Scope>, ask: &Ask, source: Rc<dyn Source>) -> Job {
        Job { cache: self.clone(), scope: scope.clone(), key: ask.key, encoding: ask.encoding, source }
    }

    /// Starts a refresh or an audit of an entry that was served, if one is due and Postgres has room.
    fn tend(&self, scope: &Scope, entry: &Arc<Entry>, now: Moment, job: impl FnOnce() -> Job) {
        if entry.is_due(now) {
            if self.database.has_room() && !entry.is_being_refreshed.swap(true, Relaxed) {
                actix::spawn(job().refresh());
            }
        } else if !scope.is_timed
            && now.since(entry.loaded_at) > self.audit_interval
            && self.next_audit.take_turn(now, self.audit_interval)
            && self.database.has_room()
        {
            actix::spawn(job().audit(entry.clone()));
        }
    }
}

struct Read {
    job: Job,
    arrived: Moment,
    /// The answer must reflect every commit before this.
    since: Moment,
    redis: Availability<Arc<Link>>,
    redis_failed: bool,
    /// What Redis had, once it has been asked.
    in_redis: Option<Option<Arc<Entry>>>,
}

impl Read {
    async fn current(&mut self) -> Answer {
        let (cache, key) = (self.job.cache.clone(), self.job.key);
        if let Err(reason) = self.catch_up().await {
            return (Box::pin(self.job.load_unkept(self.arrived)).await, Outcome::Bypass(reason));
        }
        let copy = self.fresh_copy();
        match (&copy, &self.redis) {
            (Some(copy), Availability::Up(link)) if copy.shared_through.load(Relaxed) != link.id => {}
            (Some(copy), _) => return (Ok(copy.clone()), self.or_bypass(Outcome::Hit(Tier::Memory))),
            (None, _) => {}
        }

        let ticket = cache.loads.ticket(key);
        if let Availability::Up(link) = &self.redis {
            match self.job.look_up(link).await {
                Ok(Some(entry)) if self.is_fresh(&entry) => {
                    cache.memory.insert(key, &entry);
                    return (Ok(entry), Outcome::Hit(Tier::Redis));
                }
                Ok(outdated) => self.in_redis = Some(outdated),
                Err(_) => {
                    (self.redis, self.redis_failed, self.in_redis) = (Availability::Down, true, Some(None));
                    if let Err(reason) = self.catch_up().await {
                        return (Box::pin(self.job.load_unkept(self.arrived)).await, Outcome::Bypass(reason));
                    }
                }
            }
            // After an outage this fills Redis again with no query.
            if let Some(copy) = self.fresh_copy() {
                if matches!(&self.redis, Availability::Up(link) if copy.shared_through.load(Relaxed) != link.id)
                {
                    self.job.keep_in_background(&copy);
                }
                return (Ok(copy), self.or_bypass(Outcome::Miss));
            }
        }

        // A load that began before this position was published may have missed a commit that this
        // request must see. The one after it cannot have.
        let position = self.job.scope.dependencies.era.position();
        let will_do = |landing: &Landing| {
            landing.stamp >= position && (!self.job.scope.is_timed || landing.began >= self.since)
                || landing.result.as_ref().map_or_else(Failure::is_outage, |entry| self.is_fresh(entry))
        };
        let deadline = self.arrived + cache.database.timeout + LOAD_GRACE;
        let result = loop {
            let landed_will_do =
                |landing: &Landing| landing.settled.get() >= self.arrived && will_do(landing);
            match deadline.limit(self.job.share_load(&ticket, landed_will_do)).await {
                Some(landing) if will_do(&landing) => break landing.result.clone(),
                Some(_) => {}
                None => break Err(Failure::Timeout),
            }
        };
        (result, self.or_bypass(Outcome::Miss))
    }

    /// Without Redis an answer is as current as a direct query, so the wait is for a new poll.
    async fn catch_up(&self) -> Result<(), Bypass> {
        let moment = if matches!(self.redis, Availability::Down) { self.arrived } else { self.since };
        if !self.job.cache.feed.catch_up(moment).await {
            Err(Bypass::FeedLate)
        } else if !self.job.scope.is_watched() {
            Err(Bypass::Unwatched)
        } else {
            Ok(())
        }
    }

    fn is_fresh(&self, entry: &Entry) -> bool {
        self.job.scope.is_fresh(entry, self.since, self.arrived)
    }

    fn fresh_copy(&self) -> Option<Arc<Entry>> {
        self.job.cache.memory.get(&self.job.key).filter(|entry| self.is_fresh(entry))
    }

    fn or_bypass(&self, outcome: Outcome) -> Outcome {
        match self.redis {
            Availability::Down if self.redis_failed => Outcome::Bypass(Bypass::RedisFailed),
            Availability::Down => Outcome::Bypass(Bypass::BreakerOpen),
            _ => outcome,
        }
    }

    /// An entry that the route lets stand in for a Postgres that cannot be reached.
    async fn last_copy(&self, failure: &Failure) -> Option<Arc<Entry>> {
        let Job { cache, scope, key, .. } = &self.job;
        let feed_is_late = !cache.feed.has_seen(Moment::now() - scope.bound.max(Duration::from_millis(250)));
        let unreachable = matches!(failure, Failure::Unavailable(_)) || failure.is_outage() && feed_is_late;
        if !unreachable || scope.stale_if_error.is_zero() {
            return None;
        }
        let may_serve = |entry: &Arc<Entry>| {
            let good_until = if scope.is_timed { entry.loaded_at + scope.bound } else { cache.feed.seen() };
            good_until.elapsed() <= scope.stale_if_error && scope.is_unchanged(entry)
        };
        let copy =
            [cache.memory.get(key), self.in_redis.clone().flatten()].into_iter().flatten().find(may_serve);
        // A request asks Redis once at most, and only if the breaker is closed now.
        match cache.redis.with_link(|| key.name(), Arc::clone) {
            Availability::Up(link) if copy.is_none() && self.in_redis.is_none() => {
                self.job.look_up(&link).await.ok()?.filter(may_serve)
            }
            _ => copy,
        }
    }
}
