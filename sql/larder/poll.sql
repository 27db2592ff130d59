-- The number of finished transactions: it rises with every commit.
create or replace function larder.position_of(snapshot pg_snapshot) returns bigint
language sql immutable
return pg_snapshot_xmax(snapshot)::text::bigint
  - coalesce(cardinality(string_to_array(split_part(snapshot::text, ':', 3), ',')), 0);

-- The bodies that name a table are text, so that a dump without those tables can be restored.

-- Differs after a restart, a failover, a restore, a clone, a TRUNCATE of the log, or a time at which
-- the triggers found it locked, closed by row security, or under another owner.
create or replace function larder.server_identity() returns table (identity text)
language sql stable as $$
  select concat_ws(' ', date_part('epoch', pg_postmaster_start_time())::numeric, current_database(),
    pg_relation_filepath(oid), relowner, relforcerowsecurity, pg_sequence_last_value('larder.larder_last_gap'))
  from pg_class where oid = 'larder.larder_changes'::regclass
$$;

-- The epoch, unless log rows may have been lost or skipped since it began. Readers stop trusting
-- the log 5 minutes before writers stop filling it, so a small step of the server's clock opens no gap.
create or replace function larder.unbroken_epoch() returns table (epoch uuid, lease bigint, complete_from xid8)
language sql stable as $$
  select e.epoch, e.lease, e.complete_from from larder.larder_epoch e
  where e.identity = (select * from larder.server_identity()) and e.xmin = e.written_by::xid
    and (select count(*) from larder.larder_epoch) = 1
    and date_part('epoch', statement_timestamp()) < e.lease - 300
$$;

-- Whether a transaction older than `first` is open, and not known to be in another database.
create or replace function larder.has_older_writer(first xid8) returns boolean
language sql stable as $$
  select exists (
    select from pg_snapshot_xip(pg_current_snapshot()) as open (id)
    where id < first and not exists (
      select from pg_stat_activity where backend_xid = id::xid and datname <> current_database()
      union all
      select from pg_prepared_xacts where transaction = id::xid and database <> current_database()))
$$;

-- The log rows that `until` sees and `since` did not. The upper bound keeps the scan away from
-- the rows of transactions that are still open.
create or replace function larder.changes_between(since pg_snapshot, until pg_snapshot)
returns table (table_id integer, mask bigint, tags bigint[])
language sql stable as $$
  select table_id, mask, tags from larder.larder_changes
  where xid >= pg_snapshot_xmax(since) and xid < pg_snapshot_xmax(until)
  union all
  select log.* from pg_snapshot_xip(since) as was_open (xid)
  cross join lateral (select table_id, mask, tags from larder.larder_changes where xid = was_open.xid offset 0) as log
  where pg_visible_in_snapshot(was_open.xid, until)
$$;

-- What changed since the caller's last poll. It is STABLE, so all of it reads one snapshot.
-- `status` is 'live', 'renew' (call renew_lease first), 'waiting' (for older transactions) or 'gone'.
create or replace function larder.read_changes(
  known_epoch text, since_text text,
  out status text, out epoch text, out snapshot text, out "position" bigint, out horizon bigint,
  out table_ids integer[], out masks bigint[], out tags bigint[]
)
language plpgsql stable security definer
set search_path = pg_catalog, pg_temp
-- A plan that was made while the log was empty would scan all of it later.
set enable_seqscan = off
set enable_bitmapscan = off
set jit = off
set plan_cache_mode = force_generic_plan
as $$
declare
  until pg_snapshot := pg_current_snapshot();
  since pg_snapshot;
  oldest pg_snapshot;
  most constant bigint := 800000;
  found_tags bigint;
begin
  snapshot := until;
  "position" := larder.position_of(until);
  select s.epoch, case when pg_snapshot_xmin(until) >= s.complete_from then 'live' else 'unsure' end
  into epoch, status
  from larder.unbroken_epoch() s
  where s.complete_from is not null and pg_sequence_last_value('larder.larder_logs_until') >= s.lease;
  if larder.schema_version() <> 2 then
    status := 'gone';
    return;
  elsif status = 'unsure' then
    status := case when larder.has_older_writer((select complete_from from larder.larder_epoch)) then 'waiting' else 'renew' end;
    return;
  elsif status is distinct from 'live' then
    status := coalesce(status, 'renew');
    return;
  elsif epoch = known_epoch and snapshot = since_text then
    return;
  end if;

  select c.snapshot into oldest from larder.larder_snapshots c
  where c.epoch = read_changes.epoch::uuid order by c.taken_at limit 1;
  horizon := larder.position_of(oldest);
  since := case when epoch = known_epoch then since_text::pg_snapshot else oldest end;
  select array_agg(c.table_id), array_agg(c.mask), array_agg(c.tag), count(*) into table_ids, masks, tags, found_tags
  from (
    select l.table_id, l.mask, unnest(coalesce(l.tags, '{null}')) as tag
    from larder.changes_between(since, until) l limit most + 1
  ) c;

  -- After a long pause the answer is kept small by dropping repeats, and reporting the busiest tables as a whole.
  if found_tags > most then
    with changes as materialized (
      select distinct l.table_id, l.mask, unnest(coalesce(l.tags, '{null}')) as tag from larder.changes_between(since, until) l
    ),
    counts as (select table_id, bit_or(mask) as mask, count(*) from changes group by 1),
    busy as (
      select table_id, mask
      from (select *, sum(count) over (order by count, table_id) as running from counts) ranked
      where running > most
    )
    select array_agg(c.table_id), array_agg(c.mask), array_agg(c.tag) into table_ids, masks, tags
    from (
      select * from changes where table_id not in (select table_id from busy)
      union all
      select table_id, mask, null from busy
    ) c;
  end if;
end
$$;

-- The versions of catalog objects, as the caller sees them. In a function, the large plan is kept even
-- behind a pooler, and is not started for a poll that finds no commit. Routes are inspected with the
-- same text, so a change to it needs a new version of this schema.
create or replace function larder.catalog_versions(oid[], text[], oid[]) returns bigint[]
language plpgsql stable as $versions$
begin
  return {versions};
end
$versions$;
