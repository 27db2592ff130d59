//! Finds each parameter's value in a request. Values stay text: Postgres parses them.

use std::borrow::Cow;

use matchit::Params;
use serde_json::value::RawValue;
use tokio_postgres::types::Type;

use super::file::{Origin, RouteFile};
use super::json::{Object, bad_json, read_body};
use super::literal::{self, Refusal};
use crate::http::Problem;
use crate::inspect::Inspection;
use crate::postgres::{Text, Uses};
use crate::url;

const NOT_UTF8: &str = "is not UTF-8";

type FindClaim<'a> = &'a dyn Fn(&str) -> Option<&'a RawValue>;

pub struct Sources<'a> {
    pub path: &'a Params<'a, 'a>,
    pub query: &'a str,
    /// Empty if there is none.
    pub body: &'a [u8],
    /// Looks up a claim of the caller's token. Without a token every claim is null.
    pub claim: Option<FindClaim<'a>>,
}

impl Sources<'_> {
    pub fn bind(&self, file: &RouteFile, inspection: &Inspection) -> Result<Vec<Text>, Problem> {
        let body = read_body(self.body)?;
        let fields = body.and_then(Object::read);
        let value = |((name, origin), kind): ((&str, &Origin), &Type)| -> Result<Option<String>, Problem> {
            let invalid = |refusal: Refusal| Problem::parameter("invalid_parameter", name, &refusal);
            let (found, default) = match origin {
                Origin::Path(index) => return self.in_path(*index, kind).map(Some).map_err(invalid),
                Origin::Claim(claim) => {
                    let Some(find) = self.claim else { return Ok(None) };
                    let text = find(claim).and_then(|json| literal::from_json(json, kind).ok()?);
                    return text.map(Some).ok_or_else(|| Problem::bad_claim(claim));
                }
                Origin::WholeBody => {
                    let text = body.map(|body| body.get().to_owned());
                    return text.map(Some).ok_or_else(|| bad_json("The request needs a JSON body."));
                }
                Origin::Field { path, default } => (in_body(fields.as_ref(), path, kind), default),
                Origin::Named { default } => (self.named(name, fields.as_ref(), kind), default),
            };
            match found.map_err(invalid)? {
                Some(value) => Ok(value),
                None if body.is_some() && fields.is_none() => {
                    Err(bad_json("The body must be a JSON object."))
                }
                None => default
                    .clone()
                    .ok_or_else(|| Problem::parameter("missing_parameter", name, "is required")),
            }
        };
        let checked = |(parameter, uses): (((&str, &Origin), &Type), &Uses)| {
            let (((name, _), kind), text) = (parameter, value(parameter)?);
            let check = |text: &String| {
                literal::check_dates(text, kind, uses.has(Uses::DATE), &inspection.date_fields)
            };
            text.iter()
                .try_for_each(check)
                .map_err(|why| Problem::parameter("invalid_parameter", name, &why))?;
            Ok(Text(text))
        };
        file.parameter_names()
            .zip(&file.origins)
            .zip(&inspection.parameters)
            .zip(&inspection.uses)
            .map(checked)
            .collect()
    }

    fn in_path(&self, index: usize, kind: &Type) -> Result<String, Refusal> {
        let (_, escaped) = self.path.iter().nth(index).expect("the router matched this shape");
        literal::from_text(url::decode(escaped).map_err(|_| NOT_UTF8)?, kind)
    }

    /// From the query string or the body. If both have it, they must agree.
    fn named(&self, name: &str, fields: Option<&Object<'_>>, kind: &Type) -> Result<Found, Refusal> {
        let texts = query_values(self.query, name).collect::<Option<Vec<_>>>().ok_or(NOT_UTF8)?;
        let in_body = in_body(fields, &[name], kind)?;
        if texts.is_empty() {
            return Ok(in_body);
        }
        let in_query = Some(Some(literal::from_texts(texts, kind)?));
        if in_body.is_some() && in_body != in_query {
            return Err("has one value in the query string and another in the body".into());
        }
        Ok(in_query)
    }
}

/// `None` if it is absent, and `Some(None)` if it is null.
type Found = Option<Option<String>>;

fn in_body(object: Option<&Object<'_>>, path: &[impl AsRef<str>], kind: &Type) -> Result<Found, Refusal> {
    let (Some(object), [name, rest @ ..]) = (object, path) else { return Ok(None) };
    match object.get(name.as_ref())? {
        Some(json) if rest.is_empty() => literal::from_json(json, kind).map(Some),
        Some(json) if json.get() != "null" => {
            let inner =
                Object::read(json).ok_or_else(|| format!("needs `{}` to be an object", name.as_ref()))?;
            in_body(Some(&inner), rest, kind)
        }
        _ => Ok(None),
    }
}

/// Each value of one key. `None` stands for a value that is not UTF-8.
fn query_values<'a>(query: &'a str, name: &'a str) -> impl Iterator<Item = Option<Cow<'a, str>>> {
    fn decode(text: &str) -> Option<Cow<'_, str>> {
        if text.contains('+') {
            return Some(url::decode(&text.replace('+', " ")).ok()?.into_owned().into());
        }
        url::decode(text).ok()
    }
    query
        .split('&')
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
        .filter(move |(key, _)| decode(key).is_some_and(|key| key.strip_suffix("[]").unwrap_or(&key) == name))
        .map(|(_, value)| decode(value))
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn query_values_come_back_as_they_were_sent(values in prop::collection::vec("\\PC{0,8}", 0..4)) {
            let pairs: Vec<_> = values.iter().map(|value| format!("qq=x&q={}", utf8_percent_encode(value, NON_ALPHANUMERIC))).collect();
            let query = pairs.join("&").replace("%20", "+");
            prop_assert_eq!(query_values(&query, "q").flatten().collect::<Vec<_>>(), values);
        }
    }
}
