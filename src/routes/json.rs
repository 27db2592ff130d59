//! Reads a request's JSON without changing it: numbers keep their digits, and objects their repeated keys.

use std::borrow::Cow;
use std::fmt;

use actix_web::http::StatusCode;
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::http::Problem;

pub const DEEPEST: usize = 64;

pub fn bad_json(detail: impl Into<String>) -> Problem {
    Problem::new(StatusCode::BAD_REQUEST, "invalid_json", detail)
}

/// `None` for an empty body.
pub fn read_body(body: &[u8]) -> Result<Option<&RawValue>, Problem> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    if body.is_empty() {
        return Ok(None);
    }
    let json =
        serde_json::from_slice(body).map_err(|error| bad_json(format!("The body is not JSON: {error}.")))?;
    if depth(body) > DEEPEST {
        return Err(bad_json(format!("The body is nested more than {DEEPEST} levels deep.")));
    }
    Ok(Some(json))
}

/// The value that the names lead to.
pub fn find<'a>(json: &'a [u8], path: &[String]) -> Option<&'a RawValue> {
    path.iter()
        .try_fold(serde_json::from_slice(json).ok()?, |json, name| Object::read(json)?.get(name).ok()?)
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

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

/// An object's members, as they were written.
pub struct Object<'a>(Vec<(Name<'a>, &'a RawValue)>);

impl<'a> Object<'a> {
    /// `None` if `json` is something else.
    pub fn read(json: &'a RawValue) -> Option<Self> {
        serde_json::from_str(json.get()).ok()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| &*name.0)
    }

    /// The error completes a sentence about the member.
    pub fn get(&self, wanted: &str) -> Result<Option<&'a RawValue>, &'static str> {
        let mut values = self.0.iter().filter(|(name, _)| name.0 == wanted).map(|&(_, value)| value);
        let first = values.next();
        match values.all(|other| Some(other.get()) == first.map(RawValue::get)) {
            true => Ok(first),
            false => Err("is given more than once, with different values"),
        }
    }
}

impl<'a> Deserialize<'a> for Object<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Object<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut members: M) -> Result<Self, M::Error> {
        while let Some(member) = members.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_repeated_member_must_agree_with_itself() {
        let json = serde_json::from_str(r#"{"a": 1, "b": 2, "\u0061": 3, "b": 2}"#).unwrap();
        let object = Object::read(json).unwrap();
        assert!(object.get("a").is_err());
        assert_eq!(object.get("b").unwrap().unwrap().get(), "2");
        assert!(object.get("c").unwrap().is_none());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn brackets_in_strings_are_not_nesting(text in "[\\[{\"\\\\]{0,12}", levels in 0..9usize) {
            let json = format!("{}{}{}", "[".repeat(levels), serde_json::to_string(&text).unwrap(), "]".repeat(levels));
            prop_assert_eq!(depth(json.as_bytes()), levels);
        }
    }
}
