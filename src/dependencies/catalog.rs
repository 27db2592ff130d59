//! What the catalog says about the objects in a statement, as plain data. `sql/catalog/` fetches it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use serde::Deserialize;
use tokio_postgres::types::Oid;

use super::tree::Node;
use crate::postgres::FIRST_USER_OID;

#[derive(Default)]
pub struct Catalog {
    pub tables: HashMap<Oid, Rc<Table>>,
    pub types: HashMap<Oid, Rc<DataType>>,
    pub functions: HashMap<Oid, Rc<Function>>,
    pub operators: HashMap<Oid, Rc<Operator>>,
    /// The SQL functions that are followed like views, each as a query whose first FROM item is its arguments.
    pub bodies: HashMap<Oid, Rc<Node>>,
    /// Those under which different texts can be equal.
    pub loose_collations: BTreeSet<Oid>,
    pub is_utf8: bool,
    /// The tables that an extension spreads out of a trigger's sight, and how.
    pub spread: Rc<HashMap<Oid, &'static str>>,
}

impl Catalog {
    pub fn family(&self, kind: Oid) -> Option<Oid> {
        self.types.get(&kind)?.hash_family
    }
}

/// Any relation.
#[derive(Deserialize)]
pub struct Table {
    pub name: String,
    pub full_name: String,
    /// It, and then its partitions or children.
    pub members: Vec<Member>,
    pub columns: Vec<Column>,
    pub rows: f64,
    pub unique_keys: Vec<Vec<i16>>,
    /// What the triggers log that work on every member, its own first.
    pub logs: Vec<Log>,
    /// The `tgenabled` of Larder's triggers on its members.
    pub trigger_states: Vec<char>,
    pub extension: Option<String>,
    /// Those whose rights decide what it shows, or whether its changes are logged.
    pub roles: Vec<Oid>,
    /// Whether a write to it can run any other trigger.
    pub runs_code: bool,
    pub has_row_security: bool,
    /// Whether it is a view that reads with the rights of its user.
    pub is_invoker: bool,
    /// Whether row security applies to the serving role.
    pub hides_rows: bool,
    /// The owners of SECURITY DEFINER functions to whom it does not apply.
    pub exempt: Vec<Oid>,
    /// The trees of its policies, if row security is on.
    pub policies: Vec<String>,
    /// A view's tree.
    pub definition: Option<String>,
}

impl Table {
    pub fn column(&self, number: i16) -> Option<&Column> {
        self.columns.iter().find(|column| column.number == number)
    }

    /// Whether a trigger on it can see all of its changes.
    pub fn is_watchable(&self) -> bool {
        self.members.iter().all(|it| matches!(it.kind, 'r' | 'p') && it.oid >= FIRST_USER_OID)
    }
}

#[derive(Deserialize)]
pub struct Member {
    pub oid: Oid,
    pub name: String,
    pub kind: char,
}

#[derive(Deserialize)]
pub struct Column {
    pub number: i16,
    pub name: String,
    pub kind: Oid,
    pub collation: Oid,
    pub is_readable: bool,
    pub is_never_null: bool,
    /// Whether an index finds all rows with a value of it.
    pub leads_an_index: bool,
    pub is_in_an_index: bool,
    /// How many different values it has, by the statistics or else by a guess.
    pub distinct: f64,
    /// For a virtual generated column, those that it is made from.
    pub made_from: Option<Vec<i16>>,
}

/// The header of a trigger function, which `sql/larder/triggers.sql` describes.
#[derive(Deserialize)]
pub struct Log {
    pub id: i32,
    pub keys: BTreeMap<String, i64>,
    pub bits: Vec<Option<String>>,
    pub skipped: BTreeSet<String>,
}

#[derive(Deserialize)]
pub struct DataType {
    /// Absent if the serving role may not name it.
    pub full_name: Option<String>,
    /// The hash operator family of its default equality.
    pub hash_family: Option<Oid>,
    /// Zero unless it is an array.
    pub element: Oid,
    pub labels: HashMap<Oid, String>,
    /// It and the user's types in it, and the relations behind those that are composite.
    pub parts: Vec<Oid>,
    /// The functions that turn any of its parts into JSON.
    pub json_casts: Vec<Oid>,
}

#[derive(Deserialize)]
pub struct Operator {
    pub full_name: String,
    pub function: Oid,
    /// Those in which it is the equality.
    pub hash_families: Vec<Oid>,
}

#[derive(Deserialize)]
pub struct Function {
    pub name: String,
    /// Absent if the serving role may not call it.
    pub full_name: Option<String>,
    pub language: String,
    pub volatility: char,
    /// Empty if it has none to read.
    pub source: String,
    /// Whether the source was parsed when the function was made, as BEGIN ATOMIC and RETURN are.
    pub is_parsed: bool,
    pub defaults: String,
    /// The name and type of each input.
    pub arguments: Vec<(String, Oid)>,
    pub is_polymorphic: bool,
    /// The role that it runs as, by SECURITY DEFINER or a SET clause.
    pub definer: Option<Oid>,
    pub search_path: Option<String>,
    pub has_settings: bool,
    pub sets_claims: bool,
    /// Whether it is known to leave nothing in the session, and to read no setting by its name.
    pub is_contained: bool,
    /// The functions that an aggregate is made of.
    pub parts: Vec<Oid>,
}
