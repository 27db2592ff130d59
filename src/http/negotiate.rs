//! Reads the request headers that choose among answers.

use actix_web::http::header::{ACCEPT_ENCODING, CACHE_CONTROL, HeaderMap, HeaderName, IF_NONE_MATCH};

use crate::body::Encoding;

/// The members of a list, which may be spread over several lines.
pub fn members(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    headers.get_all(name).flat_map(|line| line.as_bytes().split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

pub fn preferred_encoding(headers: &HeaderMap) -> Encoding {
    let (mut weights, mut others) = ([None; 3], None);
    for member in members(headers, ACCEPT_ENCODING) {
        let mut parts = member.split(|&byte| byte == b';').map(<[u8]>::trim_ascii);
        let name = parts.next().unwrap_or_default();
        let weight =
            parts.next().map_or(Some(1.0), |q| str::from_utf8(q.get(2..)?).ok()?.parse::<f32>().ok());
        match Encoding::ALL.iter().position(|encoding| name.eq_ignore_ascii_case(encoding.name().as_bytes()))
        {
            Some(index) => weights[index] = weight,
            None if name == b"*" => others = weight,
            None => {}
        }
    }
    // Of equal weights the last wins, which is the smallest.
    let mut best = (Encoding::Identity, f32::MIN_POSITIVE);
    for (encoding, weight) in Encoding::ALL.into_iter().zip(weights) {
        if let Some(weight) = weight.or(others).filter(|&weight| weight >= best.1) {
            best = (encoding, weight);
        }
    }
    best.0
}

/// Whether `If-None-Match` names this ETag, by the weak comparison of RFC 9110.
pub fn already_has(headers: &HeaderMap, etag: &[u8]) -> bool {
    members(headers, IF_NONE_MATCH).any(|tag| tag == b"*" || tag.strip_prefix(b"W/").unwrap_or(tag) == etag)
}

/// Whether the client asks for an answer that was confirmed after its request arrived.
pub fn demands_current(headers: &HeaderMap) -> bool {
    members(headers, CACHE_CONTROL)
        .any(|rule| rule.eq_ignore_ascii_case(b"no-cache") || rule.eq_ignore_ascii_case(b"max-age=0"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(name: HeaderName, lines: &[&str]) -> HeaderMap {
        let mut headers = HeaderMap::new();
        lines.iter().for_each(|line| headers.append(name.clone(), line.parse().unwrap()));
        headers
    }

    #[test]
    fn the_encoding_with_the_highest_weight_wins() {
        for (line, expected) in [
            ("", Encoding::Identity),
            ("deflate, zstd", Encoding::Identity),
            ("GZIP", Encoding::Gzip),
            ("gzip, deflate, br", Encoding::Brotli),
            ("br;q=0.5, gzip", Encoding::Gzip),
            ("br ; q=0, gzip;q=0", Encoding::Identity),
            ("*, br;q=0", Encoding::Gzip),
            ("identity, gzip;q=0.1", Encoding::Identity),
            ("gzip;q=x", Encoding::Identity),
        ] {
            assert_eq!(preferred_encoding(&headers(ACCEPT_ENCODING, &[line])), expected, "{line}");
        }
    }

    #[test]
    fn if_none_match_takes_lists_weak_tags_and_a_star() {
        let has = |lines| already_has(&headers(IF_NONE_MATCH, lines), b"\"a\"");
        assert!(has(&["\"a\""]) && has(&["\"b\", W/\"a\""]) && has(&["\"b\"", "\"a\""]) && has(&["*"]));
        assert!(!has(&[]) && !has(&["a"]) && !has(&["\"ab\""]));
    }
}
