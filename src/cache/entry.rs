//! A cached value, and its form in Redis.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};

use super::key::EntryKey;
use super::source::{Basis, Reuse};
use crate::body::{Body, Encoding};
use crate::changes::{Dependency, Epoch, SchemaCheck};
use crate::clock::Moment;
use crate::head::Head;

/// A larger body is served, but not kept.
pub const LARGEST_BODY: usize = 8 << 20;
const ABSENT: u32 = u32::MAX;

pub struct Entry {
    /// `None` when there is no such thing.
    pub body: Option<Body>,
    pub reuse: Reuse,
    /// The ids of the schema checks that must hold beside its route's, and the checks once they are found.
    checks: (Box<[u128]>, OnceLock<Vec<Arc<SchemaCheck>>>),
    /// The position that was published before its source began to read.
    pub(super) stamp: i64,
    /// The position at which it was last found unchanged, so that a hit need not look at its tags.
    pub(super) checked: AtomicI64,
    pub(super) dependencies: Arc<[Dependency]>,
    /// A moment before its source began to read.
    pub(super) loaded_at: Moment,
    pub(super) life: Duration,
    /// What loading it cost.
    pub(super) cost: Duration,
    pub(super) is_cost_counted: AtomicBool,
    /// The Redis link through which it was last stored or found, or 0.
    pub(super) shared_through: AtomicU64,
    pub(super) is_being_refreshed: AtomicBool,
    pub(super) shrunk_at: Moment,
    /// Whether it is as its source gave it, and has been neither fetched from Redis nor shrunk.
    is_original: bool,
}

impl Entry {
    pub(super) fn new(
        body: Option<Body>,
        stamp: i64,
        Basis { dependencies, checks, reuse }: Basis,
        loaded_at: Moment,
        life: Duration,
    ) -> Self {
        let (shared_through, is_being_refreshed) = Default::default();
        Self {
            body,
            reuse,
            checks: (checks.iter().map(|check| check.id).collect(), checks.into()),
            stamp,
            checked: stamp.into(),
            dependencies,
            loaded_at,
            life,
            cost: Duration::ZERO,
            is_cost_counted: false.into(),
            shared_through,
            is_being_refreshed,
            shrunk_at: Moment::EARLIEST,
            is_original: true,
        }
    }

    /// The same entry in less memory, if its body can [shrink](Body::shrunk).
    pub(super) fn shrunk(&self) -> Option<Self> {
        // Most entries are never read again. One that is comes back from Redis, and is shrunk then.
        if self.is_original && self.shared_through.load(Relaxed) != 0 {
            return None;
        }
        let body = self.body.as_ref()?.shrunk()?;
        let basis = Basis { dependencies: self.dependencies.clone(), checks: Vec::new(), reuse: self.reuse };
        let mut shrunk = Self::new(Some(body), self.stamp, basis, self.loaded_at, self.life);
        (shrunk.checks, shrunk.cost) = (self.checks.clone(), self.cost);
        shrunk.checked = self.checked.load(Relaxed).into();
        (shrunk.shrunk_at, shrunk.is_original) = (Moment::now(), false);
        shrunk.shared_through.store(self.shared_through.load(Relaxed), Relaxed);
        Some(shrunk)
    }

    /// False also for another instance's entry, until this one has met the statements that it came from.
    pub(super) fn do_checks_hold(&self, epoch: &Epoch) -> bool {
        let (ids, found) = &self.checks;
        let find = || ids.iter().map(|&id| epoch.check(id)).collect::<Option<Vec<_>>>();
        let checks = found.get().or_else(|| find().map(|checks| found.get_or_init(|| checks)));
        checks.is_some_and(|checks| checks.iter().all(|check| check.holds()))
    }

    pub(super) fn expires_at(&self) -> Moment {
        self.loaded_at + self.life
    }

    /// A hit in the last eighth of its life loads it again in the background.
    pub(super) fn is_due(&self, now: Moment) -> bool {
        now.since(self.loaded_at) > self.life - self.life / 8
    }

    pub(super) fn is_small_enough(&self) -> bool {
        self.body.as_ref().is_none_or(|body| body.length() <= LARGEST_BODY)
    }

    pub(super) fn size(&self) -> usize {
        let size = |it: &Dependency| size_of_val(it) + it.tags.as_deref().map_or(0, size_of_val);
        self.body.as_ref().map_or(0, Body::size)
            + 24 * self.checks.0.len()
            + self.dependencies.iter().map(size).sum::<usize>()
    }

    /// A checksum, the key, then the fields. `loaded_at` is given on the clock that instances share.
    pub(super) fn encode(&self, key: &EntryKey, loaded_at: i64) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.size() + 100);
        out.put_u32(0);
        out.put_slice(&key.0);
        out.put_i64(self.stamp);
        out.put_i64(self.checked.load(Relaxed));
        out.put_i64(loaded_at);
        out.put_u64(self.life.as_micros() as u64);
        out.put_u64(self.cost.as_micros() as u64);
        out.put_u8((self.reuse == Reuse::Timed).into());
        out.put_u32(self.checks.0.len() as u32);
        self.checks.0.iter().for_each(|&id| out.put_u128(id));
        out.put_u32(self.dependencies.len() as u32);
        for Dependency { table, mask, tags } in self.dependencies.iter() {
            out.put_i32(*table);
            out.put_i64(*mask);
            out.put_u32(tags.as_ref().map_or(ABSENT, |tags| tags.len() as u32));
            tags.iter().flatten().for_each(|&tag| out.put_i64(tag));
        }
        if let Some(body) = &self.body {
            out.put_slice(&body.digest);
            let head = body.head.get().map(|head| head.encode().into());
            for form in
                [Some(&body.plain()), body.form(Encoding::Gzip), body.form(Encoding::Brotli), head.as_ref()]
            {
                out.put_u32(form.map_or(ABSENT, |form| form.len() as u32));
                out.put_slice(form.map_or(&[], |form| form));
            }
        }
        let checksum = crc32fast::hash(&out[4..]);
        out[..4].copy_from_slice(&checksum.to_be_bytes());
        out
    }

    /// `None` unless the bytes are a whole entry that was stored under this key.
    pub(super) fn decode(
        key: &EntryKey,
        mut bytes: Bytes,
        to_moment: impl FnOnce(i64) -> Moment,
    ) -> Option<Self> {
        fn take(bytes: &mut Bytes, length: usize) -> Option<Bytes> {
            (length <= bytes.len()).then(|| bytes.split_to(length))
        }
        fn take_counted(bytes: &mut Bytes, item_size: usize) -> Option<Option<Bytes>> {
            match bytes.try_get_u32().ok()? {
                ABSENT => Some(None),
                count => take(bytes, count as usize * item_size).map(Some),
            }
        }
        let bytes = &mut bytes;
        if bytes.try_get_u32().ok()? != crc32fast::hash(bytes) || take(bytes, 32)? != key.0[..] {
            return None;
        }
        let (stamp, checked) = (bytes.try_get_i64().ok()?, bytes.try_get_i64().ok()?.into());
        let loaded_at = to_moment(bytes.try_get_i64().ok()?);
        let life = Duration::from_micros(bytes.try_get_u64().ok()?);
        let cost = Duration::from_micros(bytes.try_get_u64().ok()?);
        let reuse = if bytes.try_get_u8().ok()? == 0 { Reuse::Kept } else { Reuse::Timed };
        let ids = take_counted(bytes, 16)??.as_chunks().0.iter().copied().map(u128::from_be_bytes).collect();
        let count = bytes.try_get_u32().ok()?;
        let dependency = |_| {
            let (table, mask, tags) =
                (bytes.try_get_i32().ok()?, bytes.try_get_i64().ok()?, take_counted(bytes, 8)?);
            let tags = tags.map(|tags| tags.as_chunks().0.iter().copied().map(i64::from_be_bytes).collect());
            Some(Dependency { table, mask, tags })
        };
        let dependencies = (0..count).map(dependency).collect::<Option<_>>()?;
        let mut body = None;
        if bytes.has_remaining() {
            let digest = bytes.try_get_u128().ok()?.to_be_bytes();
            let json = take_counted(bytes, 1)??;
            let bare = Body::from_parts(digest, json, [take_counted(bytes, 1)?, take_counted(bytes, 1)?]);
            body = Some(match take_counted(bytes, 1)? {
                Some(head) => bare.with_head(Head::decode(&head)?),
                None => bare,
            });
        }
        let basis = Basis { dependencies, checks: Vec::new(), reuse };
        Some(Self {
            checked,
            cost,
            is_original: false,
            checks: (ids, OnceLock::new()),
            ..Self::new(body, stamp, basis, loaded_at, life)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const KEY: EntryKey = EntryKey([1; 32]);

    fn encoded() -> impl Strategy<Value = Vec<u8>> {
        let form = || prop::option::of(any::<Vec<u8>>().prop_map(Bytes::from));
        (
            any::<i64>(),
            prop::collection::vec(any::<(i32, i64, Option<Vec<i64>>)>(), 0..3),
            form(),
            form(),
            form(),
        )
            .prop_map(|(stamp, reads, json, gzip, brotli)| {
                let head = Head::decode(b"\x01\x94\na:b:c\na:").unwrap();
                let body = json.map(|json| Body::from_parts([9; 16], json, [gzip, brotli]).with_head(head));
                Entry::new(
                    body,
                    stamp,
                    Basis {
                        dependencies: reads
                            .into_iter()
                            .map(|(table, mask, tags)| Dependency { table, mask, tags: tags.map(Into::into) })
                            .collect(),
                        checks: vec![Arc::new(SchemaCheck::new(Default::default(), Default::default()))],
                        reuse: Reuse::Timed,
                    },
                    Moment(5),
                    Duration::from_secs(3),
                )
                .encode(&KEY, 5)
            })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_entry_comes_back_whole_under_its_own_key_only(bytes in encoded()) {
            prop_assert_eq!(Entry::decode(&KEY, bytes.clone().into(), Moment).unwrap().encode(&KEY, 5), bytes.clone());
            prop_assert!(Entry::decode(&EntryKey([2; 32]), bytes.into(), Moment).is_none());
        }

        #[test]
        fn a_damaged_entry_is_refused(mut bytes in encoded(), place: prop::sample::Index, flip in 1..=255u8) {
            let place = place.index(bytes.len());
            prop_assert!(Entry::decode(&KEY, bytes[..place].to_vec().into(), Moment).is_none());
            bytes[place] ^= flip;
            prop_assert!(Entry::decode(&KEY, bytes.into(), Moment).is_none());
        }
    }
}
