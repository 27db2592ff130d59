use crate::support::*;

#[test]
fn tls_with_a_private_authority_is_verified() {
    let (world, certificates) = (World::items(), Certificates::new());
    let files = format!(
        "tls-cert-file {}\ntls-key-file {}",
        certificates.path("server.crt"),
        certificates.path("server.key")
    );
    let redis =
        Redis::start(&world.path("tls"), &["port 0", "tls-port {port}", "tls-auth-clients no", &files])
            .unwrap();
    let serve = |host: &str, authority: &str| {
        let url = format!("rediss://{host}:{}", redis.port());
        world.serve(&[
            ("REDIS_URL", &url),
            ("LARDER_REDIS_CA_FILE", &certificates.path(authority)),
            ("LARDER_MEMORY_MB", "0"),
        ])
    };
    serve("localhost", "ca.crt").warm("/groups/1");
    for refused in [serve("localhost", "other.crt"), serve("127.0.0.1", "ca.crt")] {
        refused.await_log("certificate");
        assert_eq!(refused.get("/groups/1").cache(), "BYPASS");
    }
}

#[test]
fn an_acl_user_with_the_documented_rights_an_odd_password_and_a_database_number_works() {
    let world = World::items();
    let user = "user app on >p@ss/w:r#d?%+ ~larder:* +get +set +select +ping +unwatch";
    let redis = Redis::start(&world.path("acl"), &[user, "requirepass admin"]).unwrap();
    let serve = |password: &str| {
        world.serve(&[
            ("REDIS_URL", &format!("redis://app:{password}@127.0.0.1:{}/5", redis.port())),
            ("LARDER_MEMORY_MB", "0"),
        ])
    };
    for password in ["p%40ss%2Fw%3Ar%23d%3F%25%2B", "p@ss/w:r#d?%+"] {
        let app = serve(password);
        app.warm("/groups/1");
        assert_eq!(app.metric("larder_cache_errors_total kind=auth"), 0.0);
    }
    assert_has(&redis_command(redis.port(), "-a admin --no-auth-warning -n 5 keys larder:2:*"), "larder:2:");
    let wrong = serve("wrong");
    assert_eq!(wrong.get("/groups/1").cache(), "BYPASS");
    assert!(wrong.metric("larder_cache_errors_total op=connect kind=auth") > 0.0);
}
