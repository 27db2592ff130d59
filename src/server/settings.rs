//! The settings that only the server has.

use anyhow::{Result, ensure};
use clap::{Args, value_parser};

use crate::Settings;
use crate::routes::Roles;
use crate::settings::given;
use crate::upstream::UpstreamSettings;

#[derive(Args, Clone)]
pub struct ServerSettings {
    #[command(flatten)]
    pub cache: Settings,

    #[command(flatten)]
    pub tokens: TokenSettings,

    #[command(flatten)]
    pub roles: Roles,

    #[command(flatten)]
    pub app: UpstreamSettings,

    /// The address of the routes
    #[arg(long, env = "LARDER_LISTEN", value_name = "LARDER_LISTEN", default_value = "127.0.0.1:8080")]
    pub listen: String,

    /// The address of the metrics, the health checks, the API page and the status page
    #[arg(
        long,
        env = "LARDER_ADMIN_LISTEN",
        value_name = "LARDER_ADMIN_LISTEN",
        default_value = "127.0.0.1:8081"
    )]
    pub admin_listen: String,

    /// Threads that answer requests [default: one for each core]
    #[arg(long, env = "LARDER_WORKERS", value_name = "LARDER_WORKERS", value_parser = value_parser!(u16).range(1..=512))]
    pub workers: Option<u16>,

    /// Open client connections. Further ones wait to be accepted
    #[arg(long, env = "LARDER_MAX_CONNECTIONS", value_name = "LARDER_MAX_CONNECTIONS")]
    #[arg(default_value_t = 16_384, value_parser = value_parser!(u32).range(1..))]
    pub max_connections: u32,

    /// Origins that browsers may call from, with commas between, or *
    #[arg(long, env = "LARDER_CORS_ORIGINS", value_name = "LARDER_CORS_ORIGINS")]
    pub cors_origins: Option<String>,

    /// How long to keep serving after SIGTERM or SIGINT, while readiness fails [default: 2000; 0 for dev]
    #[arg(long, env = "LARDER_DRAIN_MS", value_name = "LARDER_DRAIN_MS")]
    pub drain_ms: Option<u32>,
}

#[derive(Args, Clone)]
pub struct TokenSettings {
    /// The key of HS256 tokens, 32 bytes or more
    #[arg(long, env = "LARDER_JWT_SECRET", value_name = "LARDER_JWT_SECRET", hide_env_values = true)]
    #[arg(allow_hyphen_values = true)]
    pub jwt_secret: Option<String>,

    /// Where the identity provider publishes its public keys
    #[arg(long, env = "LARDER_JWKS_URL", value_name = "LARDER_JWKS_URL", hide_env_values = true)]
    pub jwks_url: Option<String>,

    /// The `iss` that tokens must have
    #[arg(long, env = "LARDER_JWT_ISSUER", value_name = "LARDER_JWT_ISSUER")]
    pub jwt_issuer: Option<String>,

    /// The audiences of which a token must have one, with commas between
    #[arg(long, env = "LARDER_JWT_AUDIENCE", value_name = "LARDER_JWT_AUDIENCE")]
    pub jwt_audience: Option<String>,

    /// The claim that holds the audience: client_id for Cognito, azp for Clerk [default: aud]
    #[arg(long, env = "LARDER_JWT_AUDIENCE_CLAIM", value_name = "LARDER_JWT_AUDIENCE_CLAIM")]
    pub jwt_audience_claim: Option<String>,
}

impl TokenSettings {
    pub fn audiences(&self) -> Vec<String> {
        let listed = given(&self.jwt_audience).unwrap_or_default().split(',').map(str::trim);
        listed.filter(|audience| !audience.is_empty()).map(str::to_owned).collect()
    }

    pub fn audience_claim(&self) -> &str {
        given(&self.jwt_audience_claim).unwrap_or("aud")
    }

    pub fn secret(&self) -> Result<Option<&[u8]>> {
        let secret = self.jwt_secret.as_deref().filter(|secret| !secret.is_empty());
        ensure!(
            secret.is_none_or(|secret| secret.len() >= 32),
            "LARDER_JWT_SECRET must have 32 bytes or more"
        );
        Ok(secret.map(str::as_bytes))
    }
}
