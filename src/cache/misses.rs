//! Counts one route's misses by their cause.

use prometheus::IntCounter;

use crate::changes::Changed;
use crate::metrics::Metrics;

pub struct Misses {
    absent: IntCounter,
    expired: IntCounter,
    /// By the table's id in the log.
    changed: Vec<(i32, IntCounter)>,
}

impl Misses {
    pub fn new<'a>(metrics: &Metrics, route: &str, tables: impl Iterator<Item = (i32, &'a str)>) -> Self {
        let counter = |cause: &str, table: &str| metrics.misses.with_label_values(&[route, cause, table]);
        let changed = tables.map(|(id, name)| (id, counter("changed", name))).collect();
        Self { absent: counter("absent", ""), expired: counter("expired", ""), changed }
    }

    /// `copy` is there if a tier had an entry, and says what changed it, if anything did.
    pub(super) fn count(&self, copy: Option<Option<Changed>>) {
        let by_table =
            |id: i32| self.changed.iter().find(|(table, _)| *table == id).map(|(_, counter)| counter);
        match copy {
            None => &self.absent,
            Some(Some(Changed::Table(id))) => by_table(id).unwrap_or(&self.expired),
            Some(_) => &self.expired,
        }
        .inc();
    }
}
