//! Counts one route's misses by their cause.

use prometheus::{IntCounter, IntCounterVec};

use crate::changes::{Changed, Epoch};
use crate::metrics::Metrics;

pub struct Misses {
    absent: IntCounter,
    expired: IntCounter,
    route: String,
    all: IntCounterVec,
}

impl Misses {
    pub fn new(metrics: &Metrics, route: &str) -> Self {
        let [absent, expired] =
            ["absent", "expired"].map(|cause| metrics.misses.with_label_values(&[route, cause, ""]));
        Self { absent, expired, route: route.to_owned(), all: metrics.misses.clone() }
    }

    /// Asking for it creates the series at zero, so that its first miss shows as an increase.
    pub fn by_table(&self, table: &str) -> IntCounter {
        self.all.with_label_values(&[&*self.route, "changed", table])
    }

    /// `copy` is there if a tier had an entry, and says what changed it, if anything did.
    pub(super) fn count(&self, copy: Option<Option<Changed>>, epoch: &Epoch) {
        match copy {
            None => self.absent.inc(),
            Some(Some(Changed::Table(id))) if let Some(table) = epoch.table_name(id) => {
                self.by_table(&table).inc()
            }
            Some(_) => self.expired.inc(),
        }
    }
}
