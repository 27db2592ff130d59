//! The queue for connections. Overload ends in quick refusals, and one route's does not spread to others.

mod shares;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

pub use self::shares::Access;
use self::shares::Shares;
use crate::clock::Moment;

/// A query is refused at once if its route's queue looks longer than this.
const LONGEST_EXPECTED_WAIT: Duration = Duration::from_millis(400);
/// And it gives up after this, in case the estimate was wrong.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_QUEUE: usize = 4096;
const MOST_WAITING: usize = 4 * LONGEST_QUEUE;
/// A route that has had no connection for this long takes one from a read that has run this long.
const STARVED: Duration = Duration::from_millis(200);

/// One route, as admission knows it.
pub struct Queue {
    id: u64,
    pub access: Access,
    /// A moving average of how long it holds a connection, in microseconds.
    typical_hold: AtomicU64,
}

impl Queue {
    pub fn new(access: Access) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Relaxed), access, typical_hold: 0.into() }
    }

    pub fn record_hold(&self, held: Duration) {
        // A lost update only makes the average a little older. One very slow query must not
        // make the next burst of quick ones look hopeless.
        let typical = self.typical_hold.load(Relaxed);
        let sample = (held.as_micros() as u64).min(typical * 8 + 10_000);
        self.typical_hold.store((typical * 15 + sample) / 16, Relaxed);
    }
}

/// The queries of one route, by their numbers, which rise with arrival.
struct Queries {
    access: Access,
    running: BTreeMap<u64, (Moment, Arc<Notify>)>,
    waiting: BTreeMap<u64, (oneshot::Sender<()>, Arc<Notify>)>,
}

struct State {
    shares: Shares,
    routes: HashMap<u64, Queries>,
    waiting: usize,
    next_number: u64,
}

pub struct Admission(Arc<Mutex<State>>);

/// A place in the queue, and then the right to one connection.
pub struct Permit {
    state: Arc<Mutex<State>>,
    route: u64,
    number: u64,
    /// Tells a read to give its connection to a route that has none.
    pub revoked: Arc<Notify>,
}

impl Admission {
    pub fn new(size: usize) -> Self {
        let shares = Shares { size, held: [0; 2] };
        Self(Arc::new(Mutex::new(State { shares, routes: HashMap::new(), waiting: 0, next_number: 0 })))
    }

    /// `None` means that the query is shed.
    pub async fn enter(&self, queue: &Queue, deadline: Moment) -> Option<Permit> {
        let (revoked, now) = (Arc::<Notify>::default(), Moment::now());
        let (number, admitted) = self.0.lock().join(queue, &revoked, now)?;
        let permit = Permit { state: self.0.clone(), route: queue.id, number, revoked };
        if let Some(mut admitted) = admitted {
            let deadline = deadline.min(now + LONGEST_WAIT);
            while deadline.min(Moment::now() + STARVED).limit(&mut admitted).await.is_none() {
                if Moment::now() >= deadline {
                    return None;
                }
                // A read that has run for long would have no time to run again, so it goes only at the last.
                let is_last_chance = Moment::now() + STARVED > deadline;
                self.0.lock().revoke_for(
                    queue,
                    number,
                    if is_last_chance { Duration::MAX } else { LONGEST_WAIT },
                );
            }
        }
        Some(permit)
    }

    /// Whether a query of this route would start without waiting.
    pub fn has_room(&self, queue: &Queue) -> bool {
        let state = self.0.lock();
        state.shares.allows(queue.access, state.routes.get(&queue.id).map_or(0, |route| route.running.len()))
    }

    pub fn is_writing(&self) -> bool {
        self.0.lock().shares.held[Access::Write as usize] > 0
    }

    pub fn waiting(&self) -> usize {
        self.0.lock().waiting
    }
}

impl State {
    /// The query's number, and what to wait for unless it may run at once.
    fn join(
        &mut self,
        queue: &Queue,
        revoked: &Arc<Notify>,
        now: Moment,
    ) -> Option<(u64, Option<oneshot::Receiver<()>>)> {
        let (access, number) = (queue.access, self.next_number);
        let (held, ahead) =
            self.routes.get(&queue.id).map_or((0, 0), |route| (route.running.len(), route.waiting.len()));
        let may_run = ahead == 0 && self.shares.allows(access, held);
        let expected =
            Duration::from_micros(queue.typical_hold.load(Relaxed) * ahead as u64 / held.max(1) as u64);
        if !may_run
            && (ahead >= LONGEST_QUEUE || self.waiting >= MOST_WAITING || expected > LONGEST_EXPECTED_WAIT)
        {
            return None;
        }
        self.next_number += 1;
        let new = || Queries { access, running: BTreeMap::new(), waiting: BTreeMap::new() };
        let route = self.routes.entry(queue.id).or_insert_with(new);
        if may_run {
            route.running.insert(number, (now, revoked.clone()));
            self.shares.held[access as usize] += 1;
            return Some((number, None));
        }
        let (sender, admitted) = oneshot::channel();
        route.waiting.insert(number, (sender, revoked.clone()));
        self.waiting += 1;
        Some((number, Some(admitted)))
    }

    fn leave(&mut self, id: u64, number: u64) {
        let route = self.routes.get_mut(&id).expect("a route stays while it has a permit");
        self.waiting -= usize::from(route.waiting.remove(&number).is_some());
        self.shares.held[route.access as usize] -= usize::from(route.running.remove(&number).is_some());
        if route.running.is_empty() && route.waiting.is_empty() {
            self.routes.remove(&id);
        }
        // The route that holds the fewest goes first, and among equals the one that has waited longest.
        while let Some(route) = (self.routes.values_mut())
            .filter(|route| {
                !route.waiting.is_empty() && self.shares.allows(route.access, route.running.len())
            })
            .min_by_key(|route| (route.running.len(), route.waiting.keys().next().copied()))
        {
            let (number, (admitted, revoked)) = route.waiting.pop_first().expect("it has one waiting");
            route.running.insert(number, (Moment::now(), revoked));
            self.shares.held[route.access as usize] += 1;
            self.waiting -= 1;
            let _ = admitted.send(());
        }
    }

    /// Several stuck routes can fill the pool between them. The one that holds most gives up its newest read.
    fn revoke_for(&self, queue: &Queue, number: u64, oldest: Duration) {
        let starved = &self.routes[&queue.id];
        if starved.running.is_empty()
            && starved.waiting.keys().next() == Some(&number)
            && let Some(greediest) = (self.routes.values())
                .filter(|route| route.access == Access::Read && route.running.len() > 1)
                .max_by_key(|route| route.running.len())
            && let Some((_, revoked)) =
                greediest.running.values().rfind(|(since, _)| (STARVED..oldest).contains(&since.elapsed()))
        {
            revoked.notify_one();
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.state.lock().leave(self.route, self.number);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, poll};

    use super::*;

    fn take_all(admission: &Admission, queue: &Queue) -> Vec<Permit> {
        std::iter::from_fn(|| admission.enter(queue, Moment::LATEST).now_or_never().flatten()).collect()
    }

    #[tokio::test]
    async fn a_free_connection_goes_to_the_route_that_holds_fewest() {
        let (admission, [busy, quiet]) = (Admission::new(4), [Access::Read; 2].map(Queue::new));
        let mut held = take_all(&admission, &busy);
        let mut first = Box::pin(admission.enter(&busy, Moment::LATEST));
        let mut second = Box::pin(admission.enter(&quiet, Moment::LATEST));
        assert!(poll!(&mut first).is_pending() && poll!(&mut second).is_pending());
        held.pop();
        assert!(poll!(&mut first).is_pending());
        drop(second.await.unwrap());
        assert!(first.await.is_some());
    }

    #[tokio::test]
    async fn a_queue_that_looks_too_long_refuses_its_own_route_only() {
        let (admission, [slow, other]) = (Admission::new(1), [Access::Read; 2].map(Queue::new));
        (0..200).for_each(|_| slow.record_hold(Duration::from_secs(1)));
        let _held = take_all(&admission, &slow);
        let mut first = Box::pin(admission.enter(&slow, Moment::LATEST));
        assert!(poll!(&mut first).is_pending());
        assert!(matches!(admission.enter(&slow, Moment::LATEST).now_or_never(), Some(None)));
        assert!(admission.enter(&other, Moment::LATEST).now_or_never().is_none());
    }

    #[tokio::test]
    async fn a_query_that_leaves_or_runs_out_of_time_holds_nothing() {
        let (admission, queue) = (Admission::new(1), Queue::new(Access::Write));
        let held = take_all(&admission, &queue);
        assert!(admission.enter(&queue, Moment::now()).await.is_none());
        let mut admitted_unaware = Box::pin(admission.enter(&queue, Moment::LATEST));
        assert!(poll!(&mut admitted_unaware).is_pending());
        drop(held);
        drop(admitted_unaware);
        assert!(
            admission.has_room(&queue) && admission.waiting() == 0 && admission.0.lock().routes.is_empty()
        );
    }

    #[tokio::test]
    async fn a_starved_route_takes_the_newest_read_of_the_greediest() {
        let (admission, queues) = (Admission::new(16), [Access::Read; 4].map(Queue::new));
        let mut held = [0, 1, 2].map(|index| take_all(&admission, &queues[index]));
        let newest = held[0].pop().unwrap();
        let gives_way = async move {
            newest.revoked.notified().await;
            drop(newest)
        };
        assert!(tokio::join!(admission.enter(&queues[3], Moment::LATEST), gives_way).0.is_some());
    }
}
