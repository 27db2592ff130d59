//! Fetches the tags of recorded statements, all in one round trip.
//!
//! It comes after their snapshots. That is safe, since a row that has moved a join since then has changed
//! too, and the answer depends on that row.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use futures_util::future::try_join_all;
use tokio_postgres::Row;
use tokio_postgres::types::{ToSql, Type};

use super::{Shape, Shapes, Uses};
use crate::admission::Access;
use crate::changes::Dependency;
use crate::clock::Moment;
use crate::postgres::{Connection, Locals, Value};

/// Past these, every row of the table matters.
const MOST_RUNS: usize = 1000;
const MOST_TAGS: usize = 10_000;

impl Shapes {
    pub(super) async fn dependencies(&self, uses: &Uses) -> Arc<[Dependency]> {
        let mut room = MOST_RUNS;
        let mut runs: Vec<(usize, Vec<Value>)> = Vec::new();
        for (index, (shape, values)) in uses.iter().enumerate() {
            let values =
                needed_values(shape, values).filter(|values| values.len() <= room).unwrap_or_default();
            room -= values.len();
            runs.extend(values.into_iter().map(|values| (index, values)));
        }
        let rows =
            if runs.is_empty() { Vec::new() } else { self.fetch(uses, &runs).await.unwrap_or_default() };

        let mut merged = BTreeMap::<(i32, i64), Option<Vec<i64>>>::new();
        let mut rows = runs.iter().map(|(index, _)| *index).zip(rows.iter().flatten()).peekable();
        for (index, (shape, _)) in uses.iter().enumerate() {
            let own: Vec<&Row> =
                std::iter::from_fn(|| Some(rows.next_if(|(of, _)| *of == index)?.1)).collect();
            let mut columns = 0..;
            for (_, watched) in shape.inspection.derived.watched() {
                let column = watched.tags.as_ref().and_then(|_| columns.next()).filter(|_| !own.is_empty());
                let found: Option<Vec<Vec<i64>>> =
                    column.and_then(|column| own.iter().map(|row| row.try_get(column).ok()).collect());
                let tags = merged.entry((watched.id, watched.mask)).or_insert(Some(Vec::new()));
                *tags = tags.take().zip(found).map(|(known, found)| [known, found.concat()].concat());
            }
        }
        let dependency = |((table, mask), tags): (_, Option<Vec<i64>>)| {
            Dependency::new(table, mask, tags.filter(|it| it.len() <= MOST_TAGS))
        };
        merged.into_iter().map(dependency).collect()
    }

    /// The row of each run.
    async fn fetch(&self, uses: &Uses, runs: &[(usize, Vec<Value>)]) -> Option<Vec<Vec<Row>>> {
        let is_contained = uses.iter().all(|(shape, _)| shape.inspection.is_contained);
        let query = async |connection: &Connection| {
            let mut statements = Vec::new();
            for (shape, _) in uses {
                statements.push(match &shape.tags {
                    Some((prepared, _)) => Some((&prepared.query, connection.prepare(prepared, None).await?)),
                    None => None,
                });
            }
            let send = async |(index, values): &(usize, Vec<Value>)| {
                let (query, statement) =
                    statements[*index].as_ref().expect("only a shape with tags has runs");
                let values: Vec<&(dyn ToSql + Sync)> = values.iter().map(|value| value as _).collect();
                query.rows(connection, statement.as_ref(), &values).await
            };
            Ok(connection
                .run_alone(Access::Read, is_contained, Locals::default(), try_join_all(runs.iter().map(send)))
                .await?)
        };
        self.database.run(&self.queue, Moment::now(), query).await.ok()
    }
}

/// The different sets of values that the tags use. `None` if one could mean something else in the app's session.
fn needed_values(shape: &Shape, runs: &HashSet<Vec<Value>>) -> Option<HashSet<Vec<Value>>> {
    let (_, used) = shape.tags.as_ref()?;
    let is_year_first = |text: &str| {
        text.as_bytes().get(..5).is_some_and(|it| it[..4].iter().all(u8::is_ascii_digit) && it[4] == b'-')
    };
    let needed = |(index, value): (usize, &Value)| match value {
        _ if !used.contains(&index) => Some(Value::Null),
        Value::Text(text) if shape.inspection.parameters[index] == Type::DATE && !is_year_first(text) => None,
        _ => Some(value.clone()),
    };
    runs.iter().map(|values| values.iter().enumerate().map(needed).collect()).collect()
}
