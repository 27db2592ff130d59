-- The relation $1, as `Table` in src/dependencies/catalog.rs.
with recursive family (oid) as (
  select $1 union select inhrelid from pg_inherits join family on inhparent = family.oid
),
members as (select oid, relkind, reltuples, relpages from pg_class where oid = any(array(table family))),
size (rows, is_known) as (
  select greatest(sum(reltuples), 1000), sum(reltuples) >= 100 from members where relkind = 'r' and reltuples > 0
),
-- Partitions often have indexes that their parent lacks. The largest stands for them.
indexed (name, leads, is_unique) as (
  select attname, attnum = indkey[0] and indpred is null and amname in ('btree', 'hash'),
    attnum = indkey[0] and indpred is null and indisunique and indnkeyatts = 1
  from pg_index join pg_class i on i.oid = indexrelid join pg_am m on m.oid = i.relam
  join pg_attribute on attrelid = indrelid and (attnum = any(indkey) or indexprs::text ~ (':varattno ' || attnum || ' '))
  where indisvalid and indrelid in ($1, (select oid from members where relkind = 'r' order by relpages desc, oid limit 1))
),
-- No join condition is pushed into this view, so a join would read the statistics of every table.
statistics as materialized (
  select attname, n_distinct, inherited from pg_stats
  where tablename = (select relname from pg_class where oid = $1) and n_distinct <> 0
    and schemaname = (select nspname from pg_class c join pg_namespace n on n.oid = relnamespace where c.oid = $1)
),
log (namespace, changes, lease, gap, only_writer) as (
  select n.oid, changes.oid, lease.oid, gap.oid,
    case when not changes.relrowsecurity then null when changes.relforcerowsecurity then 0 else changes.relowner end
  from pg_namespace n
  join pg_class changes on (changes.relnamespace, changes.relname) = (n.oid, 'larder_changes')
  join pg_class lease on (lease.relnamespace, lease.relname) = (n.oid, 'larder_logs_until')
  join pg_class gap on (gap.relnamespace, gap.relname) = (n.oid, 'larder_last_gap')
  where nspname = 'larder'
)
select jsonb_build_object(
  'name', c.oid::regclass::text,
  'full_name', format('%I.%I', nspname, relname),
  'members', (
    select jsonb_agg(jsonb_build_object('oid', oid::bigint, 'name', oid::regclass::text, 'kind', relkind) order by oid <> $1)
    from members),
  'rows', size.rows,
  'columns', array(
    select jsonb_build_object(
      'number', attnum, 'name', attname, 'kind', atttypid::bigint, 'collation', attcollation::bigint,
      'is_readable', has_column_privilege(c.oid, attnum, 'select') and has_schema_privilege(n.oid, 'usage'),
      -- Nothing enforces it on a foreign table, and a child by inheritance may drop it.
      'is_never_null', attnotnull and (c.relkind = 'p' or not c.relhassubclass) and not exists (select from members where relkind = 'f')
        and not exists (select from pg_constraint where conrelid = c.oid and contype = 'n' and not convalidated),
      'leads_an_index', coalesce(x.leads, false), 'is_in_an_index', x.leads is not null,
      'distinct', coalesce(
        case when x.is_unique then size.rows end,
        (select greatest(n_distinct, -n_distinct * size.rows) from statistics s
          where s.attname = a.attname and size.is_known order by inherited desc limit 1),
        case
          when atttypid = 'bool'::regtype then 2
          when (select typtype from pg_type where oid = atttypid) = 'e' then 5
          when x.leads or attname ~* '_?id$' then size.rows / 10
          else 50
        end),
      'made_from', case when attgenerated = 'v' then array(
        select found[1]::int from pg_attrdef, regexp_matches(adbin::text, ':varattno (\d+)', 'g') as found
        where (adrelid, adnum) = (attrelid, attnum)) end)
    from pg_attribute a,
      lateral (select bool_or(leads), bool_or(is_unique) from indexed where name = attname) as x (leads, is_unique)
    where attrelid = c.oid and attnum > 0 and not attisdropped order by attnum),
  'unique_keys', array(
    select to_jsonb((indkey::int2[])[0:indnkeyatts - 1]) from pg_index
    where indrelid = c.oid and indisunique and indisvalid and indpred is null),
  'logs', array(
    -- After a restore the function names another OID, so open sessions would not notice a new collation.
    select case when header ->> 'table' = c.oid::text then header else jsonb_set(header, '{keys}', (header -> 'keys')
      - array(select attname::text from pg_attribute where attrelid = c.oid and attcollation <> 0)) end
    from log, pg_proc p, lateral (select substring(prosrc from '^-- larder 2 ([^\r\n]*)')::jsonb) as h (header)
    where p.oid in (select tgfoid from pg_trigger where tgrelid = c.oid) and prosrc like '-- larder 2 %' and prosecdef
      -- A function that may not log stays silent.
      and has_schema_privilege(proowner, log.namespace, 'usage') and has_table_privilege(proowner, log.changes, 'insert')
      and has_sequence_privilege(proowner, log.lease, 'select, usage') and has_sequence_privilege(proowner, log.gap, 'update')
      and proowner = coalesce(log.only_writer, proowner)
      and not exists (
        select from members m where m.relkind = 'r' and 2 <> (
          select count(distinct tgtype) from pg_trigger
          where tgrelid = m.oid and tgfoid = p.oid and tgenabled = 'A' and tgattr = ''
            and (tgtype = 17 and tgqual is null or tgtype = 13 and concat(tgqual) !~ '{VAR ')))
    order by header ->> 'table' <> c.oid::text, p.oid),
  'trigger_states', array(
    select distinct tgenabled::text from pg_trigger where tgrelid = any(array(table family)) and tgname ~ '^larder_note_'),
  'extension', (
    select extname from pg_depend join pg_extension e on e.oid = refobjid
    where (classid, objid, deptype) = ('pg_class'::regclass, c.oid, 'e')),
  'roles', array(
    select relowner::bigint where c.relkind = 'v'
    union select proowner::bigint from pg_trigger join pg_proc p on p.oid = tgfoid where tgrelid = c.oid and tgname ~ '^larder_note_'),
  'runs_code', exists (
    select from pg_trigger t join pg_proc p on p.oid = tgfoid
    where tgrelid = any(array(table family)) and prosrc not like '-- larder 2 %' and proname !~ '^RI_FKey_(check|noaction|restrict)'),
  'has_row_security', relrowsecurity,
  'is_invoker', exists (select from pg_options_to_table(reloptions) where case option_name when 'security_invoker' then option_value::bool end),
  'hides_rows', row_security_active(c.oid),
  'exempt', array(
    select r.oid::bigint from pg_roles r
    where relrowsecurity and r.oid in (select proowner from pg_proc where oid >= 16384 and prosecdef)
      and (rolsuper or rolbypassrls or not relforcerowsecurity and pg_has_role(r.oid, relowner, 'usage'))),
  'policies', array(
    select polqual::text from pg_policy where relrowsecurity and polrelid = c.oid and polcmd in ('r', '*') and polqual is not null),
  'definition', (select ev_action::text from pg_rewrite where c.relkind = 'v' and ev_class = c.oid and ev_type = '1')
)::text
from pg_class c join pg_namespace n on n.oid = c.relnamespace, size
where c.oid = $1
