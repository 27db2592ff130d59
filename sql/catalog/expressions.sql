-- The functions that the constraints, indexes and generated columns of the tables and domains $1 call.
-- Even a read can run them, while it is planned. A write, $2, also runs those of its columns' domains.
-- Null stands for a cast to a domain, which can call any.
with recursive types (oid) as (
  select unnest($1)
  union
  select part from types, lateral (
    select unnest(array[typelem, typbasetype, typrelid]) from pg_type t where t.oid = types.oid
    union all select atttypid from pg_attribute where attrelid = types.oid and $2
  ) as parts (part)
  where part >= 16384
),
trees (tree) as (
  select conbin::text from pg_constraint where conrelid = any($1) or contypid in (table types)
  union all select stxexprs::text from pg_statistic_ext where stxrelid = any($1)
  union all select unnest(array[indexprs::text, indpred::text]) from pg_index where indrelid = any($1)
  union all select partexprs::text from pg_partitioned_table where partrelid in (select pg_partition_ancestors(unnest($1)))
  union all select adbin::text from pg_attrdef join pg_attribute on (attrelid, attnum) = (adrelid, adnum)
    where adrelid = any($1) and attgenerated <> ''
)
select distinct called[1]::oid from trees, regexp_matches(tree, 'funcid ([0-9]+)|{COERCETODOMAIN ', 'g') as called
