-- Keeps the triggers logging for another 15 minutes, and starts a new epoch if log rows may
-- have been lost or skipped.
create or replace function larder.renew_lease() returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp
as $$
declare
  before pg_snapshot := pg_current_snapshot();
  unbroken uuid;
  renewed bigint;
  begun uuid := gen_random_uuid();
begin
  perform pg_advisory_xact_lock(hashtext('larder.state'));
  -- If anyone else has set the lease, as a restore does, the triggers may have been silent.
  select epoch into unbroken from larder.unbroken_epoch()
  where lease = pg_sequence_last_value('larder.larder_logs_until')
    and date_part('epoch', clock_timestamp()) < lease - 300;
  renewed := setval('larder.larder_logs_until', date_part('epoch', clock_timestamp() + '15 minutes')::bigint);

  -- A new epoch is completed by a second call, whose transaction id is newer than that of
  -- every writer that saw the old lease.
  -- A third lets it begin while only other databases have older transactions.
  update larder.larder_epoch
  set lease = renewed, written_by = pg_current_xact_id(), complete_from = case
    when complete_from is null then pg_current_xact_id()
    when larder.has_older_writer(complete_from) then complete_from
    else '0' end
  where epoch = unbroken;
  if found then
    return;
  end if;

  perform pg_advisory_xact_lock(hashtext('larder.checkpoints'));
  delete from larder.larder_epoch where true;
  delete from larder.larder_snapshots where true;
  -- A restore brings rows from another server's future, which pruning would never reach.
  delete from larder.larder_changes where xid >= pg_snapshot_xmax(pg_current_snapshot());
  insert into larder.larder_snapshots values (begun, clock_timestamp(), before);
  insert into larder.larder_epoch values (begun, (select * from larder.server_identity()), renewed, pg_current_xact_id(), null);
end
$$;

-- Deletes the log rows of commits older than `keep`, and returns how many.
create or replace function larder.prune_changes(keep interval default '5 minutes') returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp
as $$
declare
  horizon record;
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

  insert into larder.larder_snapshots
  select e.epoch, clock_timestamp(), pg_current_snapshot() from larder.larder_epoch e
  where not exists (
    select from larder.larder_snapshots s
    where s.epoch = e.epoch and s.taken_at > clock_timestamp() - least(keep, '20 seconds'));
  delete from larder.larder_snapshots where epoch not in (select epoch from larder.larder_epoch);

  select * into horizon from larder.larder_snapshots
  where taken_at <= clock_timestamp() - keep order by taken_at desc limit 1;
  delete from larder.larder_snapshots where taken_at < horizon.taken_at;
  delete from larder.larder_changes
  where xid < pg_snapshot_xmax(horizon.snapshot) and pg_visible_in_snapshot(xid, horizon.snapshot);
  get diagnostics deleted = row_count;
  return deleted;
end
$$;

-- The name for cron, which is the same in every version.
create or replace function larder.prune(keep interval default '5 minutes') returns bigint
language sql as 'select larder.prune_changes(keep)';

-- On a first install no trigger exists yet, so no older transaction has anything to log.
do $$
begin
  if to_regprocedure('larder.schema_version()') is null and not exists (select from larder.larder_epoch)
    and not exists (select from pg_proc where proname ~ '^larder_note_') then
    perform larder.renew_lease();
    update larder.larder_epoch set complete_from = '0' where true;
  end if;
end
$$;
