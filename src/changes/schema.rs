//! Notices DDL on the catalog objects that a route depends on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde::Serialize;
use tokio_postgres::types::Oid;

use crate::clock::{AtomicMoment, Moment};

/// The object that stands for the connection's role and settings.
const ENVIRONMENT: i64 = 0;
const FIRST_MEMBER: i64 = 1 << 32;

/// What in the catalog a route depends on.
#[derive(Clone, Default)]
pub struct Objects {
    pub oids: BTreeSet<Oid>,
    /// Names in a function's source, which a relation or a function could take later.
    pub names: BTreeSet<String>,
    /// The partitions and children of its tables.
    pub members: BTreeSet<Oid>,
    pub roles: BTreeSet<Oid>,
}

/// The parameters of [`Versions::SQL`].
#[derive(Default)]
pub struct ObjectLists {
    pub oids: Vec<Oid>,
    pub names: Vec<String>,
    pub members: Vec<Oid>,
    /// They are among the `oids` too.
    pub roles: Vec<Oid>,
}

impl Objects {
    /// Stands for the dictionaries and configurations of text search.
    pub const TEXT_SEARCH: Oid = 1;
    /// For code whose operators are not known.
    pub const ANY_OPERATOR: Oid = 2;

    /// What stands for a name among the versions. It is negative, so it is no OID.
    fn number(name: &str) -> i64 {
        i64::from_le_bytes(*blake3::hash(name.as_bytes()).as_bytes().first_chunk().expect("it has 32 bytes"))
            | i64::MIN
    }

    pub fn to_lists(&self) -> ObjectLists {
        let numbered = |name: &String| format!("{} {name}", Self::number(name));
        ObjectLists {
            oids: self.oids.union(&self.roles).copied().collect(),
            roles: self.roles.iter().copied().collect(),
            names: self.names.iter().map(numbered).collect(),
            members: self.members.iter().copied().collect(),
        }
    }

    pub fn extend(&mut self, other: &Self) {
        self.oids.extend(&other.oids);
        self.roles.extend(&other.roles);
        self.members.extend(&other.members);
        self.names.extend(other.names.iter().cloned());
    }
}

/// A number for each catalog object that changes with any DDL on it.
#[derive(Clone, Default, PartialEq, Serialize)]
pub struct Versions(BTreeMap<i64, Option<i64>>);

impl Versions {
    /// An expression for the versions of some [`ObjectLists`], which [`Self::from_array`] reads.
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
            .union(&objects.roles)
            .map(|&oid| oid.into())
            .chain(objects.names.iter().map(|name| Objects::number(name)));
        Self(
            all.chain(objects.members.iter().map(|&oid| FIRST_MEMBER + i64::from(oid)))
                .chain([ENVIRONMENT])
                .map(|object| (object, self.get(object)))
                .collect(),
        )
    }

    /// For versions that were read without their members, because none had changed.
    pub(super) fn keep_members_of(&mut self, earlier: &Self) {
        self.0.extend(earlier.0.range(FIRST_MEMBER..));
    }

    /// Takes in the versions of the environment and of `roles`. True if any that it had has changed.
    pub(super) fn follow_sessions(&mut self, current: &Self, roles: &[Oid]) -> bool {
        let objects = roles.iter().map(|&role| role.into()).chain([ENVIRONMENT]);
        let known =
            std::mem::replace(&mut self.0, objects.map(|object| (object, current.get(object))).collect());
        self.0.iter().any(|(object, version)| known.get(object).is_some_and(|known| known != version))
    }

    fn get(&self, object: i64) -> Option<i64> {
        self.0.get(&object).copied().flatten()
    }
}

/// Says whether a route's objects are still as they were when the route was inspected.
/// Once broken, it stays broken.
pub struct SchemaCheck {
    /// The same on every instance that finds the same objects in the same state.
    pub id: u128,
    pub(super) objects: Objects,
    versions: Versions,
    holds: AtomicBool,
    broken_at: AtomicMoment,
}

impl SchemaCheck {
    /// It holds once it has been registered with the feed, and a poll has checked it.
    pub fn new(objects: Objects, versions: Versions) -> Self {
        let digest = blake3::hash(&serde_json::to_vec(&versions).expect("they are plain data"));
        let id = u128::from_le_bytes(*digest.as_bytes().first_chunk().expect("it has 32 bytes"));
        Self { id, objects, versions, holds: false.into(), broken_at: AtomicMoment::new(Moment::LATEST) }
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
