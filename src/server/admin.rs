//! The admin address: metrics, health checks, the API page and the status page.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use actix_web::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY};
use actix_web::web::{self, ServiceConfig};
use actix_web::{HttpRequest, HttpResponse};

use super::{Service, status};
use crate::clock::Moment;
use crate::routes::openapi;
use crate::url::{join_host, split_host};

/// A shorter break in the feed is not worth taking the instance out of service.
const LONGEST_READY_LAG: Duration = Duration::from_secs(2);

pub fn configure(app: &mut ServiceConfig, service: &'static Service, routes: SocketAddr) {
    let mut get = |path: &str, answer: fn(&Service, &HttpRequest, SocketAddr) -> HttpResponse| {
        let handler = move |request: HttpRequest| async move { answer(service, &request, routes) };
        app.service(web::resource(path).get(handler).head(handler));
    };
    get("/", |_, _, _| page(include_str!("status.html")));
    get("/status.json", |service, _, _| {
        HttpResponse::Ok().insert_header((CACHE_CONTROL, "no-store")).json(status::report(service))
    });
    get("/metrics", |service, _, _| {
        HttpResponse::Ok().content_type(prometheus::TEXT_FORMAT).body(service.engine.render_metrics())
    });
    get("/healthz", |service, _, _| health(service.why_dead()));
    get("/readyz", |service, _, _| health(service.why_unready()));
    get("/openapi.json", describe_api);
    get("/docs", |_, _, _| page(include_str!("docs.html")));
    get("/docs/{file}", |_, request, _| swagger_file(request.match_info().query("file")));
    // The API page sends its requests here, so that it works with CORS off.
    app.route(
        "/try/{path:.*}",
        web::to(move |request: HttpRequest, payload: web::Payload| async move {
            let path = request.path().strip_prefix("/try").unwrap_or_default();
            service.answer(request.head(), path, payload.into_inner(), Moment::now()).await
        }),
    );
}

impl Service {
    fn why_dead(&self) -> Option<&'static str> {
        (!self.engine.is_alive()).then_some("an actor has stopped")
    }

    /// Redis has no part in this.
    pub(super) fn why_unready(&self) -> Option<&'static str> {
        if self.is_draining.load(Relaxed) {
            Some("shutting down")
        } else if self.table.load().is_none() || self.engine.feed.lag() > LONGEST_READY_LAG {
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

fn page(html: &'static str) -> HttpResponse {
    HttpResponse::Ok()
        .content_type("text/html; charset=utf-8")
        .insert_header((
            CONTENT_SECURITY_POLICY,
            "default-src 'self' 'unsafe-inline' data:; frame-ancestors 'none'",
        ))
        .body(html)
}

fn describe_api(service: &Service, request: &HttpRequest, routes: SocketAddr) -> HttpResponse {
    let Some(table) = service.table.load_full() else { return health(service.why_unready()) };
    let mut server = format!("http://{routes}");
    if routes.ip().is_unspecified() {
        server =
            format!("http://{}", join_host(split_host(request.connection_info().host()).0, routes.port()));
    }
    HttpResponse::Ok().json(openapi(&table, &server))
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
