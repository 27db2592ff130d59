//! Starts the actors, the pools and the cache of one process, and hands each the parts that it needs.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use actix::System;
use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::activity::Activity;
use crate::cache::Cache;
use crate::changes::{self, Feed};
use crate::clock::Moment;
use crate::endpoint::{Parts, Planner};
use crate::forecast::{Forecast, Loss};
use crate::metrics::Metrics;
use crate::postgres::{Connector, Database};
use crate::recorded::Shapes;
use crate::redis::Redis;
use crate::settings::{Settings, given};

/// How long starting waits for Redis's first probe, and installing for the new plans.
const SETTLING: Duration = Duration::from_secs(1);

/// The planner walks query trees on this thread, as deep as the main thread can.
const STACK: usize = 8 << 20;

pub struct Engine {
    pub planner: Arc<Planner>,
    pub database: Arc<Database>,
    pub feed: Arc<Feed>,
    pub redis: Arc<Redis>,
    pub metrics: Arc<Metrics>,
    cache: Arc<Cache>,
    forecast: Mutex<[Forecast; 2]>,
    tasks: [JoinHandle<()>; 3],
}

impl Engine {
    /// The actors run on a thread of their own until the process ends. It `has_loaders` if it serves the library.
    pub async fn start(settings: Settings, has_loaders: bool) -> Result<Self> {
        // rustls panics without a provider. An error here means that the program has chosen one.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let (sender, receiver) = oneshot::channel();
        let run = move || {
            let system = System::new();
            let engine = system.block_on(async { Self::assemble(&settings, has_loaders) });
            let has_started = engine.is_ok();
            if sender.send(engine).is_ok() && has_started {
                let _ = system.run();
            }
        };
        thread::Builder::new()
            .name("larder-actors".into())
            .stack_size(STACK)
            .spawn(run)
            .context("cannot start a thread")?;
        let engine = receiver.await.context("the actors did not start")??;
        // Otherwise the first requests would bypass a Redis that is perfectly well.
        settle(|| !engine.redis.is_starting()).await;
        Ok(engine)
    }

    fn assemble(settings: &Settings, has_loaders: bool) -> Result<Self> {
        let (metrics, activity) = (Arc::new(Metrics::new()), Arc::<Activity>::default());
        let database = Arc::new(Database::new(settings, has_loaders, metrics.clone())?);
        let connector = match given(&settings.feed_url) {
            Some(url) => Arc::new(Connector::new("LARDER_FEED_URL", Some(url))?),
            None => database.connector.clone(),
        };
        let redis = Arc::new(Redis::start(settings, activity.clone(), &metrics)?);
        let feed =
            changes::start_feed(connector.clone(), database.clone(), activity.clone(), metrics.clone());
        let cache = Arc::new(Cache::new(settings, feed.clone(), redis.clone(), activity, metrics.clone()));
        let (shapes, learning) = Shapes::new(database.clone(), feed.clone());
        let parts = Parts { cache: cache.clone(), database: database.clone(), feed: feed.clone(), shapes };
        let planner = Arc::new(Planner::new(parts, metrics.clone()));
        let tasks = [
            actix::spawn(changes::keep_up(connector, feed.clone(), metrics.clone())),
            actix::spawn(planner.clone().follow_schema()),
            actix::spawn(learning),
        ];
        let forecast = [Moment::now(); 2].map(Forecast::new).into();
        Ok(Self { planner, database, feed, redis, metrics, cache, forecast, tasks })
    }

    pub fn redis_loss(&self) -> Loss {
        let Metrics { query_seconds, redis_saved_seconds, pool_size, .. } = &*self.metrics;
        let ([held, saved], now, size) = (&mut *self.forecast.lock(), Moment::now(), pool_size.get() as f64);
        let saved = saved.connections(now, redis_saved_seconds.get()) / size;
        Loss { load: held.connections(now, query_seconds.get_sample_sum()) / size + saved, saved }
    }

    /// In the Prometheus text format.
    pub fn render_metrics(&self) -> String {
        self.cache.update_gauges();
        self.database.update_gauges();
        self.planner.update_gauges();
        self.metrics.feed_lag.set(self.feed.lag().as_secs_f64());
        self.metrics.redis_loss_load.set(self.redis_loss().load);
        self.metrics.render()
    }

    /// False once an actor or task has died, which only a restart mends.
    pub fn is_alive(&self) -> bool {
        self.redis.is_alive() && self.feed.is_alive() && !self.tasks.iter().any(JoinHandle::is_finished)
    }
}

pub async fn settle(is_settled: impl Fn() -> bool) {
    let deadline = Moment::now() + SETTLING;
    while !is_settled() && Moment::now() < deadline {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}
