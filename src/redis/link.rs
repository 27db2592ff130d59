//! The connections to one Redis server, for as long as its breaker stays closed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, ThreadId};
use std::time::Duration;

use actix::{Message, WeakAddr};
use bytes::Bytes;
use deadpool_redis::{Connection, Pool};
use parking_lot::Mutex;
use prometheus::Histogram;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, FromRedisValue, RedisResult, cmd};
use tokio::sync::Semaphore;

use super::breaker::Call;
use super::fault::Fault;
use super::health::CacheHealth;
use crate::clock::Moment;
use crate::metrics::Metrics;

const MOST_GETS: usize = 4096;
/// Stores that have not been acknowledged may hold this much memory. Further ones are skipped.
const MOST_SET_BYTES: usize = 16 << 20;
/// Nobody waits for a store, and a large one takes longer than a read may.
const SET_PATIENCE: u32 = 5;
const LANE_RETRY: Duration = Duration::from_secs(1);

/// Tells the actor of a failed call.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Report {
    pub link: u64,
    pub call: Call,
    pub fault: Fault,
}

/// Redis was not asked, or did not answer.
#[derive(Clone, Copy)]
pub struct NoAnswer;

/// A worker's own connection. Its driver runs on that worker, which saves two thread switches
/// on every call.
enum Lane {
    Open(MultiplexedConnection),
    NotBefore(Moment),
}

pub struct Link {
    /// Never reused, and never 0, so that an entry can remember which link it was stored through.
    pub id: u64,
    pool: Pool,
    /// The connection that the actor probes. It serves any worker that has no lane.
    probed: Mutex<MultiplexedConnection>,
    lanes: Mutex<HashMap<ThreadId, Lane>>,
    timeout: Duration,
    gets: Semaphore,
    set_bytes: Semaphore,
    /// Set when the breaker opens, for requests that took the link just before.
    pub(super) is_retired: AtomicBool,
    succeeded: [AtomicBool; 2],
    seconds: [Histogram; 2],
    actor: WeakAddr<CacheHealth>,
    metrics: Arc<Metrics>,
}

impl Link {
    pub(super) fn new(
        pool: Pool,
        probed: MultiplexedConnection,
        timeout: Duration,
        actor: WeakAddr<CacheHealth>,
        metrics: Arc<Metrics>,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            pool,
            probed: Mutex::new(probed),
            lanes: Mutex::default(),
            timeout,
            gets: Semaphore::new(MOST_GETS),
            set_bytes: Semaphore::new(MOST_SET_BYTES),
            is_retired: AtomicBool::new(false),
            succeeded: Default::default(),
            seconds: ["get", "set"].map(|op| metrics.redis_seconds.with_label_values(&[op])),
            actor,
            metrics,
        }
    }

    pub async fn get(self: &Arc<Self>, key: &[u8]) -> Result<Option<Bytes>, NoAnswer> {
        let _place = self.gets.try_acquire().map_err(|_| NoAnswer)?;
        let value: Option<Vec<u8>> = self.call(Call::Get, cmd("GET").arg(key)).await?;
        Ok(value.map(Bytes::from))
    }

    /// Stores what `value` gives, which is about `size` bytes. A failure is counted and dropped.
    pub async fn set(
        self: &Arc<Self>,
        key: &[u8],
        life: Duration,
        size: usize,
        value: impl FnOnce() -> Vec<u8>,
    ) {
        let Ok(_room) = self.set_bytes.try_acquire_many(size as u32 + 1024) else { return };
        let mut command = Cmd::with_capacity(5, size + 256);
        command.arg("SET").arg(key).arg(value()).arg("PX").arg(life.as_millis().max(1) as u64);
        let _: Result<(), NoAnswer> = self.call(Call::Set, &command).await;
    }

    /// Counts a value that turned out not to be an entry.
    pub fn count_corrupt(&self) {
        Fault::new("get", "corrupt", "").count(&self.metrics);
    }

    async fn call<T: FromRedisValue + Default>(
        self: &Arc<Self>,
        call: Call,
        command: &Cmd,
    ) -> Result<T, NoAnswer> {
        let (op, limit) = match call {
            Call::Get => ("get", self.timeout),
            Call::Set => ("set", self.timeout * SET_PATIENCE),
        };
        if self.is_retired.load(Relaxed) {
            return Err(NoAnswer);
        }
        let sent = Moment::now();
        match Fault::guard(op, limit, self.send(command)).await {
            Ok(value) => {
                self.succeeded[call as usize].store(true, Relaxed);
                self.seconds[call as usize].observe(sent.elapsed().as_secs_f64());
                Ok(value)
            }
            // The key is moving to another node. Until it has, it is simply not cached.
            Err(fault) if fault.redirected => Ok(T::default()),
            Err(fault) => {
                fault.count(&self.metrics);
                if fault.spoils_connection() {
                    self.close_lane();
                }
                // A full mailbox already holds enough reports.
                let _ =
                    self.actor.upgrade().map(|actor| actor.try_send(Report { link: self.id, call, fault }));
                Err(NoAnswer)
            }
        }
    }

    async fn send<T: FromRedisValue>(self: &Arc<Self>, command: &Cmd) -> RedisResult<T> {
        if let Some(mut lane) = self.lane() {
            match command.query_async(&mut lane).await {
                // Redis closes idle connections, which says nothing about its health.
                Err(error) if error.is_connection_dropped() => self.close_lane(),
                reply => return reply,
            }
        }
        let mut probed = self.probed.lock().clone();
        command.query_async(&mut probed).await
    }

    /// This thread's lane. If it has none, one is opened for later calls.
    fn lane(self: &Arc<Self>) -> Option<MultiplexedConnection> {
        let thread = thread::current().id();
        let mut lanes = self.lanes.lock();
        match lanes.get(&thread) {
            Some(Lane::Open(connection)) => return Some(connection.clone()),
            Some(Lane::NotBefore(due)) if Moment::now() < *due => return None,
            _ => lanes.insert(thread, Lane::NotBefore(Moment::now() + LANE_RETRY)),
        };
        let (link, pool) = (Arc::downgrade(self), self.pool.clone());
        tokio::spawn(async move {
            let opened = Fault::guard("connect", LANE_RETRY, pool.get()).await;
            match (opened.map(Connection::take), link.upgrade()) {
                (Ok(connection), Some(link)) => {
                    drop(link.lanes.lock().insert(thread, Lane::Open(connection)))
                }
                (Err(fault), Some(link)) => fault.count(&link.metrics),
                (_, None) => {}
            }
        });
        None
    }

    fn close_lane(&self) {
        self.lanes.lock().insert(thread::current().id(), Lane::NotBefore(Moment::now() + LANE_RETRY));
    }

    /// The actor had to connect again, so the other connections are suspect too.
    pub(super) fn replace_connections(&self, probed: MultiplexedConnection) {
        *self.probed.lock() = probed;
        self.lanes.lock().clear();
    }

    /// Whether such a call has succeeded since this was last asked.
    pub(super) fn take_success(&self, call: Call) -> bool {
        self.succeeded[call as usize].swap(false, Relaxed)
    }
}
