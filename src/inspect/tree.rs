//! Reads the query tree that `debug_print_rewritten` prints.

use std::collections::BTreeSet;

use tokio_postgres::types::{Kind, Oid, Type};

use crate::postgres::{FIRST_USER_OID, holds_a_date};

/// SQLVALUEFUNCTION numbers `current_date` to `localtimestamp(n)` first, then `current_user` and its kind.
const LAST_CLOCK_OPERATION: Oid = 8;
const SELECT: &str = "1";

#[derive(Debug, Default, PartialEq)]
pub struct Tree {
    /// One item for each time that a table or view is read.
    pub relations: Vec<Oid>,
    pub functions: BTreeSet<Oid>,
    pub operators: BTreeSet<Oid>,
    pub user_types: BTreeSet<Oid>,
    pub is_utility: bool,
    pub writes: bool,
    pub reads_the_clock: bool,
    pub samples: bool,
    pub has_date_literal: bool,
    /// Whether it turns text into a type that may hold a date.
    pub parses_text: bool,
}

impl Tree {
    pub const SAMPLE: &str = "select pg_catalog.now(), current_date, pg_catalog.count(*) from pg_catalog.pg_class where relpages = 1";

    pub fn is_of_sample(&self) -> bool {
        const PG_CLASS: Oid = 1259;
        const NOW: Oid = 1299;
        const COUNT: Oid = 2803;
        const INT4_EQUALS: Oid = 96;
        let expected = Self {
            relations: vec![PG_CLASS],
            functions: [NOW, COUNT].into(),
            operators: [INT4_EQUALS].into(),
            reads_the_clock: true,
            ..Self::default()
        };
        *self == expected
    }

    /// `None` if the text is not a tree of queries.
    pub fn read(text: &str) -> Option<Self> {
        let mut tree = Self::default();
        let mut nodes: Vec<&str> = Vec::new();
        let mut words = words(text).peekable();
        let mut queries = 0;
        while let Some(word) = words.next() {
            match word {
                "{" => {
                    let node = words.next()?;
                    if nodes.is_empty() {
                        queries += usize::from(node == "QUERY");
                    }
                    tree.samples |= node == "TABLESAMPLECLAUSE";
                    nodes.push(node);
                }
                "}" => drop(nodes.pop()?),
                _ => {
                    // The value is taken here, so that a name such as ":relid" cannot pass for a field.
                    if let Some(field) = word.strip_prefix(':') {
                        let value = words.next_if(|next| !["{", "(", "}"].contains(next)).unwrap_or("node");
                        tree.take(nodes.last()?, field, value)?;
                    }
                }
            }
        }
        (nodes.is_empty() && queries > 0).then_some(tree)
    }

    fn take(&mut self, node: &str, field: &str, value: &str) -> Option<()> {
        let number = || value.parse::<Oid>().ok();
        match (node, field) {
            // Postgres 14 uses the short name.
            ("RANGETBLENTRY" | "RTE", "relid") => {
                self.relations.extend(Some(number()?).filter(|&relation| relation != 0))
            }
            (_, "funcid" | "aggfnoid" | "winfnoid") => drop(self.functions.insert(number()?)),
            (_, "opno") => drop(self.operators.insert(number()?)),
            ("SQLVALUEFUNCTION", "op") => self.reads_the_clock |= number()? <= LAST_CLOCK_OPERATION,
            ("QUERY", "commandType") => self.writes |= value != SELECT,
            ("QUERY", "hasForUpdate") => self.writes |= value == "true",
            ("QUERY", "utilityStmt") if value != "<>" => (self.is_utility, self.writes) = (true, false),
            _ if field.ends_with("type") || field.ends_with("typeid") => {
                let Some(kind) = number() else { return Some(()) };
                let may_hold_a_date = Type::from_oid(kind)
                    .is_none_or(|kind| holds_a_date(&kind) || *kind.kind() == Kind::Pseudo);
                self.has_date_literal |= field == "consttype" && may_hold_a_date;
                self.parses_text |= node == "COERCEVIAIO" && may_hold_a_date;
                self.user_types.extend((kind >= FIRST_USER_OID).then_some(kind));
            }
            _ => {}
        }
        Some(())
    }

    /// What the two read together.
    pub fn merge(mut self, other: Self) -> Self {
        self.relations.extend(other.relations);
        self.functions.extend(other.functions);
        self.operators.extend(other.operators);
        self.user_types.extend(other.user_types);
        self.reads_the_clock |= other.reads_the_clock;
        self.writes |= other.writes;
        self.samples |= other.samples;
        self.parses_text |= other.parses_text;
        self
    }
}

/// Splits at white space and around brackets. A backslash protects the next character.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let mut rest = text;
    std::iter::from_fn(move || {
        rest = rest.trim_start_matches([' ', '\n', '\t']);
        let mut escaped = false;
        let end = rest.find(|character: char| {
            let ends = !escaped && " \n\t(){}".contains(character);
            escaped = !escaped && character == '\\';
            ends
        });
        let word;
        (word, rest) = rest.split_at(end.map_or(rest.len(), |end| end.max(1)));
        Some(word).filter(|word| !word.is_empty())
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn names_that_look_like_syntax_are_not_taken_for_it() {
        let text = r#"({QUERY :commandType 1 :rtable ({RANGETBLENTRY :alias {ALIAS :aliasname :funcid
            :colnames (":relid" "a\ \}")} :relid 16400})})"#;
        assert_eq!(Tree::read(text), Some(Tree { relations: vec![16400], ..Tree::default() }));
    }

    #[test]
    fn a_tree_that_is_cut_off_or_strange_is_not_understood() {
        for text in ["", "({PLAN :a 1})", "({QUERY :rtable ({RANGETBLENTRY :relid 1", "({QUERY :funcid x})"] {
            assert_eq!(Tree::read(text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_alias_hides_a_table(alias in "[a-zé:{}() \\\\]{1,12}") {
            let escaped: String = alias.chars().flat_map(|c| " (){}\\".contains(c).then_some('\\').into_iter().chain([c])).collect();
            let text = format!("({{QUERY :rtable ({{RANGETBLENTRY :aliasname {escaped} :relid 7}})}})");
            prop_assert_eq!(Tree::read(&text).unwrap().relations, [7]);
        }
    }
}
