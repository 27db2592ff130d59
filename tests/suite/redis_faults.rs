use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::support::*;

const GROUP: &str = "/groups/2";
const ECHO: &str = "-- GET /echo/{n}\n-- @public\n-- @one\nselect :n::int as n";

fn through(proxy: &Proxy) -> String {
    format!("redis://127.0.0.1:{}", proxy.port)
}

fn value(reply: Reply) -> Value {
    reply.ok()[0]["v"].clone()
}

#[test]
fn nothing_but_probes_reaches_redis_while_the_breaker_is_open() {
    let world = World::items();
    let proxy = Proxy::to(world.redis.port());
    let app = world.serve(&[("REDIS_URL", &through(&proxy))]);
    app.warm(GROUP);
    eventually("the proxy sees entries", || proxy.take_requests().contains("larder:2:"));

    proxy.set(Fault::Stall);
    app.await_breaker("open");
    proxy.take_requests();
    let probes = app.metric("larder_cache_errors_total op=probe kind=timeout");
    for group in 0..200 {
        assert_eq!(
            app.get(&format!("/groups/{group}")).header("cache-status"),
            "Larder; fwd=bypass; detail=breaker-open"
        );
    }
    eventually("probes go on failing", || {
        app.metric("larder_cache_errors_total op=probe kind=timeout") > probes + 2.0
    });
    assert_eq!(app.admin("/readyz").status, 200);

    proxy.set(Fault::None);
    app.await_breaker("closed");
    let sent = proxy.take_requests();
    assert!(sent.contains("larder:probe") && !sent.contains("larder:2:"), "{sent}");
}

#[test]
fn every_network_fault_is_survived_and_logged_once_for_each_transition() {
    let world = World::items();
    let proxy = Proxy::to(world.redis.port());
    let app = world.serve(&[("REDIS_URL", &through(&proxy))]);
    let faults = [
        (Fault::Refuse, "refused"),
        (Fault::Reset, "closed"),
        (Fault::Stall, "timeout"),
        (Fault::Delay(300), "timeout"),
    ];
    let read_anything = |_| drop(app.get(&format!("/groups/{}", fastrand::u32(..1 << 30))).ok());
    under_load(1, read_anything, || {
        for (round, (fault, kind)) in (1..).zip(faults) {
            app.warm(GROUP);
            let errors = app.metric(&format!("larder_cache_errors_total kind={kind}"));
            proxy.set(fault);
            app.await_breaker("open");
            world.db.run(&format!("update items set v = {round}"));
            assert_eq!(value(app.get(GROUP)), round, "{fault:?}");
            eventually("it is counted", || {
                app.metric(&format!("larder_cache_errors_total kind={kind}")) > errors
            });
            proxy.set(Fault::None);
            assert_eq!(value(app.warm(GROUP)), round);
        }
    });
    let lines = |part: &str| app.process.log().lines().filter(|line| line.contains(part)).count() as f64;
    eventually("each transition has a line", || {
        lines("breaker changed state") == app.metric("larder_cache_breaker_transitions_total")
    });
    assert_eq!(lines("\"WARN\"") + lines("\"ERROR\""), lines("\"to\":\"open\""), "{}", app.process.log());
}

#[test]
fn it_starts_with_redis_frozen_or_down() {
    let mut world = World::items();
    world.redis.process().unwrap().signal(Signal::SIGSTOP);
    let frozen = world.serve(&[]);
    assert_eq!(frozen.get(GROUP).header("cache-status"), "Larder; fwd=bypass; detail=breaker-open");
    world.redis.kill();
    let down = world.serve(&[]);
    assert_eq!(down.get(GROUP).cache(), "BYPASS");
    world.redis.start_again().unwrap();
    assert_eq!(frozen.warm(GROUP).ok(), down.warm(GROUP).ok());
}

#[test]
fn hits_resume_when_old_connections_drop_bytes_or_the_address_leads_elsewhere() {
    let mut world = World::items();
    let proxy = Proxy::to(world.redis.port());
    let app = world.serve(&[("REDIS_URL", &through(&proxy)), ("LARDER_MEMORY_MB", "0")]);
    app.warm(GROUP);
    proxy.silence_open_connections();
    assert_eq!(app.get(GROUP).cache(), "BYPASS");
    app.warm(GROUP);

    let other = Redis::start(&world.path("other"), &[]).unwrap();
    proxy.redirect(other.port());
    world.redis.kill();
    app.warm(GROUP);
    assert_eq!(redis_entries(other.port()).len(), 1);
}

#[test]
fn error_replies_are_counted_by_kind_and_open_the_breaker() {
    let world = World::items();
    let redis = Redis::start(
        &world.path("faulty"),
        &[
            "save 3600 1",
            "enable-debug-command yes",
            "key-load-delay 5000",
            "loading-process-events-interval-bytes 1024",
        ],
    )
    .unwrap();
    let app = world.serve(&[("REDIS_URL", &redis.url())]);
    let nobody = format!("replicaof 127.0.0.1 {}", free_port().unwrap());
    // A folder in the place of the dump makes saving fail.
    let dump = world.path("faulty/dump.rdb");
    for (round, (kind, cause, cure)) in (1..).zip([
        (
            "loading",
            &["debug populate 400 filler 2000", "config set rdbcompression no", "debug reload"][..],
            "flushall",
        ),
        ("readonly", &[nobody.as_str()], "replicaof no one"),
        ("oom", &["config set maxmemory 1"], "config set maxmemory 0"),
        ("other", &["bgsave"], "config set stop-writes-on-bgsave-error no"),
        (
            "auth",
            &["config set requirepass x", "-a x --no-auth-warning client kill type normal"],
            "-a x --no-auth-warning acl setuser default nopass",
        ),
    ]) {
        app.warm(GROUP);
        if kind == "other" {
            std::fs::remove_file(&dump).and_then(|()| std::fs::create_dir(&dump)).unwrap();
        }
        let opened = app.metric("larder_cache_breaker_transitions_total to=open");
        let read = |_| drop(app.get(GROUP).ok());
        under_load(1, read, || cause.iter().for_each(|command| drop(redis_command(redis.port(), command))));
        eventually(kind, || app.metric("larder_cache_breaker_transitions_total to=open") > opened);
        assert!(app.metric(&format!("larder_cache_errors_total kind={kind}")) > 0.0, "{kind}");
        world.db.run(&format!("update items set v = {round}"));
        pass_the_bound();
        assert_eq!(value(app.get(GROUP)), round, "{kind}");
        redis_command(redis.port(), cure);
    }
    app.warm(GROUP);
}

#[test]
fn failing_gets_or_sets_open_the_breaker_although_probes_succeed() {
    for (op, rule) in [("get", "%W~larder:2:*"), ("set", "%R~larder:2:*")] {
        let world = World::items();
        redis_command(world.redis.port(), &format!("acl setuser default resetkeys ~larder:probe* {rule}"));
        let app = world.serve(&[]);
        eventually("the breaker opens", || {
            app.get(&format!("/groups/{}", fastrand::u32(..1 << 30))).ok();
            app.metric("larder_cache_breaker_transitions_total to=open") > 0.0
        });
        assert!(app.metric(&format!("larder_cache_errors_total op={op} kind=auth")) >= 3.0);
        assert_eq!(app.metric("larder_cache_errors_total op=probe kind=auth"), 0.0);
    }
}

#[test]
fn a_burst_a_slow_reply_and_closed_idle_connections_leave_the_breaker_closed() {
    let world = World::items();
    let app = world.serve(&[("LARDER_MEMORY_MB", "0")]);
    let burst: Vec<_> = (0..500).map(|group| raw_get(app.port, &format!("/groups/{group}"))).collect();
    assert!(burst.into_iter().all(|stream| read_all(stream).starts_with("HTTP/1.1 200")));

    for disturbance in ["client pause 120", "client kill type normal"] {
        app.warm(GROUP);
        redis_command(world.redis.port(), disturbance);
        throughout(500, || drop(app.get(GROUP).ok()));
    }
    assert_eq!(app.metric("larder_cache_breaker_transitions_total to=open"), 0.0);
}

#[test]
fn an_old_dump_never_brings_an_old_value_back_even_after_larder_restarts() {
    let mut world = World::items();
    let app = world.serve(&[("LARDER_MEMORY_MB", "0")]);
    app.warm(GROUP);
    app.warm("/groups/1");
    redis_command(world.redis.port(), "save");
    world.redis.kill();
    world.db.run("update items set v = 1 where grp = 2");
    drop(app);

    let app = world.serve(&[]);
    world.redis.start_again().unwrap();
    app.await_breaker("closed");
    let (changed, untouched) = (app.get(GROUP), app.get("/groups/1"));
    assert_eq!(
        (changed.cache().to_owned(), value(changed), untouched.cache()),
        ("MISS".into(), json!(1), "HIT")
    );
}

#[test]
fn lost_swapped_and_damaged_entries_are_only_misses() {
    let world = World::new("", &[ECHO]);
    let app = world.serve(&[("LARDER_MEMORY_MB", "0")]);
    (0..6).for_each(|n| drop(app.warm(&format!("/echo/{n}"))));
    let keys = redis_entries(world.redis.port());
    for damage in [
        format!("del {}", keys[0]),
        format!("copy {} {} replace", keys[5], keys[1]),
        format!("setrange {} 70 x", keys[2]),
        format!("set {} junk", keys[3]),
        format!("del {}", keys[4]),
        format!("lpush {} junk", keys[4]),
    ] {
        redis_command(world.redis.port(), &damage);
    }
    (0..6).for_each(|n| assert_eq!(app.get(&format!("/echo/{n}")).ok()["n"], n));
    assert_eq!(app.metric("larder_cache_errors_total op=get kind=corrupt"), 4.0);
    (0..6).for_each(|n| assert_eq!(app.warm(&format!("/echo/{n}")).ok()["n"], n));
}

#[test]
fn every_body_belongs_to_its_request_when_replies_are_late_and_clients_leave() {
    let world = World::new("", &[ECHO]);
    let proxy = Proxy::to(world.redis.port());
    let app = world.serve(&[
        ("REDIS_URL", &through(&proxy)),
        ("LARDER_MEMORY_MB", "0"),
        ("LARDER_REDIS_TIMEOUT_MS", "20"),
    ]);
    let checked = AtomicUsize::new(0);
    let ask = |_| {
        let n = fastrand::u8(..40);
        drop(raw_get(app.port, &format!("/echo/{}", n + 1)));
        assert_eq!(app.get(&format!("/echo/{n}")).ok()["n"], n);
        checked.fetch_add(1, Relaxed);
    };
    under_load(6, ask, || {
        for delay in [0, 8, 14, 16, 0, 17, 18, 0, 22, 0] {
            proxy.set(Fault::Delay(delay));
            let target = checked.load(Relaxed) + 150;
            eventually("more answers", || checked.load(Relaxed) > target);
        }
    });
    assert!(
        app.metric("larder_cache_hits_total tier=redis") > 0.0
            && app.metric("larder_cache_errors_total op=get") > 0.0
    );
}

#[test]
fn with_no_redis_url_memory_alone_caches() {
    let world = World::items();
    let app = world.serve(&[("REDIS_URL", "")]);
    assert_eq!([app.get(GROUP).cache(), app.get(GROUP).cache()], ["MISS", "HIT"]);
    assert_eq!(app.metric("larder_cache_errors_total"), 0.0);
}
