//! Headless Chromium, through WebDriver.

use std::process::Command;

use super::*;

pub struct Browser {
    session: String,
    _driver: Tool,
}

impl Browser {
    pub fn open(url: &str) -> Self {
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
            "--window-size=1100,1040",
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

    pub fn post(&self, path: &str, body: Value) -> Value {
        try_send("POST", &format!("{}{path}", self.session), &[], &body.to_string()).unwrap().ok()["value"]
            .take()
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    pub fn text(&self, selector: &str) -> String {
        self.evaluate(&format!("document.querySelector({})?.innerText ?? ''", json!(selector)))
            .as_str()
            .unwrap()
            .to_owned()
    }

    pub fn await_text(&self, selector: &str, part: &str) {
        eventually(&format!("{selector} shows {part:?}"), || self.text(selector).contains(part));
    }

    /// Waits for an element, then clicks it or types into it.
    pub fn act(&self, selector: &str, action: &str, body: Value) {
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

    pub fn assert_loaded_nothing_from_elsewhere(&self) {
        let foreign = "performance.getEntriesByType('resource').map(e => e.name).filter(url => !url.startsWith(location.origin))";
        assert_eq!(self.evaluate(foreign), json!([]));
    }

    /// Sends a command of Chromium's own protocol.
    pub fn devtools(&self, command: &str, parameters: Value) {
        self.post("/goog/cdp/execute", json!({"cmd": command, "params": parameters}));
    }

    /// Saves a PNG in `target/tmp`.
    pub fn screenshot(&self, name: &str) {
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
