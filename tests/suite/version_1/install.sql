-- The change log. Creating any of this a second time would lock the log against writers,
-- so it is all skipped when the log exists.
--
-- The names repeat `larder` because a role of that name has this schema first on its search
-- path, where they would hide the application's own tables.
do $install$
begin
  perform pg_advisory_xact_lock(hashtext('larder.install'));
  if to_regclass('larder.larder_log') is not null then
    return;
  end if;

  create schema if not exists larder;

  -- One row for each changed row. Null tags stand for every row of the table.
  create unlogged table larder.larder_log (
    xid xid8 not null,
    old_tag bigint,
    new_tag bigint,
    relid oid not null
  );
  create index on larder.larder_log (xid);

  -- Past snapshots. The oldest is the horizon: every commit that it cannot see is in the log.
  create unlogged table larder.larder_checkpoints (
    taken_at timestamptz not null,
    snapshot pg_snapshot not null
  );

  -- One row. It is unlogged like the log, so a crash that empties one empties both.
  create unlogged table larder.larder_state (
    epoch uuid not null,
    identity text not null,
    trusted_until timestamptz not null,
    -- Transactions older than this may have written without leaving log rows.
    complete_from xid8
  );

  -- The Unix time at which the triggers stop logging. It is a sequence because writers must
  -- see its latest value whatever their isolation level, and take no predicate lock.
  create sequence larder.larder_lease;

  -- Default privileges must not let other roles read or forge the log.
  execute (
    select coalesce(string_agg(distinct format(
      'revoke all on larder.%I from %s;', c.relname,
      case when acl.grantee = 0 then 'public' else acl.grantee::regrole::text end), ' '), '')
    from pg_class c, aclexplode(c.relacl) acl
    where c.relnamespace = 'larder'::regnamespace and acl.grantee <> c.relowner
  );
end
$install$;

-- The number of finished transactions: it rises with every commit.
create or replace function larder.position(snapshot pg_snapshot) returns bigint
language sql immutable
return pg_snapshot_xmax(snapshot)::text::bigint
  - coalesce(cardinality(string_to_array(split_part(snapshot::text, ':', 3), ',')), 0);

-- Differs after a restart, a failover, a restore, a clone, or a TRUNCATE of the log.
create or replace function larder.identity() returns text
language sql stable
return concat_ws(' ',
  date_part('epoch', pg_postmaster_start_time())::numeric,
  current_database(),
  pg_relation_filepath('larder.larder_log'));

-- The log rows that `until` sees and `since` did not. The upper bound keeps the scan away from
-- the rows of transactions that are still open.
create or replace function larder.changes(since pg_snapshot, until pg_snapshot)
returns setof larder.larder_log
language sql stable
begin atomic
  select * from larder.larder_log
  where xid >= pg_snapshot_xmax(since) and xid < pg_snapshot_xmax(until)
  union all
  select log.* from pg_snapshot_xip(since) as was_open (xid)
  cross join lateral (select * from larder.larder_log where xid = was_open.xid offset 0) as log
  where pg_visible_in_snapshot(was_open.xid, until);
end;

-- What changed since the caller's last poll. It is STABLE, so all of it reads one snapshot.
-- `status` is 'live', 'renew' (call larder.renew first) or 'waiting' (for older transactions).
create or replace function larder.poll(
  known_epoch text, since_text text,
  out status text, out epoch text, out snapshot text, out "position" bigint, out horizon bigint,
  out relids oid[], out old_tags bigint[], out new_tags bigint[]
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
begin
  snapshot := until;
  "position" := larder.position(until);
  select s.epoch, case when pg_snapshot_xmin(until) >= s.complete_from then 'live' else 'waiting' end
  into epoch, status
  from larder.larder_state s
  where s.identity = larder.identity() and clock_timestamp() < s.trusted_until
    and s.complete_from is not null;
  if status is distinct from 'live' then
    status := coalesce(status, 'renew');
    return;
  elsif epoch = known_epoch and snapshot = since_text then
    return;
  end if;

  select c.snapshot into oldest from larder.larder_checkpoints c order by c.taken_at limit 1;
  horizon := larder.position(oldest);
  since := case when epoch = known_epoch then since_text::pg_snapshot else oldest end;
  select array_agg(c.relid), array_agg(c.old_tag), array_agg(c.new_tag)
  into relids, old_tags, new_tags
  from (select * from larder.changes(since, until) limit 50001) c;

  -- After a long pause the answer is kept small by reporting the busiest tables as a whole.
  if cardinality(relids) > 50000 then
    with counts as (select relid, count(*) from larder.changes(since, until) group by relid),
    busy as (
      select relid
      from (select relid, sum(count) over (order by count, relid) as running from counts) ranked
      where running > 50000
    )
    select array_agg(c.relid), array_agg(c.old_tag), array_agg(c.new_tag)
    into relids, old_tags, new_tags
    from (
      select relid, old_tag, new_tag from larder.changes(since, until)
      where relid not in (select relid from busy)
      union all
      select relid, null, null from busy
    ) c;
  end if;
end
$$;

-- Keeps the triggers logging for another 15 minutes, and starts a new epoch if log rows may
-- have been lost or skipped. Readers stop trusting the log 5 minutes before writers stop
-- filling it, so a small step of the server's clock opens no gap.
create or replace function larder.renew() returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp
as $$
declare
  before pg_snapshot := pg_current_snapshot();
  renewed_at timestamptz;
begin
  perform pg_advisory_xact_lock(hashtext('larder.state'));
  renewed_at := clock_timestamp();
  perform setval('larder.larder_lease', date_part('epoch', renewed_at + '15 minutes')::bigint);

  -- A new epoch is completed by a second call, whose transaction id is newer than that of
  -- every writer that saw the old lease.
  update larder.larder_state
  set trusted_until = renewed_at + '10 minutes',
      complete_from = coalesce(complete_from, pg_current_xact_id())
  where identity = larder.identity() and clock_timestamp() < trusted_until;
  if found then
    return;
  end if;

  perform pg_advisory_xact_lock(hashtext('larder.checkpoints'));
  delete from larder.larder_state where true;
  delete from larder.larder_checkpoints where true;
  -- A restore brings rows from another server's future, which pruning would never reach.
  delete from larder.larder_log where xid >= pg_snapshot_xmax(pg_current_snapshot());
  insert into larder.larder_checkpoints values (renewed_at, before);
  insert into larder.larder_state
  values (gen_random_uuid(), larder.identity(), renewed_at + '10 minutes', null);
end
$$;

-- Deletes the log rows of commits older than `keep`, and returns how many.
create or replace function larder.prune(keep interval default '5 minutes') returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp
as $$
declare
  horizon larder.larder_checkpoints;
  deleted bigint;
begin
  -- A serializable reader of the log can abort a writer, and a snapshot counts its own
  -- transaction as finished.
  if current_setting('transaction_isolation') <> 'read committed'
    or pg_current_xact_id_if_assigned() is not null then
    raise exception 'call larder.prune() in a READ COMMITTED transaction of its own';
  end if;
  if not pg_try_advisory_xact_lock(hashtext('larder.checkpoints')) then
    return 0;
  end if;

  insert into larder.larder_checkpoints
  select clock_timestamp(), pg_current_snapshot()
  where not exists (
    select from larder.larder_checkpoints where taken_at > clock_timestamp() - least(keep, '20 seconds'));

  select * into horizon from larder.larder_checkpoints
  where taken_at <= clock_timestamp() - keep order by taken_at desc limit 1;
  delete from larder.larder_checkpoints where taken_at < horizon.taken_at;
  delete from larder.larder_log
  where xid < pg_snapshot_xmax(horizon.snapshot) and pg_visible_in_snapshot(xid, horizon.snapshot);
  get diagnostics deleted = row_count;
  return deleted;
end
$$;

-- On a first install no trigger exists yet, so no older transaction has anything to log.
do $$
begin
  if pg_sequence_last_value('larder.larder_lease') is null then
    perform larder.renew();
    update larder.larder_state set complete_from = '0' where true;
  end if;
end
$$;

-- The trigger functions run with their owner's rights, in other applications' sessions. They name
-- the schema of every function, operator and type, so the writer's search path has no effect on
-- them. Pinning the path with SET would be as safe, and would slow every write.

-- The trigger for a table with no watched column: one log row for each transaction.
create or replace function larder.changed() returns trigger
language plpgsql security definer
as $$
declare
  flag pg_catalog.text := pg_catalog.concat('larder.changed_', tg_relid);
begin
  if pg_catalog.current_setting(flag, true) operator(pg_catalog.=) 'yes' then
    return null;
  end if;
  flag := pg_catalog.set_config(flag, 'yes', true);
  if pg_catalog.date_part('epoch', pg_catalog.now())
    operator(pg_catalog.<) pg_catalog.pg_sequence_last_value('larder.larder_lease') then
    insert into larder.larder_log values (pg_catalog.pg_current_xact_id(), 0, 0, tg_relid);
  end if;
  return null;
end
$$;

-- The source of the trigger function for one column. Each column gets its own, because a static
-- reference is many times faster than EXECUTE.
create or replace function larder.logger_source(watched name, seed bigint) returns text
language sql immutable set search_path = pg_catalog, pg_temp
as $source$ select format($body$
declare
  before pg_catalog.int8;
  after pg_catalog.int8;
  tally pg_catalog.text;
begin
  -- Rows are tallied in a setting that ends with the transaction, one character for each. Most
  -- transactions are small, so the first 32 rows share one tally and only later ones go by table.
  if pg_catalog.length(pg_catalog.current_setting('larder.rows', true)) operator(pg_catalog.>=) 32 then
    tally := pg_catalog.current_setting(pg_catalog.concat('larder.rows_', tg_relid), true);
    if pg_catalog.length(tally) operator(pg_catalog.>) 32 then
      return null;
    end if;
    tally := pg_catalog.set_config(
      pg_catalog.concat('larder.rows_', tg_relid), pg_catalog.concat(tally, 'i'), true);
  else
    tally := pg_catalog.set_config(
      'larder.rows', pg_catalog.concat(pg_catalog.current_setting('larder.rows', true), 'i'), true);
  end if;
  -- Null tags stand for the whole table. They are the last that a bulk write logs.
  if pg_catalog.length(tally) operator(pg_catalog.<=) 32 then
    begin
      before := pg_catalog.hash_array_extended(array[old.%1$I], %2$s);
      after := pg_catalog.hash_array_extended(array[new.%1$I], %2$s);
    exception when others then
      -- The column was renamed, was dropped, or has another type.
      null;
    end;
  end if;
  -- Outside the block above, so that no subtransaction id is used.
  if pg_catalog.date_part('epoch', pg_catalog.now())
    operator(pg_catalog.<) pg_catalog.pg_sequence_last_value('larder.larder_lease') then
    insert into larder.larder_log values (pg_catalog.pg_current_xact_id(), before, after, tg_relid);
  end if;
  return null;
end
$body$, watched, seed) $source$;

-- Puts a trigger on a table and on all its descendants, or mends the one that is there. With a
-- column, the trigger logs a hash of that column's old and new value.
create or replace function larder.watch(target regclass, watched name default null) returns void
language plpgsql set search_path = pg_catalog, pg_temp
as $$
declare
  owner regrole;
  member regclass;
  present record;
  logger name;
  seed bigint;
begin
  perform pg_advisory_xact_lock(hashtext('larder.install'));

  -- pg_dump fails on a table that it cannot read, and owners run it.
  for owner in
    select relowner::regrole from pg_class where oid = target
    union select datdba::regrole from pg_database where datname = current_database()
  loop
    if not has_table_privilege(owner, 'larder.larder_log', 'select') then
      execute format(
        'grant usage on schema larder to %1$s; grant select on larder.larder_log, larder.larder_state, '
        'larder.larder_checkpoints, larder.larder_lease to %1$s', owner);
    end if;
  end loop;

  for member in
    with recursive family (oid, depth) as (
      select target::oid, 0
      union
      select inhrelid, depth + 1 from pg_inherits join family on inhparent = family.oid
    )
    select oid from family join pg_class using (oid) where relkind in ('r', 'p') order by depth
  loop
    select t.tgname, t.tgenabled into present
    from pg_trigger t join pg_proc p on p.oid = t.tgfoid
    where t.tgrelid = member and p.pronamespace = 'larder'::regnamespace
      and p.prosrc like '%larder.larder_log%'
      and (watched is null or substring(p.proname from '^log_[0-9]+_(.*)') = watched)
    order by t.tgenabled = 'A' desc limit 1;
    continue when present.tgenabled = 'A';

    if present.tgname is null then
      -- The seed keeps equal values of different columns apart.
      seed := (member::oid::bigint << 24) + coalesce(hashtext(watched) & 16777215, 0);
      logger := coalesce('log_' || member::oid || '_' || watched, 'changed');
      if watched is not null then
        execute format(
          'create or replace function larder.%I() returns trigger language plpgsql security definer as %L',
          logger, larder.logger_source(watched, seed));
        -- It runs as its owner, who must be able to write to the log for as long as the log exists.
        execute format('alter function larder.%I() owner to %s', logger,
          (select relowner::regrole from pg_class where oid = 'larder.larder_log'::regclass));
      end if;
      -- Creating a partition copies the trigger, which needs this right.
      execute format('grant execute on function larder.%I() to public', logger);
      -- With equal trigger names, one watched table could not be attached to another as a partition.
      present.tgname := 'larder_' || member::oid || coalesce('_' || watched, '');
      execute format(
        'create trigger %I after insert or update or delete on %s '
        'for each row execute function larder.%I(%L)',
        present.tgname, member, logger, seed);
    end if;
    -- ALWAYS, so that it also fires for logical replication and under the replica role.
    execute format('alter table %s enable always trigger %I', member, present.tgname);
  end loop;
end
$$;

-- Usage on the schema is the one right that a serving role needs.
grant execute on function
  larder.poll(text, text), larder.renew(), larder.prune(interval)
to public;

-- If a busy table makes this time out, run it again.
set lock_timeout = '50ms';
select larder.watch('public.items', 'grp');
select larder.watch('public.notes');
reset lock_timeout;
