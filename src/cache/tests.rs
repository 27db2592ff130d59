//! The whole read path, with a source and a feed that are written here.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, AsyncContext, Context, Handler, System};
use futures_util::future::{LocalBoxFuture, join_all};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::*;
use crate::body::{Body, Encoding};
use crate::changes::{Change, Command, Dependency, Epoch, LogState, SchemaCheck, TableSet, Versions};
use crate::eventually;

const TABLE: i32 = 1;
const TAG: i64 = 7;

/// Answers every poll at once.
struct Polls(Arc<Feed>);

impl Actor for Polls {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(Duration::from_millis(1), |polls, _| polls.0.set_seen(Moment::now()));
    }
}

impl Handler<Command> for Polls {
    type Result = ();

    fn handle(&mut self, _: Command, _: &mut Context<Self>) {}
}

/// Each load gives the number of loads before it, when the test lets it end.
#[derive(Default)]
struct Counting {
    endings: RefCell<Vec<Option<oneshot::Sender<ErrorKind>>>>,
    has_no_room: Cell<bool>,
    reuse: Cell<Reuse>,
}

impl Source for Counting {
    fn load<'a>(&'a self, load: Load<'a>) -> LocalBoxFuture<'a, Result<Loaded, SourceError>> {
        Box::pin(async move {
            eventually(|| self.has_room()).await;
            (load.starting)();
            let ((ending, ended), number) = (oneshot::channel(), self.endings.borrow().len());
            self.endings.borrow_mut().push(Some(ending));
            if let Ok(kind) = ended.await {
                return Err(kind.into());
            }
            let body = Body::ready(Some(number.to_string().into()), load.encoding).await;
            let dependencies = [Dependency { table: TABLE, mask: 1, tags: Some([TAG].into()) }].into();
            Ok(Loaded {
                body,
                basis: Basis { dependencies, checks: Vec::new(), reuse: self.reuse.get() },
                cost: Duration::ZERO,
            })
        })
    }

    fn has_room(&self) -> bool {
        !self.has_no_room.get()
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs(20)
    }
}

type Reading = JoinHandle<Result<(String, Outcome), ErrorKind>>;

struct Stage {
    cache: Rc<Cache>,
    rules: Arc<Rules>,
    source: Rc<Counting>,
}

fn on_stage(is_logged: bool, story: impl AsyncFnOnce(Stage)) {
    System::new().block_on(async {
        let (context, metrics, mut settings) =
            (Context::<Polls>::new(), Arc::new(Metrics::new()), Settings::new(""));
        settings.audit_interval_ms = 0;
        let feed = Arc::new(Feed::new(context.address().recipient()));
        feed.set_seen(Moment::now());
        context.run(Polls(feed.clone()));
        let schema = Arc::new(SchemaCheck::new(Default::default(), Versions::default()));
        schema.check(&Versions::default());
        let epoch = Arc::new(Epoch::new(String::new(), None, LogState::Live));
        let rules = Arc::new(Rules {
            name: String::new(),
            keys: KeySpace::new(&()),
            schema,
            epoch,
            floor: 0,
            tables: Some([Dependency { table: TABLE, mask: 1, tags: None }].into()),
            reaches: TableSet::ALL,
            unshared: Default::default(),
            longest_life: None,
            is_life_final: false,
            misses: Misses::new(&metrics, ""),
            is_logged,
            bound: Duration::from_secs(60),
            is_timed: false,
            stale_if_error: Duration::ZERO,
            leeway: Default::default(),
            trust: Trust::after(None),
        });
        let redis = Arc::new(Redis::start(&settings, Arc::default(), &metrics).unwrap());
        story(Stage {
            cache: Rc::new(Cache::new(&settings, feed, redis, Arc::default(), metrics)),
            rules,
            source: Rc::default(),
        })
        .await;
    });
}

impl Stage {
    fn request(&self) -> Request {
        let key = self.rules.keys.key(None, [].into_iter());
        Request { key, arrived: Moment::now(), must_confirm: false, encoding: Encoding::Identity }
    }

    /// Returns when they all wait.
    async fn read(&self, count: usize) -> Vec<Reading> {
        let read = |_| {
            let (cache, rules, source, request) =
                (self.cache.clone(), self.rules.clone(), self.source.clone(), self.request());
            actix::spawn(async move {
                let (entry, outcome) =
                    cache.read(&rules, &request, source).await.map_err(|error| error.kind)?;
                Ok((String::from_utf8_lossy(&entry.body.as_ref().unwrap().plain()).into(), outcome))
            })
        };
        let readings = (0..count).map(read).collect();
        actix::spawn(async {}).await.unwrap();
        readings
    }

    async fn started(&self, loads: usize) {
        eventually(|| self.loads() >= loads).await;
    }

    async fn end(&self, load: usize, error: Option<ErrorKind>) {
        self.started(load + 1).await;
        let ending = self.source.endings.borrow_mut()[load].take().unwrap();
        error.map(|error| ending.send(error));
    }

    fn loads(&self) -> usize {
        self.source.endings.borrow().len()
    }

    fn commit(&self, tag: i64) {
        let epoch = &self.rules.epoch;
        epoch.apply(epoch.position() + 1, 0, [Change { table: TABLE, mask: 1, tag: Some(tag) }].into_iter());
    }
}

async fn assert_all(readings: Vec<Reading>, expected: Result<(&str, Outcome), ErrorKind>) {
    for answer in join_all(readings).await {
        assert_eq!(answer.unwrap(), expected.map(|(body, outcome)| (body.to_owned(), outcome)));
    }
}

#[test]
fn a_crowd_shares_one_load_which_is_then_a_hit_until_it_changes() {
    on_stage(true, async |stage| {
        let crowd = stage.read(20).await;
        stage.end(0, None).await;
        assert_all(crowd, Ok(("0", Outcome::Miss))).await;
        let is_hit = || stage.cache.hit(&stage.rules, &stage.request(), || unreachable!()).is_some();
        stage.commit(TAG + 1);
        assert!(is_hit());
        stage.commit(TAG);
        assert!(!is_hit() && stage.loads() == 1);
    });
}

#[test]
fn with_no_trigger_those_who_come_during_a_load_share_the_next_and_nothing_is_kept() {
    on_stage(false, async |stage| {
        let first = stage.read(1).await;
        stage.started(1).await;
        let later = stage.read(20).await;
        for (load, readings) in [first, later].into_iter().enumerate() {
            stage.end(load, None).await;
            assert_all(readings, Ok((&load.to_string(), Outcome::Bypass(Bypass::Unwatched)))).await;
        }
        assert_eq!((stage.loads(), stage.cache.tiers.memory.size().0), (2, 0));
    });
}

#[test]
fn a_load_that_waits_for_admission_serves_all_who_come_meanwhile() {
    on_stage(false, async |stage| {
        stage.source.has_no_room.set(true);
        let mut readings = stage.read(1).await;
        readings.extend(stage.read(5).await);
        stage.source.has_no_room.set(false);
        stage.end(0, None).await;
        assert_all(readings, Ok(("0", Outcome::Bypass(Bypass::Unwatched)))).await;
    });
}

#[test]
fn a_request_does_not_wait_out_a_load_that_may_be_too_old() {
    on_stage(true, async |stage| {
        let _first = stage.read(1).await;
        stage.started(1).await;
        stage.commit(TAG);
        let later = stage.read(20).await;
        stage.end(1, None).await;
        assert_all(later, Ok(("1", Outcome::Miss))).await;
        assert_eq!(stage.loads(), 2);
    });
}

#[test]
fn an_older_load_serves_if_only_other_rows_changed_even_once_the_next_has_begun() {
    on_stage(true, async |stage| {
        let _first = stage.read(1).await;
        stage.started(1).await;
        stage.commit(TAG + 1);
        let later = stage.read(3).await;
        stage.started(2).await;
        stage.end(0, None).await;
        assert_all(later, Ok(("0", Outcome::Miss))).await;
    });
}

#[test]
fn the_timeout_of_an_earlier_request_is_not_that_of_a_later_one() {
    on_stage(true, async |stage| {
        let first = stage.read(1).await;
        stage.started(1).await;
        let well_after = Moment::now() + Duration::from_millis(60);
        eventually(|| Moment::now() > well_after).await;
        let later = stage.read(1).await;
        stage.end(0, Some(ErrorKind::Timeout)).await;
        assert_all(first, Err(ErrorKind::Timeout)).await;
        stage.end(1, None).await;
        assert_all(later, Ok(("1", Outcome::Miss))).await;
    });
}

#[test]
fn an_error_is_shared_by_those_who_wait_and_not_kept() {
    on_stage(true, async |stage| {
        for (load, error) in
            [ErrorKind::Failed, ErrorKind::Overloaded, ErrorKind::Unreachable].into_iter().enumerate()
        {
            let crowd = stage.read(5).await;
            stage.end(load, Some(error)).await;
            assert_all(crowd, Err(error)).await;
        }
        assert_eq!(stage.loads(), 3);
    });
}
