//! Every kind of write invalidates.

use crate::support::*;

const GROUP_1: &str = "select id, v from items where grp = 1 order by id";

#[test]
fn every_kind_of_statement_invalidates() {
    let schema = "create table groups (id int primary key); insert into groups values (1), (2), (3);
        create table items (id int primary key, grp int references groups on update cascade on delete cascade, v int default 0, big text);
        insert into items values (1, 1), (2, 1), (3, 2);
        create role other; grant all on items to other;";
    let whole = "-- GET /sum\n-- @public\nselect sum(v), count(*) from items";
    let world = World::new(schema, &[BY_GROUP, whole]);
    let app = world.serve(&[]);
    let mut changes = vec![
        "insert into items values (4, 1)",
        "update items set v = 1 where id = 1",
        "delete from items where id = 4",
        "update items set grp = 2 where id = 2",
        "update items set grp = 1 where id = 3",
        "update items set grp = null where id = 3",
        "insert into items values (1, 2) on conflict (id) do update set v = 7",
        "copy items (id, grp) from stdin;\n10\t1\n\\.\n",
        "update items set v = 8, big = (select string_agg(md5(n::text), '') from generate_series(1, 32768) n) where id = 1",
        "set session_replication_role = replica; update items set v = 9",
        "set role other; set search_path = pg_temp; update public.items set v = 10",
        "begin; savepoint s; update items set v = -1; rollback to s; update items set v = 11; commit",
        "begin; insert into items select n, 2 from generate_series(100, 100100) n; update items set v = 12 where id = 1; commit",
        "begin; savepoint s; update items set v = -1; rollback to s; update items set v = 13 where id = 1; commit",
        "update items set v = 14",
        "begin; update groups set id = 4 where id = 1; insert into groups values (1); insert into items values (5, 1); commit",
        "delete from groups where id = 1",
        "insert into groups values (1); insert into items values (6, 1)",
        "truncate items",
    ];
    if world.db.number("show server_version_num") >= 150_000 {
        changes.push("merge into items using (select 7 as id) s on s.id = items.id when not matched then insert values (7, 1)");
    }
    for change in changes {
        app.warm("/sum");
        world.assert_follows(&app, "/groups/1", GROUP_1, change);
        assert_eq!(app.get("/sum").ok(), world.db.rows("select sum(v), count(*) from items"), "{change}");
    }
}

#[test]
fn a_write_leaves_other_watched_values_cached() {
    let list = "-- GET /list\n-- @public\n-- @param grp = null
        select id, v from items where :grp::int[] is null or grp = any(:grp) order by id";
    let world = World::new(ITEMS, &[BY_GROUP, list]);
    let app = world.serve(&[]);
    let expected = [
        ("/groups/1", "HIT"),
        ("/list?grp=1&grp=9", "HIT"),
        ("/groups/002", "MISS"),
        ("/list?grp=1&grp=2", "MISS"),
        ("/list", "MISS"),
    ];
    expected.iter().for_each(|(path, _)| drop(app.warm(path)));
    world.db.run("update items set v = 1 where grp = 2");
    pass_the_bound();
    expected.iter().for_each(|(path, cache)| assert_eq!(app.get(path).cache(), *cache, "{path}"));
}

#[test]
fn partitions_and_inheritance_invalidate_from_either_side() {
    let schema = "create table items (id int, grp int, v int default 0) partition by range (id);
        create table low partition of items for values from (0) to (10);
        create table high partition of items for values from (10) to (99) partition by list (grp);
        create table high_rest partition of high default;
        create table parent (grp int, v int); create table child () inherits (parent);
        insert into items values (1, 1), (11, 1); insert into child values (1, 0);";
    let routes = [
        BY_GROUP,
        "-- GET /low\n-- @public\nselect v from low",
        "-- GET /parent/{grp}\n-- @public\nselect v from parent where grp = :grp",
        "-- GET /child\n-- @public\nselect v from child",
    ];
    let world = World::new(schema, &routes);
    let app = world.serve(&[]);
    world.assert_follows(&app, "/low", "select v from low", "update items set v = 1");
    for change in [
        "update high_rest set v = 2",
        "insert into low values (2, 1)",
        "update items set id = 20 where id = 1",
        "truncate high_rest",
    ] {
        world.assert_follows(&app, "/groups/1", GROUP_1, change);
    }
    world.assert_follows(&app, "/parent/1", "select v from parent", "update child set v = 1");
    world.assert_follows(&app, "/child", "select v from child", "update parent set v = 2");
    world.assert_follows(&app, "/parent/1", "select v from parent", "truncate child");
}

#[test]
fn open_and_prepared_transactions_show_exactly_when_they_commit() {
    let world = World::items();
    let app = world.serve(&[]);
    let (writer, mut current) = (world.connect(), 0);
    for (round, (pause, end, commits)) in (1..).zip([
        ("", "rollback", false),
        ("", "commit", true),
        ("prepare transaction 't'", "rollback prepared 't'", false),
        ("prepare transaction 't'", "commit prepared 't'", true),
    ]) {
        writer.run(&format!("begin; update items set v = {round} where grp = 2; {pause}"));
        // Later transactions commit first, pruning passes over it, and a read falls in between.
        world.db.run("insert into items values (9, 2); delete from items where id = 9");
        world.db.run("select larder.prune('0')");
        pass_the_bound();
        assert_eq!(app.warm("/groups/2").ok()[0]["v"], current);
        writer.run(end);
        current = if commits { round } else { current };
        pass_the_bound();
        assert_eq!(app.get("/groups/2").ok()[0]["v"], current, "{end}");
    }
}

#[test]
fn logical_replication_invalidates() {
    let (source, world) = (World::uninstalled(ITEMS, &[]), World::items());
    let app = world.serve(&[]);
    source.db.run("create publication everything for table items");
    world.db.run(&format!(
        "create subscription s connection '{}' publication everything with (copy_data = false)",
        source.postgres.url()
    ));
    app.warm("/groups/2");
    source.db.run("update items set v = 5");
    eventually("it is replicated", || world.db.number("select min(v) from items") == 5);
    pass_the_bound();
    assert_eq!(app.get("/groups/2").ok()[0]["v"], 5);
}

#[test]
fn values_that_are_equal_but_written_differently_share_a_tag() {
    let schema = "create extension citext; create type mood as enum ('ok'); create domain code as text;
        create table t (n numeric, c citext, d date, f float8, u uuid, m mood, k code, s char(4), w varchar(2), i smallint, cash money, v int);
        insert into t values (1.50, 'Ab', '2027-01-02', 0, 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', 'ok', 'x', 'a', 'ab', 7, 5, 0);";
    let columns = [
        ("n", "1.5"),
        ("c", "aB"),
        ("d", "20270102"),
        ("f", "-0"),
        ("u", "A0EEBC999C0B4EF8BB6D6BB9BD380A11"),
        ("m", "ok"),
        ("k", "x"),
        ("s", "a%20"),
        ("w", "ab"),
        ("i", "007"),
        ("cash", "5"),
    ];
    let route = |column: &str| {
        let cast = if column == "i" { "::bigint" } else { "" };
        format!("-- GET /{column}/{{x}}\n-- @public\nselect v from t where {column} = :x{cast}")
    };
    let routes = columns.map(|(column, _)| route(column));
    let world = World::new(schema, &routes.each_ref().map(String::as_str));
    let report = world.check();
    assert_has(&report, "any row, because cash is compared as another type, or as one with no hash");
    assert_eq!(report.matches("any row").count(), 1, "{report}");

    let app = world.serve(&[]);
    let paths = columns.map(|(column, value)| format!("/{column}/{value}"));
    paths.iter().for_each(|path| assert_eq!(app.warm(path).ok(), json!([{"v": 0}]), "{path}"));
    assert_eq!(app.get("/i/99999999999").ok(), json!([]));
    world.db.run("set datestyle = 'German'; update t set v = 1");
    pass_the_bound();
    paths.iter().for_each(|path| assert_eq!(app.get(path).ok(), json!([{"v": 1}]), "{path}"));
}

#[test]
fn a_slow_load_that_began_before_an_update_does_not_hide_it() {
    let schema = format!(
        "{ITEMS} create function gate() returns int language sql stable as 'select pg_advisory_xact_lock_shared(1); select 1'"
    );
    let route = "-- GET /slow\n-- @public\n-- @reads nothing\nselect v, gate() from items where id = 1";
    let world = World::new(&schema, &[route]);
    let app = world.serve(&[]);
    world.db.run("select pg_advisory_lock(1)");
    let early = raw_get(app.port, "/slow");
    eventually("the load waits", || world.db.number("select count(*) from pg_locks where not granted") == 1);
    world.db.run("update items set v = 1");
    pass_the_bound();
    let late = raw_get(app.port, "/slow");
    pass_the_bound();
    world.db.run("select pg_advisory_unlock(1)");

    assert_has(&read_all(early), "\"v\":0");
    assert_has(&read_all(late), "\"v\":1");
    assert_eq!((app.warm("/slow").ok()[0]["v"].clone(), app.queries()), (json!(1), 2.0));
}

#[test]
fn a_missing_row_is_cached_until_it_appears() {
    let world =
        World::new(ITEMS, &["-- GET /items/{id}\n-- @public\n-- @one\nselect v from items where id = :id"]);
    let app = world.serve(&[]);
    app.warm("/items/9").problem(404, "not_found");
    world.db.run("insert into items values (9, 9, 9)");
    pass_the_bound();
    assert_eq!(app.get("/items/9").ok(), json!({"v": 9}));
}

#[test]
fn a_write_waits_for_no_poll_and_only_reads_of_its_tables_do() {
    let schema = format!("{ITEMS} create table notes (id int)");
    let bound = "-- @public\n-- @fresh-within 60s";
    let routes = [
        &format!("-- GET /item\n{bound}\n-- @one\nselect v from items where id = 1"),
        &format!("-- GET /notes\n{bound}\ntable notes"),
        "-- POST /item\n-- @public\n-- @one\nupdate items set v = v + 1 where id = 1 returning v",
    ];
    let world = World::new(&schema, &routes);
    let proxy = Proxy::to(world.postgres.port());
    let feed = world.postgres.url().replace(&world.postgres.port().to_string(), &proxy.port.to_string());
    let app = world.serve(&[("LARDER_FEED_URL", &feed)]);
    ["/item", "/notes"].iter().for_each(|path| drop(app.warm(path)));
    proxy.set(Fault::Stall);
    let written = app.send("POST", "/item", &[], "").ok();
    assert_eq!(app.get("/notes").cache(), "HIT");
    assert_eq!(app.get("/item").ok(), written);
}
