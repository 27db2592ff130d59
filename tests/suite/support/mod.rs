mod app;
mod browser;
mod db;
mod http;
mod origin;
mod proxy;
mod sentinel;
mod tenants;
mod tools;
mod world;

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

pub use app::*;
pub use browser::*;
pub use db::*;
pub use http::*;
pub use larder::local::{Postgres, Process, Redis, Signal, find_program, free_port};
pub use origin::*;
pub use proxy::*;
pub use sentinel::*;
pub use serde_json::{Value, json};
pub use tenants::*;
pub use tools::*;
pub use world::*;

/// Polls until `condition` holds. The deadline is generous: speed is the benchmark's business.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(40);
    while !condition() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// Repeats `check` for a while, to show that something does not happen.
pub fn throughout(millis: u64, mut check: impl FnMut()) {
    let end = Instant::now() + Duration::from_millis(millis);
    while Instant::now() < end {
        check();
        thread::sleep(Duration::from_millis(2));
    }
}

/// Lets the promised 100 ms pass. This is the one wait that must not be a poll.
pub fn pass_the_bound() {
    thread::sleep(Duration::from_millis(101));
}

/// Runs `count` calls at once.
pub fn together<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Calls `step` again and again on `threads` threads, for as long as `story` runs.
pub fn under_load<T>(threads: usize, step: impl Fn(usize) + Sync, story: impl FnOnce() -> T) -> T {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (stop, step) = (&AtomicBool::new(false), &step);
    thread::scope(|scope| {
        let _stop = StopOnDrop(stop);
        for index in 0..threads {
            scope.spawn(move || {
                while !stop.load(Ordering::Relaxed) {
                    step(index);
                }
            });
        }
        story()
    })
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}
