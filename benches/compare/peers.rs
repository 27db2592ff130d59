//! The other servers, each set up for the most that one core can give.

use std::env;

use crate::stage::menu_sql;
use crate::support::*;

/// One of the servers in `handlers.rs`.
pub fn handler(world: &World, kind: &str) -> Tool {
    let program = env::current_exe().unwrap();
    with_urls(&world.postgres, &world.redis, &[program.to_str().unwrap(), "handler", kind, "{port}"])
}

pub fn express(postgres: &Postgres, redis: &Redis) -> Tool {
    let (modules, server) =
        (repository("target/express/node_modules"), repository("benches/compare/express.js"));
    let modules = format!("NODE_PATH={}", modules.display());
    with_urls(
        postgres,
        redis,
        &["NODE_ENV=production", &modules, "node", server.to_str().unwrap(), "{port}", &menu_sql("$1")],
    )
}

/// A Node program that has the middleware, and the modules of the Express example.
pub fn app_with_middleware(world: &World, file: &str) -> Tool {
    let modules = format!("NODE_PATH={}", repository("examples/express/node_modules").display());
    let (key, file) = (format!("LARDER_UPSTREAM_KEY={UPSTREAM_KEY}"), repository(file));
    let command = ["NODE_ENV=production", "PORT={port}", &modules, &key, "node", file.to_str().unwrap()];
    with_urls(&world.postgres, &world.redis, &command)
}

fn with_urls(postgres: &Postgres, redis: &Redis, command: &[&str]) -> Tool {
    let urls = [format!("DATABASE_URL={}", postgres.url()), format!("REDIS_URL={}", redis.url())];
    Tool::start("env", &[], &[&[urls[0].as_str(), &urls[1]], command].concat())
}

/// Each size of body gets the settings that were fastest for it.
pub fn nginx(origin: &Tool, ttl: &str) -> Tool {
    Tool::nginx(&format!(
        "keepalive_requests 100000000; tcp_nodelay on; open_file_cache max=25000 inactive=10m; open_file_cache_valid 10m;
         proxy_cache_path {{folder}}/cache keys_zone=all:20m use_temp_path=off;
         upstream origin {{ server 127.0.0.1:{}; keepalive 64; keepalive_requests 100000000; }}
         proxy_http_version 1.1; proxy_set_header Connection ''; proxy_buffer_size 8k;
         proxy_cache all; proxy_cache_valid 200 {ttl}; proxy_cache_use_stale updating;
         server {{ listen 127.0.0.1:{{port}} backlog=4096;
           location / {{ proxy_pass http://origin; }}
           location = /sized/100000 {{ proxy_pass http://origin; sendfile on; }}
           location = /sized/5000000 {{ proxy_pass http://origin; output_buffers 2 128k; }} }}",
        origin.port
    ))
}

pub fn nginx_proxy(origin: &Tool) -> Tool {
    Tool::nginx(&format!(
        "keepalive_requests 100000000; tcp_nodelay on;
         upstream origin {{ server 127.0.0.1:{}; keepalive 64; keepalive_requests 100000000; }}
         proxy_http_version 1.1; proxy_set_header Connection ''; proxy_buffer_size 8k;
         proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
         server {{ listen 127.0.0.1:{{port}} backlog=4096; location / {{ proxy_pass http://origin; }} }}",
        origin.port
    ))
}

/// A DELETE purges the answers that came with any of the keys in its `xkey` header.
pub fn varnish(origin: &Tool, ttl: &str) -> Tool {
    let program = format!(
        r#"vcl 4.1; import xkey; backend origin {{ .host = "127.0.0.1"; .port = "{}"; }}
        sub vcl_recv {{ if (req.method == "DELETE") {{ return (synth(200, "" + xkey.purge(req.http.xkey))); }} }}
        sub vcl_deliver {{ unset resp.http.xkey; }}"#,
        origin.port
    );
    let ttl = format!("default_ttl={ttl}");
    // No grace, so that the TTL is the bound on staleness, as it is for nginx.
    let tuning = [
        &ttl,
        "default_grace=0",
        "thread_pools=1",
        "thread_pool_min=100",
        "vsl_mask=-ReqHeader,-RespHeader,-ReqUnset,-RespUnset,-VCL_call,-VCL_return,-Timestamp",
    ];
    let mut arguments = vec![
        "-F",
        "-j",
        "none",
        "-T",
        "none",
        "-n",
        "{folder}/state",
        "-a",
        "127.0.0.1:{port}",
        "-f",
        "{folder}/main.vcl",
        "-s",
        "malloc,256m",
    ];
    arguments.extend(tuning.iter().flat_map(|setting| ["-p", setting]));
    let varnish = Tool::start("varnishd", &[("main.vcl", &program)], &arguments);
    eventually("Varnish answers", || try_get(&varnish.url("/")).is_ok());
    varnish
}
