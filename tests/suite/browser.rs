//! The admin pages, in headless Chromium.

use std::process::Command;

use crate::support::*;

struct Browser {
    session: String,
    _driver: Tool,
}

impl Browser {
    fn open(url: &str) -> Self {
        let driver = Tool::start("chromedriver", &[], &["--port={port}"]);
        let mut arguments = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--disable-dev-shm-usage",
            "--window-size=1100,920",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        // Chromium does not start as root with its sandbox.
        arguments.extend(larder::local::unprivileged().unwrap().map(|_| "--no-sandbox"));
        let options = json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": arguments}}}});
        let created = try_send("POST", &driver.url("/session"), &[], &options.to_string()).unwrap().ok();
        let session = driver.url(&format!("/session/{}", created["value"]["sessionId"].as_str().unwrap()));
        let browser = Self { session, _driver: driver };
        browser.post("/url", json!({"url": url}));
        browser
    }

    fn post(&self, path: &str, body: Value) -> Value {
        try_send("POST", &format!("{}{path}", self.session), &[], &body.to_string()).unwrap().ok()["value"]
            .take()
    }

    fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    fn text(&self, selector: &str) -> String {
        self.evaluate(&format!("document.querySelector({})?.innerText ?? ''", json!(selector)))
            .as_str()
            .unwrap()
            .to_owned()
    }

    fn await_text(&self, selector: &str, part: &str) {
        eventually(&format!("{selector} shows {part:?}"), || self.text(selector).contains(part));
    }

    /// Waits for an element, then clicks it or types into it.
    fn act(&self, selector: &str, action: &str, body: Value) {
        eventually(selector, || {
            self.evaluate(&format!("!!document.querySelector({})", json!(selector))) == true
        });
        let found = self.post("/element", json!({"using": "css selector", "value": selector}));
        self.post(
            &format!(
                "/element/{}/{action}",
                found.as_object().unwrap().values().next().unwrap().as_str().unwrap()
            ),
            body,
        );
    }

    fn assert_loaded_nothing_from_elsewhere(&self) {
        let foreign = "performance.getEntriesByType('resource').map(e => e.name).filter(url => !url.startsWith(location.origin))";
        assert_eq!(self.evaluate(foreign), json!([]));
    }

    /// Saves a PNG in `target/tmp`.
    fn screenshot(&self, name: &str) {
        let picture = try_get(&format!("{}/screenshot", self.session)).unwrap().ok();
        let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR"));
        std::fs::write(folder.join("screenshot.txt"), picture["value"].as_str().unwrap()).unwrap();
        succeeds(
            Command::new("openssl")
                .args(["base64", "-d", "-A", "-in", "screenshot.txt", "-out", name])
                .current_dir(folder),
        );
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = try_send("DELETE", &self.session, &[], "");
    }
}

#[test]
fn the_status_page_tells_the_story_of_an_outage() {
    let mut world = World::kitchens();
    let app = world.serve(&[]);
    let browser = Browser::open(&app.admin_url("/"));
    let bars = |kind: &str| {
        let count = format!(
            "[...document.querySelectorAll('#chart [style*={kind}]')].filter(bar => bar.offsetHeight > 2).length"
        );
        browser.evaluate(&count).as_u64().unwrap()
    };
    let browse =
        |_| throughout(1, || drop(app.get(&format!("/v1/kitchens/{}/menu", fastrand::u8(1..9))).ok()));
    under_load(2, browse, || {
        browser.await_text("#summary", "Serving normally");
        browser.await_text("#routes", "menu_items: rows where kitchen_id = :id");
        eventually("hits are drawn", || bars("hit") >= 6);

        world.redis.kill();
        browser.await_text("#summary", "Customers are still served");
        browser.await_text("#shards", "open\tconnect refused");
        eventually("bypasses are drawn", || bars("bypass") >= 4);
        browser.screenshot("status-page.png");

        world.redis.start_again().unwrap();
        browser.await_text("#summary", "Serving normally");
    });
    assert_has(&browser.text("#routes"), "%");
    browser.assert_loaded_nothing_from_elsewhere();
    drop(app);
    browser.await_text("#summary", "does not answer");
}

#[test]
fn the_api_page_really_sends_a_request() {
    let world = World::kitchens();
    let app = world.serve(&[]);
    let browser = Browser::open(&app.admin_url("/docs"));
    let menu = "[id$=get_v1_kitchens_id_menu]";
    browser.act(&format!("{menu} .opblock-summary-control"), "click", json!({}));
    browser.act(&format!("{menu} input[placeholder=id]"), "value", json!({"text": "7"}));
    eventually("the menu is shown", || {
        browser.act(&format!("{menu} .execute"), "click", json!({}));
        browser.text(".live-responses-table").contains("Tonkotsu ramen")
    });
    browser.assert_loaded_nothing_from_elsewhere();
}
