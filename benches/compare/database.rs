//! Work that reaches Postgres, and what the change log costs it.

use std::fs;
use std::process::Command;
use std::time::Instant;

use crate::outages::tps;
use crate::peers;
use crate::race::{median, race, rounds};
use crate::reads::{larder_in, peer_in};
use crate::report::{Report, Target};
use crate::stage::*;
use crate::support::*;
use crate::wrk::{Request, seconds};

pub fn uncached(stage: &mut Stage, report: &mut Report) {
    let (app, direct) = (stage.larder(&[]), peers::handler(&stage.world, "direct"));
    let reads = race(
        stage,
        [
            peer_in("actix-web, straight to Postgres", &direct, &menus(MENUS)),
            larder_in("Larder, uncached", &app, &menus("/uncached/{id}")),
            larder_in("Larder, misses stored in both tiers", &app, &menus("/distinct/{id}?n={n}")),
            peer_in("actix-web, one row", &direct, &menus("/item/{id}01?n={n}")),
            larder_in("Larder, misses of one row", &app, &menus("/item/{id}01?n={n}")),
        ],
    );
    let writes: Vec<Request> =
        menus("/write/{id}01").into_iter().map(|request| Request { method: "POST", ..request }).collect();
    let writes = race(
        stage,
        [peer_in("actix-web, writes", &direct, &writes), larder_in("Larder, writes", &app, &writes)],
    );
    report.table("To Postgres", &[&reads[..], &writes].concat());
    report.ratio("Uncached reads, against a hand-written handler", &reads[1], &reads[0], 0.9);
    report.ratio("Misses of a menu, against a hand-written handler", &reads[2], &reads[0], 0.7);
    report.ratio("Misses on one table, against a hand-written handler", &reads[4], &reads[3], 0.85);
    report.ratio("Writes, against a hand-written handler", &writes[1], &writes[0], 0.95);
    stage.reset_redis();
    stage.world.db.run("vacuum analyze menu_items");
}

pub fn millis(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64() * 1000.0
}

/// Each table's median figure, over the first one's.
fn against_the_first<const N: usize>(tables: [&str; N], figure: impl Fn(&str) -> f64) -> [f64; N] {
    let rounds: Vec<[f64; N]> = (0..rounds()).map(|_| tables.map(&figure)).collect();
    let medians: [f64; N] =
        std::array::from_fn(|index| median(rounds.iter().map(|round| round[index]).collect()));
    medians.map(|figure| figure / medians[0])
}

pub fn triggers(stage: &mut Stage, report: &mut Report) {
    let (world, db) = (&stage.world, &stage.world.db);
    db.run(
        "create table plain (id int primary key, grp int, kind int, name text, v int, views int) with (fillfactor = 80);
         insert into plain select n, n / 20, n % 100, 'Row ' || n, 0, 0 from generate_series(1, 200000) n;
         create table watched (like plain including all) with (fillfactor = 80); insert into watched table plain;
         select larder.watch_table('watched', '{id, grp, kind}', '{name, v}');
         create table items (like plain including all) with (fillfactor = 80); insert into items table plain;
         create table notes ()",
    );
    // Version 1's trigger, on `items`.
    db.run(include_str!("../../tests/suite/version_1/install.sql"));
    db.run("select larder.renew(), larder.renew_lease()");
    db.run("vacuum analyze plain, watched, items");
    db.run("checkpoint");
    // As pgbench is usually run: it and Postgres share both cores.
    let postmaster = world.postgres.process().unwrap().id().to_string();
    succeeds(Command::new("taskset").args(["-pc", "0,1", &postmaster]));
    let [_, old, watched, unread] =
        against_the_first(["plain v", "items v", "watched v", "watched views"], |update| {
            let (table, column) = update.split_once(' ').unwrap();
            let script = world.path("pgbench.sql");
            fs::write(
                &script,
                format!(
                    "\\set id random(1, 200000)\nupdate {table} set {column} = {column} + 1 where id = :id;"
                ),
            )
            .unwrap();
            let mut pgbench = Command::new("taskset");
            pgbench.args(["-c", "0,1"]).arg(Postgres::program("pgbench").unwrap());
            pgbench
                .args(["-n", "-c", "8", "-T", &seconds().to_string(), "-f"])
                .arg(script)
                .arg(world.postgres.url());
            tps(&succeeds(&mut pgbench))
        });
    succeeds(Command::new("taskset").args(["-pc", "0", &postmaster]));
    report.figure("One-row updates with three key columns, against no trigger", watched, "x", Target::None);
    report.figure("The same, against version 1's trigger with one", watched / old, "x", Target::AtLeast(0.9));
    report.figure("The same when no route reads the column", unread / old, "x", Target::AtLeast(1.1));

    let [_, watched] = against_the_first(["plain", "watched"], |table| {
        db.run("begin");
        (millis(|| drop(db.run(&format!("delete from {table}")))), db.run("rollback")).0
    });
    report.figure("Time of a 200,000-row delete on a watched table", watched, "x", Target::AtMost(2.5));
    let [_, watched] = against_the_first(["plain", "watched"], |table| {
        db.run(&format!("vacuum {table}"));
        millis(|| drop(db.run(&format!("update {table} set v = v + 1"))))
    });
    report.figure("Time of a 200,000-row update on a watched table", watched, "x", Target::AtMost(2.5));

    // Each confirmed read follows a commit, so its poll reads the log and the catalog.
    let (app, open) = (stage.larder(&[]), world.connect());
    open.run("begin; insert into larder.larder_changes select pg_current_xact_id(), -1, 1, array[n, n] from generate_series(1, 1000000) n");
    let poll = |_| {
        db.run("update watched set v = v + 1 where id = 1");
        millis(|| assert_eq!(app.get_with(MENU, &[("cache-control", "no-cache")]).status, 200))
    };
    let took = median((0..500).map(poll).collect());
    report.figure(
        "A request and its poll, with a million log rows held open",
        took,
        " ms",
        Target::AtMost(1.0),
    );
    open.run("rollback");
    world.install();
}
