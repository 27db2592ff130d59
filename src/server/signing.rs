//! Makes HS256 tokens that an instance with the same settings accepts.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp};
use serde_json::value::to_raw_value;

use super::{Claims, TokenSettings};
use crate::routes::{TokenField, find};
use crate::settings::given;

pub fn sign(settings: &TokenSettings, mut claims: Claims, life: Duration) -> Result<String> {
    let key = EncodingKey::from_secret(settings.secret()?.context("LARDER_JWT_SECRET is not set")?)?;
    claims.entry("exp".into()).or_insert(to_raw_value(&(get_current_timestamp() + life.as_secs()))?);
    let audiences = settings.audiences();
    let required = [
        ("iss", given(&settings.jwt_issuer)),
        (settings.audience_claim(), audiences.first().map(|it| &**it)),
    ];
    for (name, value) in required.into_iter().filter(|(_, value)| value.is_some()) {
        claims.entry(name.into()).or_insert(to_raw_value(&value)?);
    }
    Ok(jsonwebtoken::encode(&Header::new(Algorithm::HS256), &claims, &key)?)
}

/// The answer with a token in its field: the caller's `own` for null, or a new one for an object of claims.
///
/// A read has no `signer`, since its answer may come from Redis, which must not be able to make tokens.
pub fn fill_in(
    json: &[u8],
    field: &TokenField,
    own: Option<&str>,
    signer: Option<&TokenSettings>,
) -> Result<Vec<u8>> {
    let Some(given) = find(json, &field.path).map(|value| value.get()) else { return Ok(json.to_vec()) };
    let token = match (serde_json::from_str::<Option<Claims>>(given), signer) {
        (Ok(None), _) => own.map(str::to_owned),
        (Ok(Some(claims)), Some(settings)) => Some(sign(settings, claims, field.life)?),
        _ => bail!("the field of `@token` must be null, or in a write an object of claims"),
    };
    let start = given.as_ptr().addr() - json.as_ptr().addr();
    Ok([&json[..start], &serde_json::to_vec(&token)?, &json[start + given.len()..]].concat())
}
