//! The connections to one Redis server, for as long as its breaker stays closed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, ThreadId};
use std::time::Duration;

use actix::{Message, WeakRecipient};
use bytes::Bytes;
use deadpool_redis::{Connection, Pool};
use parking_lot::Mutex;
use prometheus::Histogram;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, FromRedisValue, RedisResult, cmd};
use tokio::sync::Semaphore;

use super::breaker::Call;
use super::fault::Fault;
use crate::clock::Moment;
use crate::metrics::Metrics;

const MOST_GETS: usize = 4096;
/// Stores that have not been acknowledged may hold this much memory. Further ones are skipped.
const MOST_SET_BYTES: usize = 16 << 20;
/// Nobody waits for a store, and a large one takes longer than a read may.
const SET_PATIENCE: u32 = 5;
const CONNECT_RETRY: Duration = Duration::from_secs(1);
/// A larger value would hold up the calls behind it. So it has a key and a connection of its own,
/// and the usual key holds only [`ELSEWHERE`] and its size.
const LARGEST_SMALL_VALUE: usize = 256 << 10;
const ELSEWHERE: &[u8] = b"large:";
const MOST_LARGE_GET_BYTES: usize = 16 << 20;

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
enum WorkerConnection {
    Open(MultiplexedConnection),
    NotBefore(Moment),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Size {
    Small,
    Large,
}

pub struct Link {
    /// Never reused, and never 0, so that an entry can remember which link it was stored through.
    pub id: u64,
    pool: Pool,
    /// The connection that the actor probes. It serves any worker that has none of its own.
    probed: Mutex<MultiplexedConnection>,
    workers: Mutex<HashMap<(ThreadId, Size), WorkerConnection>>,
    timeout: Duration,
    gets: Semaphore,
    large_get_bytes: Semaphore,
    set_bytes: Semaphore,
    /// Set when the breaker opens, for requests that took the link just before.
    pub(super) is_retired: AtomicBool,
    succeeded: [AtomicBool; 2],
    seconds: [Histogram; 2],
    actor: WeakRecipient<Report>,
    metrics: Arc<Metrics>,
}

impl Link {
    pub(super) fn new(
        pool: Pool,
        probed: MultiplexedConnection,
        timeout: Duration,
        actor: WeakRecipient<Report>,
        metrics: Arc<Metrics>,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            pool,
            probed: Mutex::new(probed),
            workers: Mutex::default(),
            timeout,
            gets: Semaphore::new(MOST_GETS),
            large_get_bytes: Semaphore::new(MOST_LARGE_GET_BYTES),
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
        let began = Moment::now();
        let value: Option<Vec<u8>> =
            self.call(Call::Get, Size::Small, self.timeout, cmd("GET").arg(key)).await?;
        let large_size =
            |value: &[u8]| Some(u32::from_be_bytes(value.strip_prefix(ELSEWHERE)?.try_into().ok()?));
        let Some(size) = value.as_deref().and_then(large_size) else { return Ok(value.map(Bytes::from)) };
        let Ok(_room) = self.large_get_bytes.try_acquire_many(size) else { return Ok(None) };
        let left = self.timeout.saturating_sub(began.elapsed());
        let value: Option<Vec<u8>> =
            self.call(Call::Get, Size::Large, left, cmd("GET").arg(large_key(key))).await?;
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
        let set = async |kind: Size, key: &[u8], value: Vec<u8>| {
            let mut command = Cmd::with_capacity(5, value.len() + 256);
            command.arg("SET").arg(key).arg(value).arg("PX").arg(life.as_millis().max(1) as u64);
            self.call(Call::Set, kind, self.timeout * SET_PATIENCE, &command).await.unwrap_or(false)
        };
        if size <= LARGEST_SMALL_VALUE {
            set(Size::Small, key, value()).await;
        } else if set(Size::Large, &large_key(key), value()).await {
            set(Size::Small, key, [ELSEWHERE, &(size as u32).to_be_bytes()].concat()).await;
        }
    }

    /// Counts a value that turned out not to be an entry.
    pub fn count_corrupt(&self) {
        Fault::new("get", "corrupt", "").count(&self.metrics);
    }

    async fn call<T: FromRedisValue + Default>(
        self: &Arc<Self>,
        call: Call,
        size: Size,
        limit: Duration,
        command: &Cmd,
    ) -> Result<T, NoAnswer> {
        if self.is_retired.load(Relaxed) {
            return Err(NoAnswer);
        }
        let sent = Moment::now();
        match Fault::guard(["get", "set"][call as usize], limit, self.send(size, command)).await {
            Ok(value) => {
                self.succeeded[call as usize].store(true, Relaxed);
                self.seconds[call as usize].observe(sent.elapsed().as_secs_f64());
                Ok(value)
            }
            // The key is moving to another node. Until it has, it is simply not cached.
            Err(fault) if fault.redirected => Ok(T::default()),
            // Slowness is the size's fault. Closing the connection ends the transfer.
            Err(fault) if size == Size::Large && fault.kind == "timeout" => {
                self.close_own_connection(size);
                Ok(T::default())
            }
            Err(fault) => {
                fault.count(&self.metrics);
                if fault.spoils_connection() {
                    self.close_own_connection(size);
                }
                // A full mailbox already holds enough reports.
                let _ =
                    self.actor.upgrade().map(|actor| actor.try_send(Report { link: self.id, call, fault }));
                Err(NoAnswer)
            }
        }
    }

    async fn send<T: FromRedisValue + Default>(
        self: &Arc<Self>,
        size: Size,
        command: &Cmd,
    ) -> RedisResult<T> {
        if let Some(mut own) = self.own_connection(size).await {
            match command.query_async(&mut own).await {
                // Redis closes idle connections, which says nothing about its health.
                Err(error) if error.is_connection_dropped() => self.close_own_connection(size),
                reply => return reply,
            }
        }
        if size == Size::Large {
            return Ok(T::default());
        }
        let mut probed = self.probed.lock().clone();
        command.query_async(&mut probed).await
    }

    /// This thread's connection. If it has none, one is opened, which only a large call waits for.
    async fn own_connection(self: &Arc<Self>, size: Size) -> Option<MultiplexedConnection> {
        let owner = (thread::current().id(), size);
        {
            let mut workers = self.workers.lock();
            match workers.get(&owner) {
                Some(WorkerConnection::Open(connection)) => return Some(connection.clone()),
                Some(WorkerConnection::NotBefore(due)) if Moment::now() < *due => return None,
                _ => workers.insert(owner, WorkerConnection::NotBefore(Moment::now() + CONNECT_RETRY)),
            };
        }
        let (link, pool) = (Arc::downgrade(self), self.pool.clone());
        let opening = tokio::spawn(async move {
            let opened = Fault::guard("connect", CONNECT_RETRY, pool.get()).await;
            let link = link.upgrade()?;
            let connection =
                opened.map(Connection::take).inspect_err(|fault| fault.count(&link.metrics)).ok()?;
            link.workers.lock().insert(owner, WorkerConnection::Open(connection.clone()));
            Some(connection)
        });
        if size == Size::Large { opening.await.ok()? } else { None }
    }

    fn close_own_connection(&self, size: Size) {
        let closed = WorkerConnection::NotBefore(Moment::now() + CONNECT_RETRY);
        self.workers.lock().insert((thread::current().id(), size), closed);
    }

    /// The actor had to connect again, so the other connections are suspect too.
    pub(super) fn replace_connections(&self, probed: MultiplexedConnection) {
        *self.probed.lock() = probed;
        self.workers.lock().clear();
    }

    /// Whether such a call has succeeded since this was last asked.
    pub(super) fn take_success(&self, call: Call) -> bool {
        self.succeeded[call as usize].swap(false, Relaxed)
    }
}

/// The braces put it in the same cluster slot as `key`.
fn large_key(key: &[u8]) -> Vec<u8> {
    [b"larder:large:{", key, b"}"].concat()
}
