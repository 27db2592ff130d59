//! Postgres crashes, restarts, fails over, or is restored or cloned, while Redis keeps its entries.

use std::process::Command;
use std::time::{Duration, Instant};

use crate::support::*;

const GROUP: &str = "/groups/2";

fn value(reply: Reply) -> Value {
    reply.ok()[0]["v"].clone()
}

#[test]
fn a_commit_that_the_feed_never_saw_survives_a_crash_or_restart() {
    let mut world = World::items();
    let proxy = Proxy::to(world.postgres.port());
    let app = world.serve(&[("DATABASE_URL", &world.url_at(proxy.port))]);
    for (round, end) in (1..).zip([Postgres::crash, Postgres::stop]) {
        app.warm(GROUP);
        proxy.set(Fault::Refuse);
        world.connect().run(&format!("update items set v = {round}"));
        end(&mut world.postgres);
        world.postgres.start_again().unwrap();
        pass_the_bound();
        proxy.set(Fault::None);
        assert_eq!(value(app.warm(GROUP)), round);
    }
}

#[test]
fn a_backend_crash_that_leaves_the_postmaster_running_starts_a_new_epoch() {
    let world = World::items();
    let app = world.serve(&[]);
    app.warm(GROUP);
    app.process.signal(Signal::SIGSTOP);
    let backend = world.db.run("update items set v = 1; select pg_backend_pid()");
    succeeds(Command::new("kill").args(["-KILL", &backend]));
    let log_is_lost = || {
        Db::try_connect(&world.postgres.url())
            .and_then(|db| db.try_run("select count(*) from larder.larder_changes"))
            .is_ok_and(|rows| rows == "0")
    };
    eventually("Postgres has recovered", log_is_lost);
    pass_the_bound();
    app.process.signal(Signal::SIGCONT);
    assert_eq!(value(app.warm(GROUP)), 1);
}

#[test]
fn nothing_is_cached_while_a_transaction_prepared_before_a_crash_is_open() {
    let mut world =
        World::new(ITEMS, &[BY_GROUP, "-- GET /loose\n-- @public\n-- @fresh-within 1h\ntable items"]);
    let app = world.serve(&[]);
    world.db.run("begin; update items set v = 1; prepare transaction 't'");
    world.postgres.crash();
    world.postgres.start_again().unwrap();
    app.await_log("older than the change log");
    throughout(200, || assert_eq!([app.get(GROUP).cache(), app.get("/loose").cache()], ["BYPASS"; 2]));
    world.connect().run("commit prepared 't'");
    assert_eq!(value(app.get(GROUP)), 1);
    assert_eq!(value(app.warm(GROUP)), 1);
}

#[test]
fn a_promoted_standby_is_followed_and_never_used_before() {
    let mut world = World::items();
    let standby = world.postgres.standby(&world.path("standby")).unwrap();
    let url = world.postgres.url().replace("@", &format!("@127.0.0.1:{},", standby.port()));
    let app = world.serve(&[("DATABASE_URL", &url)]);
    let replica = Db::connect(&standby.url());
    replica.run("alter system set primary_conninfo = ''");
    replica.run("select pg_reload_conf()");
    eventually("replication has stopped", || replica.run("select count(*) from pg_stat_wal_receiver") == "0");

    // This commit is lost in the failover, so it is the cached value that is wrong afterwards.
    world.db.run("update items set v = 1");
    pass_the_bound();
    assert_eq!(value(app.warm(GROUP)), 1);
    world.postgres.crash();
    pass_the_bound();
    app.get(GROUP).problem(503, "database_unavailable");
    replica.run("select pg_promote()");
    assert_eq!(value(app.warm(GROUP)), 0);
    replica.run("update items set v = 2");
    pass_the_bound();
    assert_eq!(value(app.get(GROUP)), 2);
}

#[test]
fn loads_from_another_server_than_the_feeds_are_not_cached() {
    let (world, other) = (World::items(), World::items());
    other.db.run("update items set v = 7");
    other.db.run(&format!("alter role postgres password '{}'", world.postgres.password()));
    let proxy = Proxy::to(world.postgres.port());
    let app = world.serve(&[("DATABASE_URL", &world.url_at(proxy.port))]);
    // The feed stays on the old primary, and the pool's first connection reaches the new one.
    proxy.redirect(other.postgres.port());
    assert_eq!(value(app.get(GROUP)), 7);
    other.db.run("update items set v = 8");
    pass_the_bound();
    assert_eq!(value(app.get(GROUP)), 8);
    assert_eq!(value(app.warm(GROUP)), 8);
}

#[test]
fn a_restore_in_place_or_on_another_server_is_never_stale() {
    let world = World::items();
    let app = world.serve(&[]);
    world.db.run(
        "do $$ begin for i in 1..3000 loop update items set v = 0 where id = 3; commit; end loop; end $$",
    );
    let mut pg_dump = Command::new(Postgres::program("pg_dump").unwrap());
    let dump = succeeds(pg_dump.args(["--clean", "--if-exists", &world.postgres.url()]));
    world.db.run("update items set v = 1");
    pass_the_bound();
    world.assert_follows(&app, GROUP, "select id, v from items where grp = 2", &dump);

    let elsewhere = World::uninstalled("", &[BY_GROUP]);
    elsewhere.psql(&dump);
    let app = elsewhere.serve(&[("REDIS_URL", &world.redis.url())]);
    elsewhere.assert_follows(&app, GROUP, "select id, v from items where grp = 2", "update items set v = 2");
    assert_eq!(
        elsewhere.db.number("select count(*) from larder.larder_changes where xid > pg_current_xact_id()"),
        0
    );
}

#[test]
fn a_clone_that_shares_redis_never_mixes_with_its_original() {
    let World { db, postgres, redis, folder } = World::items();
    let serve = |database: &str| {
        let url = format!("{}{database}", postgres.url().strip_suffix("postgres").unwrap());
        let mut command = larder(&["serve", "--routes", folder.path().join("routes").to_str().unwrap()]);
        command.env("DATABASE_URL", &url).env("REDIS_URL", redis.url()).env("LARDER_MEMORY_MB", "0");
        (App::start(command).ready(), Db::connect(&url))
    };
    db.run("create database clone template postgres");
    let [(original, _), (clone, clone_db)] = ["postgres", "clone"].map(serve);
    clone_db.run("update items set v = 1");
    pass_the_bound();
    for _ in 0..2 {
        assert_eq!((value(original.warm(GROUP)), value(clone.warm(GROUP))), (json!(0), json!(1)));
    }
}

#[test]
fn a_log_that_was_truncated_or_pruned_behind_an_instance_costs_only_misses() {
    let world = World::items();
    let app = world.serve(&[]);
    for (round, loss) in (1..).zip(["truncate larder.larder_changes", "select larder.prune('0')"]) {
        app.warm(GROUP);
        app.process.signal(Signal::SIGSTOP);
        pass_the_bound();
        world.db.run(&format!("update items set v = {round}"));
        world.db.run(loss);
        assert_eq!(world.db.number("select count(*) from larder.larder_changes"), 0);
        pass_the_bound();
        app.process.signal(Signal::SIGCONT);
        assert_eq!((value(app.get(GROUP)), value(app.warm(GROUP))), (json!(round), json!(round)), "{loss}");
    }
}

#[test]
fn a_feed_that_dies_silently_stops_hits_and_shows_as_lag() {
    let bump = "-- POST /bump\n-- @public\nupdate items set v = v + 1";
    let patient = "-- GET /patient\n-- @public\n-- @fresh-within 1h\nselect v from items";
    let world = World::new(ITEMS, &[BY_GROUP, bump, patient]);
    let proxy = Proxy::to(world.postgres.port());
    let app = world.serve(&[("LARDER_FEED_URL", &world.url_at(proxy.port))]);
    app.warm(GROUP);
    app.warm("/patient");
    proxy.set(Fault::Stall);
    world.db.run("update items set v = 1");
    pass_the_bound();
    let reply = app.get(GROUP);
    assert_eq!(
        (reply.header("cache-status").to_owned(), value(reply)),
        ("Larder; fwd=bypass; detail=feed-late".into(), json!(1))
    );
    eventually("the lag shows", || app.metric("larder_feed_lag_seconds") > 0.5);

    assert_eq!(app.get("/patient").cache(), "HIT");
    assert_eq!(app.send("POST", "/bump", &[], "").status, 204);
    assert_eq!(value(app.get("/patient")), 2);

    proxy.silence_open_connections();
    proxy.set(Fault::None);
    assert_eq!(value(app.warm(GROUP)), 2);
}

#[test]
fn without_postgres_only_routes_that_allow_it_serve_their_last_copy() {
    let allowing = |path: &str, directive: &str| {
        BY_GROUP.replace("groups", path).replace("@public", &format!("@public\n-- {directive}"))
    };
    let routes = [BY_GROUP, &allowing("browser", "@max-age 60"), &allowing("brief", "@stale-if-error 2")];
    let mut world = World::new(ITEMS, &routes);
    let apps = [world.serve(&[]), world.serve(&[("LARDER_MEMORY_MB", "0")])];
    for app in &apps {
        ["/groups/1", "/browser/1", "/browser/2", "/brief/1"].iter().for_each(|path| drop(app.warm(path)));
    }
    world.db.run("update items set v = 1 where grp = 2");
    apps.iter().for_each(|app| drop(app.get_with("/groups/1", &[("cache-control", "no-cache")])));
    world.postgres.crash();
    pass_the_bound();
    for app in &apps {
        for path in ["/browser/1", "/brief/1"] {
            let reply = app.get(path);
            assert_eq!(
                (reply.status, reply.cache(), reply.header("cache-control")),
                (200, "STALE", "no-cache"),
                "{path}"
            );
        }
        for path in ["/groups/1", "/browser/2", "/browser/3"] {
            let reply = app.get(path);
            reply.problem(503, "database_unavailable");
            assert_eq!(reply.header("retry-after"), "1");
        }
    }
    eventually("the brief copy runs out", || apps[0].get("/brief/1").status == 503);
    eventually("it is not ready", || apps[0].admin("/readyz").status == 503);
    assert_eq!(apps[0].admin("/healthz").status, 200);
}

#[test]
fn a_frozen_postgres_gives_an_answer_and_never_a_hang() {
    let world = World::kitchens();
    let app = world.serve(&[("LARDER_QUERY_TIMEOUT_MS", "500")]);
    app.warm(MENU);
    let frozen = freeze(&world.postgres);
    pass_the_bound();
    let began = Instant::now();
    let replies =
        together(
            40,
            |index| if index % 2 == 0 { app.get(MENU) } else { app.call("1", "GET", "/v1/me/orders", "") },
        );
    assert!(began.elapsed() < Duration::from_secs(10));
    for (index, reply) in replies.iter().enumerate() {
        assert!(
            if index % 2 == 0 { reply.cache() == "STALE" } else { [503, 504].contains(&reply.status) },
            "{reply:?}"
        );
    }
    drop(frozen);
    app.warm(MENU);
    eventually("the pool works again", || app.call("1", "GET", "/v1/me/orders", "").status == 200);
}
