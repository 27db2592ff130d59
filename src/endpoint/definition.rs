//! What an endpoint's author has said about it.

use std::time::Duration;

use actix_web::http::{Method, StatusCode};

use crate::http::HeaderTemplate;
use crate::inspect::{Declaration, Inspection};

/// What an endpoint's author decides, apart from the statement.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    pub is_public: bool,
    /// Whether callers with a token and without one use the same URL.
    pub has_optional_token: bool,
    /// The author's word that it may skip row security.
    pub may_bypass: bool,
    pub headers: Vec<HeaderTemplate>,
    pub max_age: Option<u32>,
    pub cache: Option<bool>,
    pub fresh_within: Option<Duration>,
    pub stale_if_error: Option<Duration>,
    pub status: Option<StatusCode>,
    /// For a single object, the status when there is none. Otherwise the answer is an array.
    pub one: Option<StatusCode>,
}

pub struct Definition {
    pub method: Method,
    /// The `route` label in metrics and logs.
    pub pattern: String,
    pub policy: Policy,
    pub declaration: Declaration,
}

impl Definition {
    pub fn is_read(&self) -> bool {
        self.method == Method::GET
    }

    /// Why it must not run, if its role skips policies that its author may count on.
    pub fn forbidden_bypass(&self, inspection: &Inspection) -> Option<String> {
        let role = self
            .declaration
            .role
            .as_ref()
            .map_or("the connection's role".into(), |it| format!("the role {it}"));
        (!self.policy.may_bypass && !inspection.bypassed.is_empty())
            .then(|| format!("{role} bypasses the row security of {}", inspection.bypassed.join(", ")))
    }

    pub fn wants_cache(&self) -> bool {
        self.declaration.wants_cache
    }
}
