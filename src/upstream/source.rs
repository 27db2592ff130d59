//! The app as a source for the cache. A fetch carries only what is in its key.

use std::cell::RefCell;
use std::io::ErrorKind::TimedOut;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::dev::RequestHead;
use actix_web::http::header::{
    ACCEPT, ACCEPT_LANGUAGE, AUTHORIZATION, COOKIE, HOST, HeaderName, ORIGIN, SET_COOKIE,
};
use futures_util::future::LocalBoxFuture;
use http_body_util::{Either, Empty};
use hyper::http::response::Parts;
use hyper::{HeaderMap, Request, header};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::client::Fault;
use super::headers::{FORWARDED_HOST, FORWARDED_PROTO, from_app, is_replayed, listed, to_app};
use super::relay::Relay;
use super::{Upstream, report};
use crate::body::{Body, Encoding};
use crate::cache::{ErrorKind, LARGEST_BODY, Load, Loaded, Reuse, Source, SourceError};
use crate::clock::Moment;
use crate::endpoint::{Endpoint, Input, Plan, Policy};
use crate::head::Head;
use crate::http::names::is_about_keeping;
use crate::postgres::Text;
use crate::recorded::Objection;

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
static ALWAYS_IN_THE_KEY: [HeaderName; 5] = [
    HOST,
    ACCEPT,
    ACCEPT_LANGUAGE,
    HeaderName::from_static(FORWARDED_PROTO),
    HeaderName::from_static(FORWARDED_HOST),
];
static OF_A_CALLER: [HeaderName; 2] = [AUTHORIZATION, COOKIE];

struct Fetch {
    upstream: &'static Upstream,
    endpoint: Endpoint,
    plan: Arc<Plan>,
    target: String,
    headers: HeaderMap,
    /// The app may then start a session, whose cookie would replace the caller's own.
    withholds_a_cookie: bool,
    /// An answer that is for this request alone.
    own: RefCell<Option<HttpResponse>>,
}

impl Upstream {
    /// A hit in memory. `path` is in its normal form.
    pub fn answer_at_once(
        &'static self,
        endpoint: &Endpoint,
        request: &RequestHead,
        path: &str,
        arrived: Moment,
    ) -> Option<HttpResponse> {
        let (plan, key) = (endpoint.plan(), key(&endpoint.definition().policy, request, path));
        let plan = plan.as_ref()?;
        endpoint.answer_at_once(&Input::new(request, arrived, plan, Some(""), &key), || {
            self.fetch(endpoint, plan, request, path)
        })
    }

    pub async fn answer(
        &'static self,
        endpoint: &Endpoint,
        request: &RequestHead,
        path: &str,
        arrived: Moment,
    ) -> HttpResponse {
        let (plan, key) =
            (endpoint.current_plan(arrived).await, key(&endpoint.definition().policy, request, path));
        let (fetch, input) =
            (self.fetch(endpoint, &plan, request, path), Input::new(request, arrived, &plan, Some(""), &key));
        let own = || fetch.own.take().expect("such an answer goes only to the request that loaded it");
        endpoint.answer_or_pass(&input, fetch.clone(), own).await.unwrap_or_else(|error| {
            let fault =
                error.cause.as_deref().and_then(|cause| cause.downcast_ref()).unwrap_or(&Fault::Timeout);
            endpoint.refuse(request, arrived, fault.problem())
        })
    }

    /// Has the route's key hold `Origin`, if the app answers for CORS.
    pub fn adjust(&self, policy: &mut Policy) {
        if policy.upstream.is_some() && !self.has_cors && !policy.vary.contains(&ORIGIN) {
            policy.vary.push(ORIGIN);
        }
    }

    fn fetch(
        &'static self,
        endpoint: &Endpoint,
        plan: &Arc<Plan>,
        request: &RequestHead,
        path: &str,
    ) -> Rc<Fetch> {
        let policy = &endpoint.definition().policy;
        let mut headers =
            to_app(request, &self.client.authority, |name| in_the_key(policy).any(|it| it == name));
        headers.insert("larder-report", self.key.clone());
        Rc::new(Fetch {
            upstream: self,
            endpoint: endpoint.clone(),
            plan: plan.clone(),
            target: request.uri.query().map_or_else(|| path.to_owned(), |query| format!("{path}?{query}")),
            headers,
            withholds_a_cookie: policy.is_public && request.headers().contains_key(COOKIE),
            own: RefCell::default(),
        })
    }
}

fn in_the_key(policy: &Policy) -> impl Iterator<Item = &HeaderName> {
    ALWAYS_IN_THE_KEY.iter().chain(OF_A_CALLER.iter().filter(|_| !policy.is_public)).chain(&policy.vary)
}

/// One line for the URL and one for each header, with a control character before each value.
fn key(policy: &Policy, request: &RequestHead, path: &str) -> [Text; 1] {
    let mut text = String::with_capacity(256);
    text.push_str(path);
    text.extend(request.uri.query().into_iter().flat_map(|query| ["?", query]));
    for name in in_the_key(policy) {
        text.push('\n');
        for value in request.headers().get_all(name) {
            text.push('\r');
            text.extend(percent_encode(value.as_bytes(), ESCAPED));
        }
    }
    [Text(Some(text))]
}

impl Fetch {
    /// The app's report, unless its response already shows that it cannot be kept.
    fn report(&self, Parts { status, headers, .. }: &Parts) -> Result<report::Report, String> {
        let says = |rule: &str| {
            listed(headers, header::CACHE_CONTROL).any(|it| it.to_ascii_lowercase().starts_with(rule))
        };
        let lost = headers
            .get("larder-lost")
            .map(|reason| String::from_utf8_lossy(&reason.as_bytes()[..reason.len().min(200)]));
        Err(match headers.get_all("larder-reads").iter().collect::<Vec<_>>()[..] {
            _ if ![200, 404].contains(&status.as_u16()) => format!("its status was {}", status.as_u16()),
            _ if headers.contains_key(header::SET_COOKIE) => "it sets a cookie".into(),
            _ if says("no-store") => "it says no-store".into(),
            _ if says("private") && self.endpoint.definition().policy.is_public => {
                "it says private, and the route is public".into()
            }
            _ if headers.contains_key(header::CONTENT_ENCODING) => {
                "the app compressed it, though it was not asked to".into()
            }
            _ if let Some(reason) = lost => format!("the middleware lost track: {reason}"),
            [] => "the app sent no report; add the middleware, with the same LARDER_UPSTREAM_KEY".into(),
            [only] => match report::read(only.as_bytes())? {
                report
                    if self
                        .plan
                        .epoch
                        .server
                        .split_once(' ')
                        .is_some_and(|(_, name)| name == report.database) =>
                {
                    return Ok(report);
                }
                _ => "the app read another database than DATABASE_URL names".into(),
            },
            _ => "the app sent several reports".into(),
        })
    }

    async fn load_once(&self, load: Load<'_>) -> Result<Loaded, Fault> {
        let (Upstream { client, admission, timeout, has_cors, .. }, endpoint) =
            (self.upstream, &self.endpoint);
        let deadline = load.asked + *timeout;
        let permit = admission.enter(endpoint.queue(), deadline).await.ok_or(Fault::Shed)?;
        let (stamp, began) = (self.plan.epoch.position(), Moment::now());
        (load.starting)();
        let mut request =
            Request::get(&self.target).body(Either::Left(Empty::new())).map_err(|error| Fault::of(&error))?;
        *request.headers_mut() = self.headers.clone();
        let (response, lease) = deadline.limit(client.send(request)).await.ok_or(Fault::Timeout)??;
        let (head, mut relay) = Relay::new(response, lease, *timeout);

        let report = self.report(&head);
        let mut content = None;
        if report.is_ok() {
            let read = deadline.limit(relay.read_ahead(LARGEST_BODY)).await.ok_or(Fault::Timeout)?;
            content = read
                .map_err(|error| if error.kind() == TimedOut { Fault::Timeout } else { Fault::of(&error) })?;
        }
        endpoint.queue().record_hold(began.elapsed());
        let finding = match report {
            Ok(_) if content.is_none() => Objection::never("it is larger than 8 MiB").into(),
            Ok(report) => endpoint.examine(&self.plan, &report.runs, Some(&report.role), stamp).await,
            Err(reason) => Objection::never(reason).into(),
        };
        let (basis, headers) = (endpoint.note(finding), from_app(&head.headers, *has_cors));
        if basis.reuse == Reuse::Never {
            let is_passed = |name: &HeaderName| {
                !is_about_keeping(name.as_str()) && (name != SET_COOKIE || !self.withholds_a_cookie)
            };
            self.own.replace(Some(relay.respond(head.status, headers.filter(|(name, _)| is_passed(name)))));
            return Ok(Loaded { body: None, basis, cost: Duration::ZERO });
        }
        let headers = headers.filter(|(name, _)| is_replayed(name.as_str())).collect();
        let head = Head { status: head.status.as_u16().try_into().ok(), headers };
        let body = Body::ready(content, Encoding::Identity).await.expect("it was read").with_head(head);
        body.prepare(load.encoding).await;
        drop(permit);
        Ok(Loaded { body: Some(body), basis, cost: Duration::ZERO })
    }
}

impl Source for Fetch {
    fn load<'a>(&'a self, load: Load<'a>) -> LocalBoxFuture<'a, Result<Loaded, SourceError>> {
        Box::pin(async move {
            let (began, loaded) = (Moment::now(), self.load_once(load).await);
            self.upstream.client.count("load", began, &loaded);
            loaded.map_err(|fault| {
                // The feed cannot tell that the app is in trouble, so a timeout allows the last copy too.
                let kind =
                    if matches!(fault, Fault::Shed) { ErrorKind::Overloaded } else { ErrorKind::Unreachable };
                self.upstream
                    .metrics
                    .shed
                    .with_label_values(&["read"])
                    .inc_by((kind == ErrorKind::Overloaded).into());
                SourceError { kind, cause: Some(Arc::new(fault)) }
            })
        })
    }

    fn has_room(&self) -> bool {
        self.upstream.admission.has_room(self.endpoint.queue())
    }

    /// With time to examine the report, and for the source's own error to come first.
    fn timeout(&self) -> Duration {
        self.upstream.timeout + Duration::from_secs(2)
    }
}
