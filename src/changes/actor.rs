//! The `ChangeFeed` actor: it polls Postgres, raises the marks, and makes the schema checks.

use std::mem;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, SpawnHandle, WrapFuture};
use tracing::{info, warn};

use super::epoch::Epoch;
use super::feed::{Command, Feed, PATIENCE};
use super::poll::{Cursor, Poll, Poller};
use super::schema::{ObjectLists, Objects, SchemaCheck, Versions};
use crate::activity::Activity;
use crate::clock::Moment;
use crate::metrics::Metrics;
use crate::postgres::{Connector, Database, Failure};

/// A poll should end before the last one is older than the default bound, so that no hit waits. So the
/// interval shrinks from the longest by two round trips.
const LONGEST_INTERVAL: Duration = Duration::from_millis(80);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
/// Hosts bill for statements. The first request afterwards waits for a poll of its own.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);
/// While requests wait for a server that is restarting. They would flood it if they found it back first.
const PAUSE_WHILE_WANTED: Duration = Duration::from_millis(20);
/// It doubles with each timeout in a row, because catching up after a long pause can be slow.
const FIRST_DEADLINE: Duration = Duration::from_secs(1);
const LAST_DEADLINE: Duration = Duration::from_secs(16);
const LONGEST_ROUND_TRIP: Duration = Duration::from_millis(500);
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

/// Starts the actor on the current actix system.
pub fn start_feed(
    connector: Arc<Connector>,
    database: Arc<Database>,
    activity: Arc<Activity>,
    metrics: Arc<Metrics>,
) -> Arc<Feed> {
    let context = Context::<ChangeFeed>::new();
    let feed = Arc::new(Feed::new(context.address().recipient()));
    context.run(ChangeFeed {
        connector,
        database,
        feed: feed.clone(),
        activity,
        metrics,
        poller: None,
        cursor: Cursor::default(),
        deadline: FIRST_DEADLINE,
        timer: SpawnHandle::default(),
        failed_at: None,
        round_trips: [Duration::ZERO; 3],
        must_reconnect: false,
        next_reconnect: Moment::EARLIEST,
        checks: Vec::new(),
        new_checks: Vec::new(),
        objects: Rc::default(),
        versions: None,
        sessions: Versions::default(),
    });
    feed
}

struct ChangeFeed {
    connector: Arc<Connector>,
    database: Arc<Database>,
    feed: Arc<Feed>,
    activity: Arc<Activity>,
    metrics: Arc<Metrics>,
    /// Absent while a poll has it, and after a failure.
    poller: Option<Box<Poller>>,
    cursor: Cursor,
    deadline: Duration,
    /// Starts the next poll.
    timer: SpawnHandle,
    /// When the last poll failed, if it did.
    failed_at: Option<Moment>,
    /// Those of the last polls.
    round_trips: [Duration; 3],
    must_reconnect: bool,
    next_reconnect: Moment,
    checks: Vec<Weak<SchemaCheck>>,
    /// They join the others when a poll begins, so that the poll reads their objects.
    new_checks: Vec<Weak<SchemaCheck>>,
    objects: Rc<ObjectLists>,
    /// What `checks` were last made against.
    versions: Option<Versions>,
    /// The versions of what open connections do not follow.
    sessions: Versions,
}

impl Actor for ChangeFeed {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        self.poll(context);
    }
}

impl ChangeFeed {
    /// Between polls, starts the next one now or sets the timer for it.
    fn schedule(&mut self, context: &mut Context<Self>) {
        let due = match (self.failed_at, self.feed.wanted.load(SeqCst)) {
            (None, true) => Moment::EARLIEST,
            (None, false) if self.activity.is_idle() => self.feed.seen() + IDLE_INTERVAL,
            (None, false) => {
                self.feed.seen()
                    + LONGEST_INTERVAL.saturating_sub(self.round_trips[0] * 2).max(SHORTEST_INTERVAL)
            }
            (Some(at), true) if self.feed.failed_until.get() != Moment::LATEST => at + PAUSE_WHILE_WANTED,
            (Some(at), _) => at + PAUSE_AFTER_FAILURE,
        };
        context.cancel_future(self.timer);
        match due.since(Moment::now()) {
            Duration::ZERO => self.poll(context),
            pause => self.timer = context.run_later(pause, Self::poll),
        }
    }

    fn poll(&mut self, context: &mut Context<Self>) {
        self.feed.wanted.store(false, SeqCst);
        let began = Moment::now();
        self.feed.polling_since.set(began);
        self.metrics.feed_polls.inc();
        self.admit_checks();

        let poller = self.poller.take().filter(|_| !mem::take(&mut self.must_reconnect));
        let (connector, since, objects) = (self.connector.clone(), self.cursor.clone(), self.objects.clone());
        let deadline = self.deadline;
        let poll = async move {
            let mut poller = match poller {
                Some(poller) => poller,
                None => {
                    let connecting = Box::pin(Poller::connect(connector.clone()));
                    let connected = (began + connector.deadline() + FIRST_DEADLINE).limit(connecting).await;
                    Box::new(connected.ok_or(Failure::Unavailable("connecting timed out".into()))??)
                }
            };
            let sent = Moment::now();
            let poll = (sent + deadline).limit(poller.poll(&since, &objects)).await;
            Ok((poll.ok_or(Failure::Timeout)??, sent, poller))
        };
        context.spawn(poll.into_actor(self).map(move |outcome, actor, context| {
            match outcome {
                Ok((poll, sent, poller)) => {
                    actor.poller = Some(poller);
                    actor.apply(poll, sent);
                }
                Err(failure) => actor.fail(&failure, began),
            }
            actor.feed.polling_since.set(Moment::LATEST);
            actor.schedule(context);
            actor.feed.polled.notify_waiters();
        }));
    }

    fn admit_checks(&mut self) {
        if self.new_checks.is_empty() {
            return;
        }
        self.checks.append(&mut self.new_checks);
        self.checks.retain(|check| check.strong_count() > 0);
        let mut objects = Objects::default();
        self.checks.iter().filter_map(Weak::upgrade).for_each(|check| objects.extend(&check.objects));
        self.objects = objects.to_lists().into();
        self.versions = None;
    }

    /// `seen` moves last: whoever reads it then finds the marks and the checks up to date.
    fn apply(&mut self, poll: Poll, sent: Moment) {
        let Poll { cursor, log, server_time, position, horizon, changes, versions, .. } = poll;
        self.feed.clock_offset[0].store(server_time - Moment::now().0, SeqCst);
        self.feed.clock_offset[1].store(server_time - sent.0, SeqCst);
        self.round_trips = [sent.elapsed(), self.round_trips[0], self.round_trips[1]];
        let quickest = self.round_trips.into_iter().min().unwrap_or_default();
        // A slower poll is late however usual that is, since a direct query may well be quicker.
        let is_bearable = quickest < LONGEST_ROUND_TRIP.min(self.database.timeout / 10);
        self.feed.round_trip.store(if is_bearable { quickest.as_micros() as u64 } else { 0 }, SeqCst);

        // Before a new epoch begins, since a check that holds then holds for that epoch too.
        if let Some(versions) = versions.filter(|versions| Some(versions) != self.versions.as_ref()) {
            self.check_schemas(versions);
        }
        let is_current = |epoch: &Arc<Epoch>| {
            epoch.server == cursor.server && epoch.id == cursor.epoch && epoch.log == log
        };
        let known = self.feed.epoch().filter(is_current);
        let epoch = known
            .clone()
            .unwrap_or_else(|| Arc::new(Epoch::new(cursor.server.clone(), cursor.epoch.clone(), log)));
        epoch.apply(position, horizon, changes.into_iter());
        if known.is_none() {
            info!(epoch = epoch.id, log = ?epoch.log, "following the database's changes");
            self.feed.begin_epoch(epoch);
        }

        (self.cursor, self.deadline) = (cursor, FIRST_DEADLINE);
        self.feed.failed_until.set(Moment::EARLIEST);
        self.feed.set_seen(sent);
        if self.failed_at.take().is_some() {
            *self.feed.failure.lock() = None;
            info!("the change feed is working again");
        }
    }

    fn check_schemas(&mut self, versions: Versions) {
        self.checks.retain(|check| check.upgrade().is_some_and(|check| check.check(&versions)));
        // New defaults for a role or a database reach only new connections. And a function's kept plan
        // goes on using the policies of a role that its owner has lost.
        if self.sessions.follow_sessions(&versions, &self.objects.roles) {
            self.reconnect();
        }
        self.versions = Some(versions);
        self.feed.plans_outdated.notify_one();
    }

    fn reconnect(&mut self) {
        self.must_reconnect = true;
        self.sessions = Versions::default();
        self.database.retire_connections();
    }

    fn fail(&mut self, failure: &Failure, began: Moment) {
        self.metrics.feed_errors.inc();
        *self.feed.failure.lock() = Some(failure.to_string());
        // Requests wait for another try only if it is quick, and the cause may pass by itself.
        let is_worth_waiting = matches!(failure, Failure::Unavailable(_)) && began.elapsed() < PATIENCE;
        self.feed.failed_until.set(if is_worth_waiting { began } else { Moment::LATEST });
        if matches!(failure, Failure::Timeout) {
            self.deadline = (self.deadline * 2).min(LAST_DEADLINE);
        }
        if self.failed_at.replace(Moment::now()).is_none() {
            warn!(error = %failure, "the change feed failed; cached routes go to Postgres until it works again");
            // What took this connection may have taken the pool's too, and left them looking open.
            self.database.retire_connections();
        }
    }
}

impl Handler<Command> for ChangeFeed {
    type Result = ();

    fn handle(&mut self, command: Command, context: &mut Context<Self>) {
        match command {
            Command::Poll if self.feed.polling_since.get() == Moment::LATEST => self.schedule(context),
            Command::Check(checks) => self.new_checks.extend(checks),
            Command::Reconnect(epoch)
                if epoch.ended_at().is_none() && Moment::now() >= self.next_reconnect =>
            {
                warn!("a query and the change feed reached different servers; connecting again");
                self.next_reconnect = Moment::now() + RECONNECT_PAUSE;
                self.reconnect();
            }
            Command::Poll | Command::Reconnect(_) => {}
        }
    }
}

/// Also runs after a panic. `seen` stops, so no entry passes for fresh; this only ends the waiting.
impl Drop for ChangeFeed {
    fn drop(&mut self) {
        self.feed.failed_until.set(Moment::LATEST);
        self.feed.polled.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use actix::{Arbiter, System};

    use super::*;

    #[test]
    fn a_dead_actor_vouches_for_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let server = crate::local::Postgres::start(folder.path(), &[]).unwrap();
        System::new().block_on(async {
            let metrics = Arc::new(Metrics::new());
            let database =
                Arc::new(Database::new(&crate::Settings::new(server.url()), false, metrics.clone()).unwrap());
            let (arbiter, (sender, started)) = (Arbiter::new(), tokio::sync::oneshot::channel());
            arbiter.spawn_fn(|| {
                drop(sender.send(start_feed(database.connector.clone(), database, Arc::default(), metrics)))
            });
            let feed = started.await.unwrap();
            assert!(feed.catch_up_within(Moment::now(), Moment::now(), Duration::from_secs(10)).await);

            arbiter.stop();
            crate::eventually(|| !feed.is_alive()).await;
            assert!(!feed.catch_up(Moment::now(), Moment::now()).await);
        });
    }
}
