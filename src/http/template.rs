//! A response header that a route declares, with places for the columns of its row.

use std::collections::HashMap;

use actix_web::http::header::{HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde_json::value::RawValue;
use tracing::warn;

use super::names::{is_about_keeping, is_hop_by_hop};

/// Proxies refuse an answer with much more.
const LONGEST_VALUE: usize = 8 << 10;
/// For a column inside other text, where a slash, a quote or a semicolon would mean something.
const ALL_BUT_UNRESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct HeaderTemplate {
    /// In lower case.
    pub name: String,
    /// Text and the names of columns in turn, with text first and last.
    parts: Vec<String>,
}

impl HeaderTemplate {
    /// From `Name: value`.
    pub fn parse(line: &str) -> Option<Self> {
        let (name, value) = line.split_once(':')?;
        let (name, mut rest) = (HeaderName::try_from(name.trim()).ok()?, value.trim());
        HeaderValue::try_from(rest).ok().filter(|value| !value.is_empty() && value.len() <= LONGEST_VALUE)?;
        let mut parts = vec![String::new()];
        let is_column =
            |name: &str| !name.is_empty() && name.chars().all(|it| it.is_alphanumeric() || it == '_');
        while let Some(first) = rest.chars().next() {
            match rest.strip_prefix('{').and_then(|it| it.split_once('}')).filter(|(name, _)| is_column(name))
            {
                Some((column, after)) => {
                    parts.extend([column.to_owned(), String::new()]);
                    rest = after;
                }
                None => {
                    parts.last_mut()?.push(first);
                    rest = &rest[first.len_utf8()..];
                }
            }
        }
        Some(Self { name: name.as_str().to_owned(), parts })
    }

    /// Whether only Larder may set it. The body is always JSON, so its type can only be a kind of JSON.
    pub fn is_reserved(&self) -> bool {
        let name = self.name.as_str();
        let is_json = |text: &str| {
            let media_type = text.split(';').next().unwrap_or_default().trim();
            !text.contains(',') && media_type.starts_with("application/") && media_type.ends_with("json")
        };
        is_hop_by_hop(name)
            || is_about_keeping(name)
            || ["content-encoding", "content-length", "content-range", "date"].contains(&name)
            || name.starts_with("access-control-")
            || name.starts_with("x-accel-")
            || name == "content-type" && !matches!(&self.parts[..], [text] if is_json(text))
    }

    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().skip(1).step_by(2).map(String::as_str)
    }

    /// `None` if one of its columns is null, or would make a URL lead elsewhere. No escape helps against that.
    fn fill(&self, row: &HashMap<String, &RawValue>) -> Option<(HeaderName, HeaderValue)> {
        let is_whole = matches!(&self.parts[..], [before, _, after] if before.is_empty() && after.is_empty());
        let mut value = self.parts[0].clone();
        for [column, after] in self.parts[1..].as_chunks().0 {
            let json = Some(row.get(column)?.get()).filter(|&json| json != "null")?;
            let text: String = serde_json::from_str(json).unwrap_or_else(|_| json.to_owned());
            value.extend(utf8_percent_encode(&text, if is_whole { CONTROLS } else { ALL_BUT_UNRESERVED }));
            value.push_str(after);
        }
        let detours = |url: &str| {
            url.split(['/', '?', '#', '<', '>']).filter(|segment| *segment == "..").count()
                + usize::from(url.starts_with("//"))
        };
        let plain = || Vec::from_iter(self.parts.iter().step_by(2).map(String::as_str)).join("x");
        if !is_whole && detours(&value) > 0 && detours(&value) > detours(&plain()) {
            return None;
        } else if value.len() > LONGEST_VALUE {
            warn!(header = self.name, "a header is left out, because it is longer than 8 KiB");
            return None;
        }
        Some((self.name.parse().ok()?, value.try_into().ok()?))
    }
}

/// The headers for a row, which is a JSON object.
pub fn fill_all<'a>(
    templates: impl Iterator<Item = &'a HeaderTemplate>,
    row: &[u8],
) -> Vec<(HeaderName, HeaderValue)> {
    let row = serde_json::from_slice(row).unwrap_or_default();
    templates.filter_map(|template| template.fill(&row)).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn filled(line: &str, value: serde_json::Value) -> Option<String> {
        let template = HeaderTemplate::parse(line).unwrap();
        let headers = fill_all([&template].into_iter(), json!({"v": value}).to_string().as_bytes());
        headers.first().map(|(_, value)| value.to_str().unwrap().to_owned())
    }

    #[test]
    fn a_column_is_escaped_for_its_place() {
        assert_eq!(filled("A: /x/{v}", json!("/a b?é")).unwrap(), "/x/%2Fa%20b%3F%C3%A9");
        assert_eq!(
            filled("A: {v}", json!("https://x/?a=%20\r\nB: é")).unwrap(),
            "https://x/?a=%20%0D%0AB: %C3%A9"
        );
        assert_eq!(filled(r#"A: {"n": {v}}"#, json!(1.5)).unwrap(), r#"{"n": 1.5}"#);
        assert_eq!(filled("A: /x/.{v}/y", json!(".")), None);
        assert_eq!(filled("A: /x/{v}.json", json!(".")).unwrap(), "/x/..json");
        for value in [json!(null), json!(""), json!("..")] {
            assert_eq!(filled("A: /{v}/x", value), None);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_comes_back_from_its_place(text in "\\PC{0,20}[\\x00-\\x7f]{0,20}") {
            let value = filled("A: <{v}>", json!(text)).unwrap();
            let inside = &value[1..value.len() - 1];
            prop_assert!(!inside.contains(['<', '>', ';', ',', '"', '/', ' ']));
            prop_assert_eq!(crate::url::decode(inside).unwrap(), text);
        }
    }
}
