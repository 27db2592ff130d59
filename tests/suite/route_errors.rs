use crate::support::*;

#[test]
fn check_reports_every_error_at_once_with_its_place_and_a_fix() {
    let cases = [
        ("-- GET /a\n-- @max_age 3\nselect 1", "2:4", "did you mean `@max-age`?"),
        ("-- GET /b\n-- @max-age soon\nselect 1", "2:4", "write it like `@max-age 30`"),
        ("-- GET /c/{item}\nselect :itme::int", "1:11", "the SQL has `:itme`"),
        ("-- GET /d/{x}\nselect :x::int", "", ""),
        ("-- get /d/{y}\nselect :y::int", "1:4", "03.sql claims this route too"),
        ("-- GET /e\n\nselect 'é', items.grq\nfrom items", "3:13", "\"items.grp\""),
        ("-- GET /f\nselect * from items where :q is null or v = 1", "2:27", "like `:q::text`"),
        ("-- GET /g\nselect * from items offset :page * :size", "2:34", "cast its first use"),
        ("-- GET /h\nselect * from items where id in :ids", "2:33", "= any(:ids)"),
        ("-- GET /i\n-- @public\nselect :auth.sub", "3:8", "remove `@public`"),
        ("-- GET /j\nselect 1;\nselect 2", "3:1", "one statement"),
        ("-- GET /k\ndelete from items returning id", "2:1", "use POST"),
        (
            "-- GET /l\n-- @watch items.nope = :n\nselect * from items where id = :n",
            "2:4",
            "\"nope\" does not exist",
        ),
        ("-- GET /m\n-- @watch items.id = :n\nselect :n::int", "2:4", "does not read items"),
        ("-- GET /n\n-- @reads itemz\nselect 1", "2:4", "\"itemz\" does not exist"),
        ("-- GET /o\n-- @param n = many\nselect :n::int", "2:4", "\"many\""),
        ("-- POST /p\n-- @one\ndelete from items", "2:4", "RETURNING"),
        ("-- GET /q\nselect id, id from items", "2:1", "rename one"),
        ("-- GET /r/:id\nselect :id", "1:11", "`/{id}`"),
        ("-- FETCH /s\nselect 1", "1:4", "use GET"),
        ("select 1", "1:1", "-- GET /v1/kitchens/{id}"),
        ("-- GET /t\nselect 'open", "2:8", "never closed"),
        ("-- GET /u\nselect 1\n-- @require role = staff", "3:4", "move it above"),
        ("-- POST /v\nset role none", "2:1", "cannot be a route"),
        ("-- GET /w\nselect $1", "2:8", "`:id`"),
        ("-- GET /x\n/* @require role = staff */\nselect 1", "2:1", "a line of its own"),
        ("-- GET /y\n-- Staff only. @require role = staff\nselect 1", "2:1", "a line of its own"),
        ("-- GET /z\n-- require role = staff\nselect 1", "2:1", "a line of its own"),
        ("-- GET /aa\n-- @require role == staff\nselect 1", "2:4", "`@require role = staff`"),
        ("-- GET /ab\nselect\u{a0}1", "2:7", "U+00A0"),
        ("-- GET /ac\nselect '\0'", "2:9", "U+0000"),
        ("-- GET /ad\n---- @public\nselect 1", "2:6", "delete it"),
        ("-- POST /ae\n-- @param x = 1\nalter table items alter v set default :x", "3:1", "no parameters"),
    ];
    let world = World::uninstalled(ITEMS, &cases.map(|(text, ..)| text));
    let report = fails(&mut world.command(&["check"], &[]));
    for (index, (_, place, fix)) in cases.iter().enumerate().filter(|(_, case)| !case.1.is_empty()) {
        let place = format!("{index:02}.sql:{place}\n");
        assert_has(
            report
                .split("error: ")
                .find(|error| error.contains(&place))
                .unwrap_or_else(|| panic!("{place}{report}")),
            fix,
        );
    }
    assert_has(&report, "3 | select 'é', items.grq\n  |             ^^^^^^^^^\n");
    assert_has(&report, "32 errors in the route files");
}

#[test]
fn a_bad_route_stops_serve_and_install_with_its_file_and_line() {
    let world = World::uninstalled(ITEMS, &[BY_GROUP, "-- GET /bad\n-- @public\nselect * from nowhere"]);
    for command in ["serve", "install"] {
        assert_has(&fails(&mut world.command(&[command], &[])), "01.sql:3:15");
    }
    assert_has(&fails(&mut world.command(&["serve", "--routes", "no-such-folder"], &[])), "no-such-folder");
}

#[test]
fn files_as_people_save_them_work_like_clean_ones() {
    let world = World::uninstalled(ITEMS, &[]);
    std::fs::create_dir(world.routes().join("nested")).unwrap();
    let saved = format!("\u{feff}\n{};\n\n", BY_GROUP.replace("GET", "get").replace('\n', "\n\n"))
        .replace('\n', "\r\n");
    world.write_route("nested/Groups.SQL", &saved);
    world.write_route(".#lock.sql", "not SQL");
    world.write_route("notes.txt", "not SQL");
    assert_has(&world.check(), "run `larder install`\n    items: rows where grp = :grp");
    assert_has(&world.install(), "(public)\n    cached\n    items: rows where grp = :grp; columns id, v\n");
    assert_eq!(world.serve(&[]).warm("/groups/2").ok(), json!([{"id": 3, "v": 0}]));
}

#[test]
fn database_errors_get_their_status_and_leak_no_text() {
    let schema = "create table owners (id int primary key); insert into owners values (1);
        create table secret_table (id int primary key, owner int references owners deferrable initially deferred,
          age int not null check (age > 0), hash text default 'secret-hash');
        insert into secret_table values (1, 1, 1), (2, 1, 1);
        create function complain(code text) returns int language plpgsql as $$ begin raise 'Sold out.' using errcode = code, detail = 'secret'; end $$;";
    let routes = [
        "-- POST /rows\n-- @public\n-- @one\ninsert into secret_table values (:id, :owner, :age) returning id",
        "-- POST /all\n-- @public\n-- @one\nupdate secret_table set age = 9 returning id",
        "-- POST /none\n-- @public\n-- @one 409\nwith first as (update secret_table set age = 9) select id from owners where false",
        "-- POST /cast\n-- @public\nselect :id::text::int",
        "-- POST /raise/{code}\n-- @public\nselect complain(:code)",
    ];
    let world = World::new(schema, &routes);
    let app = world.serve(&[]);
    for (path, body, status, code, cause) in [
        ("/rows", r#"{"id": 1, "owner": 1, "age": 1}"#, 409, "already_exists", "conflicts"),
        ("/rows", r#"{"id": 3, "owner": 2, "age": 1}"#, 409, "foreign_key", "`owner`"),
        ("/rows", r#"{"id": 3, "owner": 1, "age": 0}"#, 422, "check_failed", "`age`"),
        ("/rows", r#"{"id": 3, "owner": 1, "age": null}"#, 422, "not_null", "`age`"),
        ("/cast", r#"{"id": "larder 0000000000000000: no row "}"#, 400, "invalid_parameter", "`id`"),
        ("/all", "", 500, "several_rows", "several"),
        ("/none", "", 409, "no_row", "No row"),
        ("/raise/PT410", "", 410, "raised", "Sold out."),
        ("/raise/P0001", "", 500, "internal", "log"),
        ("/raise/PT200", "", 500, "internal", "log"),
    ] {
        let reply = app.send("POST", path, &[], body);
        assert_has(&reply.problem(status, code), cause);
        assert!(!reply.text().contains("secret"), "{}", reply.text());
    }
    assert_eq!(world.db.number("select sum(age) from secret_table"), 2);
    app.await_log("SQLSTATE P0001, function complain(text)");
    app.await_log("SQLSTATE 23514, table secret_table, constraint secret_table_age_check");
    assert!(!app.process.log().contains("secret-hash") && !app.process.log().contains("Sold out"));
}

#[test]
fn a_route_that_check_passes_runs() {
    let schema = format!(
        "{ITEMS} create role app login password 'secret'; grant select (id), update (v) on items to app;
        create table serials (id serial); grant insert on serials to app;
        create function closed() returns int language plpgsql as 'begin return 1; end';
        create procedure shut() language sql as 'select 1';
        revoke all on routine closed, shut from public;
        create procedure commits() language plpgsql as 'begin update items set v = 1; commit; end';
        create procedure cannot() language plpgsql security definer as 'begin commit; end';"
    );
    let world = World::uninstalled(&schema, &[]);
    let as_app = [("DATABASE_URL", &*world.url_as("app"))];
    for (method, sql, cause) in [
        ("GET", "select v from items", "permission denied for table items"),
        ("POST", "delete from items where id = :id", "permission denied for table items"),
        ("POST", "insert into serials default values", "permission denied for sequence serials_id_seq"),
        ("GET", "select closed()", "permission denied for function closed"),
        ("POST", "call shut()", "permission denied for procedure shut"),
        ("POST", "truncate items", "permission denied for items"),
        ("POST", "call cannot()", "cannot commit"),
        ("GET", "call commits()", "commits"),
    ] {
        world.write_route("r.sql", &format!("-- {method} /r\n-- @public\n{sql}"));
        assert_has(&fails(&mut world.command(&["check"], &as_app)), cause);
    }
    world.write_route("r.sql", "-- POST /r\n-- @public\ncall commits()");
    assert_eq!(world.serve(&as_app).send("POST", "/r", &[], "").status, 204);
    assert_eq!(world.db.number("select sum(v) from items"), 3);
    let bouncer = Tool::pgbouncer(&world.postgres, "", "");
    let pooled = [("DATABASE_URL", &*world.url_at(bouncer.port))];
    assert_has(&fails(&mut world.command(&["check"], &pooled)), "behind a pooler");
}

#[test]
fn check_refuses_no_route_that_would_run() {
    let schema = "create role app login password 'secret'; alter role app set app.tenant = 'a';
        create schema closed; create type closed.mood as enum ('a'); create table t (m closed.mood, tenant text);
        grant all on t to app; alter table t enable row level security;
        create policy own on t using (tenant = current_setting('app.tenant'))";
    let routes = ["-- POST /t\n-- @public\ninsert into t values (:m, 'a')", "-- GET /t\n-- @public\ntable t"];
    let world = World::uninstalled(schema, &routes);
    succeeds(&mut world.command(&["check", "--role", "app"], &[]));
    assert_eq!(
        world.serve(&[("DATABASE_URL", &world.url_as("app"))]).send("POST", "/t?m=a", &[], "").status,
        204
    );
}

#[test]
fn no_route_file_ends_the_server_or_takes_the_previous_routes_away() {
    const SEEDS: [&str; 5] = [
        "-- GET /a/{x}/b/{y}\n-- @public\n-- @param q = 1\n-- @watch items.grp = :x\nselect v + :q, :y::text from items where grp = :x",
        "-- POST /a/{x}\n-- @one\n-- @param x2 = null\nwith u as (update items set v = :x2 where id = :x returning *) table u",
        "-- PUT /a\n-- @reads items\ninsert into items values (:body.a.b, :auth.sub, (:body ->> 'v')::int)",
        "-- POST /a\n-- @param x = 1\nalter table items alter v set default :x",
        "-- POST /a/{x}\nexplain select :x::int",
    ];
    const PIECES: &str =
        "{ } {x} {*x} / : :x :body $1 $2 ( ) , ; ' \" -- @ \n é % call do with select create truncate";
    let world = World::items();
    let (app, mut rng) = (world.serve(&[]), fastrand::Rng::with_seed(7));
    let names: Vec<String> = (0..27).map(|number| format!("p{number}")).collect();
    let many =
        format!("-- GET /{{{}}}\nselect concat(:{}::text)", names.join("}/{"), names.join("::text, :"));
    for text in [&many, SEEDS[3]] {
        world.write_route("new.sql", text);
        assert!(!app.reload(), "{text}");
    }
    let pieces: Vec<&str> = PIECES.split(' ').collect();
    let mut taken = 0;
    for _ in 0..250 {
        let mut words: Vec<&str> =
            SEEDS[rng.usize(..SEEDS.len())].split_inclusive([' ', '\n', '/']).collect();
        let (at, from) = (rng.usize(..words.len()), rng.usize(..words.len()));
        match rng.u8(..4) {
            0 => drop(words.remove(at)),
            1 => words.swap(at, from),
            2 => words.insert(at, words[from]),
            _ => words.insert(at, pieces[rng.usize(..pieces.len())]),
        }
        world.write_route("new.sql", &words.concat());
        taken += usize::from(app.reload());
        assert!(!app.process.log().contains("panicked"), "{}", words.concat());
        app.get("/groups/1").ok();
    }
    assert!(taken > 10, "{taken}");
}

#[test]
fn each_route_that_a_migration_breaks_is_reported() {
    let routes = ["-- GET /a\n-- @public\nselect a from t", "-- GET /b\n-- @public\nselect b from t"];
    let world = World::new("create table t (a int, b int)", &routes);
    let app = world.serve(&[]);
    for column in ["a", "b"] {
        world.db.run(&format!("alter table t drop {column}"));
        app.await_log(&format!(r#"column \"{column}\" does not exist; run `larder check`"#));
    }
}
