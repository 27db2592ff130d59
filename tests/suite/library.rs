//! The API for hand-written handlers.

use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use actix_web::rt::System;
use actix_web::test::TestRequest;
use actix_web::{HttpResponse, body};
use larder::{Endpoint, Key, Larder, Settings};

use crate::support::*;

#[test]
fn the_example_has_the_cache_the_breaker_and_the_metrics_of_a_route_file() {
    let mut world =
        World::uninstalled(&std::fs::read_to_string(repository("sql/kitchens/schema.sql")).unwrap(), &[]);
    let port = free_port().unwrap();
    // `cargo test` builds the examples beside the binary.
    let mut command =
        Command::new(std::path::Path::new(env!("CARGO_BIN_EXE_larder")).with_file_name("examples/menu"));
    command
        .arg(format!("127.0.0.1:{port}"))
        .env("DATABASE_URL", world.postgres.url())
        .env("REDIS_URL", world.redis.url());
    let mut example = Process::spawn(&mut command, &world.path("example.log"), Signal::SIGKILL).unwrap();
    example.wait_until(|_| TcpStream::connect(("127.0.0.1", port)).is_ok()).unwrap();
    let send = |path: &str, headers: &[(&str, &str)]| {
        try_send("GET", &format!("http://127.0.0.1:{port}{path}"), headers, "").unwrap()
    };
    let get = |path: &str| send(path, &[]);

    let (first, second, _) = (get("/menus/7"), get("/menus/7"), get("/menus/1"));
    assert_eq!(
        (first.cache(), second.cache(), second.header("cache-control")),
        ("MISS", "HIT", "public, max-age=30")
    );
    assert_eq!(send("/menus/7", &[("if-none-match", first.header("etag"))]).status, 304);
    get("/menus/99").problem(404, "not_found");
    world.db.run("update menu_items set price_cents = 5 where id = 71");
    pass_the_bound();
    assert_eq!((get("/menus/7").ok()[0]["price_cents"].clone(), get("/menus/1").cache()), (json!(5), "HIT"));

    world.redis.kill();
    eventually("the breaker opens", || get("/menus/7").cache() == "BYPASS");
    assert_has(get("/metrics").text(), "larder_db_queries_total{route=\"/menus/{id}\"} 4");
}

/// The status, `X-Cache`, `Cache-Control` and body, with spaces between.
async fn summary(response: HttpResponse) -> String {
    let header =
        |name: &str| response.headers().get(name).map_or("-", |value| value.to_str().unwrap()).to_owned();
    let head = format!("{} {} {}", response.status().as_u16(), header("x-cache"), header("cache-control"));
    format!("{head} {}", String::from_utf8_lossy(&body::to_bytes(response.into_body()).await.unwrap()))
}

async fn ask(endpoint: &Endpoint, key: Key, sql: &'static str) -> String {
    let load =
        async move |db: &tokio_postgres::Client| Ok(Some(db.query_one(sql, &[]).await?.get::<_, i32>(0)));
    summary(endpoint.respond(&TestRequest::get().to_http_request(), key, load).await).await
}

#[test]
fn it_is_hard_to_misuse() {
    let world = World::uninstalled(ITEMS, &[]);
    let mut settings = Settings::new(world.postgres.url());
    settings.db_pool = 1;
    System::new().block_on(async {
        let larder = Larder::start(settings).await.unwrap();
        let private = larder.endpoint("private").reads("items").build().await.unwrap();
        let public = larder.endpoint("public").public().watch("items.grp", "group").build().await.unwrap();
        let timed =
            larder.endpoint("timed").public().fresh_within(Duration::from_secs(60)).build().await.unwrap();
        larder.install().await.unwrap();
        for (builder, reason) in [
            (larder.endpoint("private").reads("items"), "another endpoint has this name"),
            (larder.endpoint("b").reads("itemz"), "\"itemz\" does not exist"),
            (larder.endpoint("c").watch("grp", "group"), "is not table.column"),
        ] {
            assert_has(&builder.build().await.err().unwrap().to_string(), reason);
        }

        assert_eq!(ask(&private, Key::new(), "select 1").await, "200 BYPASS private, no-store 1");
        assert_eq!(ask(&private, Key::new(), "select 2").await, "200 BYPASS private, no-store 2");
        assert_eq!(ask(&private, Key::new().caller(1), "select 3").await, "200 MISS private, no-store 3");
        assert_eq!(ask(&private, Key::new().caller(2), "select 4").await, "200 MISS private, no-store 4");
        assert_eq!(ask(&private, Key::new().caller(1), "select 5").await, "200 HIT private, no-store 3");
        assert_eq!(
            [ask(&timed, Key::new(), "select 6").await, ask(&timed, Key::new(), "select 7").await],
            ["200 MISS no-cache 6", "200 HIT no-cache 6"]
        );

        let group = || Key::new().with("group", 2);
        for (key, sql) in [
            (group().caller(1), "select 1"),
            (group(), "update items set v = 9 returning v"),
            (group(), "select 'the loader panics on this type'"),
        ] {
            assert_has(&ask(&public, key, sql).await, "500 - no-store");
        }
        let value = "select v from items where grp = 2";
        assert_eq!(ask(&public, group(), value).await, "200 MISS no-cache 0");
        assert_eq!(ask(&public, group().with("language", "fr"), value).await, "200 MISS no-cache 0");
        std::thread::scope(|scope| drop(scope.spawn(|| world.db.run("update items set v = 1"))));
        larder.committed().await;
        assert_eq!(ask(&public, group(), value).await, "200 MISS no-cache 1");
    });
}

#[test]
fn an_entry_depends_on_what_its_loader_really_read() {
    let certificates = Certificates::new();
    let tls = [
        format!("ssl_cert_file={}", certificates.path("server.crt")),
        format!("ssl_key_file={}", certificates.path("server.key")),
    ];
    let schema = format!("{ITEMS} create type mood as enum ('ok'); create table forgotten as select 1 as n");
    let hba = certificates.path("pg_hba.conf");
    std::fs::write(&hba, "host all all 127.0.0.1/32 scram-sha-256\n").unwrap();
    let world = World::with_settings(&schema, &["ssl=on", &tls[0], &tls[1], &format!("hba_file={hba}")]);
    let write = |sql: &str| std::thread::scope(|scope| drop(scope.spawn(|| world.db.run(sql))));
    for mode in ["disable", "require&channel_binding=require"] {
        System::new().block_on(async {
            let larder = Larder::start(Settings::new(format!("{}?sslmode={mode}", world.postgres.url())))
                .await
                .unwrap();
            let endpoint = larder.endpoint("items").public().reads("items").build().await.unwrap();
            larder.install().await.unwrap();
            let item = async |id: i32| {
                let load = async move |db: &tokio_postgres::Client| {
                    let statement = db.prepare("select v, 'ok'::mood from items where id = $1").await?;
                    Ok(Some(db.query_one(&statement, &[&id]).await?.get::<_, i32>(0)))
                };
                summary(
                    endpoint
                        .respond(&TestRequest::get().to_http_request(), Key::new().with("id", id), load)
                        .await,
                )
                .await
            };
            item(3).await;
            write("update items set v = 0");
            larder.committed().await;
            assert_eq!([item(1).await, item(2).await], ["200 MISS no-cache 0"; 2]);
            write("update items set v = 7 where id = 1; update items set grp = grp + 1 where id = 2");
            larder.committed().await;
            assert_eq!([item(1).await, item(2).await], ["200 MISS no-cache 7", "200 HIT no-cache 0"]);

            for value in [2, 3] {
                write(&format!("update forgotten set n = {value}"));
                assert_eq!(
                    ask(&endpoint, Key::new(), "table forgotten").await,
                    format!("200 BYPASS no-cache {value}")
                );
            }
            assert_has(&larder.metrics(), "larder_table_missing_trigger{table=\"forgotten\"} 1");
        });
    }
}

#[test]
fn a_trigger_that_logs_what_the_loader_reads_is_enough() {
    let world = World::new(ITEMS, &["-- GET /a\n-- @public\nselect v from items where id = 1"]);
    System::new().block_on(async {
        let larder = Larder::start(Settings::new(world.postgres.url())).await.unwrap();
        let endpoint = larder.endpoint("v").public().reads("items").build().await.unwrap();
        let mut answers = Vec::new();
        for _ in 0..4 {
            answers.push(ask(&endpoint, Key::new(), "select v from items where id = 1").await);
        }
        assert_eq!(answers[3], "200 HIT no-cache 0");
    });
}
