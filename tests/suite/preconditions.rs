//! `If-Match` and `If-None-Match` on writes.

use crate::support::*;

const READ: &str = "-- GET /items/{id}\n-- @public\n-- @one\nselect id, v from items where id = :id";
const CHANGE: &str = "-- PATCH /items/{id}\n-- @public\n-- @one
    update items set v = v + 1 from pg_sleep(0.02) where id = :id returning v";
const CREATE: &str = "-- PUT /items/{id}\n-- @public\n-- @one
    insert into items select :id, 1 from pg_sleep(0.02) on conflict (id) do update set v = 9 returning v";

fn statuses(count: usize, send: impl Fn(usize) -> Reply + Sync) -> Vec<u16> {
    let mut statuses = together(count, |index| send(index).status);
    statuses.sort_unstable();
    statuses
}

#[test]
fn of_six_writes_with_one_etag_one_succeeds() {
    let world = World::new(ITEMS, &[READ, CHANGE, CREATE]);
    let bouncer = Tool::pgbouncer(&world.postgres, "", "");
    let apps = [world.serve(&[]), world.serve(&[("DATABASE_URL", &world.url_at(bouncer.port))])];
    for round in 1..=3 {
        let etag = apps[0].get_with("/items/1", &[("cache-control", "no-cache")]).header("etag").to_owned();
        let change = |index: usize| apps[index % 2].send("PATCH", "/items/1", &[("if-match", &etag)], "");
        assert_eq!(statuses(6, change), [200, 412, 412, 412, 412, 412]);
        assert_eq!(world.db.number("select v from items where id = 1"), round);

        let path = format!("/items/1{round}");
        let create = |index: usize| apps[index % 2].send("PUT", &path, &[("if-none-match", "*")], "");
        assert_eq!(statuses(6, create), [200, 412, 412, 412, 412, 412]);
        assert_eq!(apps[0].get_with(&path, &[("cache-control", "no-cache")]).ok()["v"], 0);
    }
}

#[test]
fn two_writes_to_different_rows_of_one_answer_do_not_both_pass() {
    let change = "-- PATCH /groups/{grp}\n-- @public
        update items set v = v + 1 from pg_sleep(0.1) where grp = :grp and id = :id returning v";
    let world = World::new(ITEMS, &[BY_GROUP, change]);
    let app = world.serve(&[]);
    let etag = app.warm("/groups/1").header("etag").to_owned();
    let change =
        |index: usize| app.send("PATCH", &format!("/groups/1?id={}", index + 1), &[("if-match", &etag)], "");
    assert_eq!(statuses(2, change), [200, 412]);
    assert_eq!(world.db.number("select sum(v) from items"), 1);
}

#[test]
fn each_form_of_the_headers_is_judged_as_the_rfc_says() {
    let wide =
        "-- GET /items/{id}\n-- @public\n-- @one\nselect id, repeat('x', 600) from items where id = :id";
    let world = World::new(ITEMS, &[wide, CHANGE]);
    let app = world.serve(&[]);
    let etag =
        |encoding| app.get_with("/items/1", &[("accept-encoding", encoding)]).header("etag").to_owned();
    let (plain, gzip) = (etag("identity"), etag("gzip"));
    let mut writes = 0;
    for (path, header, value, status) in [
        ("/items/1", "if-match", plain.clone(), 200),
        ("/items/1", "if-match", gzip, 200),
        ("/items/1", "if-match", format!("\"other\", {plain}"), 200),
        ("/items/1", "if-match", format!("W/{plain}"), 412),
        ("/items/1", "if-match", plain.replace('"', ""), 412),
        ("/items/1", "if-match", "*".into(), 200),
        ("/items/9", "if-match", "*".into(), 412),
        ("/items/1", "if-none-match", "*".into(), 412),
        ("/items/1", "if-none-match", format!("W/{plain}"), 412),
        ("/items/1", "if-none-match", "\"other\"".into(), 200),
    ] {
        assert_eq!(app.send("PATCH", path, &[(header, &value)], "").status, status, "{header}: {value}");
        writes += i64::from(status == 200);
    }
    assert_eq!(world.db.number("select sum(v) from items"), writes);
    app.get_with("/items/1", &[("if-match", "\"other\"")]).problem(412, "precondition_failed");
}

#[test]
fn a_precondition_is_judged_by_what_this_caller_gets() {
    let routes = [
        "-- GET /mine\nselect id, v from items where grp = :auth.sub order by id",
        "-- DELETE /mine\ndelete from items where grp = :auth.sub",
    ];
    let world = World::new(ITEMS, &routes);
    let app = world.serve(&[]);
    let etag = app.call("1", "GET", "/mine", "").header("etag").to_owned();
    let delete =
        |sub| app.send("DELETE", "/mine", &[("authorization", &token(sub)), ("if-match", &etag)], "").status;
    assert_eq!([delete("2"), delete("1")], [412, 204]);
}

#[test]
fn one_that_cannot_be_judged_is_refused() {
    let routes = [
        READ,
        CHANGE,
        "-- POST /alone\n-- @public\nupdate items set v = 1",
        "-- GET /staff\n-- @require role = staff\ntable items",
        "-- POST /staff\n-- @public\nupdate items set v = 1",
        "-- GET /needs\n-- @public\nselect :n::int as n",
        "-- POST /needs\n-- @public\nupdate items set v = 1",
    ];
    let world = World::new(ITEMS, &routes);
    let app = world.serve(&[]);
    for (method, path, header, cause) in [
        ("POST", "/alone", ("if-match", "*"), "no GET route"),
        ("POST", "/staff", ("if-match", "*"), "would be refused"),
        ("POST", "/needs", ("if-none-match", "*"), "would be refused"),
        ("POST", "/needs?n=x", ("if-none-match", "*"), "would be refused"),
        ("PATCH", "/items/1", ("if-unmodified-since", "Mon, 04 Jan 2027 00:00:00 GMT"), "send If-Match"),
        ("PATCH", "/items/1", ("if-none-match", "bare"), "quoted"),
    ] {
        assert_has(&app.send(method, path, &[header], "").problem(412, "precondition_unknown"), cause);
    }
    assert_eq!(world.db.number("select sum(v) from items"), 0);
}

#[test]
fn a_412_replaces_the_cached_entry() {
    let world = World::uninstalled(ITEMS, &[&READ.replace("@one", "@one\n-- @fresh-within 1h"), CHANGE]);
    let app = world.serve(&[]);
    let old = app.warm("/items/1").header("etag").to_owned();
    world.db.run("update items set v = 5");
    app.send("PATCH", "/items/1", &[("if-match", &old)], "").problem(412, "precondition_failed");
    let current = app.get("/items/1");
    assert_eq!((current.cache(), &current.ok()["v"]), ("HIT", &json!(5)));
    assert_eq!(app.send("PATCH", "/items/1", &[("if-match", current.header("etag"))], "").ok()["v"], 6);
}
