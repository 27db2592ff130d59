-- Drops what `install` made, by name. A role named larder creates its own tables in this schema
-- unless it says otherwise, and those must stay.
do $$
declare
  routine regprocedure;
begin
  perform pg_advisory_xact_lock(hashtext('larder.install'));
  for routine in
    select oid from pg_proc
    where pronamespace = to_regnamespace('larder')
      and proname in (
        'position_of', 'server_identity', 'unbroken_epoch', 'has_older_writer', 'changes_between',
        'read_changes', 'catalog_versions', 'renew_lease', 'prune_changes', 'prune',
        'quoted', 'trigger_header', 'trigger_source', 'own_trigger_function', 'widened_header',
        'indexed_columns', 'watch_table', 'unwatch_another', 'upgrade', 'schema_version')
  loop
    execute format('drop function %s', routine);
  end loop;
  drop table if exists larder.larder_changes, larder.larder_snapshots, larder.larder_epoch;
  drop sequence if exists larder.larder_logs_until, larder.larder_last_gap;
  begin
    drop schema if exists larder;
  exception when dependent_objects_still_exist then
    null;
  end;
end
$$
