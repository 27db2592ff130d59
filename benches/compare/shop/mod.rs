//! Reads with joins under live writes: Larder beside no cache and three uses of Varnish.

mod work;

use std::collections::BTreeSet;

use fastrand::Rng;
use parking_lot::Mutex;

pub use self::work::ROUTES;
use self::work::{Id, WRITES};
use crate::peers;
use crate::race::{Contender, Figures, measure, rounds};
use crate::reads::{larder_in, peer_in};
use crate::report::{Report, Target};
use crate::stage::{POSTGRES_SETTINGS, Stage, Zipf, while_writing};
use crate::support::*;
use crate::wrk::{Load, Request, leave_the_servers_core};

/// Each write waits for its commit to reach the disk, so one connection cannot keep the pace.
const WRITERS: usize = 16;

pub fn usual(_: &mut Stage, report: &mut Report) {
    let all = Shop::new(1, 5).compare("Shop", report, [7.0, 4.0, 1.8].map(Target::AtLeast));
    report.chart("Requests a second on one core: a shop with joins and 200 writes a second", &all);
}

pub fn tenfold(_: &mut Stage, report: &mut Report) {
    Shop::new(10, 1).compare("Tenfold shop", report, [(); 3].map(|()| Target::None));
}

struct Shop {
    world: World,
    scale: usize,
    /// How many turns each contender has. They even out a machine whose speed drifts.
    passes: usize,
    /// A route and an id for each read.
    reads: Vec<(usize, usize)>,
}

fn request(&(route, id): &(usize, usize)) -> Request {
    Request::get(&format!("/{}/{id}", ROUTES[route].name))
}

impl Shop {
    fn new(scale: usize, passes: usize) -> Self {
        let schema = include_str!("schema.sql").replace("{scale}", &scale.to_string());
        let world = World::with_settings(&schema, &POSTGRES_SETTINGS);
        for route in &ROUTES {
            let text = format!("-- GET /{}/{{id}}\n-- @public\n{}", route.name, route.sql);
            world.write_route(&format!("{}.sql", route.name), &text);
        }
        let (laws, mut rng) = (ROUTES.map(|route| Zipf::new(route.ids * scale)), Rng::with_seed(1));
        let draw = |_| {
            let route = rng.usize(..ROUTES.len());
            (route, laws[route].draw(&mut rng) + 1)
        };
        let reads = (0..200_000 + 30_000 * scale).map(draw).collect();
        Self { world, scale, passes, reads }
    }

    /// One after another, since a cache that waited for its turn would pay for the writes of the others' turns.
    fn pass(&self) -> Vec<Turn> {
        let (world, requests) = (&self.world, Vec::from_iter(self.reads.iter().map(request)));
        world.install();
        let app = world.serve(&[("LARDER_WORKERS", "1")]);
        let mut turns = vec![self.turn(larder_in("Larder", &app, &requests), None)];
        drop(app);
        // The others pay for no trigger.
        succeeds(&mut world.command(&["uninstall"], &[]));
        let [origin, with_keys] = ["shop", "shop-with-keys"].map(|kind| peers::handler(world, kind));
        turns.push(self.turn(peer_in("No cache", &origin, &requests), None));
        for (name, ttl) in [("Varnish, 1 s TTL", "1"), ("Varnish, never expiring", "86400")] {
            turns.push(self.turn(peer_in(name, &peers::varnish(&origin, ttl), &requests), None));
        }
        let varnish = peers::varnish(&with_keys, "86400");
        turns.push(self.turn(peer_in("Varnish, xkey purges", &varnish, &requests), Some(&varnish)));
        turns
    }

    fn compare(&self, title: &str, report: &mut Report, targets: [Target; 3]) -> Vec<Figures> {
        let passes = Vec::from_iter((0..self.passes).map(|_| self.pass()));
        let of = |contender: usize| Turn::combine(Vec::from_iter(passes.iter().map(|pass| &pass[contender])));
        let turns = Vec::from_iter((0..passes[0].len()).map(of));
        let all = Vec::from_iter(turns.iter().map(|turn| turn.figures.clone()));
        let keys = BTreeSet::from_iter(&self.reads).len();
        report.table(&format!("{title}: {keys} keys"), &all);
        for (peer, target) in all[1..].iter().zip(targets.into_iter().chain([Target::None])) {
            report.figure(&format!("{title}, against {}", peer.name), all[0].rate / peer.rate, "x", target);
        }
        for (index, Turn { figures: Figures { name, .. }, stale, undecided, writes }) in
            turns.iter().enumerate()
        {
            let target = if index == 0 { Target::AtMost(0.0) } else { Target::None };
            report.figure(&format!("{title}, answers over 100 ms stale: {name}"), *stale, "%", target);
            report.figure(
                &format!("{title}, answers that cannot be judged: {name}"),
                *undecided,
                "%",
                Target::None,
            );
            report.figure(&format!("{title}, writes a second: {name}"), *writes, "", Target::None);
        }
        all
    }

    fn turn(&self, mut contender: Contender, purged: Option<&Tool>) -> Turn {
        self.restore();
        let each_key = Vec::from_iter(BTreeSet::from_iter(&self.reads).into_iter().map(request));
        let mut left = &each_key[..];
        while !left.is_empty() {
            let done = Load::new(contender.load.port, left.to_vec()).run().requests as usize;
            left = &left[done.min(left.len())..];
        }
        // A round must outlast the TTL, or Varnish would spend all of it cold.
        contender.load.seconds *= 3;
        let writers = Vec::from_iter((0..WRITERS).map(|number| Mutex::new(self.writer(number, purged))));
        let load = contender.load.clone();
        let story = || {
            load.run();
            let [figures] = measure([contender], rounds().div_ceil(self.passes));
            (figures, under_load(1, |_| _ = load.run(), || self.judge(load.port)))
        };
        let ((figures, [stale, undecided]), writes) =
            while_writing(200 * self.scale as u32, WRITERS, |number| writers[number].lock()(), story);
        Turn { figures, stale, undecided, writes }
    }

    /// Takes out what earlier turns have added, which would make answers longer.
    fn restore(&self) {
        let (orders, reviews) = (5000 * self.scale, 10_000 * self.scale);
        self.world.db.run(&format!(
            "delete from order_lines where order_id > {orders}; delete from orders where id > {orders};
             delete from reviews where id > {reviews}"
        ));
        ["vacuum analyze", "checkpoint"].iter().for_each(|sql| drop(self.world.db.run(sql)));
    }

    fn writer<'a>(&'a self, number: usize, purged: Option<&'a Tool>) -> impl FnMut() + Send + 'a {
        let (db, mut rng) = (self.world.connect(), Rng::with_seed(number as u64));
        let mut kinds = Vec::new();
        for (kind, (share, _, sql)) in WRITES.iter().enumerate() {
            db.run(&format!("prepare write_{kind} as {sql}"));
            kinds.extend((0..*share).map(|_| kind));
        }
        let products = Zipf::new(ROUTES[0].ids * self.scale);
        let client = ureq::Agent::new_with_defaults();
        move || {
            let kind = kinds[rng.usize(..kinds.len())];
            let draw = |id: &Id| match id {
                Id::Any(count) => rng.usize(1..=count * self.scale).to_string(),
                Id::PopularProduct => (products.draw(&mut rng) + 1).to_string(),
            };
            let ids = Vec::from_iter(WRITES[kind].1.iter().map(draw));
            let keys = db.run(&format!("execute write_{kind}({})", ids.join(", ")));
            if let Some(varnish) = purged.filter(|_| !keys.is_empty()) {
                client
                    .delete(varnish.url("/"))
                    .header("xkey", keys)
                    .call()
                    .unwrap()
                    .body_mut()
                    .read_to_vec()
                    .unwrap();
            }
        }
    }

    /// The shares of answers that are stale, and that cannot be judged. Postgres is asked 100 ms
    /// before each request, and after it. An answer that equals neither is stale if those two agree.
    fn judge(&self, port: u16) -> [f64; 2] {
        const THREADS: usize = 32;
        let samples = 3000 / self.passes;
        let counts = together(THREADS, |thread| {
            leave_the_servers_core();
            let (db, mut counts) = (self.world.connect(), [0.0; 2]);
            let truth =
                |&(route, id): &(usize, usize)| db.rows(&ROUTES[route].sql.replace(":id", &id.to_string()));
            for read in self.reads[..samples].iter().skip(thread).step_by(THREADS) {
                let earlier = truth(read);
                pass_the_bound();
                let (answer, later) = (request(read).send(port).ok(), truth(read));
                counts[usize::from(earlier != later)] += f64::from(answer != earlier && answer != later);
            }
            counts
        });
        [0, 1].map(|kind| counts.iter().map(|counts| counts[kind]).sum::<f64>() * 100.0 / samples as f64)
    }
}

struct Turn {
    figures: Figures,
    stale: f64,
    undecided: f64,
    writes: f64,
}

impl Turn {
    /// The figures of the turn with the median rate, and the means of the rest.
    fn combine(mut turns: Vec<&Self>) -> Self {
        turns.sort_by(|a, b| a.figures.rate.total_cmp(&b.figures.rate));
        let mean = |value: fn(&&Self) -> f64| turns.iter().map(value).sum::<f64>() / turns.len() as f64;
        Self {
            figures: turns[turns.len() / 2].figures.clone(),
            stale: mean(|turn| turn.stale),
            undecided: mean(|turn| turn.undecided),
            writes: mean(|turn| turn.writes),
        }
    }
}
