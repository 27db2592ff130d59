//! One look at whether a Redis server works.

use std::ops::RangeInclusive;
use std::time::Duration;

use deadpool_redis::{Connection, Pool};
use redis::aio::MultiplexedConnection;

use super::fault::Fault;
use super::slot;

/// Enough keys that no node of a cluster has them all.
const SCATTERED_KEYS: usize = 32;

/// Writes as well as reads, because a full or demoted Redis still answers PING and GET.
pub async fn probe(
    pool: Pool,
    connection: Option<MultiplexedConnection>,
    key: String,
    is_in_a_cluster: bool,
    connect_limit: Duration,
    limit: Duration,
) -> Result<MultiplexedConnection, Fault> {
    let mut commands = redis::pipe();
    commands.cmd("SET").arg(&key).arg(1).arg("PX").arg(10_000).get(key);
    let mut connection = match connection {
        Some(connection) => connection,
        None => {
            for number in (0..SCATTERED_KEYS).filter(|_| !is_in_a_cluster) {
                commands.get(numbered_key(number));
            }
            Connection::take(Fault::guard("connect", connect_limit, pool.get()).await?)
        }
    };
    match Fault::guard("probe", limit, commands.exec_async(&mut connection)).await {
        Err(fault) if !fault.redirected => Err(fault),
        Err(_) if !is_in_a_cluster => Err(Fault::new(
            "probe",
            "other",
            "this server is a node of a cluster; begin REDIS_URL with redis+cluster://",
        )),
        _ => Ok(connection),
    }
}

fn numbered_key(number: usize) -> String {
    format!("larder:probe:{number}")
}

/// A key that lives on the shard with these slots.
pub fn probe_key(slots: &[RangeInclusive<u16>]) -> String {
    let is_here = |key: &String| slots.iter().any(|slots| slots.contains(&slot(key.as_bytes())));
    (0..1 << 20).map(numbered_key).find(is_here).unwrap_or("larder:probe".into())
}
