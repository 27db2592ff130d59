-- Each watched table has a trigger function of its own, because a static reference to a column
-- is many times faster than EXECUTE. The function's first line says what it logs:
--   id       the table in the log
--   table    its OID when the function was made
--   keys     the columns whose values are hashed into tags, each with its seed
--   bits     the column behind each bit of the mask. Those from the 61st on share a bit. Every update has bit 61.
--   skipped  the columns whose changes alone are not logged
create or replace function larder.trigger_header(source text) returns jsonb
language sql immutable strict set search_path = pg_catalog, pg_temp
return substring(source from '^-- larder 2 ([^\r\n]*)')::jsonb;

-- Always in quotes, because PL/pgSQL reserves words that SQL does not.
create or replace function larder.quoted(name text) returns text
language sql immutable strict set search_path = pg_catalog, pg_temp
return '"' || replace(name, '"', '""') || '"';

-- The function runs with its owner's rights, in other applications' sessions. It names the schema of
-- every function, operator and type, so the writer's search path has no effect on it. Pinning the path
-- with SET would be as safe, and would slow every write.
create or replace function larder.trigger_source(header jsonb) returns text
language plpgsql stable set search_path = pg_catalog, pg_temp
as $source$
declare
  -- Naming the table makes open sessions plan an expression again when a column's type or collation changes.
  replan text := format('case when %L::pg_catalog.regclass is not null then', header ->> 'table');
  tags text;
  mask text;
  ignore text;
  counter text := quote_literal('larder.rows_' || (header ->> 'id'));
  -- The other trigger's WHEN has counted inserts and deletes.
  count_update text := format($$counted := pg_catalog.set_config(%1$s, least(pg_catalog.int4pl(
        pg_catalog.concat('0', pg_catalog.current_setting(%1$s, true))::pg_catalog.int4, 1), 5001)::pg_catalog.text, true);$$, counter);
  -- Row 5,001 stands for the whole table, and is the last that its transaction logs.
  find_tags text;
  may_log constant text := $$pg_catalog.date_part('epoch', pg_catalog.now())
        operator(pg_catalog.<) pg_catalog.pg_sequence_last_value('larder.larder_logs_until')
      and pg_catalog.has_table_privilege('larder.larder_changes'::pg_catalog.regclass, 'insert')
      and not pg_catalog.row_security_active('larder.larder_changes'::pg_catalog.regclass)$$;
begin
  select string_agg(format('pg_catalog.hash_array_extended(array[%s.%s], %s)', side, larder.quoted(key), value), E',\n      ' order by key, side)
  into tags from jsonb_each_text(header -> 'keys'), unnest(array['old', 'new']) as side;
  find_tags := format($$if pg_catalog.current_setting(%s, true) operator(pg_catalog.=) '5001' then
      counted := pg_catalog.set_config('larder.whole_%s', 'yes', true);
      mask := null;
    else
      %s
    end if;$$, counter, header ->> 'id', format('tags := %s array[', replan) || tags || '] end;');

  select string_agg(format('case when pg_catalog.record_image_ne(row(%s), row(%s)) then %s else 0::pg_catalog.int8 end',
    olds, news, 1::bigint << bit), E'\n        operator(pg_catalog.|) ' order by bit)
  into mask from (
    select least(place::int - 1, 60), string_agg('old.' || larder.quoted(name), ', '), string_agg('new.' || larder.quoted(name), ', ')
    from jsonb_array_elements_text(header -> 'bits') with ordinality as b (name, place) where name is not null group by 1
  ) as bits (bit, olds, news);

  -- The rest of the row is compared, so that a column that is added later counts. A domain may refuse null.
  select string_agg(format(
    case t.typtype when 'd' then 'new.%1$s := %2$s old.%1$s end;' else 'old.%1$s := null; new.%1$s := null;' end,
    larder.quoted(attname), replan),
    E'\n      ' order by attnum) || E'\n      if pg_catalog.record_image_eq(old, new) then return null; end if;'
  into ignore from pg_attribute join pg_type t on t.oid = atttypid
  where attrelid = (header ->> 'table')::oid and header -> 'skipped' ? attname;

  return format($body$-- larder 2 %1$s
declare
  mask pg_catalog.int8;
  tags pg_catalog.int8[];
  counted pg_catalog.text;
begin
  if pg_catalog.current_setting('larder.whole_%2$s', true) operator(pg_catalog.=) 'yes' then return null; end if;
  -- Nothing in here may fail the write: not a column that is gone, nor a log that is.
  begin
    if tg_op operator(pg_catalog.=) 'UPDATE' then
      %3$s
      %4$s
      mask := %5$s %6$s end;
    end if;
    %7$s
    if (%8$s) is not true then return null; end if;
    lock larder.larder_changes in row exclusive mode nowait;
  exception when others then
    mask := null;
    tags := null;
    begin
      if (%8$s) is not true then return null; end if;
      lock larder.larder_changes in row exclusive mode nowait;
    exception when lock_not_available then
      -- REINDEX or VACUUM FULL has the log, or waits for it. The write goes on, and ends the epoch instead.
      begin
        perform pg_catalog.setval('larder.larder_last_gap', pg_catalog.pg_current_xact_id()::pg_catalog.text::pg_catalog.int8),
          pg_catalog.set_config('larder.whole_%2$s', 'yes', true);
      exception when others then
        null;
      end;
      return null;
    when others then
      return null;
    end;
    begin
      if tg_op operator(pg_catalog.=) 'UPDATE' then
        %4$s
      end if;
    exception when others then
      null;
    end;
    begin
    %7$s
    exception when others then
      null;
    end;
  end;
  -- Outside the block, so that no subtransaction id is used.
  insert into larder.larder_changes values (pg_catalog.pg_current_xact_id(), coalesce(mask, -1), %2$s, tags);
  return null;
end
$body$, header, header ->> 'id', ignore, count_update, replan, concat_ws(' operator(pg_catalog.|) ', 1::bigint << 61, mask), find_tags, may_log);
end
$source$;

-- The function of the table's own triggers, as opposed to one that it has from a parent.
create or replace function larder.own_trigger_function(target regclass) returns regprocedure
language sql stable set search_path = pg_catalog, pg_temp
return (
  select p.oid from pg_trigger t join pg_proc p on p.oid = t.tgfoid
  where t.tgrelid = target and p.prosrc like '-- larder 2 %' and not exists (
    select from pg_inherits join pg_trigger above on above.tgrelid = inhparent where inhrelid = target and above.tgfoid = p.oid)
  order by p.oid limit 1
);

-- The columns that lead an index of the table or of a partition, and whose types suit a key.
create or replace function larder.indexed_columns(target regclass) returns text[]
language sql stable set search_path = pg_catalog, pg_temp
return array(
  select distinct attname::text from pg_index
  join pg_attribute on (attrelid, attnum) = (indrelid, indkey[0])
  join pg_type t on t.oid = atttypid
  join pg_type base on base.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
  where (indrelid = target or indrelid in (select relid from pg_partition_tree(target)))
    and (base.typtype = 'e' or base.typname in ('int2', 'int4', 'int8', 'numeric', 'text', 'varchar', 'bpchar', 'citext', 'uuid', 'date', 'bytea'))
);

-- What the trigger of `target` must log, given what it logs now. `columns` is null for all of them.
create or replace function larder.widened_header(target regclass, header jsonb, keys text[], columns text[], narrows boolean)
returns jsonb language sql stable set search_path = pg_catalog, pg_temp
begin atomic
  with present (name, number, is_key, is_skipped) as (
    select attname::text, attnum, is_key,
      not is_key and attname <> all(columns) and columns is not null and (narrows or header -> 'skipped' ? attname)
    from pg_attribute, lateral (select attname = any(keys) or not narrows and header -> 'keys' ? attname) as k (is_key)
    where attrelid = target and attnum > 0 and not attisdropped and attgenerated <> 'v'
  ),
  -- A bit never gets another meaning, so one whose column is gone stays empty.
  bits (name, place) as (
    select (select name from present where name = old.name and not is_skipped), place
    from jsonb_array_elements_text(header -> 'bits') with ordinality as old (name, place)
    union all
    select name, 1e6 + number from present where not is_skipped and not header -> 'bits' ? name
  )
  select header || jsonb_build_object(
    'table', target::oid::bigint,
    -- The seed keeps equal values of different columns apart.
    'keys', (select coalesce(jsonb_object_agg(name, hashtextextended(name, (header ->> 'id')::bigint) & x'7fffffffffff'::bigint), '{}')
      from present where is_key),
    'bits', (select coalesce(jsonb_agg(name order by place), '[]') from bits),
    'skipped', (select coalesce(jsonb_agg(name order by number), '[]') from present where is_skipped));
end;

-- Puts a trigger on a table and on all its descendants, or mends and widens the one that is there.
-- With `narrows` it logs no more than is asked for here. It returns null, or why the table refuses.
create or replace function larder.watch_table(
  target regclass, keys text[] default '{}', columns text[] default null, narrows boolean default false
) returns text
language plpgsql set search_path = pg_catalog, pg_temp
as $$
declare
  log_owner regrole := (select relowner from pg_class where oid = 'larder.larder_changes'::regclass);
  owner regrole;
  member regclass;
  present record;
  routine text;
  header jsonb;
  source text;
  -- WHEN runs with the writer's rights.
  may_count boolean := has_function_privilege('public', 'set_config(text, text, boolean)', 'execute');
  id integer := target::oid::bigint % 2000000000;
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
        'larder.larder_snapshots, larder.larder_logs_until, larder.larder_last_gap to %1$s', owner);
    end if;
  end loop;

  select oid::regprocedure::text as routine, prosrc, proowner into present
  from pg_proc where oid = larder.own_trigger_function(target);
  routine := present.routine;
  header := larder.trigger_header(present.prosrc);
  if routine is null then
    -- A restore brings names that were made from other OIDs.
    while exists (select from pg_proc where proname = 'larder_note_' || id) loop
      id := id + 1;
    end loop;
    header := jsonb_build_object('id', id, 'keys', '{}'::jsonb, 'bits', '[]'::jsonb, 'skipped', '[]'::jsonb);
    -- Beside the table, so that a dump of its schema alone can be restored.
    select format('%s.larder_note_%s()', case
      when has_schema_privilege(relnamespace, 'create') then relnamespace::regnamespace else 'larder' end, id)
    into routine from pg_class where oid = target;
  end if;
  id := header ->> 'id';
  source := larder.trigger_source(larder.widened_header(target, header, keys, columns, narrows or present.routine is null));

  if source is distinct from present.prosrc then
    -- Otherwise an open transaction could commit what the narrower function skipped.
    execute format('lock table %s in share row exclusive mode', target);
    execute format('create or replace function %s returns trigger language plpgsql security definer as %L', routine, source);
  end if;
  -- It runs as its owner, who must be able to write to the log for as long as the log exists.
  if present.proowner is distinct from log_owner then
    execute format('alter function %s owner to %s', routine, log_owner);
  end if;
  -- Creating a partition copies the trigger, which needs this right. The owner's outlasts a revoke from everyone.
  select relowner into owner from pg_class where oid = target;
  if present.routine is null or not has_function_privilege('public', routine, 'execute') then
    execute format('grant execute on function %s to public, %s', routine, owner);
  end if;

  for member in
    with recursive family (oid, depth) as (
      select target::oid, 0
      union
      select inhrelid, depth + 1 from pg_inherits join family on inhparent = family.oid
    )
    select oid from family join pg_class using (oid) where relkind in ('r', 'p') order by depth
  loop
    for present in
      select tgname from pg_trigger where (tgrelid, tgfoid) = (member, routine::regprocedure) and tgqual is not null and not may_count
    loop
      execute format('drop trigger %I on %s', present.tgname, member);
    end loop;
    -- WHEN counts the transaction's rows, so that past 5,000 a bulk write queues no call. Updates go without:
    -- it costs each statement more than they would gain.
    for present in
      select name, events, tgname, tgenabled from (values
        ('larder_note_' || id || '_update', 17, 'update on %s for each row'),
        ('larder_note_' || id, 13, 'insert or delete on %s for each row' || case when may_count then $events$
          when (current_setting(%2$L, true) is distinct from '5001'
            and set_config(%2$L, (concat('0', current_setting(%2$L, true))::int + 1)::text, true) is not null)$events$ else '' end)
      ) as wanted (name, type, events)
      left join pg_trigger on (tgrelid, tgfoid, tgtype) = (member, routine::regprocedure, type)
      where tgenabled is distinct from 'A'
    loop
      -- The id is in the name, or one watched table could not be attached to another as a partition.
      if present.tgname is null then
        execute format('create trigger %I after %s execute function %s',
          present.name, format(present.events, member, 'larder.rows_' || id), routine);
      end if;
      -- ALWAYS, so that it also fires for logical replication and under the replica role.
      execute format('alter table %s enable always trigger %I', member, coalesce(present.tgname, present.name));
    end loop;
  end loop;
  return null;
exception
  when lock_not_available or deadlock_detected then
    raise;
  when others then
    raise warning '% is not watched: %', target, sqlerrm;
    return sqlerrm;
end
$$;

-- Drops one function, with its triggers, that none of the tables `kept` needs, and says whether there was one.
create or replace function larder.unwatch_another(kept regclass[]) returns boolean
language plpgsql set search_path = pg_catalog, pg_temp
as $$
declare
  routine regprocedure;
begin
  perform pg_advisory_xact_lock(hashtext('larder.install'));
  select oid into routine from pg_proc
  where proname ~ '^larder_note_' and prosrc like '-- larder 2 %'
    and oid <> all(array_remove(array(select larder.own_trigger_function(unnest(kept))::oid), null))
  limit 1;
  if found then
    execute format('drop function %s cascade', routine);
  end if;
  return routine is not null;
end
$$;
