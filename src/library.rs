//! [`Larder`]: the cache, for a program of your own.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;

use crate::changes::TableSet;
use crate::clock::Moment;
use crate::endpoint::{EndpointBuilder, needed_triggers};
use crate::engine::{Engine, settle};
use crate::error::Error;
use crate::install::Installation;
use crate::settings::Settings;

/// The cache, with its connections to Postgres and Redis. Make one for the process.
///
/// Clones are cheap. The actors run on a thread of their own until the process ends.
///
/// ```no_run
/// # async fn start() -> Result<(), larder::Error> {
/// let larder = larder::Larder::start(larder::Settings::from_env()?).await?;
/// let kitchens = larder.endpoint("/kitchens").public().reads("kitchens").build().await?;
/// larder.install().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Larder {
    engine: Arc<Engine>,
}

impl Larder {
    /// Checks the settings and starts the actors. Postgres and Redis need not be up yet.
    pub async fn start(settings: Settings) -> Result<Self, Error> {
        Ok(Self { engine: Arc::new(Engine::start(settings, true).await?) })
    }

    /// Begins an endpoint. `name` is its `route` label in the metrics and part of its keys, so
    /// change it when the loader's output changes shape, unless old entries may live out their TTL.
    pub fn endpoint(&self, name: &str) -> EndpointBuilder {
        EndpointBuilder::new(self.engine.planner.clone(), name)
    }

    /// Creates the change log, and the triggers that the endpoints built so far need. It is
    /// repeatable, and needs a role that owns those tables. Until it has been run once, requests
    /// go to Postgres.
    pub async fn install(&self) -> Result<(), Error> {
        let Engine { planner, database, .. } = &*self.engine;
        let mut installation = Installation::default();
        for endpoint in planner.endpoints() {
            installation.extend(
                endpoint
                    .plan()
                    .iter()
                    .flat_map(|plan| needed_triggers(endpoint.definition(), &plan.inspection)),
            );
        }
        let session = database.connector.session(None).await.map_err(|failure| anyhow!(failure))?;
        installation.run(&session).await?.iter().for_each(|refusal| tracing::warn!("{refusal}"));
        let now = Moment::now();
        self.engine.feed.catch_up(now, now).await;
        settle(|| planner.is_up_to_date()).await;
        Ok(())
    }

    /// Await this after a commit, and the next read in this process shows it. Without it, reads
    /// show the commit within 100 ms.
    pub async fn committed(&self) {
        self.engine.feed.see_own_write(TableSet::ALL, Duration::ZERO).await;
    }

    /// All metrics, in the Prometheus text format. Serve this at `/metrics`.
    pub fn metrics(&self) -> String {
        self.engine.render_metrics()
    }
}
