//! Requests with no route reach the app as through a good reverse proxy.

use std::io::{self, BufReader, Read, Write};

use crate::support::*;

#[test]
fn headers_cross_as_rfc_9110_says_on_a_connection_that_is_kept() {
    let origin = Origin::new(|_, _| {
        let headers = "Set-Cookie: a=1\r\nSet-Cookie: b=2\r\nConnection: X-Hop\r\nX-Hop: 1\r\nKeep-Alive: timeout=5\r\nLarder-Reads: a\r\nETag: \"e\"\r\n";
        format!("HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n{}", response(418, headers, "tea"))
    });
    let world = World::items();
    let app = world.serve_app(origin.port, &[("LARDER_WORKERS", "1")]);
    let request = "DELETE /groups/1/../%31?q=%2f HTTP/1.1\r\nHost: shop\r\nConnection: close, X-Own\r\nX-Own: 1\r\nTE: trailers\r\n\
        Larder-Report: a\r\nLarder_Report: a\r\nX-Forwarded-For: 10.0.0.1\r\nCookie: c=3\r\n\r\n";
    for _ in 0..2 {
        let reply = read_all(raw(app.port, request)).to_lowercase();
        ["http/1.1 418", "set-cookie: a=1\r\nset-cookie: b=2", "etag: \"e\"", "\r\n\r\ntea"]
            .iter()
            .for_each(|part| assert_has(&reply, part));
        assert!(
            !["x-hop", "keep-alive", "larder-", "x-cache"].iter().any(|part| reply.contains(part)),
            "{reply}"
        );
    }
    let sent = origin.last();
    for part in [
        "0 delete /groups/1/../%31?q=%2f ",
        "\nhost: shop",
        "x-forwarded-for: 10.0.0.1, 127.0.0.1",
        "x-forwarded-host: shop",
        "x-forwarded-proto: http",
        "via: 1.1 larder",
        "cookie: c=3",
    ] {
        assert_has(&sent, part);
    }
    assert!(
        !["x-own", "\nte:", "report", "transfer-encoding"].iter().any(|part| sent.contains(part)),
        "{sent}"
    );
    assert_eq!((app.warm("/groups/1").status, origin.count()), (200, 2));
}

#[test]
fn bodies_are_streamed_both_ways_in_bounded_memory() {
    const SIZE: u64 = 300 << 20;
    let origin = Origin::new(|_, stream| {
        let received = io::copy(&mut stream.take(SIZE), &mut io::sink()).unwrap();
        write!(stream.get_mut(), "HTTP/1.1 200 OK\r\nContent-Length: {received}\r\n\r\n").unwrap();
        io::copy(&mut io::repeat(b'y').take(received), stream.get_mut()).unwrap();
        String::new()
    });
    let world = World::items();
    let app = world.serve_app(origin.port, &[]);
    let before = app.resident_megabytes();
    let mut stream = BufReader::new(raw(
        app.port,
        &format!("PUT /file HTTP/1.1\r\nHost: a\r\nContent-Length: {SIZE}\r\n\r\n"),
    ));
    io::copy(&mut io::repeat(b'x').take(SIZE), stream.get_mut()).unwrap();
    assert_has(&read_head(&mut stream), "200 OK");
    throughout(300, || assert!(app.resident_megabytes() < before + 40.0));
    assert_eq!(io::copy(&mut stream.take(SIZE), &mut io::sink()).unwrap(), SIZE);
}

#[test]
fn chunks_events_head_and_websockets_pass() {
    let origin = Origin::new(|target, stream| match target {
        "/head" => "HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\n".into(),
        "/chunks" => response(200, "", &read_head(stream)),
        "/events" => "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n6\r\nfirst\n\r\n".into(),
        _ => {
            let switch = "HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: k\r\n\r\n";
            stream.get_mut().write_all(switch.as_bytes()).unwrap();
            format!("echo {}\n", read_head(stream))
        }
    });
    let world = World::items();
    let app = world.serve_app(origin.port, &[]);
    assert_eq!(app.send("HEAD", "/head", &[], "").header("content-length"), "7");
    let chunked = "POST /chunks HTTP/1.1\r\nHost: a\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n";
    assert!(read_all(raw(app.port, chunked)).ends_with("2\nhi\n0\n"));
    let mut events = BufReader::new(raw_get(app.port, "/events"));
    assert_has(&[read_head(&mut events), read_head(&mut events)].concat(), "6\nfirst\n");
    let mut socket = BufReader::new(raw(
        app.port,
        "GET /ws HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
    ));
    assert_has(&read_head(&mut socket), "sec-websocket-accept: k");
    socket.get_mut().write_all(b"ping\n\n").unwrap();
    assert_eq!(read_head(&mut socket), "echo ping\n");
}

#[test]
fn a_write_shows_in_the_next_read_and_is_never_sent_twice() {
    let world = World::items();
    let db = world.connect();
    let origin = Origin::new(move |target, _| {
        let value = db.run("update items set v = v + 1 where id = 3 returning v");
        if target == "/crash" { String::new() } else { response(200, "", &value) }
    });
    let app = world.serve_app(origin.port, &[("LARDER_WORKERS", "1")]);
    for value in 1..=40 {
        app.warm("/groups/2");
        let (path, status) = if value % 2 == 0 { ("/crash", 502) } else { ("/groups/2", 200) };
        assert_eq!(
            (app.send("POST", path, &[], "").status, app.get("/groups/2").ok()[0]["v"].clone()),
            (status, json!(value))
        );
    }
}

#[test]
fn a_body_is_framed_as_its_status_and_its_client_need() {
    let origin = Origin::new(|target, _| match target {
        "/chunks" => "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n".into(),
        _ => format!("HTTP/1.1 {} X\r\nX-Empty: 1\r\n\r\n", &target[1..]),
    });
    let world = World::items();
    let app = world.serve_app(origin.port, &[]);
    for (line, body) in [("/204 HTTP/1.1", ""), ("/304 HTTP/1.1", ""), ("/chunks HTTP/1.0", "hi")] {
        let reply = read_all(raw(app.port, &format!("GET {line}\r\nHost: a\r\nConnection: close\r\n\r\n")));
        assert_eq!(reply.split_once("\r\n\r\n").unwrap().1, body, "{reply}");
        assert!(!reply.contains("chunked"), "{reply}");
    }
}

#[test]
fn an_upload_that_moves_is_not_cut_after_the_app_has_sent_its_head() {
    let origin = Origin::new(|_, stream| {
        stream.get_mut().write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n").unwrap();
        stream.read_exact(&mut [0; 15]).unwrap();
        "done".into()
    });
    let world = World::items();
    let app = world.serve_app(origin.port, &[("LARDER_UPSTREAM_TIMEOUT_MS", "1000")]);
    let mut stream =
        raw(app.port, "PUT /a HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: 15\r\n\r\n");
    for _ in 0..15 {
        throughout(100, || ());
        stream.write_all(b"x").unwrap();
    }
    assert!(read_all(stream).ends_with("done"));
}
