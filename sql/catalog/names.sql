-- What the names $1 in a function's source can stand for, and the user's operators that its text $2 has.
-- The kind is r for a relation, f for a function, a for one that can be written like a column, o for an operator's
-- or a cast's, and t for one of the user's types.
select name, kind, object, nspname::text, nspname in (select rolname from pg_roles)
from (
  select name, 'r', oid, relnamespace from unnest($1) as name join pg_class on relname = name::name
  where relkind in ('r', 'p', 'v', 'm', 'f', 'S') and relpersistence <> 't'
  union all
  select name, case when pronargs - pronargdefaults <= 1 and (select typtype from pg_type where oid = proargtypes[0]) = 'c' then 'a' else 'f' end,
    oid, pronamespace
  from unnest($1) as name join pg_proc on proname = name::name
  union all
  select oprname::text, 'o', p.oid, oprnamespace from pg_operator o join pg_proc p on p.oid = oprcode
  where o.oid >= 16384 and prolang > 13 and strpos($2, oprname) > 0
  union all
  select name, 't', oid, typnamespace from unnest($1) as name join pg_type on typname = name::name
  where oid >= 16384 and (typrelid = 0 or (select relkind from pg_class where oid = typrelid) = 'c')
  union all
  select '', 'o', p.oid, pronamespace from pg_cast c join pg_proc p on p.oid = castfunc
  where c.oid >= 16384 and prolang > 13 and (
    exists (select from pg_type where oid in (castsource, casttarget) and (typname = any($1) or format_type(oid, null) = any($1) or typname = 'int4' and 'int' = any($1)))
    or castcontext <> 'e' and exists (
      select from pg_class r join pg_attribute on attrelid = r.oid where relname = any($1::name[]) and atttypid = castsource))
) as found (name, kind, object, namespace) join pg_namespace n on n.oid = namespace
