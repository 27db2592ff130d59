//! Successful responses and their headers.

use actix_web::HttpResponse;
use actix_web::body::BoxBody;
use actix_web::http::StatusCode;
use actix_web::http::header::{
    CACHE_CONTROL, CONTENT_ENCODING, CONTENT_TYPE, ETAG, HeaderMap, HeaderName, HeaderValue, IF_MATCH, VARY,
};

use super::negotiate::already_has;
use super::template::{HeaderTemplate, fill_all};
use super::{Precondition, Problem, sending};
use crate::body::{Body, Encoding};
use crate::cache::{Bypass, Outcome, Tier};
use crate::head::Head;

/// What one route says about all of its answers.
pub struct RouteHeaders {
    cache_control: HeaderValue,
    when_stale: HeaderValue,
    vary: HeaderValue,
    is_read: bool,
    fixed: Vec<(HeaderName, HeaderValue)>,
    /// Those that name a column.
    templates: Vec<HeaderTemplate>,
}

impl RouteHeaders {
    /// `vary` names the request headers that choose among the answers.
    pub fn for_reads(is_public: bool, max_age: Option<u32>, vary: &[&str]) -> Self {
        let when_stale = if is_public { "no-cache" } else { "private, no-store" };
        let scope = if is_public { "public" } else { "private" };
        Self {
            cache_control: max_age.map_or(HeaderValue::from_static(when_stale), |seconds| {
                format!("{scope}, max-age={seconds}").try_into().expect("it is ASCII")
            }),
            when_stale: HeaderValue::from_static(when_stale),
            vary: [vary, &["Accept-Encoding"]]
                .concat()
                .join(", ")
                .try_into()
                .expect("they are names of headers"),
            fixed: Vec::new(),
            templates: Vec::new(),
            is_read: true,
        }
    }

    pub fn for_writes() -> Self {
        let no_store = HeaderValue::from_static("no-store");
        Self {
            cache_control: no_store.clone(),
            when_stale: no_store,
            is_read: false,
            ..Self::for_reads(false, None, &["Authorization"])
        }
    }

    pub fn with(self, declared: &[HeaderTemplate]) -> Self {
        let (fixed, templates): (Vec<_>, _) =
            declared.iter().cloned().partition(|it| it.columns().next().is_none());
        Self { fixed: fill_all(fixed.iter(), b"{}"), templates, ..self }
    }

    pub fn forbid_keeping(&self, headers: &mut HeaderMap) {
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("private, no-store"));
        headers.insert(VARY, self.vary.clone());
    }

    /// It is made once for a body, so a hit reads no JSON.
    fn head_of<'a>(&self, body: &'a Body) -> Option<&'a Head> {
        let fill = || Head { status: None, headers: fill_all(self.templates.iter(), &body.plain()) };
        if self.templates.is_empty() { body.head.get() } else { Some(body.head.get_or_init(fill)) }
    }
}

/// `body` must be ready for `wanted`.
pub fn success(
    request: &HeaderMap,
    rules: &RouteHeaders,
    status: StatusCode,
    body: Option<&Body>,
    wanted: Encoding,
    is_stale: bool,
) -> Result<HttpResponse, Problem> {
    let head = body.and_then(|body| rules.head_of(body));
    let status = head.and_then(|head| head.status).unwrap_or(status);
    let mut response = HttpResponse::new(status);
    let headers = response.headers_mut();
    for (name, value) in rules.fixed.iter().chain(head.iter().flat_map(|head| &head.headers)) {
        headers.append(name.clone(), value.clone());
    }
    headers.insert(CACHE_CONTROL, if is_stale { &rules.when_stale } else { &rules.cache_control }.clone());
    headers.insert(VARY, rules.vary.clone());
    let Some(body) = body.filter(|_| status != StatusCode::NO_CONTENT) else { return Ok(response) };

    let encoding = body.encoding_for(wanted);
    if rules.is_read && status.is_success() {
        let etag = body.etag(encoding);
        headers.insert(ETAG, HeaderValue::from_maybe_shared(etag.clone()).expect("it is ASCII"));
        if request.contains_key(IF_MATCH) {
            Precondition::if_match(request).check(Some(body))?;
        }
        if already_has(request, etag) {
            *response.status_mut() = StatusCode::NOT_MODIFIED;
            return Ok(response);
        }
    }
    // An app's answer has its own type, or none.
    if head.is_none_or(|head| head.status.is_none())
        && (rules.fixed.is_empty() || !headers.contains_key(CONTENT_TYPE))
    {
        headers.insert(CONTENT_TYPE, const { HeaderValue::from_static("application/json") });
    }
    if encoding != Encoding::Identity {
        headers.insert(CONTENT_ENCODING, HeaderValue::from_static(encoding.name()));
    }
    let form = body.form(encoding).expect("the body was made ready");
    // A write has committed by now, so it must not be told to try again.
    let content = sending::send(body, form).or_else(|| (!rules.is_read).then(|| BoxBody::new(form.clone())));
    let content = content.ok_or_else(|| Problem::overloaded("Too many large answers are being sent."))?;
    Ok(response.set_body(content))
}

/// Adds `X-Cache`, and `Cache-Status` as in RFC 9211.
pub fn label_outcome(response: &mut HttpResponse, outcome: Outcome) {
    macro_rules! values {
        ($short:literal, $status:literal) => {
            const { (HeaderValue::from_static($short), HeaderValue::from_static(concat!("Larder; ", $status))) }
        };
    }
    let (short, status) = match outcome {
        Outcome::Hit(Tier::Memory) => values!("HIT", "hit; detail=memory"),
        Outcome::Hit(Tier::Redis) => values!("HIT", "hit; detail=redis"),
        Outcome::Miss => values!("MISS", "fwd=miss"),
        Outcome::Bypass(Bypass::BreakerOpen) => values!("BYPASS", "fwd=bypass; detail=breaker-open"),
        Outcome::Bypass(Bypass::RedisFailed) => values!("BYPASS", "fwd=bypass; detail=redis-failed"),
        Outcome::Bypass(Bypass::FeedLate) => values!("BYPASS", "fwd=bypass; detail=feed-late"),
        Outcome::Bypass(Bypass::Unwatched) => values!("BYPASS", "fwd=bypass; detail=unwatched"),
        Outcome::Stale => values!("STALE", "hit; detail=stale-if-error"),
    };
    let headers = response.headers_mut();
    headers.insert(const { HeaderName::from_static("x-cache") }, short);
    headers.insert(const { HeaderName::from_static("cache-status") }, status);
}
