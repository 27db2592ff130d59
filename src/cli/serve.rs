//! `larder serve`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use tokio::time::sleep;
use tracing::{error, info, warn};

use super::explain;
use super::signals::{Received, Signals};
use crate::postgres::Failure;
use crate::routes::LoadFailure;
use crate::server::{Listeners, ServerSettings, Service};

const DEFAULT_DRAIN_MS: u32 = 2000;
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// Connections wait this long for the first load, before they are told that there is no database.
const FIRST_LOAD_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Options {
    /// The folder of route files
    #[arg(long, env = "LARDER_ROUTES", value_name = "DIR")]
    routes: PathBuf,

    #[command(flatten)]
    settings: ServerSettings,
}

pub async fn run(Options { routes, settings }: Options) -> Result<()> {
    let mut signals = Signals::new()?;
    let listeners = Listeners::bind(&settings)?;
    let service = Service::start(&settings).await?;
    let mut first_load = Box::pin(load_when_possible(service, &routes));
    let early = tokio::time::timeout(FIRST_LOAD_PATIENCE, &mut first_load).await.ok().transpose()?;
    let running = listeners.serve(service, &settings)?;
    info!(listen = %running.routes, admin = %running.admin, "listening");

    let work = async {
        if early.is_none() {
            tokio::select! {
                loaded = first_load => loaded?,
                () = signals.stop() => return Ok(()),
            }
        }
        while signals.next().await == Received::Hangup {
            let reload = async { service.load_routes(service.read_routes(&routes)?).await };
            tokio::select! {
                reloaded = reload => report_reload(service, reloaded),
                () = signals.stop() => break,
            }
        }
        Ok(())
    };
    let result = work.await;
    info!("shutting down");
    let drain = settings.drain_ms.unwrap_or(DEFAULT_DRAIN_MS) * u32::from(result.is_ok());
    running.stop(Duration::from_millis(drain.into())).await;
    result
}

/// Waits out a database that is down. Bad routes and refused logins end the process.
async fn load_when_possible(service: &Service, routes: &Path) -> Result<()> {
    let mut last_failure = String::new();
    loop {
        let error = match service.load_routes(service.read_routes(routes)?).await {
            Ok(routes) => {
                info!(routes, "serving");
                return Ok(());
            }
            Err(error) => error,
        };
        match error.downcast_ref() {
            Some(LoadFailure::Database(Failure::Rejected(_))) => bail!("DATABASE_URL was refused: {error}"),
            Some(LoadFailure::Database(_)) if last_failure != error.to_string() => {
                last_failure = error.to_string();
                warn!(error = last_failure, "waiting for the Postgres primary of DATABASE_URL");
            }
            Some(LoadFailure::Database(_)) => {}
            _ => return Err(error),
        }
        sleep(RETRY_PAUSE).await;
    }
}

pub fn report_reload(service: &Service, reloaded: Result<usize>) {
    let start = |error: &anyhow::Error| Vec::from_iter(format!("{error:#}").lines().take(2)).concat();
    *service.refused_reload.lock() = reloaded.as_ref().err().map(start);
    match reloaded {
        Ok(routes) => info!(routes, "reloaded the routes"),
        Err(error) => error!("the previous routes keep serving, because of this:\n{}", explain(&error)),
    }
}
