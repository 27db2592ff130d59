//! Lets the requests for one key share loads, and none of them take a load that is too old for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OnceCell, SetOnce};

use super::load::{KeyLoader, LoadResult, Start};
use super::rules::Rules;
use super::slots::Slot;
use super::source::{ErrorKind, Reuse};
use crate::changes::Dependency;
use crate::clock::{AtomicMoment, Moment};

/// A load ends by its source's timeout. This lets the source's own error arrive first.
const GRACE: Duration = Duration::from_millis(50);
/// How long a request waits behind a load that may be too old for it, before it starts the next.
const LONGEST_DELAY: Duration = Duration::from_millis(250);

pub struct SharedLoad {
    asked: Moment,
    /// Absent while it waits for admission.
    start: Mutex<Option<Start>>,
    is_to_be_kept: AtomicBool,
    /// Asked for once it has proved slow.
    expected: OnceCell<Option<Arc<[Dependency]>>>,
    result: SetOnce<LoadResult>,
    /// From when on a request finds its entry in the tiers, if it is going to.
    stored_at: AtomicMoment,
}

/// Which loads can serve one request. Any that starts after it `arrived` can.
#[derive(Clone, Copy)]
pub struct Need {
    pub arrived: Moment,
    /// With a feed that has seen this moment, so can an earlier one that has missed no commit before it.
    pub since: Option<Moment>,
    pub keeps: bool,
}

impl SharedLoad {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            asked: Moment::now(),
            start: Mutex::default(),
            is_to_be_kept: false.into(),
            expected: OnceCell::new(),
            result: SetOnce::new(),
            stored_at: AtomicMoment::new(Moment::LATEST),
        })
    }

    /// It is a task of its own, so a client who leaves cancels nothing.
    async fn run(self: Arc<Self>, loader: KeyLoader, _slot: Slot<Arc<Self>>) {
        let _waiters = ReleaseOnDrop(&self);
        let result = loader.load(self.asked, false, &self.start).await;
        let entry = result.as_ref().ok();
        entry.inspect(|entry| loader.rules.unshared.note(loader.key, entry.reuse == Reuse::Never));
        let kept = entry.filter(|entry| entry.reuse.may_be_kept() && self.is_to_be_kept.load(SeqCst));
        let storing = kept.and_then(|entry| loader.keep(entry));
        let _ = self.result.set(result);
        if let Some(storing) = storing {
            storing.await;
        }
    }
}

/// Ends the waiting also if the load's task panics, or its worker stops.
struct ReleaseOnDrop<'a>(&'a SharedLoad);

impl Drop for ReleaseOnDrop<'_> {
    fn drop(&mut self) {
        let _ = self.0.result.set(Err(ErrorKind::Failed.into()));
        self.0.stored_at.set(Moment::now());
    }
}

/// A [`Need`], with what was known when the request came to load.
struct Judge<'a> {
    need: Need,
    rules: &'a Rules,
    position: i64,
}

impl Judge<'_> {
    fn is_new(&self, load: &SharedLoad) -> bool {
        load.start.lock().is_none_or(|start| start.at >= self.need.arrived)
    }

    /// Whether it will serve whatever it reads.
    fn is_sure_of(&self, load: &SharedLoad) -> bool {
        let has_missed_nothing = |(start, since): (Start, Moment)| {
            (!self.rules.is_timed || start.at >= since)
                && start.at > self.rules.epoch.distrusted_at()
                && (start.stamp >= self.position || self.rules.has_no_table_changed(start.stamp))
        };
        self.is_new(load) || load.start.lock().zip(self.need.since).is_some_and(has_missed_nothing)
    }

    /// Whether the changes since it started seem to have missed it, so that it is worth waiting for.
    fn has_hope_of(&self, load: &SharedLoad) -> bool {
        let is_untouched = |((start, since), expected): ((Start, Moment), &Arc<[Dependency]>)| {
            (!self.rules.is_timed || start.at >= since)
                && self.rules.epoch.unchanged_until(expected, start.stamp).is_ok()
        };
        self.is_sure_of(load)
            || load
                .start
                .lock()
                .zip(self.need.since)
                .zip(load.expected.get().and_then(Option::as_ref))
                .is_some_and(is_untouched)
    }

    /// The result of a load that has ended, if it serves.
    fn take(&self, load: &SharedLoad) -> Option<LoadResult> {
        let entry = load.result.get()?;
        let serves = match entry.as_ref().map_err(|error| error.kind) {
            Ok(entry) if entry.reuse == Reuse::Never => false,
            Ok(entry) if entry.reuse == Reuse::Shared => self.is_new(load),
            Ok(entry) => {
                self.is_new(load)
                    || entry.reuse == Reuse::Kept && self.is_sure_of(load)
                    || self
                        .need
                        .since
                        .is_some_and(|since| self.rules.is_fresh(entry, since, self.need.arrived))
            }
            Err(ErrorKind::Overloaded | ErrorKind::Unreachable) => true,
            // A request that came later has time left.
            Err(ErrorKind::Timeout) => load.asked + GRACE >= self.need.arrived,
            Err(ErrorKind::Failed) => self.is_sure_of(load),
        };
        serves.then(|| entry.clone())
    }
}

/// Joins the key's load, or starts one. Requests that cannot be sure of the running load wait for it
/// a little, and then share the next.
pub async fn share_load(loader: &KeyLoader, slot: &Slot<Arc<SharedLoad>>, need: Need) -> LoadResult {
    let judge = Judge { need, rules: &loader.rules, position: loader.rules.epoch.position() };
    let timeout = loader.source.timeout();
    let delay = LONGEST_DELAY.min(timeout / 10);
    let (deadline, next_due) = (need.arrived + timeout + GRACE, Moment::now() + delay);
    let mut earlier: Option<Arc<SharedLoad>> = None;
    loop {
        let is_unshared = loader.rules.unshared.has(&loader.key);
        let will_do = |load: &Arc<SharedLoad>| match load.result.get() {
            _ if is_unshared => false,
            Some(_) => load.stored_at.get() >= need.arrived && judge.take(load).is_some(),
            None => judge.has_hope_of(load) || Moment::now() < next_due,
        };
        let (load, is_ours) = slot.join(will_do, SharedLoad::new);
        load.is_to_be_kept.fetch_or(need.keeps, SeqCst);
        if is_ours {
            actix::spawn(load.clone().run(loader.clone(), slot.clone()));
        }
        let ours = |load: &Arc<SharedLoad>| load.result.get().filter(|_| is_ours).cloned();
        let either_ends = async {
            let Some(earlier) = &earlier else { return load.result.wait().await };
            tokio::select! { ours = load.result.wait() => ours, theirs = earlier.result.wait() => theirs }
        };
        let has_ended =
            if judge.has_hope_of(&load) { deadline } else { next_due }.limit(either_ends).await.is_some();
        if !has_ended && need.since.is_some() && Moment::now() < deadline {
            let expected = load.expected.get_or_init(|| loader.source.expected_dependencies());
            (Moment::now() + delay).limit(expected).await;
        }
        if is_ours
            && earlier
                .as_ref()
                .is_some_and(|earlier| earlier.result.initialized() && judge.take(earlier).is_none())
        {
            deadline.limit(load.result.wait()).await;
        }
        if let Some(result) =
            ours(&load).or_else(|| judge.take(&load)).or_else(|| judge.take(earlier.as_deref()?))
        {
            return result;
        } else if Moment::now() >= deadline {
            return Err(ErrorKind::Timeout.into());
        }
        // It may still turn out to be fresh, and to end first.
        earlier = Some(load).filter(|load| !load.result.initialized());
    }
}
