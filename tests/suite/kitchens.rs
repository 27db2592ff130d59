use crate::support::*;

fn order(request_id: &str, items: Value) -> String {
    json!({"request_id": request_id, "kitchen_id": 7, "items": items}).to_string()
}

#[test]
fn kitchens_are_paged_by_key_with_a_capped_limit() {
    let world = World::kitchens();
    world.db.run("insert into kitchens (owner_id, name, cuisine, district) select 2, 'K' || n, '', '' from generate_series(1, 200) n");
    let app = world.serve(&[]);
    let ids = |query: &str| -> Vec<i64> {
        app.get(&format!("/v1/kitchens{query}"))
            .ok()
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row["id"].as_i64().unwrap())
            .collect()
    };
    assert_eq!(ids("").len(), 20);
    assert_eq!(ids("?after=5&limit=3"), [6, 7, 8]);
    assert_eq!(ids("?limit=5000").len(), 100);
    assert_eq!(app.get("/v1/kitchens?limit=3&utm_source=mail&after=5").cache(), "HIT");
}

#[test]
fn only_the_owner_changes_a_menu_and_sees_it_at_once() {
    let world = World::kitchens();
    let app = world.serve(&[]);
    let item = "/v1/kitchens/7/menu/71";
    app.call("2", "PATCH", item, r#"{"price_cents": 1}"#).problem(403, "raised");
    app.call("1", "PATCH", "/v1/kitchens/7/menu/11", r#"{"price_cents": 1}"#).problem(404, "not_found");
    app.send("PATCH", item, &[], r#"{"price_cents": 1}"#).problem(401, "missing_token");
    assert_eq!(world.db.number("select count(*) from menu_items where price_cents = 1"), 0);

    app.warm("/v1/kitchens/1/menu");
    for price in 1000..1050 {
        app.warm(MENU);
        let changed = app.call("1", "PATCH", item, &json!({"price_cents": price}).to_string());
        assert_eq!(
            (changed.ok()["available"].clone(), changed.header("cache-control")),
            (json!(true), "no-store")
        );
        assert_eq!(app.get(MENU).ok()["items"][0]["price_cents"], price);
    }
    assert_eq!(app.get("/v1/kitchens/1/menu").cache(), "HIT");
}

#[test]
fn an_order_takes_its_prices_from_the_database() {
    let world = World::kitchens();
    let app = world.serve(&[]);
    let items = json!([{"item_id": 71, "quantity": 2, "price_cents": 1}, {"item_id": 75, "quantity": 1}, {"item_id": 71, "quantity": 1}]);
    let placed = app.call("3", "POST", "/v1/orders", &order("a", items));
    assert_eq!((placed.status, placed.json()["total_cents"].clone()), (201, json!(3 * 1400 + 450)));

    world.db.run("update menu_items set price_cents = 9999, available = false");
    assert_eq!(app.call("3", "GET", "/v1/me/orders", "").ok(), json!([placed.json()]));
    assert_eq!(
        app.call("3", "POST", "/v1/orders", &order("a", json!([{"item_id": 72, "quantity": 1}]))).ok(),
        placed.json()
    );
}

#[test]
fn concurrent_and_repeated_orders_lose_and_duplicate_nothing() {
    let world = World::kitchens();
    let app = world.serve(&[]);
    let items = json!([{"item_id": 71, "quantity": 1}, {"item_id": 72, "quantity": 2}]);
    let seen = together(12, |_| {
        let place = |number: i32| {
            app.call("4", "POST", "/v1/orders", &order(&format!("r{number}"), items.clone())).ok()
        };
        (0..20).map(place).collect::<Vec<_>>()
    });
    assert!(seen.iter().all(|orders| *orders == seen[0]));
    assert_eq!(
        world.db.run("select count(*) || ' ' || sum(total_cents) from receipts where customer_id = 4"),
        "20 80000"
    );
}

#[test]
fn bad_input_names_its_cause_and_writes_nothing() {
    let world = World::kitchens();
    let app = world.serve(&[]);
    let state = "select (select count(*) from orders) || ' ' || (select count(*) from order_lines) || ' ' || (select sum(price_cents) from menu_items)";
    let before = world.db.run(state);
    let good = json!({"item_id": 71, "quantity": 1});
    let (orders, item) = ("/v1/orders", "/v1/kitchens/7/menu/71");
    for (method, path, body, status, code, cause) in [
        (
            "POST",
            orders,
            order("a", json!([good, {"item_id": 76, "quantity": 1}])),
            409,
            "raised",
            "76 is not available",
        ),
        (
            "POST",
            orders,
            order("a", json!([good, {"item_id": 11, "quantity": 1}])),
            422,
            "raised",
            "11 is not on the menu",
        ),
        ("POST", orders, order("a", json!([{"item_id": 71, "quantity": 0}])), 422, "raised", "quantity"),
        ("POST", orders, order("a", json!([{"item_id": 71, "quantity": 1.5}])), 422, "raised", "quantity"),
        ("POST", orders, order("a", json!([7])), 422, "raised", "item_id"),
        ("POST", orders, order("a", json!([])), 422, "raised", "items"),
        ("POST", orders, order("a", Value::Null), 422, "raised", "items"),
        ("POST", orders, order("a\0", json!([good])), 400, "invalid_parameter", "`request_id`"),
        (
            "POST",
            orders,
            r#"{"kitchen_id": 7, "items": []}"#.into(),
            400,
            "missing_parameter",
            "`request_id`",
        ),
        ("POST", orders, "{\"kitchen_id\": 7,\n oops}".into(), 400, "invalid_json", "line 2"),
        ("POST", orders, "[]".into(), 400, "invalid_json", "object"),
        ("PATCH", item, r#"{"price_cents": -5}"#.into(), 422, "raised", "price_cents"),
        ("PATCH", item, r#"{"price_cents": 12.5}"#.into(), 400, "invalid_parameter", "`price_cents`"),
        (
            "PATCH",
            item,
            r#"{"price_cents": 99999999999}"#.into(),
            400,
            "invalid_parameter",
            "`price_cents` is out of range",
        ),
        ("PATCH", item, r#"{"available": {}}"#.into(), 400, "invalid_parameter", "`available`"),
        ("PATCH", item, r#"{"price": 5}"#.into(), 422, "raised", "price_cents"),
        ("GET", "/v1/kitchens/7;drop/menu", String::new(), 400, "invalid_parameter", "`id`"),
        ("GET", "/v1/kitchens/%FF/menu", String::new(), 400, "invalid_parameter", "`id` is not UTF-8"),
        ("GET", "/v1/kitchens?limit=-1", String::new(), 422, "check_failed", "`limit`"),
        ("GET", "/v1/kitchens?limit=1&limit=2", String::new(), 400, "invalid_parameter", "more than once"),
        ("GET", "/v1/kitchens/404/menu", String::new(), 404, "not_found", "no such"),
        ("GET", "/v2", String::new(), 404, "no_route", "path"),
        ("DELETE", MENU, String::new(), 405, "method_not_allowed", "GET, HEAD"),
    ] {
        let reply = app.call("1", method, path, &body);
        assert_has(&reply.problem(status, code), cause);
        app.await_log(reply.json()["request_id"].as_str().unwrap());
    }
    assert_eq!(app.send("DELETE", MENU, &[], "").header("allow"), "GET, HEAD, OPTIONS");
    app.call("999", "POST", orders, &order("a", json!([good]))).problem(403, "raised");
    app.call("not-a-number", "GET", "/v1/me/orders", "").problem(403, "invalid_claim");
    assert_eq!(world.db.run(state), before);
}

#[test]
fn orders_are_the_callers_own_and_never_in_redis() {
    let world = World::kitchens();
    let app = world.serve(&[]);
    app.get("/v1/me/orders").problem(401, "missing_token");
    let mine = app.call("1", "GET", "/v1/me/orders?auth.sub=2&sub=2", "");
    assert_eq!((mine.header("cache-control"), mine.cache()), ("private, no-store", ""));
    assert_eq!(mine.ok().as_array().unwrap().iter().map(|order| &order["id"]).collect::<Vec<_>>(), [2, 1]);
    assert_eq!(app.call("2", "GET", "/v1/me/orders/3", "").ok()["request_id"], "sample-3");
    app.call("1", "GET", "/v1/me/orders/3", "").problem(404, "not_found");
    assert_eq!(redis_entries(world.redis.port()), [""; 0]);
}
