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
use crate::cache::{ErrorKind, Load, Loaded, Source, SourceError};
use crate::changes::Dependency;
use crate::clock::Moment;
use crate::postgres::{Connection, Failure, Text};

/// What a load does once it has a connection.
pub trait Work: 'static {
    async fn run(&self, plan: &Plan, connection: &Connection) -> Result<Output, Failure>;

    /// Those of the plan's statement.
    fn values(&self) -> &[Text];

    fn claims(&self) -> Option<&str> {
        None
    }
}

/// A route file's work: its statement, with one request's values and claims.
struct RunStatement(Vec<Text>, Option<Arc<str>>);

impl Work for RunStatement {
    async fn run(&self, plan: &Plan, connection: &Connection) -> Result<Output, Failure> {
        // After DDL it may run code that it did not run when it was inspected.
        let is_contained = plan.inspection.is_contained && plan.schema.holds();
        let locals = plan.locals(self.claims())?;
        match (plan.statement.run(connection, &self.0, is_contained, locals).await, &plan.halves) {
            // It may be only the tags that failed: on a value that the statement never came to use, or after DDL.
            (Err(Failure::Rejected(error)), Some([without_tags, _]))
                if plan.inspection.derived.can_fail || error.code().code().starts_with("42") =>
            {
                Box::pin(without_tags.run(connection, &self.0, is_contained, locals)).await
            }
            (result, _) => result,
        }
    }

    fn values(&self) -> &[Text] {
        &self.0
    }

    fn claims(&self) -> Option<&str> {
        self.1.as_deref()
    }
}

struct PostgresSource<W> {
    endpoint: Endpoint,
    plan: Arc<Plan>,
    work: W,
}

impl Endpoint {
    pub(super) fn source(&self, plan: &Arc<Plan>, work: impl Work) -> Rc<dyn Source> {
        Rc::new(PostgresSource { endpoint: self.clone(), plan: plan.clone(), work })
    }

    pub(crate) fn statement_source(&self, input: &Input<'_>) -> Rc<dyn Source> {
        self.source(input.plan, RunStatement(input.values.to_vec(), input.claims.cloned()))
    }
}

impl<W: Work> Source for PostgresSource<W> {
    fn load<'a>(&'a self, load: Load<'a>) -> LocalBoxFuture<'a, Result<Loaded, SourceError>> {
        let (state, plan) = (&*self.endpoint.0, &*self.plan);
        let query = async move |connection: &Connection| {
            (load.starting)();
            state.meter.queries.inc_by((!load.is_audit).into());
            let Output { json, dependencies, server } = self.work.run(plan, connection).await?;
            let may_be_kept = server.as_ref() == Some(&plan.epoch.server);
            if server.is_some() && !may_be_kept {
                state.feed.report_other_server(&plan.epoch);
            }
            // While the connection is held, so that admission also bounds the bodies that wait for compression.
            Ok(Loaded { body: Body::ready(json, load.encoding).await, dependencies, may_be_kept })
        };
        Box::pin(
            async move { state.database.run(&state.queue, load.asked, query).await.map_err(to_source_error) },
        )
    }

    fn expected_dependencies(&self) -> LocalBoxFuture<'_, Option<Arc<[Dependency]>>> {
        Box::pin(async {
            let (state, [_, only_tags]) = (&*self.endpoint.0, self.plan.halves.as_ref()?);
            let locals = self.plan.locals(self.work.claims()).ok()?;
            let query = async |connection: &Connection| {
                only_tags.run(connection, self.work.values(), false, locals).await
            };
            Some(state.database.run(&state.queue, Moment::now(), query).await.ok()?.dependencies)
        })
    }

    fn has_room(&self) -> bool {
        self.endpoint.0.database.has_room(&self.endpoint.0.queue)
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
