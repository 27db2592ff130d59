-- A generated shop. {scale} multiplies every table.
create table categories (id int primary key, name text not null);
create table brands (id int primary key, name text not null, country text not null);
create table products (
  id int primary key, category_id int not null references categories, brand_id int not null references brands,
  name text not null, description text not null, price_cents int not null, stock int not null, views bigint not null default 0
);
create table customers (id int primary key, name text not null, email text not null);
create table reviews (
  id int generated always as identity primary key, product_id int not null references products,
  customer_id int not null references customers, stars int not null, body text not null
);
create table orders (
  id int generated always as identity primary key, customer_id int not null references customers,
  step int not null default 0, placed_at timestamptz not null default now()
);
create table order_lines (
  order_id int references orders, position int, product_id int not null references products,
  quantity int not null, price_cents int not null, primary key (order_id, position)
);

select setseed(0.5);
create function pick(count int) returns int language sql return 1 + floor(random() * count);
insert into categories select n, 'Category ' || n from generate_series(1, 100 * {scale}) n;
insert into brands select n, 'Brand ' || n, 'Country ' || n % 30 from generate_series(1, 100 * {scale}) n;
insert into products
select n, pick(100 * {scale}), pick(100 * {scale}), 'Product ' || n, repeat(md5(n::text) || ' ', 10), pick(10000), 1000000
from generate_series(1, 2000 * {scale}) n;
insert into customers select n, 'Customer ' || n, n || '@example.com' from generate_series(1, 1000 * {scale}) n;
insert into reviews (product_id, customer_id, stars, body)
select pick(2000 * {scale}), pick(1000 * {scale}), pick(5), repeat(md5(n::text) || ' ', 4) from generate_series(1, 10000 * {scale}) n;
insert into orders (customer_id) select pick(1000 * {scale}) from generate_series(1, 5000 * {scale});
insert into order_lines select id, n, pick(2000 * {scale}), pick(3), pick(10000) from orders, generate_series(1, 3) n;

create index on products (category_id);
create index on products (brand_id);
create index on reviews (product_id);
create index on orders (customer_id);
