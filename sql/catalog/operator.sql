-- The operator $1, as `Operator` in src/dependencies/catalog.rs.
select jsonb_build_object(
  'full_name', format('%s.%s', oprnamespace::regnamespace, oprname),
  'function', oprcode::oid::bigint,
  'hash_families', array(select amopfamily::bigint from pg_amop where amopopr = o.oid and amopmethod = 405)
)::text
from pg_operator o where oid = $1
