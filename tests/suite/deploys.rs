use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use crate::support::*;

#[test]
fn a_signal_fails_readiness_then_finishes_what_is_under_way() {
    let world = World::new(
        ITEMS,
        &[BY_GROUP, "-- POST /wait\n-- @public\nselect pg_advisory_xact_lock(1)::text as done"],
    );
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let mut app = world.serve(&[("LARDER_DRAIN_MS", "1500"), ("LARDER_QUERY_TIMEOUT_MS", "120000")]);
        // One worker opens the Postgres connection and falls idle, and the other then uses it.
        assert_has(&read_all(raw_get(app.port, "/groups/1")), "200 OK");
        world.db.run("select pg_advisory_lock(1)");
        let under_way = raw(app.port, "POST /wait HTTP/1.1\r\nHost: t\r\nContent-Length: 0\r\n\r\n");

        eventually("it waits", || world.db.number("select count(*) from pg_locks where not granted") == 1);

        app.process.signal(signal);
        eventually("it is not ready", || app.admin("/readyz").status == 503);
        let draining = app.get("/groups/1");
        assert_eq!((draining.status, draining.header("connection")), (200, "close"));
        eventually("it stops listening", || std::net::TcpStream::connect(("127.0.0.1", app.port)).is_err());
        throughout(1200, || assert!(app.process.exit_status().is_none()));
        world.db.run("select pg_advisory_unlock(1)");
        assert_has(&read_all(under_way), "200 OK");
        eventually("it exits", || app.process.exit_status().is_some());
        assert!(app.process.exit_status().unwrap().success());
    }
}

#[test]
fn a_rolling_restart_behind_nginx_with_redis_killed_loses_no_request_and_no_order() {
    let mut world = World::kitchens();
    let start = |world: &World, port: u16| {
        App::start_at(world.command(&["serve"], &[("LARDER_DRAIN_MS", "500"), ("LARDER_WORKERS", "1")]), port)
            .ready()
    };
    let mut apps = [(); 3].map(|()| start(&world, free_port().unwrap()));
    let servers: String =
        apps.iter().map(|app| format!("server 127.0.0.1:{} max_fails=0;", app.port)).collect();
    let nginx = Tool::nginx(&format!(
        "upstream larder {{ {servers} keepalive 16; }} server {{ listen 127.0.0.1:{{port}}; location / {{
           proxy_pass http://larder; proxy_http_version 1.1; proxy_set_header Connection ''; }} }}"
    ));
    let (orders, authorization) = (AtomicI64::new(0), token("5"));
    let customer = |_| {
        assert_eq!(try_get(&nginx.url(MENU)).unwrap().ok()["id"], 7);
        let order = json!({"request_id": orders.fetch_add(1, Relaxed), "kitchen_id": 7, "items": [{"item_id": 71, "quantity": 1}]});
        let placed = try_send(
            "POST",
            &nginx.url("/v1/orders"),
            &[("authorization", &authorization)],
            &order.to_string(),
        );
        assert_eq!(placed.unwrap().status, 201);
    };
    under_load(4, customer, || {
        for (index, app) in apps.iter_mut().enumerate() {
            app.process.stop(Signal::SIGTERM);
            if index == 1 {
                world.redis.kill();
            }
            *app = start(&world, app.port);
            eventually("it takes orders", || app.metric("larder_http_requests_total status=201") > 10.0);
        }
    });
    assert_eq!(
        world.db.number("select count(*) from receipts where customer_id = 5 and total_cents = 1400"),
        orders.into_inner()
    );
}

#[test]
fn sighup_reloads_without_dropping_a_request_and_old_and_new_files_run_side_by_side() {
    let world = World::items();
    let (old, new) = (world.serve(&[]), world.serve(&[]));
    under_load(
        2,
        |_| drop(new.get("/groups/2").ok()),
        || {
            world.write_route("00.sql", "-- GET /groups/{grp}\n-- @publik\nselect :grp");
            new.process.signal(Signal::SIGHUP);
            new.await_log("did you mean `@public`?");
            assert_eq!(new.warm("/groups/2").ok(), json!([{"id": 3, "v": 0}]));

            world.write_route("00.sql", &BY_GROUP.replace("id, v", "v"));
            new.process.signal(Signal::SIGHUP);
            new.await_log("reloaded the routes");
        },
    );
    for value in 1..3 {
        world.db.run(&format!("update items set v = {value}"));
        pass_the_bound();
        assert_eq!(
            [old.warm("/groups/2").ok(), new.warm("/groups/2").ok()],
            [json!([{"id": 3, "v": value}]), json!([{"v": value}])]
        );
    }
}

#[test]
fn with_postgres_down_at_start_it_waits_unready() {
    let mut world = World::items();
    world.postgres.stop();
    let app = App::start(world.command(&["serve"], &[]));
    assert_eq!([app.admin("/readyz").status, app.admin("/healthz").status], [503, 200]);
    app.get("/groups/1").problem(503, "database_unavailable");
    world.postgres.start_again().unwrap();
    app.ready().warm("/groups/1");
}

#[test]
fn a_bad_setting_stops_start_up_with_its_name_and_without_its_secret() {
    let world = World::kitchens();
    let taken = format!("127.0.0.1:{}", world.redis.port());
    let wrong_password = world.postgres.url().replace(world.postgres.password(), "hunter2");
    for setting in [
        ("DATABASE_URL", ""),
        ("DATABASE_URL", "mysql://u:hunter2@127.0.0.1/d"),
        ("DATABASE_URL", "postgres://u:hunter2/x@127.0.0.1/d"),
        ("DATABASE_URL", "postgres://u:hunter2@127.0.0.1/d?sslmode=yes"),
        ("DATABASE_URL", &wrong_password),
        ("REDIS_URL", "redis://:hunter2@127.0.0.1:port"),
        ("REDIS_URL", "redis://user:hunter2"),
        ("LARDER_JWT_SECRET", "hunter2"),
        ("LARDER_JWT_SECRET", ""),
        ("LARDER_JWKS_URL", "https://127.0.0.1:1/keys?hunter2"),
        ("LARDER_LISTEN", "8080"),
        ("LARDER_ADMIN_LISTEN", &taken),
        ("LARDER_DB_POOL", "0"),
        ("LARDER_MEMORY_MB", "lots"),
        ("LARDER_CORS_ORIGINS", "app.example"),
    ] {
        let error = fails(&mut world.command(&["serve"], &[setting]));
        assert!(error.contains(setting.0) && !error.contains("hunter2"), "{setting:?}: {error}");
    }
}

#[test]
fn no_secret_shows_in_logs_errors_help_metrics_or_the_status_page() {
    let mut world = World::kitchens();
    let redis_url = world.redis.url().replace("//", "//app:hunter2@");
    let settings = [("REDIS_URL", redis_url.as_str()), ("LARDER_LOG", "trace")];
    let app = world.serve(&settings);
    let authorization = token("1");
    let mut shown = String::new();
    for _ in 0..2 {
        for token in [&authorization, &format!("{authorization}x")] {
            shown += app.get_with("/v1/me/orders?before=private-value", &[("authorization", token)]).text();
        }
        world.postgres.crash();
    }
    app.await_log("change feed failed");
    shown.extend(
        ["/", "/status.json", "/metrics", "/openapi.json"].map(|path| app.admin(path).text().to_owned()),
    );
    for command in ["serve", "dev", "check", "install", "uninstall", "token"] {
        shown += &succeeds(&mut world.command(&[command, "--help"], &settings));
    }
    shown += &fails(&mut world.command(&["check"], &[]));
    shown += &app.process.log();
    for secret in ["hunter2", SECRET, world.postgres.password(), &authorization[7..], "private-value"] {
        assert!(!shown.contains(secret), "{secret}");
    }
}
