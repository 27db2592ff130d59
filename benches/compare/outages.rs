//! Redis dead or frozen, and Postgres overloaded.

use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::peers;
use crate::race::{median, megabytes, race, rounds};
use crate::reads::{larder_in, peer_in};
use crate::report::{LEVEL, Report, Target};
use crate::stage::*;
use crate::support::*;
use crate::wrk::{Load, Request};

/// Milliseconds until `condition` holds.
fn time_until(mut condition: impl FnMut() -> bool) -> f64 {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(60));
        thread::sleep(Duration::from_millis(1));
    }
    began.elapsed().as_secs_f64() * 1000.0
}

fn worst(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(0.0, f64::max)
}

pub fn throughput(stage: &mut Stage, report: &mut Report) {
    let [mut dead, frozen] =
        ["dead", "frozen"].map(|name| Redis::start(&stage.world.path(name), &[]).unwrap());
    let [app, frozen_app] = [&dead, &frozen].map(|redis| stage.larder(&[("REDIS_URL", &redis.url())]));
    let [express, frozen_express] =
        [&dead, &frozen].map(|redis| peers::express(&stage.world.postgres, redis));
    let (direct, requests) = (peers::handler(&stage.world, "direct"), menus(MENUS));
    let read_all = |port: u16| assert!(Load::new(port, requests.clone()).run().requests >= 1000.0);
    [app.port, frozen_app.port, frozen_express.port].into_iter().for_each(read_all);
    let warm = app.queries();

    dead.kill();
    frozen.process().unwrap().signal(Signal::SIGSTOP);
    let mut stalled = peer_in("Express, Redis frozen", &frozen_express, &requests);
    // Each of its requests takes half a second.
    stalled.load.seconds += 2;
    let all = race(
        stage,
        [
            larder_in("Larder, Redis dead", &app, &requests),
            larder_in("Larder, Redis frozen", &frozen_app, &requests),
            peer_in("actix-web, straight to Postgres", &direct, &requests),
            peer_in("Express, Redis dead", &express, &requests),
            stalled,
        ],
    );
    let after_outage = app.queries();
    dead.start_again().unwrap();
    app.await_breaker("closed");
    read_all(app.port);

    report.table("Without Redis, warm memory", &all);
    report.ratio("Redis dead, against the straight-to-Postgres handler", &all[0], &all[2], 5.0);
    report.ratio("Redis dead, against Express", &all[0], &all[3], 10.0);
    report.ratio("Redis frozen, against Redis dead", &all[1], &all[0], LEVEL);
    for (what, added) in [("outage", after_outage - warm), ("recovery", app.queries() - after_outage)] {
        report.figure(
            &format!("Route queries that the {what} added"),
            added / warm * 100.0,
            "%",
            Target::AtMost(10.0),
        );
    }
}

pub fn timings(stage: &mut Stage, report: &mut Report) {
    let app = stage.larder(&[]);
    let cold = || {
        let began = Instant::now();
        let reply = Request::get("/distinct/1001?n={n}").send(app.port);
        (began.elapsed().as_secs_f64() * 1000.0, reply.header("cache-status").ends_with("breaker-open"))
    };
    let plain = median((0..200).map(|_| cold().0).collect());
    let is_cached = |cache: &str| app.get(MENU).cache() == cache;
    let (samples, mut opens, mut closes) = (Mutex::new(Vec::new()), Vec::new(), Vec::new());
    for round in 0..rounds() {
        let sample = |_| {
            let took = cold();
            samples.lock().push(took);
            thread::sleep(Duration::from_millis(2));
        };
        app.warm(MENU);
        under_load(round % 2 * 2, sample, || {
            stage.world.redis.process().unwrap().signal(Signal::SIGSTOP);
            opens.push(time_until(|| is_cached("BYPASS")));
            throughout(300, || ());
        });
        stage.world.redis.process().unwrap().signal(Signal::SIGCONT);
        closes.push(time_until(|| is_cached("HIT")));
        stage.world.redis.kill();
        opens.push(time_until(|| is_cached("BYPASS")));
        stage.world.redis.start_again().unwrap();
        closes.push(time_until(|| is_cached("HIT")));
    }
    let samples = samples.into_inner();
    let while_open = samples.iter().filter(|(_, is_open)| *is_open).map(|(took, _)| *took).collect();
    report.figure(
        "Redis frozen: slowest request, over a plain miss",
        worst(samples.iter().map(|(took, _)| *took)) - plain,
        " ms",
        Target::AtMost(100.0),
    );
    report.figure(
        "Breaker open: median request, over a plain miss",
        median(while_open) - plain,
        " ms",
        Target::AtMost(1.0),
    );
    report.figure(
        "From Redis dying or freezing to BYPASS, at worst",
        worst(opens),
        " ms",
        Target::AtMost(500.0),
    );
    report.figure("From Redis returning to HIT, at worst", worst(closes), " ms", Target::AtMost(1000.0));

    let proxy = Proxy::to(stage.world.redis.port());
    let app = stage
        .larder(&[("REDIS_URL", &format!("redis://127.0.0.1:{}", proxy.port)), ("LARDER_MEMORY_MB", "0")]);
    let resumes = (0..rounds()).map(|_| {
        app.warm(MENU);
        proxy.silence_open_connections();
        time_until(|| app.get(MENU).cache() == "HIT")
    });
    report.figure(
        "From connections dropping bytes to HIT, at worst",
        worst(resumes),
        " ms",
        Target::AtMost(2000.0),
    );
    stage.reset_redis();
}

pub fn sentinel(stage: &mut Stage, report: &mut Report) {
    let resume = |freeze: bool| {
        let mut group = SentinelGroup::start();
        let app = stage.larder(&[("REDIS_URL", &group.url()), ("LARDER_MEMORY_MB", "0")]);
        app.warm(MENU);
        let old = group.master();
        if freeze {
            group.node(old).process().unwrap().signal(Signal::SIGSTOP)
        } else {
            group.node(old).kill()
        }
        time_until(|| group.master() != old);
        time_until(|| app.get(MENU).cache() == "HIT")
    };
    report.figure(
        "From a sentinel's promotion to HIT, first sentinel silent",
        worst([false, true].map(resume)),
        " ms",
        Target::AtMost(2000.0),
    );
}

/// A query that takes 50 ms, on keys that never repeat.
pub fn overload(stage: &mut Stage, report: &mut Report) {
    let app = stage.larder(&[]);
    let crowd: Vec<_> = (0..1000).map(|_| raw_get(app.port, "/slow/0")).collect();
    assert!(crowd.into_iter().all(|stream| read_all(stream).contains("200 OK")));
    report.figure(
        "Queries for 1,000 concurrent requests on a cold key",
        app.queries(),
        "",
        Target::AtMost(1.0),
    );

    let mut pgbench = std::process::Command::new(Postgres::program("pgbench").unwrap());
    std::fs::write(stage.world.path("slow.sql"), "select slowly()").unwrap();
    pgbench
        .args(["-n", "-c", "16", "-T", "3", "-f"])
        .arg(stage.world.path("slow.sql"))
        .arg(stage.world.postgres.url());
    let capacity = tps(&succeeds(&mut pgbench));
    let flood = Load {
        connections: 1200,
        pause_ms: 300,
        seconds: 10,
        ..Load::new(app.port, vec![Request::get("/slow/{n}")])
    };
    Load { seconds: 3, ..flood.clone() }.run();
    let memory = megabytes(app.process.id());

    app.warm(MENU);
    let (hits, refusals, failed_orders) = (Mutex::new(Vec::new()), Mutex::new(Vec::new()), Mutex::new(0.0));
    let customer = |_| {
        hits.lock().push(time_until(|| app.get(MENU).cache() == "HIT"));
        let order = json!({"request_id": fastrand::u64(..), "kitchen_id": 7, "items": [{"item_id": 71, "quantity": 1}]});
        *failed_orders.lock() +=
            f64::from(app.call("1", "POST", "/v1/orders", &order.to_string()).status != 201);
        let began = Instant::now();
        if Request::get("/slow/{n}").send(app.port).status == 503 {
            refusals.lock().push(began.elapsed().as_secs_f64() * 1000.0);
        }
        thread::sleep(Duration::from_millis(20));
    };
    let outcome = under_load(1, customer, || flood.run());
    let recovery = time_until(|| {
        app.metric("larder_db_pool_waiting") == 0.0 && Request::get("/slow/{n}").send(app.port).status == 200
    });

    report.figure(
        "Overload: offered load, against what 16 connections can serve",
        outcome.requests / outcome.seconds / capacity,
        "x",
        Target::AtLeast(10.0),
    );
    report.figure(
        "Overload: 200s, against that capacity",
        (outcome.requests - outcome.refused) / outcome.seconds / capacity * 100.0,
        "%",
        Target::AtLeast(90.0),
    );
    report.figure("Overload: median time of a 503", median(refusals.into_inner()), " ms", Target::None);
    report.figure("Overload: median time of a hit", median(hits.into_inner()), " ms", Target::None);
    report.figure("Overload: orders refused", failed_orders.into_inner(), "", Target::AtMost(0.0));
    report.figure(
        "Overload: growth of memory over 10 s, new entries included",
        megabytes(app.process.id()) - memory,
        " MB",
        Target::AtMost(10.0),
    );
    report.figure(
        "Overload: from its end to an empty queue and a 200",
        recovery,
        " ms",
        Target::AtMost(1000.0),
    );
}

/// Only Redis has the answers, whose query takes 50 ms. Then it dies.
pub fn forecast(stage: &mut Stage, report: &mut Report) {
    const POOL: f64 = 16.0;
    let requests = Vec::from_iter((0..2000).map(|key| Request::get(&format!("/slow/{key}"))));
    for wanted in [0.5, 2.0] {
        let app = stage.larder(&[("LARDER_MEMORY_MB", "0")]);
        together(10, |part| requests.iter().skip(part).step_by(10).for_each(|it| drop(it.send(app.port))));
        // Each connection asks about once a second.
        let connections = (wanted * POOL / 0.05) as usize;
        let load = Load { connections, pause_ms: 1000, seconds: 32, ..Load::new(app.port, requests.clone()) };
        let growth = || {
            let names =
                ["http_requests_total", "db_query_duration_seconds_sum", "db_query_duration_seconds_count"];
            let read = || names.map(|name| app.metric(&format!("larder_{name}")));
            let (before, (), after) = (read(), throughout(10_000, || ()), read());
            [0, 1, 2].map(|index| after[index] - before[index])
        };
        let (predicted, needed) = thread::scope(|scope| {
            scope.spawn(|| load.run());
            throughout(10_000, || ());
            let [asked, ..] = growth();
            let predicted = app.metric("larder_redis_loss_load_ratio");
            stage.world.redis.kill();
            let [_, seconds, queries] = growth();
            (predicted, asked / 10.0 * seconds / queries / POOL)
        });
        let shed = if wanted < 1.0 { Target::AtMost(0.0) } else { Target::AtLeast(1.0) };
        let mut figure = |what: &str, value, unit, target| {
            report.figure(&format!("Redis killed under a load of {wanted}: {what}"), value, unit, target)
        };
        figure("the forecast", predicted, "", Target::None);
        figure("its error", (predicted / needed - 1.0).abs() * 100.0, "%", Target::AtMost(30.0));
        figure("requests shed", app.metric("larder_shed_requests_total"), "", shed);
        stage.world.redis.start_again().unwrap();
        stage.reset_redis();
    }
}

/// The rate that pgbench printed.
pub fn tps(printed: &str) -> f64 {
    printed.split("tps = ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
}
