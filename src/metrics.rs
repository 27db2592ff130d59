//! Every Prometheus metric, by name. Hot paths keep the handles that they need.

use prometheus::core::Collector;
use prometheus::{
    Counter, Gauge, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec,
    Opts, Registry, TextEncoder,
};

const SECONDS: [f64; 14] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0];

pub struct Metrics {
    registry: Registry,

    pub requests: IntCounterVec,
    pub request_seconds: HistogramVec,

    pub memory_hits: IntCounter,
    pub redis_hits: IntCounter,
    pub redis_saved_seconds: Counter,
    pub redis_loss_load: Gauge,
    pub misses: IntCounterVec,
    pub audits: IntCounter,
    pub mismatches: IntCounter,
    pub memory_bytes: IntGauge,
    pub memory_limit_bytes: IntGauge,
    pub memory_entries: IntGauge,

    pub cache_errors: IntCounterVec,
    pub breaker_state: IntGaugeVec,
    pub breaker_transitions: IntCounterVec,
    pub shard_up: IntGaugeVec,
    pub redis_seconds: HistogramVec,

    pub queries: IntCounterVec,
    pub query_seconds: Histogram,
    pub db_errors: IntCounterVec,
    pub pool_size: IntGauge,
    pub pool_connections: IntGaugeVec,
    pub pool_waiting: IntGauge,
    pub pool_wait_seconds: Histogram,
    pub shed: IntCounterVec,

    pub upstream_requests: IntCounterVec,
    pub upstream_seconds: HistogramVec,

    pub feed_lag: Gauge,
    pub feed_polls: IntCounter,
    pub feed_errors: IntCounter,
    pub log_bytes: IntGauge,
    pub routes_missing_triggers: IntGauge,
    pub table_missing_trigger: IntGaugeVec,
}

impl Metrics {
    pub fn new() -> Self {
        let registry = Registry::new();
        #[cfg(target_os = "linux")]
        registry
            .register(Box::new(prometheus::process_collector::ProcessCollector::for_self()))
            .expect("the registry is empty");

        let counter = |name: &str, help: &str| add(&registry, IntCounter::new(name, help));
        let gauge = |name: &str, help: &str| add(&registry, IntGauge::new(name, help));
        let counters = |name: &str, labels: &[&str], help: &str| {
            add(&registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let gauges = |name: &str, labels: &[&str], help: &str| {
            add(&registry, IntGaugeVec::new(Opts::new(name, help), labels))
        };
        let timers = |name: &str, labels: &[&str], help: &str| {
            add(&registry, HistogramVec::new(HistogramOpts::new(name, help).buckets(SECONDS.into()), labels))
        };
        let timer = |name: &str, help: &str| timers(name, &[], help).with_label_values::<&str>(&[]);

        gauges("larder_build_info", &["version"], "Always 1.")
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .set(1);
        let hits = counters("larder_cache_hits_total", &["tier"], "Hits, by the tier that answered.");

        Self {
            requests: counters(
                "larder_http_requests_total",
                &["route", "method", "status", "cache"],
                "Requests answered.",
            ),
            request_seconds: timers(
                "larder_http_request_duration_seconds",
                &["route", "cache"],
                "Time from a request's arrival until its answer is ready.",
            ),
            memory_hits: hits.with_label_values(&["memory"]),
            redis_hits: hits.with_label_values(&["redis"]),
            redis_saved_seconds: add(
                &registry,
                Counter::new(
                    "larder_redis_saved_seconds_total",
                    "Time that the queries took whose answers only Redis had.",
                ),
            ),
            redis_loss_load: add(
                &registry,
                Gauge::new(
                    "larder_redis_loss_load_ratio",
                    "The share of the pool that would be busy if Redis failed now.",
                ),
            ),
            misses: counters(
                "larder_cache_misses_total",
                &["route", "cause", "table"],
                "Reads that found no fresh entry: none, an expired one, or one that a write to this table changed.",
            ),
            audits: counter("larder_cache_audits_total", "Hits that were compared with Postgres."),
            mismatches: counter("larder_cache_mismatches_total", "Audited hits that were wrong."),
            memory_bytes: gauge("larder_memory_bytes", "Size of the memory tier."),
            memory_limit_bytes: gauge("larder_memory_limit_bytes", "LARDER_MEMORY_MB, in bytes."),
            memory_entries: gauge("larder_memory_entries", "Entries in the memory tier."),
            cache_errors: counters(
                "larder_cache_errors_total",
                &["op", "kind"],
                "Failed Redis calls, probes included.",
            ),
            breaker_state: gauges(
                "larder_cache_breaker_state",
                &["state"],
                "1 for the breaker's state. With several shards, that of the worst.",
            ),
            breaker_transitions: counters(
                "larder_cache_breaker_transitions_total",
                &["to"],
                "Changes of a breaker's state.",
            ),
            shard_up: gauges(
                "larder_cache_shard_up",
                &["shard"],
                "1 while this Redis server's breaker is closed.",
            ),
            redis_seconds: timers(
                "larder_redis_duration_seconds",
                &["op"],
                "Time of successful Redis calls.",
            ),
            queries: counters("larder_db_queries_total", &["route"], "Route queries sent to Postgres."),
            query_seconds: timer("larder_db_query_duration_seconds", "Time that a query held a connection."),
            db_errors: counters("larder_db_errors_total", &["kind"], "Queries that failed."),
            pool_size: gauge("larder_db_pool_size", "LARDER_DB_POOL."),
            pool_connections: gauges(
                "larder_db_pool_connections",
                &["state"],
                "Open connections, busy or idle.",
            ),
            pool_waiting: gauge("larder_db_pool_waiting", "Queries that wait for a connection."),
            pool_wait_seconds: timer(
                "larder_db_pool_wait_seconds",
                "Time that a query waited for a connection.",
            ),
            shed: counters(
                "larder_shed_requests_total",
                &["kind"],
                "Work refused with 503 because of overload.",
            ),
            upstream_requests: counters(
                "larder_upstream_requests_total",
                &["kind", "result"],
                "Requests to the app: loads for the cache, and those that passed through.",
            ),
            upstream_seconds: timers(
                "larder_upstream_duration_seconds",
                &["kind"],
                "Time until the app's answer was ready.",
            ),
            feed_lag: add(
                &registry,
                Gauge::new(
                    "larder_feed_lag_seconds",
                    "Age of the last poll of the change log that succeeded.",
                ),
            ),
            feed_polls: counter("larder_feed_polls_total", "Polls of the change log."),
            feed_errors: counter("larder_feed_errors_total", "Polls of the change log that failed."),
            log_bytes: gauge(
                "larder_change_log_bytes",
                "Size of the change log in Postgres, with its index.",
            ),
            routes_missing_triggers: gauge(
                "larder_routes_missing_triggers",
                "Routes that should be cached and whose changes are not being logged.",
            ),
            table_missing_trigger: gauges(
                "larder_table_missing_trigger",
                &["table"],
                "1 for each table whose changes a route needs and that are not being logged.",
            ),
            registry,
        }
    }

    /// The Prometheus text format.
    pub fn render(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).expect("gathered metrics are valid")
    }
}

fn add<C: Collector + Clone + 'static>(registry: &Registry, collector: prometheus::Result<C>) -> C {
    let collector = collector.expect("metric names are valid");
    registry.register(Box::new(collector.clone())).expect("metric names are unique");
    collector
}
