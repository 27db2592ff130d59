//! Wraps a statement so that Postgres returns the finished JSON, and runs it in one round trip.

use std::error::Error as StdError;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use postgres_protocol::escape::escape_identifier;
use serde_json::json;
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{Error, Row};

use super::definition::Definition;
use crate::admission::Access;
use crate::changes::Dependency;
use crate::inspect::Inspection;
use crate::postgres::lexer::{self, Token};
use crate::postgres::{Connection, Failure, Locals, PlanKeeping, Prepared, Query, SERVER, Text};

pub const LARGEST_RESPONSE: usize = 16 << 20;

// Plain SQL has no RAISE. Casting one of these to a number fails the statement, which undoes a write.
const TOO_LARGE: &str = "too large";
const NO_ROW: &str = "no row";

/// Errors can repeat a client's text, so each marker has a part that no client knows.
fn marker(reason: &str) -> String {
    static SECRET: LazyLock<u64> =
        LazyLock::new(|| getrandom::u64().expect("the system has a source of randomness"));
    format!("larder {:016x}: {reason} ", *SECRET)
}

/// The words that begin a statement which can stand in a WITH list.
const QUERIES: &[&str] = &["select", "insert", "update", "delete", "merge", "values", "table", "("];

enum Form {
    /// One row: the JSON, and for a cached endpoint the server and the tags.
    Wrapped,
    /// It returns no columns.
    Silent,
    /// CALL, SHOW and their kind cannot be wrapped. A second statement turns their rows into JSON.
    Utility { one: bool },
}

#[derive(Default)]
pub struct Output {
    /// `None` when there is no such thing.
    pub json: Option<Bytes>,
    pub dependencies: Arc<[Dependency]>,
    /// The server that answered, if the endpoint is cached.
    pub server: Option<String>,
}

pub struct Statement {
    prepared: Prepared,
    role: Option<String>,
    /// For a request with no token. PostgREST gives the same, and helpers fail on an empty setting.
    no_claims: String,
    form: Form,
    access: Access,
    keeping: PlanKeeping,
    /// What an answer depends on. Each that has tags here has a column that gives its real ones.
    dependencies: Vec<Dependency>,
}

/// What a statement returns beside its answer.
#[derive(Clone, Copy, PartialEq)]
pub enum Extras {
    Nothing,
    /// The answer then depends on whole tables.
    Server,
    ServerAndTags,
    /// The same, with no answer.
    OnlyTags,
}

impl Statement {
    pub fn new(definition: &Definition, inspection: &Inspection, extras: Extras) -> Self {
        let one = definition.policy.one.is_some();
        let access = if definition.is_read() { Access::Read } else { Access::Write };
        let (derived, has_tags) =
            (&inspection.derived, matches!(extras, Extras::ServerAndTags | Extras::OnlyTags));
        let (columns, from_items) = match extras {
            Extras::Nothing => (String::new(), ""),
            Extras::Server => (format!(", {SERVER}"), ""),
            Extras::ServerAndTags | Extras::OnlyTags => {
                (format!(", {SERVER}{}", derived.tag_columns()), &*derived.from_items)
            }
        };
        let dependencies = derived.watched().map(|(_, watched)| Dependency {
            table: watched.id,
            mask: watched.mask,
            tags: (has_tags && watched.tags.is_some()).then(Box::default),
        });
        let (sql, form) = match definition.declaration.sql.as_ref().filter(|_| extras != Extras::OnlyTags) {
            None => (
                format!("select null::text{columns} from (select) as larder_json{from_items}"),
                Form::Wrapped,
            ),
            Some(sql) if inspection.columns.is_empty() => (sql.clone(), Form::Silent),
            Some(sql) => match wrapped(sql, one, definition.is_read(), [&columns, from_items]) {
                Some(wrapped) => (wrapped, Form::Wrapped),
                None => (sql.clone(), Form::Utility { one }),
            },
        };
        let types =
            if definition.declaration.sql.is_some() { inspection.parameters.clone() } else { Vec::new() };
        let role = &definition.declaration.role;
        Self {
            prepared: Prepared::new(Query { sql, types }),
            role: role.clone(),
            no_claims: role.as_ref().map_or(json!({}), |role| json!({"role": role})).to_string(),
            form,
            access,
            keeping: PlanKeeping::new(inspection.planning.clone()),
            dependencies: dependencies.collect(),
        }
    }

    /// Only a wrapped statement can also return its server and tags.
    pub fn can_be_cached(definition: &Definition, inspection: &Inspection) -> bool {
        definition
            .declaration
            .sql
            .as_ref()
            .is_none_or(|sql| !inspection.columns.is_empty() && split_with(sql).is_some())
    }

    pub fn has_answer(&self) -> bool {
        !matches!(self.form, Form::Silent)
    }

    /// What it runs under, for a request with these claims.
    pub fn locals<'a>(&'a self, sees_claims: bool, claims: Option<&'a str>) -> Locals<'a> {
        Locals { role: self.role.as_deref(), claims: sees_claims.then(|| claims.unwrap_or(&self.no_claims)) }
    }

    /// Runs it as a transaction of its own.
    pub async fn run(
        &self,
        connection: &Connection,
        values: &[Text],
        is_contained: bool,
        locals: Locals<'_>,
    ) -> Result<Output, Failure> {
        let rows = connection
            .run_alone(self.access, is_contained, locals, self.send(connection, values).await?)
            .await;
        self.read(connection, rows).await
    }

    /// Prepares it. The future that this gives sends it when it is first polled.
    pub async fn send<'a>(
        &'a self,
        connection: &'a Connection,
        values: &'a [Text],
    ) -> Result<impl Future<Output = Result<Vec<Row>, Error>> + 'a, Error> {
        let prepared = if self.keeping.is_safe(connection).await {
            connection.prepare(&self.prepared, self.role.as_deref()).await?
        } else {
            None
        };
        Ok(async move {
            let values: Vec<&(dyn ToSql + Sync)> = values.iter().map(|value| value as _).collect();
            self.prepared.query.rows(connection, prepared.as_ref(), &values).await
        })
    }

    /// Makes sense of what [`Self::send`] gave.
    pub async fn read(
        &self,
        connection: &Connection,
        rows: Result<Vec<Row>, Error>,
    ) -> Result<Output, Failure> {
        let rows = match rows {
            Ok(rows) => rows,
            Err(error) => {
                let is = |reason: &str| {
                    error.as_db_error().is_some_and(|error| error.message().contains(&marker(reason)))
                };
                return match () {
                    () if is(NO_ROW) => Ok(Output::default()),
                    () if is(TOO_LARGE) => Err(Failure::TooLarge),
                    () => Err(error.into()),
                };
            }
        };
        let mut output = Output::default();
        match (&self.form, rows.first()) {
            (Form::Wrapped, Some(row)) => {
                output.json =
                    row.try_get::<_, Option<Raw<'_>>>(0)?.map(|json| Bytes::copy_from_slice(json.0));
                if row.len() > 1 {
                    output.server = row.try_get(1)?;
                    output.dependencies = self.read_dependencies(row)?;
                }
            }
            (Form::Utility { one }, _) => {
                output.json = Box::pin(rows_to_json(connection, &rows, *one)).await?
            }
            _ => {}
        }
        Ok(output)
    }

    fn read_dependencies(&self, row: &Row) -> Result<Arc<[Dependency]>, Error> {
        let mut columns = 2..;
        let read = |dependency: &Dependency| {
            let column = dependency.tags.as_ref().and_then(|_| columns.next());
            let tags = column.map(|column| row.try_get::<_, Option<Vec<i64>>>(column)).transpose()?.flatten();
            Ok(Dependency::new(dependency.table, dependency.mask, tags))
        };
        self.dependencies.iter().map(read).collect()
    }
}

/// The statement's own WITH list, ready to take one more item, and its main part. An item that
/// writes must stay at the top level, so the list is extended instead of nested.
fn split_with(sql: &str) -> Option<(String, &str)> {
    let tokens: Vec<Token<'_>> = lexer::code(sql).collect();
    if !tokens.first()?.is(&["with"]) {
        return tokens[0].is(QUERIES).then(|| ("with".to_owned(), sql));
    }
    // `*` leaves out the columns that SEARCH and CYCLE add, unless it is in the query that has the list.
    let adds_columns = tokens.windows(2).any(|pair| pair[0].is(&[")"]) && pair[1].is(&["search", "cycle"]));
    if adds_columns && !tokens.iter().any(|token| token.is(&["insert", "update", "delete", "merge"])) {
        return Some(("with".to_owned(), sql));
    }
    // After these comes a name, which may be spelt like a statement's first word.
    const BEFORE_A_NAME: &[&str] = &["with", "recursive", ",", "by", "set", "using", "cycle"];
    let mut depth = 0;
    for (previous, token) in tokens.iter().zip(&tokens[1..]) {
        let begins_main = if token.is(&["("]) {
            previous.is(&[")"])
        } else {
            token.is(QUERIES) && !previous.is(BEFORE_A_NAME)
        };
        if depth == 0 && begins_main {
            return Some((format!("{},", &sql[..previous.end()]), &sql[token.start..]));
        }
        depth += i32::from(token.is(&["("])) - i32::from(token.is(&[")"]));
    }
    None
}

/// It takes further columns and FROM items, each after a comma. `None` for CALL, SHOW and their kind.
pub fn wrapped(sql: &str, one: bool, is_read: bool, [columns, from_items]: [&str; 2]) -> Option<String> {
    let (with, main) = split_with(sql)?;
    // It uses the row, or Postgres would evaluate it while planning.
    let fail = |reason: &str| {
        format!("pg_catalog.concat('{}', pg_catalog.octet_length(j))::integer::text", marker(reason))
    };
    let row = "pg_catalog.row_to_json(larder_rows.*)::text";
    // With several rows for `one`, the subquery itself fails.
    let json = if one {
        format!("select {row} from larder_rows")
    } else {
        // The running total stops Postgres near the limit, instead of after it has built all of the answer.
        format!(
            "select pg_catalog.concat('[', pg_catalog.string_agg(case when size > {LARGEST_RESPONSE} then {} else j end, ','), ']') \
             from (select j, pg_catalog.sum(pg_catalog.octet_length(j)) over (rows unbounded preceding) \
               from (select {row} from larder_rows offset 0) as larder_row (j)) as larder_row (j, size)",
            fail(TOO_LARGE)
        )
    };
    let none = if one && !is_read { format!("when j is null then {}", fail(NO_ROW)) } else { String::new() };
    Some(format!(
        "{with} larder_rows as (\n{main}\n)\n\
         select case when pg_catalog.octet_length(j) > {LARGEST_RESPONSE} then {} {none} else j end{columns}\n\
         from (select ({json}) offset 0) as larder_json (j){from_items}",
        fail(TOO_LARGE)
    ))
}

/// Sends each row back as parameters, because only Postgres knows every type's JSON.
async fn rows_to_json(connection: &Connection, rows: &[Row], one: bool) -> Result<Option<Bytes>, Failure> {
    let mut objects = Vec::new();
    for row in rows {
        let fields: Vec<String> = (1..)
            .zip(row.columns())
            .map(|(number, column)| format!("${number} as {}", escape_identifier(column.name())))
            .collect();
        let cells =
            (0..row.len()).map(|index| row.try_get(index)).collect::<Result<Vec<Option<Raw<'_>>>, _>>()?;
        let values: Vec<_> = cells
            .iter()
            .zip(row.columns())
            .map(|(cell, column)| (cell as _, column.type_().clone()))
            .collect();
        let sql = format!("select pg_catalog.row_to_json(r.*)::text from (select {}) r", fields.join(", "));
        objects.push(connection.query_typed_one(&sql, &values).await?.try_get::<_, String>(0)?);
    }
    let json = match (one, objects.len()) {
        (false, _) => Some(format!("[{}]", objects.join(","))),
        (true, 0 | 1) => objects.pop(),
        (true, _) => return Err(Failure::SeveralRows),
    };
    if json.as_ref().is_some_and(|json| json.len() > LARGEST_RESPONSE) {
        Err(Failure::TooLarge)
    } else {
        Ok(json.map(Bytes::from))
    }
}

/// A value of any type, as Postgres sent it.
#[derive(Debug)]
struct Raw<'a>(&'a [u8]);

impl<'a> FromSql<'a> for Raw<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, Box<dyn StdError + Sync + Send>> {
        Ok(Self(raw))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

impl ToSql for Raw<'_> {
    fn to_sql(&self, _: &Type, out: &mut bytes::BytesMut) -> Result<IsNull, Box<dyn StdError + Sync + Send>> {
        out.extend_from_slice(self.0);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

#[cfg(test)]
mod tests {
    use super::split_with;

    #[test]
    fn the_main_statement_is_found_after_any_with_list() {
        for (sql, main) in [
            ("select 1", Some("select 1")),
            ("/* c */ (select 1) union (select 2)", Some("/* c */ (select 1) union (select 2)")),
            ("WITH a AS (select 1) -- c\n TABLE a", Some("TABLE a")),
            (
                "with update(x) as (select 1), values as not materialized (select 2) (select 3)",
                Some("(select 3)"),
            ),
            (
                "with recursive t as (select 1 n) cycle n set delete using merge update u set a = 1",
                Some("update u set a = 1"),
            ),
            ("call p()", None),
        ] {
            assert_eq!(split_with(sql).map(|(_, main)| main), main, "{sql}");
        }
    }
}
