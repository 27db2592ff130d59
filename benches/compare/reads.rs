//! Cached reads.

use std::path::Path;

use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};

use crate::peers;
use crate::race::{Contender, contender, race};
use crate::report::{LEVEL, Report, Target};
use crate::stage::*;
use crate::support::*;
use crate::wrk::{Load, Request};

pub fn larder_in(name: &str, app: &App, requests: &[Request]) -> Contender {
    contender(name, &app.process, app.port, requests)
}

pub fn peer_in(name: &str, peer: &Tool, requests: &[Request]) -> Contender {
    contender(name, &peer.process, peer.port, requests)
}

pub fn hits(stage: &mut Stage, report: &mut Report) {
    let (app, origin, requests) = (stage.larder(&[]), peers::handler(&stage.world, "direct"), menus(MENUS));
    let (nginx, varnish) = (peers::nginx(&origin, "1h"), peers::varnish(&origin, "3600"));
    let (express, fixed) =
        (peers::express(&stage.world.postgres, &stage.world.redis), peers::handler(&stage.world, "fixed"));
    let all = race(
        stage,
        [
            peer_in("actix-web, fixed bytes", &fixed, &requests),
            larder_in("Larder", &app, &requests),
            peer_in("nginx", &nginx, &requests),
            peer_in("Varnish", &varnish, &requests),
            peer_in("Express and ioredis", &express, &requests),
        ],
    );
    report.table("Hits on 1,000 menus of 4 KB", &all);
    let [fixed, larder, nginx, varnish, express] = &all;
    report.ratio("Hits, against Varnish", larder, varnish, 2.0);
    report.ratio("Hits, against nginx", larder, nginx, 1.3);
    report.ratio("Hits, against Express", larder, express, 12.0);
    report.ratio("Hits, against the fixed-bytes handler", larder, fixed, 0.9);
    report.figure(
        "CPU of a hit, against the fixed-bytes handler",
        larder.cpu_micros / fixed.cpu_micros,
        "x",
        Target::AtMost(1.25),
    );
}

pub fn variants(stage: &mut Stage, report: &mut Report) {
    let rsa =
        EncodingKey::from_rsa_pem(openssl(Path::new("/"), "genpkey -algorithm RSA").as_bytes()).unwrap();
    let keys = json!({"keys": [Jwk::from_encoding_key(&rsa, Algorithm::RS256).unwrap()]});
    let provider = Tool::nginx(&format!("server {{ listen 127.0.0.1:{{port}}; return 200 '{keys}'; }}"));
    let app = stage.larder(&[
        ("LARDER_JWKS_URL", &provider.url("/")),
        ("LARDER_JWT_ISSUER", "bench"),
        ("LARDER_JWT_AUDIENCE", "bench"),
    ]);
    let (crowded, library) = (
        stage.larder(&[("LARDER_ROUTES", &stage.many_routes(1000))]),
        peers::handler(&stage.world, "library"),
    );

    let with = |pattern: &str, name: &'static str, value: &dyn Fn(&Request) -> String| -> Vec<Request> {
        menus(pattern)
            .into_iter()
            .map(|request| Request { header: Some((name, value(&request))), ..request })
            .collect()
    };
    // Each menu has a caller of its own.
    let claims = |request: &Request| json!({"sub": request.path, "iss": "bench", "aud": "bench", "exp": unix_time() + 3600});
    let rs256 = |request: &Request| {
        format!(
            "Bearer {}",
            jsonwebtoken::encode(&Header::new(Algorithm::RS256), &claims(request), &rsa).unwrap()
        )
    };
    let (plain, fixed) = (menus(MENUS), peers::handler(&stage.world, "fixed"));
    let all = race(
        stage,
        [
            larder_in("Plain", &app, &plain),
            larder_in(
                "304",
                &app,
                &with(MENUS, "If-None-Match", &|request| request.send(app.port).header("etag").into()),
            ),
            larder_in("gzip", &app, &with(MENUS, "Accept-Encoding", &|_| "gzip".into())),
            larder_in("brotli", &app, &with(MENUS, "Accept-Encoding", &|_| "br".into())),
            larder_in(
                "HS256 token",
                &app,
                &with("/private/{id}", "Authorization", &|request| sign(claims(request))),
            ),
            larder_in("RS256 token", &app, &with("/private/{id}", "Authorization", &rs256)),
            larder_in("1,000 routes", &crowded, &plain),
            peer_in("Library API", &library, &plain),
            peer_in("actix-web, fixed bytes", &fixed, &plain),
        ],
    );
    report.table("Kinds of hit", &all);
    for (figures, target) in all[1..].iter().zip([1.0, 1.0, 1.0, 0.7, 0.7, 0.9]) {
        report.ratio(&format!("{}, against plain hits", figures.name), figures, &all[0], target);
    }
    report.figure(
        "Library API, against the fixed-bytes handler",
        all[7].rate / all[8].rate,
        "x",
        Target::AtLeast(0.95),
    );
}

pub fn connections(stage: &mut Stage, report: &mut Report) {
    let (app, fixed, requests) = (stage.larder(&[]), peers::handler(&stage.world, "fixed"), menus(MENUS));
    let crowded = |mut contender: Contender| {
        (contender.load.connections, contender.load.seconds) = (10_000, contender.load.seconds * 4);
        contender
    };
    let all = race(
        stage,
        [
            larder_in("Larder, 64", &app, &requests),
            crowded(larder_in("Larder, 10,000", &app, &requests)),
            peer_in("actix-web, fixed bytes, 64", &fixed, &requests),
            crowded(peer_in("actix-web, fixed bytes, 10,000", &fixed, &requests)),
        ],
    );
    report.table("Open connections", &all);
    report.figure("10,000 connections, against 64", all[1].rate / all[0].rate, "x", Target::None);
    report.ratio("10,000 connections, against the fixed-bytes handler", &all[1], &all[3], LEVEL);
}

pub fn sizes(stage: &mut Stage, report: &mut Report) {
    let (app, origin) = (stage.larder(&[]), peers::handler(&stage.world, "direct"));
    let nginx = peers::nginx(&origin, "1h");
    let mut all = Vec::new();
    for (size, bytes) in SIZES {
        let requests = [Request::get(&format!("/sized/{bytes}"))];
        let pair = race(
            stage,
            [
                larder_in(&format!("Larder, {size}"), &app, &requests),
                peer_in(&format!("nginx, {size}"), &nginx, &requests),
            ],
        );
        report.ratio(&format!("Bodies of {size}, against nginx"), &pair[0], &pair[1], 1.0);
        all.extend(pair);
    }
    report.table("Other sizes", &all);

    let small = Load {
        connections: 4,
        pause_ms: 1,
        seconds: 3,
        ..Load::new(app.port, vec![Request::get("/sized/100")])
    };
    let large =
        Request { header: Some(("Accept-Encoding", "br".into())), ..Request::get("/sized/5000000?n={n}") };
    let p99 = under_load(1, |_| assert_eq!(large.send(app.port).cache(), "MISS"), || small.run().p99_ms);
    report.figure("p99 of small hits alone", small.run().p99_ms, " ms", Target::None);
    report.figure("p99 of small hits beside 5 MB misses, compressed", p99, " ms", Target::AtMost(10.0));
    stage.reset_redis();
}

pub fn from_redis(stage: &mut Stage, report: &mut Report) {
    let (app, pooled, requests) =
        (stage.larder(&[("LARDER_MEMORY_MB", "0")]), peers::handler(&stage.world, "pooled"), menus(MENUS));
    let all = race(
        stage,
        [
            larder_in("Larder, no memory tier", &app, &requests),
            peer_in("actix-web, `pool.get()` then GET", &pooled, &requests),
        ],
    );
    report.table("Hits from Redis", &all);
    report.ratio("Hits from Redis, against the `pool.get()` handler", &all[0], &all[1], 2.5);
}
