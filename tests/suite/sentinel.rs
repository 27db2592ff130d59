use crate::support::*;

/// Loses no request and serves nothing stale, and caching resumes on the new master.
fn survives(failover: impl FnOnce(&mut SentinelGroup, u16)) {
    let (world, mut group) = (World::items(), SentinelGroup::start());
    let app = world.serve(&[("REDIS_URL", &group.url()), ("LARDER_MEMORY_MB", "0")]);
    app.warm("/groups/2");
    under_load(
        1,
        |_| drop(app.get("/groups/1").ok()),
        || {
            let old = group.master();
            failover(&mut group, old);
            world.db.run("update items set v = 1");
            pass_the_bound();
            eventually("Larder follows the promotion", || {
                assert_eq!(app.get("/groups/2").ok()[0]["v"], 1);
                group.master() != old
                    && app.admin("/status.json").json()["shards"][0]["address"]
                        == format!("127.0.0.1:{}", group.master())
            });
            assert_eq!(app.warm("/groups/2").ok()[0]["v"], 1);
        },
    );
    let browser = Browser::open(&app.admin_url("/"));
    browser.await_text("#shards", &format!("127.0.0.1:{}\nmaster of ", group.master()));
    browser.await_text("#summary", "Serving normally");
    let keys = || SentinelGroup::command(group.master(), "-n 2 dbsize").parse::<u32>().unwrap();
    let before = keys();
    app.warm("/groups/3");
    assert!(keys() > before);
}

#[test]
fn a_failover_by_hand() {
    survives(|group, _| eventually("the sentinel agrees", || group.ask_sentinel("failover") == "OK"));
}

#[test]
fn a_failover_by_freeze() {
    survives(|group, master| group.node(master).process().unwrap().signal(Signal::SIGSTOP));
}

#[test]
fn a_failover_by_kill() {
    survives(|group, master| group.node(master).kill());
}
