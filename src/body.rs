//! A body with its ETags and compressed forms, each made once, when first asked for.

use std::io::{Read, Write};
use std::sync::{OnceLock, Weak};

use bytes::Bytes;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use parking_lot::Mutex;
use tokio::sync::{OnceCell, SemaphorePermit};

use crate::head::Head;

/// Smaller bodies gain nothing from compression.
const SMALLEST_COMPRESSED: usize = 512;
/// More than this is compressed on another thread, so that it does not hold up small requests.
const LARGEST_COMPRESSED_INLINE: usize = 32 << 10;
const LARGEST_SHRUNK: usize = 64 << 10;
const LARGEST_HASHED_INLINE: usize = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Identity,
    Gzip,
    Brotli,
}

impl Encoding {
    pub const ALL: [Self; 3] = [Self::Identity, Self::Gzip, Self::Brotli];

    pub fn name(self) -> &'static str {
        ["identity", "gzip", "br"][self as usize]
    }
}

pub struct Body {
    pub digest: [u8; 16],
    /// Of the plain form.
    length: usize,
    is_worth_compressing: bool,
    /// At least one is there.
    forms: [OnceCell<Bytes>; 3],
    etags: [OnceLock<Bytes>; 3],
    pub head: OnceLock<Head>,
    /// The room that it takes in the budget for sending, which all who are sent it share.
    pub sending: Mutex<Weak<SemaphorePermit<'static>>>,
}

impl Body {
    /// The body of `plain`, if there is any, ready for a client who prefers `wanted`.
    pub async fn ready(plain: Option<Bytes>, wanted: Encoding) -> Option<Self> {
        let plain = plain?;
        let digest = work_on(plain.clone(), LARGEST_HASHED_INLINE, blake3::hash).await;
        let body = Self::from_parts(
            *digest.as_bytes().first_chunk().expect("a hash has 32 bytes"),
            plain,
            [None, None],
        );
        body.prepare(wanted).await;
        Some(body)
    }

    pub fn from_parts(digest: [u8; 16], plain: Bytes, [gzip, brotli]: [Option<Bytes>; 2]) -> Self {
        Self::with_forms(digest, plain.len(), [Some(plain), gzip, brotli])
    }

    pub fn with_head(self, head: Head) -> Self {
        Self {
            is_worth_compressing: self.is_worth_compressing && !head.is_compressed(),
            head: head.into(),
            ..self
        }
    }

    fn with_forms(digest: [u8; 16], length: usize, forms: [Option<Bytes>; 3]) -> Self {
        let forms = forms.map(OnceCell::new_with);
        Self {
            digest,
            length,
            is_worth_compressing: length >= SMALLEST_COMPRESSED,
            forms,
            etags: Default::default(),
            head: OnceLock::new(),
            sending: Mutex::default(),
        }
    }

    /// The same body in one compressed form alone. `None` if that saves little, or would take long.
    pub fn shrunk(&self) -> Option<Self> {
        let plain = self.form(Encoding::Identity)?;
        let forms = match (self.form(Encoding::Gzip), self.form(Encoding::Brotli)) {
            _ if !self.is_worth_compressing || plain.len() > LARGEST_SHRUNK => return None,
            // A copy, because a form that came from Redis keeps the whole reply alive.
            (_, Some(brotli)) => [None, None, Some(Bytes::copy_from_slice(brotli))],
            (Some(gzip), _) => [None, Some(Bytes::copy_from_slice(gzip)), None],
            _ => [None, Some(compress(plain, Encoding::Gzip)), None],
        };
        Some(Self { head: self.head.clone(), ..Self::with_forms(self.digest, self.length, forms) })
            .filter(|shrunk| shrunk.size() < self.size() / 2)
    }

    /// The plain form. A body that was [shrunk](Self::shrunk) is decompressed for it.
    pub fn plain(&self) -> Bytes {
        self.form(Encoding::Identity).cloned().unwrap_or_else(|| {
            let mut plain = Vec::with_capacity(self.length);
            let read = match (self.form(Encoding::Gzip), self.form(Encoding::Brotli)) {
                (Some(gzip), _) => GzDecoder::new(&gzip[..]).read_to_end(&mut plain),
                (_, brotli) => brotli::Decompressor::new(&brotli.expect("it has a form")[..], 4096)
                    .read_to_end(&mut plain),
            };
            read.expect("it was compressed here");
            plain.into()
        })
    }

    /// Of the plain form.
    pub fn length(&self) -> usize {
        self.length
    }

    /// The encoding that is used for a client who prefers `wanted`.
    pub fn encoding_for(&self, wanted: Encoding) -> Encoding {
        if self.is_worth_compressing { wanted } else { Encoding::Identity }
    }

    pub fn form(&self, encoding: Encoding) -> Option<&Bytes> {
        self.forms[encoding as usize].get()
    }

    /// Whether a client who prefers `wanted` can be answered without compressing.
    pub fn is_ready_for(&self, wanted: Encoding) -> bool {
        self.form(self.encoding_for(wanted)).is_some()
    }

    /// Makes the form for `wanted`. True for the one caller that did the work.
    pub async fn prepare(&self, wanted: Encoding) -> bool {
        let (encoding, mut made) = (self.encoding_for(wanted), false);
        let make = async || {
            made = true;
            if encoding == Encoding::Identity {
                return self.plain();
            }
            work_on(self.plain(), LARGEST_COMPRESSED_INLINE, move |plain| compress(plain, encoding)).await
        };
        self.forms[encoding as usize].get_or_init(make).await;
        made
    }

    /// A strong validator, so it differs for each encoding.
    pub fn etag(&self, encoding: Encoding) -> &Bytes {
        self.etags[encoding as usize].get_or_init(|| {
            let suffix = ["", "-gzip", "-br"][encoding as usize];
            format!("\"{:032x}{suffix}\"", u128::from_be_bytes(self.digest)).into()
        })
    }

    /// The bytes of all its forms.
    pub fn size(&self) -> usize {
        self.forms.iter().filter_map(OnceCell::get).map(Bytes::len).sum::<usize>()
            + self.head.get().map_or(0, Head::size)
    }
}

async fn work_on<T: Send + 'static>(
    plain: Bytes,
    inline_limit: usize,
    work: impl FnOnce(&[u8]) -> T + Send + 'static,
) -> T {
    if plain.len() <= inline_limit {
        return work(&plain);
    }
    tokio::task::spawn_blocking(move || work(&plain)).await.expect("hashing and compressing do not panic")
}

fn compress(plain: &[u8], encoding: Encoding) -> Bytes {
    let mut output = Vec::with_capacity(plain.len() / 4);
    let written = if encoding == Encoding::Gzip {
        let mut encoder = GzEncoder::new(&mut output, Compression::new(5));
        encoder.write_all(plain).and_then(|()| encoder.try_finish())
    } else {
        // The default quality of 11 is hundreds of times slower, and a window wider than the
        // body only costs time to set up.
        let window_bits = (plain.len().ilog2() + 1).clamp(10, 20);
        brotli::CompressorWriter::new(&mut output, 4096, 4, window_bits).write_all(plain)
    };
    written.expect("writing to memory does not fail");
    Bytes::copy_from_slice(&output)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_shrunk_body_gives_every_form_again() {
        let plain = Bytes::from("[1,2,3]".repeat(500));
        for first in Encoding::ALL {
            let whole = Body::ready(Some(plain.clone()), first).await.unwrap();
            for wanted in Encoding::ALL {
                let shrunk = whole.shrunk().unwrap();
                assert!(shrunk.size() < 200 && shrunk.shrunk().is_none());
                tokio::join!(whole.prepare(wanted), shrunk.prepare(wanted));
                assert_eq!(
                    (shrunk.form(wanted), shrunk.etag(wanted)),
                    (whole.form(wanted), whole.etag(wanted))
                );
            }
        }
    }
}
