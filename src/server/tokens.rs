//! Bearer tokens. The settings decide the keys, and each key decides its algorithm.

use std::sync::Arc;
use std::time::Duration;

use actix_web::http::header::{AUTHORIZATION, HeaderMap};
use anyhow::{Result, ensure};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::TokenSettings;
use super::caller::{Caller, Claims};
use super::jwks::Jwks;
use crate::clock::{Moment, unix_time};
use crate::http::Problem;
use crate::routes::{Requirement, Roles};
use crate::settings::given;

const LONGEST_TOKEN: usize = 16 << 10;
/// The issuer's clock may be this far ahead. Expiry gets no such allowance.
const CLOCK_SKEW_SECONDS: u64 = 60;
const REMEMBERED_BYTES: u64 = 8 << 20;

/// A token that has been verified.
#[derive(Clone)]
struct Verified {
    caller: Arc<Caller>,
    expires_at: Moment,
    /// The key set that it was checked against.
    keys_version: u64,
}

#[derive(Clone)]
struct BySize;

impl Weighter<Box<[u8]>, Verified> for BySize {
    fn weight(&self, token: &Box<[u8]>, _: &Verified) -> u64 {
        // The parsed claims take a few times the room of the token.
        token.len() as u64 * 4 + 700
    }
}

pub struct Tokens {
    pub settings: TokenSettings,
    secret: Option<DecodingKey>,
    jwks: Option<Jwks>,
    validation: Validation,
    /// A token that meets this has no caller.
    of_nobody: Option<Requirement>,
    /// An RS256 signature costs several hits to check.
    remembered: Cache<Box<[u8]>, Verified, BySize>,
}

impl Tokens {
    pub fn new(settings: &TokenSettings, roles: &Roles) -> Result<Self> {
        let (issuer, has_audience) = (given(&settings.jwt_issuer), !settings.audiences().is_empty());
        ensure!(
            has_audience || settings.audience_claim() == "aud",
            "LARDER_JWT_AUDIENCE_CLAIM needs LARDER_JWT_AUDIENCE"
        );
        let jwks = given(&settings.jwks_url).map(Jwks::new).transpose()?;
        ensure!(
            jwks.is_none() || issuer.is_some() && has_audience,
            "LARDER_JWKS_URL needs LARDER_JWT_ISSUER and LARDER_JWT_AUDIENCE"
        );
        let mut validation = Validation::default();
        (validation.validate_nbf, validation.leeway) = (true, CLOCK_SKEW_SECONDS);
        validation.iss = issuer.map(|issuer| [issuer.to_owned()].into());
        // With no audience set, the library refuses a token that has one. Otherwise it is judged here.
        validation.validate_aud = !has_audience;
        // Without this, a token that leaves it out would pass.
        validation.required_spec_claims.extend(issuer.map(|_| "iss".into()));
        Ok(Self {
            settings: settings.clone(),
            secret: settings.secret()?.map(DecodingKey::from_secret).transpose()?,
            jwks,
            validation,
            of_nobody: roles.of_nobody().map(|role| Requirement { claim: "role".into(), value: role.into() }),
            remembered: Cache::with_weighter(4096, REMEMBERED_BYTES, BySize),
        })
    }

    pub fn has_a_key(&self) -> bool {
        self.secret.is_some() || self.jwks.is_some()
    }

    pub fn fetch_keys_in_background(&'static self) {
        self.jwks.as_ref().map(|jwks| actix::spawn(jwks.keep_fresh()));
    }

    /// The caller, if this very token has been verified before and is still good.
    pub fn remembered(&self, request: &HeaderMap, now: Moment) -> Option<Arc<Caller>> {
        let Verified { caller, expires_at, keys_version } = self.remembered.get(bearer(request)?)?;
        (now < expires_at && keys_version == self.keys_version()).then_some(caller)
    }

    pub async fn verify(&'static self, request: &HeaderMap, now: Moment) -> Result<Arc<Caller>, Problem> {
        if let Some(caller) = self.remembered(request, now) {
            return Ok(caller);
        }
        let token = bearer(request).ok_or_else(|| Problem::token("missing_token", "is missing"))?;
        let header = jsonwebtoken::decode_header(token).ok().filter(|_| token.len() <= LONGEST_TOKEN);
        let header = header.ok_or_else(|| invalid("is not a JWT of at most 16 KiB"))?;
        let keys_version = self.keys_version();
        let keys = match (header.alg, &self.secret, &self.jwks) {
            (Algorithm::HS256, Some(secret), _) => vec![secret.clone()],
            (algorithm, _, Some(jwks)) if Jwks::ALGORITHMS.contains(&algorithm) => {
                Box::pin(jwks.find(header.alg, header.kid.as_deref())).await?
            }
            _ => return Err(invalid("is signed with an algorithm that is not accepted")),
        };
        let validation = Validation { algorithms: vec![header.alg], ..self.validation.clone() };
        let attempts = keys.iter().map(|key| jsonwebtoken::decode::<Claims>(token, key, &validation));
        let claims = match attempts.reduce(Result::or) {
            Some(Ok(token)) => token.claims,
            Some(Err(error)) => return Err(invalid(complaint(error.kind()))),
            None => return Err(invalid("is signed with an unknown key")),
        };

        let expiry = claims.get("exp").and_then(|json| json.get().parse::<f64>().ok()).unwrap_or_default();
        let left = (expiry - unix_time().as_secs_f64()).min(1e9);
        let expires_at =
            Moment::now() + Duration::try_from_secs_f64(left).map_err(|_| invalid("has expired"))?;
        let mut caller = Caller::new(claims, token);
        caller.is_nobody = self.of_nobody.as_ref().is_some_and(|it| caller.meets(it));
        let caller = Arc::new(caller);
        let (claim, audiences) = (self.settings.audience_claim(), self.settings.audiences());
        let is_for =
            |value: &String| caller.meets(&Requirement { claim: claim.into(), value: value.clone() });
        if !caller.is_nobody && !audiences.is_empty() && !audiences.iter().any(is_for) {
            return Err(invalid(&format!("is for another audience, or lacks `{claim}`")));
        }
        self.remembered.insert(token.into(), Verified { caller: caller.clone(), expires_at, keys_version });
        Ok(caller)
    }

    fn keys_version(&self) -> u64 {
        self.jwks.as_ref().map_or(0, Jwks::version)
    }
}

/// Whether the request offers any credentials, good or bad.
pub fn has_credentials(request: &HeaderMap) -> bool {
    request.get(AUTHORIZATION).is_some_and(|value| !value.is_empty())
}

pub fn bearer(request: &HeaderMap) -> Option<&[u8]> {
    let value = request.get(AUTHORIZATION)?.as_bytes();
    let (scheme, token) = value.split_at(value.iter().position(|&byte| byte == b' ')?);
    (scheme.eq_ignore_ascii_case(b"Bearer") || scheme.eq_ignore_ascii_case(b"Token"))
        .then(|| token.trim_ascii())
}

fn invalid(complaint: &str) -> Problem {
    Problem::token("invalid_token", complaint)
}

fn complaint(error: &ErrorKind) -> &'static str {
    match error {
        ErrorKind::ExpiredSignature => "has expired",
        ErrorKind::ImmatureSignature => "is not valid yet",
        ErrorKind::InvalidIssuer => "is from another issuer",
        ErrorKind::InvalidAudience => "is for another audience",
        ErrorKind::MissingRequiredClaim(_) => "lacks `exp` or `iss`",
        ErrorKind::InvalidSignature => "has a wrong signature",
        _ => "is malformed",
    }
}
