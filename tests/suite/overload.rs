//! Losing the cache must not take Postgres down with it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::support::*;

/// `gate()` waits for as long as someone holds advisory lock 1.
const GATE: &str = "create function gate() returns int language sql stable as 'select pg_advisory_xact_lock_shared(1); select 1';";
const GATED: &str = "-- GET /gated/{n}\n-- @public\n-- @reads nothing\nselect :n::int as n, gate()";
const SLEEP: &str = "-- GET /sleep\n-- @public\nselect pg_sleep(60)";
const SLEEPING: &str = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";

#[test]
fn an_outage_and_its_recovery_run_no_query_for_a_warm_memory_tier() {
    let mut world = World::items();
    let app = world.serve(&[]);
    let read_all = |cache: &str| {
        (0..100).for_each(|group| assert_eq!(app.get(&format!("/groups/{group}")).cache(), cache))
    };
    read_all("MISS");
    world.redis.kill();
    app.await_breaker("open");
    read_all("BYPASS");
    world.redis.start_again().unwrap();
    app.await_breaker("closed");
    read_all("MISS");
    read_all("HIT");
    assert_eq!(app.queries(), 100.0);
    eventually("Redis is filled again", || redis_entries(world.redis.port()).len() == 100);
}

#[test]
fn a_crowd_on_one_cold_key_runs_one_query_even_if_the_first_client_leaves() {
    let mut world = World::new(GATE, &[GATED]);
    let apps = [world.serve(&[]), world.serve(&[("LARDER_MEMORY_MB", "0")])];
    for (round, (app, redis_is_up)) in
        [(&apps[0], true), (&apps[1], true), (&apps[0], false)].into_iter().enumerate()
    {
        if !redis_is_up {
            world.redis.kill();
            app.await_breaker("open");
        }
        let (path, before) = (format!("/gated/{round}"), app.queries());
        world.db.run("select pg_advisory_lock(1)");
        let first = raw_get(app.port, &path);
        eventually("the load waits", || {
            world.db.number("select count(*) from pg_locks where not granted") == 1
        });
        drop(first);
        let crowd: Vec<_> = (0..500).map(|_| raw_get(app.port, &path)).collect();
        world.db.run("select pg_advisory_unlock(1)");
        crowd.into_iter().for_each(|stream| assert_has(&read_all(stream), &format!("\"n\":{round}")));
        assert_eq!(app.queries() - before, 1.0, "round {round}");
    }
}

#[test]
fn entries_expire_at_different_times() {
    let world = World::items();
    let app = world.serve(&[]);
    (0..30).for_each(|group| drop(app.get(&format!("/groups/{group}"))));
    let port = world.redis.port();
    let lives: Vec<u32> = redis_entries(port)
        .iter()
        .map(|key| redis_command(port, &format!("ttl {key}")).parse().unwrap())
        .collect();
    let (shortest, longest) = (*lives.iter().min().unwrap(), *lives.iter().max().unwrap());
    assert!(shortest > 200 && longest <= 300 && longest - shortest > 20, "{lives:?}");
}

#[test]
fn a_hot_entry_is_refreshed_before_it_expires_and_a_cold_one_is_not() {
    let world = World::items();
    let app = world.serve(&[("LARDER_TTL_SECONDS", "3")]);
    app.warm("/groups/1");
    app.warm("/groups/2");
    eventually("two refreshes", || {
        assert_eq!(app.get("/groups/1").cache(), "HIT");
        app.queries() == 4.0
    });
    assert_eq!(app.get("/groups/2").cache(), "MISS");
}

#[test]
fn past_the_bound_reads_are_shed_while_hits_and_writes_go_through() {
    let write = "-- POST /items/{id}\n-- @public\ninsert into items values (:id, 5)";
    let world = World::new(&format!("{ITEMS}{GATE}"), &[GATED, BY_GROUP, write]);
    let app = world.serve(&[("LARDER_DB_POOL", "4"), ("LARDER_QUERY_TIMEOUT_MS", "60000")]);
    app.warm("/groups/1");
    world.db.run("select pg_advisory_lock(1)");
    let stuck: Vec<_> = (1..=3).map(|n| raw_get(app.port, &format!("/gated/-{n}"))).collect();
    eventually("reads have all that they may", || app.metric("larder_db_pool_connections state=busy") == 3.0);

    let next = AtomicUsize::new(0);
    let be_shed = |_| {
        let reply = app.get(&format!("/gated/{}", next.fetch_add(1, Relaxed)));
        reply.problem(503, "overloaded");
        assert_eq!(reply.header("retry-after"), "1");
    };
    under_load(20, be_shed, || {
        eventually("reads queue", || app.metric("larder_db_pool_waiting") > 10.0);
        for id in 100..120 {
            assert_eq!(app.send("POST", &format!("/items/{id}"), &[], "").status, 204);
            assert_eq!(app.get("/groups/1").cache(), "HIT");
        }
    });
    assert_eq!(
        [
            app.metric("larder_shed_requests_total kind=read"),
            app.metric("larder_shed_requests_total kind=write")
        ],
        [next.into_inner() as f64, 0.0]
    );

    world.db.run("select pg_advisory_unlock(1)");
    stuck.into_iter().for_each(|stream| assert_has(&read_all(stream), "200 OK"));
    assert_eq!(app.get("/gated/0").status, 200);
}

#[test]
fn a_query_that_times_out_stops_in_postgres() {
    let world = World::new("", &[SLEEP]);
    let app = world.serve(&[("LARDER_QUERY_TIMEOUT_MS", "300")]);
    app.get("/sleep").problem(504, "query_timeout");
    eventually("it has stopped", || world.db.number(SLEEPING) == 0);
}

#[test]
fn a_query_that_its_client_abandons_stops_in_postgres() {
    let world = World::new("", &[SLEEP, "-- GET /quick\n-- @public\n-- @cache off\nselect 1 as n"]);
    let app = world.serve(&[("LARDER_QUERY_TIMEOUT_MS", "600000"), ("LARDER_DB_POOL", "1")]);
    let client = raw_get(app.port, "/sleep");
    eventually("it runs", || world.db.number(SLEEPING) == 1);
    drop(client);
    eventually("it has stopped", || world.db.number(SLEEPING) == 0);
    assert_eq!(app.get("/quick").ok(), json!([{"n": 1}]));
}
