//! Policies decide what each caller sees, in every cache state.

use crate::support::*;

const NOTES: &str = "-- GET /notes\n-- @optional-token\n-- @cache on\nselect body from notes order by id";
const FILES: &str = "-- GET /files\n-- @cache on\nselect name as body from files";
const ADD: &str =
    "-- POST /notes\n-- @one\ninsert into notes (team, body) values (:team, 'new') returning author";

/// `X-Cache`, then each row's `body`.
#[track_caller]
fn seen(reply: Reply) -> String {
    let rows = reply.ok();
    rows.as_array()
        .unwrap()
        .iter()
        .fold(reply.cache().to_owned(), |text, row| format!("{text} {}", row["body"].as_str().unwrap()))
}

#[test]
fn a_role_that_bypasses_row_security_is_an_error_that_names_the_ways_out() {
    let world = World::tenants(
        "create view owners as table notes; create view nested as table owners;
        create function in_sql() returns bigint language sql stable as 'select count(*) from notes';
        create function in_plpgsql() returns bigint language plpgsql as 'begin return (select count(*) from notes); end';
        create function definer() returns bigint language plpgsql security definer as 'begin return in_sql(); end';
        create function through_view() returns bigint language plpgsql as 'begin return (select count(*) from owners); end';
        create procedure clear() language plpgsql as 'begin delete from notes; end';
        create procedure clear_in_sql() language sql begin atomic delete from notes; end;
        create procedure as_owner() language sql security definer as 'delete from notes';
        create function calls() returns void language plpgsql as 'begin call clear_in_sql(); end';
        create function namesake() returns int language plpgsql as
          'declare a notes.id%type; begin select 1, notes from (select 1) as t (notes) where notes = 1; return 1; end';",
        &["-- GET /a\nselect 1"],
    );
    let write = |text: &str| world.write_route("00.sql", &format!("-- POST /a\n{text}"));
    let mut refused = vec![
        "table notes",
        "delete from notes",
        "select in_sql()",
        "select in_plpgsql()",
        "call clear()",
        "call clear_in_sql()",
        "select calls()",
        "do 'begin delete from notes; end'",
        "select from owners, notes",
    ];
    if world.db.try_run("create view invokers with (security_invoker) as table notes").is_ok() {
        refused.push("table invokers");
    }
    for sql in refused {
        write(sql);
        let error = fails(&mut world.command(&["check"], &[]));
        for part in [
            "the connection's role bypasses the row security of notes",
            "LARDER_TOKEN_ROLE",
            "`@role NAME`",
            "`@row-security bypass`",
        ] {
            assert_has(&error, part);
        }
    }
    assert_has(&fails(&mut world.command(&["serve"], &[])), "bypasses the row security");
    for text in [
        "table nested",
        "select definer()",
        "call as_owner()",
        "select namesake()",
        "select through_view()",
        "delete from owners",
        "-- @row-security bypass\ntable notes",
        "-- @role anon\ntable notes",
    ] {
        write(text);
        world.check();
    }
    for (role, error) in
        [("nobody", "there is no role \"nobody\""), ("postgres", "run `grant \"postgres\" to \"api\"`")]
    {
        write(&format!("-- @role {role}\nselect 1"));
        assert_has(&fails(&mut world.command(&["check", "--role", "api"], &[])), error);
    }
}

#[test]
fn row_security_that_is_turned_on_later_stops_a_route_that_would_skip_it() {
    let world = World::items();
    let app = world.serve(&[]);
    app.warm("/groups/1");
    world.db.run("alter table items enable row level security");
    eventually("it is refused", || app.get("/groups/1").status == 500);
    app.await_log("bypasses the row security of items");
    world.db.run("alter table items disable row level security");
    app.warm("/groups/1");
}

#[test]
fn policies_are_dependencies_directly_and_behind_a_pooler() {
    let world = World::tenants("", &[NOTES, FILES, ADD]);
    let bouncer = Tool::pgbouncer(&world.postgres, "", "default_pool_size = 2");
    let pooled = world.url_as("api").replace(&world.postgres.port().to_string(), &bouncer.port.to_string());
    let (one, two) = (token("1"), token("2"));
    for url in [world.url_as("api"), pooled] {
        redis_command(world.redis.port(), "flushall");
        let app = world.serve_tenants(&[("DATABASE_URL", &url), ("LARDER_DB_POOL", "1")]);
        let both = |token: &str| {
            ["/notes", "/files"].map(|path| seen(app.get_with(path, &[("authorization", token)])))
        };
        assert_eq!([both(&one), both(&two), both(&one)], [["MISS one"; 2], ["MISS two"; 2], ["HIT one"; 2]]);
        assert_eq!([app.get("/notes"), app.get("/notes")].map(seen), ["MISS shared", "HIT shared"]);

        app.call("2", "POST", "/notes?team=1", "").problem(403, "forbidden");
        assert_eq!(app.call("2", "POST", "/notes?team=2", "").ok()["author"], 2);
        world.db.run("insert into members values (2, 3); update files set name = name where team = 2; insert into files values (2, 'new')");
        pass_the_bound();
        assert_eq!([both(&one), both(&two)], [["HIT one"; 2], ["MISS two new"; 2]]);

        world.db.run("delete from members where person in (1, 3)");
        pass_the_bound();
        assert_eq!(both(&one), ["MISS"; 2]);
        world.db.run("insert into members values (1, 1); delete from notes where body = 'new'; delete from files where name = 'new'");
    }
    let next_client = Db::connect(
        &world.url_as("api").replace(&world.postgres.port().to_string(), &bouncer.port.to_string()),
    );
    assert_eq!(
        next_client.run("select current_user || concat(current_setting('request.jwt.claims', true))"),
        "api"
    );
}

#[test]
fn a_role_and_claims_take_no_round_trip_of_their_own() {
    let world = World::tenants("", &["-- GET /notes\ntable notes", ADD]);
    let proxy = Proxy::to(world.postgres.port());
    let url = world.url_as("api").replace(&world.postgres.port().to_string(), &proxy.port.to_string());
    let app = world.serve_tenants(&[
        ("DATABASE_URL", &url),
        ("LARDER_FEED_URL", &world.url_as("api")),
        ("LARDER_DB_POOL", "1"),
    ]);
    for (method, path, sql) in [("GET", "/notes", "rollback"), ("POST", "/notes?team=1", "commit")] {
        app.call("1", method, path, "").ok();
        proxy.take_requests();
        // With no reply, all that is sent was sent without waiting for one.
        proxy.set(Fault::Delay(60_000));
        let mut sent = String::new();
        std::thread::scope(|scope| {
            let call = scope.spawn(|| app.call("1", method, path, ""));
            eventually("the transaction's end is sent", || {
                sent.push_str(&proxy.take_requests());
                sent.contains(sql)
            });
            assert!(!call.is_finished() && sent.contains("authenticated"));
            proxy.set(Fault::None);
        });
    }
}

#[test]
fn the_key_holds_every_claim_that_the_statement_can_read() {
    let plan = "current_setting('request.jwt.claims')::json ->> 'plan'";
    let schema = format!(
        "create function frozen() returns text language sql immutable as $$ select {plan} $$;
        create function opaque() returns text language plpgsql stable as $$ begin return {plan}; end $$;
        create function built() returns text language plpgsql stable
          as $$ declare found text; begin execute 'select current_' || $q$setting('request.jwt.claims')::json ->> 'plan'$q$ into found; return found; end $$;"
    );
    let ways = [plan, "auth.jwt() ->> 'plan'", "frozen()", "opaque()", "built()", "'none'"];
    let route = |(at, sql)| {
        format!(
            "-- GET /{at}\n-- @cache on\n{}select {sql} as body",
            if at == 4 { "-- @reads nothing\n" } else { "" }
        )
    };
    let mut routes: Vec<String> = ways.into_iter().enumerate().map(route).collect();
    routes.push("-- GET /open\n-- @public\nselect auth.jwt()::text as body".into());
    let world = World::tenants(&schema, &routes.iter().map(String::as_str).collect::<Vec<_>>());
    let app = world.serve_tenants(&[("LARDER_DB_POOL", "1")]);
    let [free, paid] =
        ["free", "paid"].map(|plan| sign(json!({"sub": "1", "plan": plan, "exp": unix_time() + 600})));
    let ask =
        |path: &str| [&free, &paid, &free].map(|token| seen(app.get_with(path, &[("authorization", token)])));
    (0..5).for_each(|at| {
        assert_eq!(ask(&format!("/{at}")), ["MISS free", "MISS paid", "HIT free"], "{}", ways[at])
    });
    assert_eq!(ask("/5"), ["MISS none", "HIT none", "HIT none"]);
    assert_eq!(ask("/open")[0], r#"MISS {"role": "anon"}"#);
}

#[test]
fn a_write_sees_the_claims_with_no_role_and_leaves_none_behind() {
    let claims = "current_setting('request.jwt.claims', true)";
    let schema = format!(
        "create table seen (claims text default {claims}); create procedure note() language plpgsql as 'begin commit; insert into seen default values; end'"
    );
    let routes = [
        "-- POST /call\ncall note()",
        "-- POST /insert\ninsert into seen default values",
        "-- POST /open\n-- @public\ncall note()",
    ];
    let world = World::new(&schema, &routes);
    let app = world.serve(&[("LARDER_DB_POOL", "1")]);
    for (sub, path) in [("a", "/call"), ("b", "/insert"), ("c", "/open")] {
        assert_eq!(app.call(sub, "POST", path, "").status, 204);
    }
    assert_eq!(world.db.run("select array_agg(claims::json ->> 'sub') from seen"), "{a,b,NULL}");
}

#[test]
fn roles_have_their_own_entries_rights_and_search_paths() {
    let schema = "create schema anon authorization anon create table place (body text); insert into anon.place values ('anon');
        create table place as select 'public' as body; grant select on place to authenticated;";
    let world = World::tenants(schema, &["-- GET /place\n-- @public\ntable place"]);
    let as_other = [("LARDER_PUBLIC_ROLE", "authenticated")];
    succeeds(&mut world.command(&["install"], &as_other));
    let apps = [world.serve_tenants(&[]), world.serve_tenants(&as_other)];
    assert_eq!(apps.each_ref().map(|app| seen(app.warm("/place"))), ["HIT anon", "HIT public"]);
    world.db.run("create schema authenticated authorization authenticated create table place (body text)");
    pass_the_bound();
    assert_eq!(apps[1].get("/place").ok(), json!([]));
    world.db.run("revoke anon from api");
    pass_the_bound();
    apps[0].get("/place").problem(500, "internal");
}

#[test]
fn an_optional_token_shares_only_what_has_no_caller() {
    let route = "-- GET /who\n-- @optional-token\n-- @max-age 5\nselect concat(:auth.sub::text, '/', current_user) as body";
    let world = World::tenants("", &[route]);
    let app = world.serve_tenants(&[]);
    let (anonymous, signed_in) = (app.warm("/who"), app.call("1", "GET", "/who", ""));
    for (reply, scope, body) in
        [(anonymous, "public", "HIT /anon"), (signed_in, "private", " 1/authenticated")]
    {
        assert_eq!(
            (reply.header("cache-control"), reply.header("vary")),
            (&*format!("{scope}, max-age=5"), "Authorization, Accept-Encoding")
        );
        assert_eq!(seen(reply), body);
    }
    for bad in ["Bearer x", "Bearer", "Basic YTpi", &sign(json!({"sub": "1", "exp": 1}))] {
        assert_eq!(app.get_with("/who", &[("authorization", bad)]).status, 401);
    }
}

#[test]
fn a_precondition_is_judged_by_what_the_policies_show_its_caller() {
    let routes =
        ["-- GET /notes\nselect body from notes", "-- PUT /notes\nupdate notes set body = 'changed'"];
    let world = World::tenants("", &routes);
    let app = world.serve_tenants(&[]);
    let etag = app.call("1", "GET", "/notes", "").header("etag").to_owned();
    let put = |sub: &str| {
        app.send("PUT", "/notes", &[("authorization", &token(sub)), ("if-match", &etag)], "").status
    };
    assert_eq!([put("2"), put("1"), put("1")], [412, 204, 412]);
    assert_eq!(world.db.run("select array_agg(body order by id) from notes"), "{changed,two,shared}");
}

#[test]
fn time_is_never_suggested_or_taken_for_what_decides_access() {
    let routes = [
        "-- GET /files\n-- @public\ntable files",
        "-- GET /now\n-- @cache on\nselect now()",
        "-- GET /notes\n-- @cache on\n-- @fresh-within 60s\ntable notes",
    ];
    let world = World::tenants("create policy recent on files using (now() < '2020-01-01');", &routes);
    world.db.run("alter table members disable trigger all");
    let report = succeeds(&mut world.command(&["check"], &ROLES));
    assert_has(&report, "(public, as anon)\n    not cached: now() depends on more than tables\n");
    assert_has(&report, "not cached: the triggers on members are disabled");
    assert!(!report.contains("would cache it by time"), "{report}");
}

#[test]
fn a_token_for_the_public_role_names_no_caller_and_a_function_may_forbid() {
    let world = World::tenants(
        "create function deny() returns int language plpgsql as 'begin raise insufficient_privilege; end'",
        &[
            "-- GET /role\n-- @one\nselect current_user",
            "-- GET /deny\nselect deny()",
            "-- GET /either\n-- @optional-token\n-- @one\nselect current_user",
        ],
    );
    let app = world.serve_tenants(&[]);
    let as_role = |path: &str, role: &str| {
        app.get_with(path, &[("authorization", &sign(json!({"role": role, "exp": unix_time() + 60})))])
    };
    as_role("/role", "anon").problem(401, "invalid_token");
    assert_eq!(as_role("/either", "anon").ok()["current_user"], "anon");
    assert_eq!(as_role("/role", "service_role").ok()["current_user"], "authenticated");
    app.call("1", "GET", "/deny", "").problem(403, "forbidden");
}
