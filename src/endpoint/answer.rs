//! From a request's values to its response.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::dev::RequestHead;
use actix_web::http::StatusCode;

use super::{Endpoint, Plan, Verdict};
use crate::cache::{Ask, Body, Bypass, Encoding, Outcome, Scope, Source, Tier};
use crate::clock::Moment;
use crate::http::{self, Parameter, Problem};
use crate::postgres::lexer::names_the_clock;
use crate::postgres::{Access, Connection, Failure, Text};

const SHARED_POLL_WAIT: Duration = Duration::from_millis(10);

/// One request, as far as the endpoint needs to know it.
pub struct Input<'a> {
    pub request: &'a RequestHead,
    pub arrived: Moment,
    /// The plan that `values` were made for.
    pub plan: &'a Arc<Plan>,
    /// Who is asking. A private answer is cached only when this is known.
    pub caller: Option<&'a str>,
    /// The statement's parameters, then anything else that the answer depends on.
    pub values: &'a [Text],
}

impl Endpoint {
    /// A hit in memory, which needs no future.
    pub(crate) fn answer_at_once(
        &self,
        input: &Input<'_>,
        source: impl FnOnce() -> Rc<dyn Source>,
    ) -> Option<HttpResponse> {
        let (scope, ask) = self.ask(input)?;
        let entry = self.0.cache.hit(scope, &ask, source)?;
        Some(self.finish(input, Ok(entry.body.as_ref()), ask.encoding, Some(Outcome::Hit(Tier::Memory))))
    }

    pub(crate) async fn answer(&self, input: &Input<'_>, source: Rc<dyn Source>) -> HttpResponse {
        if let Some((scope, ask)) = self.ask(input) {
            let (result, outcome) = self.0.cache.read(scope, ask, source).await;
            return self.finish(
                input,
                result.as_ref().map(|entry| entry.body.as_ref()),
                ask.encoding,
                Some(outcome),
            );
        }
        let encoding = http::preferred_encoding(input.request.headers());
        let result = self.run_uncached(input.arrived, &*source, encoding).await;
        let outcome = (input.plan.verdict != Verdict::Off).then_some(Outcome::Bypass(Bypass::Unwatched));
        self.finish(input, result.as_ref().map(Option::as_ref), encoding, outcome)
    }

    /// Answers a request that was turned down before it got this far.
    pub(crate) fn refuse(&self, request: &RequestHead, arrived: Moment, problem: Problem) -> HttpResponse {
        let response = problem.respond(request.headers(), &self.0.definition.pattern);
        self.0.meter.record(&request.method, response.status(), None, arrived);
        response
    }

    /// `None` if this request's answer is not to be cached.
    pub(super) fn ask<'a>(&self, input: &Input<'a>) -> Option<(&'a Arc<Scope>, Ask)> {
        let scope = input.plan.scope.as_ref()?;
        let caller = if self.0.definition.policy.is_public { None } else { Some(input.caller?) };
        let is_relative = |&index: &usize| input.values[index].0.as_deref().is_some_and(names_the_clock);
        if !scope.is_timed && input.plan.finding.date_parameters.iter().any(is_relative) {
            return None;
        }
        let headers = input.request.headers();
        let ask = Ask {
            key: scope.keys.key(caller, input.values),
            arrived: input.arrived,
            confirm: http::demands_current(headers),
            encoding: http::preferred_encoding(headers),
        };
        Some((scope, ask))
    }

    pub(super) async fn run_uncached(
        &self,
        arrived: Moment,
        source: &dyn Source,
        encoding: Encoding,
    ) -> Result<Option<Body>, Failure> {
        let cache = &self.0.cache;
        let access = if self.0.definition.is_read() { Access::Read } else { Access::Write };
        let query = async |connection: &Connection| {
            source.queries().inc();
            Ok(Body::ready(source.load(connection).await?.json, encoding).await)
        };
        let loaded = cache.database.run(access, arrived, query).await;
        if access == Access::Write {
            self.see_write(loaded.as_ref().err()).await;
        }
        loaded
    }

    /// Makes a write that has ended show in the next read.
    pub(super) async fn see_write(&self, failure: Option<&Failure>) {
        // When the connection was lost or the time ran out, the commit may still have happened.
        // And a procedure may have committed before it failed.
        let may_have_committed = match failure {
            Some(Failure::Shed) => false,
            Some(Failure::Rejected(_)) => {
                self.0.plan.load().as_ref().is_some_and(|plan| plan.finding.needs_no_transaction)
            }
            _ => true,
        };
        if may_have_committed {
            // Writes that overlap share the poll that the last of them asks for.
            let leisure = if self.0.cache.database.is_writing() { SHARED_POLL_WAIT } else { Duration::ZERO };
            self.0.cache.feed.see_own_write(leisure).await;
        }
    }

    pub(super) fn problem(&self, input: &Input<'_>, failure: &Failure) -> Problem {
        let (definition, finding) = (&self.0.definition, &input.plan.finding);
        let parameters: Vec<_> = (definition.parameters.iter().zip(input.values))
            .zip(finding.parameters.iter().zip(&finding.uses))
            .map(|((name, value), (kind, &uses))| Parameter { name, kind, uses, value: value.0.as_deref() })
            .collect();
        Problem::from_failure(failure, &parameters, definition.is_read())
    }

    pub(super) fn finish(
        &self,
        input: &Input<'_>,
        result: Result<Option<&Body>, &Failure>,
        encoding: Encoding,
        outcome: Option<Outcome>,
    ) -> HttpResponse {
        let (shared, headers) = (&*self.0, input.request.headers());
        let missing = shared.definition.policy.one.filter(|_| input.plan.statement.has_answer());
        let response = match (result, missing) {
            (Err(failure), _) => Err(self.problem(input, failure)),
            (Ok(None), Some(StatusCode::NOT_FOUND)) => {
                Err(Problem::new(StatusCode::NOT_FOUND, "not_found", "There is no such thing."))
            }
            (Ok(None), Some(status)) => {
                Err(Problem::new(status, "no_row", "No row met the route's conditions."))
            }
            (Ok(body), _) => http::success(
                headers,
                &shared.rules,
                input.plan.status,
                body,
                encoding,
                outcome == Some(Outcome::Stale),
            ),
        };
        let mut response =
            response.unwrap_or_else(|problem| problem.respond(headers, &shared.definition.pattern));
        let outcome = outcome.filter(|_| result.is_ok() && !response.status().is_server_error());
        if let Some(outcome) = outcome {
            http::label_outcome(&mut response, outcome);
        }
        shared.meter.record(&input.request.method, response.status(), outcome, input.arrived);
        response
    }
}
