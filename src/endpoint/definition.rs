//! What an endpoint's author has said about it.

use std::time::Duration;

use actix_web::http::{Method, StatusCode};

use crate::inspect::Declaration;

/// What an endpoint's author decides, apart from the statement.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    pub is_public: bool,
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

    pub fn wants_cache(&self) -> bool {
        self.declaration.wants_cache
    }
}
