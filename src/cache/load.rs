//! Fetching one key's entry from Redis or Postgres, and storing it.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::flights::{Flight, Ticket};
use super::{Body, Cache, Encoding, Entry, Key, Loaded, Scope, Source};
use crate::clock::{AtomicMoment, Moment};
use crate::postgres::{Access, Connection, Failure};
use crate::redis::{Availability, Link, NoAnswer};

pub type Lookup = Result<Option<Arc<Entry>>, NoAnswer>;

/// How a load ended.
pub struct Landing {
    pub result: Result<Arc<Entry>, Failure>,
    /// The position and the moment before the query was sent.
    pub stamp: i64,
    pub began: Moment,
    /// False if the query ran on a server whose changes the feed does not follow.
    pub may_be_kept: bool,
    /// From when on a request finds the entry in the tiers, if it is going to.
    pub settled: AtomicMoment,
}

/// Everything needed to produce one key's entry.
#[derive(Clone)]
pub struct Job {
    pub cache: Arc<Cache>,
    pub scope: Arc<Scope>,
    pub key: Key,
    pub encoding: Encoding,
    pub source: Rc<dyn Source>,
}

impl Job {
    /// Asks Redis. The entry is whole, but not judged.
    pub async fn look_up(&self, link: &Arc<Link>) -> Lookup {
        let ticket = self.cache.lookups.ticket(self.key);
        let start = || {
            let (link, feed, key) = (link.clone(), self.cache.feed.clone(), self.key);
            async move {
                let Some(bytes) = link.get(&key.name()).await? else { return Ok(None) };
                let entry = Entry::decode(&key, bytes, |time| feed.to_moment(time));
                match &entry {
                    Some(entry) => entry.shared_through.store(link.id, Relaxed),
                    None => link.count_corrupt(),
                }
                Ok(entry.map(Arc::new))
            }
            .boxed()
        };
        ticket.join(|_| false, start).await
    }

    /// Joins the key's load, or starts one. It is a task of its own, so a client who leaves
    /// cancels nothing.
    pub fn share_load(
        &self,
        ticket: &Ticket<Arc<Landing>>,
        will_do: impl FnOnce(&Landing) -> bool,
    ) -> Flight<Arc<Landing>> {
        let mut started = None;
        let flight = ticket.join(
            |landing| will_do(landing),
            || {
                let (sender, receiver) = oneshot::channel();
                started = Some(sender);
                receiver.map(|landing| landing.unwrap_or_else(|_| Arc::new(Landing::lost()))).boxed()
            },
        );
        if let Some(sender) = started {
            let (job, ticket, own) = (self.clone(), self.cache.loads.ticket(self.key), flight.clone());
            actix::spawn(async move {
                let landing = Arc::new(job.load(Moment::now(), true).await);
                let kept = landing.result.as_ref().ok().filter(|_| landing.may_be_kept);
                let storing = kept.and_then(|entry| job.keep(entry));
                if storing.is_none() {
                    landing.settled.set(Moment::now());
                }
                let _ = sender.send(landing.clone());
                // Awaited here too, so that it counts as landed even if everyone else has left.
                own.await;
                if let Some(storing) = storing {
                    storing.await;
                    landing.settled.set(Moment::now());
                }
                drop(ticket);
            });
        }
        flight
    }

    /// Runs the query for one request alone.
    pub async fn load_unkept(&self, arrived: Moment) -> Result<Arc<Entry>, Failure> {
        self.load(arrived, true).await.result
    }

    pub async fn load(&self, asked: Moment, is_counted: bool) -> Landing {
        let (cache, era) = (&self.cache, &self.scope.dependencies.era);
        let sent = Cell::new((era.position(), asked));
        let query = async |connection: &Connection| {
            sent.set((era.position(), Moment::now()));
            self.source.queries().inc_by(is_counted.into());
            let Loaded { json, tags, origin } = self.source.load(connection).await?;
            // While the connection is held, so that admission also bounds the bodies that wait for compression.
            Ok((Body::ready(json, self.encoding).await, tags, origin))
        };
        let loaded = cache.database.run(Access::Read, asked, query).await;
        let (stamp, began) = sent.get();
        let mut landing =
            Landing { stamp, began, settled: AtomicMoment::new(Moment::LATEST), ..Landing::lost() };
        landing.result = match loaded {
            Err(failure) => Err(failure),
            Ok((body, tags, origin)) => {
                landing.may_be_kept = origin.as_ref() == Some(&era.origin);
                if !landing.may_be_kept {
                    cache.feed.disown(era);
                }
                // The jitter keeps entries that were loaded together from expiring together.
                let longest = if self.scope.is_timed { cache.ttl.min(self.scope.bound) } else { cache.ttl };
                let life = longest.mul_f64(1.0 - fastrand::f64() / 5.0);
                Ok(Arc::new(Entry::new(body, stamp, tags, began, life)))
            }
        };
        landing
    }

    /// Puts the entry in memory. The future, if there is one, stores it in Redis.
    fn keep(&self, entry: &Arc<Entry>) -> Option<impl Future<Output = ()> + use<>> {
        if !entry.can_be_kept() {
            return None;
        }
        let (cache, key, entry, name) = (self.cache.clone(), self.key, entry.clone(), self.key.name());
        let link = match cache.redis.with_link(|| name, Arc::clone) {
            Availability::Up(link) => Some(link),
            Availability::Absent | Availability::Down => None,
        };
        entry.shared_through.store(link.as_ref().map_or(0, |link| link.id), Relaxed);
        cache.memory.insert(key, &entry);
        // Redis keeps it past its expiry for as long as it could stand in for Postgres.
        let life = entry.expires_at().since(Moment::now()) + self.scope.stale_if_error;
        link.map(|link| async move {
            let encode = || entry.encode(&key, cache.feed.to_server_time(entry.loaded_at));
            link.set(&name, life, entry.size(), encode).await;
        })
    }

    pub fn keep_in_background(&self, entry: &Arc<Entry>) {
        self.keep(entry).map(actix::spawn);
    }

    /// Replaces an entry that is about to expire, with another instance's if Redis has a newer one.
    pub async fn refresh(self) {
        let ticket = self.cache.loads.ticket(self.key);
        if let Availability::Up(link) = self.cache.redis.with_link(|| self.key.name(), Arc::clone)
            && let Ok(Some(entry)) = self.look_up(&link).await
            && !entry.is_due(Moment::now())
            && self.scope.is_unchanged(&entry)
        {
            return self.cache.memory.insert(self.key, &entry);
        }
        self.share_load(&ticket, |landing| landing.began.elapsed() < self.scope.bound).await;
    }
}

impl Landing {
    /// The end of a load whose task panicked, or whose worker stopped.
    fn lost() -> Self {
        Self {
            result: Err(Failure::Internal("the load did not finish".into())),
            stamp: i64::MAX,
            began: Moment::now(),
            may_be_kept: false,
            settled: AtomicMoment::new(Moment::now()),
        }
    }
}
