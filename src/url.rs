//! The parts that all URLs here have in common.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

#[derive(Debug, thiserror::Error)]
#[error("it has a bad percent-escape")]
pub struct NotUtf8;

pub fn decode(text: &str) -> Result<Cow<'_, str>, NotUtf8> {
    percent_decode_str(text).decode_utf8().map_err(|_| NotUtf8)
}

/// The host, with the brackets of an IPv6 address taken off, and the port if there is one.
pub fn split_host(address: &str) -> (&str, Option<&str>) {
    let split = address.rsplit_once(':').filter(|_| !address.ends_with(']'));
    (split.map_or(address, |(host, _)| host).trim_matches(['[', ']']), split.map(|(_, port)| port))
}

/// The reverse of [`split_host`].
pub fn join_host(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipv6_address_is_not_split_at_its_own_colons() {
        assert_eq!(["a", "a:1"].map(split_host), [("a", None), ("a", Some("1"))]);
        assert_eq!(["[::1]", "[::1]:7"].map(split_host), [("::1", None), ("::1", Some("7"))]);
        assert_eq!([join_host("a", 1), join_host("::1", 7)], ["a:1", "[::1]:7"]);
    }
}
