//! The request handler: route, token, parameters, endpoint.

use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use actix_web::body::{BodySize, MessageBody};
use actix_web::dev::{Payload, RequestHead, ServiceRequest, ServiceResponse};
use actix_web::http::header::{ACCESS_CONTROL_REQUEST_METHOD, ALLOW, HeaderValue};
use actix_web::http::{ConnectionType, Method, StatusCode, Version};
use actix_web::{HttpRequest, HttpResponse};
use futures_util::future::Either;
use matchit::Params;

use super::call::Call;
use super::tokens::has_credentials;
use super::{Service, body};
use crate::clock::Moment;
use crate::http::{Precondition, Problem};
use crate::routes::{Route, normalize};
use crate::upstream::Upstream;

const LONGEST_URL: usize = 8 << 10;

/// A route, and the values in its path.
type Found<'a> = (&'a Arc<Route>, Params<'a, 'a>);

impl Service {
    pub fn handle(
        &'static self,
        request: ServiceRequest,
    ) -> impl Future<Output = actix_web::Result<ServiceResponse>> {
        let (request, payload) = request.into_parts();
        let arrived = Moment::now();
        match self.answer_at_once(request.head(), arrived) {
            Some(response) => Either::Left(ready(Ok(self.finish(request, response)))),
            None => Either::Right(Box::pin(async move {
                let _under_way = self.under_way.token();
                let response = self.answer(request.head(), request.path(), payload, arrived).await;
                Ok(self.finish(request, response))
            })),
        }
    }

    /// A hit in memory. Anything else, errors included, is left to [`Self::answer`].
    fn answer_at_once(&'static self, request: &RequestHead, arrived: Moment) -> Option<HttpResponse> {
        let table = self.table.load();
        let path = normalize(request.uri.path());
        let found = table.as_ref()?.find(&request.method, &path)?;
        if let Some(upstream) = self.app_of(found.0) {
            return upstream.answer_at_once(found.0.endpoint(false), request, &path, arrived);
        }
        let has_caller = needs_a_caller(found.0, request);
        if !found.0.endpoint(has_caller).definition().wants_cache() || url_length(request) > LONGEST_URL {
            return None;
        }
        let caller =
            if has_caller { Some(self.tokens.remembered(request.headers(), arrived)?) } else { None };
        let call = Call::new(found, request, caller, &self.tokens, arrived).ok()?;
        let (endpoint, plan) = (call.endpoint, call.endpoint.plan());
        let bound = call.bind(plan.as_ref()?, &[]).ok()?;
        endpoint.answer_at_once(&bound.input(), || bound.source())
    }

    pub(super) async fn answer(
        &'static self,
        request: &RequestHead,
        path: &str,
        payload: Payload,
        arrived: Moment,
    ) -> HttpResponse {
        let (raw_path, path, table) = (path, &normalize(path), self.table.load_full());
        let found = table.as_ref().and_then(|table| table.find(&request.method, path));
        let is_preflight = self.cors.is_some()
            && request.method == Method::OPTIONS
            && request.headers().contains_key(ACCESS_CONTROL_REQUEST_METHOD);
        let response = match (&table, found, &self.upstream) {
            (None, ..) => Err(Problem::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "database_unavailable",
                "The database has not been reached yet.",
            )),
            (_, None, Some(_)) if is_preflight => Ok(allowing(
                HttpResponse::new(StatusCode::NO_CONTENT),
                "DELETE, GET, HEAD, PATCH, POST, PUT, OPTIONS",
            )),
            (_, None, Some(upstream)) => {
                let target = request
                    .uri
                    .query()
                    .map_or_else(|| raw_path.to_owned(), |query| format!("{raw_path}?{query}"));
                upstream.pass(request, &target, payload).await
            }
            _ if url_length(request) > LONGEST_URL => {
                Err(Problem::new(StatusCode::URI_TOO_LONG, "url_too_long", "The URL is longer than 8 KiB."))
            }
            (_, Some((route, _)), _) if let Some(upstream) = self.app_of(route) => {
                return upstream.answer(route.endpoint(false), request, path, arrived).await;
            }
            (Some(table), Some(found), _) => {
                let route = found.0;
                let read = || table.find(&Method::GET, path).filter(|(read, _)| self.app_of(read).is_none());
                let answer = self.answer_route(found, read, request, payload, arrived).await;
                return answer
                    .unwrap_or_else(|problem| route.endpoint(true).refuse(request, arrived, problem));
            }
            (Some(table), None, None) => match table.methods_at(path) {
                None => Err(Problem::new(StatusCode::NOT_FOUND, "no_route", "No route has this path.")),
                Some(methods) if request.method == Method::OPTIONS => {
                    Ok(allowing(HttpResponse::new(StatusCode::NO_CONTENT), &methods))
                }
                Some(methods) => {
                    let problem = Problem::new(
                        StatusCode::METHOD_NOT_ALLOWED,
                        "method_not_allowed",
                        format!("This path takes {methods}."),
                    );
                    Ok(allowing(problem.respond(request.headers(), "unmatched"), &methods))
                }
            },
        };
        let response = response.unwrap_or_else(|problem| problem.respond(request.headers(), "unmatched"));
        self.unmatched.record(&request.method, &response, None, arrived);
        response
    }

    fn app_of(&self, route: &Route) -> Option<&Upstream> {
        self.upstream.as_ref().filter(|_| route.file.directives.policy.upstream.is_some())
    }

    async fn authorize<'a>(
        &'static self,
        found: Found<'a>,
        request: &'a RequestHead,
        arrived: Moment,
    ) -> Result<Call<'a>, Problem> {
        let caller = match needs_a_caller(found.0, request) {
            true => Some(self.tokens.verify(request.headers(), arrived).await?),
            false => None,
        };
        Call::new(found, request, caller, &self.tokens, arrived)
    }

    /// `read` finds the GET route of the same path.
    async fn answer_route<'a>(
        &'static self,
        found: Found<'a>,
        read: impl FnOnce() -> Option<Found<'a>>,
        request: &'a RequestHead,
        payload: Payload,
        arrived: Moment,
    ) -> Result<HttpResponse, Problem> {
        let mut call = self.authorize(found, request, arrived).await?;
        let (endpoint, mut body, mut precondition) = (call.endpoint, body::Received::default(), None);
        if !endpoint.definition().is_read() {
            body = body::receive(request, payload).await?;
            precondition = Precondition::of_write(request.headers())?;
            // The client's own slowness must not use up the query's time.
            call.arrived = Moment::now();
        }
        let plan = endpoint.current_plan(call.arrived).await;
        let bound = call.bind(&plan, &body.bytes)?;
        let Some(precondition) = precondition else {
            return Ok(endpoint.answer(&bound.input(), bound.source()).await);
        };

        // It is judged by what the GET route gives this caller for the same URL.
        let read =
            read().ok_or_else(|| Precondition::cannot_be_judged("this path has no GET route in SQL"))?;
        let refused = |_| Precondition::cannot_be_judged("a GET of this URL would be refused");
        let read = Box::pin(self.authorize(read, request, call.arrived)).await.map_err(refused)?;
        let read_plan = read.endpoint.plan().clone().expect("a route in the table has a plan");
        let read_bound = read.bind(&read_plan, &[]).map_err(refused)?;
        Box::pin(endpoint.write_if(&bound.input(), &precondition, read.endpoint, &read_bound.input())).await
    }

    fn finish(&self, request: HttpRequest, mut response: HttpResponse) -> ServiceResponse {
        if let Some(cors) = &self.cors {
            cors.apply(request.head(), response.headers_mut());
        }
        let ends_by_closing =
            request.version() < Version::HTTP_11 && response.body().size() == BodySize::Stream;
        if ends_by_closing {
            response.head_mut().no_chunking(true);
        }
        // A proxy then stops reusing the connection before the server closes it under a request.
        if ends_by_closing || self.is_draining.load(Relaxed) {
            response.head_mut().set_connection_type(ConnectionType::Close);
        }
        ServiceResponse::new(request, response)
    }
}

fn allowing(mut response: HttpResponse, methods: &str) -> HttpResponse {
    response.headers_mut().insert(ALLOW, HeaderValue::try_from(methods).expect("methods are ASCII"));
    response
}

fn needs_a_caller(route: &Route, request: &RequestHead) -> bool {
    let policy = &route.file.directives.policy;
    !policy.is_public && (!policy.has_optional_token || has_credentials(request.headers()))
}

fn url_length(request: &RequestHead) -> usize {
    request.uri.path_and_query().map_or(0, |url| url.as_str().len())
}
