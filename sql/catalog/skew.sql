-- A row for each of the columns $2 of the tables $1 whose values find very different numbers of rows: one has a thousand
-- and ten times its share, or the average has a thousand, which a rare value is far below.
-- A large table counts too if row security or a missing right hides its statistics from this role.
select from rows from (pg_catalog.unnest($1), pg_catalog.unnest($2)) as compared (relation, number)
join pg_catalog.pg_attribute a on attrelid = relation and attnum = number
-- Autovacuum analyzes no partitioned table, so the largest partition stands for it.
cross join lateral (
  with recursive family (oid) as (select relation union select inhrelid from pg_catalog.pg_inherits join family on inhparent = oid)
  select relname, relnamespace, reltuples from pg_catalog.pg_class
  where oid = any(array(table family)) and relkind <> 'p' order by reltuples desc limit 1) as largest
join pg_catalog.pg_namespace n on n.oid = relnamespace
where reltuples >= 1000 and coalesce(
  (select pg_catalog.bool_or(
      coalesce(most_common_freqs[1], 0) * reltuples >= 1000
      and greatest(most_common_freqs[1] * different / 10, reltuples / different / 1000) >= 1)
    from pg_catalog.pg_stats s, greatest(n_distinct, -n_distinct * reltuples, 1) as different
    where (schemaname, tablename, s.attname) = (nspname, relname, a.attname)),
  reltuples >= 10000)
