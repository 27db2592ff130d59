//! The connections that requests use.

use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use deadpool_postgres::{Connect, Hook, HookError, Manager, ManagerConfig, Object, Pool, PoolError};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Config, Error, Statement};

use super::admission::{Access, Gate};
use super::{Connector, Failure, Query, describe};
use crate::clock::Moment;
use crate::metrics::Metrics;
use crate::settings::{Settings, given};

/// How long an abandoned query may take to finish by itself before it is cancelled.
const ABANDON_GRACE: Duration = Duration::from_millis(20);

pub struct Database {
    pub connector: Arc<Connector>,
    pub timeout: Duration,
    pool: Pool,
    reads: Gate,
    writes: Gate,
    retired_at: Arc<Mutex<Instant>>,
    metrics: Arc<Metrics>,
}

impl Database {
    pub fn new(settings: &Settings, metrics: Arc<Metrics>) -> Result<Self> {
        let connector = Arc::new(Connector::new("DATABASE_URL", given(&settings.database_url))?);
        let timeout = Duration::from_millis(settings.query_timeout_ms);
        let size = usize::from(settings.db_pool.max(1));
        let retired_at = Arc::new(Mutex::new(Instant::now()));
        let cutoff = retired_at.clone();
        let opener = Opener { connector: connector.clone(), timeout };
        let pool = Pool::builder(Manager::from_connect(Config::new(), opener, ManagerConfig::default()))
            .max_size(size)
            .runtime(deadpool_postgres::Runtime::Tokio1)
            .create_timeout(Some(connector.deadline()))
            .pre_recycle(Hook::sync_fn(move |_, age| {
                if age.created < *cutoff.lock() { Err(HookError::message("retired")) } else { Ok(()) }
            }))
            .build()?;

        metrics.pool_size.set(size as i64);
        for kind in ["unavailable", "timeout", "rejected", "other"] {
            metrics.db_errors.with_label_values(&[kind]);
        }
        for kind in ["read", "write"] {
            metrics.shed.with_label_values(&[kind]);
        }
        Ok(Self {
            connector,
            timeout,
            pool,
            reads: Gate::new(size),
            writes: Gate::new(size),
            retired_at,
            metrics,
        })
    }

    /// Runs `work` on a connection, within the query timeout counted from `began`. If this future
    /// is dropped or times out, the query is cancelled.
    pub async fn run<T>(
        &self,
        access: Access,
        began: Moment,
        work: impl AsyncFn(&Connection) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let deadline = began + self.timeout;
        let mut result = self.attempt(access, deadline, &work).await;
        // A connection can die while it is idle. Only a read is safe to send again.
        if access == Access::Read && matches!(result, Err(Attempt::Ran(Failure::Unavailable(_)))) {
            result = self.attempt(access, deadline, &work).await;
        }
        result.map_err(|(Attempt::Ran(failure) | Attempt::NeverRan(failure))| {
            let (counters, kind) = match (&failure, access) {
                (Failure::Shed, Access::Read) => (&self.metrics.shed, "read"),
                (Failure::Shed, Access::Write) => (&self.metrics.shed, "write"),
                (Failure::Unavailable(_), _) => (&self.metrics.db_errors, "unavailable"),
                (Failure::Timeout, _) => (&self.metrics.db_errors, "timeout"),
                (Failure::Rejected(_), _) => (&self.metrics.db_errors, "rejected"),
                _ => (&self.metrics.db_errors, "other"),
            };
            counters.with_label_values(&[kind]).inc();
            failure
        })
    }

    async fn attempt<T>(
        &self,
        access: Access,
        deadline: Moment,
        work: &impl AsyncFn(&Connection) -> Result<T, Failure>,
    ) -> Result<T, Attempt> {
        let gate = if access == Access::Read { &self.reads } else { &self.writes };
        let queued = Moment::now();
        let permit = gate.enter(deadline).await.ok_or(Attempt::NeverRan(Failure::Shed))?;
        let unavailable = |text: String| Attempt::NeverRan(Failure::Unavailable(text.into()));
        // Boxed, because connecting needs a large future that every request would carry.
        let client = match deadline.limit(Box::pin(self.pool.get())).await {
            Some(Ok(client)) => client,
            Some(Err(PoolError::Backend(error))) => return Err(unavailable(describe(&error))),
            _ => return Err(unavailable("connecting timed out".into())),
        };
        let sent = Moment::now();
        self.metrics.pool_wait_seconds.observe(sent.since(queued).as_secs_f64());

        let mut connection = Connection {
            lease: Some((client, permit)),
            connector: self.connector.clone(),
            timeout: self.timeout,
        };
        let result = deadline.limit(work(&connection)).await;
        let held = sent.elapsed();
        gate.record_hold(held);
        self.metrics.query_seconds.observe(held.as_secs_f64());

        let result = result.ok_or(Attempt::Ran(Failure::Timeout))?;
        let (client, _permit) = connection.lease.take().expect("the lease is taken only here");
        let demoted = |failure: &Failure| matches!(failure, Failure::Rejected(error) if *error.code() == SqlState::READ_ONLY_SQL_TRANSACTION);
        result.map_err(|failure| {
            let failure = if access == Access::Write && demoted(&failure) {
                Failure::Unavailable("the database is read-only".into())
            } else {
                failure
            };
            if matches!(failure, Failure::Unavailable(_)) {
                drop(Object::take(client));
            }
            Attempt::Ran(failure)
        })
    }

    /// Whether a read would start without waiting. Background work runs only then.
    pub fn has_room(&self) -> bool {
        self.reads.has_room()
    }

    pub fn is_writing(&self) -> bool {
        !self.writes.is_empty()
    }

    /// No connection that is open now is used for another query.
    pub fn retire_connections(&self) {
        *self.retired_at.lock() = Instant::now();
    }

    /// Keeps statements of replaced routes from piling up on long-lived connections.
    pub fn forget_statements(&self) {
        self.pool.manager().statement_caches.clear();
    }

    pub fn update_gauges(&self) {
        let status = self.pool.status();
        let connections = &self.metrics.pool_connections;
        connections.with_label_values(&["idle"]).set(status.available as i64);
        connections.with_label_values(&["busy"]).set((status.size - status.available) as i64);
        self.metrics.pool_waiting.set((self.reads.waiting() + self.writes.waiting() + status.waiting) as i64);
    }
}

enum Attempt {
    NeverRan(Failure),
    Ran(Failure),
}

/// A connection while one piece of work holds it.
pub struct Connection {
    /// Still present on drop only if the work was abandoned.
    lease: Option<(Object, OwnedSemaphorePermit)>,
    connector: Arc<Connector>,
    timeout: Duration,
}

impl Connection {
    pub fn is_pooled(&self) -> bool {
        self.connector.is_pooled()
    }

    /// `None` behind a pooler, where a named statement is not safe.
    pub async fn prepare(&self, query: &Query) -> Result<Option<Statement>, Error> {
        if self.is_pooled() {
            return Ok(None);
        }
        self.object().prepare_typed_cached(&query.sql, &query.types).await.map(Some)
    }

    /// Begins a transaction in which the statement timeout holds.
    pub fn begin(&self, access: Access) -> String {
        let begin = if access == Access::Read { "begin read only" } else { "begin" };
        if self.is_pooled() {
            format!("{begin}; {}", set_timeout("local", self.timeout))
        } else {
            begin.into()
        }
    }

    /// Removes what a committed statement may have left in the session, for the next caller to find.
    pub fn reset(&self) -> String {
        let again = if self.is_pooled() {
            "set client_encoding = 'UTF8'".to_owned()
        } else {
            set_timeout("session", self.timeout)
        };
        format!(
            "reset role; reset all; close all; discard temp; select pg_catalog.pg_advisory_unlock_all(); {again}"
        )
    }

    fn object(&self) -> &Object {
        &self.lease.as_ref().expect("the lease outlives the work").0
    }
}

impl Deref for Connection {
    type Target = Client;

    fn deref(&self) -> &Client {
        self.object()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let (Some((client, permit)), Ok(runtime)) = (self.lease.take(), Handle::try_current()) else {
            return;
        };
        let connector = self.connector.clone();
        runtime.spawn(async move {
            let finished = timeout(ABANDON_GRACE, client.batch_execute("rollback")).await;
            if !matches!(finished, Ok(Ok(()))) {
                // Never reused: the cancellation could hit the next query instead.
                connector.cancel(client.cancel_token()).await;
                drop(Object::take(client));
            }
            drop(permit);
        });
    }
}

fn set_timeout(scope: &str, timeout: Duration) -> String {
    format!("set {scope} statement_timeout = {}", timeout.as_millis())
}

struct Opener {
    connector: Arc<Connector>,
    timeout: Duration,
}

impl Connect for Opener {
    fn connect(&self, _: &Config) -> BoxFuture<'_, Result<(Client, JoinHandle<()>), Error>> {
        Box::pin(async {
            let (client, driver) = self.connector.connect(None).await?;
            if !self.connector.is_pooled() {
                client.batch_execute(&set_timeout("session", self.timeout)).await?;
            }
            Ok((client, driver))
        })
    }
}
