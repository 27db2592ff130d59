//! Compares a hit with its source, to catch what the marks cannot: a wrong `@watch` or `@reads`.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use tracing::{error, warn};

use super::entry::Entry;
use super::load::KeyLoader;
use crate::body::Body;
use crate::changes::Feed;
use crate::clock::Moment;
use crate::compare::{Difference, compare};
use crate::metrics::Metrics;

pub async fn audit(loader: KeyLoader, served: Arc<Entry>, feed: Arc<Feed>, metrics: Arc<Metrics>) {
    let rules = &loader.rules;
    let reload = async || {
        loader
            .load(Moment::now(), true, &Mutex::default())
            .await
            .ok()
            .filter(|entry| entry.reuse.may_be_kept())
    };
    let difference = async |a: &Entry, b: &Entry| {
        let (pair, leeway) = ([a, b].map(|entry| entry.body.as_ref().map(Body::plain)), rules.leeway.clone());
        let compare = move || compare(pair.each_ref().map(Option::as_deref), &leeway);
        tokio::task::spawn_blocking(compare).await.unwrap_or(Difference::None)
    };
    let Some(first) = reload().await else { return };
    metrics.audits.inc();
    let found = difference(&served, &first).await;
    if found == Difference::None {
        return;
    }
    // A statement that disagrees with itself proves nothing.
    let Some(second) = reload().await else { return };
    // The difference may be a commit that the feed had not seen yet.
    let now = Moment::now();
    if difference(&first, &second).await == Difference::None
        && feed.catch_up(now, now).await
        && rules.is_unchanged(&served)
    {
        loader.keep_in_background(&second);
        metrics.mismatches.inc_by((found == Difference::Real).into());
        if found == Difference::Real && rules.longest_life.is_some() {
            warn!(
                route = rules.name,
                "a cached answer differed from the app's, and was replaced; the app uses more than it reports"
            );
        } else if found == Difference::Real && !rules.trust.is_lost.swap(true, SeqCst) {
            error!(
                route = rules.name,
                "a cached answer was wrong, so the route is not cached until it is reloaded; check @watch and @reads"
            );
        }
    }
}
