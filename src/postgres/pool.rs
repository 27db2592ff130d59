//! The connections that requests use.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use deadpool_postgres::{Connect, Hook, HookError, Manager, ManagerConfig, Pool, PoolError};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Config, Error};

use super::connection::limit_statements;
use super::{Connection, Connector, Failure, describe, is_raised};
use crate::admission::{Access, Admission, Queue};
use crate::clock::Moment;
use crate::metrics::Metrics;
use crate::settings::{Settings, given};

pub struct Database {
    pub connector: Arc<Connector>,
    pub timeout: Duration,
    pool: Pool,
    admission: Admission,
    retired_at: Arc<Mutex<Instant>>,
    metrics: Arc<Metrics>,
}

impl Database {
    pub fn new(settings: &Settings, is_tapped: bool, metrics: Arc<Metrics>) -> Result<Self> {
        let mut connector = Connector::new("DATABASE_URL", given(&settings.database_url))?;
        connector.is_tapped = is_tapped;
        let connector = Arc::new(connector);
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
        Ok(Self { connector, timeout, pool, admission: Admission::new(size), retired_at, metrics })
    }

    /// Runs `work` on a connection, within the query timeout counted from `began`. If this future
    /// is dropped or times out, the query is cancelled.
    pub async fn run<T>(
        &self,
        queue: &Queue,
        began: Moment,
        work: impl AsyncFn(&Connection) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (deadline, access) = (began + self.timeout, queue.access);
        let mut result = self.attempt(queue, deadline, &work).await;
        // A connection can die while it is idle, or be taken for another route. Only a read is safe to send again.
        if access == Access::Read
            && matches!(result, Err(Attempt::Ran(Failure::Unavailable(_) | Failure::Shed)))
        {
            result = self.attempt(queue, deadline, &work).await;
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
        queue: &Queue,
        deadline: Moment,
        work: &impl AsyncFn(&Connection) -> Result<T, Failure>,
    ) -> Result<T, Attempt> {
        let queued = Moment::now();
        let permit = self.admission.enter(queue, deadline).await.ok_or(Attempt::NeverRan(Failure::Shed))?;
        let unavailable = |text: String| Attempt::NeverRan(Failure::Unavailable(text.into()));
        // Boxed, because connecting needs a large future that every request would carry.
        let client = match deadline.limit(Box::pin(self.pool.get())).await {
            Some(Ok(client)) => client,
            Some(Err(PoolError::Backend(error))) => return Err(unavailable(describe(&error))),
            _ => return Err(unavailable("connecting timed out".into())),
        };
        let sent = Moment::now();
        self.metrics.pool_wait_seconds.observe(sent.since(queued).as_secs_f64());

        let revoked = permit.revoked.clone();
        let connection = Connection::new(client, permit, self.connector.clone(), self.timeout);
        let result = tokio::select! {
            biased;
            result = deadline.limit(work(&connection)) => result,
            () = revoked.notified() => return Err(Attempt::Ran(Failure::Shed)),
        };
        let held = sent.elapsed();
        queue.record_hold(held);
        self.metrics.query_seconds.observe(held.as_secs_f64());

        let result = result.ok_or(Attempt::Ran(Failure::Timeout))?;
        let result = result.map_err(|failure| match failure {
            Failure::Rejected(error)
                if queue.access == Access::Write
                    && *error.code() == SqlState::READ_ONLY_SQL_TRANSACTION
                    && !is_raised(&error) =>
            {
                Failure::Unavailable("the database is read-only".into())
            }
            other => other,
        });
        connection.release(matches!(result, Err(Failure::Unavailable(_))));
        result.map_err(Attempt::Ran)
    }

    /// Whether a query of this route would start without waiting.
    pub fn has_room(&self, queue: &Queue) -> bool {
        self.admission.has_room(queue)
    }

    pub fn is_writing(&self) -> bool {
        self.admission.is_writing()
    }

    /// No connection that is open now is used for another query.
    pub fn retire_connections(&self) {
        *self.retired_at.lock() = Instant::now();
    }

    pub fn update_gauges(&self) {
        let status = self.pool.status();
        let connections = &self.metrics.pool_connections;
        connections.with_label_values(&["idle"]).set(status.available as i64);
        connections.with_label_values(&["busy"]).set((status.size - status.available) as i64);
        self.metrics.pool_waiting.set((self.admission.waiting() + status.waiting) as i64);
    }
}

enum Attempt {
    NeverRan(Failure),
    Ran(Failure),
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
                client.batch_execute(&format!("select {}", limit_statements(self.timeout, false))).await?;
            }
            Ok((client, driver))
        })
    }
}
