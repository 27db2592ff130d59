//! The settings that the server and the library share.

use std::path::PathBuf;

use clap::{Parser, value_parser};

use crate::error::Error;

/// Where Postgres and Redis are, and how much of them to use.
///
/// It has no `Debug`, because the URLs hold passwords.
///
/// ```
/// let mut settings = larder::Settings::new("postgres://app@db.example/shop");
/// settings.redis_url = Some("redis://cache.example".into());
/// assert_eq!(settings.memory_mb, 128);
/// ```
#[derive(Clone, Parser)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct Settings {
    /// The Postgres primary, as psql takes it
    #[arg(long, env = "DATABASE_URL", value_name = "DATABASE_URL", hide_env_values = true)]
    pub database_url: Option<String>,

    /// The same database and role without a connection pooler between, for the change feed
    #[arg(long, env = "LARDER_FEED_URL", value_name = "LARDER_FEED_URL", hide_env_values = true)]
    pub feed_url: Option<String>,

    /// A redis, rediss, redis+sentinel or redis+cluster URL. Without it only memory is used
    #[arg(long, env = "REDIS_URL", value_name = "REDIS_URL", hide_env_values = true)]
    pub redis_url: Option<String>,

    /// A PEM file with the authority that signed Redis's certificate
    #[arg(long, env = "LARDER_REDIS_CA_FILE", value_name = "LARDER_REDIS_CA_FILE")]
    pub redis_ca_file: Option<PathBuf>,

    /// The longest that a request waits on Redis
    #[arg(long, env = "LARDER_REDIS_TIMEOUT_MS", value_name = "LARDER_REDIS_TIMEOUT_MS")]
    #[arg(default_value_t = DEFAULTS.redis_timeout_ms, value_parser = value_parser!(u64).range(1..=60_000))]
    pub redis_timeout_ms: u64,

    /// The longest that a request waits on Postgres
    #[arg(long, env = "LARDER_QUERY_TIMEOUT_MS", value_name = "LARDER_QUERY_TIMEOUT_MS")]
    #[arg(default_value_t = DEFAULTS.query_timeout_ms, value_parser = value_parser!(u64).range(1..=3_600_000))]
    pub query_timeout_ms: u64,

    /// Connections for requests. The change feed uses one more
    #[arg(long, env = "LARDER_DB_POOL", value_name = "LARDER_DB_POOL")]
    #[arg(default_value_t = DEFAULTS.db_pool, value_parser = value_parser!(u16).range(1..))]
    pub db_pool: u16,

    /// The size of the memory tier. 0 turns it off
    #[arg(long, env = "LARDER_MEMORY_MB", value_name = "LARDER_MEMORY_MB")]
    #[arg(default_value_t = DEFAULTS.memory_mb)]
    pub memory_mb: u32,

    /// The longest life of an entry
    #[arg(long, env = "LARDER_TTL_SECONDS", value_name = "LARDER_TTL_SECONDS")]
    #[arg(default_value_t = DEFAULTS.ttl_seconds, value_parser = value_parser!(u32).range(1..))]
    pub ttl_seconds: u32,

    /// The pause between two hits that are compared with Postgres. 0 turns the audit off
    #[arg(long, env = "LARDER_AUDIT_INTERVAL_MS", value_name = "LARDER_AUDIT_INTERVAL_MS")]
    #[arg(default_value_t = DEFAULTS.audit_interval_ms)]
    pub audit_interval_ms: u64,
}

const DEFAULTS: Settings = Settings {
    database_url: None,
    feed_url: None,
    redis_url: None,
    redis_ca_file: None,
    redis_timeout_ms: 100,
    query_timeout_ms: 5000,
    db_pool: 16,
    memory_mb: 128,
    ttl_seconds: 300,
    audit_interval_ms: 1000,
};

impl Settings {
    /// The defaults, with this database and no Redis.
    pub fn new(database_url: impl Into<String>) -> Self {
        let mut settings = DEFAULTS;
        settings.database_url = Some(database_url.into());
        settings
    }

    /// Reads `DATABASE_URL`, `REDIS_URL` and the `LARDER_` variables, as `larder serve` does.
    pub fn from_env() -> Result<Self, Error> {
        Self::try_parse_from(["larder"]).map_err(|error| Error::from(anyhow::Error::new(error)))
    }
}

/// A variable that is set to nothing, as templates leave them, counts as not set.
pub(crate) fn given(setting: &Option<String>) -> Option<&str> {
    setting.as_deref().map(str::trim).filter(|value| !value.is_empty())
}
