//! Finds each parameter's value in a request. Values stay text: Postgres parses them.

use std::borrow::Cow;
use std::collections::HashMap;

use actix_web::http::StatusCode;
use matchit::Params;
use percent_encoding::percent_decode_str;
use serde_json::value::RawValue;
use tokio_postgres::types::{Kind, Type};

use super::file::{Origin, RouteFile};
use crate::http::Problem;

use crate::postgres::{Text, base_type};

const DEEPEST_JSON: usize = 64;

type Fields<'a> = HashMap<String, &'a RawValue>;

pub struct Sources<'a> {
    pub path: &'a Params<'a, 'a>,
    pub query: &'a str,
    /// Empty if there is none.
    pub body: &'a [u8],
    /// Looks up a claim of the caller's token.
    pub claim: &'a dyn Fn(&str) -> Option<&'a serde_json::Value>,
}

impl Sources<'_> {
    /// `types` are those of the statement's parameters.
    pub fn bind(&self, file: &RouteFile, types: &[Type]) -> Result<Vec<Text>, Problem> {
        let body = read_json(self.body)?;
        let fields: Option<Fields<'_>> = body.and_then(|body| serde_json::from_str(body.get()).ok());
        let value = |((name, origin), kind): ((&str, &Origin), &Type)| -> Result<Option<String>, Problem> {
            let kind = base_type(kind);
            let invalid = |complaint: &str| Problem::parameter("invalid_parameter", name, complaint);
            let not_text = || invalid("is not UTF-8");
            match origin {
                Origin::Path(index) => {
                    let (_, escaped) = self.path.iter().nth(*index).expect("the router matched this shape");
                    let text = percent_decode_str(escaped).decode_utf8().map_err(|_| not_text())?;
                    Ok(Some(if is_array(kind) {
                        array_literal([Some(quote(&text))])
                    } else {
                        text.into_owned()
                    }))
                }
                Origin::Claim(claim) => {
                    let json =
                        (self.claim)(claim).and_then(|value| serde_json::value::to_raw_value(value).ok());
                    json.and_then(|json| from_json(&json, kind).ok()?)
                        .map(Some)
                        .ok_or_else(|| Problem::bad_claim(claim))
                }
                Origin::WholeBody => match body {
                    Some(body) => Ok(Some(body.get().to_owned())),
                    None => Err(bad_json("The request needs a JSON body.".into())),
                },
                Origin::Named { default } => {
                    let mut given =
                        query_values(self.query, name).collect::<Option<Vec<_>>>().ok_or_else(not_text)?;
                    match (given.len(), fields.as_ref().and_then(|fields| fields.get(name))) {
                        (1.., _) if is_array(kind) => {
                            Ok(Some(array_literal(given.iter().map(|text| Some(quote(text))))))
                        }
                        (1, _) => Ok(given.pop().map(Cow::into_owned)),
                        (2.., _) => Err(invalid("is given more than once")),
                        (_, Some(json)) => from_json(json, kind).map_err(invalid),
                        _ if body.is_some() && fields.is_none() => {
                            Err(bad_json("The body must be a JSON object.".into()))
                        }
                        _ => default
                            .clone()
                            .ok_or_else(|| Problem::parameter("missing_parameter", name, "is required")),
                    }
                }
            }
        };
        file.parameter_names()
            .zip(&file.origins)
            .zip(types)
            .map(|parameter| value(parameter).map(Text))
            .collect()
    }
}

fn bad_json(detail: String) -> Problem {
    Problem::new(StatusCode::BAD_REQUEST, "invalid_json", detail)
}

fn read_json(body: &[u8]) -> Result<Option<&RawValue>, Problem> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    if body.is_empty() {
        return Ok(None);
    }
    let json =
        serde_json::from_slice(body).map_err(|error| bad_json(format!("The body is not JSON: {error}.")))?;
    if depth(body) > DEEPEST_JSON {
        return Err(bad_json(format!("The body is nested more than {DEEPEST_JSON} levels deep.")));
    }
    Ok(Some(json))
}

/// Of valid JSON.
fn depth(json: &[u8]) -> usize {
    let (mut depth, mut deepest, mut in_string) = (0, 0, false);
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => drop(bytes.next()),
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth -= 1,
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}

/// Each value of one key. `None` stands for a value that is not UTF-8.
fn query_values<'a>(query: &'a str, name: &'a str) -> impl Iterator<Item = Option<Cow<'a, str>>> {
    fn decode(text: &str) -> Option<Cow<'_, str>> {
        if text.contains('+') {
            return Some(percent_decode_str(&text.replace('+', " ")).decode_utf8().ok()?.into_owned().into());
        }
        percent_decode_str(text).decode_utf8().ok()
    }
    query
        .split('&')
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
        .filter(move |(key, _)| decode(key).is_some_and(|key| key.strip_suffix("[]").unwrap_or(&key) == name))
        .map(|(_, value)| decode(value))
}

fn is_array(kind: &Type) -> bool {
    matches!(kind.kind(), Kind::Array(_))
}

/// Numbers keep every digit that the client wrote.
fn from_json(json: &RawValue, kind: &Type) -> Result<Option<String>, &'static str> {
    let text = json.get();
    match (text.as_bytes()[0], kind.kind()) {
        (b'n', _) => Ok(None),
        _ if [Type::JSON, Type::JSONB].contains(kind) => Ok(Some(text.to_owned())),
        (b'[', Kind::Array(element)) => {
            let element = base_type(element);
            let item = |item: &RawValue| match item.get().starts_with('[')
                && ![Type::JSON, Type::JSONB].contains(element)
            {
                true => from_json(item, kind),
                false => Ok(from_json(item, element)?.map(|text| quote(&text))),
            };
            let items: Vec<&RawValue> = serde_json::from_str(text).map_err(|_| "is not an array")?;
            Ok(Some(array_literal(items.into_iter().map(item).collect::<Result<Vec<_>, _>>()?)))
        }
        (_, Kind::Array(_)) => Err("must be an array"),
        (b'[' | b'{', _) => Err("must be a single value, not an array or object"),
        (b'"', _) => serde_json::from_str(text).map_err(|_| "is not valid Unicode"),
        // JSON has one kind of number, and some clients write every one with a fraction.
        _ if [Type::INT2, Type::INT4, Type::INT8].contains(kind) => {
            Ok(Some(text.strip_suffix(".0").unwrap_or(text).to_owned()))
        }
        _ => Ok(Some(text.to_owned())),
    }
}

fn quote(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

fn array_literal(items: impl IntoIterator<Item = Option<String>>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.unwrap_or("NULL".into())).collect();
    format!("{{{}}}", items.join(","))
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn json_becomes_the_text_that_postgres_reads() {
        let text = |json, kind| from_json(serde_json::from_str(json).unwrap(), &kind);
        assert_eq!(
            text("0.10000000000000000000001", Type::NUMERIC).unwrap().unwrap(),
            "0.10000000000000000000001"
        );
        assert_eq!(
            text(r#"["a\"}", null, "NULL"]"#, Type::TEXT_ARRAY).unwrap().unwrap(),
            r#"{"a\"}",NULL,"NULL"}"#
        );
        assert_eq!(text("[[1],[2.0]]", Type::INT4_ARRAY).unwrap().unwrap(), r#"{{"1"},{"2"}}"#);
        assert_eq!(text(r#""a""#, Type::JSONB).unwrap().unwrap(), r#""a""#);
        assert!(text("{}", Type::TEXT).is_err() && text("1", Type::INT4_ARRAY).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn query_values_come_back_as_they_were_sent(values in prop::collection::vec("\\PC{0,8}", 0..4)) {
            let pairs: Vec<_> = values.iter().map(|value| format!("qq=x&q={}", utf8_percent_encode(value, NON_ALPHANUMERIC))).collect();
            let query = pairs.join("&").replace("%20", "+");
            prop_assert_eq!(query_values(&query, "q").flatten().collect::<Vec<_>>(), values);
        }

        #[test]
        fn brackets_in_strings_are_not_nesting(text in "[\\[{\"\\\\]{0,12}", levels in 0..9usize) {
            let json = format!("{}{}{}", "[".repeat(levels), serde_json::to_string(&text).unwrap(), "]".repeat(levels));
            prop_assert_eq!(depth(json.as_bytes()), levels);
        }
    }
}
