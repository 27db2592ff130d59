//! What each feature of a route costs, and how time grows with the size of a project.

use std::fs;

use crate::database::millis;
use crate::race::{megabytes, race};
use crate::reads::larder_in;
use crate::report::{Report, Target};
use crate::stage::*;
use crate::support::*;
use crate::wrk::Request;

const GUARDED: &str = "
    create role caller; create schema guarded; grant usage on schema guarded to caller;
    create table guarded.members as select n::text as person, n as kitchen_id from generate_series(1001, 2000) n;
    create table guarded.places as table kitchens; alter table guarded.places add primary key (id), enable row level security;
    create index on guarded.members (person); analyze guarded.members, guarded.places;
    create policy member on guarded.places using (id in (
      select kitchen_id from guarded.members where person = current_setting('request.jwt.claims')::json ->> 'sub'));
    grant select on guarded.places, guarded.members, menu_items to caller";

pub fn requests(stage: &mut Stage, report: &mut Report) {
    let (world, menu) = (&stage.world, menu_sql(":id"));
    world.db.run(GUARDED);
    let guarded = menu.replace("from kitchens", "from guarded.places");
    assert_ne!(guarded, menu);
    for (line, rest) in [
        ("GET /headed", format!("-- @public\n-- @header Link: </kitchens/{{id}}>; rel=up\n{menu}")),
        ("GET /optional", format!("-- @optional-token\n-- @cache on\n{menu}")),
        ("GET /guarded", format!("-- @role caller\n-- @cache on\n{guarded}")),
        ("GET /write", format!("-- @public\n{ITEM_SQL}")),
    ] {
        world.write_route(
            &format!("bench_get_{}.sql", &line[5..]),
            &format!("-- {line}/{{id}}\n-- @one\n{rest}"),
        );
    }
    world.install();
    let app = stage.larder(&[]);
    let signed = |pattern: &str| {
        let sign_in = |request: Request| {
            let token = sign(json!({"sub": request.path.rsplit('/').next(), "exp": unix_time() + 3600}));
            Request { header: Some(("Authorization", token)), ..request }
        };
        Vec::from_iter(menus(pattern).into_iter().map(sign_in))
    };
    let hits = race(
        stage,
        [
            larder_in("Plain", &app, &menus(MENUS)),
            larder_in("Row security", &app, &signed("/guarded/{id}")),
            larder_in("`@header` with a column", &app, &menus("/headed/{id}")),
            larder_in("Optional token, none sent", &app, &menus("/optional/{id}")),
            larder_in("Optional token, sent", &app, &signed("/optional/{id}")),
        ],
    );
    for figures in &hits[1..] {
        report.ratio(&format!("{}, against plain hits", figures.name), figures, &hits[0], 0.85);
    }
    let writes = |header: Option<(&'static str, String)>| {
        let post = |request| Request { method: "POST", header: header.clone(), ..request };
        Vec::from_iter(menus("/write/{id}01").into_iter().map(post))
    };
    let conditional = writes(Some(("If-Match", "*".into())));
    let writes = race(
        stage,
        [larder_in("Writes", &app, &writes(None)), larder_in("Writes with If-Match", &app, &conditional)],
    );
    report.figure(
        "Writes with If-Match, against plain writes",
        writes[1].rate / writes[0].rate,
        "x",
        Target::None,
    );
    report.table("Features", &[&hits[..], &writes].concat());
}

/// Tables that each refer to the next, and twice as many routes that each join three of them.
pub fn growth(_: &mut Stage, _: &mut Report) {
    println!(
        "\n| Tables | Routes | `check` | `install` | Start | Memory MB | Joins | Their miss | Their hit |\n|--:|--:|--:|--:|--:|--:|--:|--:|--:|"
    );
    for (tables, joins) in [(50, 3), (500, 30)] {
        let world = World::with_settings("", &POSTGRES_SETTINGS);
        for table in 0..tables {
            world.db.run(&format!(
                "create table t{table} (id int primary key, next int, name text);
                 insert into t{table} select n, n * 7 % 1000, md5(n::text) from generate_series(0, 999) n; analyze t{table}"
            ));
        }
        let route = |name: &str, first: usize, joins: usize| {
            let join = |step: usize| {
                format!(" join t{} a{step} on a{step}.id = a{}.next", (first + step) % tables, step - 1)
            };
            let from = format!("t{} a0{}", first % tables, String::from_iter((1..=joins).map(join)));
            let sql =
                format!("select a{joins}.name as n{name} from {from} where a0.id = :id and :n::bigint > 0");
            fs::write(
                world.routes().join(format!("{name}.sql")),
                format!("-- GET /{name}/{{id}}\n-- @public\n{sql}"),
            )
            .unwrap();
        };
        (1..tables * 2).for_each(|first| route(&first.to_string(), first, 2));
        route("chain", 0, joins);

        let (install, check, mut app) =
            (millis(|| drop(world.install())), millis(|| drop(world.check())), None);
        let start = millis(|| drop(app.insert(world.serve(&[("LARDER_WORKERS", "1")])).get("/1/1?n=1")));
        let app = app.unwrap();
        let time = |path: &str, cache: &str| {
            let once = |_| millis(|| assert_eq!(Request::get(path).send(app.port).cache(), cache));
            crate::race::median((0..200).map(once).collect())
        };
        app.warm("/chain/1?n=1");
        let (miss, hit) = (time("/chain/1?n={n}", "MISS"), time("/chain/1?n=1", "HIT"));
        println!(
            "| {tables} | {} | {check:.0} ms | {install:.0} ms | {start:.0} ms | {:.0} | {joins} | {miss:.2} ms | {hit:.2} ms |",
            tables * 2,
            megabytes(app.process.id())
        );
    }
}
