//! The two places in which entries are kept: this process's memory, and Redis.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use super::entry::Entry;
use super::key::EntryKey;
use super::memory::Memory;
use super::slots::Slots;
use crate::changes::Feed;
use crate::clock::Moment;
use crate::redis::{Availability, Link, NoAnswer, Redis};

type Fetched = Result<Option<Arc<Entry>>, NoAnswer>;

pub struct Tiers {
    pub memory: Memory,
    redis: Arc<Redis>,
    /// For the clock that instances share.
    feed: Arc<Feed>,
    fetches: Slots<Shared<BoxFuture<'static, Fetched>>>,
}

impl Tiers {
    pub fn new(memory: Memory, redis: Arc<Redis>, feed: Arc<Feed>) -> Self {
        Self { memory, redis, feed, fetches: Slots::default() }
    }

    /// Looks at the link to the Redis server that has this key.
    pub fn with_link<T>(&self, key: &EntryKey, look: impl FnOnce(&Arc<Link>) -> T) -> Availability<T> {
        self.redis.with_link(|| key.name(), look)
    }

    /// Asks Redis, once for all who ask at the same time. The entry is whole, but not judged.
    pub async fn fetch(&self, key: EntryKey) -> Fetched {
        let Availability::Up(link) = self.with_link(&key, Arc::clone) else { return Err(NoAnswer) };
        let feed = self.feed.clone();
        let fetch = async move {
            let Some(bytes) = link.get(&key.name()).await? else { return Ok(None) };
            let entry = Entry::decode(&key, bytes, |time| feed.to_moment(time));
            match &entry {
                Some(entry) => entry.shared_through.store(link.id, Relaxed),
                None => link.count_corrupt(),
            }
            Ok(entry.map(Arc::new))
        };
        let slot = self.fetches.hold(key);
        slot.join(|earlier| earlier.peek().is_none(), || fetch.boxed().shared()).0.await
    }

    /// Puts the entry in memory. The future, if there is one, stores it in Redis, which keeps it for
    /// `past_expiry` longer than it is fresh.
    pub fn keep(
        &self,
        key: EntryKey,
        entry: &Arc<Entry>,
        past_expiry: Duration,
    ) -> Option<impl Future<Output = ()> + use<>> {
        if !entry.is_small_enough() {
            return None;
        }
        let link = match self.with_link(&key, Arc::clone) {
            Availability::Up(link) => Some(link),
            Availability::Absent | Availability::Down => None,
        };
        entry.shared_through.store(link.as_ref().map_or(0, |link| link.id), Relaxed);
        self.memory.insert(key, entry);
        let life = entry.expires_at().since(Moment::now()) + past_expiry;
        let (entry, loaded_at) = (entry.clone(), self.feed.to_server_time(entry.loaded_at));
        link.map(|link| async move {
            link.set(&key.name(), life, entry.size(), || entry.encode(&key, loaded_at)).await
        })
    }
}
