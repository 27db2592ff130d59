//! Redis as a store of bytes that may fail at any time.
//!
//! The [`health::CacheHealth`] actor publishes a [`Link`] for each server that may be used. With
//! no link there is no connection, so a handler cannot send anything while a breaker is open.

mod breaker;
mod discovery;
mod fault;
mod health;
mod link;
mod probe;
mod url;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, Addr};
use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use serde::Serialize;

pub use self::link::{Link, NoAnswer};
use self::{breaker::State, health::CacheHealth, url::Target};
use crate::activity::Activity;
use crate::clock::Moment;
use crate::metrics::Metrics;
use crate::settings::{Settings, given};

const ALL_SLOTS: RangeInclusive<u16> = 0..=16_383;

/// Whether Redis may be used for a key.
pub enum Availability<T> {
    /// No Redis is configured.
    Absent,
    Down,
    Up(T),
}

/// One Redis server, for the status page.
#[derive(Clone, Serialize)]
pub struct ShardStatus {
    pub address: String,
    /// What it is to Larder, such as the master that the sentinels name.
    pub role: String,
    pub state: &'static str,
    /// When it last became usable, or stopped being so.
    pub since: Moment,
    pub last_error: Option<String>,
    pub last_error_at: Option<Moment>,
}

impl ShardStatus {
    pub fn is_usable(&self) -> bool {
        self.state == State::Closed.label()
    }
}

/// What the actor publishes.
#[derive(Default)]
struct Published {
    /// The slots whose breaker is closed, in order.
    links: ArcSwap<Vec<(RangeInclusive<u16>, Arc<Link>)>>,
    status: Mutex<Vec<ShardStatus>>,
    discovery_error: Mutex<Option<String>>,
}

pub struct Redis {
    published: Arc<Published>,
    actor: Option<Addr<CacheHealth>>,
}

impl Redis {
    /// Starts the actor on the current actix system.
    pub fn start(settings: &Settings, activity: Arc<Activity>, metrics: &Arc<Metrics>) -> Result<Self> {
        let target = given(&settings.redis_url)
            .map(|url| {
                Target::parse(url, settings.redis_ca_file.as_deref()).context("REDIS_URL is not valid")
            })
            .transpose()?;
        fault::register(metrics);
        let published = Arc::<Published>::default();
        // A little under the promised limit, which must also cover the timer's lateness.
        let timeout = Duration::from_millis(settings.redis_timeout_ms).mul_f64(0.85);
        health::show_state(metrics, if target.is_some() { State::HalfOpen } else { State::Closed });
        let actor = target.map(|target| {
            CacheHealth::new(target, timeout, published.clone(), activity, metrics.clone()).start()
        });
        Ok(Self { published, actor })
    }

    /// Looks at the link for the key that `name` gives. The name is needed only in a cluster.
    pub fn with_link<N: AsRef<[u8]>, T>(
        &self,
        name: impl FnOnce() -> N,
        look: impl FnOnce(&Arc<Link>) -> T,
    ) -> Availability<T> {
        if self.actor.is_none() {
            return Availability::Absent;
        }
        let links = self.published.links.load();
        let found = match links.as_slice() {
            [] => None,
            [only] if only.0 == ALL_SLOTS => Some(only),
            several => {
                let slot = slot(name().as_ref());
                several
                    .get(several.partition_point(|(slots, _)| *slots.end() < slot))
                    .filter(|link| link.0.contains(&slot))
            }
        };
        found.map_or(Availability::Down, |(_, link)| Availability::Up(look(link)))
    }

    pub fn status(&self) -> Vec<ShardStatus> {
        self.published.status.lock().clone()
    }

    /// Why no sentinel or cluster node says where Redis is, if none does.
    pub fn discovery_error(&self) -> Option<String> {
        self.published.discovery_error.lock().clone()
    }

    /// Whether the first probes are still under way.
    pub fn is_starting(&self) -> bool {
        let status = self.published.status.lock();
        let undecided = |shard: &ShardStatus| shard.state == State::HalfOpen.label();
        self.actor.is_some() && (status.is_empty() || status.iter().any(undecided))
    }

    pub fn is_alive(&self) -> bool {
        self.actor.as_ref().is_none_or(Addr::connected)
    }
}

/// The cluster slot of a key that has no `{tag}`.
fn slot(key: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(key) & ALL_SLOTS.end()
}
