//! Notices DDL on the catalog objects that a route depends on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde::Serialize;
use tokio_postgres::types::Oid;

use crate::clock::{AtomicMoment, Moment};

/// The object that stands for roles, operators and settings.
const ENVIRONMENT: i64 = 0;

/// What in the catalog a route depends on.
#[derive(Clone, Default)]
pub struct Objects {
    pub oids: BTreeSet<Oid>,
    /// Names in a function's source, which a relation or a function could take later.
    pub names: BTreeSet<String>,
}

impl Objects {
    /// What stands for a name among the versions. It is negative, so it is no OID.
    fn number(name: &str) -> i64 {
        i64::from_le_bytes(*blake3::hash(name.as_bytes()).as_bytes().first_chunk().expect("it has 32 bytes"))
            | i64::MIN
    }

    /// The parameters of [`Versions::SQL`].
    pub fn to_parameters(&self) -> (Vec<Oid>, Vec<String>) {
        let numbered = |name: &String| format!("{} {name}", Self::number(name));
        (self.oids.iter().copied().collect(), self.names.iter().map(numbered).collect())
    }

    pub fn extend(&mut self, other: &Self) {
        self.oids.extend(&other.oids);
        self.names.extend(other.names.iter().cloned());
    }
}

/// A number for each catalog object that changes with any DDL on it.
#[derive(Clone, Default, PartialEq, Serialize)]
pub struct Versions(BTreeMap<i64, Option<i64>>);

impl Versions {
    /// An expression for the versions of the OIDs `$1` and the names `$2`, which [`Self::from_array`] reads.
    pub const SQL: &str = concat!(
        "(select array_agg(object) || array_agg(version) from (\n",
        include_str!("../../sql/catalog/versions.sql"),
        ") as versions (object, version))"
    );

    pub fn from_array(array: &[i64]) -> Self {
        let (objects, versions) = array.split_at(array.len() / 2);
        Self(objects.iter().copied().zip(versions.iter().copied().map(Some)).collect())
    }

    /// Those of `objects`, and of the environment.
    pub fn subset(&self, objects: &Objects) -> Self {
        let all = objects
            .oids
            .iter()
            .map(|&oid| oid.into())
            .chain(objects.names.iter().map(|name| Objects::number(name)));
        Self(all.chain([ENVIRONMENT]).map(|object| (object, self.get(object))).collect())
    }

    pub(super) fn environment(&self) -> Option<i64> {
        self.get(ENVIRONMENT)
    }

    fn get(&self, object: i64) -> Option<i64> {
        self.0.get(&object).copied().flatten()
    }
}

/// Says whether a route's objects are still as they were when the route was inspected.
/// Once broken, it stays broken.
pub struct SchemaCheck {
    pub(super) objects: Objects,
    versions: Versions,
    holds: AtomicBool,
    broken_at: AtomicMoment,
}

impl SchemaCheck {
    /// It holds once it has been registered with the feed, and a poll has checked it.
    pub fn new(objects: Objects, versions: Versions) -> Self {
        Self { objects, versions, holds: false.into(), broken_at: AtomicMoment::new(Moment::LATEST) }
    }

    /// As of the last poll.
    pub fn holds(&self) -> bool {
        self.holds.load(SeqCst)
    }

    pub fn broken_at(&self) -> Option<Moment> {
        Some(self.broken_at.get()).filter(|&at| at != Moment::LATEST)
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
