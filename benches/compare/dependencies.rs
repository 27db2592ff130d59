//! What it costs to know the rows that an answer depends on.

use crate::race::{contender, race};
use crate::report::{Report, Target};
use crate::stage::{Stage, while_writing};
use crate::support::assert_has;
use crate::wrk::Request;

const SCHEMA: &str = "
    create table cities as select n as id, 'City ' || n as name from generate_series(0, 999) n;
    create table authors as select n as id, n % 1000 as city_id, 'Author ' || n as name from generate_series(0, 199999) n;
    create table books as select n as id, n * 7 % 100000 as author_id, 'Book ' || n as title from generate_series(0, 99999) n;
    create table shelves as select n / 100 as wide, n / 10 as narrow, n as book_id from generate_series(0, 99999) n;
    alter table cities add primary key (id); alter table authors add primary key (id); alter table books add primary key (id);
    create index on shelves (wide); create index on shelves (narrow);
    analyze cities, authors, books, shelves";
const JOINS: &str = "select title, a.name, c.name as city from shelves join books b on b.id = book_id
    join authors a on a.id = author_id join cities c on c.id = city_id";
/// It depends on a hundred authors, none of them with an id over 100,000.
const TAGS: &str = "select max(a.name) from shelves join books b on b.id = book_id join authors a on a.id = author_id where wide = :id";

pub fn costs(stage: &mut Stage, report: &mut Report) {
    let (world, db) = (&stage.world, &stage.world.db);
    db.run(SCHEMA);
    for (name, sql) in [
        ("tags", TAGS.to_owned()),
        ("plain", "select name as max from cities where id = :id".into()),
        ("joins", format!("{JOINS} where narrow = :id and :n::bigint > 0")),
    ] {
        world.write_route(&format!("bench_{name}.sql"), &format!("-- GET /{name}/{{id}}\n-- @public\n{sql}"));
    }
    world.install();
    // The same statement on copies whose triggers log no keys.
    let mut unbound =
        format!("-- GET /unbound/{{id}}\n-- @public\n{JOINS} where narrow = :id and :n::bigint > 0");
    for table in ["shelves", "books", "authors", "cities"] {
        db.run(&format!(
            "create table whole_{table} (like {table} including all); insert into whole_{table} table {table};
             analyze whole_{table}; select larder.watch_table('whole_{table}')"
        ));
        unbound = unbound.replace(table, &format!("whole_{table}"));
    }
    world.write_route("bench_unbound.sql", &unbound);
    assert_has(&world.check(), "any row for now");
    let app = stage.larder(&[]);
    let requests = |pattern: &str| {
        (0..1000).map(|id| Request::get(&pattern.replace("{id}", &id.to_string()))).collect::<Vec<_>>()
    };
    let entry = |name: &str, pattern: &str| contender(name, &app.process, app.port, &requests(pattern));

    app.warm("/tags/1");
    for first in (100_000..200_000).step_by(4000) {
        db.run(&format!("update authors set name = name || '!' where id >= {first} and id < {first} + 4000"));
    }
    let is_hit = app.get_with("/tags/1", &[("cache-control", "no-cache")]).cache() == "HIT";
    report.figure(
        "Hits of an entry with 200 tags, after 100,000 other rows changed",
        f64::from(is_hit) * 100.0,
        "%",
        Target::AtLeast(100.0),
    );

    requests("/tags/{id}").iter().for_each(|request| drop(request.send(app.port)));
    let change = |_| {
        drop(db.run(&format!(
            "update authors set name = md5(name) where id between {0} and {0} + 9",
            fastrand::u32(100_000..199_000)
        )))
    };
    let (all, _) = while_writing(100, 1, change, || {
        race(stage, [entry("200 tags", "/tags/{id}"), entry("Plain", "/plain/{id}")])
    });
    report.table("Hits under 1,000 changes a second", &all);
    report.ratio(
        "Hits on such entries under 1,000 changes a second, against plain hits",
        &all[0],
        &all[1],
        0.9,
    );

    let all = race(
        stage,
        [entry("With its tags", "/joins/{id}?n={n}"), entry("On whole tables", "/unbound/{id}?n={n}")],
    );
    report.table("Misses with three joins", &all);
    report.ratio("Misses with three joins, against the same with no tags fetched", &all[0], &all[1], 0.75);
    stage.reset_redis();
}
