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
    assert_has(&report, "30 errors in the route files");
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
    assert_has(&world.check(), "after install it watches items.grp = :grp");
    assert_has(&world.install(), "(public)\n    cached; watches items.grp = :grp");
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
    app.await_log("Sold out. (SQLSTATE P0001)");
    assert!(!app.process.log().contains("secret-hash"));
}
