//! Runs contenders in turn on the same work, and takes each one's medians.

use std::fs;
use std::io::Read;

use crate::stage::Stage;
use crate::support::*;
use crate::wrk::{Load, Request, setting};

pub struct Contender {
    pub name: String,
    pub process: u32,
    pub load: Load,
}

pub fn contender(name: &str, process: &Process, port: u16, requests: &[Request]) -> Contender {
    Contender { name: name.into(), process: process.id(), load: Load::new(port, requests.to_vec()) }
}

#[derive(Clone)]
pub struct Figures {
    pub name: String,
    pub rate: f64,
    pub cpu_micros: f64,
    pub p99_ms: f64,
    pub megabytes: f64,
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn rounds() -> usize {
    setting("BENCH_ROUNDS", 11) as usize
}

/// Checks each one's answers, warms it, then measures in interleaved rounds.
pub fn race<const N: usize>(stage: &Stage, contenders: [Contender; N]) -> [Figures; N] {
    for contender in &contenders {
        check_answers(stage, contender);
        Load { seconds: 1, connections: contender.load.connections.min(64), ..contender.load.clone() }.run();
    }
    measure(contenders, rounds())
}

pub fn measure<const N: usize>(contenders: [Contender; N], rounds: usize) -> [Figures; N] {
    let rounds: Vec<_> =
        (0..rounds).map(|_| contenders.each_ref().map(|contender| contender.load.run())).collect();
    std::array::from_fn(|index| {
        let (contender, outcomes) = (&contenders[index], || rounds.iter().map(|round| &round[index]));
        assert_eq!(
            outcomes().map(|outcome| outcome.refused + outcome.broken).sum::<f64>(),
            0.0,
            "{} failed requests",
            contender.name
        );
        Figures {
            name: contender.name.clone(),
            rate: median(outcomes().map(|outcome| outcome.requests / outcome.seconds).collect()),
            cpu_micros: median(
                outcomes().map(|outcome| outcome.cpu_seconds * 1e6 / outcome.requests).collect(),
            ),
            p99_ms: median(outcomes().map(|outcome| outcome.p99_ms).collect()),
            megabytes: megabytes(contender.process),
        }
    })
}

fn check_answers(stage: &Stage, Contender { name, load, .. }: &Contender) {
    for request in load.requests.iter().step_by(load.requests.len().div_ceil(5)) {
        let reply = request.send(load.port);
        let is_conditional = matches!(request.header, Some(("If-None-Match", _)));
        assert_eq!(reply.status, if is_conditional { 304 } else { 200 }, "{name}: {}", request.path);
        if let Some(expected) = stage.expected(&request.path).filter(|_| !is_conditional) {
            let body: Box<dyn Read> = match request.header.as_ref().map(|(_, value)| value.as_str()) {
                Some("gzip") => Box::new(flate2::read::GzDecoder::new(&reply.bytes[..])),
                Some("br") => Box::new(brotli::Decompressor::new(&reply.bytes[..], 4096)),
                _ => Box::new(&reply.bytes[..]),
            };
            assert!(
                serde_json::from_reader::<_, Value>(body).unwrap() == expected,
                "{name}: {} is wrong",
                request.path
            );
        }
    }
}

pub fn children(process: u32) -> Vec<u32> {
    let parent = |status: String| {
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse::<u32>().ok())
    };
    let all = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    all.filter(|other| {
        fs::read_to_string(format!("/proc/{other}/status")).ok().and_then(parent) == Some(process)
    })
    .collect()
}

/// The resident memory of a process and its children.
pub fn megabytes(process: u32) -> f64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let own = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
    own.unwrap_or_default() / 1024.0 + children(process).into_iter().map(megabytes).sum::<f64>()
}
