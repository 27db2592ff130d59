//! A 4xx is for what the caller sent, a 5xx for the rest, and the log holds no value of either.

use crate::support::*;

#[test]
fn an_error_is_the_callers_only_if_a_value_that_they_sent_caused_it() {
    let schema = "create table notes (id int primary key, amount int, title varchar(9000), code varchar(3));
        create index on notes (title); insert into notes values (1, 0, 'stored-secret'), (2, 2147483647, '(');
        alter database postgres set temp_file_limit = '1MB';";
    let long: String = std::iter::repeat_with(fastrand::alphanumeric).take(8000).collect();
    let long = json!({"x": long}).to_string();
    let twice = r#"{"x": [{"id": 5}, {"id": 5}]}"#;
    let upsert = "insert into notes select * from jsonb_populate_recordset(null::notes, :x) on conflict (id) do update set amount = 1";
    let cases = [
        ("select 1 / amount as n from notes where id = :x", r#"{"x": 1}"#, 500, "log"),
        ("select :x / amount as n from notes where id = 1", r#"{"x": 0}"#, 500, "log"),
        ("select amount / :x as n from notes", r#"{"x": 0}"#, 400, "`x` causes a division by zero"),
        ("select title::int as n from notes where id = :x", r#"{"x": 1}"#, 500, "log"),
        ("select amount + 1 as n from notes where id = :x", r#"{"x": 2}"#, 500, "log"),
        ("select 'a' ~ title as n from notes where id = :x", r#"{"x": 2}"#, 500, "log"),
        ("select title ~ :x as n from notes", r#"{"x": "("}"#, 400, "`x`"),
        ("table notes limit :x", r#"{"x": -1}"#, 400, "`x` gives a negative limit"),
        ("update notes set code = title where id = :x", r#"{"x": 1}"#, 500, "log"),
        ("update notes set code = :x", r#"{"x": "sent-secret"}"#, 400, "`x` is too long"),
        ("update notes set amount = :x", r#"{"x": "sent-secret"}"#, 400, "`x` must be a whole number"),
        ("update notes set title = :x", &long, 400, "`x` is too large"),
        ("select (:body ->> 'x')::int as n", r#"{"x": "M\u00e4rz"}"#, 400, "`body`"),
        ("select (:body ->> 'x')::int as n", r#"{"x": 1e20}"#, 400, "`body`"),
        ("select 100 / (:x::int - 5) as n", r#"{"x": 5}"#, 400, "`x`"),
        ("select ln(:x::numeric - 1) as n", r#"{"x": 1}"#, 400, "`x`"),
        ("update notes set code = 'ab' || :x", r#"{"x": "cd"}"#, 400, "`x` is too long"),
        ("select to_tsquery(:x) as n", r#"{"x": "a b"}"#, 400, "`x`"),
        ("select amount + 1 as n from notes offset (:x::int - 1) * 10", r#"{"x": 1}"#, 500, "log"),
        ("select title::int as n, :x::text from notes", r#"{"x": "red"}"#, 500, "log"),
        (upsert, twice, 400, "`x` repeats a key"),
        ("select count(distinct n) from generate_series(1, :x::int) n", r#"{"x": 1000000}"#, 500, "log"),
    ];
    let world = World::uninstalled(schema, &[]);
    for (index, (sql, ..)) in cases.iter().enumerate() {
        world.write_route(&format!("{index}.sql"), &format!("-- POST /{index}\n-- @public\n{sql}"));
    }
    let app = world.serve(&[]);
    for (index, (sql, body, status, cause)) in cases.into_iter().enumerate() {
        let reply = app.send("POST", &format!("/{index}"), &[], body);
        assert_eq!(reply.status, status, "{sql}: {}", reply.text());
        assert_has(reply.json()["detail"].as_str().unwrap(), cause);
    }
    app.await_log("SQLSTATE 53400");
    assert_eq!(app.metric("larder_db_errors_total kind=unavailable"), 0.0);
    assert!(!app.process.log().contains("-secret"), "{}", app.process.log());
}
