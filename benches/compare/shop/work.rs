//! What is read and written in the shop, and the keys that a careful team would purge by.

pub struct Route {
    pub name: &'static str,
    /// How many ids are read, before scaling.
    pub ids: usize,
    pub sql: &'static str,
    /// A query for the keys that its answer is purged by.
    pub keys: &'static str,
}

pub const ROUTES: [Route; 6] = [
    Route {
        name: "products",
        ids: 2000,
        sql: "select p.name, p.description, p.price_cents, p.stock, b.name as brand, c.name as category,
                (select round(avg(stars), 2) from reviews where product_id = p.id) as stars
              from products p join brands b on b.id = p.brand_id join categories c on c.id = p.category_id where p.id = :id",
        keys: "select unnest(array['price-', 'stock-', 'reviews-']) || :id::int",
    },
    Route {
        name: "reviews",
        ids: 2000,
        sql: "select r.id, r.stars, r.body, c.name as author from reviews r join customers c on c.id = r.customer_id
              where r.product_id = :id order by r.id desc limit 10",
        keys: "select 'reviews-' || :id::int",
    },
    Route {
        name: "categories",
        ids: 100,
        sql: "select p.id, p.name, p.price_cents, b.name as brand from products p join brands b on b.id = p.brand_id
              where p.category_id = :id order by p.id",
        keys: "select 'price-' || id from products where category_id = :id",
    },
    Route {
        name: "brands",
        ids: 100,
        sql: "select p.id, p.name, p.price_cents, c.name as category from products p join categories c on c.id = p.category_id
              where p.brand_id = :id order by p.id",
        keys: "select 'price-' || id from products where brand_id = :id",
    },
    Route {
        name: "orders",
        ids: 2000,
        sql: "select o.step, o.placed_at, c.name as customer, p.name as product, l.quantity, l.price_cents
              from orders o join customers c on c.id = o.customer_id join order_lines l on l.order_id = o.id
              join products p on p.id = l.product_id where o.id = :id order by l.position",
        keys: "select 'order-' || :id::int",
    },
    Route {
        name: "customers",
        ids: 1000,
        sql: "select o.id, o.step, o.placed_at, sum(l.quantity * l.price_cents) as total_cents
              from orders o join order_lines l on l.order_id = o.id where o.customer_id = :id group by o.id order by o.id desc",
        keys: "select 'customer-' || :id::int",
    },
];

/// How a write's parameter is drawn from the first so many ids, before scaling.
#[derive(Clone, Copy)]
pub enum Id {
    Any(usize),
    /// By the law that products are read by.
    PopularProduct,
}

/// How many in 200 writes it makes, its parameters, and a statement that gives the keys to purge. No write
/// brings an earlier answer back.
pub const WRITES: [(u32, &[Id], &str); 6] = [
    (100, &[Id::PopularProduct], "update products set views = views + 1 where id = $1 returning ''"),
    (
        40,
        &[Id::Any(1000), Id::PopularProduct],
        "with o as (insert into orders (customer_id) values ($1) returning id),
           p as (update products set stock = stock - 1 where id = $2 returning id, price_cents)
         insert into order_lines select o.id, 1, p.id, 1, p.price_cents from o, p
         returning concat('customer-', $1::int, ' stock-', product_id)",
    ),
    (
        20,
        &[Id::Any(2000)],
        "update orders set step = step + 1 where id = $1 returning concat('order-', id, ' customer-', customer_id)",
    ),
    (
        25,
        &[Id::Any(2000)],
        "update products set price_cents = price_cents + 1 where id = $1 returning 'price-' || id",
    ),
    (
        14,
        &[Id::PopularProduct, Id::Any(1000)],
        "insert into reviews (product_id, customer_id, stars, body) values ($1, $2, 4, 'Good') returning 'reviews-' || product_id",
    ),
    (
        1,
        &[Id::Any(100)],
        "with sale as (update products set price_cents = price_cents + 1 where id in
           (select id from products where brand_id = $1 order by id for no key update) returning id)
         select string_agg('price-' || id, ' ') from sale",
    ),
];
