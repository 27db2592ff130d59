//! The shipped Prometheus files and the dashboard, with a real Prometheus and Alertmanager.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::support::*;

fn shipped(name: &str) -> String {
    fs::read_to_string(repository("grafana").join(name)).unwrap()
}

/// Each minute in a range or a `for` becomes two seconds.
fn hurried(rules: &str) -> String {
    (1..=120).fold(rules.to_owned(), |rules, minutes| {
        let seconds = minutes * 2;
        rules
            .replace(&format!("[{minutes}m]"), &format!("[{seconds}s]"))
            .replace(&format!("for: {minutes}m"), &format!("for: {seconds}s"))
    })
}

/// Replaces the value of every line that sets `key`.
fn with(yaml: &str, key: &str, value: &str) -> String {
    assert_has(yaml, key);
    let line = |line: &str| {
        line.split_once(key).map_or(format!("{line}\n"), |(before, _)| format!("{before}{key} {value}\n"))
    };
    yaml.lines().map(line).collect()
}

/// Its port, and the alerts that it receives.
fn webhook() -> (u16, Receiver<Value>) {
    let (listener, (sender, alerts)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut reader = BufReader::new(&stream);
            let head: Vec<String> =
                reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let length =
                head.iter().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok()).unwrap();
            let mut message: Value = serde_json::from_reader(reader.take(length)).unwrap();
            stream.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n").unwrap();
            message["alerts"].as_array_mut().unwrap().drain(..).for_each(|alert| drop(sender.send(alert)));
        }
    });
    (port, alerts)
}

fn panel_queries(panel: &Value) -> Vec<String> {
    let list = |name: &str| panel[name].as_array().into_iter().flatten();
    let own = list("targets").map(|target| target["expr"].as_str().unwrap().to_owned());
    own.chain(list("panels").flat_map(panel_queries)).collect()
}

#[test]
fn killing_redis_fires_an_alert_that_resolves_and_every_panel_has_data() {
    let mut world = World::kitchens();
    let origin = Origin::new(|_, _| response(200, "", ""));
    let app = world.serve_app(origin.port, &[]);
    let (webhook_port, alerts) = webhook();

    let mut config = with(&shipped("alertmanager.yml"), "url:", &format!("http://127.0.0.1:{webhook_port}/"));
    config = with(&with(&config, "group_wait:", "1s"), "group_interval:", "1s");
    let listen = "--web.listen-address=127.0.0.1:{port}";
    let arguments =
        ["--config.file=config.yml", "--storage.path={folder}/data", "--cluster.listen-address=", listen];
    let alertmanager = Tool::start("prometheus-alertmanager", &[("config.yml", &config)], &arguments);

    let mut config =
        with(&with(&shipped("prometheus.yml"), "scrape_interval:", "500ms"), "evaluation_interval:", "500ms");
    for (name, port) in [("larder:8081", app.admin_port), ("alertmanager:9093", alertmanager.port)] {
        assert_has(&config, name);
        config = config.replace(name, &format!("127.0.0.1:{port}"));
    }
    let files = [("config.yml", config), ("alerts.yml", hurried(&shipped("alerts.yml")))];
    let arguments = ["--config.file=config.yml", "--storage.tsdb.path={folder}/data", listen];
    let prometheus =
        Tool::start("prometheus", &files.each_ref().map(|(name, text)| (*name, text.as_str())), &arguments);
    let has_data = |query: &str| {
        let reply = try_get(
            &prometheus.url(&format!("/api/v1/query?query={}", utf8_percent_encode(query, NON_ALPHANUMERIC))),
        )
        .unwrap();
        reply.status == 200
            && reply.json()["data"]["result"]
                .as_array()
                .unwrap()
                .iter()
                .any(|series| series["value"][1] != "NaN")
    };

    let mut received = Vec::new();
    let mut await_alert = |name: &str, status: &str| {
        eventually(&format!("{name} is {status}"), || {
            received.extend(alerts.try_iter());
            received.iter().any(|alert| alert["labels"]["alertname"] == name && alert["status"] == status)
        });
    };
    let customer = |_| {
        assert_eq!(app.get("/passed").status, 200);
        throughout(1, || drop(app.get(&format!("/v1/kitchens?after={}", fastrand::u16(..2000))).ok()))
    };
    under_load(1, customer, || {
        let queries = panel_queries(&serde_json::from_str(&shipped("dashboard.json")).unwrap());
        assert!(queries.len() > 20);
        for query in queries {
            let query =
                query.replace("$instance", ".*").replace("$route", ".*").replace("$__rate_interval", "1m");
            eventually(&query, || has_data(&query));
        }
        assert!(!has_data("ALERTS{severity=\"page\"}"));

        world.redis.kill();
        await_alert("LarderBreakerOpen", "firing");
        world.redis.start_again().unwrap();
        await_alert("LarderBreakerOpen", "resolved");
    });
    let page = received.iter().find(|alert| alert["labels"]["alertname"] == "LarderBreakerOpen").unwrap();
    assert_eq!(page["labels"]["severity"], "page");
    assert!(repository(page["annotations"]["runbook_url"].as_str().unwrap()).is_file());
}

#[test]
fn every_alert_has_a_runbook() {
    let rules = shipped("alerts.yml");
    let runbooks: Vec<&str> =
        rules.split("/runbooks/").skip(1).map(|rest| &rest[..rest.find(".md").unwrap() + 3]).collect();
    assert_eq!(runbooks.len(), rules.matches("- alert:").count());
    runbooks.iter().for_each(|name| assert!(repository("docs/runbooks").join(name).is_file(), "{name}"));
}

#[test]
fn the_load_without_redis_counts_what_only_redis_answers_at_the_cost_of_its_query() {
    let schema =
        "create function slowly() returns int language sql stable as 'select pg_sleep(0.2); select 1'";
    let world = World::new(schema, &["-- GET /slow\n-- @public\n-- @reads nothing\nselect slowly()"]);
    let with_memory = world.serve(&[("LARDER_AUDIT_INTERVAL_MS", "0")]);
    with_memory.warm("/slow");
    // It has never run the query itself.
    let without = world.serve(&[("LARDER_MEMORY_MB", "0"), ("LARDER_AUDIT_INTERVAL_MS", "0")]);
    eventually("it would overload the pool", || {
        with_memory.warm("/slow");
        (0..20).for_each(|_| drop(without.get("/slow")));
        without.metric("larder_redis_loss_load_ratio") > 1.0
    });
    assert!(with_memory.metric("larder_redis_loss_load_ratio") < 0.1);
    assert_has(without.admin("/status.json").text(), "Postgres could not carry the loss of Redis");
}
