use crate::support::*;

#[test]
fn a_wrong_watch_is_caught_and_its_entry_replaced_with_default_settings() {
    let wrong =
        "-- GET /wrong/{grp}\n-- @public\n-- @watch items.id = :grp\nselect v from items where grp = :grp";
    let world = World::new(ITEMS, &[wrong]);
    let app = world.serve(&[]);
    app.warm("/wrong/2");
    world.db.run("update items set v = 1 where grp = 2");
    eventually("the answer is mended", || app.get("/wrong/2").ok()[0]["v"] == 1);
    app.await_log("check @watch and @reads\",\"route\":\"/wrong/{grp}\"");
    assert_eq!(app.metric("larder_cache_mismatches_total"), 1.0);
    let other = world.serve(&[("LARDER_MEMORY_MB", "0"), ("LARDER_AUDIT_INTERVAL_MS", "0")]);
    assert_eq!(other.warm("/wrong/2").ok()[0]["v"], 1);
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
