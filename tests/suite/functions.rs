//! What a function reads as another role, or where only its words can be seen.

use crate::support::*;

const APP: &str = "create role app login password 'secret';";

/// Serves each expression as `app`, and expects each change to turn its text from "old" to "new".
#[track_caller]
fn assert_each_follows(schema: &str, cases: &[(&str, &str)]) {
    let route = |(at, (sql, _)): (usize, &(&str, &str))| {
        format!("-- GET /{at}\n-- @public\n-- @one\nselect {sql} as v")
    };
    let routes: Vec<String> = cases.iter().enumerate().map(route).collect();
    let world = World::uninstalled(
        &format!("{APP} {schema}"),
        &routes.iter().map(String::as_str).collect::<Vec<_>>(),
    );
    succeeds(&mut world.command(&["install", "--role", "app"], &[]));
    let app = world.serve(&[
        ("DATABASE_URL", &world.url_as("app")),
        ("LARDER_DB_POOL", "1"),
        ("LARDER_AUDIT_INTERVAL_MS", "0"),
    ]);
    for (at, (sql, change)) in cases.iter().enumerate() {
        assert_eq!(app.warm(&format!("/{at}")).ok()["v"], "old", "{sql}");
        world.db.run(change);
        pass_the_bound();
        assert_eq!(app.get(&format!("/{at}")).ok()["v"], "new", "{sql}");
    }
}

#[test]
fn a_definers_names_are_its_owners() {
    let definer = "returns text language sql stable security definer";
    let schema = format!(
        "create schema private; create schema postgres; alter database postgres set search_path = public, private;
        create table private.a as select 'old' as v; create table private.b as table private.a; create table public.b as table private.a;
        create table postgres.c as table private.a; create table public.c as table private.a;
        set check_function_bodies = off;
        create function public.in_sql() {definer} as 'select v from a';
        create function public.in_plpgsql() returns text language plpgsql stable security definer as 'begin return (select v from a); end';
        create function public.namesake() {definer} set search_path = private, public as 'select v from b';
        create function public.by_user() {definer} set search_path = \"$user\", public as 'select v from c';"
    );
    assert_each_follows(
        &schema,
        &[
            ("in_sql()", "update private.a set v = 'new'"),
            ("namesake()", "update private.b set v = 'new'; update private.a set v = 'old'"),
            ("in_plpgsql()", "update private.a set v = 'new'"),
            ("by_user()", "update postgres.c set v = 'new'"),
        ],
    );
}

#[test]
fn policies_are_those_of_the_role_that_a_function_runs_as() {
    let schema = "create role readers; create role author in role readers; alter role app noinherit; create role wide role app;
        create table a as select 1 as id, 1 as b_id, 'old' as v; create table b as table a; grant select on a, b to public;
        alter table a enable row level security; create policy few on a to readers using (true); create policy others on a to wide using (true);
        create function kept() returns text language plpgsql stable security definer as $$ begin return coalesce((select v from a), 'new'); end $$;
        alter function kept owner to author;
        create function as_wide(p int) returns text language sql stable set role = wide as 'select b.v from a join b on b.id = a.b_id where a.id = p';";
    assert_each_follows(
        schema,
        &[("kept()", "revoke readers from author"), ("as_wide(1)", "update b set v = 'new'")],
    );
}

#[test]
fn types_casts_and_functions_written_as_columns_count_in_plpgsql() {
    let function = |name: &str, value: &str| {
        format!(
            "create function {name}() returns text language plpgsql stable as $$ begin return {value}; end $$;"
        )
    };
    let schema = [
        "create type stored as enum ('old'); create type named as enum ('old'); create type code as enum ('x');
        create table t as select 'old'::stored as s; create table labels as select 'old' as v; create table totals as table labels;
        create table p as select 1 as id; grant select on t, labels, totals, p to app;
        create function label(code) returns varchar language sql stable as 'select v from labels';
        create cast (code as varchar) with function label;
        create function total(p, int default 0) returns text language sql stable as 'select v from totals';",
        &function("of_column", "(select s::text from t)"),
        &function("of_type", "enum_last(null::named)"),
        &function("of_cast", "'x'::code::varchar"),
        &function("of_field", "(select p.total from p)"),
    ];
    assert_each_follows(
        &schema.concat(),
        &[
            ("of_column()", "alter type stored rename value 'old' to 'new'"),
            ("of_type()", "alter type named add value 'new'"),
            ("of_cast()", "update labels set v = 'new'"),
            ("of_field()", "update totals set v = 'new'"),
        ],
    );
}
