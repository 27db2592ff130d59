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
