//! The data and the routes that every section uses.

use std::fs;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::support::*;
use crate::wrk::{Request, leave_the_servers_core};

pub const FIRST_KITCHEN: usize = 1001;

/// The statement of the shipped menu route, which every peer runs too.
pub fn menu_sql(id: &str) -> String {
    let file = include_str!("../../sql/kitchens/routes/menu.sql");
    file[file.find("\nselect").unwrap()..].trim().trim_end_matches(';').replace(":id", id)
}

pub const WRITE_SQL: &str =
    "update menu_items set price_cents = price_cents % 5000 + 1 where id = :id returning id, price_cents";
pub const ITEM_SQL: &str = "select id, name, description, price_cents from menu_items where id = :id";
pub const SIZED_SQL: &str = "select text from texts where bytes = :bytes";
pub const SIZES: [(&str, usize); 3] = [("100 B", 100), ("100 KB", 100_000), ("5 MB", 5_000_000)];

/// Each kitchen has 24 items, which makes a menu of 4 KB. The first has the id `kitchen * 100`.
const DATA: &str = "
    insert into kitchens select n, 1, 'Kitchen ' || n, 'Fusion', 'Centre' from generate_series(1001, 21000) n;
    insert into menu_items
    select k * 100 + i, k, sample.name || ' ' || i, sample.description || '. Batch ' || left(md5(k || ' ' || i), 28) || ' of the day', 1000
    from generate_series(1001, 21000) k, generate_series(0, 23) i
    join (select row_number() over () as n, name, description from menu_items) sample on sample.n = i + 1
    order by 1;
    create table texts as
    select bytes, (select left(string_agg(md5(n::text), ''), bytes - 11) from generate_series(0, bytes / 32) n) as text
    from unnest(array[100, 100000, 5000000]) bytes;
    create function slowly() returns int language sql stable as 'select pg_sleep(0.05); select 1';";

pub const POSTGRES_SETTINGS: [&str; 3] = ["shared_buffers=512MB", "max_connections=200", "max_wal_size=4GB"];

pub struct Stage {
    pub world: World,
}

impl Stage {
    pub fn new() -> Self {
        let schema = include_str!("../../sql/kitchens/schema.sql");
        let world = World::with_settings(&format!("{schema}{DATA}"), &POSTGRES_SETTINGS);
        world.db.run("vacuum analyze");
        world.db.run("checkpoint");
        for file in fs::read_dir(repository("sql/kitchens/routes")).unwrap().flatten() {
            fs::copy(file.path(), world.routes().join(file.file_name())).unwrap();
        }
        let menu = menu_sql(":id");
        for (name, route) in [
            ("private", format!("-- GET /private/{{id}}\n-- @cache on\n-- @one\n{menu}")),
            ("uncached", format!("-- GET /uncached/{{id}}\n-- @public\n-- @cache off\n-- @one\n{menu}")),
            ("distinct", format!("-- GET /distinct/{{id}}\n-- @public\n-- @one\n{menu} and :n::bigint > 0")),
            ("item", format!("-- GET /item/{{id}}\n-- @public\n-- @one\n{ITEM_SQL} and :n::bigint > 0")),
            ("write", format!("-- POST /write/{{id}}\n-- @public\n-- @one\n{WRITE_SQL}")),
            (
                "sized",
                format!(
                    "-- GET /sized/{{bytes}}\n-- @public\n-- @one\n-- @param n = 1\n{SIZED_SQL} and :n::bigint > 0"
                ),
            ),
            (
                "slow",
                "-- GET /slow/{n}\n-- @public\n-- @reads nothing\nselect :n::bigint as n, slowly()".into(),
            ),
        ] {
            world.write_route(&format!("bench_{name}.sql"), &route);
        }
        world.install();
        let stage = Self { world };
        stage.reset_redis();
        stage
    }

    /// Larder with its defaults, but for `settings`. One worker is the default on one core.
    pub fn larder(&self, settings: &[(&str, &str)]) -> App {
        self.world.serve(&[&[("LARDER_WORKERS", "1")], settings].concat())
    }

    /// A folder with the menu route and others like it, `count` in all.
    pub fn many_routes(&self, count: usize) -> String {
        let folder = self.world.path(&format!("routes-{count}"));
        fs::create_dir_all(&folder).unwrap();
        let menu = include_str!("../../sql/kitchens/routes/menu.sql");
        for number in 1..=count {
            let route = menu
                .replace("/v1/", &format!("/v{number}/"))
                .replace("k.cuisine", &format!("k.cuisine as c{number}"));
            fs::write(folder.join(format!("{number}.sql")), if number == 1 { menu } else { &route }).unwrap();
        }
        folder.to_str().unwrap().to_owned()
    }

    pub fn reset_redis(&self) {
        for command in
            ["flushall", "config set maxmemory 512mb", "config set maxmemory-policy allkeys-random"]
        {
            redis_command(self.world.redis.port(), command);
        }
    }

    /// What a request for a menu or a text must be answered with, by the number at its end.
    pub fn expected(&self, path: &str) -> Option<Value> {
        let number = path.split(['/', '?']).find(|part| part.parse::<u32>().is_ok())?;
        match path.split('/').nth(1)? {
            "item" => Some(self.world.db.rows(&ITEM_SQL.replace(":id", number))[0].take()),
            "sized" => Some(self.world.db.rows(&SIZED_SQL.replace(":bytes", number))[0].take()),
            "v1" | "private" | "uncached" | "distinct" | "headed" | "optional" | "guarded" => {
                Some(self.world.db.rows(&menu_sql(number))[0].take())
            }
            _ => None,
        }
    }
}

/// A request for each of 1,000 kitchens. `{id}` in `pattern` stands for its id.
pub fn menus(pattern: &str) -> Vec<Request> {
    (FIRST_KITCHEN..FIRST_KITCHEN + 1000)
        .map(|id| Request::get(&pattern.replace("{id}", &id.to_string())))
        .collect()
}

pub const MENUS: &str = "/v1/kitchens/{id}/menu";

/// Ranks from 0, each drawn in inverse proportion to its rank.
pub struct Zipf(Vec<f64>);

impl Zipf {
    pub fn new(count: usize) -> Self {
        let add = |total: &mut f64, rank: usize| {
            *total += 1.0 / rank as f64;
            Some(*total)
        };
        Self((1..=count).scan(0.0, add).collect())
    }

    pub fn draw(&self, rng: &mut fastrand::Rng) -> usize {
        let point = rng.f64() * self.0[self.0.len() - 1];
        self.0.partition_point(|&total| total < point)
    }
}

/// Calls `write` `rate` times a second from `threads` threads on wrk's core, for as long as `story` runs.
/// Also gives the rate that was reached.
pub fn while_writing<T>(
    rate: u32,
    threads: usize,
    write: impl Fn(usize) + Sync,
    story: impl FnOnce() -> T,
) -> (T, f64) {
    thread_local! { static HAS_MOVED: () = leave_the_servers_core() }
    let (began, count) = (Instant::now(), AtomicU32::new(0));
    let step = |thread: usize| {
        HAS_MOVED.with(|()| ());
        let due = began + Duration::from_secs(1) * count.fetch_add(1, Relaxed) / rate;
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        write(thread);
    };
    (under_load(threads, step, story), f64::from(count.into_inner()) / began.elapsed().as_secs_f64())
}
