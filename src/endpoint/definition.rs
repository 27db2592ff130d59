//! What an endpoint's author has said about it.

use std::time::Duration;

use actix_web::http::header::HeaderName;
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
    /// For a route that an app answers, the longest that an answer is kept.
    pub upstream: Option<Duration>,
    /// The request headers that choose among its answers, beside the usual ones.
    pub vary: Vec<HeaderName>,
    pub max_age: Option<u32>,
    pub cache: Option<bool>,
    pub fresh_within: Option<Duration>,
    pub stale_if_error: Option<Duration>,
    pub status: Option<StatusCode>,
    /// For a single object, the status when there is none. Otherwise the answer is an array.
    pub one: Option<StatusCode>,
}

impl Policy {
    /// Whether time may stand in for what cannot be watched.
    pub fn allows_age(&self) -> bool {
        self.fresh_within.is_some_and(|bound| !bound.is_zero())
    }

    pub fn success(&self, has_answer: bool) -> StatusCode {
        self.status.unwrap_or(if has_answer { StatusCode::OK } else { StatusCode::NO_CONTENT })
    }

    /// For the `Vary` header.
    pub fn varies_by(&self) -> Vec<&str> {
        let by_caller = (!self.is_public || self.has_optional_token).then_some("Authorization");
        let by_cookie = (!self.is_public && self.upstream.is_some()).then_some("Cookie");
        let for_the_app = self.upstream.iter().flat_map(|_| ["Accept", "Accept-Language"]);
        by_caller
            .into_iter()
            .chain(by_cookie)
            .chain(for_the_app)
            .chain(self.vary.iter().map(HeaderName::as_str))
            .collect()
    }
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
