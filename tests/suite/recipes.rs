//! What people build first: the guide's recipes, as they are printed, and a rental shop's routes.

use crate::support::*;

const SHOP: &str = "create table products (id int primary key, name text, price numeric(6, 2), stock int);
    insert into products values (1, 'Tea', 2.50, 3), (2, 'Green tea', 3.10, 0), (3, 'Coffee', 4, 0);
    create table orders (id int, customer_id int, total numeric, note text);
    insert into orders values (1, 42, 5, 'old'), (2, 43, 6, null);
    create table reservations (id serial, product_id int, customer_id int);";

fn guide() -> (World, App) {
    let guide = std::fs::read_to_string(repository("docs/guide.md")).unwrap();
    let routes: Vec<&str> =
        guide.split("```sql\n").skip(1).map(|block| block.split("```").next().unwrap()).collect();
    let world = World::new(SHOP, &routes);
    let app = world.serve(&[]);
    (world, app)
}

#[test]
fn the_guides_reads_answer_as_psql_does_before_and_after_a_write() {
    let (world, app) = guide();
    assert_eq!(app.warm("/products/1").text(), r#"{"id":1,"name":"Tea","price":2.50}"#);
    let change = "update products set name = name || '!', price = price + 1";
    world.assert_follows(&app, "/products", "select id, name from products order by id", change);
    world.assert_follows(
        &app,
        "/products?q=TEA&after=1&limit=1",
        "select id, name from products where id = 2",
        change,
    );
    world.assert_follows(
        &app,
        "/prices?id=3&id=1",
        "select id, price from products where id <> 2 order by id",
        change,
    );
    assert_eq!(app.get("/products?q=a&limit=-1").json()["parameter"], "limit");
    assert_has(
        &app.get("/prices?id=1,2").problem(400, "invalid_parameter"),
        "`id` must be a whole number each time",
    );
    assert_eq!(app.call("42", "GET", "/me/orders", "").ok(), json!([{"id": 1, "total": 5}]));
}

#[test]
fn the_guides_patch_sets_keeps_and_clears_a_field() {
    let (_world, app) = guide();
    for (body, note) in [
        (r#"{"note": "new"}"#, json!("new")),
        ("{}", json!("new")),
        (r#"["note"]"#, json!("new")),
        (r#"{"note": null}"#, Value::Null),
    ] {
        assert_eq!(app.call("42", "PATCH", "/me/orders/1", body).ok()["note"], note, "{body}");
    }
    app.call("43", "PATCH", "/me/orders/1", "{}").problem(404, "not_found");
}

#[test]
fn the_guides_reservation_never_oversells() {
    let (world, app) = guide();
    let mut statuses = together(20, |customer| {
        app.call(&customer.to_string(), "POST", "/products/1/reservations", "").status
    });
    statuses.sort();
    assert_eq!(statuses, [vec![201; 3], vec![409; 17]].concat());
    assert_eq!(world.db.number("select count(*) from reservations"), 3);
}

#[test]
fn a_rental_shops_reads_follow_direct_writes() {
    let schema = "create table films (id int primary key, title text); insert into films values (1, 'A'), (2, 'B');
        create table parts (film_id int, role text); create table copies (id int, film_id int); insert into copies values (1, 1), (2, 1);
        create table loans (copy_id int, due timestamptz); create table fees (paid date, amount numeric) partition by range (paid);
        create table fees_2027 partition of fees for values from ('2027-01-01') to ('2028-01-01');
        create function join_up(text, text) returns text language sql immutable as $$ select concat_ws(', ', $1, $2) $$;
        create aggregate joined(text) (sfunc = join_up, stype = text);
        create view film_list as select title, joined(role) as roles from films left join parts on film_id = id group by title;
        create materialized view takings as select sum(amount) from fees;
        create function is_free(copy int) returns boolean language plpgsql stable as $$ begin return not exists (select from loans where copy_id = copy); end $$;
        create function in_stock(film int) returns setof int language sql stable as $$ select id from copies where film_id = film and is_free(id) $$;";
    let cases = [
        (
            "-- @watch films.id = :id\n-- @watch parts.film_id = :id",
            "select title, array(select role from parts where film_id = f.id) from films f where id = :id",
            "insert into parts values (1, 'Lead')",
        ),
        ("", "select * from film_list order by title", "insert into parts values (2, 'Extra')"),
        (
            "",
            "select sum(amount) from fees where paid > '2027-01-01'",
            "insert into fees_2027 values ('2027-05-05', 1.50)",
        ),
        ("-- @reads copies, loans", "select in_stock(:id)", "insert into loans values (1, '2000-01-01')"),
        (
            "-- @fresh-within 1h",
            "select copy_id from loans where due < now()",
            "insert into loans values (2, '2000-01-01')",
        ),
        ("-- @fresh-within 1h", "table takings", "refresh materialized view takings"),
    ];
    let routes: Vec<String> = (0..)
        .zip(cases)
        .map(|(index, (lines, sql, _))| format!("-- GET /{index}\n-- @public\n{lines}\n{sql}"))
        .collect();
    let world = World::new(schema, &routes.iter().map(String::as_str).collect::<Vec<_>>());
    world.write_route("report.sql", "-- GET /report\n-- @require role = staff\ntable takings");
    assert_has(&world.check(), "GET /report  (a token with role = staff)");
    let app = world.serve(&[]);
    for (index, (_, sql, change)) in cases.into_iter().enumerate() {
        world.assert_follows(&app, &format!("/{index}?id=1"), &sql.replace(":id", "1"), change);
    }
    app.call("1", "GET", "/report", "").problem(403, "forbidden");
}
