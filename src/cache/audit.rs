//! Compares a hit with its source, to catch what the marks cannot: a wrong `@watch` or `@reads`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use tracing::error;

use super::entry::Entry;
use super::load::KeyLoader;
use crate::changes::Feed;
use crate::clock::Moment;
use crate::metrics::Metrics;

/// Deeper than this, JSON is compared as text.
const DEEPEST: usize = 64;

pub async fn audit(loader: KeyLoader, served: Arc<Entry>, feed: Arc<Feed>, metrics: Arc<Metrics>) {
    let reload = async || {
        let result = loader.load(Moment::now(), true, &Mutex::default()).await;
        result.entry.ok().filter(|_| result.may_be_kept)
    };
    let Some(first) = reload().await else { return };
    metrics.audits.inc();
    if same_content(&served, &first).await {
        return;
    }
    // A statement that disagrees with itself, such as LIMIT with no ORDER BY, proves nothing.
    let Some(second) = reload().await else { return };
    // The difference may be a commit that the feed had not seen yet.
    let (rules, now) = (&loader.rules, Moment::now());
    if same_content(&first, &second).await && feed.catch_up(now, now).await && rules.is_unchanged(&served) {
        loader.keep_in_background(&second);
        if rules.is_order_open && row_count(&served) == row_count(&second) {
            return;
        }
        metrics.mismatches.inc();
        if !rules.is_distrusted.swap(true, SeqCst) {
            error!(
                route = rules.name,
                "a cached answer was wrong, so the route is not cached until it is reloaded; check @watch and @reads"
            );
        }
    }
}

/// `None` for no body. A single object counts as no rows.
fn row_count(entry: &Entry) -> Option<usize> {
    entry
        .body
        .as_ref()
        .map(|body| serde_json::from_slice::<Vec<IgnoredAny>>(&body.json()).map_or(0, |rows| rows.len()))
}

/// Equal but for the order of rows, at any depth.
async fn same_content(a: &Entry, b: &Entry) -> bool {
    match (&a.body, &b.body) {
        (Some(a), Some(b)) if a.digest != b.digest => {
            let pair = [a.json(), b.json()];
            let compare = move || {
                let [a, b] =
                    pair.each_ref().map(|json| serde_json::from_slice(json).map(|json| shape(json, 0)).ok());
                a == b
            };
            tokio::task::spawn_blocking(compare).await.unwrap_or(true)
        }
        (a, b) => a.is_some() == b.is_some(),
    }
}

/// A hash that ignores the order of arrays and keeps numbers as they are written.
fn shape(json: &RawValue, depth: usize) -> [u8; 32] {
    let text = json.get();
    let mut hasher = blake3::Hasher::new();
    hasher.update(&text.as_bytes()[..1]);
    if depth < DEEPEST
        && let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(text)
    {
        let mut shapes: Vec<[u8; 32]> = items.into_iter().map(|item| shape(item, depth + 1)).collect();
        shapes.sort_unstable();
        hasher.update(shapes.as_flattened());
    } else if depth < DEEPEST
        && let Ok(fields) = serde_json::from_str::<BTreeMap<String, &RawValue>>(text)
    {
        for (name, value) in fields {
            hasher.update(name.as_bytes()).update(&shape(value, depth + 1));
        }
    } else {
        hasher.update(text.as_bytes());
    }
    hasher.finalize().into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn order_does_not_count_but_every_digit_does() {
        let shape = |json| super::shape(serde_json::from_str(json).unwrap(), 0);
        assert_eq!(shape(r#"[{"a":[1,2]},{"a":[]}]"#), shape(r#"[{"a":[]}, {"a":[2,1]}]"#));
        assert_ne!(shape("[1,1,2]"), shape("[1,2,2]"));
        assert_ne!(shape("[0.100000000000000000001]"), shape("[0.100000000000000000002]"));
    }
}
