//! Records every commit and read while faults happen, and checks each read against the commits.
//!
//! `HISTORY_READS` and `HISTORY_SEED` choose a longer or another run.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;
use parking_lot::Mutex;

use crate::support::*;

const COUNTERS: usize = 12;
const INSTANCES: usize = 3;
/// What transactions that roll back write.
const NEVER_COMMITTED: i64 = -1;

const SCHEMA: &str = "create table counters (id int primary key, version bigint not null, other int);
    insert into counters select n, 0, -1 from generate_series(0, 11) n;
    create view versions as select id, version from counters;

    -- Each counter points to one of two cells, which has its version. Half of the writes move the pointer.
    create table pointers as select id, id * 2 as cell from counters;
    create table cells as select n as id, 0::bigint as version from generate_series(0, 23) n;
    create function copy() returns trigger language plpgsql as $$
    declare target int := new.id * 2 + (random() < 0.5)::int;
    begin
      update cells set version = new.version where id = target;
      update pointers set cell = target where id = new.id;
      return null;
    end $$;
    create trigger copy after update on counters for each row execute function copy();
    alter table counters enable always trigger copy;
    create function pause() returns int language sql stable as 'select 1 from pg_sleep(0.003)';
    create function hidden(wanted int) returns bigint language plpgsql stable
      as 'begin return (select version from counters where id = wanted); end';";
const BUMP: &str = "-- POST /bump/{id}\n-- @public\nupdate counters set version = version + 1 where id = :id returning version";

/// Each kind of read: its path, the rest of its file and its bound.
const READS: [(&str, &str, u64); 5] = [
    ("watched", "select version from versions where id = :id", 100),
    ("whole", "select version from versions where id + 0 = :id", 100),
    ("exact", "-- @fresh-within 0s\nselect version from versions where id = :id", 0),
    ("loose", "-- @fresh-within 1s\nselect version from versions where id = :id", 1000),
    (
        "joined",
        "-- @reads nothing\nselect version, pause() from pointers p join cells c on c.id = p.cell where p.id = :id",
        100,
    ),
];

struct Commit {
    acknowledged: Instant,
    version: i64,
    through: Option<usize>,
}

#[derive(Default)]
struct History {
    /// For each counter, in the order of acknowledgement.
    commits: [Mutex<Vec<Commit>>; COUNTERS],
    /// Hits, misses, bypasses, and reads that failed.
    reads: [AtomicU64; 4],
    /// Until when a read may fail, because Postgres, its connections or an instance were taken away.
    excused_until: Mutex<Option<Instant>>,
    violations: Mutex<Vec<String>>,
}

impl History {
    fn committed(&self, id: usize, version: i64, through: Option<usize>) {
        let mut commits = self.commits[id].lock();
        commits.push(Commit { acknowledged: Instant::now(), version, through });
    }

    fn read(&self, instance: usize, port: u16, id: usize, (path, _, bound): (&str, &str, u64)) {
        let sent = Instant::now();
        let Some(reply) =
            try_get(&format!("http://127.0.0.1:{port}/{path}/{id}")).ok().filter(|reply| reply.status == 200)
        else {
            self.reads[3].fetch_add(1, Relaxed);
            if self.excused_until.lock().is_none_or(|until| until < sent) {
                self.violations.lock().push(format!("/{path}/{id} on {instance} failed with Postgres up"));
            }
            return thread::sleep(Duration::from_millis(2));
        };
        self.reads[["HIT", "MISS", "BYPASS"].iter().position(|cache| *cache == reply.cache()).unwrap()]
            .fetch_add(1, Relaxed);
        let version = reply.json()[0]["version"].as_i64().unwrap();
        let bound = Duration::from_millis(bound);
        let is_owed = |commit: &&Commit| {
            commit.acknowledged + if commit.through == Some(instance) { Duration::ZERO } else { bound } < sent
        };
        // Versions only rise, so the latest few that are owed include the highest.
        let owed = self.commits[id]
            .lock()
            .iter()
            .rev()
            .filter(is_owed)
            .take(8)
            .map(|commit| commit.version)
            .max()
            .unwrap_or(0);
        if version < owed {
            self.violations.lock().push(format!(
                "/{path}/{id} on {instance}: {version}, not {owed} ({})",
                reply.header("cache-status")
            ));
        }
    }

    fn answered(&self) -> u64 {
        self.reads[..3].iter().map(|count| count.load(Relaxed)).sum()
    }

    fn write_directly(&self, db: &Db, id: usize, rng: &mut Rng) -> Result<(), tokio_postgres::Error> {
        let bump = format!("update counters set version = version + 1 where id = {id} returning version");
        let poison = format!("update counters set version = {NEVER_COMMITTED} where id = {id}");
        let pause = "do 'begin perform pg_sleep(0.15); end'";
        let sql = match rng.u8(..20) {
            0 => return db.try_run(&format!("begin; {poison}; {pause}; rollback")).map(drop),
            1 => format!("begin; {bump}; {pause}; commit"),
            2 => format!("begin; savepoint s; {poison}; rollback to s; {bump}; commit"),
            3 => format!("begin; set local session_replication_role = replica; {bump}; commit"),
            _ => bump,
        };
        self.committed(id, db.try_run(&sql)?.parse().unwrap(), None);
        Ok(())
    }
}

/// The servers, and what can be done to them.
struct Stage {
    world: World,
    to_redis: Proxy,
    to_feed: Proxy,
    apps: Vec<App>,
}

impl Stage {
    /// The first has a proxy before Redis, the second one before its feed, and the third no memory tier.
    fn start_instance(&self, index: usize, port: u16) -> App {
        let setting = match index {
            0 => ("REDIS_URL", format!("redis://127.0.0.1:{}", self.to_redis.port)),
            1 => ("LARDER_FEED_URL", self.world.url_at(self.to_feed.port)),
            _ => ("LARDER_MEMORY_MB", "0".into()),
        };
        let settings =
            [(setting.0, setting.1.as_str()), ("LARDER_AUDIT_INTERVAL_MS", "0"), ("LARDER_WORKERS", "1")];
        App::start_at(self.world.command(&["serve"], &settings), port).ready()
    }

    fn fault(&mut self, kind: usize, rng: &mut Rng, history: &History) {
        let excuse = |time: Duration| {
            if [6, 7, 11].contains(&kind) {
                *history.excused_until.lock() = Some(Instant::now() + time);
            }
        };
        excuse(Duration::from_secs(600));
        let length = Duration::from_millis(rng.u64(100..600));
        let during = |proxy: &Proxy, fault: Fault| {
            proxy.set(fault);
            thread::sleep(length);
            proxy.set(Fault::None);
        };
        let paused = |process: &Process| {
            process.signal(Signal::SIGSTOP);
            thread::sleep(length);
            process.signal(Signal::SIGCONT);
        };
        let world = &mut self.world;
        match kind {
            0 => {
                redis_command(world.redis.port(), "save");
                thread::sleep(length);
                world.redis.kill();
                thread::sleep(length);
                world.redis.start_again().unwrap();
            }
            1 => paused(world.redis.process().unwrap()),
            2 => drop(redis_command(world.redis.port(), "flushall")),
            3 => during(
                &self.to_redis,
                [Fault::Stall, Fault::Reset, Fault::Refuse, Fault::Delay(60)][rng.usize(..4)],
            ),
            4 => during(&self.to_feed, [Fault::Stall, Fault::Reset, Fault::Delay(150)][rng.usize(..3)]),
            5 => self.to_feed.silence_open_connections(),
            6 => {
                if rng.bool() {
                    world.postgres.crash()
                } else {
                    world.postgres.stop()
                }
                world.postgres.start_again().unwrap();
            }
            7 => drop(world.connect().run(
                "select pg_terminate_backend(pid) from pg_stat_activity where application_name = 'larder'",
            )),
            8 => drop(world.connect().run("select larder.prune('0')")),
            9 => drop(
                world.connect().run("create or replace view versions as select id, version from counters"),
            ),
            10 => paused(&self.apps[rng.usize(..INSTANCES)].process),
            _ => {
                let index = rng.usize(..INSTANCES);
                self.apps[index].process.stop(Signal::SIGKILL);
                self.apps[index] = self.start_instance(index, self.apps[index].port);
            }
        }
        excuse(Duration::from_millis(100));
        thread::sleep(length * 2);
    }
}

/// Runs until every kind of fault in `faults` has happened and `reads` reads have been checked.
/// `watched` takes the place of the first kind of read.
fn run(watched: &str, faults: usize, reads: u64, seed: u64) -> History {
    let route = |(path, rest, _): (&str, &str, u64)| {
        format!("-- GET /{path}/{{id}}\n-- @public\n{}", if path == "watched" { watched } else { rest })
    };
    let routes = READS.map(route);
    let world = World::new(SCHEMA, &routes.iter().map(String::as_str).chain([BUMP]).collect::<Vec<_>>());
    let mut stage = Stage {
        to_redis: Proxy::to(world.redis.port()),
        to_feed: Proxy::to(world.postgres.port()),
        world,
        apps: vec![],
    };
    let ports = [(); INSTANCES].map(|()| free_port().unwrap());
    stage.apps = (0..INSTANCES).map(|index| stage.start_instance(index, ports[index])).collect();

    let (history, url) = (History::default(), stage.world.postgres.url());
    let actors: Vec<Mutex<(Rng, Option<Db>)>> =
        (1..=8).map(|number| Mutex::new((Rng::with_seed(seed * 100 + number), None))).collect();
    let step = |actor: usize| {
        let (rng, db) = &mut *actors[actor].lock();
        let (id, instance) = (rng.usize(..COUNTERS), rng.usize(..INSTANCES));
        match actor {
            0 | 1 => {
                let connection = db.take().or_else(|| Db::try_connect(&url).ok());
                *db = connection.filter(|db| history.write_directly(db, id, rng).is_ok());
            }
            2 => {
                let reply =
                    try_send("POST", &format!("http://127.0.0.1:{}/bump/{id}", ports[instance]), &[], "");
                if let Some(reply) = reply.ok().filter(|reply| reply.status == 200) {
                    history.committed(id, reply.json()[0]["version"].as_i64().unwrap(), Some(instance));
                    history.read(instance, ports[instance], id, READS[rng.usize(..READS.len())]);
                }
            }
            // Most reads stay with one instance, so that a paused one does not hold up every reader.
            _ => {
                let instance = if rng.u8(..200) == 0 { instance } else { actor % INSTANCES };
                return history.read(
                    instance,
                    ports[instance],
                    id,
                    READS[[0, 0, 0, 4, 4, 4, 1, 2, 3, 3][rng.usize(..10)]],
                );
            }
        }
        thread::sleep(Duration::from_millis(rng.u64(..40)));
    };
    under_load(actors.len(), step, || {
        let mut rng = Rng::with_seed(seed);
        let deadline = Instant::now() + Duration::from_secs(120 + reads / 2000);
        while history.answered() < reads {
            assert!(Instant::now() < deadline, "only {} reads were answered", history.answered());
            let mut kinds: Vec<usize> = (0..faults).collect();
            rng.shuffle(&mut kinds);
            kinds.into_iter().for_each(|kind| stage.fault(kind, &mut rng, &history));
        }
    });
    history
}

#[test]
fn no_answer_is_older_than_its_bound_whatever_fails() {
    let number = |name: &str, default: u64| env::var(name).map_or(default, |text| text.parse().unwrap());
    let history = run(READS[0].1, 12, number("HISTORY_READS", 10_000), number("HISTORY_SEED", 1));
    let [hits, misses, bypasses, failed] = history.reads.each_ref().map(|count| count.load(Relaxed));
    let commits: usize = history.commits.iter().map(|commits| commits.lock().len()).sum();
    let violations = history.violations.lock();
    println!(
        "{} reads ({hits} HIT, {misses} MISS, {bypasses} BYPASS), {failed} not answered, {commits} commits, {} violations",
        history.answered(),
        violations.len()
    );
    assert!(violations.is_empty(), "{:#?}", &violations[..violations.len().min(10)]);
    assert!(hits > history.answered() / 4 && misses > 0 && bypasses > 0 && commits > 100);
}

#[test]
fn the_checker_catches_a_cache_that_misses_changes() {
    let history = run("-- @watch counters.other = :id\nselect hidden(:id) as version", 1, 1000, 1);
    assert!(history.violations.lock().len() > 100);
}
