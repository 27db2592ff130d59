//! A connection while one request holds it, and how it goes back as it was found.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use deadpool_postgres::{ClientWrapper, Object};
use futures_util::FutureExt;
use futures_util::future::join;
use postgres_protocol::escape::escape_literal;
use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Error, Statement};

use super::{CLAIMS, Connector, Locals, Prepared, Query, pipelined, set_all};
use crate::admission::{Access, Permit};

/// How long an abandoned query may take to finish by itself before it is cancelled.
const ABANDON_GRACE: Duration = Duration::from_millis(20);

const RESET: &str = "reset session authorization; reset role; reset all";
/// What a commit keeps, apart from settings.
const DISCARD: &str = "close all; unlisten *; discard temp; discard sequences";
/// What even a rollback keeps, apart from prepared statements. It needs a seed after it.
const RELEASE: &str = "pg_catalog.pg_advisory_unlock_all(), pg_catalog.setseed";
const PREPARED: &str = "pg_catalog.pg_prepared_statement() where from_sql";

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    ReadOnly,
    ReadWrite,
    Serializable,
}

pub struct Connection {
    /// Still present on drop only if the work was abandoned.
    held: Option<(Object, Permit)>,
    connector: Arc<Connector>,
    timeout: Duration,
    is_spoiled: Cell<bool>,
}

impl Connection {
    pub(super) fn new(client: Object, permit: Permit, connector: Arc<Connector>, timeout: Duration) -> Self {
        Self { held: Some((client, permit)), connector, timeout, is_spoiled: Cell::new(false) }
    }

    /// Gives it back to the pool, unless it `is_broken` or could not be cleaned.
    pub(super) fn release(mut self, is_broken: bool) {
        let (client, _permit) = self.held.take().expect("it is taken only here");
        if is_broken || self.is_spoiled.get() {
            drop(Object::take(client));
        }
    }

    pub(super) fn is_pooled(&self) -> bool {
        self.connector.is_pooled()
    }

    /// `None` behind a pooler, where a named statement is not safe. Names are looked up as `role`.
    pub async fn prepare(&self, prepared: &Prepared, role: Option<&str>) -> Result<Option<Statement>, Error> {
        let object = &self.held.as_ref().expect("it outlives the work").0;
        let known = prepared.on(Object::id(object));
        if known.is_some() || self.connector.is_pooled() {
            return Ok(known);
        }
        let begin = role.map(|role| format!("begin; {}", set_all(&[("role", role)], true)));
        let (begin, end) = begin.as_deref().map_or(("", ""), |begin| (begin, "rollback"));
        let prepare = self.prepare_typed(&prepared.query.sql, &prepared.query.types);
        let statement = Box::pin(pipelined(self, begin, prepare, end)).await?;
        let pool_size = Object::pool(object).map_or(1, |pool| pool.status().max_size);
        prepared.add(Object::id(object), statement.clone(), pool_size);
        Ok(Some(statement))
    }

    /// A future that sends `locals` and then `work`, for use in a transaction. If they cannot be set,
    /// that transaction has failed, so `work` never runs as another role.
    pub async fn under<'a, T>(
        &'a self,
        locals: Locals<'a>,
        work: impl Future<Output = Result<T, Error>> + 'a,
    ) -> Result<impl Future<Output = Result<T, Error>> + 'a, Error> {
        self.set_before(locals, true, work).await
    }

    /// The claims go as a parameter, so that they are in no statement's text.
    async fn set_before<'a, T>(
        &'a self,
        Locals { role, claims }: Locals<'a>,
        is_local: bool,
        work: impl Future<Output = Result<T, Error>> + 'a,
    ) -> Result<impl Future<Output = Result<T, Error>> + 'a, Error> {
        static SET: LazyLock<Query> = LazyLock::new(|| {
            let set = |name: &str, value: &str| {
                format!(
                    "case when {value} is not null then pg_catalog.set_config('{name}', {value}, $3) end is null"
                )
            };
            let sql = format!("select {}, {}", set("role", "$1"), set(CLAIMS, "$2"));
            Query { sql, types: vec![Type::TEXT, Type::TEXT, Type::BOOL] }
        });
        let is_needed = role.or(claims).is_some();
        let statement = match is_needed && !self.connector.is_pooled() {
            true => Some(self.client().prepare_typed_cached(&SET.sql, &SET.types).await?),
            false => None,
        };
        let set = async move {
            if is_needed {
                Box::pin(SET.rows(self, statement.as_ref(), &[&role, &claims, &is_local])).await?;
            }
            Ok(())
        };
        Ok(join(set, work).map(|(set, result)| set.and(result)))
    }

    /// Runs one statement as a transaction, in one round trip. It `is_contained` if it runs no code
    /// that could leave anything in the session, or read the claims. `work` is as for [`pipelined`].
    pub async fn run_alone<T>(
        &self,
        access: Access,
        is_contained: bool,
        locals: Locals<'_>,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let (mode, end) =
            if access == Access::Read { (Mode::ReadOnly, "rollback") } else { (Mode::ReadWrite, "commit") };
        match (is_contained, self.connector.is_pooled() || locals.role.is_some()) {
            (true, false) => work.await,
            (true, true) => {
                pipelined(self, &self.start(mode, false), self.under(locals, work).await?, end).await
            }
            (false, _) => Box::pin(self.run_and_clean(mode, locals, work)).await,
        }
    }

    async fn run_and_clean<T>(
        &self,
        mode: Mode,
        locals: Locals<'_>,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        if mode != Mode::ReadOnly && !self.connector.is_preset() && locals.role.is_none() {
            // With no BEGIN, so that a procedure may commit.
            return join(self.set_before(locals, false, work).await?, self.clean("", true)).await.0;
        }
        let (begin, work) = (self.begin(mode), self.under(locals, work).await?);
        match mode {
            Mode::ReadOnly => self.roll_back_after(pipelined(self, &begin, work, "")).await,
            _ => self.commit_after(pipelined(self, &begin, work, "")).await,
        }
    }

    /// Begins a transaction, which [`Self::commit_after`] or [`Self::roll_back_after`] must end.
    pub fn begin(&self, mode: Mode) -> String {
        self.start(mode, mode != Mode::ReadOnly && self.connector.is_preset())
    }

    fn start(&self, mode: Mode, saves_settings: bool) -> String {
        let mut sql = match mode {
            Mode::ReadOnly => "begin read only",
            Mode::ReadWrite => "begin",
            Mode::Serializable => "begin isolation level serializable",
        }
        .to_owned();
        if saves_settings {
            sql.push_str(&save_settings(&self.connector.preset_names()));
        }
        if self.connector.is_pooled() {
            sql.push_str(&format!("; select {}", limit_statements(self.timeout, true)));
        }
        sql
    }

    /// The rollback also undoes any setting that a function changed.
    pub async fn roll_back_after<T>(&self, work: impl Future<Output = T>) -> T {
        join(work, self.clean("rollback", false)).await.0
    }

    /// Commits and cleans in the round trip of `work`. If `work` fails, the commit is a rollback.
    pub async fn commit_after<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        if !self.connector.is_preset() {
            return join(pipelined(self, "", work, "commit"), self.clean("", true)).await.0;
        }
        // Deferred triggers run first, as they can change settings too. A pooler may give the backend
        // away after the commit, unless the cleaning is in the same message.
        let restore = format!("set constraints all immediate; {}", restore_settings());
        let commit = format!("commit; {DISCARD}; {}", release_all());
        let (result, committed) =
            join(pipelined(self, "", work, &restore), self.batch_execute(&commit)).await;
        if committed.is_err() {
            self.clean(DISCARD, false).await;
        }
        result.and_then(|value| committed.map(|()| value))
    }

    async fn clean(&self, first: &str, resets: bool) {
        let is_clean = clean(self.client(), &self.connector, first, resets.then_some(self.timeout)).await;
        self.is_spoiled.set(self.is_spoiled.get() || !is_clean);
    }

    fn client(&self) -> &ClientWrapper {
        &self.held.as_ref().expect("it outlives the work").0
    }
}

/// Runs `first`, then removes what a rollback leaves. With `resets`, also what a commit leaves, and
/// sets that timeout again. False if the connection must not be used again.
async fn clean(client: &ClientWrapper, connector: &Connector, first: &str, resets: Option<Duration>) -> bool {
    if connector.is_pooled() {
        return client.batch_execute(&format!("{first}; {}", release_all())).await.is_ok();
    }
    let (first, limit) = match resets {
        Some(timeout) => (format!("{first}; {RESET}; {DISCARD}"), limit_statements(timeout, false)),
        None => (first.to_owned(), "null".to_owned()),
    };
    let release = format!("select not exists (select from {PREPARED}), {RELEASE}($1), {limit}");
    let check =
        async { client.query_one(&client.prepare_cached(&release).await?, &[&fastrand::f64()]).await };
    pipelined(client, &first, check, "").await.is_ok_and(|row| row.get(0))
}

/// For where a connection cannot be thrown away. DEALLOCATE ALL would take a pooler's own statements too.
pub fn release_all() -> String {
    format!(
        "do $$ declare kept pg_catalog.text; begin perform {RELEASE}({}); \
         for kept in select name from {PREPARED} loop execute pg_catalog.format('deallocate %I', kept); end loop; end $$",
        fastrand::f64()
    )
}

/// RESET would lose what a pooler's `connect_query` or a login trigger has set, so it is noted first.
/// The role comes last, because it may lack the right to set the others.
fn save_settings(names: &[String]) -> String {
    let names = names.iter().map(String::as_str).chain(["session_authorization", "role"]).map(escape_literal);
    let pairs: Vec<String> =
        names.map(|name| format!("[{name}, pg_catalog.current_setting({name}, true)]")).collect();
    format!(
        "; select pg_catalog.set_config('larder.found', array[{}]::pg_catalog.text, true)",
        pairs.join(", ")
    )
}

fn restore_settings() -> String {
    format!(
        "do $$ declare saved pg_catalog.text[] := pg_catalog.current_setting('larder.found'); pair pg_catalog.text[]; \
         begin {RESET}; foreach pair slice 1 in array saved loop \
           if pair[2] <> coalesce(pg_catalog.current_setting(pair[1], true), '') then \
             perform pg_catalog.set_config(pair[1], pair[2], false); end if; end loop; end $$"
    )
}

/// An expression that sets the statement timeout, unless the role or the database has a stricter one.
pub(super) fn limit_statements(timeout: Duration, is_local: bool) -> String {
    format!(
        "case when pg_catalog.current_setting('statement_timeout')::pg_catalog.interval not between '1ms' and '{0}ms' \
         then pg_catalog.set_config('statement_timeout', '{0}', {is_local}) end",
        timeout.as_millis()
    )
}

impl Deref for Connection {
    type Target = Client;

    fn deref(&self) -> &Client {
        self.client()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let (Some((client, permit)), Ok(runtime)) = (self.held.take(), Handle::try_current()) else {
            return;
        };
        let (connector, is_spoiled) = (self.connector.clone(), self.is_spoiled.get());
        runtime.spawn(async move {
            let cleaned = timeout(ABANDON_GRACE, clean(&client, &connector, "rollback", None)).await;
            if cleaned.is_err() {
                connector.cancel(client.cancel_token()).await;
            }
            // After a cancellation it is never reused: that could hit the next query instead.
            if cleaned != Ok(true) || is_spoiled {
                drop(Object::take(client));
            }
            drop(permit);
        });
    }
}
