//! Kinds of header, by their names in lower case.

/// It is about one connection, as in RFC 9110, or is between Larder and its middleware.
pub fn is_hop_by_hop(name: &str) -> bool {
    matches!(
        name,
        "connection"
            | "keep-alive"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "proxy-connection"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
    ) || name.starts_with("larder-")
}

/// It tells some cache whether or how to keep a response.
pub fn is_about_keeping(name: &str) -> bool {
    matches!(
        name,
        "age"
            | "cache-status"
            | "edge-control"
            | "etag"
            | "expires"
            | "pragma"
            | "surrogate-control"
            | "vary"
            | "x-accel-expires"
            | "x-cache"
    ) || name.ends_with("cache-control")
}
