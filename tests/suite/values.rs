//! Values are taken as the caller meant them, or refused.

use crate::support::*;

#[test]
fn two_different_values_for_one_parameter_are_refused_and_nothing_is_stored() {
    let route = "-- PATCH /items/{id}\n-- @public\n-- @one\n-- @param ids = {}
        update items set v = :v where id = :id or id = any(:ids) returning v";
    let world = World::new(ITEMS, &[route]);
    let app = world.serve(&[]);
    let patch = |query: &str, body: &str| app.send("PATCH", &format!("/items/1{query}"), &[], body);
    for (query, body, name) in [
        ("?v=1", r#"{"v": 100}"#, "`v`"),
        ("?v=1", r#"{"v": null}"#, "`v`"),
        ("", r#"{"v": 1, "v": 100}"#, "`v`"),
        ("?v=1&ids=1", r#"{"ids": [1, 2]}"#, "`ids`"),
    ] {
        assert_has(&patch(query, body).problem(400, "invalid_parameter"), name);
    }
    assert_eq!(world.db.number("select sum(v) from items"), 0);
    assert_eq!(patch("?v=7&ids=1", r#"{"v": 7, "ids": [1], "v": 7}"#).ok()["v"], 7);
}

#[test]
fn the_whole_body_is_never_taken_for_a_field_named_body() {
    let schema = "create table comments (body text, extra jsonb)";
    for sql in [
        "insert into comments (body) values (:body)",
        "insert into comments (body) select :body",
        "update comments set body = coalesce(:body::text, body)",
        "delete from comments where body = :body",
        "insert into comments (body) values (:body) returning :body as b",
        "insert into comments (extra, body) values (:body, :body)",
        "insert into comments (body) values ('a'), (:body)",
        "update comments set body = body || :body",
        "update comments set body = nullif(:body, 'null')",
        "with x as (select :body b) insert into comments (body) select b from x",
    ] {
        let world = World::uninstalled(schema, &[&format!("-- POST /comments\n-- @public\n{sql}")]);
        assert_has(&fails(&mut world.command(&["check"], &[])), "`:body.body`");
    }
    let route = "-- POST /comments\n-- @public\n-- @one\n-- @param body.author.\"first name\" = nobody
        insert into comments values (:body.body, :body)
        returning body, extra, :body.author.\"first name\"::text as name";
    let world = World::new(
        schema,
        &[route, "-- POST /echo\n-- @public\n-- @one\nselect coalesce(:body, '{}')::jsonb as echo"],
    );
    let app = world.serve(&[]);
    let post = |body: &str| app.send("POST", "/comments?body=ignored", &[], body);
    assert_eq!(
        post(r#"{"body": "hi"}"#).ok(),
        json!({"body": "hi", "extra": {"body": "hi"}, "name": "nobody"})
    );
    assert_eq!(post(r#"{"body": "", "author": {"first name": "é"}}"#).ok()["name"], "é");
    assert_has(&post("{}").problem(400, "missing_parameter"), "`body.body`");
    assert_has(&post(r#"{"body": "", "author": 5}"#).problem(400, "invalid_parameter"), "`author`");
    assert_eq!(app.send("POST", "/echo", &[], "[1]").ok(), json!({"echo": [1]}));

    let api = app.admin("/openapi.json").ok();
    let schema = &api["paths"]["/comments"]["post"]["requestBody"]["content"]["application/json"]["schema"];
    assert_eq!(schema["required"], json!(["body"]));
    assert_eq!(schema["properties"]["author"]["properties"]["first name"]["default"], "nobody");
}

#[test]
fn text_with_two_meanings_is_refused_wherever_it_stands() {
    let route = "-- POST /due\n-- @public\n-- @one
        -- @param due = null\n-- @param at = null\n-- @param days = null\n-- @param span = null\n-- @param cash = null
        select :due::day as due, :at::timestamptz, :days::date[] as days, :span::daterange, :cash::money";
    let world = World::new("create domain day as date", &[route]);
    let app = world.serve(&[]);
    let post = |body: Value| app.send("POST", "/due", &[], &body.to_string());
    for body in [
        json!({"due": "04.03.2027"}),
        json!({"at": "4/3/2027 10:00"}),
        json!({"days": ["2027-03-04", "04-03-27"]}),
        json!({"span": "[2027-01-01,04.03.2027)"}),
        json!({"cash": "1,50"}),
    ] {
        let name = body.as_object().unwrap().keys().next().unwrap().clone();
        assert_has(&post(body).problem(400, "invalid_parameter"), &name);
    }
    app.send("POST", "/due?due=04.03.2027", &[], "").problem(400, "invalid_parameter");
    for due in ["2027-03-13", "20270313", "03/13/2027", "13 March 2027", "2027-03-13T10:11:12Z"] {
        assert_eq!(post(json!({"due": due, "cash": "1,500.25"})).ok()["due"], "2027-03-13");
    }
}

#[test]
fn a_date_with_two_meanings_is_refused_when_the_statement_parses_it() {
    let statements = [
        "select due from jsonb_populate_record(null::notes, :body)",
        "select due from jsonb_to_record(:body) as r (version text, due date)",
        "select (:body ->> 'due')::date as due",
        "select nullif(:due, '')::date as due",
    ];
    let world = World::uninstalled("create table notes (version text, due date)", &[]);
    for (index, sql) in statements.iter().enumerate() {
        world.write_route(&format!("{index}.sql"), &format!("-- POST /{index}\n-- @public\n-- @one\n{sql}"));
    }
    let app = world.serve(&[]);
    for index in 0..statements.len() {
        let post = |due| {
            app.send("POST", &format!("/{index}"), &[], &json!({"version": "1.2.3", "due": due}).to_string())
        };
        assert_has(&post("04.03.2027").problem(400, "invalid_parameter"), "`due`");
        assert_eq!(post("2027-03-04").ok()["due"], "2027-03-04");
    }
}

#[test]
fn an_object_binds_to_a_composite_type() {
    let schema = "create type address as (city text, zip int, since date);
        create type person as (name text, homes address[], notes jsonb)";
    let route = "-- POST /echo\n-- @public\n-- @one\n-- @param home = null\n-- @param who = null
        select :home::address as home, :who::person as who";
    let world = World::new(schema, &[route]);
    let app = world.serve(&[]);
    let post = |body: &Value| app.send("POST", "/echo", &[], &body.to_string());
    let home = json!({"city": "O\"s\\lo, (x)", "zip": 1, "since": null});
    let body = json!({"home": home, "who": {"name": "", "homes": [home, null], "notes": {"a": ["\""]}}});
    assert_eq!(post(&body).ok(), body);
    assert_eq!(
        post(&json!({"home": {"zip": 1}})).ok()["home"],
        json!({"city": null, "zip": 1, "since": null})
    );
    for (home, cause) in [
        (json!({"ctiy": "Oslo"}), "only the fields city, zip, since"),
        (json!({"since": "04.03.2027"}), "`since`"),
        (json!({"zip": "x"}), "`home`"),
    ] {
        assert_has(&post(&json!({"home": home})).problem(400, "invalid_parameter"), cause);
    }
}

#[test]
fn equivalent_urls_reach_one_route_and_one_entry() {
    let routes = [
        "-- GET /café/{name}\n-- @public\n-- @one\nselect :name::text as name",
        "-- GET /th%c3%a9/a,b\n-- @public\nselect 1 as n",
    ];
    let world = World::new("", &routes);
    let app = world.serve(&[]);
    app.warm("/caf%C3%A9/a%2Fb");
    for path in ["/caf%c3%a9/a%2fb", "/%63af%C3%a9/%61%2Fb", "/x/../caf%C3%A9/./a%2Fb"] {
        let reply = read_all(raw_get(app.port, path));
        assert!(reply.contains("x-cache: HIT") && reply.ends_with(r#"{"name":"a/b"}"#), "{path}: {reply}");
    }
    assert_eq!(["/th%C3%A9/a,b", "/th%C3%A9/a%2Cb"].map(|path| app.get(path).status), [200, 404]);
}

#[test]
fn numeric_claims_keep_every_digit() {
    let routes = [
        "-- GET /me\n-- @cache on\n-- @one\nselect :auth.sub::text as sub, :auth.app.id::numeric::text as id",
        "-- GET /first\n-- @require app.id = 108000000000000000001\nselect 1 as n",
    ];
    let world = World::new("", &routes);
    let app = world.serve(&[]);
    for (id, status) in [("108000000000000000001", 200), ("108000000000000000002", 403)] {
        let claims = [format!("sub={id}"), format!("app={{\"id\": {id}}}")];
        let token =
            succeeds(&mut larder(&["token", "--sub", "", "--claim", &claims[0], "--claim", &claims[1]]));
        let get = |path: &str| app.get_with(path, &[("authorization", &format!("Bearer {}", token.trim()))]);
        assert_eq!((get("/me").ok(), get("/first").status), (json!({"sub": id, "id": id}), status));
    }
}
