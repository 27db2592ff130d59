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
      and (prosrc like '%larder.larder_%'
        or proname in ('position', 'changes') and proargtypes[0] = 'pg_snapshot'::regtype
        or proname = 'identity' and prosqlbody is not null and pronargs = 0)
  loop
    execute format('drop function %s', routine);
  end loop;
  drop table if exists larder.larder_log, larder.larder_checkpoints, larder.larder_state;
  drop sequence if exists larder.larder_lease;
  begin
    drop schema if exists larder;
  exception when dependent_objects_still_exist then
    null;
  end;
end
$$
