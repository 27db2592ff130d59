//! How many queries Larder needs on public sample databases, against the fewest that any cache could.

use std::collections::HashMap;
use std::path::PathBuf;
use std::{env, fs};

use fastrand::Rng;

use crate::report::{Report, Target};
use crate::stage::{Stage, Zipf};
use crate::support::*;

const READS: usize = 20_000;
const READS_FOR_EACH_WRITE: usize = 20;

struct Sample {
    name: &'static str,
    files: &'static [&'static str],
    /// How many keys each has, and its statement.
    routes: &'static [(usize, &'static str)],
    /// `{200}` stands for a number from 1 to 200.
    writes: &'static [&'static str],
}

const PAGILA: Sample = Sample {
    name: "Pagila",
    files: &["pagila-schema.sql", "pagila-data.sql"],
    routes: &[
        (300, "select f.title, f.description, f.rental_rate, l.name as language,
                 (select json_agg(a.first_name || ' ' || a.last_name order by a.actor_id)
                  from film_actor fa join actor a using (actor_id) where fa.film_id = f.film_id) as actors
               from film f join language l using (language_id) where f.film_id = :id"),
        (200, "select f.film_id, f.title, f.release_year from film_actor fa join film f using (film_id) where fa.actor_id = :id order by 1"),
        (300, "select name, address, phone, city, country from customer_list where id = :id"),
        (300, "select r.rental_id, r.rental_date, r.return_date, f.title from rental r join inventory i using (inventory_id)
               join film f using (film_id) where r.customer_id = :id order by r.rental_date desc, r.rental_id limit 10"),
        (300, "select i.store_id, count(*) as copies,
                 count(*) filter (where not exists (select from rental r where r.inventory_id = i.inventory_id and r.return_date is null)) as free
               from inventory i where i.film_id = :id group by 1 order by 1"),
        (300, "select count(*), sum(amount) from payment where customer_id = :id"),
    ],
    writes: &[
        "update film set replacement_cost = replacement_cost + 0.01 where film_id = {300}",
        "update film set rental_rate = rental_rate + 0.01 where film_id = {300}",
        "insert into rental (rental_date, inventory_id, customer_id, staff_id) values (clock_timestamp(), {1400}, {300}, 1)",
        "update rental set return_date = now() where rental_id = (select min(rental_id) from rental where return_date is null)",
        "insert into payment (customer_id, staff_id, rental_id, amount, payment_date) values ({300}, 1, 1, 2.99, '2022-06-15')",
        "update customer set email = md5(email) where customer_id = {300}",
        "update address set phone = {999999}::text where address_id = {300}",
        "update film set length = length + 1 where film_id % 5 = {4}",
        "update film set title = md5(title) where film_id = {1000}",
    ],
};

const CHINOOK: Sample = Sample {
    name: "Chinook",
    files: &["Chinook_PostgreSql.sql"],
    routes: &[
        (347, "select al.title, ar.name as artist, t.name, t.unit_price, g.name as genre from album al join artist ar using (artist_id)
               join track t using (album_id) left join genre g using (genre_id) where al.album_id = :id order by t.track_id"),
        (275, "select al.title, count(t.track_id) as tracks, sum(t.milliseconds) from album al left join track t using (album_id)
               where al.artist_id = :id group by al.album_id order by al.album_id"),
        (412, "select i.total, c.first_name, c.last_name, t.name, l.quantity from invoice i join customer c using (customer_id)
               join invoice_line l using (invoice_id) join track t using (track_id) where i.invoice_id = :id order by l.invoice_line_id"),
        (59, "select invoice_id, invoice_date, total from invoice where customer_id = :id order by invoice_id desc"),
        (500, "select t.name, t.composer, (select sum(quantity) from invoice_line l where l.track_id = t.track_id) as sold,
                 array(select p.name from playlist_track pt join playlist p using (playlist_id) where pt.track_id = t.track_id order by 1) as playlists
               from track t where t.track_id = :id"),
    ],
    writes: &[
        "update track set bytes = bytes + 1 where track_id = {3503}",
        "update track set unit_price = unit_price + 0.01 where track_id = {3503}",
        "with i as (insert into invoice (invoice_id, customer_id, invoice_date, total) select max(invoice_id) + 1, {59}, now(), 1 from invoice returning *)
         insert into invoice_line select (select max(invoice_line_id) + 1 from invoice_line), invoice_id, {500}, 1, 1 from i",
        "update customer set phone = {999999}::text where customer_id = {59}",
        "update album set title = md5(title) where album_id = {347}",
        "insert into playlist_track values ({18}, {500}) on conflict do nothing",
        "update track set unit_price = unit_price + 0.01 where genre_id = {25} and track_id % 4 = 0",
    ],
};

/// `BENCH_SAMPLES` names the folder with their files.
pub fn queries(_: &mut Stage, report: &mut Report) {
    let Some(folder) = env::var_os("BENCH_SAMPLES").map(PathBuf::from) else {
        return eprintln!("The section `samples` needs BENCH_SAMPLES; see docs/benchmarks.md.");
    };
    let advised = Sample { name: "Pagila with the index that `check` advises", ..PAGILA };
    for (sample, index) in [(PAGILA, ""), (advised, "create index on rental (customer_id)"), (CHINOOK, "")] {
        let world = World::uninstalled("", &[]);
        for file in sample.files {
            // Into the database that is there.
            let script = fs::read_to_string(folder.join(file)).unwrap();
            world.psql(&script.replace("\\c chinook;", ""));
        }
        world.db.run(&format!("{index}; analyze"));
        for (index, (_, sql)) in sample.routes.iter().enumerate() {
            world.write_route(&format!("{index}.sql"), &format!("-- GET /{index}/{{id}}\n-- @public\n{sql}"));
        }
        eprintln!("{}", world.install());
        let (queries, changed) = count(&world, &sample);
        eprintln!("{}: {queries} queries, and {changed} of {READS} reads had a new answer", sample.name);
        let what = format!("{}: queries, against the reads whose answer changed", sample.name);
        report.figure(&what, queries / changed, "x", Target::AtMost(1.25));
    }
}

/// Every key is read once beforehand, so first reads flatter neither number.
fn count(world: &World, sample: &Sample) -> (f64, f64) {
    let (app, mut rng) = (world.serve(&[("LARDER_TTL_SECONDS", "3600")]), Rng::with_seed(1));
    let read = |route: usize, key: usize| {
        app.get_with(&format!("/{route}/{key}"), &[("cache-control", "no-cache")]).ok()
    };
    let keys = sample
        .routes
        .iter()
        .enumerate()
        .flat_map(|(route, &(keys, _))| (1..=keys).map(move |key| (route, key)));
    let mut answers: HashMap<(usize, usize), Value> =
        keys.map(|(route, key)| ((route, key), read(route, key))).collect();
    let laws: Vec<Zipf> = sample.routes.iter().map(|&(keys, _)| Zipf::new(keys)).collect();
    let (before, mut changed) = (app.queries(), 0.0);
    for step in 0..READS {
        if step % READS_FOR_EACH_WRITE == 0 {
            world.db.run(&fill(sample.writes[rng.usize(..sample.writes.len())], &mut rng));
        }
        let route = rng.usize(..laws.len());
        let key = laws[route].draw(&mut rng) + 1;
        let answer = read(route, key);
        assert_eq!(
            answer,
            world.db.rows(&sample.routes[route].1.replace(":id", &key.to_string())),
            "/{route}/{key}"
        );
        changed += f64::from(answers.insert((route, key), answer.clone()) != Some(answer));
    }
    (app.queries() - before, changed)
}

pub fn fill(write: &str, rng: &mut Rng) -> String {
    let part = |(index, part): (usize, &str)| {
        if index % 2 == 0 { part.to_owned() } else { rng.usize(1..=part.parse().unwrap()).to_string() }
    };
    write.split(['{', '}']).enumerate().map(part).collect()
}
