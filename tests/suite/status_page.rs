//! The status page, in a real browser.

use std::process::Command;

use crate::support::*;

/// The lowest contrast of any text with what is behind it, by WCAG's formula.
const CONTRAST: &str = "(() => {
    const pixel = Object.assign(document.createElement('canvas').getContext('2d'));
    const light = (colour) => {
        pixel.fillStyle = colour; pixel.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...pixel.getImageData(0, 0, 1, 1).data].map(it => it / 255).map(it => it <= 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (it) => (colour => colour.startsWith('rgba(0, 0, 0, 0') ? behind(it.parentElement) : colour)(getComputedStyle(it).backgroundColor);
    const texts = [...document.body.querySelectorAll('*')].filter(it => it.offsetHeight && it.firstChild?.nodeType === 3);
    return Math.min(...texts.map(it => light(getComputedStyle(it).color) / light(behind(it))).map(it => Math.max(it, 1 / it)));
})()";

fn drawn(browser: &Browser, kind: &str) -> f64 {
    let widths = format!("[...document.querySelectorAll('#chart .{kind}')].map(it => it.getBBox().width)");
    browser.evaluate(&format!("{widths}.at(-1) ?? 0")).as_f64().unwrap()
}

#[test]
fn it_tells_of_an_outage_that_began_before_it_was_opened() {
    let mut world = World::kitchens();
    let app = world.serve(&[]);
    let samples = || app.admin("/status.json").json()["history"].as_array().unwrap().len();
    let browse =
        |_| throughout(1, || drop(app.get(&format!("/v1/kitchens/{}/menu", fastrand::u8(1..9))).ok()));
    let browser = under_load(2, browse, || {
        eventually("there is a past", || samples() > 5);
        app.call("1", "PATCH", &format!("{MENU}/71"), r#"{"price_cents": 1}"#).ok();
        eventually("there is more", || samples() > 8);
        let before = unix_time() as f64;
        world.redis.kill();
        app.await_breaker("open");
        let (after, known) = (unix_time() as f64 + 1.0, samples());
        eventually("the outage has lasted", || samples() > known + 4);
        let since = app.admin("/status.json").json()["troubles"][0]["since"].as_f64().unwrap();
        assert!((before..after).contains(&since));

        let browser = Browser::open(&app.admin_url("/"));
        browser.await_text("#summary", "cannot be used");
        assert!(drawn(&browser, "hit") > 5.0 && drawn(&browser, "bypass") > 5.0);
        assert_has(&browser.text("#axis"), ":");
        ["Since", "connect refused", "Customers are still served"]
            .into_iter()
            .for_each(|it| browser.await_text("#troubles", it));
        let reasons =
            ["menu_items: rows where kitchen_id = :id", "menu_items 1", "not cached: it needs a token"];
        reasons.into_iter().for_each(|it| browser.await_text("#routes", it));
        browser.screenshot("status-page.png");
        browser
    });

    let mut locked = Command::new(find_program("redis-server").unwrap());
    locked.args([
        "--port",
        &world.redis.port().to_string(),
        "--bind",
        "127.0.0.1",
        "--requirepass",
        "new",
        "--save",
        "",
    ]);
    let _locked = Process::spawn(&mut locked, &world.path("locked.log"), Signal::SIGKILL).unwrap();
    browser.await_text("#troubles", "Make the login in REDIS_URL match");
    assert!(!browser.text("#troubles").contains("refused"));
    browser.await_text("#past", "connect refused");
    redis_command(world.redis.port(), "-a new config set requirepass ");
    browser.await_text("#summary", "Serving normally");
    browser.await_text("#shards", "none; the last was at");
    browser.assert_loaded_nothing_from_elsewhere();

    drop(app);
    browser.await_text("#summary", "does not answer");
    browser.await_text("#old", "All that follows is old");
    assert_has(&browser.text("#legend"), "HIT –");
    eventually("the gap is drawn", || {
        browser.evaluate("document.querySelectorAll('#chart .gap').length > 1") == true
    });
    let gap = drawn(&browser, "gap");
    eventually("it grows", || drawn(&browser, "gap") > gap + 2.0);
}

#[test]
fn it_shows_several_troubles_at_once_and_stays_readable() {
    let mut world = World::kitchens();
    let app = world.serve(&[]);
    let browser = Browser::open(&app.admin_url("/"));
    browser.await_text("#summary", "Serving normally");
    world.db.run("alter function place_order rename to renamed; alter table kitchens disable trigger all");
    world.redis.kill();
    browser.await_text("#troubles", "No request has failed yet");
    let order = r#"{"request_id": "a", "kitchen_id": 7, "items": []}"#;
    assert_eq!(app.call("1", "POST", "/v1/orders", order).status, 500);
    let troubles = ["Failing: POST /v1/orders", "cannot be used", "Not cached: GET /v1/kitchens"];
    troubles.into_iter().for_each(|it| browser.await_text("#summary", it));
    ["Failed requests: 1. The last got a 500", "function place_order(", "triggers on kitchens are disabled"]
        .into_iter()
        .for_each(|it| browser.await_text("#troubles", it));

    browser.evaluate("getSelection().selectAllChildren(document.querySelector('#troubles dl'))");
    let watch = "new MutationObserver(() => window.announced = true).observe(summary, {childList: true, characterData: true, subtree: true})";
    let selected = browser.evaluate(&format!("({watch}, getSelection().toString())"));
    for count in 1..=3 {
        app.get(MENU).ok();
        browser.await_text("#routes", &format!("{{id}}/menu\t{count}\t"));
    }
    assert_eq!(browser.evaluate("[getSelection().toString(), window.announced]"), json!([selected, null]));
    // A trouble that comes between others gets a card of its own, whatever is selected.
    browser
        .evaluate("getSelection().selectAllChildren(document.querySelector('#troubles section:last-child'))");
    world.write_route("bad.sql", "-- GET /bad\n-- @public\nselect nothing");
    assert!(!app.reload());
    browser.await_text("#troubles", "The route files were not reloaded");
    assert_eq!(browser.text("#troubles").matches("Not cached: GET").count(), 1);

    for scheme in ["dark", "light"] {
        browser.devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
        assert!(browser.evaluate(CONTRAST).as_f64().unwrap() >= 4.5, "{scheme}");
    }
    browser.screenshot("status-troubles.png");
    let phone = json!({"width": 390, "height": 1800, "deviceScaleFactor": 1, "mobile": false});
    browser.devtools("Emulation.setDeviceMetricsOverride", phone);
    browser.screenshot("status-narrow.png");
    assert!(browser.evaluate("document.documentElement.scrollWidth").as_u64().unwrap() <= 390);

    world.db.run("alter function renamed rename to place_order");
    eventually("the route works", || app.call("1", "POST", "/v1/orders", order).status == 422);
    app.call("1", "POST", "/v1/orders", &order.replace("[]", r#"[{"item_id": 71, "quantity": 1}]"#)).ok();
    eventually("it is no longer failing", || !browser.text("#summary").contains("Failing"));
}
