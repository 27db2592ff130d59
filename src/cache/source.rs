//! What the cache asks of whatever produces its entries.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;

use crate::body::{Body, Encoding};
use crate::changes::{Dependency, SchemaCheck};
use crate::clock::Moment;

/// Produces one key's value. It does its own queueing, and keeps its own deadline.
pub trait Source {
    fn load<'a>(&'a self, load: Load<'a>) -> LocalBoxFuture<'a, Result<Loaded, SourceError>>;

    /// What a load would depend on now, if that can be told quickly. It is only a hint.
    fn expected_dependencies(&self) -> LocalBoxFuture<'_, Option<Arc<[Dependency]>>> {
        Box::pin(async { None })
    }

    /// Whether a load would start without waiting. Background work runs only then.
    fn has_room(&self) -> bool;

    /// The longest that a load takes, its wait included.
    fn timeout(&self) -> Duration;
}

#[derive(Clone, Copy)]
pub struct Load<'a> {
    /// The timeout counts from here.
    pub asked: Moment,
    /// The body must be ready for it.
    pub encoding: Encoding,
    pub is_audit: bool,
    /// To be called after any wait, just before the source begins to read.
    pub starting: &'a dyn Fn(),
}

pub struct Loaded {
    /// `None` when there is no such thing, which is cached too.
    pub body: Option<Body>,
    pub basis: Basis,
    /// How long it kept a connection of the pool busy.
    pub cost: Duration,
}

/// What an answer depends on, and so how it may be used.
#[derive(Clone, Default)]
pub struct Basis {
    pub dependencies: Arc<[Dependency]>,
    /// For a source whose statements are known only after it has run.
    pub checks: Vec<Arc<SchemaCheck>>,
    pub reuse: Reuse,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Reuse {
    /// Until what it depends on changes.
    #[default]
    Kept,
    /// And no longer than its route's bound.
    Timed,
    /// The feed does not follow all that it read, so it serves only the requests that arrived before it began.
    Shared,
    /// It serves only the request that loaded it.
    Never,
}

impl Reuse {
    pub fn may_be_kept(self) -> bool {
        self <= Self::Timed
    }
}

#[derive(Clone, Debug)]
pub struct SourceError {
    pub kind: ErrorKind,
    /// The source's own error, which the cache only passes on.
    pub cause: Option<Arc<dyn Error + Send + Sync>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    /// Too much is waiting, so the load never began.
    Overloaded,
    Unreachable,
    Timeout,
    /// The source works, and this load does not.
    Failed,
}

impl From<ErrorKind> for SourceError {
    fn from(kind: ErrorKind) -> Self {
        Self { kind, cause: None }
    }
}
