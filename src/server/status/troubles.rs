//! From the state of an instance to what is wrong, who is affected, and what to do.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use crate::clock::Moment;
use crate::endpoint::Health;
use crate::forecast::Loss;
use crate::redis::ShardStatus;

/// The same as the alert's. One route may hold three quarters of the pool.
const HIGHEST_SAFE_LOAD: f64 = 0.7;
/// Below this, losing Redis would change little.
const LEAST_SAVED_LOAD: f64 = 0.1;
const MOST_NAMED: usize = 5;

pub struct Facts {
    pub is_draining: bool,
    pub is_alive: bool,
    /// The feed's lag and why its last poll failed, if that makes the instance unready.
    pub postgres: Option<(Duration, Option<String>)>,
    pub shards: Vec<ShardStatus>,
    pub discovery_error: Option<String>,
    pub redis_loss: Loss,
    /// Why the last reload was refused, if it was.
    pub refused_reload: Option<String>,
    /// By method and path.
    pub routes: Vec<(String, Health)>,
}

#[derive(Clone, Serialize)]
pub struct Trouble {
    /// Whether requests fail.
    pub is_failure: bool,
    /// It holds no figure, so it changes only when the state does.
    pub what: String,
    pub cause: String,
    pub affected: String,
    pub action: &'static str,
    pub since: Moment,
}

/// The worst first.
pub fn troubles(facts: &Facts, now: Moment) -> Vec<Trouble> {
    let mut all = Vec::new();
    let mut add = |is_failure, what: &str, cause: &str, affected: &str, action, since| {
        all.push(Trouble {
            is_failure,
            what: what.into(),
            cause: cause.into(),
            affected: affected.into(),
            action,
            since,
        })
    };
    if !facts.is_alive {
        add(
            true,
            "An actor has stopped",
            "a fault in Larder",
            "Nothing is cached.",
            "Restart the instance, and report its log.",
            now,
        );
    }
    if let Some((lag, failure)) = &facts.postgres {
        let affected =
            "The instance is not ready. Requests may fail, unless their route allows its last copy.";
        let cause = failure.as_deref().unwrap_or("it has not answered");
        add(
            true,
            "Postgres cannot be followed",
            cause,
            affected,
            "Check Postgres, and the way to it. Larder resumes by itself.",
            now - *lag,
        );
    }

    let by_failure = group(facts, |health| {
        health.broken.clone().or_else(|| health.failing.as_ref().map(|streak| streak.cause.clone()))
    });
    for (cause, routes) in by_failure {
        let streaks: Vec<_> = routes.iter().filter_map(|(_, health)| health.failing.as_ref()).collect();
        let affected = match streaks.iter().max_by_key(|streak| streak.last) {
            Some(latest) => format!(
                "Failed requests: {}. The last got a {}, {} s ago.",
                streaks.iter().map(|it| it.count).sum::<u64>(),
                latest.status,
                now.since(latest.last).as_secs()
            ),
            None => "No request has failed yet.".into(),
        };
        let action = match streaks.first().map(|streak| streak.status) {
            _ if routes[0].1.broken.is_some() => {
                "Run `larder check`. Undo the change to the schema, or correct the route and send SIGHUP."
            }
            Some(502) => "Check that the app at LARDER_UPSTREAM is running.",
            Some(503 | 504) => "Look for an outage, locks or slow queries at the source.",
            _ => "Search the log for the route. Postgres's or the app's own log has the full message.",
        };
        let since = streaks.iter().map(|streak| streak.since).min().unwrap_or(now);
        add(true, &format!("Failing: {}", names(&routes)), &cause, &affected, action, since);
    }

    for shard in facts.shards.iter().filter(|shard| !shard.is_usable()) {
        let whose = if facts.shards.len() > 1 { "This server's keys go" } else { "What memory lacks goes" };
        let affected = match all_is_served(facts) {
            true => format!("Customers are still served, with current data. {whose} to Postgres."),
            false => format!("{whose} to Postgres."),
        };
        let cause = shard.last_error.as_deref().unwrap_or("connecting");
        let action = match cause.split(':').next().unwrap_or_default() {
            kind if kind.ends_with(" auth") => "Make the login in REDIS_URL match Redis's.",
            kind if kind.ends_with(" oom") => "Give Redis an eviction policy, or more memory.",
            _ => "Bring Redis back. Caching resumes by itself, and there is nothing to flush.",
        };
        add(
            false,
            &format!("Redis at {} cannot be used", shard.address),
            cause,
            &affected,
            action,
            shard.since,
        );
    }
    if let Some(cause) =
        facts.discovery_error.as_ref().filter(|_| facts.shards.iter().any(ShardStatus::is_usable))
    {
        let (what, action) = ("No sentinel or cluster node answers", "Check the hosts in REDIS_URL.");
        add(false, what, cause, "Nobody yet. A failover would not be followed.", action, now);
    }
    let by_reason = group(facts, |health| {
        (health.is_degraded && health.broken.is_none()).then(|| health.caching.clone())
    });
    for (cause, routes) in by_reason {
        let affected = "Answers are right, and slower: they all come from the source.";
        add(
            false,
            &format!("Not cached: {}", names(&routes)),
            &cause,
            affected,
            "Run `larder check`, and do what it says.",
            now,
        );
    }
    if let Some(cause) = &facts.refused_reload {
        let (what, affected) = ("The route files were not reloaded", "The earlier routes are still served.");
        add(false, what, cause, affected, "Run `larder check`, correct the files, and send SIGHUP.", now);
    }
    if facts.redis_loss.load > HIGHEST_SAFE_LOAD
        && facts.redis_loss.saved > LEAST_SAVED_LOAD
        && facts.shards.iter().any(ShardStatus::is_usable)
    {
        let (what, cause) = ("Postgres could not carry the loss of Redis", "the pool would be over 70% busy");
        let action = "Raise LARDER_MEMORY_MB or LARDER_DB_POOL, or make the costliest query cheaper.";
        add(false, what, cause, "Nobody yet. If Redis failed, some reads would get a 503.", action, now);
    }
    if facts.is_draining {
        add(false, "Shutting down", "SIGTERM or SIGINT", "Requests under way are finished.", "Nothing.", now);
    }
    all
}

fn all_is_served(facts: &Facts) -> bool {
    facts.postgres.is_none()
        && facts.routes.iter().all(|(_, health)| health.failing.is_none() && health.broken.is_none())
}

fn group(
    facts: &Facts,
    cause: impl Fn(&Health) -> Option<String>,
) -> BTreeMap<String, Vec<&(String, Health)>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for route in &facts.routes {
        cause(&route.1).into_iter().for_each(|cause| groups.entry(cause).or_default().push(route));
    }
    groups
}

fn names(routes: &[&(String, Health)]) -> String {
    let mut names: Vec<&str> = routes.iter().map(|(name, _)| name.as_str()).collect();
    names.dedup();
    let more = if names.len() > MOST_NAMED { ", and more" } else { "" };
    names.truncate(MOST_NAMED);
    names.join(", ") + more
}
