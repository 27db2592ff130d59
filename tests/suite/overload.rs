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

#[test]
fn with_no_trigger_or_a_late_feed_a_crowd_still_shares_loads() {
    let slow = "-- GET /slow\n-- @public\n-- @reads nothing\nselect v, pause() from items";
    let pause = "create function pause() returns int language sql stable as 'select 1 from pg_sleep(0.05)'";
    let world = World::uninstalled(&format!("{ITEMS}{pause}"), &[slow]);
    let proxy = Proxy::to(world.postgres.port());
    let app = world.serve(&[("LARDER_FEED_URL", &world.url_at(proxy.port))]);
    for detail in ["unwatched", "feed-late"] {
        let before = app.queries();
        together(40, |_| (0..5).for_each(|_| assert_has(app.get("/slow").header("cache-status"), detail)));
        assert!(app.queries() - before <= 40.0, "{detail}: {}", app.queries() - before);
        if detail == "unwatched" {
            world.install();
            app.warm("/slow");
            proxy.set(Fault::Stall);
            pass_the_bound();
        }
    }
}

#[test]
fn a_distant_postgres_that_is_being_written_runs_no_query_for_warm_keys_with_redis_dead() {
    let route = BY_GROUP.replace("@public", "@public\n-- @max-age 60");
    let mut world = World::new(&format!("{ITEMS} create table other (n int)"), &[&route]);
    let proxy = Proxy::to(world.postgres.port());
    let app = world.serve(&[("DATABASE_URL", &world.url_at(proxy.port))]);
    (0..20).for_each(|group| drop(app.warm(&format!("/groups/{group}"))));
    world.redis.kill();
    app.await_breaker("open");
    for delay in [80, 200] {
        proxy.set(Fault::Delay(delay));
        let polls = app.metric("larder_feed_polls_total");
        eventually("it knows the round trip", || app.metric("larder_feed_polls_total") > polls + 5.0);
        let write = |_| drop(world.db.run("insert into other values (1); select pg_sleep(0.01)"));
        let read = |group| {
            (0..4).for_each(|_| {
                assert_has(app.get(&format!("/groups/{group}")).header("cache-status"), "breaker-open")
            })
        };
        under_load(1, write, || together(20, read));
    }
    assert_eq!(app.queries(), 20.0);
}

#[test]
fn routes_that_wait_for_a_locked_table_leave_room_for_the_others() {
    for stuck_routes in [1, 6] {
        let world = World::uninstalled(&format!("{ITEMS} create table locked (n int)"), &[BY_GROUP]);
        for route in 0..stuck_routes {
            let text = format!(
                "-- GET /locked{route}/{{n}}\n-- @public\nselect {route} as r from locked where n = :n"
            );
            world.write_route(&format!("l{route}.sql"), &text);
        }
        world.install();
        let app = world.serve(&[("LARDER_QUERY_TIMEOUT_MS", "60000")]);
        world.db.run("begin; lock locked");
        let _waiting: Vec<_> =
            (0..60).map(|n| raw_get(app.port, &format!("/locked{}/{n}", n % stuck_routes))).collect();
        eventually("they wait", || app.metric("larder_db_pool_connections state=busy") >= 12.0);
        together(100, |group| assert_eq!(app.get(&format!("/groups/{group}")).cache(), "MISS"));
    }
}

#[test]
fn saturated_reads_and_writes_together_take_no_more_than_the_pool() {
    let write = "-- POST /gated\n-- @public\nselect gate()";
    let world = World::new(GATE, &[GATED, write]);
    let app = world.serve(&[("LARDER_DB_POOL", "4"), ("LARDER_QUERY_TIMEOUT_MS", "60000")]);
    world.db.run("select pg_advisory_lock(1)");
    let statuses = std::thread::scope(|scope| {
        let send = |n| {
            if n % 2 == 0 { app.get(&format!("/gated/{n}")) } else { app.send("POST", "/gated", &[], "") }
        };
        let sending = scope.spawn(move || together(24, |n| send(n).status));
        eventually("all the others are refused", || app.metric("larder_shed_requests_total") == 20.0);
        world.db.run("select pg_advisory_unlock(1)");
        sending.join().unwrap()
    });
    assert_eq!(statuses.iter().filter(|&&status| status == 200).count(), 4);
}

#[test]
fn answers_of_several_megabytes_leave_the_breaker_closed_and_are_shared() {
    let large = "-- GET /large/{n}\n-- @public\nselect :n::int as n, repeat('x', 1000000 * (1 + :n % 7))";
    let world = World::new(ITEMS, &[large, BY_GROUP]);
    let app = world.serve(&[("LARDER_MEMORY_MB", "0")]);
    together(8, |client| {
        for n in 0..12 {
            let reply = app.get(&format!("/large/{}", (client * 3 + n) % 14));
            assert!([200, 503].contains(&reply.status), "{}", reply.status);
            app.get("/groups/1").ok();
        }
    });
    assert_eq!(app.metric("larder_cache_breaker_transitions_total to=open"), 0.0);
    assert_eq!(app.warm("/large/7").ok()[0]["n"], 7);
}

#[test]
fn after_postgres_restarts_each_hot_key_is_loaded_about_once() {
    const KEYS: usize = 1000;
    let mut world = World::items();
    let apps = [(); 4].map(|()| world.serve(&[("LARDER_WORKERS", "1")]));
    let queries = || apps.iter().map(App::queries).sum::<f64>();
    let read_all = |app: &App| {
        together(4, |part| (part..KEYS).step_by(4).for_each(|key| drop(app.get(&format!("/groups/{key}")))))
    };
    read_all(&apps[0]);
    let read = |client: usize| drop(apps[client % 4].get(&format!("/groups/{}", fastrand::usize(..KEYS))));
    let before = under_load(32, read, || {
        world.postgres.stop();
        let before = queries();
        world.postgres.start_again().unwrap();
        eventually("most keys are loaded", || queries() - before > 900.0);
        before
    });
    read_all(&apps[0]);
    let loads = queries() - before;
    println!("{loads} queries for {KEYS} keys");
    assert!((1.0..=1.2).contains(&(loads / KEYS as f64)), "{loads}");
}

#[test]
fn a_full_memory_tier_keeps_more_by_compressing_what_is_seldom_read() {
    let route = "-- GET /rows/{n}\n-- @public\nselect id, 'Dish number ' || id as name from generate_series(:n::int, :n + 200) id";
    let world = World::new("", &[route]);
    let app = world.serve(&[("REDIS_URL", ""), ("LARDER_MEMORY_MB", "1")]);
    // 250 answers of 7 KB are nearly twice the tier.
    for encoding in ["identity", "gzip", "identity", "br"].repeat(2) {
        for n in 0..250 {
            let reply = app.get_with(&format!("/rows/{n}"), &[("accept-encoding", encoding)]);
            assert!(encoding != "identity" || reply.ok()[200]["id"] == n + 200);
        }
    }
    println!("{} queries, {} entries", app.queries(), app.metric("larder_memory_entries"));
    assert!(
        app.queries() < 400.0 && app.metric("larder_memory_bytes") <= f64::from(1 << 20),
        "{}",
        app.queries()
    );
}

#[test]
fn a_slow_key_is_loaded_once_while_other_rows_are_written() {
    let gated =
        "-- GET /gated/{id}\n-- @public\n-- @reads nothing\nselect v, gate() from items where id = :id";
    let world = World::new(&format!("{ITEMS}{GATE}"), &[gated]);
    let app = world.serve(&[("LARDER_QUERY_TIMEOUT_MS", "60000")]);
    world.db.run("select pg_advisory_lock(1)");
    let request = |_| {
        let stream = raw_get(app.port, "/gated/1");
        world.db.run("update items set v = v + 1 where id = 2");
        pass_the_bound();
        stream
    };
    let waiting: Vec<_> = (0..10).map(request).collect();
    world.db.run("select pg_advisory_unlock(1)");
    waiting.into_iter().for_each(|stream| assert_has(&read_all(stream), "200 OK"));
    assert_eq!(app.queries(), 1.0);
}

#[test]
fn a_feed_that_is_much_slower_than_a_query_is_late_and_times_no_request_out() {
    let world = World::items();
    let proxy = Proxy::to(world.postgres.port());
    let app =
        world.serve(&[("LARDER_FEED_URL", &world.url_at(proxy.port)), ("LARDER_QUERY_TIMEOUT_MS", "1000")]);
    proxy.set(Fault::Delay(800));
    pass_the_bound();
    throughout(3500, || drop(app.get(&format!("/groups/{}", fastrand::u16(..))).ok()));
}
