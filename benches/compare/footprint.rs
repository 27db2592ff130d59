//! What an instance costs: its memory, its start, and its share of Postgres.

use std::fs;
use std::time::{Duration, Instant};

use crate::race::{children, median, megabytes, rounds};
use crate::report::{Report, Target};
use crate::stage::*;
use crate::support::*;
use crate::wrk::{Load, Request};

pub fn memory_and_start(stage: &mut Stage, report: &mut Report) {
    let routes = stage.many_routes(100);
    let start = |_| {
        let (port, began) = (free_port().unwrap(), Instant::now());
        let app = App::start_at(
            stage.world.command(&["serve"], &[("LARDER_ROUTES", &routes), ("LARDER_WORKERS", "1")]),
            port,
        );
        assert_eq!(app.get(MENU).status, 200);
        began.elapsed().as_secs_f64() * 1000.0
    };
    report.figure(
        "From start to first answer, 100 routes",
        median((0..rounds()).map(start).collect()),
        " ms",
        Target::AtMost(500.0),
    );

    let app = stage.larder(&[]);
    app.warm(MENU);
    report.figure("Memory when idle", megabytes(app.process.id()), " MB", Target::AtMost(25.0));
    // Entries of 4 KB and of 100 B, in turns, as that is hard on an allocator.
    let loads = [menus("/distinct/{id}?n={n}"), vec![Request::get("/sized/100?n={n}")]]
        .map(|requests| Load { seconds: 10, ..Load::new(app.port, requests) });
    let (mut keys, mut peak) = (0.0, 0.0);
    while keys < 1e6 {
        for load in &loads {
            keys += load.run().requests;
            peak = megabytes(app.process.id()).max(peak);
        }
    }
    report.figure("Most memory over a million distinct keys, of 128 MB", peak, " MB", Target::AtMost(168.0));
    stage.reset_redis();
}

/// The CPU time of the backends that serve Larder, while the tables are quiet or take 200 writes a second.
/// Each instance has just been read, or it would poll less.
pub fn instances(stage: &mut Stage, report: &mut Report) {
    let db = &stage.world.db;
    let postmaster = stage.world.postgres.process().unwrap().id();
    let share_of_a_core = |writes: bool| {
        let backends =
            db.run("select array_agg(pid) from pg_stat_activity where application_name = 'larder'");
        let is_larders =
            |pid: &u32| backends.split(['{', ',', '}']).any(|backend| backend == pid.to_string());
        let backends: Vec<u32> = children(postmaster).into_iter().filter(is_larders).collect();
        let nanos = |pid: &u32| {
            fs::read_to_string(format!("/proc/{pid}/schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
        };
        let used = || backends.iter().filter_map(nanos).sum::<f64>();
        let (before, began) = (used(), Instant::now());
        for tick in 1..=1000 {
            if writes {
                db.run(&format!(
                    "update menu_items set price_cents = price_cents + 1 where id = {}",
                    (FIRST_KITCHEN + tick) * 100
                ));
            }
            std::thread::sleep(
                (began + Duration::from_millis(5 * tick as u64)).saturating_duration_since(Instant::now()),
            );
        }
        assert!(began.elapsed() < Duration::from_millis(5250), "the writes fell behind");
        (backends.len(), (used() - before) / began.elapsed().as_nanos() as f64 * 100.0)
    };
    println!(
        "\n| Instances | Connections when idle | Postgres CPU, no writes | Postgres CPU, 200 writes a second |\n|--:|--:|--:|--:|"
    );
    let mut apps = Vec::new();
    for count in [1, 4, 16] {
        apps.resize_with(count, || stage.larder(&[]));
        eventually("each has pruned once", || {
            apps.iter().all(|app| app.metric("larder_change_log_bytes") > 0.0)
        });
        apps.iter().for_each(|app| drop(app.warm(MENU)));
        let ((_, busy), (connections, quiet)) = (share_of_a_core(true), share_of_a_core(false));
        if count == 16 {
            report.figure(
                "Postgres CPU for 16 instances at 200 writes a second",
                busy,
                "%",
                Target::AtMost(12.0),
            );
        }
        println!("| {count} | {connections} | {quiet:.2}% of a core | {busy:.2}% of a core |");
    }
}
