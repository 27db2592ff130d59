//! What the status page shows.

use std::collections::BTreeMap;

use prometheus::core::Collector;
use prometheus::proto::Metric;
use serde::Serialize;

use super::Service;
use crate::engine::Engine;
use crate::redis::ShardStatus;

/// Requests by cache outcome, or by `error` for a 5xx.
type Counts = BTreeMap<String, u64>;

#[derive(Serialize)]
pub struct Report {
    version: &'static str,
    unready: Option<&'static str>,
    feed_lag_seconds: f64,
    /// Empty when no Redis is configured.
    shards: Vec<ShardStatus>,
    routes: Vec<RouteReport>,
}

#[derive(Serialize)]
struct RouteReport {
    method: String,
    path: String,
    caching: String,
    dependencies: Vec<String>,
    requests: Counts,
}

pub fn report(service: &Service) -> Report {
    let Engine { metrics, feed, redis, .. } = &service.engine;
    let mut counts = BTreeMap::<(String, String), Counts>::new();
    for series in metrics.requests.collect().iter().flat_map(|family| family.get_metric()) {
        let method = label(series, "method").replace("HEAD", "GET");
        let outcome = if label(series, "status").starts_with('5') {
            "error".to_owned()
        } else {
            label(series, "cache")
        };
        *counts.entry((method, label(series, "route"))).or_default().entry(outcome).or_default() +=
            series.get_counter().get_value() as u64;
    }
    let table = service.table.load_full();
    let routes = table.iter().flat_map(|table| &table.routes).map(|route| {
        let name = (route.file.method.to_string(), route.file.path.clone());
        let requests = counts.remove(&name).unwrap_or_default();
        let (caching, dependencies) = route.endpoint(false).describe_caching();
        RouteReport { method: name.0, path: name.1, caching, dependencies, requests }
    });
    Report {
        version: env!("CARGO_PKG_VERSION"),
        unready: service.why_unready(),
        feed_lag_seconds: feed.lag().as_secs_f64(),
        shards: redis.status(),
        routes: routes.collect(),
    }
}

fn label(series: &Metric, name: &str) -> String {
    series
        .get_label()
        .iter()
        .find(|pair| pair.name() == name)
        .map(|pair| pair.value().to_owned())
        .unwrap_or_default()
}
