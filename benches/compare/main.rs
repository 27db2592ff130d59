//! `cargo bench [SECTION...]`: the release binary beside its peers. `docs/benchmarks.md` has the method.

#[allow(dead_code, unused_imports)]
#[path = "../../tests/suite/support/mod.rs"]
mod support;

mod apps;
mod database;
mod dependencies;
mod features;
mod footprint;
mod handlers;
mod outages;
mod peers;
mod race;
mod reads;
mod report;
mod samples;
mod shop;
mod stage;
mod wrk;

use std::env;
use std::process::Command;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use report::Report;
use stage::Stage;
use support::{repository, succeeds};

/// The same as the binary's, so that the hand-written handlers are not at a disadvantage.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Section = fn(&mut Stage, &mut Report);

const SECTIONS: [(&str, Section); 21] = [
    ("shop", shop::usual),
    ("tenfold", shop::tenfold),
    ("hits", reads::hits),
    ("variants", reads::variants),
    ("connections", reads::connections),
    ("sizes", reads::sizes),
    ("redis", reads::from_redis),
    ("features", features::requests),
    ("growth", features::growth),
    ("samples", samples::queries),
    ("dependencies", dependencies::costs),
    ("uncached", database::uncached),
    ("outage", outages::throughput),
    ("breaker", outages::timings),
    ("sentinel", outages::sentinel),
    ("overload", outages::overload),
    ("forecast", outages::forecast),
    ("footprint", footprint::memory_and_start),
    ("instances", footprint::instances),
    ("apps", apps::in_front),
    ("triggers", database::triggers),
];

fn main() {
    let arguments: Vec<String> = env::args().skip(1).collect();
    if let [command, kind, port] = arguments.as_slice()
        && command == "handler"
    {
        return handlers::serve(kind, port.parse().unwrap());
    }
    // `cargo test --all-targets` runs this too, without the flag and without optimisation.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return;
    }
    let chosen: Vec<&String> = arguments.iter().filter(|argument| !argument.starts_with('-')).collect();
    let names = SECTIONS.map(|(name, _)| name);
    assert!(chosen.iter().all(|name| names.contains(&name.as_str())), "the sections are {names:?}");

    assert!(Command::new(repository("scripts/install")).arg("bench").status().unwrap().success());
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    // Every server inherits this core. The load comes from the other.
    succeeds(Command::new("taskset").args(["-pc", "0", &std::process::id().to_string()]));
    let (mut stage, mut report) = (Stage::new(), Report::default());
    for (name, section) in SECTIONS {
        if chosen.is_empty() || chosen.iter().any(|chosen| *chosen == name) {
            section(&mut stage, &mut report);
        }
    }
    report.finish();
}
