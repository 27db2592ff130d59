use std::io::Read;

use crate::support::*;

#[test]
fn the_etag_is_the_same_on_every_instance_and_in_every_cache_state() {
    let mut world = World::kitchens();
    let (first, second) = (world.serve(&[]), world.serve(&[("LARDER_MEMORY_MB", "0")]));
    let mut replies = vec![first.get(MENU), first.get(MENU), second.warm(MENU)];
    world.redis.kill();
    replies.extend([first.until("BYPASS", MENU), second.until("BYPASS", MENU)]);
    let statuses: Vec<_> = replies.iter().map(|reply| reply.header("cache-status")).collect();
    assert_eq!(
        statuses[..4],
        [
            "Larder; fwd=miss",
            "Larder; hit; detail=memory",
            "Larder; hit; detail=redis",
            "Larder; fwd=bypass; detail=breaker-open"
        ]
    );
    let etag = replies[0].header("etag");
    assert!(replies.iter().all(|reply| reply.header("etag") == etag && reply.bytes == replies[0].bytes));

    let unchanged = second.get_with(MENU, &[("if-none-match", &format!("\"x\", W/{etag}"))]);
    assert_eq!((unchanged.status, unchanged.bytes.len(), unchanged.header("etag")), (304, 0, etag));
    assert_eq!(unchanged.header("cache-control"), "public, max-age=30");
    world.db.run("update menu_items set price_cents = 5 where id = 71");
    assert_eq!(first.get_with(MENU, &[("if-none-match", etag)]).status, 200);
}

#[test]
fn head_has_the_headers_of_get_and_no_body() {
    let world = World::kitchens();
    let app = world.serve(&[]);
    let (get, head) = (app.warm(MENU), app.send("HEAD", MENU, &[], ""));
    for name in ["etag", "content-length", "content-type", "cache-control", "x-cache"] {
        assert_eq!(head.header(name), get.header(name), "{name}");
    }
    assert!(
        read_all(raw(app.port, &format!("HEAD {MENU} HTTP/1.1\r\nHost: t\r\nConnection: close\r\n\r\n")))
            .ends_with("\r\n\r\n")
    );
}

#[test]
fn each_encoding_has_the_same_content_and_an_etag_of_its_own() {
    let world = World::kitchens();
    for memory in ["128", "0"] {
        let app = world.serve(&[("LARDER_MEMORY_MB", memory)]);
        let plain = app.warm(MENU);
        for encoding in ["gzip", "br", "gzip", "br"] {
            let reply =
                app.get_with(MENU, &[("accept-encoding", encoding), ("if-none-match", plain.header("etag"))]);
            assert_eq!(
                (reply.status, reply.header("content-encoding"), reply.cache()),
                (200, encoding, "HIT")
            );
            let mut decoder: Box<dyn Read> = match encoding {
                "gzip" => Box::new(flate2::read::GzDecoder::new(&reply.bytes[..])),
                _ => Box::new(brotli::Decompressor::new(&reply.bytes[..], 4096)),
            };
            let mut decoded = String::new();
            decoder.read_to_string(&mut decoded).unwrap();
            assert!(decoded == plain.text() && reply.bytes.len() < plain.bytes.len());
            assert_eq!(
                app.get_with(MENU, &[("accept-encoding", encoding), ("if-none-match", reply.header("etag"))])
                    .status,
                304
            );
        }
    }
}

#[test]
fn vary_holds_every_name_on_200_and_304() {
    let world = World::kitchens();
    let app = world.serve(&[("LARDER_CORS_ORIGINS", "https://app.example")]);
    let authorization = token("1");
    for (path, vary) in
        [(MENU, "Accept-Encoding, Origin"), ("/v1/me/orders", "Authorization, Accept-Encoding, Origin")]
    {
        let mut headers = vec![
            ("authorization", authorization.as_str()),
            ("accept-encoding", "gzip"),
            ("origin", "https://app.example"),
        ];
        let full = app.get_with(path, &headers);
        headers.push(("if-none-match", full.header("etag")));
        let unchanged = app.get_with(path, &headers);
        assert_eq!(
            [(full.status, full.header("vary")), (unchanged.status, unchanged.header("vary"))],
            [(200, vary), (304, vary)]
        );
    }
}

#[test]
fn cors_is_off_by_default_and_only_for_listed_origins() {
    let world = World::kitchens();
    let allowed = |reply: &Reply| reply.header("access-control-allow-origin").to_owned();
    let origin = ("origin", "https://app.example");
    assert_eq!(allowed(&world.serve(&[]).get_with(MENU, &[origin])), "");

    let app = world.serve(&[("LARDER_CORS_ORIGINS", "http://localhost:5173, https://App.example/")]);
    assert_eq!(allowed(&app.get_with(MENU, &[("origin", "https://app.example.org")])), "");
    for reply in [app.get_with(MENU, &[origin]), app.get_with("/v1/me/orders", &[origin])] {
        assert_eq!(allowed(&reply), origin.1);
        assert_has(reply.header("access-control-expose-headers"), "ETag, X-Cache");
    }
    let asked = [
        origin,
        ("access-control-request-method", "POST"),
        ("access-control-request-headers", "authorization"),
    ];
    let preflight = app.send("OPTIONS", "/v1/orders", &asked, "");
    assert_eq!((preflight.status, preflight.header("access-control-allow-methods")), (204, "POST, OPTIONS"));
    assert_eq!(preflight.header("access-control-allow-headers"), "authorization");
}

#[test]
fn no_cache_confirms_the_answer_without_running_the_query() {
    let world = World::items();
    let app = world.serve(&[]);
    let confirmed = || app.get_with("/groups/2", &[("cache-control", "no-cache")]);
    for value in 1..30 {
        world.db.run(&format!("update items set v = {value}"));
        assert_eq!(confirmed().ok()[0]["v"], value);
    }
    let queries = app.queries();
    assert_eq!((confirmed().header("cache-control"), app.queries()), ("no-cache", queries));
}

#[test]
fn metrics_start_at_zero_and_are_labelled_by_pattern() {
    let world = World::kitchens();
    let app = world.serve(&[]);
    let menu = "larder_http_requests_total route=/v1/kitchens/{id}/menu method=GET";
    for selector in [
        "larder_cache_errors_total op=set kind=oom",
        "larder_cache_breaker_transitions_total to=open",
        "larder_cache_hits_total tier=redis",
        "larder_cache_mismatches_total",
        "larder_db_queries_total route=/v1/orders",
        "larder_shed_requests_total",
        &format!("{menu} cache=stale"),
        &format!("{menu} status=503"),
    ] {
        assert_eq!(app.metric(selector), 0.0, "{selector}");
    }
    for path in [MENU, MENU, "/v1/kitchens/1/menu", "/private-path"] {
        app.get(path);
    }
    assert_eq!(
        [app.metric(&format!("{menu} cache=miss")), app.metric(&format!("{menu} cache=hit")), app.queries()],
        [2.0, 1.0, 2.0]
    );
    assert_eq!(app.metric("larder_http_request_duration_seconds_count cache=miss"), 2.0);
    assert!(!app.admin("/metrics").text().contains("private-path"));
}
