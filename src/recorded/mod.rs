//! From the statements that a loader or an app ran to what its answer depends on. They are never run again.

mod fold;
mod judge;
mod kind;
mod shapes;
mod tags;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

pub use self::judge::{Circumstances, Objection};
pub use self::shapes::{Shape, Shapes};
use self::{fold::fold, judge::objection, kind::Kind, kind::kind};
use crate::cache::{Basis, Reuse};
use crate::changes::Epoch;
use crate::clock::Moment;
use crate::postgres::{Run, Value, lexer};

const MOST_SHAPES: usize = 200;
const LONGEST_SHAPE: usize = 64 << 10;
/// How long an answer waits for its new shapes to be inspected.
const PATIENCE: Duration = Duration::from_secs(1);

/// What was found out about one answer.
#[derive(Default)]
pub struct Finding {
    pub basis: Basis,
    /// The strongest.
    pub objection: Option<Objection>,
    pub shapes: Vec<Arc<Shape>>,
}

impl From<Objection> for Finding {
    fn from(objection: Objection) -> Self {
        let basis = Basis { reuse: objection.reuse, ..Basis::default() };
        Self { basis, objection: Some(objection), shapes: Vec::new() }
    }
}

/// A shape, with the values of each of its runs.
type Uses = Vec<(Arc<Shape>, HashSet<Vec<Value>>)>;

impl Shapes {
    pub async fn examine(
        &self,
        runs: &[Run],
        epoch: &Arc<Epoch>,
        circumstances: Circumstances<'_>,
    ) -> Finding {
        let slow = Objection::new(Reuse::Never, "its statements are still being inspected");
        let uses = match (Moment::now() + PATIENCE).limit(self.uses(runs, epoch)).await.unwrap_or(Err(slow)) {
            Ok(uses) => uses,
            Err(objection) => return objection.into(),
        };
        let objections = uses.iter().filter_map(|(shape, _)| objection(shape, circumstances));
        let objection = objections.reduce(|a, b| if b.reuse > a.reuse { b } else { a });
        let mut basis =
            Basis { reuse: objection.as_ref().map_or(Reuse::Kept, |it| it.reuse), ..Basis::default() };
        if basis.reuse.may_be_kept() {
            basis.dependencies = self.dependencies(&uses).await;
            basis.checks = uses.iter().map(|(shape, _)| shape.check.clone()).collect();
            basis.checks.sort_unstable_by_key(|check| check.id);
            basis.checks.dedup_by_key(|check| check.id);
        }
        Finding { basis, objection, shapes: uses.into_iter().map(|(shape, _)| shape).collect() }
    }

    async fn uses(&self, runs: &[Run], epoch: &Arc<Epoch>) -> Result<Uses, Objection> {
        let mut uses = Uses::new();
        let mut pending: Vec<&Run> = runs.iter().collect();
        // A statement that Postgres refuses with its literals as parameters is tried without.
        for lifts_literals in [true, false] {
            let mut by_form = HashMap::<_, (Vec<&Run>, HashSet<_>)>::new();
            for alike in std::mem::take(&mut pending).chunk_by(|a, b| Arc::ptr_eq(&a.sql, &b.sql)) {
                let tokens: Vec<_> = lexer::code(&alike[0].sql).collect();
                for statement in tokens.split(|token| token.is(&[";"])) {
                    match kind(statement) {
                        Kind::Harmless => continue,
                        Kind::Write => return Err(Objection::never("it writes")),
                        Kind::Unknown => {
                            return Err(Objection::never("it runs a statement that is not a query"));
                        }
                        Kind::Query => {}
                    }
                    let folded = fold(statement, alike[0], lifts_literals);
                    let values =
                        alike.iter().map(|run| folded.values(&run.values)).collect::<Option<Vec<_>>>();
                    let values =
                        values.ok_or_else(|| Objection::never("a statement lacks some of its values"))?;
                    let (runs, known) = by_form.entry(folded.form).or_default();
                    runs.extend(alike);
                    known.extend(values);
                }
            }
            if by_form.len() > MOST_SHAPES || by_form.keys().any(|form| form.sql.len() > LONGEST_SHAPE) {
                return Err(Objection::never("it has over 200 kinds of statement, or one of over 64 KiB"));
            }
            let found = by_form.keys().map(|form| self.find(form, epoch)).collect::<Option<Vec<_>>>();
            let found = found
                .ok_or_else(|| Objection::never("too many new statements are waiting to be inspected"))?;
            for (learning, (runs, values)) in found.iter().zip(by_form.into_values()) {
                match learning.result.wait().await {
                    Ok(shape) => uses.push((shape.clone(), values)),
                    Err(_) if lifts_literals => pending.extend(runs),
                    Err(reason) => return Err(Objection::never(reason)),
                }
            }
        }
        Ok(uses)
    }
}
