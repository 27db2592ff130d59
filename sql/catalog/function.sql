-- The function $1, as `Function` in src/dependencies/catalog.rs.
select jsonb_build_object(
  'name', proname,
  'full_name', case when has_schema_privilege(pronamespace, 'usage') and has_function_privilege(p.oid, 'execute')
    then format('%s.%I', pronamespace::regnamespace, proname) end,
  'language', lanname,
  'volatility', provolatile,
  'source', case when p.oid < 16384 or lanname in ('c', 'internal') then ''
    else coalesce(pg_get_function_sqlbody(p.oid), prosrc) end,
  'is_parsed', prosqlbody is not null,
  'defaults', coalesce(pg_get_expr(proargdefaults, 0), ''),
  'arguments', array(
    select jsonb_build_array(coalesce(name, ''), kind::bigint)
    from unnest(coalesce(proallargtypes, proargtypes::oid[]), proargnames, proargmodes) as a (kind, name, mode)
    where coalesce(mode, 'i') in ('i', 'b', 'v')),
  'is_polymorphic', exists (select from pg_type where oid = any(proargtypes) and typtype = 'p'),
  'definer', coalesce(
    (select r.oid from unnest(proconfig) as setting join pg_roles r on setting in ('role=' || rolname, 'session_authorization=' || rolname) limit 1),
    case when prosecdef then proowner end)::bigint,
  'search_path', (select substr(setting, 13) from unnest(proconfig) as setting where starts_with(setting, 'search_path=')),
  'has_settings', proconfig is not null,
  'sets_claims', exists (select from unnest(proconfig) as setting where setting ilike 'request.%'),
  -- What a user's function is declared as proves nothing, unless an extension wrote it in C.
  'is_contained', case
    when p.oid >= 16384 then provolatile = 'i' and lanname = 'c'
    when provolatile = 'v' then proname in ('clock_timestamp', 'gen_random_uuid', 'random', 'uuidv4', 'uuidv7')
    else proname !~ '_to_xml|^current_setting$' end,
  'parts', array(
    select unnest(array_remove(array[aggtransfn, aggfinalfn, aggmtransfn, aggminvtransfn, aggmfinalfn]::oid[], 0::oid))::bigint
    from pg_aggregate where aggfnoid = p.oid and p.oid >= 16384)
)::text
from pg_proc p join pg_language l on l.oid = prolang where p.oid = $1
