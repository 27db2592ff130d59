//! What a route reads comes from Postgres. When in doubt, it is not cached.

use crate::support::*;

const FUNCTIONS: &str = "
    create view inner_view as select * from items; create view outer_view as select * from inner_view;
    create materialized view totals as select sum(v) from items; create sequence numbers;
    create function total() returns bigint language sql stable as 'select sum(v) from items';
    create function loose() returns bigint language sql as 'select sum(v) from items';
    create function liar() returns bigint language sql immutable as 'select sum(v) from items';
    create function dated() returns date language sql stable as 'select current_date';
    create function since(at date default current_date) returns date language sql stable as 'select at';
    create function aged(born date) returns interval language sql stable as 'select age(born)';
    create function twice(n int) returns int language sql immutable as 'select n * 2';
    create function add_total(a bigint, b int) returns bigint language sql stable as 'select total()';
    create aggregate sneaky(int) (sfunc = add_total, stype = bigint);
    create operator ### (function = add_total, leftarg = bigint, rightarg = int);
    create view offers as select * from items where '2030-01-01' > ('now'::text)::timestamptz;
    create view todays as select * from items where '2030-01-01' > ('today'::varchar)::date;
    create view labelled as select 'now'::text as label;
    create function dynamic() returns int language plpgsql stable
      as $$ declare n int; begin execute 'select max(v) from items' into n; return n; end $$;
    create function backend() returns int language sql stable as 'select pg_backend_pid()';
    create extension file_fdw; create server files foreign data wrapper file_fdw;
    create foreign table outside (n int) server files options (filename '/dev/null');";

#[test]
fn check_says_what_each_route_watches_or_why_it_is_not_cached() {
    let cases = [
        (
            "table outer_view",
            "cached\n    items: any row, because no column of it must equal a value; columns grp, id, v",
        ),
        (
            "select twice(v), to_char(v, '9'), json_build_object('a', v), current_user from items",
            "; column v\n",
        ),
        ("select (select 1 from items where false)", "cached\n    items: any row"),
        ("select 'now playing' as title", "cached\n"),
        ("-- @reads outer_view\nselect total()", "cached\n    items: any row"),
        ("-- @reads items\nselect total()", "note: @reads is not needed, and can go"),
        (
            "-- @watch items.grp = :g\nselect id from outer_view where grp = :g",
            "items: rows where grp = :g; column id\n    note: the @watch on items is not used, and can go",
        ),
        ("select v from items where grp::text = :g", "items: any row"),
        ("select total()", "cached\n    items: any row"),
        ("select liar()", "cached\n    items: any row"),
        ("select sneaky(v) from items", "items: any row, because total() reads it; all columns"),
        ("select 1 ### 2", "items: any row, because total() reads it"),
        (
            "select dynamic()",
            "not cached: dynamic() runs dynamic SQL; list all that it can read with `@reads`",
        ),
        ("-- @reads nothing\nselect dynamic()", "items: any row, because dynamic() reads it"),
        ("select query_to_xml('table items', true, true, '')", "not cached: query_to_xml() runs dynamic SQL"),
        (
            "-- @reads nothing\nselect query_to_xml('table items', true, true, '')",
            "cached\n    items: any row",
        ),
        (
            "select backend()",
            "not cached: backend() calls pg_backend_pid(), which depends on more than tables",
        ),
        ("select xmax from items", "not cached: it reads xmax"),
        ("-- @reads items\nselect loose()", "not cached: loose() is volatile"),
        ("-- @reads nothing\nselect dated()", "not cached: dated() uses the clock"),
        ("-- @reads nothing\nselect since()", "not cached: since() uses the clock"),
        ("-- @reads nothing\nselect aged('2000-01-01')", "not cached: aged() uses the clock"),
        ("-- @reads nothing\nselect total()", "cached\n    items: any row"),
        ("select now()", "not cached: now() depends on more than tables"),
        ("select current_date", "not cached: it reads the clock"),
        ("select 'now'::timestamptz", "not cached: it reads the clock"),
        ("table offers", "not cached: it reads the clock"),
        ("table todays", "not cached: it reads the clock"),
        ("table labelled", "(public)\n    cached\n"),
        ("select age(date '2000-01-01')", "not cached"),
        ("select random()", "not cached: random() is volatile"),
        ("select current_setting('work_mem')", "not cached"),
        ("select * from items tablesample system (50)", "not cached: it uses TABLESAMPLE"),
        ("table totals", "not cached: totals is a materialized view"),
        ("table outside", "not cached: outside is a foreign table"),
        ("select last_value from numbers", "not cached: numbers is a sequence"),
        ("select count(*) from pg_class", "not cached: pg_class is a system catalog"),
        ("-- @fresh-within 0s\nselect now()", "not cached"),
        (
            "-- @fresh-within 1m\nselect now(), v from items",
            "cached by time, as now() depends on more than tables\n    items: any row",
        ),
        ("-- @cache off\ntable items", "not cached: it has `@cache off`"),
    ];
    let routes: Vec<String> = cases
        .iter()
        .enumerate()
        .map(|(index, (sql, _))| format!("-- GET /{index}\n-- @public\n{sql}"))
        .collect();
    let world =
        World::new(&format!("{ITEMS}{FUNCTIONS}"), &routes.iter().map(String::as_str).collect::<Vec<_>>());
    let (report, app) = (world.check(), world.serve(&[]));
    assert_eq!(report.matches("GET /").count(), cases.len());
    for (index, (verdict, (sql, expected))) in report.split("GET /").skip(1).zip(cases).enumerate() {
        assert!(verdict.contains(expected), "{sql}\n{verdict}");
        let [_, second] = [(); 2].map(|()| app.get(&format!("/{index}?g=1")));
        assert_eq!((second.status, second.cache() == "HIT"), (200, !verdict.contains("not cached")), "{sql}");
    }
    world.assert_follows(&app, "/4", "select total()", "update items set v = 1");
    assert_eq!(app.metric("larder_routes_missing_triggers"), 0.0);
}

#[test]
fn the_clock_is_not_frozen_by_a_literal_or_a_parameter() {
    let routes = [
        "-- GET /literal\n-- @public\nselect 'now'::timestamptz as at",
        "-- GET /given\n-- @public\nselect :at::timestamptz as at",
    ];
    let world = World::new("", &routes);
    let app = world.serve(&[("LARDER_DB_POOL", "1")]);
    for path in ["/literal", "/given?at=NOW"] {
        assert_ne!(app.get(path).ok(), app.get(path).ok(), "{path}");
    }
    app.warm("/given?at=2027-01-02");
}

#[test]
fn fresh_within_lets_time_alone_cache_even_with_nothing_installed() {
    let routes = [
        "-- GET /totals\n-- @public\n-- @fresh-within 1s\ntable totals",
        "-- GET /sum\n-- @public\n-- @fresh-within 1s\nselect sum(v) from items",
    ];
    let world = World::uninstalled(&format!("{ITEMS}{FUNCTIONS}"), &routes);
    let apps = [world.serve(&[]), world.serve(&[("LARDER_MEMORY_MB", "0")])];
    let each = |check: &dyn Fn(&App, &str)| {
        apps.iter().for_each(|app| ["/totals", "/sum"].iter().for_each(|path| check(app, path)))
    };
    each(&|app, path| drop(app.warm(path)));
    world.db.run("update items set v = 1; refresh materialized view totals");
    (0..10).for_each(|_| pass_the_bound());
    each(&|app, path| assert_eq!(app.get(path).ok(), json!([{"sum": 3}])));

    world.db.run("update items set v = 2");
    assert_eq!(apps[0].get_with("/sum", &[("cache-control", "no-cache")]).ok(), json!([{"sum": 6}]));
}

#[test]
fn fresh_within_zero_confirms_each_answer() {
    let world = World::new(ITEMS, &[&BY_GROUP.replace("@public", "@public\n-- @fresh-within 0s")]);
    let app = world.serve(&[]);
    for value in 1..30 {
        world.db.run(&format!("update items set v = {value}"));
        assert_eq!(app.get("/groups/2").ok()[0]["v"], value);
        assert_eq!(app.get("/groups/2").cache(), "HIT");
    }
}

#[test]
fn a_function_that_is_wrongly_immutable_is_not_frozen_in_a_prepared_statement() {
    let schema = format!(
        "{ITEMS}{FUNCTIONS} create function wrapper() returns bigint language sql immutable as 'select total()'"
    );
    let routes = [
        "-- GET /liar\n-- @public\n-- @reads items\nselect liar()",
        "-- GET /wrapper\n-- @public\n-- @reads items\nselect wrapper()",
    ];
    let world = World::new(&schema, &routes);
    let app = world.serve(&[("LARDER_DB_POOL", "1")]);
    for name in ["liar", "wrapper"] {
        world.assert_follows(
            &app,
            &format!("/{name}"),
            &format!("select {name}()"),
            "update items set v = v + 1",
        );
    }
}

#[test]
fn a_policy_that_spells_the_clock_as_old_dumps_do_reads_it() {
    let schema = format!(
        "{ITEMS} create role app; grant select on items to app; alter table items enable row level security;
        create policy running on items using ('2030-01-01' > ('now'::text)::timestamptz)"
    );
    let world = World::uninstalled(&schema, &[BY_GROUP]);
    assert_has(&succeeds(&mut world.command(&["check", "--role", "app"], &[])), "it reads the clock");
}
