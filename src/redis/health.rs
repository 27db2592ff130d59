//! The `CacheHealth` actor: it owns the connections, probes each server, and runs its breaker.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};
use deadpool_redis::Pool;
use redis::aio::MultiplexedConnection;
use tracing::{info, warn};

use super::breaker::{Breaker, State};
use super::discovery::{Discovery, Layout};
use super::fault::Fault;
use super::link::{Link, Report};
use super::probe::{probe, probe_key};
use super::url::{Address, Mode, Target};
use super::{ALL_SLOTS, Published, ShardStatus};
use crate::activity::Activity;
use crate::clock::Moment;
use crate::metrics::Metrics;

const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// After a failure that has not opened the breaker, the next probe comes sooner.
const DOUBT_INTERVAL: Duration = Duration::from_millis(25);
/// While nobody uses Redis, connecting may take longer than a call: DNS, TCP, TLS and AUTH.
const CONNECT_PATIENCE: u32 = 5;
const DISCOVERY_INTERVAL: Duration = Duration::from_millis(250);
/// For both, while no request comes and all is well. Hosts bill for commands.
const IDLE_INTERVAL: Duration = Duration::from_secs(2);
const MAILBOX: usize = 64;

/// One primary. A single server and a sentinel's master are a shard that has every slot.
struct Shard {
    slots: Vec<RangeInclusive<u16>>,
    probe_key: String,
    pool: Pool,
    /// What `pool` was made with.
    verifies_first_host: bool,
    breaker: Breaker,
    connection: Option<MultiplexedConnection>,
    link: Option<Arc<Link>>,
    /// When it last became usable, or stopped being so.
    since: Moment,
    last_error: Option<(String, Moment)>,
    /// Tells its probes from those of an earlier shard at the same address.
    added: Moment,
}

pub struct CacheHealth {
    discovery: Rc<Discovery>,
    began: Moment,
    shards: BTreeMap<Address, Shard>,
    timeout: Duration,
    published: Arc<Published>,
    activity: Arc<Activity>,
    metrics: Arc<Metrics>,
}

impl Actor for CacheHealth {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.set_mailbox_capacity(MAILBOX);
        self.discover(context);
    }
}

impl CacheHealth {
    pub(super) fn new(
        target: Target,
        timeout: Duration,
        published: Arc<Published>,
        activity: Arc<Activity>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let discovery = Rc::new(Discovery::new(target));
        Self {
            discovery,
            began: Moment::now(),
            shards: BTreeMap::new(),
            timeout,
            published,
            activity,
            metrics,
        }
    }

    fn discover(&mut self, context: &mut Context<Self>) {
        let discovery = self.discovery.clone();
        let layout = async move { discovery.layout().await };
        context.spawn(layout.into_actor(self).map(|layout, actor, context| {
            match layout {
                Ok(layout) => actor.adopt(layout, context),
                // The servers that are known stay in use: their own probes judge them.
                Err(fault) => {
                    fault.count(&actor.metrics);
                    if actor.published.discovery_error.lock().replace(fault.message.clone()).is_none() {
                        warn!(error = fault.message, "no sentinel or cluster node says where Redis is");
                    }
                }
            }
            actor.publish();
            if actor.discovery.target.mode != Mode::Single {
                Self::after(DISCOVERY_INTERVAL, Moment::now(), context, Self::discover);
            }
        }));
    }

    /// Does `next` after `pause`; or while all is idle and well, not before [`IDLE_INTERVAL`] after `last`.
    fn after(
        pause: Duration,
        last: Moment,
        context: &mut Context<Self>,
        next: impl FnOnce(&mut Self, &mut Context<Self>) + 'static,
    ) {
        context.run_later(pause, move |actor, context| {
            let is_well =
                actor.shards.values().all(|shard| shard.link.is_some() && shard.connection.is_some());
            if is_well && actor.activity.is_idle() && last.elapsed() < IDLE_INTERVAL {
                Self::after(PROBE_INTERVAL, last, context, next);
            } else {
                next(actor, context);
            }
        });
    }

    fn adopt(&mut self, layout: Layout, context: &mut Context<Self>) {
        *self.published.discovery_error.lock() = None;
        for (address, _) in self.shards.extract_if(.., |address, _| !layout.contains_key(address)) {
            let _ = self.metrics.shard_up.remove_label_values(&[address.to_string()]);
            info!(shard = %address, "this Redis server is no longer a primary");
        }
        for (address, slots) in layout {
            if let Some(shard) = self.shards.get_mut(&address) {
                if shard.slots != slots {
                    (shard.probe_key, shard.slots) = (probe_key(&slots), slots);
                }
                continue;
            }
            let (target, added) = (&self.discovery.target, Moment::now());
            let shard = Shard {
                probe_key: probe_key(&slots),
                slots,
                pool: target.pool(&address, &target.login),
                verifies_first_host: target.verifies_first_host.get(),
                breaker: Breaker::new(),
                connection: None,
                link: None,
                since: added,
                last_error: None,
                added,
            };
            self.shards.insert(address.clone(), shard);
            self.probe(address, added, context);
        }
    }

    /// Probes a shard again and again, until it is no longer in the layout.
    fn probe(&mut self, address: Address, added: Moment, context: &mut Context<Self>) {
        let Some(shard) = self.shards.get(&address).filter(|shard| shard.added == added) else { return };
        let patience = if shard.breaker.state() == State::Closed { 1 } else { CONNECT_PATIENCE };
        let (pool, connection, key) = (shard.pool.clone(), shard.connection.clone(), shard.probe_key.clone());
        let began = Moment::now();
        let outcome = probe(
            pool,
            connection,
            key,
            self.discovery.target.mode == Mode::Cluster,
            self.timeout * patience,
            self.timeout,
        );
        context.spawn(outcome.into_actor(self).map(move |outcome, actor, context| {
            let pause = actor.judge(&address, outcome, context).saturating_sub(began.elapsed());
            Self::after(pause, began, context, move |actor, context| actor.probe(address, added, context));
        }));
    }

    /// Returns the time from this probe to the next.
    fn judge(
        &mut self,
        address: &Address,
        outcome: Result<MultiplexedConnection, Fault>,
        context: &mut Context<Self>,
    ) -> Duration {
        let Some(shard) = self.shards.get_mut(address) else { return PROBE_INTERVAL };
        let change = match outcome {
            Ok(connection) => {
                if let (None, Some(link)) = (shard.connection.replace(connection.clone()), &shard.link) {
                    link.replace_connections(connection);
                }
                shard.breaker.probe_succeeded()
            }
            Err(fault) => {
                fault.count(&self.metrics);
                let target = &self.discovery.target;
                if target.mode != Mode::Single && fault.message.contains("certificate") {
                    self.discovery.expect_other_name(shard.verifies_first_host);
                    (shard.pool, shard.verifies_first_host) =
                        (target.pool(address, &target.login), target.verifies_first_host.get());
                }
                shard.connection = None;
                shard.last_error = Some((fault.to_string(), Moment::now()));
                shard.breaker.probe_failed()
            }
        };
        let in_doubt = shard.breaker.state() == State::Closed && shard.connection.is_none();
        if let Some(state) = change {
            self.transition(address, state, context);
        } else if shard.connection.is_none() {
            self.publish_status();
        }
        if in_doubt { DOUBT_INTERVAL } else { PROBE_INTERVAL }
    }

    fn transition(&mut self, address: &Address, state: State, context: &mut Context<Self>) {
        let shard = self.shards.get_mut(address).expect("only a known shard changes state");
        if shard.link.is_some() || state == State::Closed {
            shard.since = Moment::now();
        }
        if let Some(old) = &shard.link {
            old.is_retired.store(true, Relaxed);
        }
        shard.link = shard.connection.clone().filter(|_| state == State::Closed).map(|connection| {
            let actor = context.address().downgrade().recipient();
            Arc::new(Link::new(shard.pool.clone(), connection, self.timeout, actor, self.metrics.clone()))
        });
        if state == State::Open {
            shard.connection = None;
            let cause = shard.last_error.as_ref().map(|(text, _)| text);
            warn!(shard = %address, to = state.label(), cause, "cache breaker changed state");
        } else {
            info!(shard = %address, to = state.label(), "cache breaker changed state");
        }
        self.publish();
        self.metrics.breaker_transitions.with_label_values(&[state.label()]).inc();
    }

    fn publish(&self) {
        let mut links = Vec::new();
        for (address, shard) in &self.shards {
            links.extend(
                shard
                    .link
                    .iter()
                    .flat_map(|link| shard.slots.iter().map(|slots| (slots.clone(), link.clone()))),
            );
            self.metrics.shard_up.with_label_values(&[address.to_string()]).set(shard.link.is_some().into());
        }
        links.sort_by_key(|(slots, _)| *slots.start());
        self.published.links.store(Arc::new(links));
        self.publish_status();
        show_state(
            &self.metrics,
            self.shards.values().map(|shard| shard.breaker.state()).max().unwrap_or(State::Open),
        );
    }

    fn publish_status(&self) {
        let role = |slots: usize| match &self.discovery.target.mode {
            Mode::Single => "single server".into(),
            Mode::Sentinel { master } => format!("master of {master}, by Sentinel"),
            Mode::Cluster => format!("cluster primary, {slots} of {} slots", ALL_SLOTS.len()),
        };
        let status = |address: String, slots, state: State, since, error: Option<(String, Moment)>| {
            let (last_error, last_error_at) = error.unzip();
            ShardStatus { address, role: role(slots), state: state.label(), since, last_error, last_error_at }
        };
        let of_shard = |(address, shard): (&Address, &Shard)| {
            let slots = shard.slots.iter().map(ExactSizeIterator::len).sum();
            status(address.to_string(), slots, shard.breaker.state(), shard.since, shard.last_error.clone())
        };
        let mut all: Vec<ShardStatus> = self.shards.iter().map(of_shard).collect();
        if all.is_empty() {
            let error = self.published.discovery_error.lock().clone().map(|text| (text, Moment::now()));
            all.push(status("unknown".into(), 0, State::Open, self.began, error));
        }
        *self.published.status.lock() = all;
    }
}

impl Handler<Report> for CacheHealth {
    type Result = ();

    fn handle(&mut self, Report { link, call, fault }: Report, context: &mut Context<Self>) {
        let is_reported = |shard: &Shard| shard.link.as_ref().is_some_and(|current| current.id == link);
        let Some((address, shard)) = self.shards.iter_mut().find(|(_, shard)| is_reported(shard)) else {
            return;
        };
        if shard.link.as_ref().is_some_and(|link| link.take_success(call)) {
            shard.breaker.call_succeeded(call);
        }
        shard.last_error = Some((fault.to_string(), Moment::now()));
        if let Some(state) = shard.breaker.call_failed(call, Moment::now()) {
            let address = address.clone();
            self.transition(&address, state, context);
        } else {
            self.publish_status();
        }
    }
}

/// Also runs after a panic: with nobody watching Redis, nobody may use it.
impl Drop for CacheHealth {
    fn drop(&mut self) {
        for shard in self.shards.values_mut() {
            shard.link = None;
            shard.breaker = Breaker::new();
            shard.breaker.probe_failed();
            shard.last_error = Some(("the CacheHealth actor has stopped".into(), Moment::now()));
        }
        self.publish();
    }
}

pub(super) fn show_state(metrics: &Metrics, current: State) {
    for state in State::ALL {
        metrics.breaker_state.with_label_values(&[state.label()]).set((state == current).into());
        metrics.breaker_transitions.with_label_values(&[state.label()]);
    }
}

#[cfg(test)]
mod tests {
    use actix::{Message, System};

    use super::*;
    use crate::redis::{Availability, Redis};

    #[derive(Message)]
    #[rtype(result = "()")]
    struct Panic;

    impl Handler<Panic> for CacheHealth {
        type Result = ();

        fn handle(&mut self, _: Panic, _: &mut Context<Self>) {
            panic!("a fault in the actor");
        }
    }

    #[test]
    fn a_dead_actor_leaves_the_breaker_open() {
        let folder = tempfile::tempdir().unwrap();
        let server = crate::local::Redis::start(folder.path(), &[]).unwrap();
        let mut settings = crate::Settings::new("");
        settings.redis_url = Some(server.url());
        System::new().block_on(async {
            let metrics = Arc::new(Metrics::new());
            let redis = Redis::start(&settings, Arc::default(), &metrics).unwrap();
            let is_up = || matches!(redis.with_link(|| "key", |_| ()), Availability::Up(()));
            crate::eventually(is_up).await;

            assert!(redis.actor.as_ref().unwrap().send(Panic).await.is_err());
            crate::eventually(|| !redis.is_alive()).await;
            assert!(!is_up());
            assert_eq!(metrics.breaker_state.with_label_values(&["open"]).get(), 1);
        });
    }
}
