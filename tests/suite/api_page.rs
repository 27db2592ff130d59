//! `/docs`, in a real browser.

use crate::support::*;

#[test]
fn it_waits_for_postgres_and_shows_the_servers_own_answers() {
    let mut world = World::kitchens();
    world.postgres.stop();
    let app = App::start(world.command(&["serve"], &[]));
    let browser = Browser::open(&app.admin_url("/docs"));
    browser.await_text("#message", "Postgres cannot be reached");
    world.postgres.start_again().unwrap();

    let menu = "[id$=get_v1_kitchens_id_menu]";
    browser.act(&format!("{menu} .opblock-summary-control"), "click", json!({}));
    browser.act(&format!("{menu} input[placeholder=id]"), "value", json!({"text": "7"}));
    let shows = |part: &str| {
        eventually(part, || {
            browser.act(&format!("{menu} .execute"), "click", json!({}));
            browser.text(".live-responses-table").contains(part)
        })
    };
    shows("x-cache: HIT");
    assert_has(&browser.text(".curl"), &app.url(MENU));
    assert_has(&browser.text(".live-responses-table"), "x-route-cache-control: public,max-age=30");
    app.call("1", "PATCH", &format!("{MENU}/71"), r#"{"price_cents": 4321}"#).ok();
    browser.act(&format!("{menu} .execute"), "click", json!({}));
    browser.await_text(".live-responses-table", "4321");
    assert_eq!(app.admin(&format!("/try{MENU}")).header("cache-control"), "no-store");
    ["not_found", "X-Cache", "price_cents"].into_iter().for_each(|it| {
        browser.await_text(&format!("{menu} .responses-table:not(.live-responses-table)"), it)
    });
    browser.screenshot("api-page.png");
    browser.assert_loaded_nothing_from_elsewhere();
}
