//! An identity provider's public keys, fetched from the one URL in the settings.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use actix_web::http::StatusCode;
use anyhow::{Result, ensure};
use arc_swap::ArcSwap;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::{Algorithm, DecodingKey};
use serde::Deserialize;
use serde_json::Value;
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

/// A key of the set that can verify a token.
struct PublicKey {
    id: Option<String>,
    algorithm: Algorithm,
    key: DecodingKey,
}

impl PublicKey {
    /// Only public keys: a shared secret that anyone can download would let anyone sign.
    fn read(jwk: &Value) -> Option<Self> {
        let text = |name: &str| jwk.get(name).and_then(Value::as_str);
        let part = |name: &str| Some(text(name)?.trim_end_matches('='));
        // Java writes a sign byte first.
        let number = |name: &str| {
            Some(
                URL_SAFE_NO_PAD
                    .decode(part(name)?)
                    .ok()?
                    .into_iter()
                    .skip_while(|&byte| byte == 0)
                    .collect::<Vec<u8>>(),
            )
        };
        let (fitting, key) = match (text("kty")?, text("crv").unwrap_or_default()) {
            ("RSA", _) => (
                &Jwks::ALGORITHMS[..4],
                Ok(DecodingKey::from_rsa_raw_components(&number("n")?, &number("e")?)),
            ),
            ("EC", "P-256") => {
                (&[Algorithm::ES256][..], DecodingKey::from_ec_components(part("x")?, part("y")?))
            }
            ("EC", "P-384") => {
                (&[Algorithm::ES384][..], DecodingKey::from_ec_components(part("x")?, part("y")?))
            }
            ("OKP", "Ed25519") => (&[Algorithm::EdDSA][..], DecodingKey::from_ed_components(part("x")?)),
            _ => return None,
        };
        let algorithm = text("alg").map_or(Some(fitting[0]), |name| name.parse().ok())?;
        (fitting.contains(&algorithm) && text("use").is_none_or(|it| it == "sig")).then_some(Self {
            id: text("kid").map(str::to_owned),
            algorithm,
            key: key.ok()?,
        })
    }
}

pub struct Jwks {
    url: Uri,
    agent: Agent,
    /// The set as it was fetched, and the keys in it that can be used.
    keys: ArcSwap<(Vec<Value>, Vec<PublicKey>)>,
    version: AtomicU64,
    /// When a token last caused a fetch. It is locked during any fetch.
    last_demand: Mutex<Moment>,
}

impl Jwks {
    /// Those of RSA keys come first.
    pub const ALGORITHMS: [Algorithm; 7] = [
        Algorithm::RS256,
        Algorithm::RS384,
        Algorithm::RS512,
        Algorithm::PS256,
        Algorithm::ES256,
        Algorithm::ES384,
        Algorithm::EdDSA,
    ];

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
            keys.1
                .iter()
                .filter(|key| key.algorithm == algorithm && (id.is_none() || key.id.as_deref() == id))
                .map(|key| key.key.clone())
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
            keys: Vec<Value>,
        }
        let request = self.agent.get(&self.url);
        let download = move || -> Result<Vec<Value>> {
            let json = request.call()?.body_mut().with_config().limit(LARGEST_SET).read_to_vec()?;
            let keys = serde_json::from_slice::<Set>(&json)?.keys;
            ensure!(!keys.is_empty(), "the key set is empty");
            Ok(keys)
        };
        match tokio::task::spawn_blocking(download).await.unwrap_or_else(|panic| Err(panic.into())) {
            Ok(keys) if keys == self.keys.load().0 => true,
            Ok(keys) => {
                let usable: Vec<PublicKey> = keys.iter().filter_map(PublicKey::read).collect();
                info!(
                    keys = usable.len(),
                    skipped = keys.len() - usable.len(),
                    "fetched the keys for tokens"
                );
                self.keys.store(Arc::new((keys, usable)));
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
