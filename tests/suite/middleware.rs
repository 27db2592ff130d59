//! The two middleware packages with real drivers, under concurrency. `scripts/check-middleware` installs those.

use std::process::Command;

use crate::support::*;

const ROWS: usize = 30;
const SCHEMA: &str = "create table items (id int primary key, grp int not null, v int not null);
    insert into items select n, 0, 0 from generate_series(1, 30) n;
    create function value_of(wanted int) returns int language sql stable as 'select v from items where id = wanted'";
/// The ways that no app's answer may be kept for, each with its reason.
const REFUSED: [(&str, &str); 8] = [
    ("cursor", "lost track: it uses"),
    ("stream", "its body is streamed"),
    ("second", "a second database"),
    ("replica", "it reads a replica"),
    ("counted", "it writes"),
    ("cookie", "it sets a cookie"),
    ("queue", "lost track: a statement ran"),
    ("transaction", "a transaction that another request began"),
];

/// `precise` ways must be kept, and outlive a change to another row. `sharing` ones must only never be stale.
fn check_app(program: &str, arguments: &str, precise: &[&str], sharing: &[&str], refused: &[(&str, &str)]) {
    let world = World::for_an_app(SCHEMA, &["-- GET /{way}/{id}\n-- @upstream 1h\n-- @public"]);
    world.db.run("create database second");
    let replica = world.postgres.standby(&world.path("replica")).unwrap();
    let port = free_port().unwrap();
    let mut command = Command::new(program);
    command
        .args(arguments.replace("{port}", &port.to_string()).split(' '))
        .current_dir(repository("middleware/tests"));
    command
        .env("PORT", port.to_string())
        .env("LARDER_UPSTREAM_KEY", UPSTREAM_KEY)
        .env("DATABASE_URL", world.postgres.url());
    command
        .env("SECOND_URL", format!("{}second", world.postgres.url().strip_suffix("postgres").unwrap()))
        .env("REPLICA_URL", replica.url());
    let mut server = Process::spawn(&mut command, &world.path("app.log"), Signal::SIGINT).unwrap();
    let direct = |headers: &[(&str, &str)]| {
        try_send("GET", &format!("http://127.0.0.1:{port}/{}/1", precise[0]), headers, "")
    };
    server.wait_until(|_| direct(&[]).is_ok()).unwrap();
    let reports = [UPSTREAM_KEY, "wrong"].map(|key| {
        direct(&[("larder-report", key)]).unwrap().headers.keys().any(|it| it.as_str().starts_with("larder-"))
    });
    assert_eq!(reports, [true, false], "{}", server.log());

    let app = world.serve_app(port, &[]);
    let why = || app.admin("/status.json").json()["routes"][0]["caching"].to_string();
    for way in precise.iter().chain(sharing) {
        let read_all = || together(ROWS, |index| app.get(&format!("/{way}/{}", index + 1)));
        for _ in 0..3 {
            let value = world.db.number("update items set v = v + 1 returning v");
            pass_the_bound();
            read_all()
                .iter()
                .for_each(|reply| assert_eq!(reply.ok(), value, "{way} was a {}", reply.cache()));
        }
        if precise.contains(way) {
            let kept = read_all().iter().filter(|reply| reply.cache() == "HIT").count();
            assert_eq!(kept, ROWS, "{way}: {}", why());
            world.db.run("update items set v = v + 1 where id = 1");
            pass_the_bound();
            assert_eq!(read_all().iter().filter(|reply| reply.cache() == "HIT").count(), ROWS - 1, "{way}");
            world.db.run("update items set v = 0");
        } else {
            app.warm(&format!("/{way}/1"));
        }
    }
    for (way, reason) in REFUSED.iter().chain(refused) {
        app.get(&format!("/{way}/1")).ok();
        assert_eq!(app.get(&format!("/{way}/2")).cache(), "BYPASS", "{way}");
        assert_has(&why(), reason);
    }
}

#[test]
fn node_reports_every_statement_or_says_that_it_lost_track() {
    let precise = ["pool", "copy", "callback", "client", "plain", "knex", "sequelize", "drizzle"];
    check_app(
        "node",
        "node_app.js",
        &precise,
        &["prisma", "batch", "shared", "waiters"],
        &[("early", "no known request")],
    );
}

const DJANGO: [&str; 6] = ["orm", "alias", "atomic", "iterator", "async", "direct"];

fn python() -> String {
    repository("middleware/tests/.venv/bin/python").to_str().unwrap().to_owned()
}

#[test]
fn django_does_so_under_wsgi() {
    check_app(
        &python(),
        "-m gunicorn --threads 20 --bind 127.0.0.1:{port} django_app:wsgi",
        &DJANGO,
        &["shared", "callproc"],
        &[],
    );
}

#[test]
fn django_does_so_under_asgi() {
    let server = format!("{} -m uvicorn --port {{port}} --lifespan off django_app:asgi", python());
    for arguments in [format!("SYNC_ONLY=1 {server}"), server] {
        check_app("env", &arguments, &DJANGO, &["shared", "callproc"], &[]);
    }
}

#[test]
fn the_readmes_outage_works_on_the_express_example() {
    let (data, project) = (shared_folder(), repository("examples/express"));
    let mut dev = larder(&["dev"]);
    dev.arg(&project).arg("--data").arg(data.path()).args(["--", "node"]).arg(project.join("app.js"));
    let app = App::start(dev).ready();
    let printed = |label: &str| {
        app.await_log("Postgres: ");
        succeeds(
            Command::new("sh")
                .args(["-c", app.process.log().lines().find_map(|line| line.strip_prefix(label)).unwrap()]),
        )
    };
    let price = |reply: Reply| reply.ok()["items"][0]["price_cents"].clone();
    assert_eq!(price(app.warm(MENU)), 1400);
    printed("Stop Redis:");
    app.until("BYPASS", MENU);
    app.call("1", "PATCH", &format!("{MENU}/71"), r#"{"price_cents": 1550}"#).ok();
    assert_eq!(price(app.get(MENU)), 1550);
    printed("Start Redis:");
    assert_eq!(price(app.warm(MENU)), 1550);
    assert_eq!(app.call("1", "GET", "/v1/me/orders", "").header("cache-control"), "private, no-store");
}
