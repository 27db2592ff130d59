//! Reads the middleware's report of the SQL that a request ran. `docs/report-format.md` describes it.

use std::io::Read;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flate2::read::ZlibDecoder;
use serde::Deserialize;

use crate::postgres::{Run, Value};

const LARGEST_ENCODED: usize = 64 << 10;
const LARGEST_PLAIN: usize = 2 << 20;
const MOST_RUNS: usize = 5000;

#[derive(Debug)]
pub struct Report {
    pub database: String,
    pub role: String,
    pub runs: Vec<Run>,
}

#[derive(Deserialize)]
struct Written {
    database: String,
    role: String,
    statements: Vec<Statement>,
}

#[derive(Deserialize)]
struct Statement {
    sql: String,
    values: Vec<Vec<Option<String>>>,
}

/// An error never repeats any of the report, which can hold login keys.
pub fn read(header: &[u8]) -> Result<Report, &'static str> {
    const TOO_LARGE: &str = "the app's report is over 64 KiB, 2 MiB as JSON, or 5,000 statements";
    const UNREADABLE: &str = "the app's report is not base64 of zlib of the right JSON";
    if header.len() > LARGEST_ENCODED {
        return Err(TOO_LARGE);
    }
    let (compressed, mut json) = (STANDARD.decode(header).map_err(|_| UNREADABLE)?, Vec::new());
    ZlibDecoder::new(&compressed[..])
        .take(LARGEST_PLAIN as u64 + 1)
        .read_to_end(&mut json)
        .map_err(|_| UNREADABLE)?;
    if json.len() > LARGEST_PLAIN {
        return Err(TOO_LARGE);
    }
    let Written { database, role, statements } = serde_json::from_slice(&json).map_err(|_| UNREADABLE)?;
    match statements.iter().map(|statement| statement.values.len()).sum() {
        0 => return Err("the app reported no statement"),
        count if count > MOST_RUNS => return Err(TOO_LARGE),
        _ if statements.iter().any(|it| it.values.is_empty() || it.sql.contains('\0')) => {
            return Err(UNREADABLE);
        }
        _ => {}
    }
    let runs = statements.into_iter().flat_map(|Statement { sql, values }| {
        let sql: Arc<str> = sql.into();
        values.into_iter().map(move |values| Run {
            sql: sql.clone(),
            types: Arc::default(),
            values: values.into_iter().map(|text| text.map_or(Value::Null, Value::Text)).collect(),
        })
    });
    Ok(Report { database, role, runs: runs.collect() })
}

#[cfg(test)]
mod tests {
    use flate2::Compression;
    use flate2::read::ZlibEncoder;
    use proptest::prelude::*;

    use super::*;

    const SAMPLE: &str =
        r#"{"database": "d", "role": "r", "statements": [{"sql": "select $1", "values": [["7"], [null]]}]}"#;

    fn compressed(json: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        ZlibEncoder::new(json, Compression::best()).read_to_end(&mut bytes).unwrap();
        bytes
    }

    fn read_json(json: &[u8]) -> Result<Report, &'static str> {
        read(STANDARD.encode(compressed(json)).as_bytes())
    }

    #[test]
    fn each_list_of_values_is_a_run_within_the_bounds() {
        let runs = read_json(SAMPLE.as_bytes()).unwrap().runs;
        assert_eq!(
            Vec::from_iter(runs.into_iter().flat_map(|run| run.values)),
            [Value::Text("7".into()), Value::Null]
        );
        for large in
            [SAMPLE.replace("[null]", &["[]"; 5000].join(",")), format!("{SAMPLE}{}", " ".repeat(30 << 20))]
        {
            assert!(read_json(large.as_bytes()).unwrap_err().contains("is over"));
        }
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 2000, ..crate::seeded() })]

        #[test]
        fn damaged_json_is_refused_or_has_a_run(damage in prop::collection::vec((any::<prop::sample::Index>(), r#"[\[\]{}",:\\\x000-9a-z]{0,2}"#), 1..4)) {
            let mut json = SAMPLE.to_owned();
            for (place, text) in damage {
                let place = place.index(json.len());
                json.replace_range(place..=place, &text);
            }
            prop_assert!(read_json(json.as_bytes()).map_or(true, |report| !report.runs.is_empty()));
        }

        #[test]
        fn a_report_that_is_cut_off_is_refused(place: prop::sample::Index, noise: Vec<u8>) {
            let bytes = compressed(SAMPLE.as_bytes());
            prop_assert!(read(STANDARD.encode(&bytes[..place.index(bytes.len())]).as_bytes()).is_err());
            prop_assert!(read(&noise).is_err());
        }
    }
}
