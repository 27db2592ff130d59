-- Every relation has the same column names, with other types. `w` is never read.
create role app login password 'secret';
create collation loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
create domain small as smallint;
create table a (id int primary key, x smallint, y bigint, v int, t text, n numeric, d date, c text collate loose, w int);
create table b (w int, id bigint, x int, y small, v int, t varchar(9), n int, d timestamp, c text collate loose);
create table p (id int, x bigint, y int, v int, t text, n numeric, d date, c text collate loose, w int) partition by list (x);
create table p1 (w int, c text collate loose, d date, n numeric, t text, v int, y int, x bigint, id int);
alter table p attach partition p1 for values in (0, 1);
create table p2 partition of p default;
create table guarded (like a);
create table members (like b);
create index on a (x); create index on b (id); create index on b (x); create index on b (y); create index on p (id);

alter table guarded enable row level security;
create policy joined on guarded using (exists (select from members m where m.x = guarded.y and m.v > 1));
create view all_guarded as select id, x, y, v, t, n, d, c from guarded;
create view joined as select a.id, b.x, a.y, b.v, a.t, b.n, a.d, b.c from a left join b on b.id = a.x;
create view latest as select id, x, y, v, t, n, d, c from b order by v, id, x, y, t, n, d, c collate "C" limit 3;

create function rows_of(wanted bigint) returns setof a language sql stable as 'select * from a where x = wanted';
create function as_owner(bigint) returns setof guarded language sql stable security definer
  begin atomic select * from guarded where x = $1; end;
create function total(x bigint) returns numeric language sql stable set search_path = public
  as 'select sum(v)::numeric from b where b.x = total.x';
create function chosen() returns int language sql stable return (select max(x) from members where id = 1);
create function counted(wanted bigint) returns bigint language plpgsql stable
  as 'begin return (select count(*) from p, members m where p.y = wanted and m.x = p.x); end';
grant select on all tables in schema public to app;
