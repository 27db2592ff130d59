//! The RealWorld example.

use crate::support::*;

#[test]
fn two_people_sign_up_publish_and_read_with_and_without_redis() {
    let mut world = World::project("examples/conduit");
    succeeds(&mut world.command(&["check", "--strict"], &[]));
    let app = world.serve(&[]);
    let send = |token: &str, method: &str, path: &str, body: Value| {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        app.send(method, &format!("/api{path}"), &[("authorization", token)], &body)
    };
    let get = |token: &str, path: &str| send(token, "GET", path, Value::Null);
    let user = |name: &str, password: &str| json!({"user": {"username": name, "email": format!("{name}@example.com"), "password": password}});
    let [writer, reader] = ["writer", "reader"].map(|name| {
        assert_eq!(send("", "POST", "/users", user(name, "secret")).status, 201);
        format!(
            "Token {}",
            send("", "POST", "/users/login", user(name, "secret")).ok()["user"]["token"].as_str().unwrap()
        )
    });
    for (reply, status, errors) in [
        (
            send("", "POST", "/users", user("writer", "other")),
            409,
            json!({"username": ["has already been taken"]}),
        ),
        (send("", "POST", "/users/login", user("writer", "wrong")), 401, json!({"credentials": ["invalid"]})),
        (get("", "/user"), 401, json!({"token": ["is missing"]})),
        (get("", "/articles/none/comments"), 404, json!({"article": ["not found"]})),
        (send(&writer, "DELETE", "/articles/none", Value::Null), 404, json!({"article": ["not found"]})),
    ] {
        assert_eq!((reply.status, &reply.json()["errors"]), (status, &errors));
    }
    let own = [get(&reader, "/user"), get(&reader, "/user")];
    assert_eq!(
        (own[1].cache(), own[1].ok()["user"]["token"].as_str()),
        ("HIT", reader.strip_prefix("Token "))
    );

    let draft =
        json!({"article": {"title": "Hello, world", "description": "d", "body": "b", "tagList": ["z", "a"]}});
    let publish = || {
        format!(
            "/articles/{}",
            send(&writer, "POST", "/articles", draft.clone()).ok()["article"]["slug"].as_str().unwrap()
        )
    };
    let (first, second) = (publish(), publish());
    app.warm(&format!("/api{first}"));
    send(&reader, "POST", &format!("{second}/favorite"), Value::Null).ok();
    assert_eq!(get("", &first).cache(), "HIT");
    assert_eq!(send(&reader, "DELETE", &first, Value::Null).status, 403);

    world.redis.kill();
    send(&reader, "POST", &format!("{first}/favorite"), Value::Null).ok();
    send(&reader, "POST", "/profiles/writer/follow", Value::Null).ok();
    let seen = |token: &str| {
        let article = &get(token, &first).ok()["article"];
        json!([
            article["favorited"],
            article["favoritesCount"],
            article["author"]["following"],
            article["tagList"]
        ])
    };
    assert_eq!(
        [seen(&reader), seen("")],
        [json!([true, 1, true, ["a", "z"]]), json!([false, 1, false, ["a", "z"]])]
    );
    assert_eq!(send(&writer, "DELETE", &second, Value::Null).status, 204);
    assert_eq!(get(&reader, "/articles/feed").ok()["articlesCount"], 1);
}
