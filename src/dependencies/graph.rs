//! Each place where a statement reads a table, and the conditions that could narrow it to some rows.

use std::collections::BTreeSet;

use tokio_postgres::types::Oid;

pub struct Occurrence {
    pub table: Oid,
    /// The numbers of those that it uses. 0 is the whole row, and a negative one is a system column.
    pub columns: BTreeSet<i16>,
    /// Any one of them that has no obstacle is enough.
    pub bindings: Vec<Binding>,
    /// The columns that are compared with anything but another table's column.
    pub filtered: BTreeSet<i16>,
    /// Whether a LIMIT may end its scan before the end of the table.
    pub stops_early: bool,
    /// False if it is read with the rights of a view's or a function's owner.
    pub is_read_as_caller: bool,
    /// The occurrences in whose policies it stands.
    pub in_policy_of: Vec<usize>,
    /// What reads it, if that cannot be looked into.
    pub reader: Option<String>,
}

impl Occurrence {
    pub fn new(table: Oid) -> Self {
        Self {
            table,
            columns: BTreeSet::new(),
            bindings: Vec::new(),
            filtered: BTreeSet::new(),
            stops_early: false,
            is_read_as_caller: true,
            in_policy_of: Vec::new(),
            reader: None,
        }
    }
}

/// Only the rows that meet one of the `arms` matter, `unless` one of those conditions is true.
#[derive(Clone, Default)]
pub struct Binding {
    pub arms: Vec<Arm>,
    pub unless: Vec<Value>,
    pub obstacles: Vec<Obstacle>,
    /// Conditions are numbered so that one above a join comes after the join's own.
    pub number: usize,
    /// Whether it is a LEFT or RIGHT join's own equality, with its source on the side that can be null.
    pub has_nullable_source: bool,
}

/// A column equals a source.
#[derive(Clone)]
pub struct Arm {
    pub column: i16,
    pub source: Source,
    /// As SQL writes it.
    pub operator: String,
}

#[derive(Clone)]
pub enum Source {
    One(Value),
    /// The elements of an array.
    Many(Value),
    /// A column of the rows that matter in another occurrence.
    Column(usize, i16),
}

/// An expression that has one result for a request.
#[derive(Clone)]
pub struct Value {
    pub sql: String,
    /// As `check` prints it.
    pub shown: String,
    /// Its type, or that of its elements in [`Source::Many`].
    pub kind: Oid,
    pub uses_a_parameter: bool,
    pub can_fail: bool,
}

/// Why a binding cannot be used, and the name of what is in its way.
#[derive(Clone, Debug, PartialEq)]
pub struct Obstacle(pub Rule, pub String);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    // What a condition outside a subquery cannot pass.
    Limit,
    DistinctOn,
    Window,
    SetFunction,
    GroupingSets,
    GroupBy,
    SharedCte,
    // Conditions that a row need not meet to matter.
    OuterJoin,
    FullJoin,
    Negation,
    Or,
    OuterRow,
    // Equalities that the hash does not agree with.
    Types,
    Collation,
    // Values that cannot be fetched.
    Rights,
    HiddenRows,
    Policy,
    NoIndex,
}
