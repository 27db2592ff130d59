//! The feed's connection, and what one poll asks on it.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Error, Row, Statement};

use super::epoch::LogState;
use super::marks::Change;
use super::schema::{ObjectLists, Versions};
use crate::clock::Moment;
use crate::postgres::{Connector, Failure, Query, SERVER, Session, pipelined, set_all};

/// Settings such as the time zone can change with no commit, so the catalog is also read this often.
const CATALOG_INTERVAL: Duration = Duration::from_secs(1);
/// How soon a `larder` schema that is there but does not work is tried again.
const LOG_RETRY: Duration = Duration::from_secs(1);

/// A serializable poll could abort another application's transaction.
const MODE: &str = "isolation level read committed, read only";
const SETTINGS: [(&str, &str); 4] = [
    ("statement_timeout", "30s"),
    ("jit", "off"),
    ("enable_seqscan", "off"),
    ("plan_cache_mode", "force_generic_plan"),
];

/// From the catalog alone, so that it cannot fail. Version 1 has no `schema_version`.
fn version(role: &str) -> String {
    format!(
        "(select max(case p.proname when 'poll' then 1 else substring(p.prosrc from '[0-9]+')::int end) \
         from pg_proc p join pg_namespace n on n.oid = p.pronamespace \
         where p.proname in ('poll', 'schema_version') and n.nspname = 'larder' \
           and has_schema_privilege({role}, n.oid, 'usage'))"
    )
}

/// The version of the `larder` schema, if there is one that `role` or else the session's role may use.
pub async fn installed_version(client: &Client, role: Option<&str>) -> Result<Option<i32>, Failure> {
    let sql = format!("select {}", version("coalesce($1, current_user)"));
    Ok(client.query_typed_one(&sql, &[(&role, Type::NAME)]).await?.get(0))
}

/// Where the last poll left off.
#[derive(Clone, Default, PartialEq)]
pub struct Cursor {
    pub server: String,
    pub epoch: Option<String>,
    pub snapshot: String,
}

pub struct Poll {
    pub cursor: Cursor,
    pub log: LogState,
    /// Postgres's clock, in nanoseconds since 1970.
    pub server_time: i64,
    pub position: i64,
    pub horizon: i64,
    pub changes: Vec<Change>,
    /// Absent when nothing can have changed them.
    pub versions: Option<Versions>,
    /// When Postgres last planned the statement.
    planned_at: f64,
}

struct Prepared {
    query: Query,
    statement: Option<Statement>,
}

pub struct Poller {
    session: Session,
    /// Behind a pooler each statement needs a transaction to carry its settings.
    begin: Option<String>,
    /// What the statements were written for.
    objects: Rc<ObjectLists>,
    with_log: Prepared,
    without_log: Prepared,
    /// The last versions that had their members, and when that statement was planned.
    with_members: Option<(f64, Versions)>,
    has_log: bool,
    log_retry_at: Moment,
    catalog_due: Moment,
}

impl Poller {
    pub async fn connect(connector: Arc<Connector>) -> Result<Self, Failure> {
        let session = connector.session(None).await?;
        let begin = connector.is_pooled().then(|| format!("begin {MODE}; {}", set_all(&SETTINGS, true)));
        if begin.is_none() {
            let setup =
                format!("set session characteristics as transaction {MODE}; {}", set_all(&SETTINGS, false));
            session.batch_execute(&setup).await?;
        }
        let objects = Rc::default();
        let [with_log, without_log] = statements(&objects, begin.is_some());
        Ok(Self {
            session,
            begin,
            objects,
            with_log,
            without_log,
            with_members: None,
            has_log: false,
            log_retry_at: Moment::EARLIEST,
            catalog_due: Moment::EARLIEST,
        })
    }

    /// Reads the log after `since`, and the versions of `objects` if they are new or may have changed.
    pub async fn poll(&mut self, since: &Cursor, objects: &Rc<ObjectLists>) -> Result<Poll, Failure> {
        if !Rc::ptr_eq(objects, &self.objects) {
            [self.with_log, self.without_log] = statements(objects, self.begin.is_some());
            (self.objects, self.with_members) = (objects.clone(), None);
        }
        let planned_at = self.with_members.as_ref().map(|(planned_at, _)| *planned_at);
        let is_due = planned_at.is_none() || Moment::now() >= self.catalog_due;
        let ObjectLists { oids, names, members, .. } = &**objects;
        let mut poll =
            self.read(&[oids, names, members, &since.epoch, &since.snapshot, &is_due, &planned_at]).await?;
        if let Some(versions) = &mut poll.versions {
            self.catalog_due = Moment::now() + CATALOG_INTERVAL;
            match &self.with_members {
                Some((planned_at, earlier)) if *planned_at == poll.planned_at => {
                    versions.keep_members_of(earlier)
                }
                _ => self.with_members = Some((poll.planned_at, versions.clone())),
            }
        }
        Ok(poll)
    }

    async fn read(&mut self, values: &[&(dyn ToSql + Sync)]) -> Result<Poll, Failure> {
        loop {
            if self.has_log {
                match self.read_log(values).await {
                    Ok(Some(poll)) => return Ok(poll),
                    Ok(None) => {}
                    Err(Failure::Rejected(error)) if ["42", "3F"].contains(&&error.code().code()[..2]) => {}
                    Err(failure) => return Err(failure),
                }
                (self.has_log, self.with_log.statement) = (false, None);
                self.log_retry_at = Moment::now() + LOG_RETRY;
            }
            let row = self.without_log.run(&self.session, &self.begin, values).await?.remove(0);
            match LogState::of_version(row.get("version")) {
                LogState::Live if Moment::now() >= self.log_retry_at => self.has_log = true,
                LogState::Live => return Ok(Poll::without_changes(&row, LogState::Missing)),
                unusable => return Ok(Poll::without_changes(&row, unusable)),
            }
        }
    }

    /// `None` if the schema has another version now.
    async fn read_log(&mut self, values: &[&(dyn ToSql + Sync)]) -> Result<Option<Poll>, Failure> {
        // A new epoch takes up to three renewals.
        for _ in 0..4 {
            let row = self.with_log.run(&self.session, &self.begin, values).await?.remove(0);
            match row.try_get("status")? {
                "live" => return Ok(Some(Poll::with_changes(&row)?)),
                "gone" => return Ok(None),
                "waiting" => return Ok(Some(Poll::without_changes(&row, LogState::Waiting))),
                _ => super::upkeep::call(&self.session, "larder.renew_lease()").await?,
            };
        }
        Err(Failure::Internal("the change log cannot be renewed".into()))
    }
}

/// For when there is a log, and for when there is none. Each is one statement, and so one round trip.
///
/// Thousands of partitions are too many to look at after every commit. So the statement names them,
/// which makes Postgres parse it again after any DDL on one, and that gives `'now'` a new value.
fn statements(objects: &ObjectLists, is_pooled: bool) -> [Prepared; 2] {
    const PLANNED_AT: &str = "date_part('epoch', 'now'::timestamptz)";
    let is_replanned = format!("{PLANNED_AT} is distinct from $7");
    let named = objects.members.iter().filter(|_| !is_pooled).map(|oid| format!(", '{oid}'::regclass"));
    let (named, members) = (named.collect::<String>(), format!("case when {is_replanned} then $3 end"));
    let select = |versions: String, from: &str| {
        format!(
            "select {SERVER}, date_part('epoch', clock_timestamp()), polled.*, {PLANNED_AT} as planned_at, \
               case when $6 or (polled.epoch, polled.snapshot) is distinct from ($4, $5) or {} and {is_replanned} \
                 or array[null::regclass{named}] is null then {versions} end as versions from {from} as polled",
            !is_pooled
        )
    };
    let without_log = format!(
        "(select null::text as epoch, pg_current_snapshot()::text as snapshot, {} as version)",
        version("current_user")
    );
    [
        select(format!("larder.catalog_versions($1, $2, {members})"), "larder.read_changes($4, $5)"),
        select(Versions::SQL.replace("any($3)", &format!("any({members})")), &without_log),
    ]
    .map(|sql| {
        let types = vec![
            Type::OID_ARRAY,
            Type::TEXT_ARRAY,
            Type::OID_ARRAY,
            Type::TEXT,
            Type::TEXT,
            Type::BOOL,
            Type::FLOAT8,
        ];
        Prepared { query: Query { sql, types }, statement: None }
    })
}

impl Prepared {
    async fn run(
        &mut self,
        session: &Session,
        begin: &Option<String>,
        values: &[&(dyn ToSql + Sync)],
    ) -> Result<Vec<Row>, Error> {
        if let Some(begin) = begin {
            return pipelined(session, begin, self.query.rows(session, None, values), "rollback").await;
        }
        if self.statement.is_none() {
            self.statement = Some(session.prepare_typed(&self.query.sql, &self.query.types).await?);
        }
        self.query.rows(session, self.statement.as_ref(), values).await
    }
}

impl Poll {
    fn without_changes(row: &Row, log: LogState) -> Self {
        Self {
            cursor: Cursor { server: row.get(0), epoch: None, snapshot: row.get("snapshot") },
            log,
            server_time: (row.get::<_, f64>(1) * 1e9) as i64,
            position: 0,
            horizon: 0,
            changes: Vec::new(),
            planned_at: row.get("planned_at"),
            versions: row.get::<_, Option<Vec<i64>>>("versions").as_deref().map(Versions::from_array),
        }
    }

    fn with_changes(row: &Row) -> Result<Self, Error> {
        let mut poll = Self::without_changes(row, LogState::Live);
        poll.cursor.epoch = row.try_get("epoch")?;
        poll.position = row.try_get("position")?;
        poll.horizon = row.try_get::<_, Option<i64>>("horizon")?.unwrap_or_default();
        if let Some(tables) = row.try_get::<_, Option<Vec<i32>>>("table_ids")? {
            let (masks, tags): (Vec<i64>, Vec<Option<i64>>) = (row.try_get("masks")?, row.try_get("tags")?);
            poll.changes = tables
                .into_iter()
                .zip(masks)
                .zip(tags)
                .map(|((table, mask), tag)| Change { table, mask, tag })
                .collect();
        }
        Ok(poll)
    }
}
