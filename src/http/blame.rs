//! Finds which of a request's values, if any, made a running statement fail. Postgres does not say.

use serde_json::Value;
use tokio_postgres::error::DbError;
use tokio_postgres::types::{Kind, Type};

use crate::postgres::{Uses, base_type, is_raised};

/// The largest entry of a B-tree index, less room for other columns.
const LARGE: usize = 2000;

/// One of the failed statement's parameters.
pub struct Parameter<'a> {
    pub name: &'a str,
    pub kind: &'a Type,
    pub uses: Uses,
    pub value: Option<&'a str>,
}

/// The parameters whose use and value can have caused the error. With none, stored data or the route did.
pub fn suspects<'a>(error: &DbError, parameters: &'a [Parameter<'a>]) -> Vec<&'a Parameter<'a>> {
    let used = || {
        parameters.iter().filter(|parameter| parameter.value.is_some() && parameter.uses != Uses::default())
    };
    let mut suspects: Vec<_> =
        used().filter(|parameter| is_raised(error) || parameter.can_cause(error)).collect();
    // A negative value explains more than another that only stands in the same sum.
    if error.code().code().starts_with("2201") && suspects.iter().any(|suspect| suspect.is_negative()) {
        suspects.retain(|suspect| suspect.is_negative());
    }
    suspects
}

impl Parameter<'_> {
    fn can_cause(&self, error: &DbError) -> bool {
        let (value, message) = (self.value.unwrap_or_default(), error.message());
        let (is_computed, is_part) = (self.uses.has(Uses::COMPUTED), self.uses.has(Uses::PART));
        let is_passed = self.uses.has(Uses::PASSED) || is_computed && self.has_parts();
        match error.code().code() {
            "21000" => is_passed || is_computed,
            "22001" => {
                is_part || (is_passed || is_computed) && value.chars().count() as f64 > first_number(message)
            }
            "22012" | "2201E" | "2201F" if is_part && self.uses.has(Uses::DIVISOR) => true,
            "22012" => {
                (is_passed || self.uses.has(Uses::DIVISOR)) && self.numbers().any(|number| number == 0.0)
            }
            "2201W" | "2201X" => self.uses.has(Uses::COUNT) || is_passed && self.is_negative(),
            "2201B" | "22025" | "22019" | "2200C" => {
                self.uses.has(Uses::PATTERN)
                    || is_passed && value.contains(|it: char| it.is_ascii_punctuation())
            }
            "2201E" | "2201F" | "2201G" | "22011" | "22013" | "22014" | "22016" => {
                (is_passed || is_computed) && self.numbers().any(|number| number <= 0.0)
            }
            "54000" => value.len() > LARGE / 2,
            _ if let Some(quoted) = quoted(message) => {
                // Only a text that was joined to another can be less than what was quoted.
                let is_cause = |text: &String| {
                    *text == quoted
                        || text.parse::<f64>().is_ok_and(|number| quoted.parse() == Ok(number))
                        || (is_computed || self.has_parts() || quoted.len() > 2)
                            && !quoted.is_empty()
                            && text.contains(&quoted)
                        || is_part && !text.is_empty() && quoted.contains(text)
                };
                self.texts().iter().any(is_cause)
            }
            "22003" if self.uses.has(Uses::COUNT) => {
                self.numbers().any(|number| number.abs() > i16::MAX.into())
            }
            "22003" => {
                let is_too_large = |number: f64| number.abs() >= largest(error);
                is_computed && !self.has_parts() && self.numbers().next().is_some()
                    || is_passed && self.numbers().any(is_too_large)
            }
            _ => is_computed || is_passed && self.has_parts(),
        }
    }

    fn has_parts(&self) -> bool {
        let kind = base_type(self.kind);
        matches!(kind.kind(), Kind::Array(_) | Kind::Composite(_)) || [Type::JSON, Type::JSONB].contains(kind)
    }

    /// The text that it is, and any that it holds, in lower case.
    fn texts(&self) -> Vec<String> {
        let value = self.value.unwrap_or_default();
        let mut texts = vec![value.to_owned()];
        let mut pending =
            Vec::from_iter(serde_json::from_str::<Value>(value).ok().filter(|_| self.has_parts()));
        while let Some(json) = pending.pop() {
            match json {
                Value::Array(items) => pending.extend(items),
                Value::Object(fields) => pending.extend(fields.into_values()),
                Value::String(text) => texts.push(text),
                other => texts.push(other.to_string()),
            }
        }
        texts.extend(value.contains("\"\"").then(String::new));
        texts.iter().map(|text| text.trim().to_lowercase()).collect()
    }

    /// The number that it is, or those that it holds.
    fn numbers(&self) -> impl Iterator<Item = f64> {
        let has_parts = self.has_parts();
        let parts =
            self.value.unwrap_or_default().split(move |it: char| has_parts && "{}[]():,\"".contains(it));
        parts.filter_map(|part| part.trim().parse().ok())
    }

    fn is_negative(&self) -> bool {
        self.numbers().any(|number| number < 0.0)
    }
}

/// What a message quotes, in lower case.
fn quoted(message: &str) -> Option<String> {
    const QUOTES: [char; 3] = ['"', '«', '»'];
    Some(message.split_once(QUOTES)?.1.rsplit_once(QUOTES)?.0.trim().to_lowercase())
}

fn first_number(text: &str) -> f64 {
    text.split(|character: char| !character.is_ascii_digit())
        .find_map(|digits| digits.parse().ok())
        .unwrap_or(0.0)
}

/// The size at which a number overflows the type that the error names.
fn largest(error: &DbError) -> f64 {
    match error.detail().and_then(|detail| detail.split_once("10^")) {
        Some((_, power)) => 10f64.powf(first_number(power)),
        None if error.message().contains("smallint") => i16::MAX.into(),
        None if error.message().contains("bigint") => i64::MAX as f64,
        None => i32::MAX.into(),
    }
}
