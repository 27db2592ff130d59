//! Finds which server holds which keys: from the URL, from sentinels, or from a cluster's nodes.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;
use std::time::Duration;

use deadpool_redis::{Connection, Pool, PoolError};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::{FromRedisValue, Pipeline, Value, from_redis_value_ref, pipe};

use super::ALL_SLOTS;
use super::fault::Fault;
use super::url::{Address, Mode, Target};

const ANSWER_DEADLINE: Duration = Duration::from_millis(500);
/// How long the other sentinels get to bring newer word, once one has answered.
const SECOND_OPINION: Duration = Duration::from_millis(50);
const NODES_ASKED: usize = 3;

/// The primaries, and the slots of each.
pub type Layout = BTreeMap<Address, Vec<RangeInclusive<u16>>>;

pub struct Discovery {
    pub target: Target,
    /// The seeds, and the cluster nodes last heard of.
    informants: RefCell<BTreeMap<Address, Pool>>,
}

impl Discovery {
    pub fn new(target: Target) -> Self {
        let discovery = Self { target, informants: RefCell::default() };
        discovery.remember(Vec::new());
        discovery
    }

    pub async fn layout(&self) -> Result<Layout, Fault> {
        let everything_at = |address: Address| Layout::from([(address, vec![ALL_SLOTS])]);
        match &self.target.mode {
            Mode::Single => Ok(everything_at(self.target.seeds[0].clone())),
            Mode::Sentinel { master } => self.ask_sentinels(master).await.map(everything_at),
            Mode::Cluster => self.ask_cluster().await,
        }
    }

    /// Asks all at once, so that a silent one delays nothing. The highest epoch is the newest word.
    async fn ask_sentinels(&self, master: &str) -> Result<Address, Fault> {
        type Answer = ((String, u16), HashMap<String, String>);
        let mut question = pipe();
        question
            .cmd("SENTINEL")
            .arg("GET-MASTER-ADDR-BY-NAME")
            .arg(master)
            .cmd("SENTINEL")
            .arg("MASTER")
            .arg(master);
        let sentinels = self.informants.borrow().clone();
        let mut pending: FuturesUnordered<_> =
            sentinels.values().map(|pool| ask::<Answer>(pool, &question)).collect();

        let mut answers = vec![first_answer(&mut pending).await?];
        let others = async {
            while let Some(answer) = pending.next().await {
                answers.extend(answer);
            }
        };
        let _ = tokio::time::timeout(SECOND_OPINION, others).await;
        let epoch =
            |answer: &Answer| answer.1.get("config-epoch").and_then(|epoch| epoch.parse::<u64>().ok());
        let ((host, port), _) = answers.into_iter().max_by_key(epoch).expect("one sentinel answered");
        Ok(Address { host, port })
    }

    async fn ask_cluster(&self) -> Result<Layout, Fault> {
        let mut question = pipe();
        question.cmd("CLUSTER").arg("SLOTS");
        let mut nodes: Vec<(Address, Pool)> = self.informants.borrow().clone().into_iter().collect();
        fastrand::shuffle(&mut nodes);
        let ask_node = async |(node, pool): &(Address, Pool)| {
            let (ranges,) = ask::<(Vec<Vec<Value>>,)>(pool, &question).await?;
            read_slots(&ranges, node)
                .ok_or_else(|| Fault::new("connect", "other", "the cluster has no slots"))
        };
        let (layout, known) =
            first_answer(&mut nodes.iter().take(NODES_ASKED).map(ask_node).collect()).await?;
        self.remember(known);
        Ok(layout)
    }

    /// After a certificate was refused, has new connections expect the other kind of name in it.
    pub fn expect_other_name(&self, than_first_host: bool) {
        if self.target.verifies_first_host.replace(!than_first_host) == than_first_host {
            let known = self.informants.take().into_keys().collect();
            self.remember(known);
        }
    }

    fn remember(&self, mut known: Vec<Address>) {
        known.extend(self.target.seeds.iter().cloned());
        let login =
            if self.target.mode == Mode::Cluster { &self.target.login } else { &self.target.sentinel_login };
        let mut informants = self.informants.borrow_mut();
        informants.retain(|address, _| known.contains(address));
        for address in known {
            informants.entry(address).or_insert_with_key(|address| self.target.pool(address, login));
        }
    }
}

async fn ask<T: FromRedisValue>(pool: &Pool, question: &Pipeline) -> Result<T, Fault> {
    // A connection that hangs in the pool's own check is dropped with this future.
    let answer = async {
        let mut connection: Connection = pool.get().await?;
        Ok::<T, PoolError>(question.query_async(&mut connection).await?)
    };
    Fault::guard("connect", ANSWER_DEADLINE, answer).await
}

async fn first_answer<T>(
    pending: &mut FuturesUnordered<impl Future<Output = Result<T, Fault>>>,
) -> Result<T, Fault> {
    loop {
        let answer = pending.next().await.expect("a URL has a host");
        if answer.is_ok() || pending.is_empty() {
            return answer;
        }
    }
}

/// The primaries in a reply to CLUSTER SLOTS, and every node that it names.
fn read_slots(ranges: &[Vec<Value>], asked: &Address) -> Option<(Layout, Vec<Address>)> {
    let read_node = |node: &Value| -> Option<Address> {
        let [host, port, ..] = node.as_sequence()? else { return None };
        // A node that does not know its own address leaves it out.
        let host = from_redis_value_ref::<String>(host).ok().filter(|host| !host.is_empty());
        Some(Address {
            host: host.unwrap_or_else(|| asked.host.clone()),
            port: from_redis_value_ref(port).ok()?,
        })
    };
    let (mut layout, mut known) = (Layout::new(), Vec::new());
    for range in ranges {
        let [first, last, nodes @ ..] = range.as_slice() else { return None };
        let slots = from_redis_value_ref(first).ok()?..=from_redis_value_ref(last).ok()?;
        layout.entry(read_node(nodes.first()?)?).or_default().push(slots);
        known.extend(nodes.iter().filter_map(read_node));
    }
    known.sort();
    known.dedup();
    (!layout.is_empty()).then_some((layout, known))
}
