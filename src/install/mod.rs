//! Creates and removes the `larder` schema and its triggers, without making other writers queue.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio::time::sleep;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, SimpleQueryMessage};

use crate::changes::installed_version;
use crate::clock::Moment;
use crate::postgres::describe;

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
const LOCK_TIMEOUT: &str = "set local lock_timeout = '10ms'";
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const GIVE_UP_AFTER: Duration = Duration::from_secs(60);

/// A table whose changes must be logged. Those with a column sort first, because any trigger
/// also serves routes that depend on the whole table.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trigger {
    Column { table: String, column: String },
    Table(String),
}

impl Trigger {
    fn table(&self) -> &str {
        let (Self::Column { table, .. } | Self::Table(table)) = self;
        table
    }

    fn sql(&self) -> String {
        let column = match self {
            Self::Column { column, .. } => format!(", {}", escape_literal(column)),
            Self::Table(_) => String::new(),
        };
        format!("select larder.watch_table({}{column});", escape_literal(self.table()))
    }
}

fn schema(serving_role: Option<&str>) -> String {
    let grant =
        serving_role.map(|role| format!("\ngrant usage on schema larder to {};\n", escape_identifier(role)));
    format!("{SCHEMA}{}", grant.unwrap_or_default())
}

/// All of [`install`], for a migration tool to run.
pub fn script(triggers: &BTreeSet<Trigger>, serving_role: Option<&str>) -> String {
    let watches: Vec<String> = triggers.iter().map(Trigger::sql).collect();
    format!(
        "{}\n-- If a busy table makes this time out, run it again.\nset lock_timeout = '50ms';\n{}\n\
         do 'begin while larder.upgrade() loop end loop; end';\nreset lock_timeout;\n",
        schema(serving_role),
        watches.join("\n")
    )
}

pub async fn install(
    client: &Client,
    triggers: &BTreeSet<Trigger>,
    serving_role: Option<&str>,
) -> Result<()> {
    patiently(client, "the larder schema", &schema(serving_role)).await?;
    for trigger in triggers {
        patiently(client, trigger.table(), &trigger.sql()).await?;
    }
    while patiently(client, "a table with an older trigger", "select larder.upgrade()").await? {}
    Ok(())
}

/// Drops the triggers before the log, or the writes in between would fail.
pub async fn uninstall(client: &Client) -> Result<()> {
    // So that there is one version to remove.
    if installed_version(client, None).await?.is_some() {
        install(client, &BTreeSet::new(), None).await?;
    }
    const DROPS: &str = "select tgrelid::regclass::text, format('drop trigger if exists %I on %s', tgname, tgrelid::regclass) \
         from pg_trigger t join pg_proc p on p.oid = tgfoid join pg_namespace n on n.oid = pronamespace \
         where nspname = 'larder' and proname ~ '^note_' and tgparentid = 0";
    for row in client.query_typed(DROPS, &[]).await.map_err(|error| anyhow!(describe(&error)))? {
        patiently(client, row.get(0), row.get(1)).await?;
    }
    patiently(client, "the larder schema", include_str!("../../sql/larder/uninstall.sql")).await.map(drop)
}

/// Runs `sql` as one transaction, trying again while `subject` is locked. Returns whether its last row is true.
async fn patiently(client: &Client, subject: &str, sql: &str) -> Result<bool> {
    let deadline = Moment::now() + GIVE_UP_AFTER;
    let transaction = format!(
        "set transaction isolation level read committed; {LOCK_TIMEOUT}; set local statement_timeout = '30s'; {sql}"
    );
    loop {
        let Some(outcome) = (deadline + GIVE_UP_AFTER).limit(client.simple_query(&transaction)).await else {
            bail!("cannot change {subject}: Postgres does not answer");
        };
        match outcome {
            Ok(messages) => {
                let is_true = |message: &SimpleQueryMessage| matches!(message, SimpleQueryMessage::Row(row) if row.get(0) == Some("t"));
                return Ok(messages.iter().any(is_true));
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
