//! [`Larder`]: the actors, the pools and the cache of one process.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use actix::System;
use anyhow::{Context, anyhow};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::cache::Cache;
use crate::changes::install::{self, Trigger};
use crate::changes::{self, Feed};
use crate::clock::Moment;
use crate::endpoint::{Definition, Endpoint, EndpointBuilder, Planner};
use crate::metrics::Metrics;
use crate::postgres::{Connector, Database};
use crate::redis::Redis;
use crate::settings::{Settings, given};

/// How long starting waits for Redis's first verdict, and installing for the new plans.
const SETTLING: Duration = Duration::from_secs(1);

/// A bad setting or declaration, or a database that could not be reached. The text says which.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct Error(anyhow::Error);

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self(error)
    }
}

/// The cache, with its connections to Postgres and Redis. Make one for the process.
///
/// Clones are cheap. The actors run on a thread of their own until the process ends.
///
/// ```no_run
/// # async fn start() -> Result<(), larder::Error> {
/// let larder = larder::Larder::start(larder::Settings::from_env()?).await?;
/// let kitchens = larder.endpoint("/kitchens").public().reads("kitchens").build().await?;
/// larder.install().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Larder(pub(crate) Arc<Parts>);

pub struct Parts {
    pub cache: Arc<Cache>,
    pub planner: Arc<Planner>,
    pub metrics: Arc<Metrics>,
    tasks: [JoinHandle<()>; 2],
}

impl Larder {
    /// Checks the settings and starts the actors. Postgres and Redis need not be up yet.
    pub async fn start(settings: Settings) -> Result<Self, Error> {
        // rustls panics without a provider. An error here means that the program has chosen one.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let (sender, receiver) = oneshot::channel();
        let run = move || {
            let system = System::new();
            let parts = system.block_on(async { Parts::start(&settings) });
            let has_started = parts.is_ok();
            if sender.send(parts).is_ok() && has_started {
                let _ = system.run();
            }
        };
        thread::Builder::new().name("larder-actors".into()).spawn(run).context("cannot start a thread")?;
        let parts = receiver.await.context("the actors did not start")??;
        // Otherwise the first requests would bypass a Redis that is perfectly well.
        settle(|| !parts.cache.redis.is_starting()).await;
        Ok(Self(Arc::new(parts)))
    }

    /// Begins an endpoint. `name` is its `route` label in the metrics and part of its keys, so
    /// change it when the loader's output changes shape, unless old entries may live out their TTL.
    pub fn endpoint(&self, name: &str) -> EndpointBuilder {
        EndpointBuilder::new(self.clone(), name)
    }

    /// Creates the change log, and the triggers that the endpoints built so far need. It is
    /// repeatable, and needs a role that owns those tables. Until it has been run once, requests
    /// go to Postgres.
    pub async fn install(&self) -> Result<(), Error> {
        let plans =
            || self.0.planner.endpoints().into_iter().filter_map(|endpoint| endpoint.0.plan.load_full());
        let triggers: BTreeSet<Trigger> = plans()
            .flat_map(|plan| {
                plan.finding.tables.iter().flat_map(|table| table.triggers()).collect::<Vec<_>>()
            })
            .collect();
        let session =
            self.0.cache.database.connector.session(None).await.map_err(|failure| anyhow!(failure))?;
        install::install(&session, &triggers, None).await?;
        self.0.cache.feed.see_own_write(Duration::ZERO).await;
        settle(|| plans().all(|plan| plan.schema.holds())).await;
        Ok(())
    }

    /// Await this after a commit, and the next read in this process shows it. Without it, reads
    /// show the commit within 100 ms.
    pub async fn committed(&self) {
        self.0.cache.feed.see_own_write(Duration::ZERO).await;
    }

    /// All metrics, in the Prometheus text format. Serve this at `/metrics`.
    pub fn metrics(&self) -> String {
        self.0.cache.update_gauges();
        self.0.planner.update_gauges();
        self.0.metrics.render()
    }

    /// An endpoint with no plan yet. The planner must adopt it.
    pub(crate) fn declare(&self, definition: Definition) -> Endpoint {
        Endpoint::new(definition, self.0.cache.clone(), &self.0.metrics)
    }

    /// False once an actor or task has died, which only a restart mends.
    pub(crate) fn is_alive(&self) -> bool {
        let Parts { cache, tasks, .. } = &*self.0;
        cache.redis.is_alive() && cache.feed.is_alive() && !tasks.iter().any(JoinHandle::is_finished)
    }
}

impl Parts {
    fn start(settings: &Settings) -> anyhow::Result<Self> {
        let metrics = Arc::new(Metrics::new());
        let database = Arc::new(Database::new(settings, metrics.clone())?);
        let connector = match given(&settings.feed_url) {
            Some(url) => Arc::new(Connector::new("LARDER_FEED_URL", Some(url))?),
            None => database.connector.clone(),
        };
        let redis = Redis::start(settings, &metrics)?;
        let feed = Arc::new(Feed::start(connector.clone(), database.clone(), metrics.clone()));
        let cache = Arc::new(Cache::new(settings, database, feed.clone(), redis, metrics.clone()));
        let planner = Arc::new(Planner::new(cache.clone(), metrics.clone()));
        let tasks = [
            actix::spawn(changes::keep_up(connector, feed, metrics.clone())),
            actix::spawn(planner.clone().follow_schema()),
        ];
        Ok(Self { cache, planner, metrics, tasks })
    }
}

async fn settle(is_settled: impl Fn() -> bool) {
    let deadline = Moment::now() + SETTLING;
    while !is_settled() && Moment::now() < deadline {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}
