//! Failed Redis calls, sorted into the kinds that `larder_cache_errors_total` counts.

use std::fmt;
use std::time::Duration;

use deadpool_redis::PoolError;
use redis::{ErrorKind, RedisError};

use crate::metrics::Metrics;

const OPS: [&str; 4] = ["connect", "get", "set", "probe"];
const KINDS: [&str; 9] =
    ["timeout", "refused", "closed", "auth", "readonly", "oom", "loading", "corrupt", "other"];

/// Creates every series at zero, so that the first error shows as an increase.
pub fn register(metrics: &Metrics) {
    for op in OPS {
        for kind in KINDS {
            metrics.cache_errors.with_label_values(&[op, kind]);
        }
    }
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub op: &'static str,
    pub kind: &'static str,
    pub message: String,
    /// A cluster node said that another one has the key. Redis is healthy; our map is old.
    pub redirected: bool,
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}: {}", self.op, self.kind, self.message)
    }
}

impl Fault {
    pub fn new(op: &'static str, kind: &'static str, message: &str) -> Self {
        Self { op, kind, message: message.to_owned(), redirected: false }
    }

    pub fn count(&self, metrics: &Metrics) {
        metrics.cache_errors.with_label_values(&[self.op, self.kind]).inc();
    }

    /// Whether the connection that it happened on is of no further use.
    pub fn spoils_connection(&self) -> bool {
        matches!(self.kind, "timeout" | "closed" | "auth" | "readonly" | "corrupt")
    }

    /// Runs one Redis operation under a deadline.
    pub async fn guard<T, E: Into<PoolError>>(
        op: &'static str,
        limit: Duration,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Self> {
        match tokio::time::timeout(limit, work).await.map(|result| result.map_err(Into::into)) {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(PoolError::Backend(error))) => Err(Self::classify(op, error)),
            Ok(Err(other)) => Err(Self::new(op, "other", &other.to_string())),
            Err(_) => Err(Self::new(op, "timeout", "no reply in time")),
        }
    }

    fn classify(op: &'static str, error: RedisError) -> Self {
        // In a pipeline the code is on the first failed command, not on the error itself.
        let server_errors = error.clone().into_server_errors().unwrap_or_default();
        let code = server_errors.first().map(|(_, first)| first.code()).or(error.code());
        let kind = match code {
            Some("NOAUTH" | "WRONGPASS" | "NOPERM") => "auth",
            Some("READONLY") => "readonly",
            Some("OOM") => "oom",
            Some("LOADING") => "loading",
            Some("WRONGTYPE") => "corrupt",
            _ if error.kind() == ErrorKind::AuthenticationFailed => "auth",
            _ if error.kind() == ErrorKind::Parse => "corrupt",
            _ if error.is_timeout() => "timeout",
            _ if error.is_connection_refusal() => "refused",
            _ if error.is_connection_dropped() => "closed",
            _ => "other",
        };
        // A server that does not know AUTH repeats its arguments.
        let message = server_errors.first().map_or_else(|| error.to_string(), |(_, first)| first.to_string());
        let message = message.split("with args").next().unwrap_or_default().to_owned();
        Self { op, kind, message, redirected: matches!(code, Some("MOVED" | "ASK" | "TRYAGAIN")) }
    }
}
