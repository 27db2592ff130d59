//! Imitations of hosts, extensions and poolers that cannot be run here.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

#[test]
fn a_server_with_no_wal_position_works_as_aurora_must() {
    let world = World::items();
    world.db.run("alter function pg_current_wal_lsn rename to unsupported");
    world.serve(&[]).warm("/groups/1");
}

#[test]
fn tables_of_citus_and_timescaledb_are_not_cached_and_say_why() {
    let schema = format!(
        "{ITEMS} create table sharded (); create table readings ();
        set allow_system_table_mods = on; create table pg_catalog.pg_dist_partition (logicalrelid regclass);
        insert into pg_dist_partition values ('sharded');
        create schema _timescaledb_catalog create table hypertable (schema_name name, table_name name);
        insert into _timescaledb_catalog.hypertable values ('public', 'readings')"
    );
    let count = |table: &str| format!("-- GET /{table}\n-- @public\nselect count(*) from {table}");
    let report = World::new(&schema, &[&count("items"), &count("sharded"), &count("readings")]).check();
    for line in [
        "/items  (public)\n    cached",
        "not cached: sharded is distributed by Citus",
        "not cached: readings is a TimescaleDB hypertable",
    ] {
        assert_has(&report, line);
    }
}

#[test]
fn a_pooler_is_sent_nothing_that_pgdog_or_supavisor_refuses() {
    let schema = format!(
        "{ITEMS} create type mood as enum ('ok');
        create function bump() returns void language sql as 'update items set v = v + 1'"
    );
    let routes =
        [BY_GROUP, "-- POST /groups/{grp}\n-- @public\nselect bump()::text, :grp::int as grp, 'ok'::mood"];
    let world = World::new(&schema, &routes);
    let bouncer = Tool::pgbouncer(&world.postgres, "", "");
    let proxy = Proxy::to(bouncer.port);
    let app = world.serve(&[("DATABASE_URL", &world.url_at(proxy.port))]);
    let etag = app.warm("/groups/1").header("etag").to_owned();
    app.send("POST", "/groups/1", &[("if-match", &etag)], "").ok();
    eventually("it has pruned", || app.metric("larder_change_log_bytes") > 0.0);
    let sent = proxy.take_requests();
    let outside_blocks: String = sent.split("$$").step_by(2).collect();
    assert_has(&outside_blocks, "begin isolation level serializable");
    for refused in
        ["set local", "set session", "; reset", "deallocate", "; prepare", "; execute larder", "; explain"]
    {
        assert!(!outside_blocks.contains(refused), "{refused}");
    }
}

#[test]
fn the_password_file_is_read_as_psql_reads_it() {
    let world = World::items();
    let (port, password) = (world.postgres.port(), world.postgres.password());
    let file = world.path(".pgpass");
    fs::write(
        &file,
        format!("# Ours\r\n127.0.0.1:1:*:*:wrong\r\n127.0.0.1:{port}:*:postgres:{password}\r\n"),
    )
    .unwrap();
    let url = format!("postgres://postgres@127.0.0.1:{port}/postgres");
    for setting in [("HOME", world.folder.path()), ("PGPASSFILE", &file)] {
        let mut check =
            world.command(&["check"], &[("DATABASE_URL", &url), (setting.0, setting.1.to_str().unwrap())]);
        fs::set_permissions(&file, Permissions::from_mode(0o600)).unwrap();
        succeeds(&mut check);
        fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
        assert_has(&fails(&mut check), "chmod 600");
    }
}
