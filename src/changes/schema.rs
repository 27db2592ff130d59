//! Notices DDL on the catalog objects that a route depends on.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use tokio_postgres::Row;
use tokio_postgres::types::{Oid, Type};

use super::Era;
use crate::postgres::Query;

/// The object that stands for roles, operators and settings.
const ENVIRONMENT: Oid = 0;

/// A number for each catalog object that changes with any DDL on it.
#[derive(Clone, Default, PartialEq)]
pub struct Versions(BTreeMap<Oid, Option<i64>>);

impl Versions {
    /// Takes the objects, as an array.
    pub fn query() -> Query {
        Query { sql: include_str!("../../sql/larder/versions.sql").into(), types: vec![Type::OID_ARRAY] }
    }

    pub fn from_rows(rows: &[Row]) -> Self {
        Self(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    /// Those of `objects`, and of the environment.
    pub fn subset(&self, objects: impl Iterator<Item = Oid>) -> Self {
        Self(objects.chain([ENVIRONMENT]).map(|object| (object, self.get(object))).collect())
    }

    pub fn hash_into(&self, hasher: &mut blake3::Hasher) {
        for (object, version) in &self.0 {
            hasher.update(&object.to_le_bytes()).update(&version.unwrap_or_default().to_le_bytes());
        }
    }

    pub(super) fn environment(&self) -> Option<i64> {
        self.get(ENVIRONMENT)
    }

    fn get(&self, object: Oid) -> Option<i64> {
        self.0.get(&object).copied().flatten()
    }
}

const UNCHECKED: u8 = 0;
const HOLDS: u8 = 1;
const BROKEN: u8 = 2;

/// Says whether a route's objects are still as they were when the route was inspected.
/// Once broken, it stays broken.
pub struct SchemaWatch {
    pub era: Arc<Era>,
    versions: Versions,
    state: AtomicU8,
}

impl SchemaWatch {
    /// It holds once it has been registered with the feed, and a poll has checked it.
    pub fn new(era: Arc<Era>, versions: Versions) -> Self {
        Self { era, versions, state: AtomicU8::new(UNCHECKED) }
    }

    /// As of the last poll.
    pub fn holds(&self) -> bool {
        self.state.load(SeqCst) == HOLDS
    }

    pub fn is_broken(&self) -> bool {
        self.state.load(SeqCst) == BROKEN
    }

    pub(super) fn objects(&self) -> impl Iterator<Item = Oid> {
        self.versions.0.keys().copied()
    }

    /// `current` must cover all of its objects. Returns whether it still holds.
    pub(super) fn check(&self, era: &Arc<Era>, current: &Versions) -> bool {
        let same = |(&object, &version): (&Oid, &Option<i64>)| current.get(object) == version;
        let holds = Arc::ptr_eq(era, &self.era) && self.versions.0.iter().all(same);
        self.state.fetch_max(if holds { HOLDS } else { BROKEN }, SeqCst);
        holds
    }
}
