//! Notices DDL on the catalog objects that a route depends on.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde::Serialize;
use tokio_postgres::types::Oid;

use crate::clock::{AtomicMoment, Moment};

/// The object that stands for roles, operators and settings.
const ENVIRONMENT: Oid = 0;

/// A number for each catalog object that changes with any DDL on it.
#[derive(Clone, Default, PartialEq, Serialize)]
pub struct Versions(BTreeMap<Oid, Option<i64>>);

impl Versions {
    /// An expression for the versions of the objects in the array `$1`, which [`Self::from_array`] reads.
    pub const SQL: &str = concat!(
        "(select array_agg(object::bigint) || array_agg(version) from (\n",
        include_str!("../../sql/larder/versions.sql"),
        ") as versions (object, version))"
    );

    pub fn from_array(array: &[i64]) -> Self {
        let (objects, versions) = array.split_at(array.len() / 2);
        Self(objects.iter().zip(versions).map(|(&object, &version)| (object as Oid, Some(version))).collect())
    }

    /// Those of `objects`, and of the environment.
    pub fn subset(&self, objects: impl Iterator<Item = Oid>) -> Self {
        Self(objects.chain([ENVIRONMENT]).map(|object| (object, self.get(object))).collect())
    }

    pub(super) fn environment(&self) -> Option<i64> {
        self.get(ENVIRONMENT)
    }

    fn get(&self, object: Oid) -> Option<i64> {
        self.0.get(&object).copied().flatten()
    }
}

/// Says whether a route's objects are still as they were when the route was inspected.
/// Once broken, it stays broken.
pub struct SchemaCheck {
    versions: Versions,
    holds: AtomicBool,
    broken_at: AtomicMoment,
}

impl SchemaCheck {
    /// It holds once it has been registered with the feed, and a poll has checked it.
    pub fn new(versions: Versions) -> Self {
        Self { versions, holds: false.into(), broken_at: AtomicMoment::new(Moment::LATEST) }
    }

    /// As of the last poll.
    pub fn holds(&self) -> bool {
        self.holds.load(SeqCst)
    }

    pub fn broken_at(&self) -> Option<Moment> {
        Some(self.broken_at.get()).filter(|&at| at != Moment::LATEST)
    }

    pub(super) fn objects(&self) -> impl Iterator<Item = Oid> {
        self.versions.0.keys().copied()
    }

    /// `current` must cover all of its objects. Returns whether it still holds; if not, this is its last check.
    pub fn check(&self, current: &Versions) -> bool {
        let holds = self.versions.0.iter().all(|(&object, &version)| current.get(object) == version);
        if !holds {
            self.broken_at.set(Moment::now());
        }
        self.holds.store(holds, SeqCst);
        holds
    }
}
