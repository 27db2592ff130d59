//! DDL is noticed within the same bound as a write.

use crate::support::*;

#[test]
fn replaced_views_functions_and_types_are_noticed() {
    let schema = format!(
        "{ITEMS} create type mood as enum ('ok'); create type pair as (a int); create schema later;
        alter role postgres set search_path = later, public;
        create view shown as select id, v from items where id = 1;
        create function inner_part() returns int language sql immutable as 'select 1';
        create function outer_part(n int) returns int language sql immutable as 'select n + inner_part()';
        create table moods (m mood, p pair, at timestamptz); insert into moods values ('ok', row(1), '2027-01-02 00:00Z');"
    );
    let query = "select shown.*, outer_part(v) as f, moods.* from shown, moods order by id";
    let world = World::new(&schema, &[&format!("-- GET /all\n-- @public\n{query}")]);
    world.db.run("set search_path = later, public");
    let app = world.serve(&[]);
    for change in [
        "create or replace view public.shown as select id, v from items where id = 2",
        "create or replace function public.outer_part(n int) returns int language sql immutable as 'select n + 10 * inner_part()'",
        "create or replace function public.inner_part() returns int language sql immutable as 'select 2'",
        "create function later.outer_part(n int) returns int language sql immutable as 'select 99'",
        "create view later.shown as select id, v from items",
        "alter type mood rename value 'ok' to 'fine'",
        "alter type pair rename attribute a to b",
        "alter table moods add column extra int default 5",
        "alter table moods rename column extra to more",
        "alter table moods alter more type int using more + 1",
        "alter table moods drop column more",
    ] {
        world.assert_follows(&app, "/all", query, change);
    }
    world.db.run("alter database postgres set timezone = 'Asia/Tokyo'");
    eventually("the new time zone is used", || app.warm("/all").ok()[0]["at"] == "2027-01-02T09:00:00+09:00");
}

#[test]
fn new_attached_detached_and_dropped_partitions_are_noticed_and_stay_cached() {
    let schema = "create table items (id int, grp int, v int default 0) partition by list (id);
        create table one partition of items for values in (1); insert into items values (1, 1);
        create table loose (like items); insert into loose values (2, 1, 0);";
    let world = World::new(
        schema,
        &[BY_GROUP, "-- GET /loose/{grp}\n-- @public\nselect v from loose where grp = :grp"],
    );
    let app = world.serve(&[]);
    for change in [
        "alter table items attach partition loose for values in (2)",
        "update loose set v = 1",
        "create table three partition of items for values in (3); insert into three values (3, 1)",
        "update three set v = 1",
        "truncate three",
        "alter table items detach partition loose concurrently",
        "drop table one",
    ] {
        world.assert_follows(&app, "/groups/1", "select id, v from items order by id", change);
    }
}

#[test]
fn changed_policies_and_memberships_are_noticed() {
    let schema = format!(
        "{ITEMS} create role app login password 'secret'; create role auditors;
        create table visible (id int); insert into visible values (1); grant select on items, visible to app;
        alter table items enable row level security;
        create policy listed on items using (id in (select id from visible));
        create policy everything on items to auditors using (true);"
    );
    let world = World::uninstalled(
        &schema,
        &["-- GET /ids\n-- @public\n-- @row-security bypass\nselect id from items order by id"],
    );
    assert_has(&succeeds(&mut world.command(&["install", "--role", "app"], &[])), "visible: any row");
    let app = world.serve(&[("DATABASE_URL", &world.url_as("app"))]);
    world.db.run("set role app");
    for change in [
        "insert into visible values (2)",
        "grant auditors to app",
        "revoke auditors from app",
        "alter policy listed on items using (id = 3)",
        "alter role app bypassrls",
        "alter role app nobypassrls",
        "alter table items disable row level security",
    ] {
        world.assert_follows(&app, "/ids", "select id from items order by id", change);
    }
    world.psql("revoke select on items from app");
    pass_the_bound();
    app.get("/ids").problem(500, "internal");
}

#[test]
fn what_can_no_longer_be_watched_is_served_from_postgres_until_install_mends_it() {
    let world = World::items();
    let app = world.serve(&[]);
    for (round, damage) in (1..).zip([
        "alter table items disable trigger all",
        "alter table items disable trigger all; alter table items enable trigger all",
        "do $$ begin execute format('drop function larder_note_%s cascade', 'items'::regclass::oid); end $$",
        "create table child () inherits (items)",
        "create table fresh (like items); insert into fresh table items; drop table items cascade; alter table fresh rename to items",
        "drop schema larder cascade",
    ]) {
        app.warm("/groups/2");
        world.db.run(damage);
        for value in [round * 10, round * 10 + 1] {
            world.db.run(&format!("update items set v = {value}"));
            pass_the_bound();
            let reply = app.get("/groups/2");
            assert_eq!((reply.cache(), &reply.ok()[0]["v"]), ("BYPASS", &json!(value)), "{damage}");
        }
        eventually("one line says how to mend it", || app.process.log().matches("run `larder install`").count() == round);
        assert_eq!(app.metric("larder_routes_missing_triggers"), 1.0);
        fails(&mut world.command(&["check", "--strict"], &[]));

        world.install();
        assert_eq!(app.warm("/groups/2").ok()[0]["v"], round * 10 + 1);
        assert_eq!(app.metric("larder_routes_missing_triggers"), 0.0);
    }
}

#[test]
fn a_write_between_disabling_and_enabling_the_trigger_is_noticed() {
    let world = World::items();
    let app = world.serve(&[]);
    let enable = world.db.run("select string_agg('enable always trigger ' || tgname, ', ') from pg_trigger where tgrelid = 'items'::regclass");
    let change = format!(
        "begin; alter table items disable trigger all; update items set v = 1; alter table items {enable}; commit"
    );
    world.assert_follows(&app, "/groups/2", "select id, v from items where grp = 2", &change);
}

#[test]
fn a_change_of_type_under_load_mends_itself() {
    let add = "-- POST /items\n-- @public\ninsert into items values (:id, :grp)";
    let world = World::new(ITEMS, &[BY_GROUP, add]);
    let app = world.serve(&[]);
    under_load(
        2,
        |_| drop(app.get("/groups/2")),
        || {
            for change in ["alter v type text using v || '!'", "alter grp type text"] {
                world.db.run(&format!("alter table items {change}"));
                eventually("it works again", || {
                    let reply = app.get("/groups/2");
                    reply.cache() == "HIT" && reply.ok()[0]["v"] == "0!"
                });
            }
        },
    );
    eventually("the write takes the new type", || {
        app.send("POST", "/items?id=4&grp=abc", &[], "").status == 204
    });
    world.assert_follows(
        &app,
        "/groups/abc",
        "select id, v from items where id = 4",
        "update items set v = 'x' where id = 4",
    );
}

#[test]
fn ddl_on_one_table_leaves_other_routes_cached_and_a_lock_blocks_no_hit() {
    let world = World::new(
        &format!("{ITEMS} create table other (n int)"),
        &[BY_GROUP, "-- GET /other\n-- @public\ntable other"],
    );
    let app = world.serve(&[]);
    app.warm("/groups/1");
    world.db.run("alter table other add m int; create temp table items (); analyze");
    world.db.run("begin; lock public.items, other");
    world.connect().run("select pg_current_xact_id()");
    throughout(300, || assert_eq!(app.get("/groups/1").cache(), "HIT"));
    world.db.run("rollback");
}

#[test]
fn what_a_function_reads_is_followed_beyond_its_reads_line() {
    let schema = "create type mood as enum ('ok'); create table a (m mood); create table b (m mood); insert into a values ('ok'), ('ok');
        create view shown as table a; create function moods() returns text language sql stable as 'select string_agg(m::text, null) from shown'";
    let world = World::new(schema, &["-- GET /moods\n-- @public\n-- @reads a\nselect moods()"]);
    world.db.run("select larder.watch_table('b')");
    let app = world.serve(&[]);
    for change in [
        "alter type mood rename value 'ok' to 'fine'",
        "create or replace view shown as table a limit 1",
        "create or replace function moods() returns text language sql stable as 'select count(*)::text from public.b'",
        "insert into b values ('fine')",
    ] {
        world.assert_follows(&app, "/moods", "select moods()", change);
    }
}
