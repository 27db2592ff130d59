//! Compares two answers, allowing for what SQL leaves open.

use std::collections::{BTreeMap, HashMap};

use serde_json::value::RawValue;

/// Deeper than this, JSON is compared as text.
const DEEPEST: usize = 64;

/// How two right answers for the same data can differ, beyond the order of their arrays.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Leeway {
    /// Some text is joined, or some floating-point numbers are added, in no fixed order.
    pub folds: bool,
    pub picks: Picks,
}

/// What is chosen among ties.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Picks {
    #[default]
    Nothing,
    /// The answer's own rows. If there are any fields here, they tell the rows apart.
    Rows(Vec<String>),
    Anything,
}

#[derive(Debug, PartialEq)]
pub enum Difference {
    None,
    /// Both can be right.
    Open,
    Real,
}

/// `None` is no answer at all.
pub fn compare(pair: [Option<&[u8]>; 2], leeway: &Leeway) -> Difference {
    let [a, b] = pair.map(|json| serde_json::from_slice::<&RawValue>(json?).ok());
    let same = |a: &RawValue, b: &RawValue| digest(a, leeway.folds, 0) == digest(b, leeway.folds, 0);
    match (a.zip(b), &leeway.picks) {
        _ if pair[0] == pair[1] => Difference::None,
        (Some((a, b)), _) if digest(a, false, 0) == digest(b, false, 0) => Difference::None,
        (Some((a, b)), _) if same(a, b) => Difference::Open,
        (_, Picks::Anything) => Difference::Open,
        (Some((a, b)), Picks::Rows(key)) => {
            let [a, b] = [a, b].map(|json| serde_json::from_str(json.get()).unwrap_or_else(|_| vec![json]));
            let known: HashMap<_, _> = a.iter().filter_map(|row| Some((key_of(row, key)?, row))).collect();
            let has_changed = |row: &&RawValue| {
                key_of(row, key).and_then(|key| known.get(&key)).is_some_and(|old| !same(old, row))
            };
            if a.len() != b.len() || b.iter().any(has_changed) { Difference::Real } else { Difference::Open }
        }
        _ => Difference::Real,
    }
}

fn key_of<'a>(row: &'a RawValue, key: &[String]) -> Option<Vec<&'a str>> {
    let fields: HashMap<String, &RawValue> =
        serde_json::from_str(row.get()).ok().filter(|_| !key.is_empty())?;
    key.iter().map(|name| Some(fields.get(name)?.get()).filter(|&value| value != "null")).collect()
}

/// Ignores the order of arrays. With `folds`, also the order within strings and the last digits of fractions.
fn digest(json: &RawValue, folds: bool, depth: usize) -> [u8; 32] {
    let text = json.get();
    let mut hasher = blake3::Hasher::new();
    hasher.update(&text.as_bytes()[..1]);
    if depth < DEEPEST
        && let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(text)
    {
        let mut digests: Vec<[u8; 32]> =
            items.into_iter().map(|item| digest(item, folds, depth + 1)).collect();
        digests.sort_unstable();
        hasher.update(digests.as_flattened());
    } else if depth < DEEPEST
        && let Ok(fields) = serde_json::from_str::<BTreeMap<String, &RawValue>>(text)
    {
        for (name, value) in fields {
            hasher.update(name.as_bytes()).update(&digest(value, folds, depth + 1));
        }
    } else if folds && let Ok(number) = text.parse::<f64>() {
        // A sum can be whole in one order and not in another.
        let is_whole = (number - number.round()).abs() < 1e-9;
        let rounded = if is_whole { format!("{}", number.round() + 0.0) } else { format!("{number:.4e}") };
        hasher.reset().update(rounded.as_bytes());
    } else {
        let mut bytes = text.as_bytes().to_vec();
        if folds {
            bytes.sort_unstable();
        }
        hasher.update(&bytes);
    }
    hasher.finalize().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn difference(a: &str, b: &str, folds: bool, picks: Picks) -> Difference {
        compare([a, b].map(|json| Some(json.as_bytes())), &Leeway { folds, picks })
    }

    #[test]
    fn order_does_not_count_but_every_digit_does() {
        let strictly = |a, b| difference(a, b, false, Picks::Nothing);
        assert_eq!(strictly(r#"[{"a":[1,2]},{"a":[]}]"#, r#"[{"a":[]}, {"a":[2,1]}]"#), Difference::None);
        for (a, b) in [
            ("[1,1,2]", "[1,2,2]"),
            ("[0.100000000000000000001]", "[0.100000000000000000002]"),
            ("<a>", "<b>"),
        ] {
            assert_eq!(strictly(a, b), Difference::Real);
        }
    }

    #[test]
    fn a_fold_may_differ_in_its_order_and_not_in_its_parts() {
        let folded = |a, b| difference(a, b, true, Picks::Nothing);
        assert_eq!(folded(r#"["a,b", 0.6000000000000001, -1e-17]"#, r#"["b,a", 0.6, 0]"#), Difference::Open);
        assert_eq!(
            [folded(r#""a,b""#, r#""a,c""#), folded("1999900", "1999949")],
            [Difference::Real, Difference::Real]
        );
    }

    #[test]
    fn a_limit_may_pick_other_rows_and_not_change_one() {
        let against = |b| difference(r#"[{"id":1,"v":1}]"#, b, false, Picks::Rows(vec!["id".into()]));
        assert_eq!(against(r#"[{"id":2,"v":5}]"#), Difference::Open);
        assert_eq!([against(r#"[{"id":1,"v":5}]"#), against("[]")], [Difference::Real, Difference::Real]);
    }
}
