//! The admin address: metrics, health checks, the API page and the status page.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use actix_web::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, HeaderName, HeaderValue, LOCATION};
use actix_web::web::{self, ServiceConfig};
use actix_web::{HttpRequest, HttpResponse};

use super::Service;
use crate::clock::Moment;
use crate::openapi;
use crate::url::{join_host, split_host};

/// A shorter break in the feed is not worth taking the instance out of service.
const LONGEST_READY_LAG: Duration = Duration::from_secs(2);

pub fn configure(app: &mut ServiceConfig, service: &'static Service, routes: SocketAddr) {
    let mut get = |path: &str, answer: fn(&Service, &HttpRequest, SocketAddr) -> HttpResponse| {
        let handler = move |request: HttpRequest| async move { answer(service, &request, routes) };
        app.service(web::resource(path).get(handler).head(handler));
    };
    get("/", |_, _, _| page_file("status.html"));
    get("/status.json", |service, _, _| {
        HttpResponse::Ok().insert_header((CACHE_CONTROL, "no-store")).json(service.report())
    });
    get("/metrics", |service, _, _| {
        HttpResponse::Ok().content_type(prometheus::TEXT_FORMAT).body(service.engine.render_metrics())
    });
    get("/healthz", |service, _, _| health(service.why_dead()));
    get("/readyz", |service, _, _| health(service.why_unready()));
    get("/openapi.json", describe_api);
    get("/docs", |_, _, _| page_file("docs.html"));
    get("/pages/{file}", |_, request, _| page_file(request.match_info().query("file")));
    get("/docs/{file}", |_, request, _| swagger_file(request.match_info().query("file")));
    // The API page sends its requests here, so that it works with CORS off.
    app.route(
        "/try/{path:.*}",
        web::to(move |request: HttpRequest, payload: web::Payload| async move {
            let path = request.path().strip_prefix("/try").unwrap_or_default();
            for_the_api_page(service.answer(request.head(), path, payload.into_inner(), Moment::now()).await)
        }),
    );
}

impl Service {
    fn why_dead(&self) -> Option<&'static str> {
        (!self.engine.is_alive()).then_some("an actor has stopped")
    }

    pub(super) fn has_lost_postgres(&self) -> bool {
        self.table.load().is_none() || self.engine.feed.lag() > LONGEST_READY_LAG
    }

    /// Redis has no part in this.
    pub(super) fn why_unready(&self) -> Option<&'static str> {
        if self.is_draining.load(Relaxed) {
            Some("shutting down")
        } else if self.has_lost_postgres() {
            Some("Postgres cannot be reached")
        } else {
            self.why_dead()
        }
    }
}

fn health(trouble: Option<&str>) -> HttpResponse {
    let mut response =
        if trouble.is_some() { HttpResponse::ServiceUnavailable() } else { HttpResponse::Ok() };
    response
        .content_type("text/plain")
        .insert_header((CACHE_CONTROL, "no-store"))
        .body(format!("{}\n", trouble.unwrap_or("ok")))
}

/// A browser's own copy would hide what the server does, and an app's HTML must not run on this origin.
fn for_the_api_page(mut response: HttpResponse) -> HttpResponse {
    let headers = response.headers_mut();
    if let Some(own) = headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store")).next() {
        headers.insert(HeaderName::from_static("x-route-cache-control"), own);
    }
    // The browser would follow it, and show another answer.
    if let Some(location) = headers.remove(LOCATION).next() {
        headers.insert(HeaderName::from_static("x-route-location"), location);
    }
    headers.insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    response
}

fn page_file(name: &str) -> HttpResponse {
    let text = match name {
        "status.html" => include_str!("pages/status.html"),
        "status.css" => include_str!("pages/status.css"),
        "status.js" => include_str!("pages/status.js"),
        "chart.js" => include_str!("pages/chart.js"),
        "dom.js" => include_str!("pages/dom.js"),
        "docs.html" => include_str!("pages/docs.html"),
        "docs.js" => include_str!("pages/docs.js"),
        _ => return HttpResponse::NotFound().finish(),
    };
    let kind = name.rsplit('.').next().unwrap_or_default().replace("js", "javascript");
    HttpResponse::Ok()
        .content_type(format!("text/{kind}; charset=utf-8"))
        .insert_header((CACHE_CONTROL, "no-cache"))
        .insert_header((
            CONTENT_SECURITY_POLICY,
            "default-src 'self' data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'",
        ))
        .body(text)
}

fn describe_api(service: &Service, request: &HttpRequest, routes: SocketAddr) -> HttpResponse {
    let Some(table) = service.table.load_full() else { return health(service.why_unready()) };
    let mut server = format!("http://{routes}");
    if routes.ip().is_unspecified() {
        server =
            format!("http://{}", join_host(split_host(request.connection_info().host()).0, routes.port()));
    }
    let plans: Vec<_> = table
        .routes
        .iter()
        .filter_map(|route| Some((&route.file, route.endpoint(true).plan().clone()?)))
        .collect();
    let routes = plans.iter().map(|(file, plan)| (*file, &*plan.inspection));
    HttpResponse::Ok().insert_header((CACHE_CONTROL, "no-store")).json(openapi::describe(routes, &server))
}

fn swagger_file(name: &str) -> HttpResponse {
    let is_used = ["swagger-ui.css", "swagger-ui-bundle.js"].contains(&name);
    match utoipa_swagger_ui::serve(name, Arc::default()) {
        Ok(Some(file)) if is_used => {
            HttpResponse::Ok().content_type(file.content_type).body(file.bytes.into_owned())
        }
        _ => HttpResponse::NotFound().finish(),
    }
}
