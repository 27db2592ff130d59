-- The type $1, as `DataType` in src/dependencies/catalog.rs.
with recursive bases as (
  select oid, typtype, typbasetype, typelem, typcategory from pg_type where oid = $1
  union all select t.oid, t.typtype, t.typbasetype, t.typelem, t.typcategory from pg_type t join bases b on t.oid = b.typbasetype
),
base as (select * from bases where typtype <> 'd'),
parts (oid) as (
  select $1 where $1 >= 16384
  union
  select part from parts join pg_type t using (oid), lateral (
    select t.typelem union all select t.typbasetype
    union all select atttypid from pg_attribute where attrelid = t.typrelid and attnum > 0
    union all select rngsubtype from pg_range where rngtypid = t.oid
  ) as inside (part)
  where part >= 16384
)
select jsonb_build_object(
  'full_name', case when t.typtype <> 'p' and has_schema_privilege(typnamespace, 'usage')
    then format('%s.%I', typnamespace::regnamespace, typname) end,
  'hash_family', (
    select opcfamily::bigint from pg_opclass
    join pg_amproc on (amprocfamily, amproclefttype, amprocnum) = (opcfamily, opcintype, 2)
    where opcmethod = 405 and opcdefault and base.typtype <> 'p' and opcintype = case
      when base.typtype = 'e' then 'anyenum'::regtype when base.oid = 'varchar'::regtype then 'text' else base.oid::regtype end),
  'element', case when base.typcategory = 'A' then base.typelem::bigint else 0 end,
  'labels', (select coalesce(jsonb_object_agg(oid::text, enumlabel), '{}') from pg_enum where enumtypid = t.oid),
  'parts', array(select unnest(array_remove(array[oid, typrelid], 0::oid))::bigint from parts join pg_type using (oid)),
  'json_casts', array(
    select castfunc::bigint from pg_cast where castsource in (table parts) and casttarget = 'json'::regtype and castfunc <> 0)
)::text
from pg_type t, base where t.oid = $1
