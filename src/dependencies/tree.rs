//! Reads the query trees that `debug_print_rewritten` prints. It is a debugging format, so whatever
//! is not known here makes a tree not understood.

use std::collections::HashSet;
use std::iter::Peekable;
use std::str::FromStr;
use std::sync::LazyLock;

/// Deeper trees are not read, so that walking one cannot exhaust a thread's stack.
const DEEPEST: usize = 400;

/// The nodes of a rewritten query in Postgres 14 to 18, by their names in 18.
const KINDS: &str = "AGGREF ALIAS ARRAYCOERCEEXPR ARRAYEXPR BOOLEANTEST BOOLEXPR CASEEXPR CASETESTEXPR CASEWHEN \
    COALESCEEXPR COERCETODOMAIN COERCETODOMAINVALUE COERCEVIAIO COLLATEEXPR COMMONTABLEEXPR CONST \
    CONVERTROWTYPEEXPR CTECYCLECLAUSE CTESEARCHCLAUSE DISTINCTEXPR FIELDSELECT FIELDSTORE FROMEXPR FUNCEXPR \
    GROUPINGFUNC GROUPINGSET INFERENCEELEM JOINEXPR JSONBEHAVIOR JSONCONSTRUCTOREXPR JSONEXPR JSONFORMAT \
    JSONISPREDICATE JSONRETURNING JSONTABLEPATH JSONTABLEPATHSCAN JSONTABLESIBLINGJOIN JSONVALUEEXPR MERGEACTION \
    MERGESUPPORTFUNC MINMAXEXPR NAMEDARGEXPR NEXTVALUEEXPR NULLIFEXPR NULLTEST ONCONFLICTEXPR OPEXPR PARAM QUERY \
    RANGETBLENTRY RANGETBLFUNCTION RANGETBLREF RELABELTYPE RETURNINGEXPR ROWCOMPAREEXPR ROWEXPR ROWMARKCLAUSE \
    RTEPERMISSIONINFO SCALARARRAYOPEXPR SETOPERATIONSTMT SETTODEFAULT SORTGROUPCLAUSE SQLVALUEFUNCTION SUBLINK \
    SUBSCRIPTINGREF TABLEFUNC TABLESAMPLECLAUSE TARGETENTRY VAR WINDOWCLAUSE WINDOWFUNC WITHCHECKOPTION XMLEXPR";

/// The values of a range table entry's `rtekind`.
pub mod entry {
    pub const RELATION: u32 = 0;
    pub const SUBQUERY: u32 = 1;
    pub const JOIN: u32 = 2;
    pub const FUNCTION: u32 = 3;
    pub const CTE: u32 = 6;
    pub const GROUP: u32 = 9;
}

#[derive(Debug, PartialEq)]
pub struct Node {
    /// Empty if it is not known.
    pub kind: &'static str,
    fields: Vec<(Box<str>, Value)>,
}

#[derive(Debug, PartialEq)]
pub enum Value {
    Null,
    Word(Box<str>),
    /// A constant, as it lies in the server's memory.
    Bytes(Vec<u8>),
    Node(Node),
    List(Vec<Value>),
}

/// The queries that one statement became. `None` if the text is not that.
pub fn read(text: &str) -> Option<Vec<Node>> {
    read_stored(text)
        .filter(|queries| !queries.is_empty() && queries.iter().all(|query| query.kind == "QUERY"))
}

/// The nodes of a tree from the catalog, such as a view's or a policy's.
pub fn read_stored(text: &str) -> Option<Vec<Node>> {
    let mut words = words(text).peekable();
    let node = |item| if let Value::Node(node) = item { Some(node) } else { None };
    match (value(&mut words, 0)?, words.next()) {
        (Value::List(items), None) => items.into_iter().map(node).collect(),
        (only, None) => Some(vec![node(only)?]),
        _ => None,
    }
}

impl Node {
    pub fn get(&self, name: &str) -> &Value {
        self.fields().find(|&(field, _)| field == name).map_or(&Value::Null, |(_, value)| value)
    }

    pub fn fields(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.fields.iter().map(|(name, value)| (&**name, value))
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.get(name).number()
    }

    pub fn is(&self, name: &str, word: &str) -> bool {
        self.word(name) == Some(word)
    }

    /// As it is printed, with its escapes.
    pub fn word(&self, name: &str) -> Option<&str> {
        let Value::Word(word) = self.get(name) else { return None };
        Some(word)
    }

    pub fn has(&self, name: &str) -> bool {
        *self.get(name) != Value::Null
    }

    pub fn child(&self, name: &str) -> Option<&Self> {
        self.get(name).node()
    }

    /// The nodes in one field.
    pub fn list(&self, name: &str) -> Vec<&Self> {
        self.get(name).nodes()
    }

    /// The node at a place in a list, counted from 1.
    pub fn nth(&self, name: &str, place: usize) -> Option<&Self> {
        self.get(name).items().get(place.checked_sub(1)?)?.node()
    }

    /// Whether it is one of the statement's own parameters, as opposed to a subquery's result.
    pub fn is_parameter(&self) -> bool {
        self.kind == "PARAM" && self.is("paramkind", "0")
    }

    /// The view that a range table entry was made from.
    pub fn view(&self) -> Option<u32> {
        // Before Postgres 16, only a placeholder inside says which it is.
        let placeholder = self.child("subquery")?.nth("rtable", 1).filter(|first| first.is("relkind", "v"));
        self.number("relid").filter(|&view| view != 0).or_else(|| placeholder?.number("relid"))
    }

    /// This node and all under it.
    pub fn descendants(&self) -> impl Iterator<Item = &Self> {
        let mut pending = vec![self];
        std::iter::from_fn(move || {
            let node = pending.pop()?;
            pending.extend(node.fields.iter().rev().flat_map(|(_, value)| value.nodes().into_iter().rev()));
            Some(node)
        })
    }
}

impl Value {
    pub fn number<T: FromStr>(&self) -> Option<T> {
        let Self::Word(word) = self else { return None };
        word.parse().ok()
    }

    pub fn node(&self) -> Option<&Node> {
        let Self::Node(node) = self else { return None };
        Some(node)
    }

    pub fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { &[] }
    }

    /// The node that it is, or those in it, through any lists.
    pub fn nodes(&self) -> Vec<&Node> {
        self.node().into_iter().chain(self.items().iter().flat_map(Self::nodes)).collect()
    }
}

fn value<'a>(words: &mut Peekable<impl Iterator<Item = &'a str>>, depth: usize) -> Option<Value> {
    Some(match words.next().filter(|_| depth < DEEPEST * 2)? {
        "<>" => Value::Null,
        ")" | "}" => return None,
        "(" => {
            let mut items = Vec::new();
            while words.next_if_eq(&")").is_none() {
                items.push(value(words, depth + 1)?);
            }
            Value::List(items)
        }
        "{" => {
            let mut node = Node { kind: kind(words.next()?), fields: Vec::new() };
            while words.next_if_eq(&"}").is_none() {
                // The value is taken whatever it looks like, so a name such as ":relid" cannot pass for a field.
                let name = words.next()?.strip_prefix(':')?;
                let value = match name {
                    "constvalue" => bytes(words)?,
                    "utilityStmt" if words.peek() == Some(&"{") => skip_node(words)?,
                    _ => value(words, depth + 1)?,
                };
                node.fields.push((name.into(), value));
            }
            Value::Node(node)
        }
        word => Value::Word(word.into()),
    })
}

/// For a statement that is printed as it was written, whose nodes have forms of their own.
fn skip_node<'a>(words: &mut impl Iterator<Item = &'a str>) -> Option<Value> {
    let mut depth = 0;
    words.find(|&word| {
        depth += i32::from(word == "{") - i32::from(word == "}");
        depth == 0
    })?;
    Some(Value::Node(Node { kind: "", fields: Vec::new() }))
}

/// Reads `<>`, or a length and then `[ 1 2 3 ]`.
fn bytes<'a>(words: &mut impl Iterator<Item = &'a str>) -> Option<Value> {
    if words.next()? == "<>" {
        return Some(Value::Null);
    }
    let numbers = words.skip(1).take_while(|&word| word != "]");
    numbers
        .map(|word| word.parse::<i16>().ok().map(|byte| byte as u8))
        .collect::<Option<_>>()
        .map(Value::Bytes)
}

fn kind(name: &str) -> &'static str {
    static KNOWN: LazyLock<HashSet<&str>> = LazyLock::new(|| KINDS.split(' ').collect());
    // Postgres 14 has short names for these.
    match name {
        "RTE" => "RANGETBLENTRY",
        "WHEN" => "CASEWHEN",
        "ARRAY" | "CASE" | "COALESCE" | "COLLATE" | "MINMAX" | "ROW" | "ROWCOMPARE" => {
            kind(&format!("{name}EXPR"))
        }
        _ => KNOWN.get(name).copied().unwrap_or_default(),
    }
}

/// Splits at white space and around brackets. A backslash protects the next character.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let mut rest = text;
    std::iter::from_fn(move || {
        rest = rest.trim_start_matches([' ', '\n', '\t']);
        let mut escaped = false;
        let end = rest.find(|character: char| {
            let ends = !escaped && matches!(character, ' ' | '\n' | '\t' | '(' | ')' | '{' | '}');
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

    fn relations(text: &str) -> Vec<u32> {
        read(text).unwrap()[0].descendants().filter_map(|node| node.number("relid")).collect()
    }

    #[test]
    fn names_that_look_like_syntax_are_not_taken_for_it() {
        let text = r#"({QUERY :commandType 1 :rtable ({RANGETBLENTRY :alias {ALIAS :aliasname :relid
            :colnames (":relid" "a\ \}")} :relid 16400})})"#;
        assert_eq!(relations(text), [16400]);
    }

    #[test]
    fn a_utility_statement_is_read_whatever_it_holds() {
        let queries =
            read("({QUERY :utilityStmt {CALLSTMT :args ({A_CONST NULL :location 1})} :a 1})").unwrap();
        assert!(queries[0].has("utilityStmt") && queries[0].is("a", "1"));
    }

    #[test]
    fn a_constant_keeps_its_bytes() {
        let queries = read("({QUERY :a {CONST :constvalue 2 [ -61 1 ]} :b {CONST :constvalue <>}})").unwrap();
        let value = |name| queries[0].child(name).unwrap().get("constvalue");
        assert_eq!([value("a"), value("b")], [&Value::Bytes(vec![195, 1]), &Value::Null]);
    }

    #[test]
    fn a_tree_that_is_cut_off_strange_or_too_deep_is_not_read() {
        let deep = format!("({}<>{})", "{QUERY :a ".repeat(100_000), "}".repeat(100_000));
        for text in
            ["", "()", "({PLAN :a 1})", "({QUERY :rtable ({RANGETBLENTRY :relid 1", "({QUERY :a 1 2})", &deep]
        {
            assert!(read(text).is_none());
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_alias_hides_a_table(alias in "[a-zé:{}() \\\\]{1,12}") {
            let escaped: String = alias.chars().flat_map(|c| " (){}\\".contains(c).then_some('\\').into_iter().chain([c])).collect();
            prop_assert_eq!(relations(&format!("({{QUERY :rtable ({{RANGETBLENTRY :aliasname {escaped} :relid 7}})}})")), [7]);
        }
    }
}
