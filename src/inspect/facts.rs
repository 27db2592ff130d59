//! What a tree names and does, wherever in it that is.

use std::collections::BTreeSet;

use tokio_postgres::types::{Kind, Oid, Type};

use crate::dependencies::claims::is_of_the_request;
use crate::dependencies::tree::{Node, Value, entry};
use crate::postgres::{FIRST_USER_OID, holds_a_date};

/// SQLVALUEFUNCTION numbers `current_date` to `localtimestamp(n)` first, then `current_user` and its kind.
const LAST_CLOCK_OPERATION: u32 = 8;
const SELECT: &str = "1";
const NEXTVAL: Oid = 1574;

#[derive(Default)]
pub struct Facts {
    pub relations: BTreeSet<Oid>,
    /// Those of the relations that it uses with the rights of whoever runs it, and not a view's owner's.
    pub direct: BTreeSet<Oid>,
    pub functions: BTreeSet<Oid>,
    /// Those of the functions that are not aggregates or window functions.
    pub calls: BTreeSet<Oid>,
    pub operators: BTreeSet<Oid>,
    pub types: BTreeSet<Oid>,
    /// The sequences that it passes to `nextval`.
    pub sequences: BTreeSet<Oid>,
    /// The text in its constants, those of views and policies included.
    pub texts: BTreeSet<String>,
    pub is_utility: bool,
    /// Whether it has a node or a kind of relation that is not known here.
    pub is_strange: bool,
    pub writes: bool,
    pub fills_an_identity: bool,
    pub reads_the_clock: bool,
    /// Whether it reads a setting by its name, other than the request's claims.
    pub reads_a_setting: bool,
    pub samples: bool,
    pub has_date_literal: bool,
    /// Whether it turns text into a type that may hold a date.
    pub parses_text: bool,
}

impl Facts {
    pub const SAMPLE: &str = "select pg_catalog.now(), current_date, pg_catalog.count(*) from pg_catalog.pg_class where relpages = 1";

    pub fn is_sample(queries: &[Node]) -> bool {
        const PG_CLASS: Oid = 1259;
        const NOW: Oid = 1299;
        const COUNT: Oid = 2803;
        const INT4_EQUALS: Oid = 96;
        let facts = Self::of(Some(queries));
        let is_one = |node: &Node| {
            matches!(node.get("constvalue"), Value::Bytes(bytes) if bytes.starts_with(&[1, 0]))
                && !node.is("location", "-1")
        };
        facts.is_understood()
            && facts.reads_the_clock
            && (facts.relations, facts.functions, facts.operators)
                == ([PG_CLASS].into(), [NOW, COUNT].into(), [INT4_EQUALS].into())
            && queries[0].descendants().any(is_one)
    }

    /// `None` stands for a tree that did not arrive, or could not be read.
    pub fn of(queries: Option<&[Node]>) -> Self {
        let mut facts = Self { is_strange: queries.is_none(), ..Self::default() };
        for query in queries.unwrap_or_default() {
            if query.has("utilityStmt") {
                facts.is_utility = true;
            } else {
                query.descendants().for_each(|node| facts.is_strange |= facts.take(node).is_none());
            }
        }
        facts
    }

    /// Adds what matters of something that it reaches.
    pub fn absorb(&mut self, other: Self) {
        self.relations.extend(other.relations);
        self.texts.extend(other.texts);
        self.is_utility |= other.is_utility;
        self.is_strange |= other.is_strange;
        self.writes |= other.writes;
        self.fills_an_identity |= other.fills_an_identity;
        self.reads_the_clock |= other.reads_the_clock;
        self.samples |= other.samples;
        self.parses_text |= other.parses_text;
    }

    pub fn is_understood(&self) -> bool {
        !self.is_utility && !self.is_strange
    }

    fn take(&mut self, node: &Node) -> Option<()> {
        match node.kind {
            "" => return None,
            "QUERY" => self.writes |= !node.is("commandType", SELECT) || node.is("hasForUpdate", "true"),
            "RANGETBLENTRY" => {
                node.number::<u32>("rtekind").filter(|&kind| kind <= entry::GROUP)?;
                if node.has("relid") {
                    self.relations
                        .extend(Some(node.number::<Oid>("relid")?).filter(|&relation| relation != 0));
                }
            }
            "SQLVALUEFUNCTION" => self.reads_the_clock |= node.number::<u32>("op")? <= LAST_CLOCK_OPERATION,
            "TABLESAMPLECLAUSE" => self.samples = true,
            "NEXTVALUEEXPR" => self.fills_an_identity = true,
            "JSONEXPR" | "TABLEFUNC" => self.parses_text = true,
            "CONST" => self.texts.extend(texts(node)),
            "FUNCEXPR" if node.number("funcid") == Some(NEXTVAL) => {
                if let Value::Bytes(bytes) = node.list("args").first()?.get("constvalue") {
                    self.sequences.insert(Oid::from_le_bytes(*bytes.first_chunk()?));
                }
            }
            _ => {}
        }
        if node.is("checkAsUser", "0") && !node.is("requiredPerms", "0") {
            self.direct.extend(node.number::<Oid>("relid"));
        }
        self.reads_a_setting |= is_of_the_request(node) == Some(false);
        self.calls.extend(node.number::<Oid>("funcid"));
        for (field, value) in node.fields() {
            match field {
                "funcid" | "aggfnoid" | "winfnoid" => drop(self.functions.insert(value.number()?)),
                "opno" => drop(self.operators.insert(value.number()?)),
                "opnos" => self.operators.extend(value.items().iter().filter_map(Value::number::<Oid>)),
                "eqop" | "sortop" => {
                    self.operators.extend(value.number().filter(|&oid: &Oid| oid >= FIRST_USER_OID))
                }
                _ if field.ends_with("type") || field.ends_with("typeid") || field == "typeId" => {
                    let Some(kind) = value.number::<Oid>() else { continue };
                    let may_hold_a_date = Type::from_oid(kind)
                        .is_none_or(|kind| holds_a_date(&kind) || *kind.kind() == Kind::Pseudo);
                    self.has_date_literal |= field == "consttype" && may_hold_a_date;
                    self.parses_text |= node.kind == "COERCEVIAIO" && may_hold_a_date;
                    // Smaller numbers are kinds of join or test.
                    self.types.extend((kind >= Type::BOOL.oid()).then_some(kind));
                }
                _ => {}
            }
        }
        Some(())
    }
}

/// The runs of text in a constant: one for a string, and one for each string in an array.
pub fn texts(constant: &Node) -> Vec<String> {
    let (Value::Bytes(bytes), true) = (constant.get("constvalue"), constant.is("constbyval", "false")) else {
        return Vec::new();
    };
    let length_word = if constant.is("constlen", "-1") { 4 } else { 0 };
    let mut text = String::from_utf8_lossy(bytes.get(length_word..).unwrap_or_default()).into_owned();
    // jsonb keeps its keys and strings with nothing between them.
    if constant.number("consttype") == Some(Type::JSONB.oid()) {
        for word in crate::postgres::lexer::CLOCK_WORDS {
            text = text.to_ascii_lowercase().replace(word, &format!("\0{word}\0"));
        }
    }
    let is_gap = |character: char| character.is_control() && !character.is_whitespace();
    text.split(is_gap).filter(|run| !run.is_empty()).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dependencies::tree::read;

    #[test]
    fn what_is_missing_or_unknown_is_not_understood() {
        let understood = |text: &str| Facts::of(read(text).as_deref()).is_understood();
        assert!(understood("({QUERY :rtable ({RTE :rtekind 0 :relid 7})})"));
        for text in [
            "",
            "({QUERY :utilityStmt ?})",
            "({QUERY :rtable ({RTE :rtekind 10})})",
            "({QUERY :targetList ({GRAPHLABELREF :labelid 7})})",
            "({QUERY :targetList ({FUNCEXPR :funcid x})})",
        ] {
            assert!(!understood(text), "{text}");
        }
    }
}
