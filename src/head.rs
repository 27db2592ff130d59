//! The status and headers that belong to one answer, as opposed to all answers of its route.

use actix_web::http::StatusCode;
use actix_web::http::header::{HeaderName, HeaderValue};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Head {
    /// Instead of the route's.
    pub status: Option<StatusCode>,
    pub headers: Vec<(HeaderName, HeaderValue)>,
}
