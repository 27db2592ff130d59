//! The change log never hurts other applications, and stays small.

use std::thread;

use crate::support::*;

const LOG_ROWS: &str = "select count(*) from larder.larder_changes";

#[test]
fn writers_neither_fail_nor_queue_behind_install_or_uninstall() {
    let world = World::uninstalled(ITEMS, &[BY_GROUP]);
    let writer = world.connect();
    // Far longer than Larder waits for a lock, and far shorter than the open transaction lasts.
    writer.run("set lock_timeout = '500ms'");
    let triggers = "select count(*) from pg_trigger where tgrelid = 'items'::regclass";
    for (command, expected) in [("install", 2), ("uninstall", 0)] {
        world.db.run("begin; update items set v = 1 where id = 1");
        let mut command = world.command(&[command], &[]);
        let running = thread::spawn(move || succeeds(&mut command));
        throughout(1500, || drop(writer.run("update items set v = v + 1 where id = 2")));
        assert!(!running.is_finished());
        world.db.run("commit");
        eventually("it finishes", || {
            writer.run("update items set v = v + 1 where id = 2").is_empty() && running.is_finished()
        });
        running.join().unwrap();
        assert_eq!(world.db.number(triggers), expected);
    }
    assert_eq!(world.db.run("select to_regnamespace('larder')"), "");
}

#[test]
fn installing_again_takes_no_lock_and_keeps_what_is_there() {
    let world = World::items();
    let app = world.serve(&[]);
    app.warm("/groups/2");
    world.db.run("begin; update items set v = 1 where id = 1");
    world.install();
    world.db.run("commit");
    assert_eq!(app.get("/groups/2").cache(), "HIT");

    world.write_route("00.sql", "-- GET /items/{id}\n-- @public\nselect v from items where id = :id");
    world.install();
    let newer = world.serve(&[]);
    world.assert_follows(&app, "/groups/2", "select id, v from items where id = 3", "update items set v = 2");
    world.assert_follows(&newer, "/items/3", "select v from items where id = 3", "update items set v = 3");
}

#[test]
fn the_printed_script_does_what_install_does() {
    let world = World::uninstalled(
        "create table \"it's\" (\"a%b\" int)",
        &["-- GET /a\n-- @public\nselect * from \"it's\" where \"a%b\" = :n"],
    );
    let script = succeeds(&mut world.command(&["install", "--print"], &[]));
    assert_has(&world.check(), "run `larder install`");
    let app = world.serve(&[]);
    assert_eq!(
        (app.get("/a?n=1").cache(), world.db.run("select to_regnamespace('larder')")),
        ("BYPASS", String::new())
    );
    world.db.run(&script);
    world.psql(&script);
    world.assert_follows(&app, "/a?n=1", "table \"it's\"", "insert into \"it's\" values (1)");
}

#[test]
fn no_change_to_the_watched_column_or_the_session_fails_a_write() {
    let world = World::items();
    let writer = world.connect();
    for change in [
        "alter table items alter grp type money using grp::numeric",
        "alter table items rename grp to other",
        "alter table items drop other",
        "alter table items drop id",
        "set search_path = ''",
    ] {
        writer.run("update public.items set v = v + 1");
        writer.run(change);
        let logged = world.db.number(LOG_ROWS);
        writer.run("update public.items set v = v + 1");
        assert!(world.db.number(LOG_ROWS) > logged, "{change}");
    }
    writer.run(
        "create temp table mine (n serial); insert into mine default values; update public.items set v = 0",
    );
    assert_eq!(writer.number("select lastval()"), 1);
}

#[test]
fn serializable_writers_are_never_aborted_by_the_log() {
    let world = World::items();
    world
        .db
        .run("create table a (v int); create table b (v int); select larder.watch_table('a'), larder.watch_table('b')");
    world.db.run("alter database postgres set default_transaction_isolation = serializable");
    let app = world.serve(&[]);
    let poll = |_| drop(app.get_with("/groups/1", &[("cache-control", "no-cache")]).ok());
    under_load(1, poll, || {
        together(3, |index| {
            let (db, table) = (world.connect(), ["a", "b", "items"][index]);
            let write = if index == 2 {
                "update items set v = v + 1".into()
            } else {
                format!("insert into {table} values (1)")
            };
            (0..200)
                .for_each(|_| drop(db.run(&format!("begin; select count(*) from {table}; {write}; commit"))));
        })
    });
    assert!(world.connect().try_run("select larder.prune()").is_err());
}

#[test]
fn a_role_named_larder_keeps_its_own_tables() {
    let schema = "create role larder superuser login password 'secret'; create table log (n int); insert into log values (1)";
    let world = World::uninstalled(schema, &["-- GET /log\n-- @public\ntable log"]);
    let url = world.url_as("larder");
    succeeds(&mut world.command(&["install"], &[("DATABASE_URL", &url)]));
    assert_eq!(world.serve(&[("DATABASE_URL", &url)]).warm("/log").ok(), json!([{"n": 1}]));
    Db::connect(&url).run("create table precious as select 5 as n");
    succeeds(&mut world.command(&["uninstall"], &[]));
    assert_eq!(world.db.number("select n from larder.precious"), 5);
    assert_eq!(
        world.db.number("select count(*) from pg_proc where pronamespace = 'larder'::regnamespace"),
        0
    );
}

#[test]
fn a_bulk_write_logs_few_rows_and_larder_prunes_them() {
    let world = World::items();
    world.db.run("insert into items select n, n from generate_series(10, 20000) n");
    assert_eq!(world.db.number(LOG_ROWS), 1);
    assert_eq!(world.db.number("select larder.prune()"), 0);
    let age = "update larder.larder_snapshots set taken_at = taken_at - interval '6 minutes'";
    world.db.run(age);
    world.db.run("select larder.prune()");
    world.db.run(age);
    let app = world.serve(&[]);
    eventually("the log is empty", || {
        world.db.number(LOG_ROWS) == 0 && app.metric("larder_change_log_bytes") > 0.0
    });
}

#[test]
fn the_triggers_stop_logging_when_larder_has_been_away_and_nothing_is_stale_after() {
    let world = World::items();
    let app = world.serve(&[]);
    app.warm("/groups/1");
    app.warm("/groups/2");
    drop(app);
    world.db.run(
        "update larder.larder_epoch
         set lease = setval('larder.larder_logs_until', lease - 30 * 86400), written_by = pg_current_xact_id()",
    );
    world.db.run("update items set v = 1 where grp = 1");
    let open = world.connect();
    open.run("begin; update items set v = 2 where grp = 2");
    assert_eq!(open.number(LOG_ROWS), 0);

    let app = world.serve(&[]);
    assert_eq!(app.get("/groups/1").ok()[0]["v"], 1);
    throughout(200, || assert_eq!(app.get("/groups/2").cache(), "BYPASS"));
    open.run("commit");
    assert_eq!(
        (app.warm("/groups/1").ok()[0]["v"].clone(), app.warm("/groups/2").ok()[0]["v"].clone()),
        (json!(1), json!(2))
    );
}

#[test]
fn a_new_instance_starts_warm_from_redis_while_the_database_is_written_to() {
    let world = World::new(
        &format!("{ITEMS} create table busy (n int)"),
        &[BY_GROUP, "-- GET /busy/{n}\n-- @public\nselect count(*) from busy where n = :n"],
    );
    let first = world.serve(&[("LARDER_MEMORY_MB", "0")]);
    ["/groups/1", "/groups/2", "/busy/1"].iter().for_each(|path| drop(first.warm(path)));
    drop(first);
    // More rows than one poll reports singly.
    world.db.run("do $$ begin for i in 1..1000 loop insert into busy select generate_series(1, 450); commit; end loop; end $$");
    world.db.run("update items set v = 1 where grp = 2");
    let writer = world.connect();
    let write = |_| drop(writer.run("update items set v = v + 1 where grp = 2"));
    under_load(1, write, || {
        let second = world.serve(&[]);
        assert_eq!(second.get("/groups/1").header("cache-status"), "Larder; hit; detail=redis");
        assert_ne!(second.get("/groups/2").ok()[0]["v"], 0);
        assert_eq!(second.get("/busy/1").ok()[0]["count"], 1000);
    });
}

#[test]
fn the_owner_can_still_dump_a_database_that_a_superuser_installed_into() {
    let world = World::new(
        &format!("{ITEMS} create role owner login password 'secret'; alter table items owner to owner"),
        &[BY_GROUP],
    );
    let mut pg_dump = std::process::Command::new(Postgres::program("pg_dump").unwrap());
    assert_has(&succeeds(pg_dump.arg(world.url_as("owner"))), "COPY public.items");
}

#[test]
fn the_triggers_use_nothing_from_the_writers_search_path() {
    let world = World::new(
        &format!("{ITEMS} create table other (v int)"),
        &[BY_GROUP, "-- GET /other\n-- @public\ntable other"],
    );
    // A namesake for everything that the triggers use. Each fails if it is chosen.
    world.db.run(
        "create schema traps; create table traps.text (); create table traps.int8 ();
        do $$ declare f record; kind text; begin
          for f in
            select proname, pg_get_function_identity_arguments(oid) as arguments, prorettype::regtype as result
            from pg_proc where proname in
              ('length', 'int4pl', 'record_image_ne', 'record_image_eq', 'has_table_privilege', 'current_setting', 'set_config', 'date_part', 'now', 'pg_sequence_last_value', 'pg_current_xact_id')
            union select 'concat', 'text, text', 'text' union select 'concat', 'text, oid', 'text'
            union select 'hash_array_extended', 'int[], bigint', 'int8'
            union select 'compare', t || ', ' || t, 'bool' from unnest('{int4,text,float8}'::text[]) t
          loop
            execute format('create function traps.%I(%s) returns %s language plpgsql as %L',
              f.proname, f.arguments, f.result, 'begin raise; end');
          end loop;
          execute (
            select string_agg(format('create operator traps.%s (function = traps.compare, leftarg = %s, rightarg = %2$s)', name, t), ';')
            from unnest('{<,<=,=,>=,>,+,|}'::text[]) name, unnest('{int4,text,float8}'::text[]) t);
        end $$",
    );
    world.db.run(
        "set search_path = traps, pg_catalog;
        insert into public.items select n, n from generate_series(10, 99) n; insert into public.other values (1), (2);
        update public.items set v = 1; insert into public.other select generate_series(1, 6000)",
    );
    assert_eq!(
        world.connect().run("select count(*) || ' ' || count(tags) from larder.larder_changes"),
        "186 183"
    );
}
