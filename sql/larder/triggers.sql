-- The trigger functions run with their owner's rights, in other applications' sessions. They name
-- the schema of every function, operator and type, so the writer's search path has no effect on
-- them. Pinning the path with SET would be as safe, and would slow every write.

-- The trigger for a table with no watched column: one log row for each transaction.
create or replace function larder.note_table() returns trigger
language plpgsql security definer
as $$
declare
  flag pg_catalog.text := pg_catalog.concat('larder.noted_', tg_relid);
begin
  if pg_catalog.current_setting(flag, true) operator(pg_catalog.=) 'yes' then
    return null;
  end if;
  flag := pg_catalog.set_config(flag, 'yes', true);
  if pg_catalog.date_part('epoch', pg_catalog.now())
    operator(pg_catalog.<) pg_catalog.pg_sequence_last_value('larder.larder_logs_until') then
    insert into larder.larder_changes values (pg_catalog.pg_current_xact_id(), 0, 0, tg_relid);
  end if;
  return null;
end
$$;

-- The source of the trigger function for one column. Each column gets its own, because a static
-- reference is many times faster than EXECUTE.
create or replace function larder.trigger_source(watched name, seed bigint) returns text
language sql immutable set search_path = pg_catalog, pg_temp
as $source$ select format($body$
declare
  before pg_catalog.int8;
  after pg_catalog.int8;
  tally pg_catalog.text;
begin
  -- Rows are tallied in a setting that ends with the transaction, one character for each. Most
  -- transactions are small, so the first 32 rows share one tally and only later ones go by table.
  if pg_catalog.length(pg_catalog.current_setting('larder.tally', true)) operator(pg_catalog.>=) 32 then
    tally := pg_catalog.current_setting(pg_catalog.concat('larder.tally_', tg_relid), true);
    if pg_catalog.length(tally) operator(pg_catalog.>) 32 then
      return null;
    end if;
    tally := pg_catalog.set_config(
      pg_catalog.concat('larder.tally_', tg_relid), pg_catalog.concat(tally, 'i'), true);
  else
    tally := pg_catalog.set_config(
      'larder.tally', pg_catalog.concat(pg_catalog.current_setting('larder.tally', true), 'i'), true);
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
    operator(pg_catalog.<) pg_catalog.pg_sequence_last_value('larder.larder_logs_until') then
    insert into larder.larder_changes values (pg_catalog.pg_current_xact_id(), before, after, tg_relid);
  end if;
  return null;
end
$body$, watched, seed) $source$;

-- Puts a trigger on a table and on all its descendants, or mends the one that is there. With a
-- column, the trigger logs a hash of that column's old and new value.
create or replace function larder.watch_table(target regclass, watched name default null) returns void
language plpgsql set search_path = pg_catalog, pg_temp
as $$
declare
  owner regrole;
  member regclass;
  present record;
  logger name;
  seed bigint;
  source text;
begin
  perform pg_advisory_xact_lock(hashtext('larder.install'));

  -- pg_dump fails on a table that it cannot read, and owners run it.
  for owner in
    select relowner::regrole from pg_class where oid = target
    union select datdba::regrole from pg_database where datname = current_database()
  loop
    if not has_table_privilege(owner, 'larder.larder_changes', 'select') then
      execute format(
        'grant usage on schema larder to %1$s; grant select on larder.larder_changes, larder.larder_epoch, '
        'larder.larder_snapshots, larder.larder_logs_until to %1$s', owner);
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
    select t.tgname, t.tgenabled, p.proname, p.prosrc, encode(t.tgargs, 'escape') as arguments into present
    from pg_trigger t join pg_proc p on p.oid = t.tgfoid
    where t.tgrelid = member and p.pronamespace = 'larder'::regnamespace
      and p.proname ~ '^note_'
      and (watched is null or substring(p.proname from '^note_[0-9]+_(.*)') = watched)
    order by t.tgenabled = 'A' desc limit 1;
    if watched is not null and present.tgname is not null then
      source := larder.trigger_source(watched, substring(present.arguments from '^[0-9]+')::bigint);
      if source <> present.prosrc then
        execute format(
          'create or replace function larder.%I() returns trigger language plpgsql security definer as %L',
          present.proname, source);
      end if;
    end if;
    continue when present.tgenabled = 'A';

    if present.tgname is null then
      -- The seed keeps equal values of different columns apart.
      seed := (member::oid::bigint << 24) + coalesce(hashtext(watched) & 16777215, 0);
      logger := coalesce('note_' || member::oid || '_' || watched, 'note_table');
      if watched is not null then
        execute format(
          'create or replace function larder.%I() returns trigger language plpgsql security definer as %L',
          logger, larder.trigger_source(watched, seed));
        -- It runs as its owner, who must be able to write to the log for as long as the log exists.
        execute format('alter function larder.%I() owner to %s', logger,
          (select relowner::regrole from pg_class where oid = 'larder.larder_changes'::regclass));
      end if;
      -- Creating a partition copies the trigger, which needs this right.
      execute format('grant execute on function larder.%I() to public', logger);
      -- With equal trigger names, one watched table could not be attached to another as a partition.
      present.tgname := 'larder' || member::oid || coalesce('_' || watched, '');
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
