//! What administrators do to a database breaks no write, and costs the cache no more than it must.

use std::process::Command;

use crate::support::*;

const GROUP_2: &str = "select id, v from items where grp = 2";

fn dump(world: &World, arguments: &[&str]) -> String {
    succeeds(Command::new(Postgres::program("pg_dump").unwrap()).args(arguments).arg(world.postgres.url()))
}

/// Writes work, answers are right, the log says what to run, and running it brings the cache back.
#[track_caller]
fn assert_install_mends(world: &World, app: &App) {
    for value in [7, 8] {
        world.connect().run(&format!("update items set v = {value}; insert into items values ({value}, 1); delete from items where id = {value}"));
        pass_the_bound();
        let reply = app.get("/groups/2");
        assert_eq!((reply.cache(), &reply.ok()[0]["v"]), ("BYPASS", &json!(value)));
    }
    app.await_log("run `larder install`");
    world.install();
    world.assert_follows(app, "/groups/2", GROUP_2, "update items set v = 9");
}

#[test]
fn a_new_owner_for_every_table_stops_the_cache_and_no_write() {
    let schema = format!(
        "create role old login password 'secret'; create role new; grant create on database postgres to old;
        grant create on schema public to old; set role old; {ITEMS} reset role"
    );
    let world = World::uninstalled(&schema, &[BY_GROUP]);
    succeeds(&mut world.command(&["install"], &[("DATABASE_URL", &world.url_as("old"))]));
    let app = world.serve(&[]);
    app.warm("/groups/2");
    world.db.run(&world.db.run(
        "select string_agg(format('alter table %I.%I owner to new', schemaname, tablename), ';') from pg_tables where tableowner = 'old'",
    ));
    assert_install_mends(&world, &app);
}

#[test]
fn the_usual_partial_dumps_restore_in_one_transaction() {
    let source = World::items();
    for arguments in [
        &["-n", "public"][..],
        &["-N", "larder"],
        &["-T", "larder.*"],
        &["-n", "public", "--no-owner", "--no-acl"],
    ] {
        let world = World::uninstalled("", &[BY_GROUP]);
        let script = dump(&source, arguments);
        let room = if script.contains("CREATE SCHEMA public") { "drop schema public;" } else { "" };
        world.psql(&format!("begin; {room}\n{script}\ncommit;"));
        assert_install_mends(&world, &world.serve(&[]));
    }
}

#[test]
fn the_documented_command_restores_a_dump_of_one_table() {
    let (source, world) = (World::items(), World::uninstalled("", &[]));
    let [file, list] = ["dump", "list"].map(|name| world.path(name).to_str().unwrap().to_owned());
    dump(&source, &["-Fc", "-t", "items", "-f", &file]);
    let restore = |arguments: &[&str]| {
        succeeds(Command::new(Postgres::program("pg_restore").unwrap()).args(arguments).arg(&file))
    };
    let kept: Vec<String> =
        restore(&["-l"]).lines().filter(|line| !line.contains("larder_note_")).map(str::to_owned).collect();
    std::fs::write(&list, kept.join("\n")).unwrap();
    restore(&["-1", "-L", &list, "-d", &world.postgres.url()]);
    assert_eq!(world.db.number("update items set v = 1; select sum(v) from items"), 3);
}

#[test]
fn no_write_waits_for_a_lock_on_the_log_and_none_is_lost() {
    let world = World::items();
    let (app, writer) = (world.serve(&[]), world.connect());
    writer.run("set lock_timeout = '1ms'");
    for (round, command) in (1..).zip(["reindex table larder.larder_changes", "lock larder.larder_changes"]) {
        app.warm("/groups/2");
        world.db.run(&format!("begin; {command}"));
        writer.run(&format!("update items set v = {round}"));
        pass_the_bound();
        assert_eq!(app.get("/groups/2").ok()[0]["v"], round);
        writer.run(&format!("begin; update items set v = {round}0"));
        world.db.run("commit");
        throughout(300, || assert_eq!(app.get("/groups/2").ok()[0]["v"], round));
        writer.run("commit");
        pass_the_bound();
        assert_eq!(
            [app.get("/groups/2"), app.warm("/groups/2")].map(|it| it.ok()[0]["v"].clone()),
            [round * 10; 2]
        );
    }
}

#[test]
fn a_long_write_in_another_database_does_not_hold_up_a_new_epoch() {
    let world = World::items();
    world.db.run("create database other");
    let other = Db::connect(&format!("{}other", world.postgres.url().strip_suffix("postgres").unwrap()));
    other.run("begin; create table a (); prepare transaction 'a'");
    other.run("begin; create table b ()");
    let app = world.serve(&[]);
    app.warm("/groups/2");
    world.db.run("vacuum full");
    pass_the_bound();
    world.assert_follows(&app, "/groups/2", GROUP_2, "update items set v = 1");
}

#[test]
fn a_table_that_refuses_a_trigger_costs_only_its_own_routes() {
    let schema = format!(
        "create role own login password 'secret'; grant create on database postgres to own; grant create on schema public to own;
        create table theirs (n int); grant select on theirs to own; alter extension plpgsql add table theirs; set role own; {ITEMS}"
    );
    let world = World::uninstalled(&schema, &[BY_GROUP, "-- GET /theirs\n-- @public\ntable theirs"]);
    let as_owner = [("DATABASE_URL", &*world.url_as("own"))];
    let report = succeeds(&mut world.command(&["install"], &as_owner));
    assert_has(&report, "public.theirs refuses a trigger, so its routes are not cached: permission denied");
    assert_has(&report, "theirs, which belongs to the extension plpgsql, has no working trigger");
    let app = world.serve(&as_owner);
    assert_eq!([app.warm("/groups/2").cache(), app.get("/theirs").cache()], ["HIT", "BYPASS"]);
}

#[test]
fn ddl_that_cannot_affect_a_route_leaves_its_entries() {
    let route = "-- GET /most\n-- @public\nselect max(v), lower('A'::varchar || count(*)) from items";
    let world = World::new(&format!("{ITEMS} create role a; create role b;"), &[route]);
    let app = world.serve(&[]);
    app.warm("/most");
    for change in [
        "grant a to b",
        "create role c superuser",
        "alter role a set work_mem = '8MB'",
        "create extension citext",
        "create extension unaccent",
        "create extension pg_trgm",
        "create schema elsewhere create table items ()",
    ] {
        world.db.run(change);
        assert_eq!(app.get_with("/most", &[("cache-control", "no-cache")]).cache(), "HIT", "{change}");
    }
}

#[test]
fn an_overload_that_takes_a_built_ins_place_is_noticed() {
    let sql = "select lower(name) as a, upper(mood::text) as b, mood > 'a' as c, name || name as d from t";
    let schema = "create type mood as enum ('a', 'b'); create table t (name varchar, mood mood); insert into t values ('A', 'b')";
    let world = World::new(schema, &[&format!("-- GET /t\n-- @public\n{sql}")]);
    let app = world.serve(&[]);
    for change in [
        "create function lower(varchar) returns text language sql immutable return 'mine'",
        "create function named(mood) returns text language sql immutable return 'x'; create cast (mood as text) with function named",
        "create function never(mood, mood) returns bool language sql immutable return false;
         create operator > (function = never, leftarg = mood, rightarg = mood)",
        "create function joined(varchar, varchar) returns text language sql immutable return 'mine';
         create operator || (function = joined, leftarg = varchar, rightarg = varchar)",
    ] {
        world.assert_follows(&app, "/t", sql, change);
    }
}

#[test]
fn open_sessions_log_right_and_precisely_after_a_key_changes_its_type_or_collation() {
    let schema = "create collation loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
        create table items (id int, grp int, v int); insert into items values (1, 1, 0), (2, 2, 0)";
    let world = World::new(schema, &[BY_GROUP]);
    let (app, writer) = (world.serve(&[]), world.connect());
    for (kind, is_precise) in [
        ("int", true),
        ("bigint", true),
        ("text collate loose", false),
        ("text collate \"C\"", true),
        ("numeric using grp::numeric", true),
    ] {
        world.db.run(&format!("alter table items alter grp type {kind}"));
        eventually("it is read again", || {
            app.get_with("/groups/1", &[("cache-control", "no-cache")]).cache() == "HIT"
        });
        app.warm("/groups/2");
        let value = writer.number("update items set v = v + 1 where id = 2 returning v");
        pass_the_bound();
        assert_eq!(
            (app.get("/groups/2").ok()[0]["v"].clone(), app.get("/groups/1").cache() == "HIT"),
            (json!(value), is_precise),
            "{kind}"
        );
    }
}

#[test]
fn triggers_that_a_fixture_enabled_again_are_named_with_the_command() {
    let world = World::items();
    let app = world.serve(&[]);
    world.db.run("alter table items disable trigger all; alter table items enable trigger all");
    let reason =
        "the triggers on items no longer fire ALWAYS, as after ENABLE TRIGGER ALL; run `larder install`";
    eventually("the status page says so", || app.admin("/status.json").text().contains(reason));
    assert_eq!(app.metric("larder_table_missing_trigger table=items"), 1.0);
    assert_install_mends(&world, &app);
}

#[test]
fn ddl_on_one_of_many_partitions_is_noticed_directly_and_behind_a_pooler() {
    let schema = "create table items (id int, grp int, v int) partition by list (id);
        do $$ begin for n in 1..50 loop execute format('create table p%s partition of items for values in (%1$s)', n); end loop; end $$;
        insert into items select n, 2, 0 from generate_series(1, 50) n";
    let world = World::new(schema, &[BY_GROUP]);
    let bouncer = Tool::pgbouncer(&world.postgres, "", "");
    for (first, url) in [(1, world.postgres.url()), (11, world.url_at(bouncer.port))] {
        let app = world.serve(&[("DATABASE_URL", &url)]);
        for (number, change) in (first..).zip([
            "truncate pN",
            "drop table pN",
            "alter table items detach partition pN",
            "begin; alter table pN disable trigger all; update pN set v = 1; alter table pN ENABLE; commit",
        ]) {
            let enable = world.db.run("select string_agg('enable always trigger ' || tgname, ', ') from pg_trigger where tgrelid = 'items'::regclass");
            let change = change.replace("ENABLE", &enable).replace("pN", &format!("p{number}"));
            world.assert_follows(&app, "/groups/2", "select id, v from items order by id", &change);
        }
    }
}

#[test]
fn an_answer_over_the_limit_stops_postgres_near_it() {
    let route = "-- POST /huge\n-- @public\nselect nextval('made'), repeat('x', 100000) from generate_series(1, 1700)";
    let world = World::new("create sequence made", &[route]);
    world.serve(&[]).send("POST", "/huge", &[], "").problem(500, "response_too_large");
    assert!((160..175).contains(&world.db.number("select last_value from made")));
}

#[test]
fn a_new_instance_starts_warm_beside_a_log_of_a_hundred_thousand_rows() {
    let world = World::items();
    let first = world.serve(&[("LARDER_MEMORY_MB", "0")]);
    first.warm("/groups/2");
    world.db.run("do $$ begin for i in 1..25 loop insert into items select n, n from generate_series(i * 4000, i * 4000 + 3999) n; commit; end loop; end $$");
    assert_eq!(world.serve(&[]).get("/groups/2").header("cache-status"), "Larder; hit; detail=redis");
}

#[test]
fn an_idle_instance_leaves_its_servers_alone_and_is_still_fresh_and_watchful() {
    let mut world = World::items();
    let app = world.serve(&[]);
    app.warm("/groups/2");
    let counts = |world: &World| {
        let statistics = redis_command(world.redis.port(), "info stats");
        let commands =
            statistics.lines().find_map(|line| line.strip_prefix("total_commands_processed:")).unwrap();
        [app.metric("larder_feed_polls_total"), commands.parse().unwrap()]
    };
    eventually("about one of each a second", || {
        let before = counts(&world);
        throughout(2000, || assert_eq!(app.admin("/readyz").status, 200));
        counts(&world).iter().zip(before).all(|(after, before)| after - before <= 5.0)
    });
    world.redis.kill();
    app.await_breaker("open");
    world.db.run("update items set v = 1");
    pass_the_bound();
    assert_eq!(app.get("/groups/2").ok()[0]["v"], 1);
}

#[test]
fn scripts_that_harden_every_object_break_no_write() {
    let schema = format!(
        "create role own login password 'secret'; grant create on database postgres to own; grant create on schema public to own;
        create role writer; set role own; {ITEMS} grant all on items to writer; reset role"
    );
    let world = World::uninstalled(&schema, &[BY_GROUP]);
    succeeds(&mut world.command(&["install"], &[("DATABASE_URL", &world.url_as("own"))]));
    let app = world.serve(&[]);
    app.warm("/groups/2");
    world.db.run(&world.db.run(
        "select string_agg(format('alter table larder.%I enable row level security, force row level security', tablename), ';')
        from pg_tables where schemaname = 'larder'",
    ));
    assert_install_mends(&world, &app);

    world.db.run("revoke execute on function set_config from public");
    world.install();
    world.assert_follows(
        &app,
        "/groups/2",
        GROUP_2,
        "set role writer; update items set v = 1; insert into items values (4, 2)",
    );
}

#[test]
fn a_tables_owner_can_add_partitions_after_everyone_loses_its_functions() {
    let schema = "create role own; grant create on schema public to own; set role own;
        create table items (id int, grp int, v int) partition by list (grp); reset role";
    let world = World::new(schema, &[BY_GROUP]);
    world.db.run("revoke execute on all functions in schema public from public");
    world.db.run("set role own; create table p partition of items default; reset role");
    world.assert_follows(&world.serve(&[]), "/groups/2", GROUP_2, "insert into items values (1, 2, 3)");
}
