//! Runs wrk on the second core.

use std::io::Write;
use std::process::Command;
use std::{env, fs};

use serde::Deserialize;

use crate::support::*;

#[derive(Clone)]
pub struct Request {
    pub method: &'static str,
    /// `{n}` stands for a number that is never repeated.
    pub path: String,
    pub header: Option<(&'static str, String)>,
}

impl Request {
    pub fn get(path: &str) -> Self {
        Self { method: "GET", path: path.into(), header: None }
    }

    pub fn send(&self, port: u16) -> Reply {
        let path = self.path.replace("{n}", &fastrand::u32(1..).to_string());
        let headers: Vec<(&str, &str)> =
            self.header.iter().map(|(name, value)| (*name, value.as_str())).collect();
        try_send(self.method, &format!("http://127.0.0.1:{port}{path}"), &headers, "").unwrap()
    }
}

#[derive(Clone)]
pub struct Load {
    pub port: u16,
    /// They are sent in turn, again and again.
    pub requests: Vec<Request>,
    pub connections: usize,
    pub seconds: u64,
    /// Each connection waits about this long between two requests.
    pub pause_ms: u64,
}

#[derive(Deserialize)]
pub struct Outcome {
    pub requests: f64,
    /// Answers with a 4xx or 5xx status.
    pub refused: f64,
    pub broken: f64,
    pub seconds: f64,
    pub p99_ms: f64,
    /// Of everything that ran on the servers' core.
    #[serde(skip)]
    pub cpu_seconds: f64,
}

pub fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// Rounds are short and many, because a shared machine's speed drifts within seconds.
pub fn seconds() -> u64 {
    setting("BENCH_SECONDS", 1)
}

impl Load {
    pub fn new(port: u16, requests: Vec<Request>) -> Self {
        Self { port, requests, connections: 64, seconds: seconds(), pause_ms: 0 }
    }

    pub fn run(&self) -> Outcome {
        let mut list = tempfile::NamedTempFile::new().unwrap();
        let text = |Request { method, path, header }: &Request| {
            let header =
                header.as_ref().map_or(String::new(), |(name, value)| format!("{name}: {value}\r\n"));
            let length = if *method == "GET" { "" } else { "Content-Length: 0\r\n" };
            format!("{method} {path} HTTP/1.1\r\nHost: bench\r\n{header}{length}\r\n|")
        };
        list.write_all(self.requests.iter().map(text).collect::<String>().as_bytes()).unwrap();

        let mut wrk = Command::new("taskset");
        wrk.args(["-c", "1", "wrk", "--threads=1", "--timeout=10s"]);
        wrk.args([format!("--connections={}", self.connections), format!("--duration={}s", self.seconds)]);
        wrk.arg("--script")
            .arg(repository("benches/compare/requests.lua"))
            .arg(format!("http://127.0.0.1:{}", self.port));
        wrk.arg("--")
            .arg(list.path())
            .args([self.pause_ms, fastrand::u64(1..1 << 20) << 24].map(|number| number.to_string()));
        let before = busy_seconds();
        let printed = succeeds(&mut wrk);
        Outcome {
            cpu_seconds: busy_seconds() - before,
            ..serde_json::from_str(printed.lines().last().unwrap()).unwrap()
        }
    }
}

/// How long the servers' core has been neither idle nor taken away by a hypervisor.
fn busy_seconds() -> f64 {
    let statistics = fs::read_to_string("/proc/stat").unwrap();
    let line = statistics.lines().find(|line| line.starts_with("cpu0 ")).unwrap();
    let ticks: Vec<f64> = line.split(' ').skip(1).map(|ticks| ticks.parse().unwrap()).collect();
    [0, 1, 2, 5, 6].map(|column| ticks[column]).iter().sum::<f64>() / 100.0
}

/// Moves the calling thread to wrk's core.
pub fn leave_the_servers_core() {
    let thread = fs::read_link("/proc/thread-self").unwrap();
    succeeds(Command::new("taskset").args(["-pc", "1"]).arg(thread.file_name().unwrap()));
}
