//! Nothing reaches another caller through a connection or its settings.

use crate::support::*;

const TENANT: &str = "-- GET /tenant\n-- @public\n-- @one\n-- @fresh-within 1h\nselect current_setting('app.tenant') as tenant";
const SESSION: &str = "-- GET /session\n-- @public\n-- @cache off\n-- @one\nselect * from session()";
const SCHEMA: &str = "create role app; create role other; create sequence numbers;
    grant usage on sequence numbers to public;
    create function litter() returns boolean language plpgsql immutable as $$ begin
      perform set_config('app.tenant', 'littered', false), set_config('app.note', 'littered', false),
        set_config('search_path', 'pg_catalog, public', false), pg_advisory_lock(1);
      return true;
    end $$;
    create table checked (n int check (litter())); grant all on checked to public;
    create function more_litter() returns void language plpgsql as $$ begin
      perform nextval('numbers');
      execute 'prepare littered as select 1';
      execute 'declare littered cursor with hold for select 1';
      create temp table littered ();
      set session authorization other;
    end $$;
    create domain dirty as int check (litter()); create table with_domain (n int, d dirty);
    create function slot(n int) returns int language sql immutable as 'select n where litter()';
    create table parted (n int) partition by list (slot(n)); create table part partition of parted for values in (1);
    grant all on with_domain, part to public;
    create table deferred (n int); grant all on deferred to public;
    create function late_litter() returns trigger language plpgsql as 'begin perform litter(); return null; end';
    create constraint trigger late after insert on deferred initially deferred for each row execute function late_litter();
    create function session(out who text, out tenant text, out note text, out path text, out timeout text, out last bigint, out things bigint)
    language plpgsql as $$ begin
      select session_user || ' ' || current_user, nullif(current_setting('app.tenant', true), ''),
        nullif(current_setting('app.note', true), ''), current_setting('search_path'), current_setting('statement_timeout'),
        (select count(*) from pg_prepared_statements where from_sql) + (select count(*) from pg_cursors where name <> '')
        + (select count(*) from pg_class where relname = 'littered') + (select count(*) from pg_locks where locktype = 'advisory' and objid = 1)
      into who, tenant, note, path, timeout, things;
      begin last := lastval(); exception when object_not_in_prerequisite_state then null; end;
    end $$;";
const LITTERING: [(&str, &str); 8] = [
    ("GET", "select litter()"),
    ("POST", "select litter()"),
    ("POST", "insert into checked values (1)"),
    ("POST", "insert into with_domain (n) values (1)"),
    ("POST", "insert into part values (1)"),
    ("POST", "insert into deferred values (1)"),
    ("POST", "select more_litter()::text"),
    ("POST", "select nextval('numbers')"),
];

fn littering_world() -> World {
    let world = World::uninstalled(SCHEMA, &[SESSION]);
    for (index, (method, sql)) in LITTERING.iter().enumerate() {
        world.write_route(
            &format!("l{index}.sql"),
            &format!("-- {method} /{index}\n-- @public\n-- @cache off\n{sql}"),
        );
    }
    world
}

#[track_caller]
fn assert_nothing_is_left(world: &World, url: &str, who: &str, tenant: Value) {
    let app = world.serve(&[("DATABASE_URL", url), ("LARDER_DB_POOL", "1")]);
    let found = app.get("/session").ok();
    assert_eq!((&found["who"], &found["tenant"]), (&json!(who), &tenant));
    for (index, (method, sql)) in LITTERING.iter().enumerate() {
        let reply = app.send(method, &format!("/{index}"), &[], "");
        assert!(reply.status < 300, "{method} {sql}: {}", reply.text());
        assert_eq!(app.get("/session").ok(), found, "after {method} {sql}");
    }
}

#[test]
fn a_connection_goes_back_as_it_was_found_whatever_a_function_is_declared_as() {
    let world = littering_world();
    assert_nothing_is_left(&world, &world.postgres.url(), "postgres postgres", Value::Null);
    let with_options = format!("{}?options=-c%20app.tenant%3Da%20-c%20role%3Dapp", world.postgres.url());
    assert_nothing_is_left(&world, &with_options, "postgres app", json!("a"));
}

#[test]
fn what_a_pooler_has_set_survives_a_write() {
    let world = littering_world();
    let connect = "connect_query='set role app; set app.tenant = a'";
    let bouncer = Tool::pgbouncer(&world.postgres, connect, "default_pool_size = 1");
    assert_nothing_is_left(&world, &world.url_at(bouncer.port), "postgres app", json!("a"));
}

#[test]
fn instances_whose_connections_start_with_other_settings_share_no_entry() {
    let world = World::uninstalled("alter database postgres set app.tenant = 'none'", &[TENANT]);
    let bouncers = ["c", "d"]
        .map(|it| Tool::pgbouncer(&world.postgres, &format!("connect_query='set app.tenant = {it}'"), ""));
    let with_options = |tenant| format!("{}?options=-c%20app.tenant%3D{tenant}", world.postgres.url());
    for (url, tenant) in [
        (with_options("a"), "a"),
        (with_options("b"), "b"),
        (world.url_at(bouncers[0].port), "c"),
        (world.url_at(bouncers[1].port), "d"),
        (world.postgres.url(), "none"),
    ] {
        let app = world.serve(&[("DATABASE_URL", &url), ("LARDER_MEMORY_MB", "0")]);
        assert_eq!(app.warm("/tenant").ok()["tenant"], tenant);
    }
}

#[test]
fn the_stricter_statement_timeout_holds() {
    let route = "-- POST /sleep\n-- @public\n-- @one\nselect current_setting('statement_timeout') as timeout from pg_sleep(:seconds)";
    let world = World::uninstalled("", &[route]);
    for (of_role, expected) in [("1min", "5s"), ("200", "200ms")] {
        world.db.run(&format!("alter role postgres set statement_timeout = '{of_role}'"));
        let bouncer = Tool::pgbouncer(&world.postgres, "", "");
        for url in [world.postgres.url(), world.url_at(bouncer.port)] {
            let app = world.serve(&[("DATABASE_URL", &url), ("LARDER_DB_POOL", "1")]);
            for _ in 0..2 {
                assert_eq!(app.send("POST", "/sleep?seconds=0", &[], "").ok()["timeout"], expected);
            }
            if expected == "200ms" {
                app.send("POST", "/sleep?seconds=2", &[], "").problem(504, "query_timeout");
            }
        }
    }
}
