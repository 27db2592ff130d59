//! Declares an endpoint for a hand-written handler.

use std::sync::Arc;
use std::time::Duration;

use actix_web::http::{Method, StatusCode};
use anyhow::{Context, anyhow};

use super::definition::{Definition, Policy};
use super::planner::Planner;
use super::state::Endpoint;
use crate::error::Error;
use crate::inspect::{Declaration, Watch};

/// Says what an [`Endpoint`] reads and who may see it. It is private until declared [`public`](Self::public).
///
/// ```no_run
/// # async fn declare(larder: larder::Larder) -> Result<(), larder::Error> {
/// let menu = larder
///     .endpoint("/kitchens/{id}/menu")
///     .public()
///     .max_age(30)
///     .watch("menu_items.kitchen_id", "id")
///     .reads("allergens")
///     .build()
///     .await?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct EndpointBuilder {
    planner: Arc<Planner>,
    name: String,
    policy: Policy,
    tables: Vec<String>,
    watches: Vec<(String, String)>,
}

impl EndpointBuilder {
    pub(crate) fn new(planner: Arc<Planner>, name: &str) -> Self {
        let policy = Policy { cache: Some(true), one: Some(StatusCode::NOT_FOUND), ..Policy::default() };
        Self { planner, name: name.to_owned(), policy, tables: Vec::new(), watches: Vec::new() }
    }

    /// Everyone gets the same answer for the same [`Key`](crate::Key), and shared caches may store it.
    pub fn public(mut self) -> Self {
        self.policy.is_public = true;
        self
    }

    /// Browsers, and CDNs if it is public, may reuse an answer for this many seconds.
    pub fn max_age(mut self, seconds: u32) -> Self {
        self.policy.max_age = Some(seconds);
        self
    }

    /// Has [`install`](crate::Larder::install) put triggers on this table, or on those of this view. A value
    /// that was read from a table with no trigger is not cached.
    pub fn reads(mut self, table: &str) -> Self {
        self.tables.push(table.to_owned());
        self
    }

    /// As [`reads`](Self::reads), for a loader that finds its rows by `table.column`. That is needed only if
    /// the column leads no index. `part` names the key's part with its value.
    pub fn watch(mut self, column: &str, part: &str) -> Self {
        self.watches.push((column.to_owned(), part.to_owned()));
        self
    }

    /// How far behind Postgres an answer may be, instead of 100 ms. Values that come from
    /// what cannot be watched are then cached for this long.
    pub fn fresh_within(mut self, bound: Duration) -> Self {
        self.policy.fresh_within = Some(bound);
        self
    }

    /// How long the last copy may be served while Postgres is unreachable. The default is
    /// [`max_age`](Self::max_age) for a public endpoint, and otherwise zero.
    pub fn stale_if_error(mut self, window: Duration) -> Self {
        self.policy.stale_if_error = Some(window);
        self
    }

    /// Checks the declaration against the database.
    ///
    /// It fails if a table or column does not exist, or if another endpoint has the same name.
    pub async fn build(self) -> Result<Endpoint, Error> {
        let Self { planner, name, policy, mut tables, watches } = self;
        let mut declaration = Declaration { wants_cache: true, ..Declaration::default() };
        for (column, part) in watches {
            let (table, column) =
                column.rsplit_once('.').with_context(|| format!("{name}: `{column}` is not table.column"))?;
            tables.push(table.to_owned());
            declaration.watches.push(Watch {
                table: table.to_owned(),
                column: column.to_owned(),
                parameter: declaration.parameters.len(),
            });
            declaration.parameters.push(part);
        }
        tables.sort();
        tables.dedup();
        if planner.endpoints().iter().any(|other| other.0.definition.pattern == name) {
            return Err(
                anyhow!("{name}: another endpoint has this name, and they would share entries").into()
            );
        }
        declaration.reads = Some(tables);
        let endpoint =
            planner.declare(Definition { method: Method::GET, pattern: name.clone(), policy, declaration });
        let errors = planner.adopt(std::slice::from_ref(&endpoint)).await.context(name.clone())?;
        match errors.into_iter().flatten().next() {
            Some(error) => Err(anyhow!("{name}: {error}").into()),
            None => Ok(endpoint),
        }
    }
}
