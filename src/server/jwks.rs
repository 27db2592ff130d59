//! An identity provider's public keys, fetched from the one URL in the settings.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use actix_web::http::StatusCode;
use anyhow::{Result, ensure};
use arc_swap::ArcSwap;
use jsonwebtoken::{Algorithm, DecodingKey};
use serde::Deserialize;
use tokio::sync::Mutex;
use tracing::{info, warn};
use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::clock::Moment;
use crate::http::Problem;

/// A key that the provider withdraws stops working within this time.
const REFRESH: Duration = Duration::from_secs(300);
/// Tokens with unknown keys cause at most one fetch in this time.
const SHORTEST_PAUSE: Duration = Duration::from_secs(5);
const DEADLINE: Duration = Duration::from_secs(3);
const LARGEST_SET: u64 = 1 << 20;

/// The members that matter, of a JSON Web Key of any kind.
#[derive(Deserialize, Default, PartialEq)]
#[serde(default)]
struct Jwk {
    kid: Option<String>,
    kty: String,
    alg: Option<String>,
    r#use: Option<String>,
    crv: String,
    n: String,
    e: String,
    x: String,
    y: String,
}

impl Jwk {
    /// Only public keys: a shared secret that anyone can download would let anyone sign.
    fn key(&self, algorithm: Algorithm) -> Option<DecodingKey> {
        let (name, key) = match (algorithm, self.kty.as_str(), self.crv.as_str()) {
            (Algorithm::RS256, "RSA", _) => ("RS256", DecodingKey::from_rsa_components(&self.n, &self.e)),
            (Algorithm::ES256, "EC", "P-256") => ("ES256", DecodingKey::from_ec_components(&self.x, &self.y)),
            _ => return None,
        };
        key.ok().filter(|_| {
            self.alg.as_ref().is_none_or(|alg| alg == name)
                && self.r#use.as_ref().is_none_or(|it| it == "sig")
        })
    }
}

pub struct Jwks {
    url: Uri,
    agent: Agent,
    keys: ArcSwap<Vec<Jwk>>,
    version: AtomicU64,
    /// When a token last caused a fetch. It is locked during any fetch.
    last_demand: Mutex<Moment>,
}

impl Jwks {
    pub fn new(url: &str) -> Result<Self> {
        let url: Uri = url.parse().unwrap_or_default();
        ensure!(
            matches!(url.scheme_str(), Some("https" | "http")),
            "LARDER_JWKS_URL must be an https:// or http:// URL"
        );
        let system_roots = rustls_native_certs::load_native_certs().certs;
        let roots = RootCerts::from(system_roots.iter().map(|root| Certificate::from_der(root).to_owned()));
        let agent = Agent::config_builder()
            .timeout_global(Some(DEADLINE))
            .https_only(url.scheme_str() == Some("https"))
            .tls_config(TlsConfig::builder().root_certs(roots).build())
            .build()
            .into();
        Ok(Self {
            url,
            agent,
            keys: ArcSwap::default(),
            version: AtomicU64::new(0),
            last_demand: Mutex::new(Moment::EARLIEST),
        })
    }

    /// Rises when the keys change.
    pub fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    /// The keys that may have signed a token. An unknown id may be a new key, so it asks again.
    pub async fn find(
        &'static self,
        algorithm: Algorithm,
        id: Option<&str>,
    ) -> Result<Vec<DecodingKey>, Problem> {
        let known = || -> Vec<DecodingKey> {
            let keys = self.keys.load();
            keys.iter()
                .filter(|key| id.is_none() || key.kid.as_deref() == id)
                .filter_map(|key| key.key(algorithm))
                .collect()
        };
        let mut keys = known();
        if keys.is_empty() {
            let mut last_demand = self.last_demand.lock().await;
            if known().is_empty() && last_demand.elapsed() > SHORTEST_PAUSE {
                *last_demand = Moment::now();
                // A task of its own, so that a client who leaves does not waste the turn.
                let _ = tokio::spawn(async move {
                    self.fetch().await;
                    drop(last_demand);
                })
                .await;
            }
            keys = known();
        }
        if self.version() == 0 {
            return Err(Problem::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "keys_unavailable",
                "The keys for tokens cannot be fetched.",
            ));
        }
        Ok(keys)
    }

    pub async fn keep_fresh(&self) {
        loop {
            let lock = self.last_demand.lock().await;
            let succeeded = self.fetch().await;
            drop(lock);
            tokio::time::sleep(if succeeded { REFRESH } else { SHORTEST_PAUSE * 2 }).await;
        }
    }

    /// On a failure the known keys stay.
    async fn fetch(&self) -> bool {
        #[derive(Deserialize)]
        struct Set {
            keys: Vec<Jwk>,
        }
        let request = self.agent.get(&self.url);
        let download = move || -> Result<Vec<Jwk>> {
            let json = request.call()?.body_mut().with_config().limit(LARGEST_SET).read_to_vec()?;
            let keys = serde_json::from_slice::<Set>(&json)?.keys;
            ensure!(!keys.is_empty(), "the key set is empty");
            Ok(keys)
        };
        match tokio::task::spawn_blocking(download).await.unwrap_or_else(|panic| Err(panic.into())) {
            Ok(keys) if keys == **self.keys.load() => true,
            Ok(keys) => {
                info!(keys = keys.len(), "fetched the keys for tokens");
                self.keys.store(Arc::new(keys));
                self.version.fetch_add(1, SeqCst);
                true
            }
            Err(error) => {
                let error = error.to_string().replace(&self.url.to_string(), "LARDER_JWKS_URL");
                warn!(error, "cannot fetch LARDER_JWKS_URL; the known keys stay in use");
                false
            }
        }
    }
}
