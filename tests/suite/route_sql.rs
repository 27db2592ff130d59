//! Any single statement works as a route.

use crate::support::*;

#[test]
fn any_query_answers_as_it_does_in_psql() {
    let schema = format!(
        "{ITEMS} create schema \"Café\"; create table \"Café\".\"Crème brûlée\" (größe int, \"a:b\" text); insert into \"Café\".\"Crème brûlée\" values (2, 'é');
        create type mood as enum ('ok', 'fine'); create domain positive as int check (value > 0); create type pair as (a int, b text);"
    );
    // Each is also run with `:n` written out as 2.
    let queries = [
        "with recursive t (i) as (select 1 union all select i + 1 from t where i < :n + 1) select i from t order by i desc",
        "with a as materialized (select * from items) (select id from a where grp = :n) union all (select 0) order by 1",
        "select id, sum(id) over (partition by grp order by id rows :n preceding) from items order by id desc",
        "select a[1:2] as x, a[i:j] as y, a[:n] as z, a[1: :n] as w from (select array[7, 8, 9] as a, 2 as i, 3 as j) q",
        "select $$:x$$ as a, $q$ $$ ':y $q$ as b, e'\\':z' as c, '12:30'::time as d /* :w /* :v */ */, :n::int as \"e:f\" -- :u\n",
        "select * from \"Café\".\"Crème brûlée\" where größe = :n",
        "values (1, 0.10::numeric(5, 2), 123456789012345678901234567890.000, 9007199254740993, 'NaN'::float8)",
        "table items",
        "with recursive t (i) as (select 1 union all select i % :n + 1 from t) cycle i set seen using path select * from t",
        "select * from items where false",
        "select 'ok'::mood as mood, (1, 'x')::pair as pair, array[1, null] as list, '{\"a\": 1}'::jsonb ? 'a' as has, 1 as n, 2 as j, 3 as larder_row",
        "select make_interval(days := :n) as a, make_interval(days => :n) as b",
    ];
    let routes: Vec<String> = queries
        .iter()
        .enumerate()
        .map(|(index, sql)| format!("-- GET /{index}\n-- @public\n{sql}"))
        .collect();
    let world = World::new(&schema, &routes.iter().map(String::as_str).collect::<Vec<_>>());
    let app = world.serve(&[]);
    for (index, sql) in queries.iter().enumerate() {
        let expected = world.db.run(&format!(
            "select concat('[', string_agg(row_to_json(q.*)::text, ','), ']') from ({}) q",
            sql.replace(":n ", "2 ")
                .replace(":n]", "2]")
                .replace(":n)", "2)")
                .replace(":n::", "2::")
                .replace("= :n", "= 2")
        ));
        assert_eq!(app.warm(&format!("/{index}?n=2")).text(), expected, "{sql}");
    }
}

#[test]
fn parameters_of_any_type_come_from_the_path_the_query_or_the_body() {
    let schema = "create type mood as enum ('ok', 'fine'); create domain positive as int check (value > 0);";
    let routes = [
        "-- POST /é/{text}\n-- @public\n-- @one\n-- @param mood = ok\n-- @param count = null\n-- @param moods = {}\n-- @param words = null\n-- @param exact = 0
         select :text as text, :mood::mood as mood, :count::positive as count, :moods::mood[] as moods, :words::text[] as words, :exact::numeric as exact",
        "-- PUT /body\n-- @public\n-- @one\nselect :body -> 'a' as a, :body ? 'b' as has_b, :a::jsonb as field",
        "-- GET /films/{id}\n-- @public\n-- @one\nselect :id::text as id",
        "-- GET /films/new\n-- @public\n-- @one\nselect 'the form' as id",
        "-- POST /films/old\n-- @public\n-- @status 202\nselect 1 as n",
    ];
    let world = World::new(schema, &routes);
    let app = world.serve(&[]);
    let post = |path: &str, body: &str| app.send("POST", &format!("/%C3%A9/{path}"), &[], body);
    assert_eq!(
        post("a%2Fb+'--", "").ok(),
        json!({"text": "a/b+'--", "mood": "ok", "count": null, "moods": [], "words": null, "exact": 0})
    );
    assert_eq!(
        post(
            "path?text=query&mood=fine&moods=ok&moods=fine&words=a,%22b+%5C",
            r#"{"text": "body", "mood": "fine", "count": 3}"#
        )
        .ok(),
        json!({"text": "path", "mood": "fine", "count": 3, "moods": ["ok", "fine"], "words": ["a,\"b \\"], "exact": 0})
    );
    let reply =
        post("x", "\u{feff}{\"words\": [\"NULL\", null, \"}\"], \"exact\": 0.1000000000000000000000010}\r\n");
    assert_has(reply.text(), r#""words":["NULL",null,"}"],"exact":0.1000000000000000000000010}"#);
    assert_has(&post("x?mood=sad", "").problem(400, "invalid_parameter"), "`mood` must be one of ok, fine");
    assert_has(&post("x?count=0", "").problem(422, "check_failed"), "`count`");

    assert_eq!(
        app.send("PUT", "/body", &[], r#"{"a": "x", "b": null}"#).ok(),
        json!({"a": "x", "has_b": true, "field": "x"})
    );
    app.send("PUT", "/body", &[], "").problem(400, "invalid_json");
    assert_eq!(
        ["new", "old"].map(|id| app.get(&format!("/films/{id}")).ok()["id"].clone()),
        ["the form", "old"]
    );
    assert_eq!(app.send("POST", "/films/old", &[], "").status, 202);
}

#[test]
fn writing_ctes_procedures_and_other_statements_work() {
    let schema = format!(
        "{ITEMS} create table archive (like items); create materialized view totals as select count(*) from items;
        create procedure double(inout n numeric, out at date) language sql as $$ select n * 2, date '2027-01-02' $$;"
    );
    let routes = [
        "-- POST /archive/{id}\n-- @public\nwith gone as (delete from items where id = :id returning *) insert into archive table gone returning id",
        "-- POST /quietly/{id}\n-- @public\nwith gone as (delete from items where id = :id returning *) insert into archive table gone",
        "-- POST /refresh\n-- @public\nrefresh materialized view totals",
        "-- POST /double/{n}\n-- @public\n-- @one\ncall double(:n, null)",
        "-- POST /block\n-- @public\ndo $$ begin delete from archive; end $$",
        "-- GET /show\n-- @public\nshow transaction_read_only",
    ];
    let world = World::new(&schema, &routes);
    let app = world.serve(&[]);
    let post = |path: &str| app.send("POST", path, &[], "");
    assert_eq!(post("/archive/1").ok(), json!([{"id": 1}]));
    assert_eq!([post("/quietly/2").status, post("/refresh").status], [204; 2]);
    assert_eq!(world.db.run("select count || ' ' || (select count(*) from archive) from totals"), "1 2");
    assert_eq!(post("/double/1.50").text(), r#"{"n":3.00,"at":"2027-01-02"}"#);
    assert_eq!((post("/block").status, world.db.number("select count(*) from archive")), (204, 0));
    assert_eq!(app.get("/show").ok(), json!([{"transaction_read_only": "on"}]));
}

#[test]
fn a_get_cannot_write_and_no_route_leaves_a_setting_for_the_next() {
    let schema = format!(
        "{ITEMS} create role nobody; create function wipe() returns int language sql as 'delete from items; select 1'"
    );
    let leak = "select set_config('app.user', 'one', false) as a, set_config('statement_timeout', '0', false) as b, set_config('role', 'nobody', false) as c";
    let routes = [
        "-- GET /wipe\n-- @public\nselect wipe()",
        &format!("-- GET /leak\n-- @public\n{leak}"),
        &format!("-- POST /leak\n-- @public\n{leak}"),
        "-- GET /state\n-- @public\n-- @one\nselect concat(current_setting('app.user', true), current_setting('statement_timeout'), current_user) as state",
    ];
    let world = World::new(&schema, &routes);
    let app = world.serve(&[("LARDER_DB_POOL", "1")]);
    app.get("/wipe").problem(500, "internal");
    assert_eq!(world.db.number("select count(*) from items"), 3);
    for method in ["GET", "POST"] {
        app.send(method, "/leak", &[], "").ok();
        assert_eq!(app.get("/state").ok()["state"], "5spostgres");
    }
}

#[test]
fn neither_a_trigger_nor_a_temporary_table_carries_one_callers_data_to_the_next() {
    let schema = "create table parents (who text primary key); create table children (who text references parents on delete cascade);
        create function note() returns trigger language plpgsql as $$ begin perform set_config('app.who', coalesce(new.who, old.who), false); return null; end $$;
        create trigger note after insert or delete on children for each row execute function note();
        create function collect(who text) returns setof text language plpgsql as
          $$ begin create temp table if not exists seen (name text); insert into seen values (who); return query table seen; end $$;
        insert into parents values ('a')";
    let routes = [
        "-- POST /child/{who}\n-- @public\ninsert into children values (:who)",
        "-- POST /orphan/{who}\n-- @public\ndelete from parents where who = :who",
        "-- POST /collect/{who}\n-- @public\nselect collect(:who)",
        "-- GET /who\n-- @public\n-- @one\nselect concat(current_setting('app.who', true)) as who",
    ];
    let world = World::new(schema, &routes);
    let app = world.serve(&[("LARDER_DB_POOL", "1")]);
    for path in ["/child/a", "/orphan/a"] {
        assert_eq!(
            (app.send("POST", path, &[], "").status, app.get("/who").ok()),
            (204, json!({"who": ""})),
            "{path}"
        );
    }
    for who in ["a", "b"] {
        assert_eq!(app.send("POST", &format!("/collect/{who}"), &[], "").ok(), json!([{"collect": who}]));
    }
}
