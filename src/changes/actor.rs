//! The `ChangeFeed` actor: it polls Postgres, raises the marks, and checks the schema watches.

use std::collections::BTreeSet;
use std::mem;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, Message, WrapFuture};
use tokio_postgres::types::Oid;
use tracing::{info, warn};

use super::feed::Published;
use super::poll::{Cursor, Poll, Poller};
use super::{Era, SchemaWatch, Versions};
use crate::clock::Moment;
use crate::metrics::Metrics;
use crate::postgres::{Connector, Database, Failure};

/// Half of the default bound, so that a hit normally finds a recent enough poll.
const INTERVAL: Duration = Duration::from_millis(50);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);
/// It doubles with each timeout in a row, because catching up after a long pause can be slow.
const FIRST_DEADLINE: Duration = Duration::from_secs(1);
const LAST_DEADLINE: Duration = Duration::from_secs(16);
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

#[derive(Message)]
#[rtype(result = "()")]
pub struct PollNow;

#[derive(Message)]
#[rtype(result = "()")]
pub struct Register(pub Vec<Weak<SchemaWatch>>);

#[derive(Message)]
#[rtype(result = "()")]
pub struct Reconnect(pub Arc<Era>);

pub struct ChangeFeed {
    connector: Arc<Connector>,
    database: Arc<Database>,
    published: Arc<Published>,
    metrics: Arc<Metrics>,
    /// Absent while a poll has it, and after a failure.
    poller: Option<Box<Poller>>,
    cursor: Cursor,
    deadline: Duration,
    next_poll: Moment,
    must_reconnect: bool,
    next_reconnect: Moment,
    watches: Vec<Weak<SchemaWatch>>,
    /// They join the others when a poll begins, so that the poll reads their objects.
    new_watches: Vec<Weak<SchemaWatch>>,
    objects: Rc<[Oid]>,
    /// What `watches` were last checked against.
    versions: Option<Versions>,
    environment: Option<i64>,
}

impl Actor for ChangeFeed {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        self.tick(context);
    }
}

impl ChangeFeed {
    pub(super) fn new(
        connector: Arc<Connector>,
        database: Arc<Database>,
        published: Arc<Published>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            connector,
            database,
            published,
            metrics,
            poller: None,
            cursor: Cursor::default(),
            deadline: FIRST_DEADLINE,
            next_poll: Moment::EARLIEST,
            must_reconnect: false,
            next_reconnect: Moment::EARLIEST,
            watches: Vec::new(),
            new_watches: Vec::new(),
            objects: Rc::new([]),
            versions: None,
            environment: None,
        }
    }

    fn tick(&mut self, context: &mut Context<Self>) {
        if Moment::now() >= self.next_poll {
            self.poll(context);
        }
        context.run_later(self.next_poll.since(Moment::now()).max(INTERVAL / 10), Self::tick);
    }

    fn poll(&mut self, context: &mut Context<Self>) {
        if self.published.polling_since.get() != Moment::LATEST {
            return;
        }
        self.published.wanted.store(false, SeqCst);
        let began = Moment::now();
        self.published.polling_since.set(began);
        self.next_poll = began + INTERVAL;
        self.metrics.feed_polls.inc();
        self.admit_watches();

        let poller = self.poller.take().filter(|_| !mem::take(&mut self.must_reconnect));
        let (connector, since, objects) = (self.connector.clone(), self.cursor.clone(), self.objects.clone());
        let (unchecked, deadline) = (self.versions.is_none(), self.deadline);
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
            let poll = (sent + deadline).limit(poller.poll(&since, &objects, unchecked)).await;
            Ok((poll.ok_or(Failure::Timeout)??, sent, poller))
        };
        context.spawn(poll.into_actor(self).map(|outcome, actor, context| {
            match outcome {
                Ok((poll, sent, poller)) => {
                    actor.poller = Some(poller);
                    actor.apply(poll, sent);
                }
                Err(failure) => actor.fail(&failure),
            }
            actor.published.polling_since.set(Moment::LATEST);
            if actor.published.wanted.load(SeqCst) && actor.poller.is_some() {
                actor.poll(context);
            }
            actor.published.polled.notify_waiters();
        }));
    }

    fn admit_watches(&mut self) {
        if self.new_watches.is_empty() {
            return;
        }
        self.watches.append(&mut self.new_watches);
        self.watches.retain(|watch| watch.strong_count() > 0);
        let mut objects = BTreeSet::new();
        self.watches.iter().filter_map(Weak::upgrade).for_each(|watch| objects.extend(watch.objects()));
        self.objects = objects.into_iter().collect();
        self.versions = None;
    }

    /// `seen` moves last: whoever reads it then finds the marks and the watches up to date.
    fn apply(&mut self, poll: Poll, sent: Moment) {
        let Poll { cursor, log, server_time, position, horizon, changes, versions } = poll;
        let is_current =
            |era: &Arc<Era>| era.origin == cursor.origin && era.epoch == cursor.epoch && era.log == log;
        let known = self.published.era.load_full().filter(is_current);
        let era = known
            .clone()
            .unwrap_or_else(|| Arc::new(Era::new(cursor.origin.clone(), cursor.epoch.clone(), log)));
        era.apply(position, horizon, changes.into_iter());
        self.published.clock_offset[0].store(server_time - Moment::now().0, SeqCst);
        self.published.clock_offset[1].store(server_time - sent.0, SeqCst);
        if known.is_none() {
            info!(epoch = era.epoch, log = ?era.log, "following the database's changes");
            self.published.era.store(Some(era.clone()));
        }

        let checked = self.versions.take();
        let versions = versions.or_else(|| checked.clone()).unwrap_or_default();
        if known.is_none() || checked.as_ref() != Some(&versions) {
            self.check_watches(&era, &versions);
        }
        self.versions = Some(versions);
        self.cursor = cursor;
        self.deadline = FIRST_DEADLINE;
        self.published.seen.set(sent);
        if self.published.failing.swap(false, SeqCst) {
            info!("the change feed is working again");
        }
    }

    fn check_watches(&mut self, era: &Arc<Era>, versions: &Versions) {
        self.watches.retain(|watch| watch.upgrade().is_some_and(|watch| watch.check(era, versions)));
        // New defaults for a role or a database reach only new connections.
        if mem::replace(&mut self.environment, versions.environment())
            .is_some_and(|old| Some(old) != self.environment)
        {
            self.reconnect();
        }
        self.published.schema_changed.notify_one();
    }

    fn reconnect(&mut self) {
        self.must_reconnect = true;
        self.environment = None;
        self.database.retire_connections();
    }

    fn fail(&mut self, failure: &Failure) {
        self.metrics.feed_errors.inc();
        self.next_poll = Moment::now() + PAUSE_AFTER_FAILURE;
        if matches!(failure, Failure::Timeout) {
            self.deadline = (self.deadline * 2).min(LAST_DEADLINE);
        }
        if !self.published.failing.swap(true, SeqCst) {
            warn!(error = %failure, "the change feed failed; cached routes go to Postgres until it works again");
            // What took this connection may have taken the pool's too, and left them looking open.
            self.database.retire_connections();
        }
    }
}

impl Handler<PollNow> for ChangeFeed {
    type Result = ();

    fn handle(&mut self, _: PollNow, context: &mut Context<Self>) {
        if self.published.wanted.load(SeqCst) {
            self.poll(context);
        }
    }
}

impl Handler<Register> for ChangeFeed {
    type Result = ();

    fn handle(&mut self, Register(watches): Register, _: &mut Context<Self>) {
        self.new_watches.extend(watches);
    }
}

impl Handler<Reconnect> for ChangeFeed {
    type Result = ();

    fn handle(&mut self, Reconnect(era): Reconnect, _: &mut Context<Self>) {
        let is_current = self.published.era.load().as_ref().is_some_and(|current| Arc::ptr_eq(current, &era));
        if is_current && Moment::now() >= self.next_reconnect {
            warn!("a query and the change feed reached different servers; connecting again");
            self.next_reconnect = Moment::now() + RECONNECT_PAUSE;
            self.reconnect();
        }
    }
}

/// Also runs after a panic. `seen` stops, so no entry passes for fresh; this only ends the waiting.
impl Drop for ChangeFeed {
    fn drop(&mut self) {
        self.published.failing.store(true, SeqCst);
        self.published.polled.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use actix::{Arbiter, System};

    use super::*;
    use crate::changes::Feed;

    #[test]
    fn a_dead_actor_vouches_for_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let server = crate::local::Postgres::start(folder.path(), &[]).unwrap();
        System::new().block_on(async {
            let metrics = Arc::new(Metrics::new());
            let database =
                Arc::new(Database::new(&crate::Settings::new(server.url()), metrics.clone()).unwrap());
            let (arbiter, (sender, started)) = (Arbiter::new(), tokio::sync::oneshot::channel());
            arbiter
                .spawn_fn(|| drop(sender.send(Feed::start(database.connector.clone(), database, metrics))));
            let feed = started.await.unwrap();
            assert!(feed.catch_up_within(Moment::now(), Duration::from_secs(10)).await);

            arbiter.stop();
            crate::eventually(|| !feed.is_alive()).await;
            assert!(!feed.catch_up(Moment::now()).await);
        });
    }
}
