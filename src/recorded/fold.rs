//! Folds a statement into its shape, so that all the texts which differ only in their values are one.
//!
//! A value that a column must equal becomes a parameter, and a list of them an array. No other value can
//! narrow a read, so any other literal becomes `null` or `1`. Postgres's log then shows no value either.

use tokio_postgres::types::Oid;

use crate::postgres::lexer::{self, Kind, Token};
use crate::postgres::{Run, Value, array_of, quote_element};

/// After these a string is a value. After any other word it is part of a typed literal, such as `interval '1 day'`.
const BEFORE_A_VALUE: &[&str] = &[
    "and", "between", "both", "case", "else", "escape", "from", "ilike", "in", "leading", "like", "limit",
    "not", "offset", "or", "select", "then", "to", "trailing", "when", "where",
];
/// A number in the brackets after these, or in a list after BY, is no value.
const BEFORE_PLACES: &[&str] =
    &["bit", "char", "character", "cube", "decimal", "numeric", "on", "rollup", "sets", "varchar", "varying"];
const AFTER_BY: &[&str] =
    &["except", "fetch", "for", "having", "intersect", "limit", "offset", "select", "union", "window"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Form {
    pub sql: String,
    /// One for each parameter. Zero leaves it to Postgres.
    pub types: Vec<Oid>,
}

/// Where the value of one of a form's parameters comes from.
#[derive(Debug)]
enum Slot {
    One(Item),
    List(Vec<Item>),
}

#[derive(Debug, PartialEq)]
enum Item {
    /// The index among the run's values.
    Given(usize),
    Literal(Option<String>),
}

#[derive(Default)]
pub struct Folded {
    pub form: Form,
    slots: Vec<Slot>,
}

impl Folded {
    /// The form's values in one run. `None` if the run lacks one.
    pub fn values(&self, given: &[Value]) -> Option<Vec<Value>> {
        let value = |item: &Item| match item {
            Item::Given(index) => given.get(*index).cloned(),
            Item::Literal(text) => Some(text.clone().map_or(Value::Null, Value::Text)),
        };
        let element = |item: &Item| match value(item)? {
            Value::Null => Some(None),
            Value::Text(text) => Some(Some(quote_element(&text))),
            Value::Binary(_) => None,
        };
        let of_slot = |slot: &Slot| match slot {
            Slot::One(item) => value(item),
            Slot::List(items) => {
                Some(Value::Text(array_of(items.iter().map(element).collect::<Option<_>>()?)))
            }
        };
        self.slots.iter().map(of_slot).collect()
    }

    fn add(&mut self, slot: Slot, kind: Oid, cast: &str) {
        let is_same =
            |known: &Slot| matches!((known, &slot), (Slot::One(a @ Item::Given(_)), Slot::One(b)) if a == b);
        let index = self.slots.iter().position(is_same).unwrap_or(self.slots.len());
        if index == self.slots.len() {
            self.slots.push(slot);
            self.form.types.push(kind);
        }
        self.form.sql.push_str(&format!("${}{cast}", index + 1));
    }
}

/// Folds one statement of `run`. With `lifts_literals` false, only its own parameters are values, which suits
/// a statement in which two literals must be seen to be equal, as in GROUP BY.
pub fn fold(tokens: &[Token<'_>], run: &Run, lifts_literals: bool) -> Folded {
    let (mut folded, mut at) = (Folded::default(), 0);
    // For each open bracket, whether its numbers are places.
    let mut are_places = vec![false];
    let has_text_values = !run.values.iter().any(|value| matches!(value, Value::Binary(_)))
        && run.types.iter().all(|&kind| kind == 0);
    while let Some(token) = tokens.get(at) {
        let (before, rest) = tokens.split_at(at);
        let previous = before.last();
        if previous.is_some_and(|it| it.end() < token.start) {
            folded.form.sql.push(' ');
        }
        let is_after = |words: &[&str]| previous.is_some_and(|it| it.is(words));
        if let Some((length, test, items, cast)) = list(rest).filter(|(_, _, items, _)| {
            lifts_literals && (has_text_values || items.iter().all(|it| matches!(it, Item::Literal(_))))
        }) {
            folded.form.sql.push_str(test);
            folded.add(Slot::List(items), 0, &cast);
            folded.form.sql.push(')');
            at += length;
            continue;
        }
        match item(rest) {
            Some((length, Item::Given(index), _)) => {
                folded.add(Slot::One(Item::Given(index)), run.types.get(index).copied().unwrap_or(0), "");
                at += length;
                continue;
            }
            Some((length, literal @ Item::Literal(Some(_)), cast))
                if lifts_literals && ends_in_an_equality(before) =>
            {
                folded.add(Slot::One(literal), 0, cast);
                at += length;
                continue;
            }
            _ => {}
        }
        let is_place = are_places.last() == Some(&true);
        let is_extracted = matches!(before, [.., function, _] if function.is(&["extract"]));
        folded.form.sql.push_str(match token.kind {
            Kind::String
                if lexer::names_the_clock(token.contents()) && token.text.len() <= 11 || is_extracted =>
            {
                token.text
            }
            Kind::String
                if is_after(BEFORE_A_VALUE)
                    || previous.is_some_and(|it| it.kind == Kind::Symbol && !it.is(&[")"])) =>
            {
                " null"
            }
            Kind::Word if is_number(token) && !(is_place && is_after(&["by", ",", "("])) => "1",
            _ => token.text,
        });
        match token.text {
            "(" | "[" => are_places.push(is_after(BEFORE_PLACES) || is_place && is_after(&["by", ",", "("])),
            ")" | "]" if are_places.len() > 1 => drop(are_places.pop()),
            _ if token.is(&["by"]) || token.is(AFTER_BY) => {
                *are_places.last_mut().expect("one stays") = token.is(&["by"])
            }
            _ => {}
        }
        at += 1;
    }
    folded
}

fn is_number(token: &Token<'_>) -> bool {
    token.kind == Kind::Word && token.text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether what follows is compared by `=`, or is the array of `= any(...)`.
fn ends_in_an_equality(tokens: &[Token<'_>]) -> bool {
    match tokens {
        [rest @ .., last] if last.is(&["(", "any"]) => ends_in_an_equality(rest),
        [.., before, sign] => sign.is(&["="]) && !before.is(&["<", ">", "!"]),
        _ => false,
    }
}

/// The number of its tokens, the value that they begin with, and the cast that keeps its type.
fn item(tokens: &[Token<'_>]) -> Option<(usize, Item, &'static str)> {
    let whole = |length: usize| {
        let text: String = tokens[..length].iter().map(|token| token.text).collect();
        let is_whole = text.parse::<i64>().is_ok() && tokens.get(length).is_none_or(|next| !next.is(&["."]));
        is_whole.then_some((length, Item::Literal(Some(text)), "::pg_catalog.int8"))
    };
    match tokens {
        [sign, number, ..] if sign.is(&["$"]) => {
            Some((2, Item::Given(number.text.parse::<usize>().ok()?.checked_sub(1)?), ""))
        }
        [sign, number, ..] if sign.is(&["-"]) && is_number(number) => whole(2),
        [number, ..] if is_number(number) => whole(1),
        [null, ..] if null.is(&["null"]) => Some((1, Item::Literal(None), "")),
        [string, ..] if string.kind == Kind::String => Some((1, Item::Literal(Some(unescape(string)?)), "")),
        _ => None,
    }
}

/// `None` for an escape that drivers do not write.
fn unescape(string: &Token<'_>) -> Option<String> {
    let has_escapes = string.text.starts_with(['e', 'E']);
    let (mut text, mut characters) = (String::new(), string.contents().chars());
    while let Some(character) = characters.next() {
        text.push(match character {
            '\'' if !string.text.starts_with('$') => characters.next()?,
            '\\' if has_escapes => characters.next().filter(|next| ['\\', '\''].contains(next))?,
            other => other,
        });
    }
    Some(text)
}

/// For `in (...)` or `= any(array[...])` with only values in it: the number of its tokens, what it begins with as a
/// test of an array, its items, and the array's cast.
fn list(tokens: &[Token<'_>]) -> Option<(usize, &'static str, Vec<Item>, String)> {
    let begins = |words: &[&str]| {
        tokens.len() > words.len() && words.iter().zip(tokens).all(|(word, token)| token.is(&[word]))
    };
    let (mut at, test, end): (usize, _, &[&str]) = match () {
        () if begins(&["in", "("]) => (2, " = any(", &[")"]),
        () if begins(&["not", "in", "("]) => (3, " <> all(", &[")"]),
        () if begins(&["any", "(", "array", "["]) => (4, "any(", &["]", ")"]),
        () => return None,
    };
    let (mut items, mut common) = (Vec::new(), None);
    loop {
        let (length, item, mut cast) =
            item(&tokens[at..]).map(|(length, item, cast)| (length, item, cast.to_owned()))?;
        at += length;
        if let [colons, kind, ..] = &tokens[at..]
            && colons.is(&["::"])
            && cast.is_empty()
        {
            (cast, at) = (format!("::{}", kind.text), at + 2);
        }
        if item != Item::Literal(None) && *common.get_or_insert(cast.clone()) != cast {
            return None;
        }
        items.push(item);
        if !tokens.get(at)?.is(&[","]) {
            break;
        }
        at += 1;
    }
    let is_closed =
        end.iter().enumerate().all(|(offset, word)| tokens.get(at + offset).is_some_and(|it| it.is(&[word])));
    let cast = common.filter(|cast| !cast.is_empty()).map(|cast| cast + "[]").unwrap_or_default();
    is_closed.then_some((at + end.len(), test, items, cast))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn folded(sql: &str, given: &[&str]) -> (String, Option<Vec<Value>>) {
        let values = given.iter().map(|&text| Value::Text(text.into())).collect();
        let run = Run { sql: sql.into(), types: [].into(), values };
        let folded = fold(&lexer::code(sql).collect::<Vec<_>>(), &run, true);
        let words: Vec<&str> = folded.form.sql.split_whitespace().collect();
        (words.join(" ").replace("pg_catalog.", ""), folded.values(&run.values))
    }

    #[test]
    fn values_leave_the_text_and_places_stay() {
        for (sql, given, shape, values) in [
            ("a = 7 and b >= 8 /* c */ limit 20", &[][..], "a = $1::int8 and b >= 1 limit 1", &["7"][..]),
            ("a = (-7) and b = 1.5 and c != 'x'", &[], "a = ($1::int8) and b = 1.1 and c != null", &["-7"]),
            (
                r"a = 'it''s' and b = E'\\' and c = E'\n'",
                &[],
                "a = $1 and b = $2 and c = null",
                &["it's", "\\"],
            ),
            (
                "a in (1, 2, null) or b not in ('x'::uuid)",
                &[],
                "a = any($1::int8[]) or b <> all($2::uuid[])",
                &[r#"{"1","2",NULL}"#, r#"{"x"}"#],
            ),
            (
                "a in ($2, $3) and b = $1 and c = $1",
                &["x", "y\"", "z"],
                "a = any($1) and b = $2 and c = $2",
                &[r#"{"y\"","z"}"#, "x"],
            ),
            ("a = any('{1}'::int[]) and b in (1, c)", &[], "a = any($1::int[]) and b in (1, c)", &["{1}"]),
            (
                "a::varchar(9) > interval '2 days' group by 2, (3) order by 4 limit 5",
                &[],
                "a::varchar(9) > interval '2 days' group by 2, (3) order by 4 limit 1",
                &[],
            ),
            ("a like 'secret%' and b < 'now'", &[], "a like null and b < 'now'", &[]),
        ] {
            let values = values.iter().map(|&text| Value::Text(text.into())).collect();
            assert_eq!(folded(sql, given), (shape.to_owned(), Some(values)));
        }
        assert_eq!(folded("a = $2", &["x"]).1, None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_is_folded_without_a_panic(sql in r"(in|not|any|array|by|[()\[\],$=':. -]|E'|\$\$|::|[0-9]|é|\\){0,30}") {
            folded(&sql, &["x"]);
        }

        #[test]
        fn a_quoted_text_comes_back_as_its_value(text in "\\PC*") {
            let sql = format!("a ={}", postgres_protocol::escape::escape_literal(&text));
            prop_assert_eq!(folded(&sql, &[]).1, Some(vec![Value::Text(text)]));
        }
    }
}
