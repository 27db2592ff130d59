//! Turns a caller's value into the text that Postgres parses, and refuses text that has two meanings.

use std::borrow::Cow;
use std::collections::BTreeSet;

use serde_json::Value;
use serde_json::value::RawValue;
use tokio_postgres::types::{Field, Kind, Type};

use super::json::Object;
use crate::postgres::{array_of, base_type, holds_a_date, quote_element};

/// It completes a sentence that begins with the parameter's name, and never repeats the value.
pub type Refusal = Cow<'static, str>;

const TWO_DATES: &str = "could be read as two different dates; write it year first, such as 2027-01-31";

/// For text or JSON that the statement itself turns into dates: all of it if `is_date`, or else these `fields`.
pub fn check_dates(text: &str, kind: &Type, is_date: bool, fields: &[String]) -> Result<(), Refusal> {
    if !is_json(base_type(kind)) {
        return if is_date && has_two_dates(text) { Err(TWO_DATES.into()) } else { Ok(()) };
    }
    let mut pending =
        Vec::from_iter((!fields.is_empty()).then(|| serde_json::from_str::<Value>(text).ok()).flatten());
    while let Some(json) = pending.pop() {
        match json {
            Value::Array(items) => pending.extend(items),
            Value::Object(object) => {
                if let Some(name) = fields
                    .iter()
                    .find(|&name| object.get(name).and_then(Value::as_str).is_some_and(has_two_dates))
                {
                    return Err(format!("has a field `{name}` that {TWO_DATES}").into());
                }
                pending.extend(object.into_values());
            }
            _ => {}
        }
    }
    Ok(())
}

/// The value of a parameter that is given as text, once for each element if it is an array.
pub fn from_texts(mut texts: Vec<Cow<'_, str>>, kind: &Type) -> Result<String, Refusal> {
    match base_type(kind).kind() {
        Kind::Array(element) => {
            let quoted =
                texts.iter().map(|text| unambiguous(text, element).map(|()| Some(quote_element(text))));
            Ok(array_of(quoted.collect::<Result<Vec<_>, _>>()?))
        }
        _ if texts.len() > 1 => Err("is given more than once".into()),
        _ => from_text(texts.pop().unwrap_or_default(), kind),
    }
}

/// The value of a parameter that is given once, as text.
pub fn from_text(text: Cow<'_, str>, kind: &Type) -> Result<String, Refusal> {
    if matches!(base_type(kind).kind(), Kind::Array(_)) {
        return from_texts(vec![text], kind);
    }
    unambiguous(&text, kind).map(|()| text.into_owned())
}

/// `None` is null. Numbers keep every digit that the client wrote.
pub fn from_json(json: &RawValue, kind: &Type) -> Result<Option<String>, Refusal> {
    let (text, kind) = (json.get(), base_type(kind));
    match (text.as_bytes()[0], kind.kind()) {
        (b'n', _) => Ok(None),
        _ if is_json(kind) => Ok(Some(text.to_owned())),
        (b'[', Kind::Array(element)) => {
            let item = |item: &RawValue| match item.get().starts_with('[') && !is_json(base_type(element)) {
                true => from_json(item, kind),
                false => Ok(from_json(item, element)?.map(|text| quote_element(&text))),
            };
            let items: Vec<&RawValue> = serde_json::from_str(text).map_err(|_| "is not an array")?;
            Ok(Some(array_of(items.into_iter().map(item).collect::<Result<Vec<_>, _>>()?)))
        }
        (_, Kind::Array(_)) => Err("must be an array".into()),
        (b'{', Kind::Composite(fields)) => record(json, fields).map(Some),
        (b'[', Kind::Composite(_)) => Err("must be an object".into()),
        (b'[' | b'{', _) => Err("must be a single value, not an array or object".into()),
        (b'"', _) => {
            let text: String = serde_json::from_str(text).map_err(|_| "is not valid Unicode")?;
            from_text(text.into(), kind).map(Some)
        }
        // JSON has one kind of number, and some clients write every one with a fraction.
        _ if [Type::INT2, Type::INT4, Type::INT8].contains(kind) => {
            Ok(Some(text.strip_suffix(".0").unwrap_or(text).to_owned()))
        }
        _ => Ok(Some(text.to_owned())),
    }
}

fn is_json(kind: &Type) -> bool {
    [Type::JSON, Type::JSONB].contains(kind)
}

/// A field that is left out is null. One that the type lacks is refused, or a misspelling would lose it.
fn record(json: &RawValue, fields: &[Field]) -> Result<String, Refusal> {
    let object = Object::read(json).ok_or("is not valid Unicode")?;
    if !object.names().all(|name| fields.iter().any(|field| field.name() == name)) {
        let names: Vec<&str> = fields.iter().map(Field::name).collect();
        return Err(format!("may have only the fields {}", names.join(", ")).into());
    }
    let text = |field: &Field| -> Result<String, Refusal> {
        let Some(json) = object.get(field.name())? else { return Ok(String::new()) };
        Ok(from_json(json, field.type_())?.map(|text| quote_element(&text)).unwrap_or_default())
    };
    let located =
        |field: &Field| text(field).map_err(|why| format!("has a field `{}` that {why}", field.name()));
    Ok(format!("({})", fields.iter().map(located).collect::<Result<Vec<_>, _>>()?.join(",")))
}

/// Postgres reads these by the server's settings, which the caller does not know.
fn unambiguous(text: &str, kind: &Type) -> Result<(), Refusal> {
    let kind = base_type(kind);
    let is_ambiguous_date = || match kind.kind() {
        Kind::Simple => has_two_dates(text),
        _ => text.split(',').any(has_two_dates),
    };
    // Postgres skips a comma wherever it stands, so 1,5 would be fifteen.
    let is_decimal_comma =
        |after: &str| after.find(|character: char| !character.is_ascii_digit()).unwrap_or(after.len()) < 3;
    if holds_a_date(kind) && is_ambiguous_date() {
        Err(TWO_DATES.into())
    } else if *kind == Type::MONEY && text.rsplit_once(',').is_some_and(|(_, after)| is_decimal_comma(after))
    {
        Err("must have a point before its decimals, not a comma".into())
    } else {
        Ok(())
    }
}

/// Whether the numbers make different dates as day-month-year, month-day-year and year-month-day.
fn has_two_dates(text: &str) -> bool {
    const MONTHS: [&str; 12] =
        ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
    let text = text.to_ascii_lowercase();
    let numbers: Vec<&str> = text
        .split(|character: char| character.is_whitespace() || character == 't' || character == ',')
        .filter_map(|word| match word.split_once(':') {
            // A time, unless a date is joined to it.
            Some((before, _)) => Some(before).filter(|_| before.matches(['.', '/', '-']).count() == 2),
            None => Some(word),
        })
        .flat_map(|word| word.split(|character: char| !character.is_ascii_digit()))
        .filter(|number| !number.is_empty())
        .take(3)
        .collect();
    let [first, second, third] = numbers[..] else { return false };
    // A zone such as America/Juneau is no month.
    let is_zone = |word: &&str| {
        word.contains('/')
            && word.starts_with(|first: char| first.is_ascii_alphabetic())
            && !word.contains(|it: char| it.is_ascii_digit())
    };
    let mut words = text
        .split_whitespace()
        .filter(|word| !is_zone(word))
        .flat_map(|word| word.split(|character: char| !character.is_ascii_alphabetic()));
    if first.len() > 2 || words.any(|word| MONTHS.iter().any(|month| word.starts_with(month))) {
        return false;
    }
    let [a, b, c] = [first, second, third].map(|number| number.parse::<u32>().unwrap_or_default());
    let readings = [(c, b, a), (c, a, b), (a, b, c)];
    let is_date = |&(_, month, day): &(u32, u32, u32)| (1..=12).contains(&month) && (1..=31).contains(&day);
    readings.into_iter().filter(is_date).collect::<BTreeSet<_>>().len() > 1
}

#[cfg(test)]
mod tests {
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

    #[test]
    fn only_dates_with_two_meanings_are_refused() {
        for date in [
            "04.03.2027",
            "4/3/2027",
            "04-03-2027 10:00",
            "4 3 2027",
            "10:00:00.5 4/3/27",
            "01/01/02",
            "04.03.2027:10:00",
            "4.3.2027 10:00 America/Juneau",
        ] {
            assert!(has_two_dates(date), "{date}");
        }
        for date in [
            "2027-03-04",
            "2027-03-04T10:11:12.5+02:00",
            "2027/3/4",
            "20270304",
            "03/13/2027",
            "12/25/27",
            "13.03.2027",
            "03.03.2027",
            "4 October 2027 10 11",
            "Thu, 04 Mar 2027 10:00:00 GMT",
            "10:11:12",
            "infinity",
        ] {
            assert!(!has_two_dates(date), "{date}");
        }
    }
}
