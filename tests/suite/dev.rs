use std::fs;
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::*;

fn start(command: Command) -> App {
    let app = App::start(command).ready();
    app.await_log("Postgres: ");
    app
}

/// The rest of the line that `dev` printed after `label`.
fn printed(app: &App, label: &str) -> String {
    app.process.log().split_once(label).unwrap().1.lines().next().unwrap().trim().to_owned()
}

fn shell(line: &str) -> String {
    succeeds(Command::new("sh").args(["-c", line]))
}

fn port_after(text: &str, before: &str) -> u16 {
    text.rsplit_once(before).unwrap().1.split([' ', '/']).next().unwrap().parse().unwrap()
}

#[test]
fn the_five_steps_of_the_readme_work() {
    let mut command = larder(&["dev"]);
    command.env_remove("LARDER_JWT_SECRET");
    let mut app = start(command);
    let authorization = format!("Bearer {}", printed(&app, "TOKEN="));
    let as_customer = [("authorization", authorization.as_str())];
    let price = |reply: Reply| reply.ok()["items"][0]["price_cents"].clone();

    let (first, second) = (app.get(MENU), app.get(MENU));
    assert_eq!(
        (first.cache(), second.cache(), second.header("cache-control")),
        ("MISS", "HIT", "public, max-age=30")
    );
    assert_eq!(app.get_with(MENU, &[("if-none-match", first.header("etag"))]).status, 304);

    eventually("the menu is in Redis", || {
        redis_entries(port_after(&printed(&app, "Stop Redis:"), "-p ")).len() == 1
    });
    shell(&printed(&app, "Stop Redis:"));
    assert_eq!(price(app.until("BYPASS", MENU)), 1400);
    let errors = app.metric("larder_cache_errors_total");
    eventually("errors keep rising", || app.metric("larder_cache_errors_total") > errors + 3.0);
    app.send("PATCH", "/v1/kitchens/7/menu/71", &as_customer, r#"{"price_cents": 1550}"#).ok();
    let during = app.get(MENU);
    assert_eq!((during.cache().to_owned(), price(during)), ("BYPASS".into(), json!(1550)));

    shell(&printed(&app, "Start Redis:"));
    assert_eq!(price(app.warm(MENU)), 1550);
    assert_eq!(app.get_with("/v1/me/orders", &as_customer).ok().as_array().unwrap().len(), 2);

    let ports =
        [port_after(&printed(&app, "Stop Redis:"), "-p "), port_after(&printed(&app, "Postgres: "), ":")];
    app.process.stop(Signal::SIGINT);
    assert!(app.process.exit_status().unwrap().success());
    eventually("its servers have stopped", || {
        ports.iter().all(|&port| TcpStream::connect(("127.0.0.1", port)).is_err())
    });
}

#[test]
fn it_runs_for_a_user_who_is_not_root() {
    let folder = shared_folder();
    fs::copy(env!("CARGO_BIN_EXE_larder"), folder.path().join("larder")).unwrap();
    // Through a shell, which tries again while another thread's child still has the copy open.
    let mut command = Command::new("sh");
    command
        .args(["-c", "until ./larder --version; do :; done; exec ./larder dev"])
        .current_dir(folder.path());
    if let Some(account) = larder::local::unprivileged().unwrap() {
        command.uid(account.uid.as_raw()).gid(account.gid.as_raw());
    }
    assert_eq!(start(command).warm(MENU).ok()["id"], 7);
}

#[test]
fn a_project_reloads_on_save_and_keeps_its_data() {
    // The folder is closed to other accounts, as /root is.
    let folder = tempfile::tempdir().unwrap();
    let project = folder.path().join("my project");
    let (dir, route) = (project.to_str().unwrap(), project.join("routes/count.sql"));
    succeeds(&mut larder(&["init", dir]));
    assert_has(&fails(&mut larder(&["init", dir])), "exists already");

    let app = start(larder(&["dev", dir]));
    app.call("1", "PATCH", "/v1/kitchens/7/menu/71", r#"{"price_cents": 1}"#).ok();
    let serve_the_menu = |_| assert_eq!(app.get(MENU).status, 200);
    under_load(1, serve_the_menu, || {
        fs::write(&route, "-- GET /count\n-- @public\nselect count(*) from customers").unwrap();
        assert_eq!(app.warm("/count").ok(), json!([{"count": 20}]));
        fs::write(&route, "-- GET /count\n-- @public\nselect oops from customers").unwrap();
        app.await_log("count.sql:3:8");
        assert_eq!(app.get("/count").ok(), json!([{"count": 20}]));
        fs::remove_file(&route).unwrap();
        eventually("the route is gone", || app.get("/count").status == 404);
    });
    drop(app);
    assert_eq!(start(larder(&["dev", dir])).get(MENU).ok()["items"][0]["price_cents"], 1);
}

#[test]
fn a_bad_schema_is_not_half_applied() {
    let folder = tempfile::tempdir().unwrap();
    let dir = folder.path().to_str().unwrap();
    fs::create_dir(folder.path().join("routes")).unwrap();
    fs::write(folder.path().join("routes/a.sql"), "-- GET /a\n-- @public\ntable a").unwrap();
    fs::write(folder.path().join("schema.sql"), "create table a (n int);\noops;").unwrap();
    assert_has(&fails(&mut larder(&["dev", dir])), "schema.sql:2");
    fs::write(
        folder.path().join("schema.sql"),
        "\u{feff}create table a (n int);\r\ninsert into a values (1)\r\n",
    )
    .unwrap();
    assert_eq!(start(larder(&["dev", dir])).get("/a").ok(), json!([{"n": 1}]));
}
