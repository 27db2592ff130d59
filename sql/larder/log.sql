-- The change log. Creating any of this a second time would lock the log against writers,
-- so it is all skipped when the log exists.
--
-- The names repeat `larder` because a role of that name has this schema first on its search
-- path, where they would hide the application's own tables. No name is one that version 1 has,
-- because a program of that version may run its own `install` at any time.
do $install$
begin
  perform pg_advisory_xact_lock(hashtext('larder.install'));
  if to_regprocedure('larder.schema_version()') is not null then
    if larder.schema_version() > 2 then
      raise 'it has version %, which is newer than this release of Larder', larder.schema_version();
    end if;
  end if;
  if to_regclass('larder.larder_changes') is not null then
    return;
  end if;

  create schema if not exists larder;

  -- One row for each changed row. `mask` has a bit for each column that changed, and `tags` the hashes
  -- of its key columns before and after. Null tags stand for every row of the table.
  create unlogged table larder.larder_changes (
    xid xid8 not null,
    mask bigint not null,
    table_id integer not null,
    tags bigint[]
  ) with (vacuum_truncate = false);
  create index on larder.larder_changes (xid);

  -- Past snapshots. The oldest is the horizon: every commit that it cannot see is in the log.
  create unlogged table larder.larder_snapshots (
    epoch uuid not null,
    taken_at timestamptz not null,
    snapshot pg_snapshot not null
  );

  -- One row. It is unlogged like the log, so a crash that empties one empties both.
  create unlogged table larder.larder_epoch (
    epoch uuid not null,
    identity text not null,
    -- What `larder_logs_until` was last set to.
    lease bigint not null,
    -- A row that a restore brings back has another xmin.
    written_by xid8 not null,
    -- Transactions older than this may have written without leaving log rows.
    complete_from xid8
  );

  -- The Unix time at which the triggers stop logging. It is a sequence because writers must
  -- see its latest value whatever their isolation level, and take no predicate lock.
  create sequence larder.larder_logs_until;

  -- The last transaction that found the log locked, and went on without logging.
  create sequence larder.larder_last_gap;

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
