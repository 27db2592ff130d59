-- What the names $1 in a function's source can stand for, and the user's operators that its text $2 has.
-- The kind is r for a relation, f for a function, a for one that can be written like a column, o for an operator's.
select name, kind, object, nspname::text, nspname in (select rolname from pg_roles)
from (
  select name, 'r', oid, relnamespace from unnest($1) as name join pg_class on relname = name::name
  where relkind in ('r', 'p', 'v', 'm', 'f', 'S') and relpersistence <> 't'
  union all
  select name, case when pronargs = 1 and (select typtype from pg_type where oid = proargtypes[0]) = 'c' then 'a' else 'f' end,
    oid, pronamespace
  from unnest($1) as name join pg_proc on proname = name::name where prokind <> 'p'
  union all
  select oprname::text, 'o', p.oid, oprnamespace from pg_operator o join pg_proc p on p.oid = oprcode
  where o.oid >= 16384 and prolang > 13 and strpos($2, oprname) > 0
) as found (name, kind, object, namespace) join pg_namespace n on n.oid = namespace
