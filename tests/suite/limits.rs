use std::io::{Read, Write};

use crate::support::*;

const SIZED: &str = "-- GET /sized/{bytes}\n-- @public\n-- @one\n-- @param n = 0\nselect repeat('x', :bytes) as text, :n::int as n";
const KEEP: &str = "-- POST /keep\n-- @public\n-- @param bytes = 1\ninsert into kept values (:body) returning repeat('x', :bytes) as text";
const KEPT: &str = "create table kept (json jsonb)";
const MB: usize = 1 << 20;

#[test]
fn input_past_a_limit_is_refused_and_writes_nothing() {
    let world = World::new(KEPT, &[SIZED, KEEP]);
    let app = world.serve(&[]);
    let post = |path: &str, body: &str| app.send("POST", path, &[], body);
    let nested = |levels: usize| format!("{}{}", "[".repeat(levels), "]".repeat(levels));

    app.warm("/sized/1");
    app.get(&format!("/sized/1?ignored={}", "x".repeat(8192))).problem(414, "url_too_long");
    assert_has(&post("/keep?bytes=1", &nested(65)).problem(400, "invalid_json"), "64 levels");
    assert_has(&post("/keep?bytes=1", &nested(200_000)).problem(400, "invalid_json"), "64 levels");
    post(&format!("/keep?bytes={}", 17 * MB), "{}").problem(500, "response_too_large");
    let head = "POST /keep HTTP/1.1\r\nHost: t\r\nConnection: close\r\n";
    assert_has(
        &read_all(raw(app.port, &format!("{head}Content-Length: {}\r\n\r\n", MB + 1))),
        "body_too_large",
    );
    let chunked = format!(
        "{head}Transfer-Encoding: chunked\r\n\r\n{:x}\r\n{}\r\n0\r\n\r\n",
        MB + 1,
        " ".repeat(MB + 1)
    );
    assert_has(&read_all(raw(app.port, &chunked)), "body_too_large");
    assert_eq!(world.db.number("select count(*) from kept"), 0);

    post("/keep?bytes=1", &nested(64)).ok();
    post("/keep", &format!("{{\"a\":\"{}\"}}", "x".repeat(MB - 8))).ok();
}

#[test]
fn a_large_answer_is_served_and_kept_up_to_their_limits() {
    let world = World::new("", &[SIZED]);
    let app = world.serve(&[]);
    let get = |bytes: usize| app.get(&format!("/sized/{bytes}"));
    assert_eq!(app.warm(&format!("/sized/{}", 5 * MB)).bytes.len(), 5 * MB + 17);
    assert_eq!(
        [(); 2].map(|()| get(9 * MB)).map(|reply| (reply.bytes.len(), reply.cache() == "HIT")),
        [(9 * MB + 17, false); 2]
    );
    get(16 * MB).problem(500, "response_too_large");
}

#[test]
fn clients_that_stall_while_sending_are_cut_off() {
    let world = World::new(KEPT, &[KEEP]);
    let app = world.serve(&[]);
    let mid_head = raw(app.port, "POST /keep HTTP/1.1\r\nHo");
    let mut mid_body =
        raw(app.port, "POST /keep HTTP/1.1\r\nHost: t\r\nConnection: close\r\nContent-Length: 9\r\n\r\n");
    mid_body.write_all(b"{").unwrap();
    assert_has(&read_all(mid_head), "408");
    assert_has(&read_all(mid_body), "body_timeout");
}

#[test]
fn distinct_keys_and_slow_readers_cannot_push_memory_past_its_bound() {
    let world = World::new("", &[SIZED]);
    let app = world.serve(&[("LARDER_MEMORY_MB", "16"), ("REDIS_URL", "")]);
    let idle = app.resident_megabytes();
    (0..2000).for_each(|n| assert_eq!(app.get(&format!("/sized/100000?n={n}")).status, 200));
    assert!(app.metric("larder_memory_bytes") <= (16 * MB) as f64);
    assert!(app.resident_megabytes() < idle + 16.0 + 40.0, "{}", app.resident_megabytes());

    // Each would pin 7 MB, and reads only the status line.
    let stall = |n: i32| {
        let (mut stream, mut status) = (raw_get(app.port, &format!("/sized/{}?n={n}", 7 * MB)), [0; 12]);
        stream.read_exact(&mut status).unwrap();
        (stream, status.ends_with(b"200"))
    };
    let stalled: Vec<_> = (0..60).map(stall).collect();
    assert!(
        stalled.iter().any(|(_, is_served)| *is_served) && stalled.iter().any(|(_, is_served)| !is_served)
    );
    assert!(app.resident_megabytes() < idle + 16.0 + 200.0, "{}", app.resident_megabytes());
    assert_eq!(app.get("/sized/10").status, 200);
    drop(stalled);
    eventually("large answers are served again", || stall(0).1);
}
