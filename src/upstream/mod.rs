//! An existing app behind Larder: as a source for the cache, and for every request that has no route.

mod client;
mod headers;
mod pass;
mod relay;
mod report;
mod source;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use hyper::header::HeaderValue;

use self::client::Client;
use crate::admission::Admission;
use crate::changes::Feed;
use crate::metrics::Metrics;
use crate::settings::given;

#[derive(Args, Clone)]
pub struct UpstreamSettings {
    /// The URL of an app that answers `@upstream` routes, and all requests that have no route
    #[arg(long, env = "LARDER_UPSTREAM", value_name = "LARDER_UPSTREAM")]
    pub upstream: Option<String>,

    /// A secret of 32 bytes or more, shared with the app's middleware
    #[arg(long, env = "LARDER_UPSTREAM_KEY", value_name = "LARDER_UPSTREAM_KEY", hide_env_values = true)]
    #[arg(allow_hyphen_values = true)]
    pub upstream_key: Option<String>,

    /// The longest that a request waits on the app with no progress
    #[arg(long, env = "LARDER_UPSTREAM_TIMEOUT_MS", value_name = "LARDER_UPSTREAM_TIMEOUT_MS")]
    #[arg(default_value_t = 30_000, value_parser = value_parser!(u64).range(1..=3_600_000))]
    pub upstream_timeout_ms: u64,

    /// The most answers that the cache asks of the app at once
    #[arg(long, env = "LARDER_UPSTREAM_LOADS", value_name = "LARDER_UPSTREAM_LOADS")]
    #[arg(default_value_t = 64, value_parser = value_parser!(u16).range(1..))]
    pub upstream_loads: u16,
}

pub struct Upstream {
    pub timeout: Duration,
    client: Client,
    key: HeaderValue,
    admission: Admission,
    /// Whether Larder answers for CORS instead of the app.
    has_cors: bool,
    feed: Arc<Feed>,
    metrics: Arc<Metrics>,
}

impl Upstream {
    /// `None` if the settings name no app.
    pub fn new(
        settings: &UpstreamSettings,
        has_cors: bool,
        feed: &Arc<Feed>,
        metrics: &Arc<Metrics>,
    ) -> Result<Option<Self>> {
        let Some(url) = given(&settings.upstream) else { return Ok(None) };
        let key = given(&settings.upstream_key).unwrap_or_default();
        ensure!(key.len() >= 32, "LARDER_UPSTREAM needs LARDER_UPSTREAM_KEY, of 32 bytes or more");
        let key = HeaderValue::from_str(key).ok().filter(|_| key.is_ascii());
        Ok(Some(Self {
            timeout: Duration::from_millis(settings.upstream_timeout_ms),
            client: Client::new(url, metrics.clone()).context("LARDER_UPSTREAM is not valid")?,
            key: key.context("LARDER_UPSTREAM_KEY must be printable ASCII")?,
            admission: Admission::new(settings.upstream_loads.into()),
            has_cors,
            feed: feed.clone(),
            metrics: metrics.clone(),
        }))
    }
}
