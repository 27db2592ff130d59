//! CORS for listed origins. It adds to `Vary`, where middleware tends to replace it.

use actix_web::dev::RequestHead;
use actix_web::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS, ALLOW, HeaderMap,
    HeaderValue, ORIGIN, VARY,
};
use actix_web::http::{Method, Uri};
use anyhow::{Result, ensure};

use crate::settings::given;

/// The star stands for a route's own headers.
const EXPOSED: HeaderValue =
    HeaderValue::from_static("ETag, X-Cache, Cache-Status, Retry-After, X-Request-Id, *");

pub struct Cors {
    origins: Vec<String>,
}

impl Cors {
    pub fn new(setting: &Option<String>) -> Result<Option<Self>> {
        let Some(list) = given(setting) else { return Ok(None) };
        let origins = list.split(',').map(|origin| origin.trim().trim_end_matches('/').to_ascii_lowercase());
        let origins: Vec<String> = origins.filter(|origin| !origin.is_empty()).collect();
        for origin in &origins {
            let is_origin =
                origin.parse::<Uri>().is_ok_and(|uri| uri.scheme().is_some() && uri.path() == "/")
                    && !origin.contains('*');
            ensure!(
                is_origin || origin == "*",
                "LARDER_CORS_ORIGINS: `{origin}` is not an origin such as https://app.example"
            );
        }
        Ok(Some(Self { origins }))
    }

    pub fn apply(&self, request: &RequestHead, response: &mut HeaderMap) {
        // Also without an Origin, or a shared cache would give that answer to a browser.
        let names: Vec<&[u8]> =
            response.get_all(VARY).map(HeaderValue::as_bytes).chain([&b"Origin"[..]]).collect();
        response
            .insert(VARY, HeaderValue::from_bytes(&names.join(&b", "[..])).expect("they were header values"));

        let is_listed =
            |origin: &&HeaderValue| self.origins.iter().any(|listed| listed == "*" || *origin == listed);
        let Some(origin) = request.headers().get(ORIGIN).filter(is_listed) else { return };
        response.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        response.insert(ACCESS_CONTROL_EXPOSE_HEADERS, EXPOSED);
        if let Some(methods) = response.get(ALLOW).filter(|_| request.method == Method::OPTIONS).cloned() {
            response.insert(ACCESS_CONTROL_ALLOW_METHODS, methods);
            response.insert(ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
            if let Some(wanted) = request.headers().get(ACCESS_CONTROL_REQUEST_HEADERS) {
                response.insert(ACCESS_CONTROL_ALLOW_HEADERS, wanted.clone());
            }
        }
    }
}
