//! A statement with typed parameters, and how it is sent.

use std::error::Error as StdError;
use std::sync::Arc;

use bytes::BytesMut;
use futures_util::future::join3;
use postgres_protocol::escape::escape_literal;
use tokio_postgres::types::{Format, IsNull, Kind, Oid, ToSql, Type, to_sql_checked};
use tokio_postgres::{Client, Error, Row, Statement};

pub struct Query {
    pub sql: String,
    pub types: Vec<Type>,
}

impl Query {
    /// Sends it in one flight: by name if it was `prepared`, else as an unnamed statement.
    pub async fn rows(
        &self,
        client: &Client,
        prepared: Option<&Statement>,
        values: &[&(dyn ToSql + Sync)],
    ) -> Result<Vec<Row>, Error> {
        match prepared {
            Some(statement) => client.query(statement, values).await,
            None => {
                let typed: Vec<_> = values.iter().copied().zip(self.types.iter().cloned()).collect();
                client.query_typed(&self.sql, &typed).await
            }
        }
    }
}

/// The setting that holds a token's claims, as PostgREST names it.
pub const CLAIMS: &str = "request.jwt.claims";

/// The settings that one request's statement runs under. Each that is absent stays as it is.
#[derive(Clone, Copy, Default)]
pub struct Locals<'a> {
    pub role: Option<&'a str>,
    pub claims: Option<&'a str>,
}

/// Sends `before`, `work` and `after` in one round trip. `work` must send its one request when
/// it is first polled. An empty `before` or `after` is not sent.
pub async fn pipelined<T>(
    client: &Client,
    before: &str,
    work: impl Future<Output = Result<T, Error>>,
    after: &str,
) -> Result<T, Error> {
    let send = async |sql: &str| if sql.is_empty() { Ok(()) } else { client.batch_execute(sql).await };
    let (begun, result, ended) = join3(send(before), work, send(after)).await;
    // A deferred constraint fails only at the commit, after the rows have arrived.
    begun.and(result).and_then(|value| ended.map(|()| value))
}

/// A statement that makes these settings. PgDog refuses SET in a message with other statements.
pub fn set_all(settings: &[(&str, &str)], is_local: bool) -> String {
    let call = |(name, value): &(&str, &str)| {
        format!("pg_catalog.set_config('{name}', {}, {is_local})", escape_literal(value))
    };
    format!("select {}", settings.iter().map(call).collect::<Vec<_>>().join(", "))
}

/// A parameter in text form, which Postgres parses as whatever type the statement needs.
#[derive(Clone, Debug, PartialEq)]
pub struct Text(pub Option<String>);

impl ToSql for Text {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn StdError + Sync + Send>> {
        Ok(self.0.as_ref().map_or(IsNull::Yes, |text| {
            out.extend_from_slice(text.as_bytes());
            IsNull::No
        }))
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

/// One execution of a statement, as another driver sent it.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    pub sql: Arc<str>,
    /// Those that the driver named. Zero leaves one to Postgres.
    pub types: Arc<[Oid]>,
    pub values: Vec<Value>,
}

/// A parameter as it goes over the wire.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    Null,
    Text(String),
    Binary(Vec<u8>),
}

impl ToSql for Value {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn StdError + Sync + Send>> {
        match self {
            Self::Null => return Ok(IsNull::Yes),
            Self::Text(text) => out.extend_from_slice(text.as_bytes()),
            Self::Binary(bytes) => out.extend_from_slice(bytes),
        }
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        if matches!(self, Self::Binary(_)) { Format::Binary } else { Format::Text }
    }

    to_sql_checked!();
}

/// For a parameter of a statement that is to be prepared, where only the OID is sent.
pub fn type_by_oid(oid: Oid) -> Type {
    Type::new(String::new(), oid, Kind::Simple, String::new())
}

/// For an element of an array or a field of a record.
pub fn quote_element(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

/// The text of an array, from elements that are quoted already.
pub fn array_of(items: Vec<Option<String>>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.unwrap_or("NULL".into())).collect();
    format!("{{{}}}", items.join(","))
}

/// The type under any domains.
pub fn base_type(kind: &Type) -> &Type {
    match kind.kind() {
        Kind::Domain(inner) => base_type(inner),
        _ => kind,
    }
}

/// Whether Postgres may read a date or a time from a value of this type.
pub fn holds_a_date(kind: &Type) -> bool {
    match kind.kind() {
        Kind::Array(inner) | Kind::Range(inner) | Kind::Multirange(inner) | Kind::Domain(inner) => {
            holds_a_date(inner)
        }
        Kind::Composite(fields) => fields.iter().any(|field| holds_a_date(field.type_())),
        _ => matches!(*kind, Type::DATE | Type::TIME | Type::TIMETZ | Type::TIMESTAMP | Type::TIMESTAMPTZ),
    }
}
