//! For an endpoint whose statements are known only after they have run.

use std::collections::BTreeSet;
use std::sync::Arc;

use tracing::warn;

use super::plan::Plan;
use super::state::Endpoint;
use crate::cache::{Basis, Reuse};
use crate::clock::Moment;
use crate::postgres::Run;
use crate::recorded::{Circumstances, Finding, Objection, Shape};

/// The log tells of an endpoint's trouble no more often than this.
const PAUSE: std::time::Duration = std::time::Duration::from_secs(60);

#[derive(Default)]
pub struct LastAnswer {
    pub objection: Option<Objection>,
    shapes: Vec<Arc<Shape>>,
    told: Option<(String, Moment)>,
}

impl LastAnswer {
    pub fn caching(&self) -> String {
        match &self.objection {
            None => "cached".into(),
            Some(Objection { reuse: Reuse::Timed, reason, .. }) => format!("cached by time, as {reason}"),
            Some(Objection { reason, .. }) => format!("the last answer was not kept: {reason}"),
        }
    }

    pub fn dependencies(&self) -> Vec<String> {
        let reads = self.shapes.iter().flat_map(|shape| &shape.inspection.derived.reads);
        Vec::from_iter(reads.map(|read| read.describe()).collect::<BTreeSet<_>>())
    }
}

impl Endpoint {
    /// What an answer depends on that came from these runs, which began after the position `stamp`.
    pub(crate) async fn examine(&self, plan: &Plan, runs: &[Run], role: Option<&str>, stamp: i64) -> Finding {
        let circumstances = Circumstances { role, stamp, allows_age: self.0.definition.policy.allows_age() };
        self.0.shapes.examine(runs, &plan.epoch, circumstances).await
    }

    /// Remembers the finding for the status page, and logs what is news.
    pub(crate) fn note(&self, Finding { basis, objection, shapes }: Finding) -> Basis {
        let mut last = self.0.last_answer.lock();
        let is_lasting = |it: &&Objection| it.reuse == Reuse::Never || it.unlogged.is_some();
        if let Some(Objection { reason, .. }) = objection.as_ref().filter(is_lasting)
            && last
                .told
                .as_ref()
                .is_none_or(|(told, at)| at.elapsed() > if told == reason { PAUSE } else { PAUSE / 600 })
        {
            warn!(route = self.0.definition.pattern, reason, "an answer was not kept");
            last.told = Some((reason.clone(), Moment::now()));
        }
        (last.objection, last.shapes) = (objection, shapes);
        basis
    }
}
