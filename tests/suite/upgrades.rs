//! What earlier releases stored still opens, and a schema of another version is never misread.

use std::process::Command;

use crate::support::*;

/// What `larder install --print` of version 1 gives for `BY_GROUP` and a route that reads `notes`.
const VERSION_1: &str = include_str!("version_1/install.sql");
const NOTES: &str = "create table notes (n int);";
const GROUP_2: &str = "select id, v from items where grp = 2";
const OBJECTS: &str = "select string_agg(name, ' ' order by name) from (
    select relname::text from pg_class where relnamespace = 'larder'::regnamespace
    union all select proname::text from pg_proc where pronamespace = 'larder'::regnamespace) objects (name)";

fn at_version_1() -> World {
    let world = World::uninstalled(&format!("{ITEMS}{NOTES}"), &[BY_GROUP]);
    world.psql(VERSION_1);
    world
}

#[test]
fn install_and_its_script_migrate_version_1_while_others_write() {
    for is_printed in [false, true] {
        let world = at_version_1();
        let app = world.serve(&[]);
        assert_eq!(app.get("/groups/2").cache(), "BYPASS");
        app.await_log("has version 1, and this release uses 2; run `larder install`");

        let writer = world.connect();
        let write =
            |_| drop(writer.run("update items set v = v + 1 where id = 1; insert into notes values (1)"));
        under_load(1, write, || match is_printed {
            true => {
                let script = succeeds(&mut world.command(&["install", "--print"], &[]));
                eventually("the script gets its locks", || world.db.try_run(&script).is_ok());
            }
            false => drop(world.install()),
        });
        world.assert_follows(&app, "/groups/2", GROUP_2, "update items set v = 1");
        assert!(
            !world.db.run(OBJECTS).split(' ').any(|name| ["larder_log", "poll", "changed"].contains(&name))
        );

        // Another deployment's table stays watched, though these routes do not read it.
        world.write_route("01.sql", "-- GET /notes\n-- @public\ntable notes");
        succeeds(&mut world.command(&["check", "--strict"], &[]));
    }
}

#[test]
fn a_program_of_version_1_can_still_run_its_install_and_uninstall_removes_both() {
    let world = at_version_1();
    world.install();
    let app = world.serve(&[]);
    world.psql(VERSION_1);
    world.assert_follows(&app, "/groups/2", GROUP_2, "update items set v = 1");
    assert_eq!(world.db.number("select count(*) from larder.larder_log"), 3);
    for world in [world, at_version_1()] {
        succeeds(&mut world.command(&["uninstall"], &[]));
        assert_eq!(world.db.run("update items set v = 2; select to_regnamespace('larder')"), "");
    }
}

#[test]
fn a_newer_schema_is_neither_read_nor_replaced() {
    let world = World::items();
    let app = world.serve(&[]);
    app.warm("/groups/2");
    world.db.run("create or replace function larder.schema_version() returns int language sql immutable as 'select 99'");
    pass_the_bound();
    assert_eq!(app.get("/groups/2").cache(), "BYPASS");
    app.await_log("has version 99, and this release uses 2; run a newer release");
    assert_has(&fails(&mut world.command(&["install"], &[])), "newer than this release");
}

#[test]
fn install_replaces_a_trigger_function_that_is_not_its_own() {
    let world = World::items();
    let app = world.serve(&[]);
    app.warm("/groups/2");
    let function = world.db.run("select tgfoid::regproc from pg_trigger where tgrelid = 'items'::regclass");
    world.db.run(&format!(
        "create or replace function {function}() returns trigger language plpgsql as 'begin return null; end';
         update items set v = 1"
    ));
    pass_the_bound();
    assert_eq!(app.get("/groups/2").ok()[0]["v"], 1);
    app.await_log("run `larder install`");
    world.install();
    world.assert_follows(&app, "/groups/2", GROUP_2, "update items set v = 2");
}

#[test]
fn a_dev_folder_of_version_1_opens_with_its_data() {
    let project = tempfile::tempdir().unwrap();
    std::fs::create_dir(project.path().join("routes")).unwrap();
    std::fs::write(project.path().join("routes/groups.sql"), BY_GROUP).unwrap();
    std::fs::write(project.path().join("schema.sql"), ITEMS).unwrap();
    let postgres = Postgres::start(&project.path().join(".larder/postgres"), &[]).unwrap();
    Db::connect(&postgres.url()).run(&format!(
        "{ITEMS}{NOTES}{VERSION_1} update items set v = 5; comment on database postgres is 'schema.sql {}'",
        blake3::hash(ITEMS.as_bytes())
    ));
    drop(postgres);
    let app = App::start(larder(&["dev", project.path().to_str().unwrap()])).ready();
    assert_eq!(app.warm("/groups/2").ok(), json!([{"id": 3, "v": 5}]));
}

#[test]
fn a_data_only_restore_starts_a_new_epoch_whatever_it_does_to_the_lease() {
    let world = World::items();
    let app = world.serve(&[]);
    let mut pg_dump = Command::new(Postgres::program("pg_dump").unwrap());
    let dump = succeeds(pg_dump.args(["--data-only", "-n", "larder", &world.postgres.url()]));
    let lease = |value: &str| format!("select setval('larder.larder_logs_until', {value});");
    let write = "update items set v = v + 1;";
    for change in [
        format!("{} {write}", lease("1")),
        format!("{} {write} select larder.renew_lease()", lease("1")),
        format!("alter sequence larder.larder_logs_until restart; {write}"),
        format!("{} {write} delete from larder.larder_epoch; {dump}", lease("1")),
        format!("{dump} update public.items set v = v + 1"),
    ] {
        app.warm("/groups/2");
        app.process.signal(Signal::SIGSTOP);
        pass_the_bound();
        world.psql(&change);
        app.process.signal(Signal::SIGCONT);
        assert_eq!(app.get("/groups/2").ok(), world.db.rows(GROUP_2), "{change}");
        world.assert_follows(&app, "/groups/2", GROUP_2, write);
    }
}

#[test]
fn an_upgrade_by_a_superuser_leaves_the_schema_to_the_role_that_installed_it() {
    let schema = format!(
        "create role own login password 'secret'; grant create on database postgres to own;
        grant create on schema public to own; set role own; {ITEMS}{NOTES} reset role"
    );
    let world = World::uninstalled(&schema, &[BY_GROUP]);
    world.psql(&format!("set role own;\n{VERSION_1}"));
    world.install();
    succeeds(&mut world.command(&["install"], &[("DATABASE_URL", &world.url_as("own"))]));
}
