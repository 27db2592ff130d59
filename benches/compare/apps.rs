//! Larder in front of an existing app.

use std::fs;

use parking_lot::Mutex;

use crate::database::millis;
use crate::peers;
use crate::race::{measure, median, race, rounds};
use crate::reads::{larder_in, peer_in};
use crate::report::{Report, Target};
use crate::stage::*;
use crate::support::*;
use crate::wrk::Request;

fn in_front_of(stage: &Stage, app: &Tool, route: &str) -> App {
    let folder = stage.world.path(&format!("routes-before-{}", app.port));
    fs::create_dir(&folder).unwrap();
    fs::write(
        folder.join("page.sql"),
        format!("-- GET {route}\n-- @upstream 5m\n-- @public\n-- @max-age 30"),
    )
    .unwrap();
    let (url, folder) = (app.url(""), folder.to_str().unwrap());
    stage.larder(&[
        ("LARDER_UPSTREAM", &url),
        ("LARDER_UPSTREAM_KEY", UPSTREAM_KEY),
        ("LARDER_ROUTES", folder),
    ])
}

pub fn in_front(stage: &mut Stage, report: &mut Report) {
    let (world, requests) = (&stage.world, menus(MENUS));
    succeeds(&mut world.command(&["install", "--table", "kitchens", "--table", "menu_items"], &[]));
    let example = peers::app_with_middleware(world, "examples/express/app.js");
    let (front, by_sql) = (in_front_of(stage, &example, MENUS), stage.larder(&[]));
    let hits = race(
        stage,
        [
            larder_in("Hits of an app's page", &front, &requests),
            larder_in("Hits of a SQL route", &by_sql, &requests),
        ],
    );
    report.ratio("Hits of an app's page, against those of a SQL route", &hits[0], &hits[1], 0.9);

    let by_hand = peers::express(&world.postgres, &world.redis);
    let redis = redis::Client::open(world.redis.url()).unwrap();
    let writers = [(); 16].map(|()| (world.connect(), Mutex::new(redis.get_connection().unwrap())));
    let change_a_price = |writer: usize| {
        let kitchen = FIRST_KITCHEN + fastrand::usize(..requests.len());
        let (db, redis) = &writers[writer];
        db.run(&WRITE_SQL.replace(":id", &format!("{kitchen}01")));
        redis::cmd("DEL").arg(format!("express:{kitchen}")).exec(&mut redis.lock()).unwrap();
    };
    // One after another, since a cache that waited for its turn would pay for the writes of the other's.
    let changing = [
        larder_in("The Express example, under writes", &front, &requests),
        peer_in("Express and ioredis, under writes", &by_hand, &requests),
    ]
    .map(|contender| {
        contender.load.run();
        let ([figures], rate) =
            while_writing(200, writers.len(), change_a_price, || measure([contender], rounds()));
        report.figure(&format!("Writes a second: {}", figures.name), rate, "", Target::AtLeast(195.0));
        figures
    });
    report.ratio(
        "The Express example at 200 writes a second, against Express and ioredis",
        &changing[0],
        &changing[1],
        10.0,
    );

    let origin = peers::handler(world, "fixed");
    let (proxy, nginx) = (in_front_of(stage, &origin, "/other"), peers::nginx_proxy(&origin));
    let passed = race(
        stage,
        [
            larder_in("Larder, passing through", &proxy, &requests),
            peer_in("nginx, passing through", &nginx, &requests),
        ],
    );
    report.ratio("Passing through, against nginx", &passed[0], &passed[1], 0.9);
    report.table("An existing app", &[hits, changing, passed].concat());

    let twenty = peers::app_with_middleware(world, "benches/compare/twenty.js");
    let (front, page) = (in_front_of(stage, &twenty, "/twenty/{id}"), Request::get("/twenty/1001?n={n}"));
    front.warm("/twenty/1001");
    let added = |_| {
        let through = millis(|| assert_eq!(page.send(front.port).cache(), "MISS"));
        through - millis(|| assert_eq!(page.send(twenty.port).status, 200))
    };
    let added = median((0..1000).map(added).collect());
    report.figure("A miss with 20 statements, over asking the app", added, " ms", Target::AtMost(1.0));
    stage.reset_redis();
}
