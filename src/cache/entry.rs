//! A cached value, and its form in Redis.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};

use super::key::EntryKey;
use crate::body::{Body, Encoding};
use crate::changes::Dependency;
use crate::clock::Moment;

/// A larger body is served, but not kept.
const LARGEST_BODY: usize = 8 << 20;
const ABSENT: u32 = u32::MAX;

pub struct Entry {
    /// `None` when there is no such thing.
    pub body: Option<Body>,
    /// The position that was published before its source began to read.
    pub(super) stamp: i64,
    /// The position at which it was last found unchanged, so that a hit need not look at its tags.
    pub(super) checked: AtomicI64,
    pub(super) dependencies: Arc<[Dependency]>,
    /// A moment before its source began to read.
    pub(super) loaded_at: Moment,
    pub(super) life: Duration,
    /// The Redis link through which it was last stored or found, or 0.
    pub(super) shared_through: AtomicU64,
    pub(super) is_being_refreshed: AtomicBool,
    pub(super) shrunk_at: Moment,
}

impl Entry {
    pub(super) fn new(
        body: Option<Body>,
        stamp: i64,
        dependencies: Arc<[Dependency]>,
        loaded_at: Moment,
        life: Duration,
    ) -> Self {
        let (shared_through, is_being_refreshed) = Default::default();
        Self {
            body,
            stamp,
            checked: stamp.into(),
            dependencies,
            loaded_at,
            life,
            shared_through,
            is_being_refreshed,
            shrunk_at: Moment::EARLIEST,
        }
    }

    /// The same entry in less memory, if its body can [shrink](Body::shrunk).
    pub(super) fn shrunk(&self) -> Option<Self> {
        let body = self.body.as_ref()?.shrunk()?;
        let mut shrunk =
            Self::new(Some(body), self.stamp, self.dependencies.clone(), self.loaded_at, self.life);
        shrunk.checked = self.checked.load(Relaxed).into();
        shrunk.shrunk_at = Moment::now();
        shrunk.shared_through.store(self.shared_through.load(Relaxed), Relaxed);
        Some(shrunk)
    }

    pub(super) fn expires_at(&self) -> Moment {
        self.loaded_at + self.life
    }

    /// A hit in the last eighth of its life loads it again in the background.
    pub(super) fn is_due(&self, now: Moment) -> bool {
        now.since(self.loaded_at) > self.life - self.life / 8
    }

    pub(super) fn can_be_kept(&self) -> bool {
        self.body.as_ref().is_none_or(|body| body.length() <= LARGEST_BODY)
    }

    pub(super) fn size(&self) -> usize {
        let size = |it: &Dependency| size_of_val(it) + it.tags.as_deref().map_or(0, size_of_val);
        self.body.as_ref().map_or(0, Body::size) + self.dependencies.iter().map(size).sum::<usize>()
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
        out.put_u32(self.dependencies.len() as u32);
        for Dependency { table, mask, tags } in self.dependencies.iter() {
            out.put_i32(*table);
            out.put_i64(*mask);
            out.put_u32(tags.as_ref().map_or(ABSENT, |tags| tags.len() as u32));
            tags.iter().flatten().for_each(|&tag| out.put_i64(tag));
        }
        if let Some(body) = &self.body {
            out.put_slice(&body.digest);
            for form in [Some(&body.json()), body.form(Encoding::Gzip), body.form(Encoding::Brotli)] {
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
            body = Some(Body::from_parts(digest, json, [take_counted(bytes, 1)?, take_counted(bytes, 1)?]));
        }
        Some(Self { checked, ..Self::new(body, stamp, dependencies, loaded_at, life) })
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
                let body = json.map(|json| Body::from_parts([9; 16], json, [gzip, brotli]));
                Entry::new(
                    body,
                    stamp,
                    reads
                        .into_iter()
                        .map(|(table, mask, tags)| Dependency { table, mask, tags: tags.map(Into::into) })
                        .collect(),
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
