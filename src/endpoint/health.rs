//! How an endpoint is doing, for the status page and the alerts.

use std::sync::atomic::Ordering::SeqCst;

use super::caching::Caching;
use super::failures::Streak;
use super::state::Endpoint;

#[derive(Default)]
pub struct Health {
    /// How it is cached at present, in words.
    pub caching: String,
    /// Why it cannot work, whether or not anyone has called it.
    pub broken: Option<String>,
    /// Whether it has lost a cache that it should have.
    pub is_degraded: bool,
    pub failing: Option<Streak>,
}

impl Endpoint {
    pub(crate) fn health(&self) -> Health {
        let (state, plan) = (&*self.0, self.plan());
        let Some(plan) = &*plan else { return Health::default() };
        let broken = plan.refusal.clone().or_else(|| state.misfit.lock().clone());
        let caching = match &broken {
            Some(reason) => format!("not cached: {reason}"),
            None if state.trust.is_lost() => {
                "not cached: the audit found a wrong answer; correct the route, and reload it".into()
            }
            None if plan.is_outdated() => "being read again after a change of the schema".into(),
            None if plan.caching.is_cached() && state.definition.declaration.sql.is_none() => {
                state.last_answer.lock().caching()
            }
            None => plan.caching.explain(&state.definition),
        };
        let is_degraded = state.trust.is_lost() || self.lacks_a_trigger() && !plan.is_outdated();
        Health { caching, broken, is_degraded, failing: state.meter.failures.current() }
    }

    /// What its answers depend on, as `check` prints it.
    pub(crate) fn dependencies(&self) -> Vec<String> {
        match &*self.plan() {
            Some(_) if self.0.definition.declaration.sql.is_none() => {
                self.0.last_answer.lock().dependencies()
            }
            Some(plan) if plan.caching.is_possible() => {
                plan.inspection.derived.reads.iter().map(|read| read.describe()).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Whether it should be cached, and its changes are not being logged.
    pub(super) fn lacks_a_trigger(&self) -> bool {
        self.plan().as_ref().is_some_and(|plan| match plan.caching {
            Caching::Unlogged(_) => true,
            Caching::Cached { .. } => plan.is_outdated() || self.reported_unlogged_table().is_some(),
            Caching::Unwatchable { .. } => self.0.was_cached.load(SeqCst),
            Caching::Off => false,
        })
    }

    pub(super) fn reported_unlogged_table(&self) -> Option<String> {
        self.0.last_answer.lock().objection.as_ref()?.unlogged.clone()
    }
}
