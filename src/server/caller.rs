//! The holder of a valid token, and its claims.

use std::collections::BTreeMap;
use std::sync::Arc;

use actix_web::http::StatusCode;
use serde_json::value::RawValue;

use crate::http::Problem;
use crate::routes::Requirement;

/// Values stay as the issuer wrote them, because a float would merge two long numeric ids.
pub type Claims = BTreeMap<String, Box<RawValue>>;

pub struct Caller {
    claims: Claims,
    identity: String,
    /// All the claims.
    pub json: Arc<str>,
    digest: String,
    /// Whether its token is for the public role.
    pub is_nobody: bool,
}

impl Caller {
    pub fn new(claims: Claims, token: &[u8]) -> Self {
        let claim = |name: &str| claims.get(name).map(|json| json.get()).filter(|&json| json != "null");
        // Without a subject, only the token itself says who is calling.
        let subject = claim("sub").map_or_else(|| blake3::hash(token).to_string(), str::to_owned);
        let json = serde_json::to_string(&claims).expect("they are JSON");
        let (identity, digest) = (
            format!("{} {subject}", claim("iss").unwrap_or("null")),
            blake3::hash(json.as_bytes()).to_string(),
        );
        Self { identity, digest, json: json.into(), claims, is_nobody: false }
    }

    /// What keeps this caller's entries apart from all others.
    pub fn identity(&self, by_all_claims: bool) -> &str {
        if by_all_claims { &self.digest } else { &self.identity }
    }

    /// A claim by its exact name, which may be a URL, or else by a path with dots.
    pub fn claim(&self, name: &str) -> Option<&RawValue> {
        find(&|name| self.claims.get(name).map(|json| &**json), name)
    }

    pub fn check(&self, requirements: &[Requirement]) -> Result<(), Problem> {
        match requirements.iter().find(|requirement| !self.meets(requirement)) {
            None => Ok(()),
            Some(Requirement { claim, value }) => Err(Problem::new(
                StatusCode::FORBIDDEN,
                "forbidden",
                format!("This route needs a token whose `{claim}` is `{value}`."),
            )),
        }
    }

    pub fn meets(&self, Requirement { claim, value: wanted }: &Requirement) -> bool {
        let equals = |json: &RawValue| match serde_json::from_str::<String>(json.get()) {
            // OAuth writes scopes as one string with spaces between.
            Ok(text) if ["scope", "scp"].contains(&claim.as_str()) => {
                text.split(' ').any(|scope| scope == wanted)
            }
            Ok(text) => text == *wanted,
            Err(_) => json.get() == wanted && !wanted.starts_with(['n', '[', '{', '"']),
        };
        self.claim(claim).is_some_and(|json| match json.get().starts_with('[') {
            true => serde_json::from_str::<Vec<&RawValue>>(json.get())
                .is_ok_and(|all| all.into_iter().any(equals)),
            false => equals(json),
        })
    }
}

fn find<'a>(member: &dyn Fn(&str) -> Option<&'a RawValue>, name: &str) -> Option<&'a RawValue> {
    let inside = |(dot, _): (usize, &str)| {
        let object: BTreeMap<String, &RawValue> = serde_json::from_str(member(&name[..dot])?.get()).ok()?;
        find(&|name| object.get(name).copied(), &name[dot + 1..])
    };
    member(name).or_else(|| name.match_indices('.').find_map(inside))
}
