//! A query, with its named statement on each connection that has run it.

use std::collections::BTreeMap;

use deadpool_postgres::ObjectId;
use parking_lot::Mutex;
use tokio_postgres::Statement;

use super::Query;

/// Dropping it closes the statements, so those of replaced routes do not pile up.
pub struct Prepared {
    pub query: Query,
    statements: Mutex<BTreeMap<ObjectId, Statement>>,
}

impl Prepared {
    pub fn new(query: Query) -> Self {
        Self { query, statements: Mutex::default() }
    }

    pub(super) fn on(&self, connection: ObjectId) -> Option<Statement> {
        self.statements.lock().get(&connection).cloned()
    }

    /// Past the size of the pool some connections have closed, and most likely the oldest.
    pub(super) fn add(&self, connection: ObjectId, statement: Statement, pool_size: usize) {
        let mut statements = self.statements.lock();
        if statements.len() >= 2 * pool_size {
            statements.pop_first();
        }
        statements.insert(connection, statement);
    }
}
