//! A change invalidates the answers that read that row and that column, and no others.

use crate::support::*;

const SHOP: &str = "
    create table artist (id int primary key, name text, views int default 0);
    create table album (id bigint primary key, artist_id smallint, title varchar(20));
    create table track (id int primary key, album_id int, name text, price numeric, views int default 0);
    create index on album (artist_id); create index on track (album_id);
    insert into artist values (1, 'one'), (2, 'two'); insert into album values (1, 1, 'a'), (2, 2, 'b');
    insert into track values (1, 1, 'x', 1), (2, 1, 'y', 1), (3, 2, 'z', 1);
    create view everything as
      select t.*, title, artist.name as artist from track t
      join album on album.id = t.album_id left join artist on artist.id = artist_id;
    create view recent as select * from track order by id desc limit 2;";

fn route(name: &str, sql: &str) -> String {
    format!("-- GET /{name}/{{id}}\n-- @public\n{sql}")
}

/// After each change, `path` must be right, and a miss exactly if the change says so.
#[track_caller]
fn assert_precise(world: &World, app: &App, (path, query): (&str, &str), changes: &[(&str, bool)]) {
    for &(change, invalidates) in changes {
        app.warm(path);
        world.connect().run(change);
        let reply = app.get_with(path, &[("cache-control", "no-cache")]);
        assert_eq!(
            (reply.ok(), reply.cache() != "HIT"),
            (world.db.rows(query), invalidates),
            "{query}\nafter {change}"
        );
    }
}

#[test]
fn joins_views_subqueries_and_sql_functions_need_no_declaration() {
    let functions = "
        create function tracks(album int) returns setof everything language sql stable
          as 'select * from everything where album_id = album';
        create function artist_of(id bigint) returns text language sql stable set search_path = public
          begin atomic select r.name from album a, artist r where a.id = artist_of.id and r.id = a.artist_id; end;";
    let statements = [
        "select name, artist from everything where album_id = :id order by 1",
        "select name, artist from tracks(:id) order by 1",
        "select name, artist_of(album_id) from track where album_id = :id order by 1",
        "with a as (select * from album) select t.name, (select name from artist where id = a.artist_id) as artist
         from a join track t on t.album_id = a.id where a.id in (select :id::int) order by 1",
    ];
    let routes: Vec<String> =
        statements.iter().enumerate().map(|(index, sql)| route(&index.to_string(), sql)).collect();
    let counters = route("views", "select views, price from track where id = :id");
    let world = World::new(
        &format!("{SHOP}{functions}"),
        &routes.iter().chain([&counters]).map(String::as_str).collect::<Vec<_>>(),
    );
    let app = world.serve(&[]);
    for (index, sql) in statements.iter().enumerate() {
        let changes = [
            ("update track set views = views + 1; update artist set views = views + 1", false),
            ("update track set name = name", false),
            ("update track set name = name || '!' where id = 3", false),
            ("update artist set name = name || '!' where id = 2", false),
            ("update artist set name = name || '!' where id = 1", true),
            ("update album set artist_id = 2 where id = 1", true),
            ("update artist set name = name || '!' where id = 1", false),
            ("update artist set name = name || '!' where id = 2", true),
            ("update track set album_id = 1 where id = 3", true),
            ("update track set album_id = 2 where id = 3; update album set artist_id = id", true),
            ("insert into track select n, 2 from generate_series(10, 4000) n", false),
            ("delete from track where id >= 10", false),
        ];
        assert_precise(&world, &app, (&format!("/{index}/1"), &sql.replace(":id", "1")), &changes);
    }
    for (labels, count) in
        [("cause=absent", 1.0), ("cause=changed table=artist", 2.0), ("cause=expired", 0.0)]
    {
        assert_eq!(
            app.metric(&format!("larder_cache_misses_total route=/0/{{id}} {labels}")),
            count,
            "{labels}"
        );
    }
}

#[test]
fn check_explains_each_table_and_what_would_narrow_it() {
    let schema =
        format!("{SHOP} create table play (track_id int, user_id int, at date); create index on play (at);");
    let cases = [
        (
            "select name, price from track where album_id = :id",
            "track: rows where album_id = :id; columns name, price\n",
        ),
        (
            "select artist from everything where album_id = :id",
            "artist: rows reached through album.artist_id; column name\n",
        ),
        (
            "select name from recent where album_id = :id",
            "track: any row, because of LIMIT in the view recent; columns album_id, id, name\n        \
             to narrow it: put the condition inside the view recent\n",
        ),
        (
            "select 1 from track where id = any(:id) or album_id = 7",
            "track: rows where id = any(:id) or album_id = 7\n",
        ),
        (
            "select 1 from track where :id::int is null or id = :id",
            "track: rows where id = :id, or any row if :id is null\n",
        ),
        (
            "select 1 from track where name = 'x' and id = :id + 1",
            "track: rows where id = :id + 1; column name\n",
        ),
        ("select 1 from track where id = :id or price > 3", "because only some arms of an OR narrow it"),
        (
            "select 1 from track t left join album a on a.id = album_id and t.id = :id",
            "track: any row, because an outer join",
        ),
        (
            "select name from play join track on id = track_id where user_id = :id",
            "track: rows reached through play.track_id",
        ),
        (
            "select name from play join track on id = track_id where user_id = :id and at > '2027-01-01'",
            "to narrow it: create index on play (user_id)",
        ),
        (
            "select id from track where album_id = :id order by price limit 1",
            "note: its LIMIT may choose among ties",
        ),
    ];
    let routes: Vec<String> =
        cases.iter().enumerate().map(|(index, (sql, _))| route(&index.to_string(), sql)).collect();
    let world = World::new(&schema, &routes.iter().map(String::as_str).collect::<Vec<_>>());
    world
        .check()
        .split("GET /")
        .skip(1)
        .zip(cases)
        .for_each(|(report, (_, expected))| assert_has(report, expected));
}

#[test]
fn a_wrong_watch_or_a_partial_reads_gives_no_stale_answer() {
    let schema = format!(
        "{SHOP} create schema other; create table other.track (id int, name text); insert into other.track values (1, 'o');
        create function listed(n int) returns text language plpgsql stable as $$ begin
          return (select string_agg(t.name || a.title, '' order by t.id) from track t, \"album\" a where t.album_id = n); end $$;
        create function elsewhere(n int) returns text language sql stable set search_path = other
          as 'select name from track where id = n';
        create function later(n int) returns text language plpgsql stable
          as 'begin if n > 1 then return (select min(s) from future); end if; return null; end';"
    );
    let routes = [
        route(
            "up_to",
            "-- @watch track.album_id = :id\nselect name from track where album_id <= :id order by id",
        ),
        route("listed", "-- @reads track\n-- @watch track.album_id = :id\nselect listed(:id)"),
        route("elsewhere", "select elsewhere(:id)"),
        route("later", "select later(:id)"),
    ];
    let world = World::new(&schema, &routes.each_ref().map(String::as_str));
    let app = world.serve(&[]);
    let rename = |id: u8| format!("update track set name = name || '!' where id = {id}");
    assert_precise(&world, &app, ("/up_to/2", "select name from track order by id"), &[(&rename(1), true)]);
    let changes = [(&*rename(1), true), (&rename(3), false), ("update album set title = 'c'", true)];
    assert_precise(&world, &app, ("/listed/1", "select listed(1)"), &changes);
    let replace = "create or replace function elsewhere(n int) returns text language sql stable as 'select name from track where id = n'";
    let changes = [
        (&*rename(1), false),
        ("update other.track set name = 'p'", true),
        (replace, true),
        (&rename(1), true),
    ];
    assert_precise(&world, &app, ("/elsewhere/1", "select elsewhere(1)"), &changes);

    app.warm("/later/1");
    world.db.run("create table future as select 'a' as s");
    app.await_log("future has no working trigger");
    world.install();
    assert_precise(&world, &app, ("/later/2", "select later(2)"), &[("update future set s = 'b'", true)]);
}

#[test]
fn policies_narrow_and_values_are_fetched_only_with_the_rights_to_see_them_all() {
    let schema = format!(
        "{SHOP} create role app login password 'secret'; create table owned (who name, album_id int);
        insert into owned values ('app', 1), ('other', 2); grant select on track, owned, everything to app;
        alter table track enable row level security;
        create policy own on track using (exists (select from owned o where o.album_id = track.album_id and who = current_user));"
    );
    let routes = [
        "-- GET /mine\n-- @public\nselect name from track order by id",
        &route("all", "select artist from everything where id = :id"),
    ];
    let world = World::uninstalled(&schema, &routes);
    let report = succeeds(&mut world.command(&["install", "--role", "app"], &[]));
    assert_has(&report, "track: rows reached through owned.album_id");
    assert_has(&report, "album: any row, because track is read past this role's row security");
    let app = world.serve(&[("DATABASE_URL", &world.url_as("app"))]);
    world.db.run("set role app");
    let changes = [
        ("update track set name = 'b' where id = 3; insert into owned values ('other', 1)", false),
        ("insert into owned values ('app', 2)", true),
        ("update track set name = 'c' where id = 3", true),
        ("delete from owned where album_id = 2", true),
    ];
    assert_precise(&world, &app, ("/mine", "select name from track order by id"), &changes);
    assert_precise(
        &world,
        &app,
        ("/all/3", "select artist from everything where id = 3"),
        &[("update artist set name = 'n' where id = 2", true)],
    );
}

#[test]
fn past_the_cap_on_a_join_or_a_batch_the_whole_table_counts() {
    let sql = "select max(r.name) from track t join artist r on r.id = t.views where album_id = :id";
    let world = World::new(SHOP, &[&route("wide", sql)]);
    let app = world.serve(&[]);
    let other_artist = "update artist set name = name || '!' where id = 2";
    let changes = [
        (other_artist, false),
        ("insert into track select n, 1, 'n', 1, 1 from generate_series(10, 1010) n", true),
        (other_artist, true),
        ("insert into track select n, 9 from generate_series(2001, 7000) n", false),
        ("insert into track values (7001, 9); update track set album_id = 8 where album_id = 9", true),
        ("update track set price = 2", false),
        ("delete from track where album_id = 8", true),
    ];
    assert_precise(&world, &app, ("/wide/1", &sql.replace(":id", "1")), &changes);
}

#[test]
fn a_value_that_the_statement_never_comes_to_use_cannot_fail_it() {
    let sql = "select case when :id ~ '^[0-9]+$' then (select name from track where id = (select :id::text::int)) end as name";
    let world = World::new(SHOP, &[&route("maybe", sql)]);
    let app = world.serve(&[]);
    assert_eq!(
        [app.warm("/maybe/1").ok(), app.warm("/maybe/x").ok()],
        [json!([{"name": "x"}]), json!([{"name": null}])]
    );
}

#[test]
fn very_deep_and_very_wide_statements_are_still_cached() {
    let deep = (0..120).fold("track".to_owned(), |inner, _| format!("(select * from {inner} t)"));
    let arms: Vec<String> =
        (0..450).map(|arm| format!("select name from track where id = :id + {arm}")).collect();
    let recursive = "create function chain(n int) returns text language sql stable as 'select null::text';
        create or replace function chain(n int) returns text language sql stable
        as 'select concat(name, chain(id + 1)) from track where id = n';";
    let statements = [
        format!("select name from {deep} t where id = :id"),
        arms.join(" union ") + " order by 1",
        "select chain(:id)".into(),
    ];
    let routes: Vec<String> =
        statements.iter().enumerate().map(|(index, sql)| route(&index.to_string(), sql)).collect();
    let world =
        World::new(&format!("{SHOP}{recursive}"), &routes.iter().map(String::as_str).collect::<Vec<_>>());
    let app = world.serve(&[]);
    for (index, sql) in statements.iter().enumerate() {
        let change =
            format!("update track set name = name || '!' where id = {}", if index == 0 { 1 } else { 3 });
        assert_precise(&world, &app, (&format!("/{index}/1"), &sql.replace(":id", "1")), &[(&change, true)]);
    }
}

#[test]
fn an_outer_join_under_a_condition_on_its_nullable_side_and_reserved_words_stay_precise() {
    let schema = "create table shelves as select n as id, n as loop from generate_series(1, 2) n;
        create table books as select n as by, n as shelf from generate_series(1, 2) n";
    let sql = "select loop from shelves left join books on shelf = id where books.by = :id";
    let world = World::new(schema, &[&format!("-- GET /books/{{id}}\n-- @public\n{sql}")]);
    let app = world.serve(&[]);
    app.warm("/books/1");
    let change = "update shelves set loop = 5 where id = 2; update books set shelf = 1 where by = 2";
    world.assert_follows(&app, "/books/2", &sql.replace(":id", "2"), change);
    assert_eq!(app.get("/books/1").cache(), "HIT");
}
