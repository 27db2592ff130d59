//! `@upstream` routes: what is kept of an app's answers, and for whom.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;

use crate::support::*;

const PUBLIC: &str = "-- GET /pages/{id}\n-- @upstream 60s\n-- @public\n-- @vary X-Tenant";
const PRIVATE: &str = "-- GET /mine\n-- @upstream 60s";
const ROW_1: &str = "select v from items where id = 1";

/// Each answer has a new number. A test chooses its status and headers.
fn numbering(head: impl Fn(&str) -> (u16, String) + Send + Sync + 'static) -> Origin {
    let number = AtomicU64::new(0);
    Origin::new(move |target, _| {
        let (status, headers) = head(target);
        response(status, &headers, &number.fetch_add(1, SeqCst).to_string())
    })
}

fn caching(app: &App) -> String {
    app.admin("/status.json").json()["routes"][0].to_string()
}

#[test]
fn an_answer_of_any_type_is_kept_in_both_tiers_until_a_row_that_it_read_changes() {
    let schema = format!(
        "{ITEMS} create index on items (grp); create table groups (id int primary key, name text); insert into groups values (1), (2)"
    );
    let mut world = World::for_an_app(&schema, &[PUBLIC, BY_GROUP]);
    let db = world.connect();
    let origin = Origin::new(move |target, _| {
        let sql = format!(
            "select concat(v, name) from items join groups g on g.id = grp where items.id in ({}, 0)",
            &target[7..]
        );
        let headers = "Content-Type: text/html\r\nX-Frame-Options: DENY\r\nX-Request-Id: 1\r\nETag: \"a\"\r\nCache-Control: max-age=9\r\n";
        let found = db.run(&sql);
        response(
            if found.is_empty() { 404 } else { 200 },
            &(reads(&["BEGIN", &sql, "COMMIT"]) + headers),
            &format!("{found:600}"),
        )
    });
    let (app, other) = (world.serve_app(origin.port, &[]), world.serve_app(origin.port, &[]));
    let get = |app: &App, path: &str| app.get_with(path, &[("host", "shop")]);
    for app in [&app, &other] {
        eventually("a 404 is kept", || {
            (get(app, "/pages/9").cache(), app.warm("/pages/8").status) == ("HIT", 404)
        });
    }
    let (first, asked) = (get(&app, "/pages/1"), origin.count());
    eventually("it is in Redis", || redis_entries(world.redis.port()).len() == 4);
    let shared = get(&other, "/pages/1");
    let names = [
        "cache-status",
        "content-type",
        "x-frame-options",
        "x-request-id",
        "larder-reads",
        "cache-control",
        "vary",
    ];
    let vary = "Accept, Accept-Language, x-tenant, origin, Accept-Encoding";
    assert_eq!(
        names.map(|name| shared.header(name)),
        ["Larder; hit; detail=redis", "text/html", "DENY", "", "", "no-cache", vary]
    );
    assert_eq!(
        app.get_with("/pages/1", &[("host", "shop"), ("if-none-match", first.header("etag"))]).status,
        304
    );
    assert_eq!(
        app.get_with("/pages/1", &[("host", "shop"), ("accept-encoding", "br")]).header("content-encoding"),
        "br"
    );
    assert_has(&caching(&app), "groups: rows reached through items.grp");

    world.db.run("update items set v = 5 where id = 3; update groups set name = 'b' where id = 2");
    pass_the_bound();
    assert_eq!(
        (get(&app, "/pages/1").cache(), app.warm("/groups/2").ok()[0]["v"].clone()),
        ("HIT", json!(5))
    );
    world.redis.kill();
    app.await_breaker("open");
    assert_eq!((get(&app, "/pages/1").cache(), origin.count()), ("BYPASS", asked));
    for (change, text) in [
        ("update groups set name = 'a' where id = 1", "0a"),
        ("update items set grp = 2 where id = 1", "0b"),
        ("truncate groups", ""),
    ] {
        world.db.run(change);
        assert_eq!(get(&app, "/pages/1").text().trim(), text);
    }
    assert_eq!(app.metric("larder_cache_misses_total table=groups"), 1.0);
}

#[test]
fn a_fetch_carries_only_what_is_in_its_key() {
    let (world, origin) =
        (World::for_an_app(ITEMS, &[PUBLIC, PRIVATE]), numbering(|_| (200, reads(&[ROW_1]))));
    let app = world.serve_app(origin.port, &[]);
    let secret = [("authorization", "a"), ("cookie", "a=1")];
    let unkeyed = [
        ("user-agent", "zz"),
        ("x-forwarded-for", "zz"),
        ("range", "zz"),
        ("larder-report", "zz"),
        ("forwarded", "zz"),
    ];
    let keyed =
        ["accept", "accept-language", "host", "x-forwarded-proto", "x-forwarded-host", "origin", "x-tenant"];
    let shared = app.warm("/pages/1").ok();
    assert_eq!(app.get_with("/pages/1", &[&secret[..], &unkeyed].concat()).ok(), shared);
    for name in keyed {
        assert_eq!(
            app.get_with("/pages/1", &[&secret[..], &unkeyed, &[(name, "mine")]].concat()).cache(),
            "MISS",
            "{name}"
        );
        let sent = origin.last();
        assert_has(&sent, &format!("\n{name}: mine\n"));
        assert!(
            !["zz", "cookie", "authorization"].iter().any(|part| sent.contains(part))
                && sent.contains(UPSTREAM_KEY),
            "{sent}"
        );
    }
    assert_eq!(app.get("/pages/%31?a").cache(), "MISS");
    assert_has(&origin.last(), "get /pages/1?a ");

    let callers = [&secret[..], &secret[..1], &secret[1..], &[]];
    let answers = || callers.map(|headers| app.get_with("/mine", headers).text().to_owned());
    assert_eq!((BTreeSet::from(answers()).len(), answers()), (4, answers()));
    let own = app.get_with("/mine", &secret);
    assert_eq!([own.cache(), own.header("cache-control")], ["HIT", "private, no-store"]);
    assert!(own.header("vary").starts_with("Authorization, Cookie"));
}

#[test]
fn what_cannot_be_kept_goes_to_its_own_request_alone_with_the_reason() {
    let schema = format!(
        "{ITEMS} create table twice (); create schema other create table twice (); create table guarded (); alter table guarded enable row level security"
    );
    let (world, head) = (World::for_an_app(&schema, &[PUBLIC]), Arc::new(Mutex::new((200, String::new()))));
    let chosen = head.clone();
    let origin = numbering(move |_| {
        std::thread::sleep(Duration::from_millis(20));
        chosen.lock().clone()
    });
    let (app, good) = (world.serve_app(origin.port, &[]), reads(&[ROW_1]));
    let by = |database: &str, role: &str, sql: &str| {
        report(json!({"database": database, "role": role, "statements": [{"sql": sql, "values": [[]]}]}))
    };
    let many: Vec<String> = (0..201).map(|number| format!("select v as v{number} from items")).collect();
    for (at, (status, headers, reason)) in [
        (500, good.clone(), "its status was 500"),
        (302, good.clone(), "its status was 302"),
        (200, format!("{good}Set-Cookie: a=1\r\n"), "it sets a cookie"),
        (200, format!("{good}Cache-Control: max-age=1, No-Store\r\n"), "it says no-store"),
        (200, format!("{good}Cache-Control: private\r\n"), "it says private"),
        (200, String::new(), "the app sent no report"),
        (200, format!("{good}Larder-Lost: why\r\n"), "lost track: why"),
        (200, "Larder-Reads: AAAA\r\n".into(), "is not base64 of zlib"),
        (200, reads(&[]), "reported no statement"),
        (200, by("other", "postgres", ROW_1), "another database"),
        (200, by("postgres", "app", "table guarded"), "row security"),
        (200, reads(&[ROW_1, "update items set v = 1"]), "it writes"),
        (200, reads(&["with gone as (delete from items returning 1) table gone"]), "it writes or locks"),
        (200, reads(&["set role app", ROW_1]), "not a query"),
        (200, reads(&["select random()"]), "random() is volatile"),
        (200, reads(&["table twice"]), "several schemas have a `twice`"),
        (200, reads(&["select from missing where key = 'secret' and a like 'secret'"]), "does not exist"),
        (200, reads(&["select $1"]), "lacks some of its values"),
        (200, reads(&Vec::from_iter(many.iter().map(String::as_str))), "over 200 kinds"),
    ]
    .into_iter()
    .enumerate()
    {
        *head.lock() = (status, headers);
        let replies = together(4, |_| app.get(&format!("/pages/{at}")));
        assert_eq!(BTreeSet::from_iter(replies.iter().map(Reply::text)).len(), 4, "{reason}");
        for reply in replies {
            assert_eq!(
                (reply.status, reply.cache(), reply.header("cache-control")),
                (status, "BYPASS", "private, no-store"),
                "{reason}"
            );
            assert!(!reply.headers.keys().any(|name| name.as_str().starts_with("larder-")));
        }
        assert_has(&caching(&app), reason);
    }
    assert!(!(app.process.log() + &world.postgres.process().unwrap().log()).contains("secret"));

    *head.lock() = (200, format!("{good}Set-Cookie: a=1\r\n"));
    assert_eq!(
        [&[][..], &[("cookie", "a=0")]]
            .map(|headers| app.get_with("/pages/1", headers).header("set-cookie").to_owned()),
        ["a=1", ""]
    );
    *head.lock() = (
        200,
        reads(&[
            "table public.twice",
            "select case when v = 1 then 2 end from items group by case when v = 1 then 2 end",
        ]),
    );
    app.warm("/pages/1");
}

#[test]
fn a_table_with_no_trigger_is_named_with_the_command_and_floods_nothing() {
    let world = World::new(ITEMS, &[PUBLIC]);
    let origin = numbering(|_| {
        std::thread::sleep(Duration::from_millis(50));
        (200, reads(&[ROW_1]))
    });
    let app = world.serve_app(origin.port, &[]);
    together(40, |_| assert_eq!(app.get("/pages/1").cache(), "BYPASS"));
    assert!(origin.count() < 20, "{}", origin.count());
    app.await_log("run `larder install --table public.items`");
    assert_eq!(app.metric("larder_table_missing_trigger table=items"), 1.0);
    assert_has(&fails(&mut world.command(&["install", "--prune"], &[])), "also give --schema or --table");
    assert_has(&fails(&mut world.command(&["install", "--table", "itemz"], &[])), "\"itemz\" does not exist");
    succeeds(world.command(&["install", "--table", "items"], &[]).env_remove("LARDER_ROUTES"));
    app.warm("/pages/1");
}

#[test]
fn a_value_that_the_apps_session_may_read_otherwise_narrows_nothing() {
    let schema = "create table days (day date primary key, at timestamptz unique, n int unique); insert into days values ('2027-03-04', '2027-03-04', 2)";
    let statements = ["day = '04/03/2027'", "at = '2027-03-04 01:00'", "n = 1 + 1", "2 = n", "n = abs(-2)"];
    let world = World::for_an_app(schema, &[PUBLIC]);
    let origin = numbering(move |target| {
        (
            200,
            reads(&[&format!(
                "select * from days where {}",
                statements[target[7..].parse::<usize>().unwrap()]
            )]),
        )
    });
    let app = world.serve_app(origin.port, &[]);
    (0..5).for_each(|at| drop(app.warm(&format!("/pages/{at}"))));
    world.db.run("delete from days");
    pass_the_bound();
    (0..5).for_each(|at| assert_eq!(app.get(&format!("/pages/{at}")).cache(), "MISS", "{}", statements[at]));
}

#[test]
fn a_dead_or_slow_app_is_a_502_a_504_or_stale_and_its_time_bounds_an_answer() {
    let routes = ["-- GET /brief\n-- @upstream 1s\n-- @public\n-- @stale-if-error 60", PUBLIC];
    let (world, origin) = (World::for_an_app(ITEMS, &routes), numbering(|_| (200, reads(&[ROW_1]))));
    let proxy = Proxy::to(origin.port);
    let app = world.serve_app(proxy.port, &[("LARDER_UPSTREAM_TIMEOUT_MS", "1000")]);
    let first = app.warm("/brief").ok();
    eventually("it is loaded again", || app.get("/brief").ok() != first);
    for (fault, status, code) in
        [(Fault::Refuse, 502, "upstream_unavailable"), (Fault::Stall, 504, "upstream_timeout")]
    {
        proxy.set(fault);
        app.until("STALE", "/brief").ok();
        for path in ["/pages/1", "/no-route"] {
            eventually(code, || app.get(path).json()["code"] == code && app.get(path).status == status);
        }
    }
}

#[test]
fn a_large_answer_is_served_and_the_audit_finds_what_an_app_hides() {
    let (world, has_changed) = (World::for_an_app(ITEMS, &[PUBLIC]), Arc::new(AtomicBool::new(false)));
    let hidden = has_changed.clone();
    let origin = Origin::new(move |target, _| {
        response(
            200,
            &reads(&[ROW_1]),
            &if target == "/pages/large" { "x".repeat(20 << 20) } else { hidden.load(SeqCst).to_string() },
        )
    });
    let app = world.serve_app(origin.port, &[("LARDER_AUDIT_INTERVAL_MS", "20")]);
    let large = app.get("/pages/large");
    assert_eq!((large.cache(), large.bytes.len()), ("BYPASS", 20 << 20));
    app.warm("/pages/1");
    has_changed.store(true, SeqCst);
    eventually("the answer is replaced", || app.get("/pages/1").ok() == true);
    assert!(app.metric("larder_cache_mismatches_total") >= 1.0);
}

#[test]
fn a_route_or_a_setting_that_does_not_fit_an_app_is_refused() {
    let world = World::uninstalled("", &[]);
    for (text, error) in [
        ("-- GET /a\n-- @upstream", "`@upstream` cannot be read"),
        ("-- GET /a\n-- @upstream 1s\nselect 1", "it has no statement"),
        ("-- POST /a\n-- @upstream 1s", "only for GET"),
        (
            "-- GET /a\n-- @upstream 1s\n-- @require a = b",
            "`@require` is not for a route that the app answers",
        ),
        ("-- GET /a\n-- @upstream 1s\n-- @public\n-- @vary Cookie", "cannot vary by `cookie`"),
        ("-- GET /a\n-- @vary A\nselect 1", "`@vary` is only for"),
        (PRIVATE, "LARDER_UPSTREAM is not set"),
    ] {
        world.write_route("a.sql", text);
        assert_has(&fails(&mut world.command(&["serve"], &[])), error);
    }
    for (url, key, error) in [
        ("http://127.0.0.1:1", "short", "32 bytes or more"),
        ("http://127.0.0.1:1/api", UPSTREAM_KEY, "with no path"),
    ] {
        assert_has(
            &fails(&mut world.command(&["serve"], &[("LARDER_UPSTREAM", url), ("LARDER_UPSTREAM_KEY", key)])),
            error,
        );
    }
}

#[test]
fn a_private_answer_ends_with_its_time_even_if_the_app_is_dead() {
    let world = World::for_an_app(ITEMS, &["-- GET /mine\n-- @upstream 1s\n-- @stale-if-error 600"]);
    let origin = numbering(|_| (200, reads(&[ROW_1]) + "X-Accel-Redirect: /files/1\r\n"));
    let proxy = Proxy::to(origin.port);
    let app = world.serve_app(proxy.port, &[]);
    assert_eq!(app.warm("/mine").header("x-accel-redirect"), "/files/1");
    proxy.set(Fault::Refuse);
    eventually("it has ended", || app.get("/mine").status == 502);
}

#[test]
fn a_name_with_two_meanings_inside_a_function_is_not_kept() {
    let schema = format!(
        "{ITEMS} create schema other; create table other.items (like items);
        create function total() returns bigint language sql stable as 'select sum(v) from items'"
    );
    let (world, origin) =
        (World::for_an_app(&schema, &[PUBLIC]), numbering(|_| (200, reads(&["select total()"]))));
    let app = world.serve_app(origin.port, &[]);
    assert_eq!([(); 2].map(|()| app.get("/pages/1").cache().to_owned()), ["BYPASS"; 2]);
    assert_has(&caching(&app), "several schemas have a `items`");
}
