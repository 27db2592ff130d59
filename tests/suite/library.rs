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
            (larder.endpoint("a"), "say what it depends on"),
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
            (Key::new(), "select 1"),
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
