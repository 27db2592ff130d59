//! The OpenAPI document: what it proves, and that generators and real answers agree with it.

use std::fs;
use std::process::Command;

use crate::support::*;

#[test]
fn openapi_describes_each_route_with_the_types_that_postgres_reports() {
    let world = World::kitchens();
    let app = world.serve(&[]);
    let api = app.admin("/openapi.json").ok();
    assert_eq!((&api["openapi"], &api["servers"][0]["url"]), (&json!("3.1.0"), &json!(app.url(""))));
    let list = &api["paths"]["/v1/kitchens"]["get"];
    assert_eq!(
        (&list["parameters"][1]["name"], &list["parameters"][1]["schema"]["default"], &list["security"]),
        (&json!("limit"), &json!(20), &json!([]))
    );
    let order = &api["paths"]["/v1/orders"]["post"];
    assert_eq!(
        order["requestBody"]["content"]["application/json"]["schema"]["required"],
        json!(["request_id", "kitchen_id", "items"])
    );
    assert_eq!(
        order["responses"]["201"]["content"]["application/json"]["schema"]["properties"]["placed_at"]["format"],
        "date-time"
    );
    assert_eq!(order["security"], json!([{"token": []}]));
    let examples = [order, &api["paths"]["/v1/kitchens/{id}/menu/{item_id}"]["patch"]];
    assert_eq!(
        examples.map(|it| it["requestBody"]["content"]["application/json"]["example"].clone()),
        [json!({"request_id": "example", "kitchen_id": 1, "items": {}}), json!({})]
    );
    assert_has(order["responses"]["409"]["description"].as_str().unwrap(), "`raised`");
    let printed = succeeds(&mut world.command(&["openapi", "--server", &app.url("")], &[]));
    assert_eq!(serde_json::from_str::<Value>(&printed).unwrap(), api);
}

/// Such as `{id: integer, tags: [string]?}`, where `?` allows null.
fn brief(schema: &Value) -> String {
    let kind = schema["type"].as_str().or(schema["type"][0].as_str()).unwrap_or("any");
    let text = match (kind, schema["properties"].as_object()) {
        ("array", _) => format!("[{}]", brief(&schema["items"])),
        (_, Some(fields)) => {
            format!(
                "{{{}}}",
                Vec::from_iter(fields.iter().map(|(name, it)| format!("{name}: {}", brief(it)))).join(", ")
            )
        }
        ("object", None) => format!("{{*: {}}}", brief(&schema["additionalProperties"])),
        _ => kind.into(),
    };
    text + if schema["type"].as_array().is_some_and(|all| all.contains(&json!("null"))) { "?" } else { "" }
}

#[test]
fn a_field_is_nested_and_not_null_just_where_the_tree_proves_it() {
    let schema = "create extension hstore; create table a (id int primary key, gone int, t text, span int4range not null);
        alter table a drop gone; create table b (id int not null, a_id int not null);
        create table parent (n int not null); create table child () inherits (parent);
        create type pair as (one int, two json); create view v as select id from a; alter view v rename id to key;
        create function pair_of(int) returns pair language sql stable as 'select id, json_build_array(id) from a where id = $1';
        create function ids() returns setof b language sql stable as 'select * from b'";
    let cases = [
        ("id from a", "integer"),
        ("t from a", "string?"),
        ("hstore('a', t) from a", "any"),
        ("now()::time", "string?"),
        ("array_to_json(array[1], null)", "[integer]?"),
        ("n from parent", "integer?"),
        ("b.id from a left join b on true", "integer?"),
        ("a.id from a left join b on true", "integer"),
        ("a.id from a right join b on true", "integer?"),
        ("b.id from a full join (b cross join v) on true", "integer?"),
        ("s.one from a left join (select 1 as one) s on false", "integer?"),
        ("id from a group by rollup (id)", "integer?"),
        ("id from a group by id", "integer"),
        ("id from a union select null", "integer?"),
        ("id from a union select 1::bigint", "integer"),
        ("count(*) + 1 from a", "integer"),
        ("max(id) from a", "integer?"),
        ("max(id) from a group by t", "integer"),
        ("max(id) filter (where id > 1) from a group by t", "integer?"),
        ("lower(span) from a", "integer?"),
        ("coalesce(t, 'none') from a", "string"),
        ("case when id > 1 then id end from a", "integer?"),
        ("(select id from a)", "integer?"),
        ("(select count(*) from a)", "integer"),
        ("(select count(*) from a having false)", "integer?"),
        ("exists (table a)", "boolean"),
        (":p::int", "integer?"),
        ("array(select id from a)", "[integer]"),
        ("array(select array[id] from a)", "[[integer]]"),
        ("json_agg(a order by t) from a", "[{id: integer, t: string?, span: string}]?"),
        ("coalesce(jsonb_agg(id), '[]') from a", "[integer]"),
        ("coalesce(json_agg(id), '{}') from a", "any"),
        ("json_agg(b) from a left join b on true group by a.id", "[{id: integer, a_id: integer}?]"),
        ("to_jsonb(v) from v", "{key: integer}"),
        ("s from (select id as \"a b\" from a) s", "{a b: integer}"),
        (
            "json_build_object('n', id, 'in', jsonb_build_object('s', 'x'))::jsonb from a",
            "{n: integer, in: {s: string}}",
        ),
        ("json_build_object(t, id) from a", "any"),
        ("json_object_agg(t, id) from a", "{*: integer}?"),
        ("json_build_object('n', 1)::text", "string"),
        ("row(id, t) from a", "{f1: integer, f2: string?}"),
        ("pair_of(1)", "{one: integer, two: [integer]}?"),
        ("a_id from ids()", "integer"),
        ("n from (with w (n) as (select id from a) table w) s", "integer"),
        (
            "n from (with recursive w (n) as (select 1 union select nullif(n, 1) from w) table w) s",
            "integer?",
        ),
    ];
    let route =
        |(at, (sql, _)): (usize, &(&str, &str))| format!("-- GET /{at}\n-- @public\n-- @one\nselect {sql}");
    let mut routes: Vec<String> = cases.iter().enumerate().map(route).collect();
    routes.push("-- POST /b\n-- It adds\n-- a row.\n-- @require role = staff\ninsert into b values (1, 1) returning id".into());
    let world = World::uninstalled(schema, &Vec::from_iter(routes.iter().map(String::as_str)));
    let api: Value = serde_json::from_str(&succeeds(&mut world.command(&["openapi"], &[]))).unwrap();
    let answer =
        |operation: &Value| operation["responses"]["200"]["content"]["application/json"]["schema"].clone();
    let found = |at: usize| {
        brief(
            answer(&api["paths"][format!("/{at}")]["get"])["properties"]
                .as_object()
                .unwrap()
                .values()
                .next()
                .unwrap(),
        )
    };
    let wrong: Vec<_> =
        (0..cases.len()).filter(|&at| found(at) != cases[at].1).map(|at| (cases[at], found(at))).collect();
    assert_eq!(wrong, []);
    let write = &api["paths"]["/b"]["post"];
    assert_eq!(brief(&answer(write)), "[{id: integer}]");
    assert_eq!(
        [&write["summary"], &write["description"]],
        ["It adds a row.", "The token's `role` must be `staff`."]
    );
}

/// Generates a client, compiles `program` with it, and has schemathesis look for an answer outside the schema.
fn check_with_standard_tools(app: &App, token: &str, program: &str) {
    let (folder, tools) = (tempfile::tempdir().unwrap(), repository("middleware/tests"));
    let run = |program: &str, arguments: &str, more: &[&str]| {
        succeeds(
            Command::new(tools.join(program))
                .args(arguments.split(' '))
                .args(more)
                .current_dir(folder.path()),
        )
    };
    std::os::unix::fs::symlink(tools.join("node_modules"), folder.path().join("node_modules")).unwrap();
    fs::write(folder.path().join("api.json"), app.admin("/openapi.json").text()).unwrap();
    let start = "import createClient from 'openapi-fetch'; import type { paths } from './api.js'; const client = createClient<paths>();";
    fs::write(folder.path().join("program.mts"), format!("{start}\n{program}")).unwrap();
    run(
        "node_modules/.bin/openapi-typescript",
        "api.json --output api.d.ts --default-non-nullable=false",
        &[],
    );
    run(
        "node_modules/.bin/tsc",
        "--strict --noEmit --module nodenext --target es2022 --types node program.mts",
        &[],
    );
    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance,response_schema_conformance";
    run(
        ".venv/bin/schemathesis",
        &format!(
            "run api.json --url {} --checks {checks} --phases examples,fuzzing --max-examples 20 --seed 1",
            app.url("")
        ),
        &["--header", &format!("Authorization: {token}")],
    );
}

#[test]
fn a_generated_client_reads_a_menu_with_no_cast() {
    let world = World::kitchens();
    let program = "const { data: menu } = await client.GET('/v1/kitchens/{id}/menu', { params: { path: { id: 7 } } });
        export const price: number = menu ? menu.items[0].price_cents : 0;
        await client.POST('/v1/orders', { body: { request_id: 'a', kitchen_id: 7, items: [{ item_id: 71, quantity: 1 }] } });";
    check_with_standard_tools(&world.serve(&[]), &token("1"), program);
}

#[test]
fn a_generated_client_signs_in_to_conduit() {
    let world = World::project("examples/conduit");
    let app = world.serve(&[]);
    app.send(
        "POST",
        "/api/users",
        &[],
        r#"{"user": {"username": "a", "email": "a@a.example", "password": "a"}}"#,
    )
    .ok();
    app.call("1", "POST", "/api/articles", r#"{"article": {"title": "a", "description": "a", "body": "a"}}"#)
        .ok();
    let program = "const { data } = await client.POST('/api/users/login', { body: { user: { email: 'a', password: 'a' } } });
        export const token: string | null | undefined = data?.user?.token;
        const { data: list } = await client.GET('/api/articles');
        export const tags: string[] | undefined = list?.articles[0]?.tagList;";
    check_with_standard_tools(&app, &token("1"), program);
}
