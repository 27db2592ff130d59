//! Renews the triggers' lease and prunes the log.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_postgres::{Client, Error};
use tracing::warn;

use super::{Feed, LogState};
use crate::metrics::Metrics;
use crate::postgres::{Connector, Failure, set_all};

const INTERVAL: Duration = Duration::from_secs(30);
/// Soon enough that instances which never live long still prune, and late enough not to slow a start.
const FIRST_DELAY: Duration = Duration::from_secs(2);
const DEADLINE: Duration = Duration::from_secs(120);

/// Runs for ever. Each round has a connection of its own, so a long prune delays no poll.
pub async fn keep_up(connector: Arc<Connector>, feed: Arc<Feed>, metrics: Arc<Metrics>) {
    sleep(FIRST_DELAY).await;
    loop {
        if feed.epoch().is_some_and(|epoch| matches!(epoch.log, LogState::Live | LogState::Waiting))
            && let Err(error) =
                timeout(DEADLINE, round(&connector, &metrics)).await.unwrap_or(Err(Failure::Timeout))
        {
            warn!(%error, "cannot renew and prune the change log");
        }
        sleep(INTERVAL).await;
    }
}

async fn round(connector: &Connector, metrics: &Metrics) -> Result<(), Failure> {
    let session = connector.session(None).await?;
    // First, because the size matters most when pruning fails.
    let size = session.query_typed_one("select pg_total_relation_size('larder.larder_changes')", &[]).await?;
    metrics.log_bytes.set(size.get(0));
    call(&session, "larder.renew_lease()").await?;
    Ok(call(&session, "larder.prune_changes()").await?)
}

/// Calls one of the log's functions in a transaction of its own, whatever the session's defaults.
pub(super) async fn call(client: &Client, function: &str) -> Result<(), Error> {
    let timeout = set_all(&[("statement_timeout", &DEADLINE.as_millis().to_string())], true);
    let begin = format!("begin isolation level read committed, read write; {timeout}; select {function}");
    let (called, ended) = tokio::join!(biased; client.batch_execute(&begin), client.batch_execute("commit"));
    called.and(ended)
}
