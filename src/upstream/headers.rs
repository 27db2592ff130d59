//! Which headers cross between a client and the app. actix-web and hyper have their own types for them.

use std::net::IpAddr;

use actix_web::dev::RequestHead;
use actix_web::http::header as outer;
use hyper::header::{self as inner, HeaderMap, HeaderName, HeaderValue};

use crate::http::members;
use crate::http::names::{is_about_keeping, is_hop_by_hop};

pub type Header = (outer::HeaderName, outer::HeaderValue);

pub const FORWARDED_HOST: &str = "x-forwarded-host";
pub const FORWARDED_PROTO: &str = "x-forwarded-proto";
const FORWARDED_FOR: &str = "x-forwarded-for";

/// The request's headers that `is_sent` accepts, and what a proxy adds that is the same for any client.
pub fn to_app(
    request: &RequestHead,
    authority: &HeaderValue,
    is_sent: impl Fn(&outer::HeaderName) -> bool,
) -> HeaderMap {
    let mut headers = HeaderMap::with_capacity(request.headers().len() + 6);
    for (name, value) in request.headers() {
        // An app that reads CGI variables takes an underscore for a hyphen.
        let is_own =
            is_hop_by_hop(name.as_str()) || name.as_str().starts_with("larder_") || name == outer::EXPECT;
        if is_sent(name)
            && !is_own
            && let (Ok(name), Ok(value)) =
                (HeaderName::from_bytes(name.as_ref()), HeaderValue::from_bytes(value.as_bytes()))
        {
            headers.append(name, value);
        }
    }
    let host = headers.entry(inner::HOST).or_insert_with(|| authority.clone()).clone();
    headers.entry(const { HeaderName::from_static(FORWARDED_HOST) }).or_insert(host);
    headers
        .entry(const { HeaderName::from_static(FORWARDED_PROTO) })
        .or_insert(const { HeaderValue::from_static("http") });
    headers.append(inner::VIA, const { HeaderValue::from_static("1.1 larder") });
    headers
}

/// Whether `Connection` says that the header is for this hop alone.
pub fn is_for_this_hop(request: &RequestHead, name: &outer::HeaderName) -> bool {
    members(request.headers(), outer::CONNECTION).any(|listed| listed.eq_ignore_ascii_case(name.as_ref()))
        && ![outer::HOST, outer::CONTENT_LENGTH].contains(name)
}

/// Adds the client's address to the lists of those that the request has come through.
pub fn add_client(headers: &mut HeaderMap, client: IpAddr) {
    let mut append = |name: HeaderName, item: String| {
        let mut list: Vec<&[u8]> = headers.get_all(&name).iter().map(HeaderValue::as_bytes).collect();
        list.push(item.as_bytes());
        let value = HeaderValue::from_bytes(&list.join(&b", "[..])).expect("they were values of a header");
        headers.insert(name, value);
    };
    append(const { HeaderName::from_static(FORWARDED_FOR) }, client.to_string());
    if headers.contains_key(inner::FORWARDED) {
        let node = if client.is_ipv6() { format!("for=\"[{client}]\"") } else { format!("for={client}") };
        headers.append(inner::FORWARDED, node.try_into().expect("it is ASCII"));
    }
}

/// The members of a list in the app's response.
pub fn listed(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    headers
        .get_all(name)
        .into_iter()
        .filter_map(|line| line.to_str().ok())
        .flat_map(|line| line.split(','))
        .map(str::trim)
}

/// The response's end-to-end headers. If Larder `has_cors`, the app's own are left out.
pub fn from_app(headers: &HeaderMap, has_cors: bool) -> impl Iterator<Item = Header> {
    let for_this_hop: Vec<&str> = listed(headers, inner::CONNECTION).collect();
    let is_left_out = move |name: &str| {
        is_hop_by_hop(name)
            || for_this_hop.iter().any(|it| it.eq_ignore_ascii_case(name))
            || has_cors && name.starts_with("access-control-")
    };
    let crossing = headers.iter().filter(move |(name, _)| !is_left_out(name.as_str()));
    crossing
        .filter_map(|(name, value)| Some((name.as_str().try_into().ok()?, value.as_bytes().try_into().ok()?)))
}

/// Whether it holds for any request that is given the same answer later.
pub fn is_replayed(name: &str) -> bool {
    const OF_ONE_RESPONSE: [&str; 10] = [
        "accept-ranges",
        "content-length",
        "date",
        "last-modified",
        "retry-after",
        "server-timing",
        "traceparent",
        "tracestate",
        "x-response-time",
        "x-runtime",
    ];
    let is_an_id = ["request-id", "requestid", "correlation-id", "trace-id", "traceid"]
        .iter()
        .any(|end| name.ends_with(end));
    !(OF_ONE_RESPONSE.contains(&name) || is_an_id || name.contains("ratelimit") || is_about_keeping(name))
}
