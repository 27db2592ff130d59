//! From a request's values to its response.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::dev::RequestHead;
use actix_web::http::StatusCode;

use super::caching::Caching;
use super::plan::Plan;
use super::source::to_failure;
use super::state::Endpoint;
use crate::body::{Body, Encoding};
use crate::cache::{self, Bypass, Load, Outcome, Reuse, Rules, Source, SourceError, Tier};
use crate::changes::TableSet;
use crate::clock::Moment;
use crate::http::{self, Parameter, Problem};
use crate::postgres::lexer::names_the_clock;
use crate::postgres::{Failure, Text};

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
    /// Those of the caller's token, as JSON.
    pub claims: Option<&'a Arc<str>>,
    pub amendment: Option<&'a dyn Amendment>,
}

/// Adds to an answer what must not be stored with it.
pub trait Amendment {
    fn apply(&self, json: &[u8]) -> Result<Vec<u8>, Failure>;
}

impl<'a> Input<'a> {
    pub fn new(
        request: &'a RequestHead,
        arrived: Moment,
        plan: &'a Arc<Plan>,
        caller: Option<&'a str>,
        values: &'a [Text],
    ) -> Self {
        Self { request, arrived, plan, caller, values, claims: None, amendment: None }
    }
}

impl Endpoint {
    /// A hit in memory, which needs no future.
    pub(crate) fn answer_at_once(
        &self,
        input: &Input<'_>,
        source: impl FnOnce() -> Rc<dyn Source>,
    ) -> Option<HttpResponse> {
        let (rules, request) = self.cache_request(input)?;
        let entry = self.0.cache.hit(rules, &request, source)?;
        Some(self.finish(input, Ok(entry.body.as_ref()), request.encoding, Some(Outcome::Hit(Tier::Memory))))
    }

    pub(crate) async fn answer(&self, input: &Input<'_>, source: Rc<dyn Source>) -> HttpResponse {
        if let Some((rules, request)) = self.cache_request(input) {
            return match self.0.cache.read(rules, &request, source).await {
                Ok((entry, outcome)) => {
                    self.finish(input, Ok(entry.body.as_ref()), request.encoding, Some(outcome))
                }
                Err(error) => self.finish(input, Err(&to_failure(error)), request.encoding, None),
            };
        }
        let encoding = http::preferred_encoding(input.request.headers());
        let load = Load { asked: input.arrived, encoding, is_audit: false, starting: &|| () };
        let result = source.load(load).await.map_err(to_failure);
        if !self.0.definition.is_read() {
            self.see_write(input.plan, result.as_ref().err()).await;
        }
        let outcome = (input.plan.caching != Caching::Off).then_some(Outcome::Bypass(Bypass::Unwatched));
        self.finish(input, result.as_ref().map(|loaded| loaded.body.as_ref()), encoding, outcome)
    }

    /// For a source that is not Postgres. If only this request may have the answer, `own` gives it instead.
    pub(crate) async fn answer_or_pass(
        &self,
        input: &Input<'_>,
        source: Rc<dyn Source>,
        own: impl FnOnce() -> HttpResponse,
    ) -> Result<HttpResponse, SourceError> {
        let (rules, request) = self.cache_request(input).expect("such a route always has rules");
        let (entry, outcome) = self.0.cache.read(rules, &request, source).await?;
        if entry.reuse != Reuse::Never {
            return Ok(self.finish(input, Ok(entry.body.as_ref()), request.encoding, Some(outcome)));
        }
        let mut response = own();
        self.0.headers.forbid_keeping(response.headers_mut());
        http::label_outcome(&mut response, outcome);
        self.0.meter.record(&input.request.method, &response, Some(outcome), input.arrived);
        Ok(response)
    }

    /// Answers a request that was turned down before it got this far.
    pub(crate) fn refuse(&self, request: &RequestHead, arrived: Moment, problem: Problem) -> HttpResponse {
        let response = problem.respond(request.headers(), &self.0.definition.pattern);
        self.0.meter.record(&request.method, &response, None, arrived);
        response
    }

    /// `None` if this request's answer could never be kept.
    pub(super) fn cache_request<'a>(&self, input: &Input<'a>) -> Option<(&'a Arc<Rules>, cache::Request)> {
        let rules = input.plan.rules.as_ref()?;
        let caller = if self.0.definition.policy.is_public { None } else { Some(input.caller?) };
        let is_relative = |&index: &usize| input.values[index].0.as_deref().is_some_and(names_the_clock);
        if !rules.is_timed && input.plan.inspection.date_parameters.iter().any(is_relative) {
            return None;
        }
        let headers = input.request.headers();
        let request = cache::Request {
            key: rules.keys.key(caller, input.values.iter().map(|value| value.0.as_deref())),
            arrived: input.arrived,
            must_confirm: http::demands_current(headers),
            encoding: http::preferred_encoding(headers),
        };
        Some((rules, request))
    }

    /// Makes a write that has ended show in the next read.
    pub(super) async fn see_write(&self, plan: &Plan, failure: Option<&Failure>) {
        // When the connection was lost or the time ran out, the commit may still have happened.
        // And a procedure may have committed before it failed.
        let may_have_committed = match failure {
            Some(Failure::Shed) => false,
            Some(Failure::Rejected(_)) => plan.inspection.needs_no_transaction,
            _ => true,
        };
        if may_have_committed {
            // Writes that overlap share the poll that the last of them asks for.
            let wait = if self.0.database.is_writing() { SHARED_POLL_WAIT } else { Duration::ZERO };
            let tables = if plan.is_contained() { plan.inspection.tables } else { TableSet::ALL };
            self.0.feed.see_own_write(tables, wait).await;
        }
    }

    pub(super) fn problem(&self, input: &Input<'_>, failure: &Failure) -> Problem {
        let (definition, inspection) = (&self.0.definition, &input.plan.inspection);
        let parameters: Vec<_> = (definition.declaration.parameters.iter().zip(input.values))
            .zip(inspection.parameters.iter().zip(&inspection.uses))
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
        let (Some(amendment), Ok(Some(body))) = (input.amendment, result) else {
            return self.respond_with(input, result, encoding, outcome);
        };
        // The ETag stays, since preconditions are judged without the amendment.
        let amended = amendment
            .apply(&body.plain())
            .map(|json| Body::from_parts(body.digest, json.into(), [None, None]));
        self.respond_with(input, amended.as_ref().map(Some), Encoding::Identity, outcome)
    }

    fn respond_with(
        &self,
        input: &Input<'_>,
        result: Result<Option<&Body>, &Failure>,
        encoding: Encoding,
        outcome: Option<Outcome>,
    ) -> HttpResponse {
        let (state, headers) = (&*self.0, input.request.headers());
        let missing = state.definition.policy.one.filter(|_| input.plan.statement.has_answer());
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
                &state.headers,
                input.plan.status,
                body,
                encoding,
                outcome == Some(Outcome::Stale),
            ),
        };
        let mut response =
            response.unwrap_or_else(|problem| problem.respond(headers, &state.definition.pattern));
        let outcome = outcome.filter(|_| result.is_ok() && !response.status().is_server_error());
        if let Some(outcome) = outcome {
            http::label_outcome(&mut response, outcome);
        }
        state.meter.record(&input.request.method, &response, outcome, input.arrived);
        response
    }
}
