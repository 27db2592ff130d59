//! What the `ChangeFeed` actor publishes, and the one wait that requests make on it.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use actix::{Actor, Addr};
use arc_swap::ArcSwapOption;
use tokio::sync::Notify;

use super::actor::{ChangeFeed, PollNow, Reconnect, Register};
use super::{Era, SchemaWatch};
use crate::clock::{AtomicMoment, Moment};
use crate::metrics::Metrics;
use crate::postgres::{Connector, Database};

/// Requests wait this long for a poll. After that the feed is late, and they go to Postgres.
const PATIENCE: Duration = Duration::from_millis(250);

pub(super) struct Published {
    pub era: ArcSwapOption<Era>,
    /// When the last applied poll began: every earlier commit is in the marks.
    pub seen: AtomicMoment,
    /// When the poll in flight began, or `LATEST` between polls.
    pub polling_since: AtomicMoment,
    pub failing: AtomicBool,
    /// Whether the actor has been asked for a poll that it has not begun.
    pub wanted: AtomicBool,
    /// Postgres's clock minus ours lies between these two.
    pub clock_offset: [AtomicI64; 2],
    pub polled: Notify,
    pub schema_changed: Notify,
}

pub struct Feed {
    published: Arc<Published>,
    /// The end of the last write whose own poll failed.
    must_see: AtomicMoment,
    actor: Addr<ChangeFeed>,
}

impl Feed {
    /// Starts the actor on the current actix system.
    pub fn start(connector: Arc<Connector>, database: Arc<Database>, metrics: Arc<Metrics>) -> Self {
        let published = Arc::new(Published {
            era: ArcSwapOption::empty(),
            seen: AtomicMoment::new(Moment::EARLIEST),
            polling_since: AtomicMoment::new(Moment::LATEST),
            failing: AtomicBool::new(false),
            wanted: AtomicBool::new(false),
            clock_offset: Default::default(),
            polled: Notify::new(),
            schema_changed: Notify::new(),
        });
        let actor = ChangeFeed::new(connector, database, published.clone(), metrics).start();
        Self { published, must_see: AtomicMoment::new(Moment::EARLIEST), actor }
    }

    /// Whether the marks hold every commit before `moment`, and every write of this instance.
    pub fn has_seen(&self, moment: Moment) -> bool {
        self.seen() >= moment.max(self.must_see.get())
    }

    /// Waits until [`Self::has_seen`]. All who wait share one poll. False if the feed is late.
    pub async fn catch_up(&self, moment: Moment) -> bool {
        self.has_seen(moment) || self.catch_up_within(moment, PATIENCE).await
    }

    pub async fn catch_up_within(&self, moment: Moment, patience: Duration) -> bool {
        let feed = &self.published;
        let moment = moment.max(self.must_see.get());
        let deadline = Moment::now().min(feed.polling_since.get()) + patience;
        let wait = async {
            // The requests that arrived together ask together, and so need only one poll.
            tokio::task::yield_now().await;
            loop {
                let polled = feed.polled.notified();
                let in_flight = feed.polling_since.get();
                if self.seen() >= moment {
                    return true;
                } else if feed.failing.load(SeqCst) {
                    return false;
                }
                if !(moment..Moment::LATEST).contains(&in_flight) && !feed.wanted.swap(true, SeqCst) {
                    self.actor.do_send(PollNow);
                }
                polled.await;
            }
        };
        deadline.limit(wait).await.unwrap_or(false)
    }

    /// Makes a commit that has just finished show in every later read on this instance. For up to
    /// `leisure` it only waits for a poll that someone else causes.
    pub async fn see_own_write(&self, leisure: Duration) {
        let now = Moment::now();
        let poll_of_others = async {
            while let (polled, false) = (self.published.polled.notified(), self.has_seen(now)) {
                polled.await;
            }
        };
        if !leisure.is_zero() {
            (now + leisure).limit(poll_of_others).await;
        }
        if !self.catch_up(now).await {
            self.must_see.advance(now);
        }
    }

    pub fn seen(&self) -> Moment {
        self.published.seen.get()
    }

    /// The age of the last good poll, or of the process if there was none.
    pub fn lag(&self) -> Duration {
        self.seen().max(Moment(0)).elapsed()
    }

    pub fn era(&self) -> Option<Arc<Era>> {
        self.published.era.load_full()
    }

    /// Has each poll that begins from now on check these watches.
    pub async fn register(&self, watches: Vec<Weak<SchemaWatch>>) {
        // If the actor has died they stay unchecked, and so never hold.
        let _ = self.actor.send(Register(watches)).await;
    }

    /// Returns after some watch has broken.
    pub async fn schema_changed(&self) {
        self.published.schema_changed.notified().await;
    }

    /// A query ran on another server than the feed of `era` is on. One of them is out of date.
    pub fn disown(&self, era: &Arc<Era>) {
        era.distrust();
        let _ = self.actor.try_send(Reconnect(era.clone()));
    }

    /// A moment on the clock that all instances share, erring towards the past.
    pub fn to_server_time(&self, moment: Moment) -> i64 {
        moment.0.saturating_add(self.published.clock_offset[0].load(SeqCst))
    }

    /// The reverse of [`Self::to_server_time`], also erring towards the past.
    pub fn to_moment(&self, server_time: i64) -> Moment {
        Moment(server_time.saturating_sub(self.published.clock_offset[1].load(SeqCst)))
    }

    pub fn is_alive(&self) -> bool {
        self.actor.connected()
    }
}
