//! Cache keys. They are cryptographic hashes, because callers choose part of what goes in.

use std::hash::{Hash, Hasher};

use serde::Serialize;

/// Holds the version of the entry format, so that releases which differ never read each other's entries.
const PREFIX: &[u8; 9] = b"larder:2:";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryKey(pub [u8; 32]);

impl EntryKey {
    /// The key in Redis.
    pub fn name(&self) -> [u8; PREFIX.len() + 64] {
        let mut name = [0; _];
        name[..PREFIX.len()].copy_from_slice(PREFIX);
        name[PREFIX.len()..].copy_from_slice(blake3::Hash::from_bytes(self.0).to_hex().as_bytes());
        name
    }
}

impl Hash for EntryKey {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write(&self.0[..8]);
    }
}

/// The keys of one route.
pub struct KeySpace([u8; 32]);

impl KeySpace {
    /// `identity` is everything but a request that decides what an entry holds and how it is judged.
    pub fn new(identity: &impl Serialize) -> Self {
        Self(blake3::hash(&serde_json::to_vec(identity).expect("it is plain data")).into())
    }

    pub fn key<'a>(
        &self,
        caller: Option<&'a str>,
        values: impl Iterator<Item = Option<&'a str>>,
    ) -> EntryKey {
        let mut input = Vec::with_capacity(128);
        for part in [caller].into_iter().chain(values) {
            input.extend_from_slice(&part.map_or(u32::MAX, |text| text.len() as u32).to_le_bytes());
            input.extend_from_slice(part.unwrap_or_default().as_bytes());
        }
        EntryKey(blake3::keyed_hash(&self.0, &input).into())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn request() -> impl Strategy<Value = (Option<String>, Vec<Option<String>>)> {
        let part = || prop::option::of("[a\0]{0,2}");
        (part(), prop::collection::vec(part(), 0..3))
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn keys_are_equal_exactly_when_caller_and_values_are(requests in prop::collection::vec(request(), 30)) {
            let key = |(caller, values): &(Option<String>, Vec<Option<String>>)| {
                KeySpace([7; 32]).key(caller.as_deref(), values.iter().map(Option::as_deref))
            };
            for (a, b) in requests.iter().flat_map(|a| requests.iter().map(move |b| (a, b))) {
                prop_assert_eq!(key(a) == key(b), a == b);
            }
        }
    }
}
