//! What the `ChangeFeed` actor publishes, and the waits that requests make on it.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use actix::{Message, Recipient};
use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::epoch::Epoch;
use super::own_writes::{OwnWrites, TableSet};
use super::schema::SchemaCheck;
use crate::clock::{AtomicMoment, Moment};

/// Requests wait this long for a poll, beyond its round trips. After that the feed is late.
pub(super) const PATIENCE: Duration = Duration::from_millis(250);
const LONGEST_GATHERING: Duration = Duration::from_millis(1);

/// What the actor is asked to do.
#[derive(Message)]
#[rtype(result = "()")]
pub enum Command {
    Poll,
    Check(Vec<Weak<SchemaCheck>>),
    /// Connect again, if this is still the epoch.
    Reconnect(Arc<Epoch>),
}

pub struct Feed {
    pub(super) epoch: ArcSwapOption<Epoch>,
    /// When the last applied poll began: every earlier commit is in the marks.
    seen: AtomicMoment,
    own_writes: OwnWrites,
    /// When the poll in flight began, or `LATEST` between polls.
    pub(super) polling_since: AtomicMoment,
    /// Requests that arrived before this have had their poll, and it failed.
    pub(super) failed_until: AtomicMoment,
    /// Whether the actor has been asked for a poll that it has not begun.
    pub(super) wanted: AtomicBool,
    /// The requests that want a poll which the actor has not been asked for yet.
    askers: AtomicU64,
    /// The time of a poll when nothing holds it up, in microseconds.
    pub(super) round_trip: AtomicU64,
    /// Postgres's clock minus ours lies between these two.
    pub(super) clock_offset: [AtomicI64; 2],
    /// Why the last poll failed, if it did.
    pub failure: Mutex<Option<String>>,
    pub(super) polled: Notify,
    pub(super) plans_outdated: Notify,
    actor: Recipient<Command>,
}

impl Feed {
    pub fn new(actor: Recipient<Command>) -> Self {
        Self {
            epoch: ArcSwapOption::empty(),
            seen: AtomicMoment::new(Moment::EARLIEST),
            own_writes: OwnWrites::default(),
            polling_since: AtomicMoment::new(Moment::LATEST),
            failed_until: AtomicMoment::new(Moment::EARLIEST),
            wanted: false.into(),
            askers: 0.into(),
            round_trip: 0.into(),
            clock_offset: Default::default(),
            failure: Mutex::default(),
            polled: Notify::new(),
            plans_outdated: Notify::new(),
            actor,
        }
    }

    /// Ends the current epoch, if there is one.
    pub fn begin_epoch(&self, epoch: Arc<Epoch>) {
        self.epoch.swap(Some(epoch)).inspect(|old| old.end());
        self.plans_outdated.notify_one();
    }

    /// The marks and the schema checks must be up to date first.
    pub fn set_seen(&self, moment: Moment) {
        self.seen.set(moment);
        self.polled.notify_waiters();
    }

    /// Whether the marks hold every commit before `moment`.
    pub fn has_seen(&self, moment: Moment) -> bool {
        self.seen() >= moment
    }

    /// What a read of `tables` that `arrived` then must see: `since`, and this instance's earlier writes.
    pub fn must_see(&self, since: Moment, tables: TableSet, arrived: Moment) -> Moment {
        self.own_writes
            .last_after(self.seen(), tables)
            .map_or(since, |written| since.max(written.min(arrived)))
    }

    /// Waits until it has seen what [`Self::must_see`] gives.
    pub async fn catch_up_for_a_read(self: &Arc<Self>, since: Moment, tables: TableSet, arrived: Moment) {
        let moment = self.must_see(since, tables, arrived);
        if moment > since {
            self.own_writes.note_waiting(self.seen(), tables, arrived);
        }
        self.catch_up(moment, arrived).await;
    }

    /// Waits until [`Self::has_seen`], for a request that `arrived` then. All who wait share one poll.
    /// False if the feed is late.
    pub async fn catch_up(self: &Arc<Self>, moment: Moment, arrived: Moment) -> bool {
        self.has_seen(moment) || self.catch_up_within(moment, arrived, self.patience()).await
    }

    pub async fn catch_up_within(
        self: &Arc<Self>,
        moment: Moment,
        arrived: Moment,
        patience: Duration,
    ) -> bool {
        let deadline = arrived.min(self.polling_since.get()) + patience;
        let wait = async {
            loop {
                let polled = self.polled.notified();
                let in_flight = self.polling_since.get();
                if self.seen() >= moment {
                    return true;
                } else if self.failed_until.get() >= arrived {
                    return false;
                }
                if !(moment..Moment::LATEST).contains(&in_flight) && !self.wanted.load(SeqCst) {
                    self.ask_for_a_poll();
                }
                polled.await;
            }
        };
        deadline.limit(wait).await.unwrap_or(false)
    }

    /// It holds back while other requests keep coming, so that they all need only one poll. That is a task
    /// of its own, because actix-web polls a request that yields again at once.
    fn ask_for_a_poll(self: &Arc<Self>) {
        if self.askers.fetch_add(1, SeqCst) > 0 {
            return;
        }
        let (asking, until, mut known) = (Asking(self.clone()), Moment::now() + LONGEST_GATHERING, 0);
        tokio::spawn(async move {
            while std::mem::replace(&mut known, asking.0.askers.load(SeqCst)) != known
                && Moment::now() < until
            {
                tokio::task::yield_now().await;
            }
            drop(asking);
        });
    }

    /// A request may have to wait for the poll in flight, and then for its own.
    fn patience(&self) -> Duration {
        PATIENCE + Duration::from_micros(self.round_trip.load(SeqCst)) * 2
    }

    /// Whether polls have stopped arriving, for a route with this `bound`.
    pub fn is_late(&self, bound: Duration) -> bool {
        !self.has_seen(Moment::now() - bound.max(self.patience()))
    }

    /// Makes a commit to `tables` that has just finished show in every later read on this instance. If it
    /// waits at all, then for up to `wait_for_others` only for a poll that someone else causes.
    pub async fn see_own_write(self: &Arc<Self>, tables: TableSet, wait_for_others: Duration) {
        let now = Moment::now();
        if !self.own_writes.is_crowded(tables, now) {
            return self.own_writes.note(tables, now);
        }
        let poll_of_others = async {
            while let (polled, false) = (self.polled.notified(), self.has_seen(now)) {
                polled.await;
            }
        };
        if !wait_for_others.is_zero() {
            (now + wait_for_others).limit(poll_of_others).await;
        }
        if !self.catch_up(now, now).await {
            self.own_writes.note(tables, now);
        }
    }

    /// The same for any table, and never with a wait.
    pub fn note_own_write(&self) {
        self.own_writes.note(TableSet::ALL, Moment::now());
    }

    pub fn seen(&self) -> Moment {
        self.seen.get()
    }

    /// The age of the last good poll, or of the process if there was none.
    pub fn lag(&self) -> Duration {
        self.seen().max(Moment(0)).elapsed()
    }

    pub fn epoch(&self) -> Option<Arc<Epoch>> {
        self.epoch.load_full()
    }

    /// Has each poll that begins from now on make these checks.
    pub async fn register(&self, checks: Vec<Weak<SchemaCheck>>) {
        // If the actor has died they are never made, and so never hold.
        let _ = self.actor.send(Command::Check(checks)).await;
    }

    /// Returns after a schema check has broken, or an epoch has ended.
    pub async fn plans_outdated(&self) {
        self.plans_outdated.notified().await;
    }

    /// A query ran on another server than that of `epoch`. One of the two is out of date.
    pub fn report_other_server(&self, epoch: &Arc<Epoch>) {
        epoch.distrust();
        let _ = self.actor.try_send(Command::Reconnect(epoch.clone()));
    }

    /// A moment on the clock that all instances share, erring towards the past.
    pub fn to_server_time(&self, moment: Moment) -> i64 {
        moment.0.saturating_add(self.clock_offset[0].load(SeqCst))
    }

    /// The reverse of [`Self::to_server_time`], also erring towards the past.
    pub fn to_moment(&self, server_time: i64) -> Moment {
        Moment(server_time.saturating_sub(self.clock_offset[1].load(SeqCst)))
    }

    pub fn is_alive(&self) -> bool {
        self.actor.connected()
    }
}

/// Asks for a poll when it is dropped, and so also if its worker stops.
struct Asking(Arc<Feed>);

impl Drop for Asking {
    fn drop(&mut self) {
        self.0.askers.store(0, SeqCst);
        if !self.0.wanted.swap(true, SeqCst) {
            self.0.actor.do_send(Command::Poll);
        }
    }
}
