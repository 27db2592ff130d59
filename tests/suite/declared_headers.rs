//! `@header`, redirects, `@token`, and errors with members of their own.

use crate::support::*;

const LINKS: &str = "create table links (id int primary key, name text, url text)";

#[test]
fn headers_take_columns_as_text_in_every_cache_state() {
    let routes = [
        "-- POST /links\n-- @public\n-- @one\n-- @status 201\n-- @header Location: /links/{id}/{name}\n-- @header Set-Cookie: a={name}\n\
         -- @header Set-Cookie: b=1\ninsert into links values (:id, :name, :url) returning *",
        "-- GET /go/{id}\n-- @public\n-- @one\n-- @status 302\n-- @header Location: {url}\n-- @header X-Name: {name}\ntable links limit :id",
        "-- DELETE /links\n-- @public\n-- @header Clear-Site-Data: \"cache\"\ndelete from links",
        "-- GET /shape\n-- @public\n-- @header Content-Type: application/geo+json\nselect 1 as a",
    ];
    let world = World::new(LINKS, &routes);
    let (app, other) = (world.serve(&[]), world.serve(&[]));
    let link =
        json!({"id": 1, "name": "a/b; é\r\nCache-Control: public", "url": "https://example.com/?q=a%20b"});
    let made = app.send("POST", "/links", &[], &link.to_string());
    let escaped = "a%2Fb%3B%20%C3%A9%0D%0ACache-Control%3A%20public";
    assert_eq!(
        (made.status, made.header("location"), made.header("cache-control")),
        (201, &*format!("/links/1/{escaped}"), "no-store")
    );
    assert_eq!(Vec::from_iter(made.headers.get_all("set-cookie")), ["b=1", &format!("a={escaped}")]);
    for reply in [
        app.get("/go/1"),
        app.warm("/go/1"),
        other.warm("/go/1"),
        app.get_with("/go/1", &[("if-none-match", "*")]),
    ] {
        assert_eq!((reply.status, reply.header("location")), (302, "https://example.com/?q=a%20b"));
        assert_eq!(reply.header("x-name"), "a/b; %C3%A9%0D%0ACache-Control: public");
    }
    assert_eq!(app.get("/go/0").header("location"), "");
    assert_eq!(app.send("DELETE", "/links", &[], "").header("clear-site-data"), "\"cache\"");
    assert_eq!(Vec::from_iter(app.get("/shape").headers.get_all("content-type")), ["application/geo+json"]);
}

#[test]
fn a_route_cannot_make_an_answer_public_or_name_what_is_not_there() {
    let world = World::uninstalled(LINKS, &[]);
    for (lines, error) in [
        ("@header Cache-Control: public", "only Larder may set `cache-control`"),
        ("@header CDN-Cache-Control: max-age=60", "only Larder may set"),
        ("@header X-Accel-Expires: 60", "only Larder may set"),
        ("@header vary: Accept", "only Larder may set"),
        ("@header Access-Control-Allow-Origin: *", "only Larder may set"),
        ("@header Content-Type: text/html", "only Larder may set"),
        ("@optional-token\n-- @header Set-Cookie: a=b", "all callers would get one cookie"),
        ("@header Location /a", "`@header` cannot be read"),
        ("@header Location: /{id}", "only if there is a single row"),
        ("@one\n-- @header Location: /{nme}", "did you mean `name`?"),
        ("@status 302", "a redirect needs a Location"),
        ("@one\n-- @token jwt", "the statement has no column `jwt`"),
        ("@one\n-- @public\n-- @token name", "sign in with a POST route"),
    ] {
        world.write_route("a.sql", &format!("-- GET /a\n-- {lines}\ntable links"));
        assert_has(&fails(&mut world.command(&["check"], &[])), error);
    }
}

#[test]
fn a_write_has_a_token_signed_and_a_read_only_repeats_its_callers() {
    let routes = [
        "-- POST /in\n-- @public\n-- @one\n-- @token token 1h\nselect 1.10 as before, json_build_object('sub', 7) as token, 'é' as after",
        "-- GET /me\n-- @cache on\n-- @one\n-- @token token\nselect :auth.sub::int as id, null::text as token, :auth.exp::bigint as exp",
        "-- GET /new\n-- @one\n-- @token token\nselect json_build_object('sub', 1) as token",
    ];
    let world = World::new("", &routes);
    let app = world.serve(&[("LARDER_JWT_ISSUER", "us"), ("LARDER_JWT_AUDIENCE", "a,b")]);
    let signed = app.send("POST", "/in", &[], "");
    let token = signed.ok()["token"].as_str().unwrap().to_owned();
    assert_eq!(signed.text(), format!(r#"{{"before":1.10,"token":"{token}","after":"é"}}"#));
    let get = |path: &str| app.get_with(path, &[("authorization", &format!("Bearer {token}"))]);
    let me = [get("/me"), get("/me")][1].ok();
    assert_eq!((&me["id"], &me["token"]), (&json!(7), &json!(token)));
    assert!((3500..=3600).contains(&(me["exp"].as_u64().unwrap() - unix_time())));
    eventually("it is stored", || !redis_entries(world.redis.port()).is_empty());
    assert!(
        !redis_command(world.redis.port(), &format!("get {}", redis_entries(world.redis.port())[0]))
            .contains(&token)
    );
    get("/new").problem(500, "internal");
    let with_no_secret = [
        ("LARDER_JWT_SECRET", ""),
        ("LARDER_JWKS_URL", "http://127.0.0.1:1/"),
        ("LARDER_JWT_ISSUER", "a"),
        ("LARDER_JWT_AUDIENCE", "a"),
    ];
    assert_has(
        &fails(&mut world.command(&["serve"], &with_no_secret)),
        "signs tokens, and LARDER_JWT_SECRET is not set",
    );
}

#[test]
fn the_detail_of_a_raise_adds_members_to_the_problem() {
    let schema = "create function refuse(code text, members text) returns int language plpgsql
        as $$ begin raise 'No.' using errcode = code, detail = members; end $$";
    let world = World::new(schema, &["-- POST /a\n-- @public\nselect refuse(:code, :members)"]);
    let app = world.serve(&[]);
    let raise = |code: &str, members: &str| {
        app.send("POST", "/a", &[], &json!({"code": code, "members": members}).to_string())
    };
    let reply =
        raise("PT422", r#"{"errors": {"n": [108000000000000000001]}, "status": 200, "code": "too_many"}"#);
    assert_eq!((reply.problem(422, "too_many"), &reply.json()["status"]), ("No.".into(), &json!(422)));
    assert_has(reply.text(), r#""errors":{"n": [108000000000000000001]}"#);
    for hidden in
        [raise("PT422", "secret"), raise("PT422", r#"["secret"]"#), raise("P0001", r#"{"secret": 1}"#)]
    {
        assert!(hidden.status >= 422 && !hidden.text().contains("secret"));
    }
    assert_eq!(app.send("POST", "/a", &[], "{}").json()["errors"], json!({"code": ["is required"]}));
}
