-- The trigger for a table with no watched column: one log row for each transaction.
create or replace function larder.changed() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp
as $$
begin
  if current_setting('larder.changed_' || tg_relid::text, true) is distinct from 'yes' then
    insert into larder.larder_log
    select pg_current_xact_id(), 0, 0, tg_relid
    where set_config('larder.changed_' || tg_relid::text, 'yes', true) is not null
      and date_part('epoch', now()) < pg_sequence_last_value('larder.larder_lease');
  end if;
  return null;
end
$$;

-- Puts a trigger on a table and on all its descendants, or mends the one that is there. With a
-- column, the trigger logs a hash of that column's old and new value.
create or replace function larder.watch(target regclass, watched name default null) returns void
language plpgsql set search_path = pg_catalog, pg_temp
as $watch$
declare
  logger name := coalesce('log_' || watched, 'changed');
  owner regrole;
  member regclass;
  present pg_trigger;
  seed bigint;
begin
  perform pg_advisory_xact_lock(hashtext('larder.install'));
  -- One function for each column name: a static reference is many times faster than EXECUTE.
  if watched is not null then
    execute format(
      'create or replace function larder.%I() returns trigger language plpgsql '
      'security definer set search_path = pg_catalog, pg_temp as %L',
      logger, format($body$
declare
  -- A tally of this transaction's rows in this table. After 64 the whole table is logged once.
  tally text := current_setting('larder.rows_' || tg_relid::text, true);
  before bigint;
  after bigint;
begin
  if length(tally) > 64 then
    return null;
  end if;
  if length(set_config('larder.rows_' || tg_relid::text, concat(tally, 'i'), true)) <= 64 then
    begin
      before := hash_array_extended(array[old.%1$I], tg_argv[0]::bigint);
      after := hash_array_extended(array[new.%1$I], tg_argv[0]::bigint);
    exception when others then
      -- The column was renamed or changed type. A null tag stands for the whole table.
      null;
    end;
  end if;
  -- Outside the block above, so that no subtransaction id is used.
  if date_part('epoch', now()) < pg_sequence_last_value('larder.larder_lease') then
    insert into larder.larder_log values (pg_current_xact_id(), before, after, tg_relid);
  end if;
  return null;
end
$body$, watched));
  end if;
  -- It runs as its owner, who must be able to write to the log for as long as the log exists.
  execute format('alter function larder.%I() owner to %s', logger,
    (select relowner::regrole from pg_class where oid = 'larder.larder_log'::regclass));
  -- Creating a partition copies the trigger, which needs this right.
  execute format('grant execute on function larder.%I() to public', logger);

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
    select t.* into present
    from pg_trigger t join pg_proc p on p.oid = t.tgfoid
    where t.tgrelid = member and p.pronamespace = 'larder'::regnamespace
      and (watched is null or p.proname = logger)
    order by t.tgenabled = 'A' desc limit 1;
    continue when present.tgenabled = 'A';

    if present.tgname is null then
      -- The seed keeps equal values of different columns apart. It also keeps trigger names
      -- apart, or attaching one watched table to another as a partition would fail.
      seed := (member::oid::bigint << 16) + coalesce(
        (select attnum from pg_attribute where attrelid = member and attname = watched), 0);
      present.tgname := 'larder_' || seed || '_' || coalesce(watched, 'table');
      execute format(
        'create trigger %I after insert or update or delete on %s '
        'for each row execute function larder.%I(%L)',
        present.tgname, member, logger, seed);
    end if;
    -- ALWAYS, so that it also fires for logical replication and under the replica role.
    execute format('alter table %s enable always trigger %I', member, present.tgname);
  end loop;
end
$watch$;

-- Usage on the schema is the one right that a serving role needs.
grant execute on function
  larder.poll(text, text), larder.renew(), larder.prune(interval)
to public;
