use std::fs;

use crate::support::*;

#[test]
fn every_sslmode_means_what_it_means_to_psql() {
    let mut world = World::new(
        "",
        &["-- GET /ssl\n-- @public\n-- @one\nselect ssl from pg_stat_ssl where pid = pg_backend_pid()"],
    );
    let certificates = Certificates::new();
    let (ca, other) = (certificates.path("ca.crt"), certificates.path("other.crt"));
    let hba = world.postgres.data().join("pg_hba.conf");
    // No TLS; a certificate from an authority; one that is its own authority; TLS demanded; TLS refused.
    for (certificate, rule) in
        [("", "host"), ("server", "host"), ("other", "host"), ("server", "hostssl"), ("server", "hostnossl")]
    {
        fs::write(
            &hba,
            format!(
                "host template1 all 127.0.0.1/32 password\n{rule} postgres all 127.0.0.1/32 scram-sha-256\n"
            ),
        )
        .unwrap();
        world.db =
            Db::connect(&format!("{}template1", world.postgres.url().strip_suffix("postgres").unwrap()));
        for (name, value) in [
            ("ssl", (!certificate.is_empty()).to_string()),
            ("ssl_cert_file", certificates.path(&format!("{certificate}.crt"))),
            ("ssl_key_file", certificates.path(&format!("{certificate}.key"))),
        ] {
            world.db.run(&format!("alter system set {name} = '{value}'"));
        }
        world.postgres.stop();
        world.postgres.start_again().unwrap();

        let mut queries =
            ["disable", "allow", "prefer", "require", "verify-full", "require&channel_binding=require"]
                .map(str::to_owned)
                .to_vec();
        for mode in ["require", "verify-ca", "verify-full"] {
            queries.extend([&ca, &other].map(|root| format!("{mode}&sslrootcert={root}")));
        }
        let hosts = if rule == "host" { &["localhost", "127.0.0.1"][..] } else { &["localhost"] };
        for (host, query) in hosts.iter().flat_map(|host| queries.iter().map(move |query| (host, query))) {
            let url = format!("{}?sslmode={query}", world.postgres.url().replace("127.0.0.1", host));
            let mut psql = std::process::Command::new(Postgres::program("psql").unwrap());
            let psql = psql
                .args(["-XAt", &url, "-c", "select ssl from pg_stat_ssl where pid = pg_backend_pid()"])
                .output()
                .unwrap();
            let check = world.command(&["check"], &[("DATABASE_URL", &url)]).output().unwrap();
            let case =
                format!("{certificate} {rule} {host} {query}: {}", String::from_utf8_lossy(&check.stderr));
            assert_eq!(check.status.success(), psql.status.success(), "{case}");
            if psql.status.success() && *host == "localhost" && !query.contains('&') {
                assert_eq!(
                    world.serve(&[("DATABASE_URL", &url)]).get("/ssl").ok()["ssl"],
                    psql.stdout == b"t\n",
                    "{case}"
                );
            }
        }
    }
}

#[test]
fn unix_sockets_keyword_lists_and_several_hosts_work() {
    let (world, sockets) = (World::items(), shared_folder());
    let folder = sockets.path().to_str().unwrap();
    let postgres =
        Postgres::start(&world.path("sockets"), &[&format!("unix_socket_directories={folder}")]).unwrap();
    let db = Db::connect(&postgres.url());
    db.run(ITEMS);
    db.run("create role app superuser login password 'p@ss w/''d'");
    let (port, password) = (postgres.port(), "p%40ss%20w%2F%27d");
    let silent = Proxy::to(port);
    silent.set(Fault::Stall);
    for url in [
        format!("postgresql://app:{password}@/postgres?host={folder}&port={port}"),
        format!("postgres://app:{password}@{}:{port}/postgres?sslmode=require", folder.replace('/', "%2F")),
        format!("host={folder} port={port} user=app password='p@ss w/\\'d' dbname=postgres"),
        format!(
            "postgres://app:{password}@127.0.0.1:{},127.0.0.1:{},127.0.0.1:{port}/postgres?connect_timeout=1&target_session_attrs=read-write&pgbouncer=true",
            free_port().unwrap(),
            silent.port
        ),
    ] {
        assert_eq!(
            world.serve(&[("DATABASE_URL", &url)]).get("/groups/2").ok(),
            json!([{"id": 3, "v": 0}]),
            "{url}"
        );
    }
}

#[test]
fn two_instances_work_behind_pgbouncer_in_transaction_mode_with_no_extra_setting() {
    let schema = format!("{ITEMS} create type mood as enum ('ok', 'fine');");
    let routes = [
        BY_GROUP,
        "-- POST /bump/{id}\n-- @public\n-- @one\nupdate items set v = v + 1 where id = :id returning v",
        "-- GET /mood/{m}\n-- @public\n-- @cache off\nselect :m::mood as mood, current_setting('statement_timeout') as timeout, current_setting('app.x', true) as x",
        "-- POST /leak\n-- @public\nselect set_config('app.x', 'leaked', false)",
    ];
    let world = World::uninstalled(&schema, &routes);
    let bouncer = Tool::pgbouncer(&world.postgres, "", "default_pool_size = 3\nserver_round_robin = 1");
    let url = world.url_at(bouncer.port);
    succeeds(&mut world.command(&["install"], &[("DATABASE_URL", &url)]));
    let apps = [(); 2].map(|()| world.serve(&[("DATABASE_URL", &url)]));

    let mixed = |thread: usize| {
        let app = &apps[thread % 2];
        app.send("POST", "/leak", &[], "").ok();
        let row = app.get("/mood/fine").ok()[0].clone();
        assert!(row["mood"] == "fine" && row["timeout"] == "5s" && row["x"] != "leaked", "{row}");
        let bumped = app.send("POST", "/bump/1", &[], "").ok()["v"].as_i64();
        assert!(app.get("/groups/1").ok()[0]["v"].as_i64() >= bumped);
    };
    under_load(4, mixed, || {
        for change in [
            "update items set v = 1 where id = 3",
            "alter table items alter v type bigint; update items set v = 2 where id = 3",
            "update items set v = 3 where id = 3",
        ] {
            apps[1].warm("/groups/2");
            world.assert_follows(&apps[0], "/groups/2", "select id, v from items where id = 3", change);
            assert_eq!(apps[1].get("/groups/2").ok(), apps[0].get("/groups/2").ok());
        }
    });
    let other_client = Db::connect(&url);
    for _ in 0..6 {
        assert_eq!(
            other_client.run(
                "select count(*) || ' ' || current_setting('statement_timeout') from pg_prepared_statements"
            ),
            "0 0"
        );
    }
}

#[test]
fn the_documented_rights_are_enough_and_give_no_access_to_the_log() {
    let schema = format!(
        "create role owner login password 'secret'; create role app login password 'secret';
        grant create on database postgres to owner; grant create on schema public to owner;
        alter default privileges for role owner grant all on tables to app;
        alter default privileges for role owner revoke execute on functions from public;
        set role owner; {ITEMS} reset role; grant app to owner;"
    );
    let world = World::uninstalled(&schema, &[BY_GROUP]);
    succeeds(&mut world.command(&["install", "--role", "app"], &[("DATABASE_URL", &world.url_as("owner"))]));
    // So that the serving role has to start a new epoch.
    world.db.run("truncate larder.larder_changes");
    let app = world.serve(&[("DATABASE_URL", &world.url_as("app"))]);
    world.assert_follows(
        &app,
        "/groups/2",
        "select id, v from items where id = 3",
        "set role app; update items set v = 1",
    );
    eventually("it prunes", || app.metric("larder_change_log_bytes") > 0.0);
    assert!(Db::connect(&world.url_as("app")).try_run("table larder.larder_changes").is_err());
}
