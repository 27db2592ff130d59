//! What the status page shows.

mod history;
mod troubles;

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use prometheus::IntCounterVec;
use prometheus::core::Collector;
use serde::Serialize;

pub use self::history::History;
use self::history::{OUTCOMES, Past, Totals};
use self::troubles::{Facts, Trouble, troubles};
use super::Service;
use crate::clock::Moment;
use crate::endpoint::Health;
use crate::engine::Engine;
use crate::redis::ShardStatus;
use crate::routes::Route;

type Counts = BTreeMap<String, u64>;

#[derive(Serialize)]
pub struct Report {
    version: &'static str,
    now: Moment,
    started: Moment,
    unready: Option<&'static str>,
    troubles: Vec<Trouble>,
    past_troubles: VecDeque<Past>,
    feed_lag_seconds: f64,
    redis_loss_load_ratio: f64,
    /// Empty when no Redis is configured.
    shards: Vec<ShardStatus>,
    routes: Vec<RouteReport>,
    /// Milliseconds before `now`, and the requests until then by outcome.
    history: Vec<(u128, Totals)>,
}

#[derive(Serialize)]
struct RouteReport {
    method: String,
    path: String,
    caching: String,
    dependencies: Vec<String>,
    /// By cache outcome, or by `error` for a 5xx.
    requests: Counts,
    /// By the table whose change caused them.
    misses: Counts,
}

impl Service {
    /// Runs for ever, so that the page has a past whenever it is opened.
    pub(super) async fn keep_history(&self) {
        loop {
            let mut totals = Totals::default();
            each_count(&self.engine.metrics.requests, ["status", "cache"], |[status, cache], count| {
                let index = OUTCOMES.iter().position(|&it| it == outcome(status, cache));
                index.into_iter().for_each(|index| totals[index] += count);
            });
            self.history.lock().sample(Moment::now(), totals);
            self.troubles();
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    fn troubles(&self) -> Vec<Trouble> {
        let (Engine { feed, redis, .. }, table) = (&self.engine, self.table.load_full());
        let routes = table.iter().flat_map(|table| &table.routes).flat_map(|route| {
            route
                .endpoints
                .iter()
                .map(|it| (format!("{} {}", route.file.method, route.file.path), it.health()))
        });
        let others = Health { failing: self.unmatched.failures.current(), ..Health::default() };
        let facts = Facts {
            is_draining: self.is_draining.load(Relaxed),
            is_alive: self.engine.is_alive(),
            postgres: self.has_lost_postgres().then(|| (feed.lag(), feed.failure.lock().clone())),
            shards: redis.status(),
            discovery_error: redis.discovery_error(),
            redis_loss: self.engine.redis_loss(),
            refused_reload: self.refused_reload.lock().clone(),
            routes: routes.chain([("requests with no route".into(), others)]).collect(),
        };
        self.history.lock().update(Moment::now(), troubles(&facts, Moment::now()))
    }

    pub(super) fn report(&self) -> Report {
        let Engine { metrics, feed, redis, .. } = &self.engine;
        let (mut requests, mut misses) = (BTreeMap::<_, Counts>::new(), BTreeMap::<_, Counts>::new());
        each_count(
            &metrics.requests,
            ["method", "route", "status", "cache"],
            |[method, route, status, cache], count| {
                let counts = requests.entry((method.replace("HEAD", "GET"), route.to_owned())).or_default();
                *counts.entry(outcome(status, cache).into()).or_default() += count;
            },
        );
        each_count(&metrics.misses, ["route", "table"], |[route, table], count| {
            if count > 0 && !table.is_empty() {
                misses.entry(("GET".to_owned(), route.to_owned())).or_default().insert(table.into(), count);
            }
        });
        let table = self.table.load_full();
        let routes = table.iter().flat_map(|table| &table.routes).map(|route| {
            let name = (route.file.method.to_string(), route.file.path.clone());
            let [requests, misses] =
                [&mut requests, &mut misses].map(|all| all.remove(&name).unwrap_or_default());
            let dependencies = route.endpoint(false).dependencies();
            RouteReport {
                method: name.0,
                path: name.1,
                caching: caching(route),
                dependencies,
                requests,
                misses,
            }
        });
        let (routes, troubles) = (routes.collect(), self.troubles());
        let history = self.history.lock();
        Report {
            version: env!("CARGO_PKG_VERSION"),
            now: Moment::now(),
            started: Moment(0),
            unready: self.why_unready(),
            troubles,
            past_troubles: history.past.clone(),
            feed_lag_seconds: feed.lag().as_secs_f64(),
            redis_loss_load_ratio: self.engine.redis_loss().load,
            shards: redis.status(),
            routes,
            history: history.samples.iter().map(|(at, totals)| (at.elapsed().as_millis(), *totals)).collect(),
        }
    }
}

fn caching(route: &Route) -> String {
    match [false, true].map(|has_caller| route.endpoint(has_caller).health().caching) {
        [anonymous, caller] if anonymous != caller => {
            format!("with no token, {anonymous}; with one, {caller}")
        }
        [both, _] => both,
    }
}

fn outcome<'a>(status: &str, cache: &'a str) -> &'a str {
    if status.starts_with('5') { "error" } else { cache }
}

/// Gives each series' values of these labels, and its count.
fn each_count<const N: usize>(
    counters: &IntCounterVec,
    names: [&str; N],
    mut take: impl FnMut([&str; N], u64),
) {
    for series in counters.collect().iter().flat_map(|family| family.get_metric()) {
        let label =
            |name| series.get_label().iter().find(|pair| pair.name() == name).map_or("", |pair| pair.value());
        take(names.map(label), series.get_counter().get_value() as u64);
    }
}
