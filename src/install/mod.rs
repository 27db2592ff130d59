//! Creates and removes the `larder` schema and its triggers, without making other writers queue.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio::time::sleep;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Row, SimpleQueryMessage};

use crate::changes::{Versions, installed_version};
use crate::clock::Moment;
use crate::postgres::{describe, set_all};

const SCHEMA: &str = concat!(
    include_str!("../../sql/larder/log.sql"),
    "\n",
    include_str!("../../sql/larder/poll.sql"),
    "\n",
    include_str!("../../sql/larder/upkeep.sql"),
    "\n",
    include_str!("../../sql/larder/triggers.sql"),
    "\n",
    include_str!("../../sql/larder/upgrade.sql"),
);

/// While Larder waits for a table's lock, every other writer waits behind it. So it waits only
/// briefly, and tries again.
const TIMEOUTS: [(&str, &str); 2] = [("lock_timeout", "10ms"), ("statement_timeout", "30s")];
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const GIVE_UP_AFTER: Duration = Duration::from_secs(60);

/// What must be logged of one table.
#[derive(Clone)]
pub struct Trigger {
    pub table: String,
    pub keys: BTreeSet<String>,
    /// Whether the first column of each index is a key too, for statements that are not known yet.
    pub keys_on_indexes: bool,
    /// `None` for every update, whatever it changes.
    pub columns: Option<BTreeSet<String>>,
}

impl Trigger {
    pub fn widen(&mut self, other: Self) {
        self.keys.extend(other.keys);
        self.keys_on_indexes |= other.keys_on_indexes;
        self.columns = self.columns.take().zip(other.columns).map(|(own, other)| &own | &other);
    }

    fn sql(&self, narrows: bool) -> String {
        let (keys, columns) =
            (array(&self.keys, "text"), self.columns.as_ref().map_or("null".into(), |it| array(it, "text")));
        let table = escape_literal(&self.table);
        let keys =
            if self.keys_on_indexes { format!("{keys} || larder.indexed_columns({table})") } else { keys };
        format!(
            "select larder.watch_table({table}, {keys}, {columns}{});",
            if narrows { ", true" } else { "" }
        )
    }
}

fn array<'a>(items: impl IntoIterator<Item = &'a String>, kind: &str) -> String {
    format!(
        "array[{}]::{kind}[]",
        items.into_iter().map(|item| escape_literal(item)).collect::<Vec<_>>().join(", ")
    )
}

/// What `install` is to leave in the database.
#[derive(Default)]
pub struct Installation<'a> {
    triggers: BTreeMap<String, Trigger>,
    serving_role: Option<&'a str>,
    /// Whether to take away what these triggers do not need.
    prunes: bool,
}

impl Extend<Trigger> for Installation<'_> {
    fn extend<T: IntoIterator<Item = Trigger>>(&mut self, triggers: T) {
        for trigger in triggers {
            self.triggers
                .entry(trigger.table.clone())
                .and_modify(|it| it.widen(trigger.clone()))
                .or_insert(trigger);
        }
    }
}

/// One transaction, which locks one table at most.
struct Step {
    subject: String,
    sql: String,
    /// Whether it is a call that is repeated for as long as it gives true.
    repeats: bool,
}

impl<'a> Installation<'a> {
    pub fn new(serving_role: Option<&'a str>, prunes: bool) -> Self {
        Self { triggers: BTreeMap::new(), serving_role, prunes }
    }

    fn steps(&self) -> Vec<Step> {
        let repeated =
            |subject: &str, call: String| Step { subject: subject.into(), sql: call, repeats: true };
        let watch = |narrows| {
            self.triggers.values().map(move |it| Step {
                subject: it.table.clone(),
                sql: it.sql(narrows),
                repeats: false,
            })
        };
        let mut steps = Vec::from_iter(watch(false));
        steps.push(repeated("a table with an older trigger", "larder.upgrade()".into()));
        if self.prunes {
            steps.extend(watch(true));
            let kept = array(self.triggers.keys(), "regclass");
            steps.push(repeated("a table that no route reads", format!("larder.unwatch_another({kept})")));
        }
        steps
    }

    /// All of [`Self::run`], for a migration tool.
    pub fn script(&self) -> String {
        let line = |Step { sql, repeats, .. }: Step| match repeats {
            true => format!("do {};\n", escape_literal(&format!("begin while {sql} loop end loop; end"))),
            false => format!("{sql}\n"),
        };
        format!(
            "{}\n-- If a busy table makes this time out, run it again.\nset lock_timeout = '50ms';\n{}reset lock_timeout;\n",
            schema(self.serving_role),
            self.steps().into_iter().map(line).collect::<String>()
        )
    }

    /// Returns why each table that refuses a trigger does. It fails if they all do, as for a wrong role.
    pub async fn run(&self, client: &Client) -> Result<Vec<String>> {
        patiently(client, "the larder schema", &schema(self.serving_role)).await?;
        let mut refusals = BTreeSet::new();
        for Step { subject, sql, repeats } in self.steps() {
            if repeats {
                let call = format!("select {sql}");
                while patiently(client, &subject, &call).await?.as_deref() == Some("t") {}
            } else if let Some(reason) = patiently(client, &subject, &sql).await? {
                refusals
                    .insert(format!("{subject} refuses a trigger, so its routes are not cached: {reason}"));
            }
        }
        let refusals = Vec::from_iter(refusals);
        ensure!(refusals.is_empty() || refusals.len() < self.triggers.len(), refusals.join("\n"));
        Ok(refusals)
    }
}

fn schema(serving_role: Option<&str>) -> String {
    let grant =
        serving_role.map(|role| format!("\ngrant usage on schema larder to {};\n", escape_identifier(role)));
    SCHEMA.replace("{versions}", Versions::SQL) + &grant.unwrap_or_default()
}

/// Triggers for any statement on these tables, and on those of these schemas. Names are as SQL writes them.
pub async fn triggers_for_any_statement(
    client: &Client,
    schemas: &[String],
    tables: &[String],
) -> Result<Vec<Trigger>> {
    const TABLES: &str = "select format('%I.%I', nspname, relname), relkind in ('r', 'p') \
         from pg_class c join pg_namespace n on n.oid = relnamespace where c.oid = any($2::regclass[]) \
           or n.oid = any($1::regnamespace[]) and relkind in ('r', 'p') and not relispartition and relname !~ '^larder_' \
             and not exists (select from pg_depend where (classid, objid, deptype) = ('pg_class'::regclass, c.oid, 'e'))";
    let rows = client.query_typed(TABLES, &[(&schemas, Type::TEXT_ARRAY), (&tables, Type::TEXT_ARRAY)]).await;
    let trigger = |row: Row| {
        let table: String = row.get(0);
        ensure!(row.get::<_, bool>(1), "{table} is not a table; name the tables that it reads");
        Ok(Trigger { table, keys: BTreeSet::new(), keys_on_indexes: true, columns: None })
    };
    rows.map_err(|error| anyhow!(describe(&error)))?.into_iter().map(trigger).collect()
}

/// Drops the triggers before the log, or the writes in between would fail.
pub async fn uninstall(client: &Client) -> Result<()> {
    // This also leaves one version to remove.
    if installed_version(client, None).await?.is_some() {
        Installation::new(None, true).run(client).await?;
    }
    patiently(client, "the larder schema", include_str!("../../sql/larder/uninstall.sql")).await.map(drop)
}

/// Runs `sql` as one transaction, trying again while `subject` is locked. Returns its last value.
async fn patiently(client: &Client, subject: &str, sql: &str) -> Result<Option<String>> {
    let deadline = Moment::now() + GIVE_UP_AFTER;
    let transaction =
        format!("set transaction isolation level read committed; {}; {sql}", set_all(&TIMEOUTS, true));
    loop {
        let Some(outcome) = (deadline + GIVE_UP_AFTER).limit(client.simple_query(&transaction)).await else {
            bail!("cannot change {subject}: Postgres does not answer");
        };
        match outcome {
            Ok(messages) => {
                let value = |message: &SimpleQueryMessage| match message {
                    SimpleQueryMessage::Row(row) => Some(row.get(0).map(str::to_owned)),
                    _ => None,
                };
                return Ok(messages.iter().rev().find_map(value).flatten());
            }
            Err(error) if error.code() != Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                bail!("cannot change {subject}: {}", describe(&error))
            }
            Err(_) if Moment::now() > deadline => {
                bail!(
                    "{subject} stayed locked for a minute. End the long transaction that uses it, and run this again"
                )
            }
            Err(_) => sleep(RETRY_PAUSE).await,
        }
    }
}
