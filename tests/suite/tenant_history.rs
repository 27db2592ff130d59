//! Memberships change while callers read through a small pool and Redis fails. Each answer must be
//! what its caller was allowed to see at some moment within the bound.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::Mutex;

use crate::support::*;

const PEOPLE: usize = 6;
const BOUND: Duration = Duration::from_millis(100);

/// A person's team, from when its commit was sent until the next one was acknowledged.
struct Membership {
    team: i64,
    from: Instant,
    until: Option<Instant>,
}

#[test]
fn no_row_reaches_the_wrong_caller_whatever_happens_to_redis() {
    let schema = "truncate members, notes, files; insert into members select 0, n from generate_series(0, 5) n;
        insert into notes (team, is_shared) select n, n = 9 from generate_series(0, 9) n; insert into files select generate_series(0, 8);";
    let routes = [
        "-- GET /notes\n-- @optional-token\n-- @cache on\nselect team, auth.uid() as reader from notes",
        "-- GET /files\n-- @cache on\nselect team, auth.uid() as reader from files",
        "-- POST /notes\nupdate notes set body = md5(random()::text) returning team, auth.uid() as reader",
    ];
    let mut world = World::tenants(schema, &routes);
    let proxy = Proxy::to(world.redis.port());
    let through_proxy = format!("redis://127.0.0.1:{}", proxy.port);
    let apps = [("REDIS_URL", &*through_proxy), ("LARDER_MEMORY_MB", "0")]
        .map(|it| world.serve_tenants(&[it, ("LARDER_DB_POOL", "2")]));
    let tokens: Vec<String> = (0..PEOPLE).map(|person| token(&person.to_string())).collect();
    let memberships =
        [(); PEOPLE].map(|()| Mutex::new(vec![Membership { team: 0, from: Instant::now(), until: None }]));
    let (admin, rngs) = (world.connect(), [1, 2, 3, 4, 5].map(|seed| Mutex::new(Rng::with_seed(seed))));
    let (reads, outcomes, violations) =
        (AtomicU64::new(0), Mutex::new(BTreeSet::new()), Mutex::new(Vec::new()));

    let step = |actor: usize| {
        let rng = &mut *rngs[actor].lock();
        let (person, app, sent) = (rng.usize(..PEOPLE), &apps[rng.usize(..2)], Instant::now());
        if actor == 0 {
            let team = rng.i64(0..9);
            memberships[person].lock().push(Membership { team, from: sent, until: None });
            admin.run(&format!("update members set team = {team} where person = {person}"));
            memberships[person].lock().iter_mut().nth_back(1).unwrap().until = Some(Instant::now());
            return thread::sleep(Duration::from_millis(rng.u64(..80)));
        }
        let (method, path) = match rng.u8(..20) {
            0 | 1 => return assert_eq!(app.get("/notes").ok(), json!([{"team": 9, "reader": null}])),
            2 => ("POST", "/notes"),
            other => ("GET", ["/notes", "/files"][usize::from(other % 2)]),
        };
        let reply = app.send(method, path, &[("authorization", &tokens[person])], "");
        let was_allowed = |it: &Membership| {
            reply.ok() == json!([{"team": it.team, "reader": person}])
                && it.from <= Instant::now()
                && it.until.is_none_or(|until| until + BOUND >= sent)
        };
        // An update that waited for another finds no row if its caller has moved meanwhile.
        if !memberships[person].lock().iter().rev().take(50).any(was_allowed)
            && (method, reply.text()) != ("POST", "[]")
        {
            violations.lock().push(format!(
                "{method} {path} gave {person} {} ({})",
                reply.text(),
                reply.cache()
            ));
        }
        outcomes.lock().insert(reply.cache().to_owned());
        reads.fetch_add(1, Relaxed);
    };
    under_load(rngs.len(), step, || {
        let let_pass = |count: u64| {
            let target = reads.load(Relaxed) + count;
            eventually("callers are answered", || reads.load(Relaxed) >= target);
        };
        for fault in [Fault::Stall, Fault::Reset, Fault::Delay(60)] {
            let_pass(600);
            redis_command(world.redis.port(), "save");
            proxy.set(fault);
            let_pass(200);
            proxy.set(Fault::None);
            world.redis.kill();
            let_pass(300);
            world.redis.start_again().unwrap();
            apps.iter().for_each(|app| app.await_breaker("closed"));
        }
        let_pass(600);
    });
    assert_eq!(*violations.lock(), Vec::<String>::new());
    assert_eq!(Vec::from_iter(outcomes.into_inner()), ["", "BYPASS", "HIT", "MISS"]);
}
