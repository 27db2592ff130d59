//! Postgres as a source for the cache.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;

use super::answer::Input;
use super::plan::Plan;
use super::state::Endpoint;
use super::statement::Output;
use crate::body::Body;
use crate::cache::{Basis, ErrorKind, Load, Loaded, Reuse, Source, SourceError};
use crate::changes::Dependency;
use crate::clock::Moment;
use crate::postgres::{Connection, Failure, Text};

/// A route's statement, with one request's values and claims.
struct StatementSource {
    endpoint: Endpoint,
    plan: Arc<Plan>,
    values: Vec<Text>,
    claims: Option<Arc<str>>,
}

impl Endpoint {
    pub(crate) fn statement_source(&self, input: &Input<'_>) -> Rc<dyn Source> {
        let (plan, values, claims) = (input.plan.clone(), input.values.to_vec(), input.claims.cloned());
        Rc::new(StatementSource { endpoint: self.clone(), plan, values, claims })
    }

    /// Runs `work` on a connection, once the load has been admitted.
    pub(super) async fn load_with<T>(
        &self,
        plan: &Plan,
        load: Load<'_>,
        work: impl AsyncFn(&Connection) -> Result<(Output, T), Failure>,
    ) -> Result<(Loaded, T), SourceError> {
        let state = &*self.0;
        let query = async |connection: &Connection| {
            (load.starting)();
            let began = Moment::now();
            state.meter.queries.inc_by((!load.is_audit).into());
            let (Output { json, dependencies, server }, more) = work(connection).await?;
            let is_followed = server.as_ref() == Some(&plan.epoch.server);
            if server.is_some() && !is_followed {
                state.feed.report_other_server(&plan.epoch);
            }
            let basis = Basis {
                dependencies,
                checks: Vec::new(),
                reuse: if is_followed { Reuse::Kept } else { Reuse::Shared },
            };
            // While the connection is held, so that admission also bounds the bodies that wait for compression.
            let body = Body::ready(json, load.encoding).await;
            Ok((Loaded { body, basis, cost: began.elapsed() }, more))
        };
        state.database.run(&state.queue, load.asked, query).await.map_err(to_source_error)
    }

    pub(super) fn has_room(&self) -> bool {
        self.0.database.has_room(&self.0.queue)
    }
}

impl StatementSource {
    async fn run(&self, connection: &Connection) -> Result<Output, Failure> {
        let (plan, values) = (&*self.plan, &self.values);
        let is_contained = plan.is_contained();
        let locals = plan.locals(self.claims.as_deref())?;
        match (plan.statement.run(connection, values, is_contained, locals).await, &plan.halves) {
            // It may be only the tags that failed: on a value that the statement never came to use, or after DDL.
            (Err(Failure::Rejected(error)), Some([without_tags, _]))
                if plan.inspection.derived.can_fail || error.code().code().starts_with("42") =>
            {
                Box::pin(without_tags.run(connection, values, is_contained, locals)).await
            }
            (result, _) => result,
        }
    }
}

impl Source for StatementSource {
    fn load<'a>(&'a self, load: Load<'a>) -> LocalBoxFuture<'a, Result<Loaded, SourceError>> {
        let work = async |connection: &Connection| Ok((self.run(connection).await?, ()));
        Box::pin(async move { Ok(self.endpoint.load_with(&self.plan, load, work).await?.0) })
    }

    fn expected_dependencies(&self) -> LocalBoxFuture<'_, Option<Arc<[Dependency]>>> {
        Box::pin(async {
            let (state, [_, only_tags]) = (&*self.endpoint.0, self.plan.halves.as_ref()?);
            let locals = self.plan.locals(self.claims.as_deref()).ok()?;
            let query =
                async |connection: &Connection| only_tags.run(connection, &self.values, false, locals).await;
            Some(state.database.run(&state.queue, Moment::now(), query).await.ok()?.dependencies)
        })
    }

    fn has_room(&self) -> bool {
        self.endpoint.has_room()
    }

    fn timeout(&self) -> Duration {
        self.endpoint.0.database.timeout
    }
}

fn to_source_error(failure: Failure) -> SourceError {
    let kind = match failure {
        Failure::Shed => ErrorKind::Overloaded,
        Failure::Unavailable(_) => ErrorKind::Unreachable,
        Failure::Timeout => ErrorKind::Timeout,
        _ => ErrorKind::Failed,
    };
    SourceError { kind, cause: Some(Arc::new(failure)) }
}

pub fn to_failure(error: SourceError) -> Failure {
    match error.cause.as_deref().and_then(|cause| cause.downcast_ref::<Failure>()) {
        Some(failure) => failure.clone(),
        None if error.kind == ErrorKind::Timeout => Failure::Timeout,
        None => Failure::Internal("the load did not finish".into()),
    }
}
