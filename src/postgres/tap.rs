//! Records what a loader runs, by reading the messages that its connection sends. So a loader can use
//! the driver's own `Client` in any way, and none of its statements is missed.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use bytes::{Buf, BytesMut};
use parking_lot::Mutex;
use tokio_postgres::types::Oid;

use super::{Run, Value};

const MARKER: &str = "/* larder records ";
const MOST_RUNS: usize = 5000;
/// How the driver's own look-ups of a type, of its labels and of its fields begin.
const OF_THE_DRIVER: [&str; 3] = [
    "SELECT t.typname, t.typtype, t.typelem,",
    "SELECT enumlabel\nFROM pg_catalog.pg_enum",
    "SELECT attname, atttypid\nFROM pg_catalog.pg_attribute",
];

/// An entry is `None` until its marker has been seen, and again if track is lost.
static RECORDINGS: LazyLock<Mutex<HashMap<u64, Option<Vec<Run>>>>> = LazyLock::new(Mutex::default);

/// What a tapped connection runs after it has sent [`Self::marked`], until this is dropped.
pub struct Recording(u64);

impl Recording {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let number = NEXT.fetch_add(1, Relaxed);
        RECORDINGS.lock().insert(number, None);
        Self(number)
    }

    /// `sql`, which is not recorded itself, with the mark that begins the recording.
    pub fn marked(&self, sql: &str) -> String {
        format!("{MARKER}{} */ {sql}", self.0)
    }

    /// `None` if it is not all that was run.
    pub fn finish(self) -> Option<Vec<Run>> {
        RECORDINGS.lock().remove(&self.0).flatten()
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        RECORDINGS.lock().remove(&self.0);
    }
}

/// Follows the bytes that one connection sends.
#[derive(Default)]
pub struct Tap {
    /// The start of a message.
    pending: BytesMut,
    /// By their names, with no values.
    statements: HashMap<Vec<u8>, Run>,
    recording: Option<u64>,
}

impl Tap {
    pub fn take(&mut self, bytes: &[u8]) {
        self.pending.extend_from_slice(bytes);
        // The messages that open a connection have no tag, and begin with their length.
        while let Some(start) = self.pending.first().map(|&first| usize::from(first != 0))
            && let Some(length) =
                self.pending[start..].first_chunk().map(|&it| u32::from_be_bytes(it) as usize)
            && self.pending.len() >= start + length
        {
            let message = self.pending.split_to(start + length.max(4));
            if self.read(message[0], &message[start + 4..]).is_none() {
                self.record(None);
            }
        }
    }

    fn read(&mut self, tag: u8, mut body: &[u8]) -> Option<()> {
        let body = &mut body;
        let run = |sql: &[u8], types: Arc<[Oid]>| {
            Some(Run { sql: str::from_utf8(sql).ok()?.into(), types, values: Vec::new() })
        };
        match tag {
            b'Q' if let Some(rest) = body.strip_prefix(MARKER.as_bytes()) => {
                let number = str::from_utf8(rest).ok()?.split_once(' ')?.0.parse().ok()?;
                *RECORDINGS.lock().get_mut(&number)? = Some(Vec::new());
                self.recording = Some(number);
            }
            b'Q' if self.recording.is_some() => self.record(run(string(body)?, [].into())),
            b'P' => {
                let (name, sql) = (string(body)?, string(body)?);
                let types =
                    (0..body.try_get_u16().ok()?).map(|_| body.try_get_u32().ok()).collect::<Option<_>>()?;
                self.statements.insert(name.to_vec(), run(sql, types)?);
            }
            b'C' if body.try_get_u8().ok()? == b'S' => drop(self.statements.remove(string(body)?)),
            b'B' if self.recording.is_some() => {
                let (_portal, statement) = (string(body)?, self.statements.get(string(body)?)?);
                if !OF_THE_DRIVER.iter().any(|start| statement.sql.starts_with(start)) {
                    self.record(Some(Run { values: values(body)?, ..statement.clone() }));
                }
            }
            _ => {}
        }
        Some(())
    }

    fn record(&mut self, run: Option<Run>) {
        let Some(number) = self.recording else { return };
        match (RECORDINGS.lock().get_mut(&number), run) {
            (Some(Some(runs)), Some(run)) if runs.len() < MOST_RUNS => runs.push(run),
            (Some(lost), _) => *lost = None,
            (None, _) => self.recording = None,
        }
    }
}

fn string<'a>(body: &mut &'a [u8]) -> Option<&'a [u8]> {
    let text = body.split_off(..body.iter().position(|&byte| byte == 0)?);
    body.advance(1);
    text
}

fn values(body: &mut &[u8]) -> Option<Vec<Value>> {
    let formats =
        (0..body.try_get_u16().ok()?).map(|_| body.try_get_u16().ok()).collect::<Option<Vec<_>>>()?;
    let count = body.try_get_u16().ok()?;
    let value = |index: u16| {
        let Ok(length) = usize::try_from(body.try_get_i32().ok()?) else { return Some(Value::Null) };
        let bytes = body.split_off(..length)?.to_vec();
        match formats.get(usize::from(index)).or(formats.first()) {
            Some(1) => Some(Value::Binary(bytes)),
            _ => String::from_utf8(bytes).ok().map(Value::Text),
        }
    };
    (0..count).map(value).collect()
}

#[cfg(test)]
mod tests {
    use postgres_protocol::IsNull;
    use postgres_protocol::message::frontend;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn runs_are_the_same_however_the_bytes_are_split(piece in 1..60usize, value: Option<Vec<u8>>) {
            let (recording, mut sent) = (Recording::new(), BytesMut::new());
            frontend::startup_message([("user", "a")], &mut sent).unwrap();
            frontend::parse("s1", "select $1", [23], &mut sent).unwrap();
            frontend::query("select 0", &mut sent).unwrap();
            frontend::query(&recording.marked("begin"), &mut sent).unwrap();
            let write = |value: &Option<Vec<u8>>, out: &mut BytesMut| {
                out.extend(value.iter().flatten());
                Ok(if value.is_some() { IsNull::No } else { IsNull::Yes })
            };
            assert!(frontend::bind("", "s1", [1], [&value], write, [1], &mut sent).is_ok());
            let mut tap = Tap::default();
            sent.chunks(piece).for_each(|bytes| tap.take(bytes));
            let values = vec![value.map_or(Value::Null, Value::Binary)];
            prop_assert_eq!(recording.finish(), Some(vec![Run { sql: "select $1".into(), types: [23].into(), values }]));
        }
    }
}
