//! What goes into an inspection, and what comes out.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio_postgres::types::Type;

use crate::changes::{Objects, TableSet, Versions};
use crate::compare::Leeway;
use crate::dependencies::{Derived, Rule};
use crate::outline::Outline;
use crate::postgres::{Planning, Uses};

/// A statement, and what its author says about it.
#[derive(Default)]
pub struct Declaration {
    /// Absent where the statements are known only at run time. `reads` and `watches` then only place triggers.
    pub sql: Option<String>,
    /// For a statement that another program ran: the types that it gave its parameters. Its session may have had
    /// other settings, and its literals stand for any values.
    pub recorded_types: Option<Vec<Type>>,
    /// The statement as it is sent if it returns columns.
    pub wrapped: Option<String>,
    /// The names of its parameters, in order.
    pub parameters: Vec<String>,
    /// The database role that it runs as, instead of the connection's.
    pub role: Option<String>,
    /// Whether to derive what its answers depend on.
    pub wants_cache: bool,
    /// For the test that shows each rule of that derivation to be needed.
    pub ignored_rule: Option<Rule>,
    /// The parameter that is jsonb whatever Postgres would infer.
    pub json_parameter: Option<usize>,
    /// The parameters that have a default, which must be of their type.
    pub defaults: Vec<(usize, String)>,
    /// The tables that its functions or its loader read, if the author has said.
    pub reads: Option<Vec<String>>,
    pub watches: Vec<Watch>,
}

/// Only the rows of `table` whose `column` equals a parameter matter. Names are as SQL writes them.
#[derive(Clone, Debug, PartialEq)]
pub struct Watch {
    pub table: String,
    pub column: String,
    pub parameter: usize,
}

#[derive(Default)]
pub struct Inspection {
    pub parameters: Vec<Type>,
    /// One for each parameter.
    pub uses: Vec<Uses>,
    pub columns: Vec<(String, Type)>,
    /// The same as JSON.
    pub outlines: Vec<(String, Outline)>,
    /// The statuses that the source of its functions names, as in `errcode = 'PT404'`.
    pub raises: BTreeSet<u16>,
    /// Whether it inserts, updates, deletes or locks rows, other than through a function.
    pub writes: bool,
    /// Those that it reaches, with their partitions and children.
    pub tables: TableSet,
    /// Whether it runs no code that could leave anything in the session.
    pub is_contained: bool,
    /// Whether it commits by itself, or is of a kind that Postgres refuses after BEGIN.
    pub needs_no_transaction: bool,
    /// Whether it runs with the request's claims set. They are then part of an entry's key.
    pub sees_claims: bool,
    /// Whether any table that it reaches has row security.
    pub has_row_security: bool,
    /// Those among them whose policies its role skips.
    pub bypassed: Vec<String>,
    pub leeway: Leeway,
    pub planning: Planning,
    /// The parameters that may be read as a date, and so could be `today`.
    pub date_parameters: Vec<usize>,
    /// The names of JSON fields that it reads as dates.
    pub date_fields: Vec<String>,
    pub derived: Derived,
    /// Why the answer can change with no write to a table.
    pub unwatchable: Vec<String>,
    /// What its author may want to know.
    pub notes: Vec<String>,
    /// Whether it calls a volatile function.
    pub is_volatile: bool,
    /// The names of the tables and functions that it reaches, where another schema has the same.
    pub ambiguous_names: Vec<String>,
    /// The role that it was inspected as.
    pub role: String,
    pub versions: Versions,
    /// The position at which the `versions` were read.
    pub position: i64,
    /// What a connection starts with, beyond the settings of the server, the database and the role.
    pub settings: Arc<[String]>,
    pub objects: Objects,
}
