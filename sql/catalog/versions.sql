-- A number for each catalog object that changes with any DDL on that object. It hashes the transaction
-- ids that wrote the object's catalog rows, so it takes no lock on the object. TRUNCATE shows here too,
-- because it gives the table a new file.
--
-- $1 has the OIDs of relations, functions, operators, types and roles. 1 stands for text search, and 2 for
--    any operator. 0 is always there, and stands for what every route depends on: the serving role, settings, and the rights on the log.
-- $2 has names, each after its number. One stands for all relations and functions that have that name.
-- $3 has partitions and children, which are numbered from 2^32. Their parent stands for their columns.
with recursive search_path as (
  select array(select to_regnamespace(quote_ident(name))::oid from unnest(current_schemas(false)) name) as schemas
),
-- A route's role may have rights on more of the path, and has its own "$user".
any_path (schemas) as (
  select array(select oid from pg_namespace where strpos(lower(current_setting('search_path')), lower(replace(nspname, '"', '""'))) > 0
    or to_regrole(quote_ident(nspname)) is not null)
),
roles (object, role) as (
  select 0::oid, oid from pg_roles where rolname = current_user
  union select oid, oid from pg_roles where oid = any($1)
  union select object, roleid from roles, lateral (select roleid from pg_auth_members where member = role offset 0) as m
)
select object::bigint, bit_xor(hashtextextended(version, 0))
from (
  -- A namesake on the search path counts, because it can take the object's place.
  select c.oid, concat('class ', namesake.oid, ' ', namesake.xmin, ' ',
                       (select xmin from pg_namespace where oid = namesake.relnamespace))
  from pg_class c
  cross join lateral (select oid, xmin, relnamespace from pg_class where relname = c.relname offset 0) namesake
  where c.oid = any($1) and (namesake.oid = c.oid or namesake.relnamespace = any((table any_path)::oid[]))
  union all
  -- A built-in's namesake that takes one of the user's types counts for that type instead.
  select p.oid, concat('function ', namesake.oid, ' ', namesake.xmin, ' ',
                       (select xmin from pg_namespace where oid = namesake.pronamespace))
  from pg_proc p
  cross join lateral (select oid, xmin, pronamespace, proargtypes from pg_proc where proname = p.proname offset 0) namesake
  where p.oid = any($1) and namesake.oid >= 16384
    and (namesake.oid = p.oid or namesake.pronamespace = any((table any_path)::oid[]) and (p.oid >= 16384 or 16384::oid > all(namesake.proargtypes)))
  union all select attrelid, concat('column ', attnum, ' ', xmin) from pg_attribute where attrelid = any($1) and attnum > 0
  union all select tgrelid, concat('trigger ', oid, ' ', xmin, ' ', (select xmin from pg_proc where oid = tgfoid and tgfoid >= 16384))
    from pg_trigger where tgrelid = any($1)
  union all select indrelid, concat('index ', indexrelid, ' ', xmin) from pg_index where indrelid = any($1)
  union all select contypid, concat('constraint ', oid, ' ', xmin) from pg_constraint where contypid = any($1) and contypid <> 0
  union all select ev_class, concat('rule ', oid, ' ', xmin) from pg_rewrite where ev_class = any($1)
  union all select polrelid, concat('policy ', oid, ' ', xmin) from pg_policy where polrelid = any($1)
  union all select inhparent, concat('children ', count(*), ' ', sum(hash_array_extended(array[xmin], inhrelid::bigint)))
    from pg_inherits where inhparent = any($1) group by inhparent
  union all select oid, concat('type ', xmin) from pg_type where oid = any($1)
  union all select enumtypid, concat('label ', oid, ' ', xmin) from pg_enum where enumtypid = any($1)
  union all select distinct t.oid, concat('user ', classid, ' ', objid) from pg_type t, lateral (
      select classid, objid from pg_depend where refclassid = 'pg_type'::regclass and refobjid = t.oid offset 0) as users
    where t.oid = any($1) and classid in ('pg_proc'::regclass, 'pg_operator'::regclass, 'pg_cast'::regclass)
  union all select object, concat('role ', role, (select (rolsuper, rolbypassrls, rolinherit) from pg_roles where oid = role),
    array(select concat(roleid, ' ', xmin) from pg_auth_members where member = role order by 1)) from roles

  -- An operator on the user's types counts for those instead.
  union all select object, concat('operator ', o.oid, ' ', o.xmin) from pg_operator o, lateral (
      select oid from pg_operator where oprname = o.oprname union all select 2 offset 0) as namesakes (object)
    where o.oid >= 16384 and greatest(oprleft, oprright) < 16384 and object = any($1)
  union all select 1, concat('dictionary ', oid, ' ', xmin) from pg_ts_dict where oid >= 16384 and 1 = any($1)
  union all select 1, concat('mapping ', mapcfg, ' ', maptokentype, ' ', mapseqno, ' ', xmin)
    from pg_ts_config_map where mapcfg >= 16384 and 1 = any($1)

  union all select 0, concat('log ', c.oid, ' ', c.xmin, ' ', n.xmin) from pg_namespace n, lateral (
    select oid, xmin from pg_class
    where relname in ('larder_changes', 'larder_logs_until', 'larder_last_gap') and relnamespace = n.oid offset 0) c
    where nspname = 'larder'
  union all select 0, concat('cast ', oid, ' ', xmin) from pg_cast where oid >= 16384 and greatest(castsource, casttarget) < 16384
  union all select 0, concat('database ', datdba, array(
      select concat(setdatabase, ' ', setrole, ' ', xmin) from pg_db_role_setting
      where setdatabase in (0, d.oid) and setrole in (0, (select oid from pg_roles where rolname = session_user)) order by 1))
    from pg_database d where datname = current_database()
  union all select 0, concat_ws(' ', current_user, schemas,
    current_setting('TimeZone'), current_setting('DateStyle'), current_setting('IntervalStyle'),
    current_setting('extra_float_digits'), current_setting('bytea_output'), current_setting('lc_monetary'),
    current_setting('lc_numeric'), current_setting('lc_time'), current_setting('default_text_search_config'))
    from search_path
) as versions (object, version)
group by object
union all
select split_part(named, ' ', 1)::bigint, bit_xor(hashtextextended(concat(
  namesake.oid, ' ', namesake.namespace, ' ', (select xmin from pg_namespace where oid = namesake.namespace)), 0))
from unnest($2) as named, lateral (select substr(named, strpos(named, ' ') + 1)::name) as n (name), lateral (
  select oid, relnamespace from pg_class where relname = name and relpersistence <> 't'
  union all select oid, pronamespace from pg_proc where proname = name offset 0
) as namesake (oid, namespace)
group by 1
union all
select member::bigint + (1::bigint << 32), bit_xor(hash_array_extended(array[written_by], id::bigint))
from (
  select oid, oid, xmin from pg_class where oid = any($3)
  union all select tgrelid, oid, xmin from pg_trigger where tgrelid = any($3)
  union all select inhparent, inhrelid, xmin from pg_inherits where inhparent = any($3)
) as members (member, id, written_by)
group by member
