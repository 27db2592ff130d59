//! The request handler: route, token, parameters, endpoint.

use std::future::ready;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use actix_web::dev::{Payload, RequestHead, ServiceRequest, ServiceResponse};
use actix_web::http::header::{ALLOW, HeaderValue};
use actix_web::http::{ConnectionType, Method, StatusCode};
use actix_web::{HttpRequest, HttpResponse};
use futures_util::future::Either;
use matchit::Params;

use super::caller::Caller;
use super::{Service, body};
use crate::clock::Moment;
use crate::endpoint::{Input, Plan};
use crate::http::{Precondition, Problem};
use crate::postgres::Text;
use crate::routes::{Route, Sources, normalize};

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
                let _under_way = self.under_way.clone();
                let response = self.answer(request.head(), request.path(), payload, arrived).await;
                Ok(self.finish(request, response))
            })),
        }
    }

    /// A hit in memory. Anything else, errors included, is left to [`Self::answer`].
    fn answer_at_once(&self, request: &RequestHead, arrived: Moment) -> Option<HttpResponse> {
        let table = self.table.load();
        let path = normalize(request.uri.path());
        let (route, path) = table.as_ref()?.find(&request.method, &path)?;
        if !route.endpoint.0.definition.wants_cache() || url_length(request) > LONGEST_URL {
            return None;
        }
        let mut caller = None;
        if !route.file.directives.policy.is_public {
            let known = self.tokens.remembered(request.headers(), arrived)?;
            caller.insert(known).check(&route.file.directives.requirements).ok()?;
        }
        let plan = route.endpoint.0.plan.load();
        let plan = plan.as_ref()?;
        let values = bind(route, plan, request, &path, caller.as_deref(), &[]).ok()?;
        let input = Input {
            request,
            arrived,
            plan,
            caller: caller.as_deref().map(Caller::identity),
            values: &values,
        };
        route.endpoint.answer_at_once(&input, || Rc::new(route.endpoint.run_statement(plan, &values)))
    }

    pub(super) async fn answer(
        &'static self,
        request: &RequestHead,
        path: &str,
        payload: Payload,
        arrived: Moment,
    ) -> HttpResponse {
        let path = &normalize(path);
        let unmatched = |problem: Problem| problem.respond(request.headers(), "unmatched");
        let response = match self.table.load_full() {
            _ if url_length(request) > LONGEST_URL => unmatched(Problem::new(
                StatusCode::URI_TOO_LONG,
                "url_too_long",
                "The URL is longer than 8 KiB.",
            )),
            None => unmatched(Problem::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "database_unavailable",
                "The database has not been reached yet.",
            )),
            Some(table) => match table.find(&request.method, path) {
                Some(found) => {
                    let route = found.0;
                    let read = || table.find(&Method::GET, path);
                    let answer = self.answer_route(found, read, request, payload, arrived).await;
                    return answer.unwrap_or_else(|problem| route.endpoint.refuse(request, arrived, problem));
                }
                None => match table.methods_at(path) {
                    None => {
                        unmatched(Problem::new(StatusCode::NOT_FOUND, "no_route", "No route has this path."))
                    }
                    Some(methods) => {
                        let mut response = if request.method == Method::OPTIONS {
                            HttpResponse::new(StatusCode::NO_CONTENT)
                        } else {
                            let detail = format!("This path takes {methods}.");
                            unmatched(Problem::new(
                                StatusCode::METHOD_NOT_ALLOWED,
                                "method_not_allowed",
                                detail,
                            ))
                        };
                        response
                            .headers_mut()
                            .insert(ALLOW, HeaderValue::try_from(methods).expect("methods are ASCII"));
                        response
                    }
                },
            },
        };
        self.unmatched.record(&request.method, response.status(), None, arrived);
        response
    }

    async fn authorize(
        &'static self,
        route: &Route,
        request: &RequestHead,
        now: Moment,
    ) -> Result<Option<Arc<Caller>>, Problem> {
        if route.file.directives.policy.is_public {
            return Ok(None);
        }
        let caller = self.tokens.verify(request.headers(), now).await?;
        caller.check(&route.file.directives.requirements)?;
        Ok(Some(caller))
    }

    /// `read` finds the GET route of the same path.
    async fn answer_route<'a>(
        &'static self,
        (route, path): Found<'a>,
        read: impl FnOnce() -> Option<Found<'a>>,
        request: &RequestHead,
        payload: Payload,
        mut arrived: Moment,
    ) -> Result<HttpResponse, Problem> {
        let caller = self.authorize(route, request, arrived).await?;
        let mut body = body::Received::default();
        let is_read = route.endpoint.0.definition.is_read();
        if !is_read {
            body = body::receive(request, payload).await?;
            // The client's own slowness must not use up the query's time.
            arrived = Moment::now();
        }
        let plan = route.endpoint.0.plan.load_full().expect("a route in the table has a plan");
        let values = bind(route, &plan, request, &path, caller.as_deref(), &body.bytes)?;
        let input = Input {
            request,
            arrived,
            plan: &plan,
            caller: caller.as_deref().map(Caller::identity),
            values: &values,
        };
        if !is_read && let Some(precondition) = Precondition::of_write(request.headers())? {
            return Box::pin(self.write_if(route, &input, precondition, read())).await;
        }
        Ok(route.endpoint.answer(&input, Rc::new(route.endpoint.run_statement(&plan, &values))).await)
    }

    /// Judges a write's precondition by what `read` gives this caller for the same URL.
    async fn write_if(
        &'static self,
        route: &Route,
        input: &Input<'_>,
        precondition: Precondition<'_>,
        read: Option<Found<'_>>,
    ) -> Result<HttpResponse, Problem> {
        let (read, path) =
            read.ok_or_else(|| Precondition::cannot_be_judged("this path has no GET route"))?;
        let refused = |_| Precondition::cannot_be_judged("a GET of this URL would be refused");
        let caller = self.authorize(read, input.request, input.arrived).await.map_err(refused)?;
        let plan = read.endpoint.0.plan.load_full().expect("a route in the table has a plan");
        let values = bind(read, &plan, input.request, &path, caller.as_deref(), &[]).map_err(refused)?;
        let read_input =
            Input { plan: &plan, caller: caller.as_deref().map(Caller::identity), values: &values, ..*input };
        route.endpoint.write_if(input, &precondition, &read.endpoint, &read_input).await
    }

    fn finish(&self, request: HttpRequest, mut response: HttpResponse) -> ServiceResponse {
        if let Some(cors) = &self.cors {
            cors.apply(request.head(), response.headers_mut());
        }
        // A proxy then stops reusing the connection before the server closes it under a request.
        if self.is_draining.load(Relaxed) {
            response.head_mut().set_connection_type(ConnectionType::Close);
        }
        ServiceResponse::new(request, response)
    }
}

fn bind(
    route: &Route,
    plan: &Arc<Plan>,
    request: &RequestHead,
    path: &Params<'_, '_>,
    caller: Option<&Caller>,
    body: &[u8],
) -> Result<Vec<Text>, Problem> {
    let sources = Sources {
        path,
        query: request.uri.query().unwrap_or_default(),
        body,
        claim: &|name| caller?.claim(name),
    };
    sources.bind(&route.file, &plan.finding.parameters)
}

fn url_length(request: &RequestHead) -> usize {
    request.uri.path_and_query().map_or(0, |url| url.as_str().len())
}
