//! A database with policies and helpers as Supabase projects write them.

use super::*;

pub const ROLES: [(&str, &str); 2] = [("LARDER_PUBLIC_ROLE", "anon"), ("LARDER_TOKEN_ROLE", "authenticated")];

/// User 1 is in team 1, and user 2 in team 2. The role `api` has no rights of its own.
const SCHEMA: &str = "
    create role anon; create role authenticated;
    create role api login noinherit password 'secret' in role anon, authenticated;
    create schema auth; grant usage on schema auth to anon, authenticated;
    create function auth.jwt() returns jsonb language sql stable
      as $$ select coalesce(nullif(current_setting('request.jwt.claim', true), ''), nullif(current_setting('request.jwt.claims', true), ''))::jsonb $$;
    create function auth.uid() returns int language sql stable
      as $$ select (nullif(current_setting('request.jwt.claims', true), '')::jsonb ->> 'sub')::int $$;

    create table members (team int, person int, primary key (person, team));
    create table notes (id int generated always as identity, team int, body text, is_shared bool default false, author int default auth.uid());
    create table files (team int, name text);
    create index on notes (team);
    insert into members values (1, 1), (2, 2);
    insert into notes (team, body, is_shared) values (1, 'one', false), (2, 'two', false), (3, 'shared', true);
    insert into files values (1, 'one'), (2, 'two');
    create function my_teams() returns setof int language sql stable security definer set search_path = ''
      as 'select team from public.members where person = (select auth.uid())';

    alter table members enable row level security; alter table notes enable row level security; alter table files enable row level security;
    create policy own on members using (person = auth.uid());
    create policy team on notes to authenticated using (team in (select team from members where person = (select auth.uid())));
    create policy shared on notes to anon using (is_shared and auth.jwt() ->> 'role' = 'anon');
    create policy team on files using (team in (select my_teams()));
    grant select on notes, files, members to anon, authenticated; grant insert, update on notes to authenticated;";

impl World {
    /// `more` adds to the schema.
    pub fn tenants(more: &str, routes: &[&str]) -> Self {
        let world = Self::uninstalled(&format!("{SCHEMA} {more}"), routes);
        succeeds(&mut world.command(&["install", "--role", "api"], &ROLES));
        world
    }

    /// As `api`, with the two roles, and then `settings`.
    pub fn serve_tenants(&self, settings: &[(&str, &str)]) -> App {
        self.serve(&[&ROLES[..], &[("DATABASE_URL", &self.url_as("api"))], settings].concat())
    }
}
