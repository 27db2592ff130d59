//! Connections to the Postgres primary: URLs, TLS and the pool.

mod connect;
mod connection;
mod failure;
pub mod lexer;
mod passfile;
mod planning;
mod pool;
mod prepared;
mod query;
mod tap;
mod tapped;
mod tls;
mod url;
mod uses;

pub use connect::{Connector, Session};
pub use connection::{Connection, Mode, release_all};
pub use failure::{Failure, describe, is_raised};
pub use planning::{PlanKeeping, Planning};
pub use pool::Database;
pub use prepared::Prepared;
pub use query::{
    CLAIMS, Locals, Query, Run, Text, Value, array_of, base_type, holds_a_date, pipelined, quote_element,
    set_all, type_by_oid,
};
pub use tap::Recording;
pub use uses::Uses;

/// An expression that differs between two servers, two databases, or two runs of one server.
pub const SERVER: &str = "pg_catalog.date_part('epoch', pg_catalog.pg_postmaster_start_time())::text \
     || ' ' || pg_catalog.current_database()";

/// Objects with a lower OID came with Postgres.
pub const FIRST_USER_OID: u32 = 16_384;
