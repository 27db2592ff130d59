//! What the triggers log and skip, and how `install` widens and narrows that.

use crate::support::*;

const WIDE: &str = "create table t (id int primary key, a numeric, b json, views int default 0); insert into t values (1, 1, '1'), (2, 2, '2');";
const LOG_ROWS: &str = "select count(*) from larder.larder_changes";

fn reading(name: &str, rest: &str) -> String {
    format!("-- GET /{name}/{{n}}\n-- @public\nselect {rest} = :n")
}

#[test]
fn an_update_is_skipped_only_if_no_route_can_see_it() {
    let world = World::new(WIDE, &[&reading("all", "a::text, b from t where id")]);
    let app = world.serve(&[]);
    world.db.run("update t set views = 5; update t set a = a");
    assert_eq!(world.db.number(LOG_ROWS), 0);
    for change in ["update t set a = 1.0", "update t set b = '3'"] {
        world.assert_follows(&app, "/all/1", "select a::text, b from t where id = 1", change);
    }

    world.db.run("alter table t add later int");
    world.write_route("01.sql", &reading("later", "later from t where id"));
    world.write_route("02.sql", &reading("xmin", "xmin from t where id"));
    assert!(app.reload());
    world.assert_follows(&app, "/later/1", "select later from t where id = 1", "update t set later = 1");
    world.assert_follows(
        &app,
        "/later/1",
        "select later from t where id = 1",
        "update t set later = 2, a = 7",
    );
    assert_eq!(app.get("/xmin/1").cache(), "BYPASS");
    world.install();
    world.assert_follows(&app, "/xmin/1", "select xmin from t where id = 1", "update t set a = a");
}

#[test]
fn install_widens_for_new_routes_and_prune_narrows_for_the_ones_that_stay() {
    let world = World::new(&format!("{WIDE}{ITEMS}"), &[&reading("a", "a from t where id"), BY_GROUP]);
    let old = world.serve(&[]);
    world.write_route("00.sql", &reading("views", "views from t where id"));
    world.write_route("01.sql", &reading("by_a", "id from t where a"));
    let report = world.check();
    assert_has(&report, "not cached: the trigger on t skips the column views; run `larder install`");
    assert_has(&report, "t: rows where a = :n; column id; any row for now: run `larder install`");
    let new = world.serve(&[]);
    assert_eq!(new.get("/views/1").cache(), "BYPASS");
    world.assert_follows(&new, "/by_a/1", "select id from t where a = 1", "update t set a = 3 - a");

    // What an open transaction skipped must not commit after the wider trigger is in use.
    world.db.run("begin; update t set views = 1");
    std::thread::scope(|scope| {
        let installing = scope.spawn(|| world.install());
        throughout(500, || assert_eq!(new.get("/views/1").cache(), "BYPASS"));
        world.db.run("commit");
        installing.join().unwrap();
    });
    assert_eq!(new.warm("/views/1").ok()[0]["views"], 1);
    world.assert_follows(&old, "/a/1", "select a from t where id = 1", "update t set a = a + 1");

    world.write_route("01.sql", &reading("again", "views from t where id"));
    let stays_cached = |_| assert_ne!(new.get("/views/1").cache(), "BYPASS");
    under_load(1, stays_cached, || succeeds(&mut world.command(&["install", "--prune"], &[])));
    let logged = world.db.number(LOG_ROWS);
    world.db.run("update t set a = 9; update items set v = 9");
    assert_eq!(world.db.number(LOG_ROWS), logged);
    world.assert_follows(&new, "/views/1", "select views from t where id = 1", "update t set views = 2");
    assert_eq!([old.get("/a/1").ok()[0]["a"].clone(), old.get("/groups/2").ok()[0]["v"].clone()], [9, 9]);
}

#[test]
fn a_table_with_more_columns_than_the_mask_has_bits_misses_nothing() {
    let columns: Vec<String> = (0..70).map(|number| format!("c{number} int default 0")).collect();
    let schema = format!("create table t (id int, {}); insert into t values (1)", columns.join(", "));
    let world =
        World::new(&schema, &[&reading("all", "* from t where id"), &reading("last", "c69 from t where id")]);
    let app = world.serve(&[]);
    for column in [0, 58, 59, 60, 61, 62, 69] {
        world.assert_follows(&app, "/all/1", "table t", &format!("update t set c{column} = 1"));
    }
    world.assert_follows(&app, "/last/1", "select c69 from t", "update t set c69 = 2");
}

#[test]
fn dropping_a_column_that_is_not_a_key_costs_no_other_row_its_hits() {
    let world = World::new(WIDE, &[&reading("a", "a from t where id")]);
    let app = world.serve(&[]);
    world.db.run("alter table t drop views");
    pass_the_bound();
    app.warm("/a/2");
    world.assert_follows(&app, "/a/1", "select a from t where id = 1", "update t set a = 5 where id = 1");
    assert_eq!(app.get("/a/2").cache(), "HIT");
}
