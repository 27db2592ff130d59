//! One endpoint's request metrics.

use std::sync::{Arc, OnceLock};

use actix_web::HttpResponse;
use actix_web::http::{Method, StatusCode};
use prometheus::{Histogram, IntCounter};

use super::definition::Definition;
use super::failures::Failures;
use crate::cache::Outcome;
use crate::clock::Moment;
use crate::metrics::Metrics;

const CACHE_LABELS: [&str; 5] = ["hit", "miss", "bypass", "stale", "none"];
const NONE: usize = 4;

pub struct Meter {
    pub queries: IntCounter,
    pub failures: Failures,
    route: String,
    method: Method,
    /// The statuses that nearly all requests get. Their series are looked up only once.
    usual: [StatusCode; 2],
    requests: [[OnceLock<IntCounter>; 5]; 2],
    seconds: [OnceLock<Histogram>; 5],
    metrics: Arc<Metrics>,
}

impl Meter {
    pub fn new(route: &str, method: Method, status: StatusCode, metrics: &Arc<Metrics>) -> Self {
        Self {
            queries: metrics.queries.with_label_values(&[route]),
            failures: Failures::default(),
            route: route.to_owned(),
            method,
            usual: [status, StatusCode::NOT_MODIFIED],
            requests: Default::default(),
            seconds: Default::default(),
            metrics: metrics.clone(),
        }
    }

    /// Creates the series that alerts need at zero, so that the first request shows as an increase.
    pub(super) fn for_endpoint(definition: &Definition, metrics: &Arc<Metrics>) -> Self {
        let status = definition.policy.status.unwrap_or(StatusCode::OK);
        let meter = Self::new(&definition.pattern, definition.method.clone(), status, metrics);
        for label in if definition.wants_cache() { 0..NONE } else { NONE..NONE + 1 } {
            meter.counter(&meter.method, status, label);
        }
        for status in
            [StatusCode::INTERNAL_SERVER_ERROR, StatusCode::SERVICE_UNAVAILABLE, StatusCode::GATEWAY_TIMEOUT]
        {
            meter.counter(&meter.method, status, NONE);
        }
        meter
    }

    pub fn record(
        &self,
        method: &Method,
        response: &HttpResponse,
        outcome: Option<Outcome>,
        arrived: Moment,
    ) {
        self.failures.note(response, arrived);
        let status = response.status();
        let label = match outcome {
            Some(Outcome::Hit(_)) => 0,
            Some(Outcome::Miss) => 1,
            Some(Outcome::Bypass(_)) => 2,
            Some(Outcome::Stale) => 3,
            None => NONE,
        };
        match self.usual.iter().position(|&usual| usual == status).filter(|_| *method == self.method) {
            Some(index) => {
                self.requests[index][label].get_or_init(|| self.counter(method, status, label)).inc()
            }
            None => self.counter(method, status, label).inc(),
        }
        let seconds =
            || self.metrics.request_seconds.with_label_values(&[self.route.as_str(), CACHE_LABELS[label]]);
        self.seconds[label].get_or_init(seconds).observe(arrived.elapsed().as_secs_f64());
    }

    fn counter(&self, method: &Method, status: StatusCode, label: usize) -> IntCounter {
        // Clients must not be able to invent series.
        let known = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"].contains(&method.as_str());
        let method = if known { method.as_str() } else { "OTHER" };
        self.metrics.requests.with_label_values(&[
            self.route.as_str(),
            method,
            status.as_str(),
            CACHE_LABELS[label],
        ])
    }
}
