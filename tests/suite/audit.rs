use crate::support::*;

/// Makes the trigger believe that it has logged the table in this transaction.
const UNLOGGED: &str = "select set_config('larder.whole_' || 'items'::regclass::oid, 'yes', true)";

#[test]
fn after_one_wrong_answer_the_route_is_not_cached_until_it_is_reloaded() {
    let schema = format!(
        "{ITEMS} create function hidden(g int) returns bigint language plpgsql stable as
         $$ declare total bigint; begin execute 'select sum(v) from it' || 'ems' into total; return total + g; end $$"
    );
    let wrong = "-- GET /wrong/{grp}\n-- @public\n-- @one\n-- @reads nothing\nselect hidden(:grp) as v";
    let timed = "-- GET /clock\n-- @public\n-- @fresh-within 1m\nselect now()";
    let world = World::new(&schema, &[wrong, timed, BY_GROUP]);
    let app = world.serve(&[]);
    (0..20).for_each(|key| drop(app.warm(&format!("/wrong/{key}"))));
    world.db.run("update items set v = 1 where grp = 2");
    let hits_by_time = |_| drop(app.get("/clock"));
    under_load(1, hits_by_time, || eventually("it is caught", || app.get("/wrong/0").ok()["v"] == 1));
    app.await_log("not cached until it is reloaded");
    for key in 0..20 {
        let reply = app.get(&format!("/wrong/{key}"));
        assert_eq!((reply.cache(), &reply.ok()["v"]), ("BYPASS", &json!(key + 1)));
    }
    assert_eq!(app.metric("larder_cache_mismatches_total"), 1.0);
    assert_has(app.admin("/status.json").text(), "the audit found a wrong answer");
    app.warm("/groups/1");

    assert!(app.reload());
    assert_eq!(app.warm("/wrong/6").ok()["v"], 7);
    world.write_route("00.sql", &wrong.replace("nothing", "items"));
    world.install();
    assert!(app.reload());
    assert_eq!(app.warm("/wrong/7").ok()["v"], 8);
}

#[test]
fn an_open_order_does_not_hide_a_wrong_value() {
    let statements = [
        "select id, v from items where id = 1 order by grp limit 20",
        "select id, v from items order by grp limit 2",
        "select sum(v * 0.1::float8) from items",
        "select string_agg(v::text, ',') from items",
        "select v, row_number() over (order by id) from items",
    ];
    let world = World::uninstalled(ITEMS, &[]);
    for (index, sql) in statements.iter().enumerate() {
        world.write_route(&format!("{index}.sql"), &format!("-- GET /{index}\n-- @public\n{sql}"));
    }
    world.install();
    let app = world.serve(&[("LARDER_AUDIT_INTERVAL_MS", "20")]);
    (0..statements.len()).for_each(|index| drop(app.warm(&format!("/{index}"))));
    world.db.run(&format!("{UNLOGGED}; update items set v = 7"));
    (0..statements.len()).for_each(|index| drop(app.until("BYPASS", &format!("/{index}"))));
}

#[test]
fn a_limit_among_ties_is_no_mismatch_when_an_unseen_change_moves_the_rows() {
    let world = World::new(ITEMS, &["-- GET /first\n-- @public\nselect id from items order by v limit 1"]);
    let app = world.serve(&[("LARDER_AUDIT_INTERVAL_MS", "20")]);
    let first = app.warm("/first").ok();
    world.db.run(&format!("{UNLOGGED}; update items set v = 0 where id = 1"));
    eventually("the audit replaces it", || app.get("/first").ok() != first);
    app.warm("/first");
    assert_eq!(app.metric("larder_cache_mismatches_total"), 0.0);
}

#[test]
fn heavy_writes_and_rows_in_no_fixed_order_raise_no_alarm() {
    let schema = format!(
        "{ITEMS} create table many as select generate_series(1, 30) as n;
        create function shuffle(int) returns float8 language internal immutable as 'drandom'"
    );
    let routes = [
        BY_GROUP,
        "-- GET /shuffled\n-- @public\nselect n, (select json_agg(m.n order by shuffle(m.n + many.n)) from many m) from many order by shuffle(n)",
        "-- GET /some\n-- @public\nselect n from many order by shuffle(n) limit 15",
        "-- GET /clock\n-- @public\n-- @fresh-within 1m\nselect now()",
    ];
    let world = World::new(&schema, &routes);
    let app = world.serve(&[("LARDER_AUDIT_INTERVAL_MS", "2")]);
    let writer = world.connect();
    let paths = ["/groups/1", "/groups/2", "/shuffled", "/some", "/clock"];
    let step = |thread: usize| match thread {
        0 => drop(writer.run("update items set v = v + 1; select pg_sleep(random() / 100)")),
        _ => drop(app.get(paths[fastrand::usize(..paths.len())]).ok()),
    };
    under_load(3, step, || eventually("many audits", || app.metric("larder_cache_audits_total") > 500.0));
    assert_eq!(app.metric("larder_cache_mismatches_total"), 0.0);
}
