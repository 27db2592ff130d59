//! No route settles on a plan that is far worse than the one for its values.

use crate::support::*;

const SCHEMA: &str = "
    create table events (id int primary key, even int, skewed int, later int) with (autovacuum_enabled = false);
    insert into events select n, n % 5000, case when n % 10 = 0 then n else 0 end, n % 5000 from generate_series(1, 50000) n;
    create index on events (even); create index on events (skewed); create index on events (later); analyze events;
    create table parted (like events) partition by range (id); create table part partition of parted default;
    insert into parted table events; analyze part;
    create table kinds (id int primary key); create view renamed as select id as key, even as kind from events;
    create function search(wanted int) returns setof events language sql stable as 'select * from events where wanted is null or even = wanted'";
const KEPT: &str = "-- GET /kept\n-- @public\n-- @one\n\
    select coalesce(sum(generic_plans + custom_plans), 0) as runs from pg_prepared_statements where strpos(statement, 'as ' || :mark) > 0";

#[test]
fn only_a_statement_that_any_value_suits_keeps_its_plan() {
    let cases = [
        ("events where id = :n", true),
        ("events where even = :n and :n > 0", true),
        ("events where :n = even or id = any(array[:n])", true),
        ("renamed a join renamed b using (key) where a.kind = :n", true),
        ("events where later = :n", true),
        ("events where skewed = :n", false),
        ("events where :n::int is null or even = :n", false),
        ("events where even = coalesce(:n, even)", false),
        ("events where id > :n", false),
        ("(select from events order by even limit :n) as page", false),
        ("events, (select :n::int as n) as given where n is null or even = n", false),
        ("search(:n)", false),
        ("events a join events b on b.even = a.id where a.id = :n", true),
        ("events a join kinds b on b.id = a.skewed where a.id = :n", true),
        ("events a join events b on b.skewed = a.id where a.id = :n", false),
        ("events where skewed in (select key from renamed where key = :n)", false),
        ("(values (:n::int)) as given (n) join events on skewed = n", false),
        ("abs(:n::int) as n join events on skewed = n", false),
        ("parted where skewed = :n", false),
    ];
    let route = |(index, (from, _)): (usize, &(&str, bool))| {
        format!(
            "-- GET /{index}/{{n}}\n-- @public\n-- @cache off\nselect count(*) as case_{index}_ from {from}"
        )
    };
    let routes: Vec<String> = cases.iter().enumerate().map(route).chain([KEPT.into()]).collect();
    let world = World::new(SCHEMA, &Vec::from_iter(routes.iter().map(String::as_str)));
    let app = world.serve(&[("LARDER_DB_POOL", "1")]);
    let keeps_its_plan = |index: usize| {
        let runs = || app.get(&format!("/kept?mark=case_{index}_")).ok()["runs"].clone();
        let before = runs();
        app.get(&format!("/{index}/10")).ok();
        runs() != before
    };
    for (index, (from, is_kept)) in cases.into_iter().enumerate() {
        assert_eq!(keeps_its_plan(index), is_kept, "{from}");
    }
    world.db.run("update events set later = 0 where id % 10 > 0; analyze events");
    eventually("the new statistics count", || !keeps_its_plan(4));
}
