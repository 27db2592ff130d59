//! Cache keys. They are cryptographic hashes, because callers choose part of what goes in.

use std::hash::{Hash, Hasher};

use crate::changes::{Era, Versions};
use crate::postgres::Text;

/// Holds the version of the entry format, so that releases which differ never read each other's entries.
const PREFIX: &[u8; 9] = b"larder:1:";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(pub [u8; 32]);

impl Key {
    /// The key in Redis.
    pub fn name(&self) -> [u8; PREFIX.len() + 64] {
        let mut name = [0; _];
        name[..PREFIX.len()].copy_from_slice(PREFIX);
        name[PREFIX.len()..].copy_from_slice(blake3::Hash::from_bytes(self.0).to_hex().as_bytes());
        name
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write(&self.0[..8]);
    }
}

/// The keys of one statement, on one schema, in one era of one database.
pub struct KeySpace([u8; 32]);

impl KeySpace {
    /// `definition` is everything else that decides what an entry holds and how it is judged.
    pub fn new(era: &Era, versions: &Versions, definition: &[&str]) -> Self {
        let mut hasher = blake3::Hasher::new();
        for part in [&era.origin, era.epoch.as_deref().unwrap_or_default()].iter().chain(definition) {
            hasher.update(&part.len().to_le_bytes()).update(part.as_bytes());
        }
        versions.hash_into(&mut hasher);
        Self(hasher.finalize().into())
    }

    pub fn key(&self, caller: Option<&str>, values: &[Text]) -> Key {
        let mut input = Vec::with_capacity(128);
        for part in [caller].into_iter().chain(values.iter().map(|value| value.0.as_deref())) {
            input.extend_from_slice(&part.map_or(u32::MAX, |text| text.len() as u32).to_le_bytes());
            input.extend_from_slice(part.unwrap_or_default().as_bytes());
        }
        Key(blake3::keyed_hash(&self.0, &input).into())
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
                KeySpace([7; 32]).key(caller.as_deref(), &values.iter().cloned().map(Text).collect::<Vec<_>>())
            };
            for (a, b) in requests.iter().flat_map(|a| requests.iter().map(move |b| (a, b))) {
                prop_assert_eq!(key(a) == key(b), a == b);
            }
        }
    }
}
