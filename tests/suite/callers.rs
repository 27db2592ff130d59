use crate::support::*;

const MINE: &str = "-- GET /mine\n-- @cache on\n-- @max-age 5
    select id, v from items where grp = :auth.sub order by id";
const SHARED: &str = "-- GET /shared\n-- @cache on\nselect count(*) from items";

#[test]
fn callers_who_share_a_url_never_cross_over() {
    let mut world = World::new(ITEMS, &[MINE, SHARED]);
    let app = world.serve(&[]);
    let check = |cache: &str| {
        let [one, two] = ["1", "2"].map(|sub| app.call(sub, "GET", "/mine", ""));
        assert_eq!((one.ok()[0]["id"].clone(), two.ok()[0]["id"].clone()), (json!(1), json!(3)));
        assert_eq!(
            (one.cache(), two.cache(), one.header("cache-control")),
            (cache, cache, "private, max-age=5")
        );
        let with_etag = ("if-none-match", one.header("etag"));
        assert_eq!(app.get_with("/mine", &[("authorization", &token("1")), with_etag]).status, 304);
        assert_eq!(app.get_with("/mine", &[("authorization", &token("2")), with_etag]).ok(), two.ok());
        app.get_with("/mine", &[with_etag]).problem(401, "missing_token");
    };
    check("MISS");
    check("HIT");
    assert_eq!(
        ["1", "1", "2"].map(|sub| app.call(sub, "GET", "/shared", "").cache().to_owned()),
        ["MISS", "HIT", "MISS"]
    );
    world.redis.kill();
    app.await_breaker("open");
    check("BYPASS");
}

#[test]
fn a_token_may_be_from_a_little_in_the_future_but_not_expired() {
    let world = World::new(ITEMS, &[MINE]);
    let app = world.serve(&[]);
    let get = |token: &str| app.get_with("/mine", &[("authorization", token)]);
    let now = unix_time();
    assert_eq!(get(&sign(json!({"sub": "1", "iat": now + 5, "nbf": now + 5, "exp": now + 99}))).status, 200);

    let brief = sign(json!({"sub": "1", "exp": now + 3}));
    assert_eq!(get(&brief).cache(), "HIT");
    eventually("it has expired", || unix_time() > now + 3);
    assert_has(&get(&brief).problem(401, "invalid_token"), "expired");

    let unsigned = "Bearer eyJhbGciOiJub25lIn0.eyJzdWIiOiIxIiwiZXhwIjo5OTk5OTk5OTk5fQ.";
    let other_key =
        succeeds(larder(&["token", "--sub", "1"]).env("LARDER_JWT_SECRET", SECRET.to_uppercase()));
    for bad in [
        &sign(json!({"sub": "1"})),
        &sign(json!({"sub": "1", "nbf": now + 900, "exp": now + 999})),
        &sign(json!({"sub": "1", "aud": "another-service", "exp": now + 999})),
        &format!("Bearer {}", other_key.trim()),
        unsigned,
        "Bearer nonsense",
    ] {
        let reply = get(bad);
        reply.problem(401, "invalid_token");
        assert_has(reply.header("www-authenticate"), "Bearer");
    }
    get(&sign(json!({"exp": now + 99}))).problem(403, "invalid_claim");
}

#[test]
fn require_takes_array_nested_and_scope_claims() {
    let routes = [
        "-- GET /staff\n-- @require role = staff\n-- @cache on\nselect 1 as n",
        "-- GET /nested\n-- @require realm.roles = staff\n-- @require verified = true\nselect :auth.realm.roles::text[] as roles",
        "-- GET /url\n-- @require https://shop.example/roles = staff\n-- @require scope = read\nselect 1 as n",
    ];
    let world = World::new("", &routes);
    let app = world.serve(&[]);
    let get = |path: &str, claims: &[&str]| {
        let mut command = larder(&["token", "--sub", "1"]);
        let token = succeeds(command.args(claims.iter().flat_map(|claim| ["--claim", claim])));
        app.get_with(path, &[("authorization", &format!("bearer {}", token.trim()))])
    };
    assert_eq!(get("/staff", &["role=staff"]).status, 200);
    assert_eq!(get("/staff", &[r#"role=["cook","staff"]"#]).status, 200);
    for claims in [&["role=staffer"][..], &["role=ex staff"], &[r#"role={"staff":true}"#], &[]] {
        get("/staff", claims).problem(403, "forbidden");
    }
    let realm = r#"realm={"roles":["a","staff"]}"#;
    assert_eq!(get("/nested", &[realm, "verified=true"]).ok(), json!([{"roles": ["a", "staff"]}]));
    get("/nested", &[realm, "verified=false"]).problem(403, "forbidden");
    assert_eq!(get("/url", &[r#"https://shop.example/roles=["staff"]"#, "scope=write read"]).status, 200);
}

#[test]
fn a_shared_cache_in_front_never_stores_a_private_answer() {
    let world = World::new(ITEMS, &[MINE, SHARED, &BY_GROUP.replace("@public", "@public\n-- @max-age 30")]);
    let app = world.serve(&[]);
    let nginx = Tool::nginx(&format!(
        "proxy_cache_path {{folder}}/cache keys_zone=all:1m; server {{ listen 127.0.0.1:{{port}}; location / {{
           proxy_pass {}; proxy_cache all; proxy_cache_valid any 1m; add_header X-Nginx $upstream_cache_status always; }} }}",
        app.url("")
    ));
    let get = |path: &str, headers: &[(&str, &str)]| try_send("GET", &nginx.url(path), headers, "").unwrap();
    eventually("nginx caches a public answer", || get("/groups/1", &[]).header("x-nginx") == "HIT");
    let authorization = token("1");
    for path in ["/mine", "/shared", "/mine", "/shared"] {
        let (mine, anonymous) = (get(path, &[("authorization", &authorization)]), get(path, &[]));
        assert_eq!(
            [(mine.status, mine.header("x-nginx")), (anonymous.status, anonymous.header("x-nginx"))],
            [(200, "MISS"), (401, "MISS")]
        );
    }
}
