-- The settings that a connection has before it is used, other than those of the server, the role
-- and the database. $1 says whether a pooler or a login trigger may have made any.
--
-- Postgres does not list custom settings such as app.tenant. So every name of that form in the
-- database's code is tried, and those in $2.
with trees (tree) as (
  select unnest(array[polqual::text, polwithcheck::text]) from pg_policy
  union all select adbin::text from pg_attrdef
  union all select conbin::text from pg_constraint
  union all select prosqlbody::text from pg_proc where oid >= 16384
  -- The two forms of current_setting.
  union all select ev_action::text from pg_rewrite where oid >= 16384 and ev_action ~ ':funcid (2077|3294) '
),
names (name) as (
  select name from pg_settings where source = 'session' and context in ('user', 'superuser')
  union select unnest($2)
  union select (regexp_matches(prosrc, '''([A-Za-z_]\w*(?:\.\w+)+)''', 'g'))[1] from pg_proc where oid >= 16384
  union select (select string_agg(chr(byte::int), '') from string_to_table(bytes[1], ' ') as byte)
  from trees, regexp_matches(tree, '\[ -?\d+ \d 0 0 ((?:[1-9]\d+ )+46(?: [1-9]\d+)+) \]', 'g') as bytes
)
select lower(name), current_setting(name, true) from names
where $1 and current_setting(name, true) <> '' and name !~ '^larder\.'
union select 'session_authorization', session_user
order by 1
