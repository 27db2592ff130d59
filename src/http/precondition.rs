//! `If-Match` and `If-None-Match`, as RFC 9110 has a write judge them.

use actix_web::http::StatusCode;
use actix_web::http::header::{HeaderMap, HeaderName, IF_MATCH, IF_NONE_MATCH, IF_UNMODIFIED_SINCE};

use super::Problem;
use super::negotiate::members;
use crate::body::{Body, Encoding};

/// Each list is absent if its header is.
pub struct Precondition<'a> {
    one_of: Option<Vec<&'a [u8]>>,
    none_of: Option<Vec<&'a [u8]>>,
}

impl<'a> Precondition<'a> {
    /// `None` if the write has none.
    pub fn of_write(headers: &'a HeaderMap) -> Result<Option<Self>, Problem> {
        let Self { one_of, .. } = Self::if_match(headers);
        let none_of = list(headers, IF_NONE_MATCH);
        if one_of.is_none() && headers.contains_key(IF_UNMODIFIED_SINCE) {
            return Err(Self::cannot_be_judged(
                "answers have no time of last change; send If-Match with the ETag",
            ));
        }
        // Such a tag matches nothing, so the write would go ahead as if it had no precondition.
        let is_tag = |tag: &&[u8]| matches!(tag, [b'*'] | [b'"', .., b'"'] | [b'W', b'/', b'"', .., b'"']);
        if none_of.as_ref().is_some_and(|tags| !tags.iter().all(is_tag)) {
            return Err(Self::cannot_be_judged("If-None-Match must be * or a list of quoted ETags"));
        }
        Ok((one_of.is_some() || none_of.is_some()).then_some(Self { one_of, none_of }))
    }

    pub(super) fn if_match(headers: &'a HeaderMap) -> Self {
        Self { one_of: list(headers, IF_MATCH), none_of: None }
    }

    /// `current` is what a GET gives now. The ETag of any of its encodings names it.
    pub fn check(&self, current: Option<&Body>) -> Result<(), Problem> {
        let names = |tag: &[u8]| {
            current.is_some_and(|body| tag == b"*" || Encoding::ALL.iter().any(|&it| body.etag(it) == tag))
        };
        let names_weakly = |tag: &&[u8]| names(tag.strip_prefix(b"W/").unwrap_or(tag));
        let detail = if self.one_of.as_ref().is_some_and(|tags| !tags.iter().any(|tag| names(tag))) {
            "If-Match does not name the current answer, which has changed or is gone."
        } else if self.none_of.as_ref().is_some_and(|tags| tags.iter().any(names_weakly)) {
            "If-None-Match names the current answer."
        } else {
            return Ok(());
        };
        Err(Problem::new(StatusCode::PRECONDITION_FAILED, "precondition_failed", detail))
    }

    pub fn cannot_be_judged(reason: &str) -> Problem {
        let detail = format!("The precondition cannot be judged: {reason}.");
        Problem::new(StatusCode::PRECONDITION_FAILED, "precondition_unknown", detail)
    }
}

fn list(headers: &HeaderMap, name: HeaderName) -> Option<Vec<&[u8]>> {
    Some(members(headers, name).collect::<Vec<_>>()).filter(|tags| !tags.is_empty())
}
