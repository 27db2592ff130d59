use crate::support::*;

const KEYS: usize = 60;

/// Three primaries, each with a replica.
fn start_cluster(world: &World) -> Vec<Redis> {
    let start = |index: usize| {
        let bus = format!("cluster-port {}", free_port().unwrap());
        let settings =
            ["cluster-enabled yes", "cluster-node-timeout 60000", "repl-diskless-sync-delay 0", &bus];
        Redis::start(&world.path(&format!("node{index}")), &settings).unwrap()
    };
    let nodes: Vec<Redis> = (0..6).map(start).collect();
    let addresses: Vec<String> = nodes.iter().map(|node| format!("127.0.0.1:{}", node.port())).collect();
    redis_command(
        nodes[0].port(),
        &format!("--cluster create {} --cluster-replicas 1 --cluster-yes", addresses.join(" ")),
    );
    eventually("the cluster is up", || {
        nodes.iter().all(|node| redis_command(node.port(), "cluster info").contains("cluster_state:ok"))
    });
    nodes
}

fn serve(world: &World, nodes: &[Redis]) -> App {
    let url = format!("redis+cluster://127.0.0.1:{},127.0.0.1:{}", nodes[0].port(), nodes[1].port());
    let app = world.serve(&[("REDIS_URL", &url), ("LARDER_MEMORY_MB", "0")]);
    warm_all(&app);
    app
}

fn warm_all(app: &App) {
    (0..KEYS).for_each(|group| drop(app.warm(&format!("/groups/{group}"))));
}

#[test]
fn a_frozen_shard_is_bypassed_while_the_others_keep_hitting() {
    let world = World::items();
    let nodes = start_cluster(&world);
    let app = serve(&world, &nodes);
    let lost = redis_entries(nodes[0].port()).len();
    nodes[0].process().unwrap().signal(Signal::SIGSTOP);
    app.await_breaker("open");
    assert_eq!(
        [
            app.metric("larder_cache_shard_up"),
            app.metric(&format!("larder_cache_shard_up shard=127.0.0.1:{}", nodes[0].port()))
        ],
        [2.0, 0.0]
    );

    let statuses: Vec<String> = (0..KEYS)
        .map(|group| app.get(&format!("/groups/{group}")).header("cache-status").to_owned())
        .collect();
    let count = |detail: &str| statuses.iter().filter(|status| status.ends_with(detail)).count();
    assert_eq!((count("detail=breaker-open"), count("detail=redis")), (lost, KEYS - lost));
    assert!(lost > 0 && lost < KEYS);
    let browser = Browser::open(&app.admin_url("/"));
    browser.await_text("#summary", &format!("Redis at 127.0.0.1:{} cannot be used.", nodes[0].port()));
    let rows = browser.text("#shards");
    assert_eq!(
        ["cluster primary, 546", "in use", "skipped"].map(|it| rows.matches(it).count()),
        [3, 2, 1],
        "{rows}"
    );
    nodes[0].process().unwrap().signal(Signal::SIGCONT);
    warm_all(&app);
}

#[test]
fn resharding_and_promotion_under_load_give_no_error() {
    let world = World::items();
    let mut nodes = start_cluster(&world);
    let app = serve(&world, &nodes);
    let read = |_| drop(app.get(&format!("/groups/{}", fastrand::usize(..KEYS))).ok());
    under_load(1, read, || {
        let [from, to] = [0, 1].map(|index| redis_command(nodes[index].port(), "cluster myid"));
        let port = nodes[0].port();
        redis_command(
            port,
            &format!(
                "--cluster reshard 127.0.0.1:{port} --cluster-from {from} --cluster-to {to} --cluster-slots 1000 --cluster-yes"
            ),
        );
        warm_all(&app);
        assert_eq!(app.metric("larder_cache_breaker_transitions_total to=open"), 0.0);

        let follows_first = |node: &&Redis| {
            redis_command(node.port(), "info replication").contains(&format!("master_port:{port}"))
        };
        let replica = nodes.iter().find(follows_first).unwrap().port();
        nodes[0].kill();
        world.db.run("update items set v = 1");
        redis_command(replica, "cluster failover takeover");
        eventually("the replica is used", || {
            app.admin("/metrics").text().contains(&format!("shard=\"127.0.0.1:{replica}\"}} 1"))
        });
        warm_all(&app);
    });
    assert_eq!(
        (app.get("/groups/2").ok()[0]["v"].clone(), app.metric("larder_cache_shard_up")),
        (json!(1), 3.0)
    );
}

#[test]
fn a_plain_url_for_a_node_says_which_scheme_to_use() {
    let world = World::items();
    for node in &start_cluster(&world)[..3] {
        let app = world.serve(&[("REDIS_URL", &node.url())]);
        app.await_log("begin REDIS_URL with redis+cluster://");
        assert_eq!(app.get("/groups/1").cache(), "BYPASS");
    }
}

#[test]
fn nodes_that_announce_ip_addresses_are_verified_by_the_host_in_the_url() {
    let (world, certificates) = (World::items(), Certificates::new());
    let plain_port = free_port().unwrap();
    let settings = format!(
        "port {plain_port}\ntls-port {{port}}\ntls-auth-clients no\ntls-cluster yes\ntls-cert-file {}\ntls-key-file {}\ntls-ca-cert-file {}\n\
         cluster-enabled yes\ncluster-port {}\ncluster-announce-ip 127.0.0.1",
        certificates.path("server.crt"),
        certificates.path("server.key"),
        certificates.path("ca.crt"),
        free_port().unwrap()
    );
    let node = Redis::start(&world.path("node"), &[&settings]).unwrap();
    redis_command(plain_port, "cluster addslotsrange 0 16383");
    let url = format!("rediss+cluster://localhost:{}", node.port());
    let settings = [
        ("REDIS_URL", &*url),
        ("LARDER_REDIS_CA_FILE", &certificates.path("ca.crt")),
        ("LARDER_MEMORY_MB", "0"),
    ];
    world.serve(&settings).warm("/groups/1");
}
