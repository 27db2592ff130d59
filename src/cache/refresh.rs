//! Loads that no request waits for an answer from.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::audit::audit;
use super::entry::Entry;
use super::load::KeyLoader;
use super::sharing::{Need, SharedLoad, share_load};
use super::slots::Slot;
use super::{Cache, Request, Rules, Source};
use crate::body::Body;
use crate::clock::Moment;

impl Cache {
    /// Loads the key's entry again and stores it, unless memory has it with this content.
    pub async fn replace(
        &self,
        rules: &Arc<Rules>,
        request: &Request,
        source: Rc<dyn Source>,
        current: Option<&Body>,
    ) {
        let digest = |body: Option<&Body>| body.map(|body| body.digest);
        let is_current = |entry: Arc<Entry>| digest(entry.body.as_ref()) == digest(current);
        if rules.is_watched() && !self.tiers.memory.get(&request.key).is_some_and(is_current) {
            let need = Need { arrived: Moment::now(), since: None, keeps: true };
            let _ =
                share_load(&self.loader(rules, request, source), &self.loads.hold(request.key), need).await;
        }
    }

    /// For an entry that was just served. Neither starts unless the source has room.
    pub(super) fn refresh_or_audit_if_due(
        &self,
        rules: &Rules,
        entry: &Arc<Entry>,
        now: Moment,
        loader: impl FnOnce() -> KeyLoader,
    ) {
        let loader = || Some(loader()).filter(|loader| loader.source.has_room());
        if entry.is_due(now) {
            if !entry.is_being_refreshed.load(Relaxed)
                && let Some(loader) = loader()
                && !entry.is_being_refreshed.swap(true, Relaxed)
            {
                let slot = self.loads.hold(loader.key);
                actix::spawn(refresh(loader, slot));
            }
        } else if !rules.is_timed(entry)
            && now.since(entry.loaded_at) > self.audit_interval
            && self.next_audit.take_turn(now, self.audit_interval)
            && let Some(loader) = loader()
        {
            actix::spawn(audit(loader, entry.clone(), self.feed.clone(), self.metrics.clone()));
        }
    }
}

/// Replaces an entry that is about to expire, with another instance's if Redis has a newer one.
async fn refresh(loader: KeyLoader, slot: Slot<Arc<SharedLoad>>) {
    let arrived = Moment::now();
    if let Ok(Some(entry)) = loader.tiers.fetch(loader.key).await
        && !entry.is_due(Moment::now())
        && loader.rules.is_unchanged(&entry)
    {
        return loader.tiers.memory.insert(loader.key, &entry);
    }
    let _ =
        share_load(&loader, &slot, Need { arrived, since: Some(arrived - loader.rules.bound), keeps: true })
            .await;
}
