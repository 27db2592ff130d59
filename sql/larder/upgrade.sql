-- Takes one step away from version 1, and says whether there was one to take. Each step locks one
-- table. Its triggers are replaced in one transaction, and the old log goes last, so no write fails.
create or replace function larder.upgrade() returns boolean
language plpgsql set search_path = pg_catalog, pg_temp
as $$
declare
  old record;
  target regclass;
begin
  perform pg_advisory_xact_lock(hashtext('larder.install'));
  for old in
    select t.tgrelid, t.tgname, substring(p.proname from '^log_[0-9]+_(.*)') as watched
    from pg_trigger t join pg_proc p on p.oid = t.tgfoid
    where p.pronamespace = 'larder'::regnamespace and p.proname ~ '^(changed$|log_[0-9]+_)' and t.tgparentid = 0
    order by t.tgrelid, watched
  loop
    exit when old.tgrelid <> target;
    target := old.tgrelid;
    -- A table that these routes do not read belongs to another deployment, which may read any column.
    perform larder.watch_table(target, array_remove(array[old.watched], null),
      case when larder.own_trigger_function(target) is not null then '{}'::text[] end);
    execute format('drop trigger %I on %s', old.tgname, target);
  end loop;
  if target is not null then
    return true;
  elsif to_regclass('larder.larder_log') is null then
    return false;
  end if;

  for old in
    select oid::regprocedure as routine from pg_proc
    where pronamespace = 'larder'::regnamespace and proname ~ '^(changed$|log_[0-9]+_)' and prorettype = 'trigger'::regtype
  loop
    execute format('drop function %s', old.routine);
  end loop;
  drop function if exists
    larder.poll(text, text), larder.renew(), larder.watch(regclass, name), larder.logger_source(name, bigint),
    larder.changes(pg_snapshot, pg_snapshot), larder.position(pg_snapshot), larder.identity();
  drop table if exists larder.larder_log, larder.larder_checkpoints, larder.larder_state;
  drop sequence if exists larder.larder_lease;
  return true;
end
$$;

create or replace function larder.schema_version() returns integer language sql immutable as 'select 2';

-- Usage on the schema is the one right that a serving role needs.
grant execute on function
  larder.read_changes(text, text), larder.catalog_versions(oid[], text[], oid[]),
  larder.renew_lease(), larder.prune_changes(interval), larder.prune(interval)
to public;

-- All of it belongs to the log's owner. Otherwise an upgrade by a superuser would lock out the role that
-- installed first, and a script that gives every table a new owner would leave the functions without rights.
do $$
declare
  owner regrole := (
    select relowner from pg_class
    where oid = coalesce(to_regclass('larder.larder_log'), to_regclass('larder.larder_changes')));
  object text;
begin
  for object in
    select 'function ' || oid::regprocedure from pg_proc
    where pronamespace = 'larder'::regnamespace and proowner <> owner and xmin = pg_current_xact_id()::xid
    union all
    select 'table ' || oid::regclass from pg_class
    where relnamespace = 'larder'::regnamespace and relowner <> owner
      and relname in ('larder_changes', 'larder_snapshots', 'larder_epoch', 'larder_logs_until', 'larder_last_gap')
  loop
    execute format('alter %s owner to %s', object, owner);
  end loop;
  for object in
    select oid::regclass from pg_class
    where relnamespace = 'larder'::regnamespace and relrowsecurity and relforcerowsecurity
      and relname in ('larder_changes', 'larder_snapshots', 'larder_epoch')
  loop
    execute format('alter table %s no force row level security', object);
  end loop;
  if not has_schema_privilege(owner, 'larder', 'usage') then
    execute format('grant usage on schema larder to %s', owner);
  end if;
end
$$;
