use std::process::Command;

use tempfile::NamedTempFile;

use super::*;

/// A running `larder serve` or `larder dev`.
pub struct App {
    pub process: Process,
    pub port: u16,
    pub admin_port: u16,
    _log: NamedTempFile,
}

impl App {
    pub fn start(command: Command) -> Self {
        Self::start_at(command, free_port().unwrap())
    }

    pub fn start_at(mut command: Command, port: u16) -> Self {
        let (admin_port, log) = (free_port().unwrap(), NamedTempFile::new().unwrap());
        command
            .env("LARDER_LISTEN", format!("127.0.0.1:{port}"))
            .env("LARDER_ADMIN_LISTEN", format!("127.0.0.1:{admin_port}"));
        let mut process = Process::spawn(&mut command, log.path(), Signal::SIGTERM).unwrap();
        process.wait_until(|_| try_get(&format!("http://127.0.0.1:{admin_port}/healthz")).is_ok()).unwrap();
        Self { process, port, admin_port, _log: log }
    }

    #[track_caller]
    pub fn ready(self) -> Self {
        eventually("it is ready", || self.admin("/readyz").status == 200);
        self
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    pub fn admin_url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.admin_port)
    }

    #[track_caller]
    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> Reply {
        try_send(method, &self.url(path), headers, body).unwrap()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.get_with(path, &[])
    }

    #[track_caller]
    pub fn get_with(&self, path: &str, headers: &[(&str, &str)]) -> Reply {
        self.send("GET", path, headers, "")
    }

    /// A request with a token for `sub`.
    #[track_caller]
    pub fn call(&self, sub: &str, method: &str, path: &str, body: &str) -> Reply {
        self.send(method, path, &[("authorization", &token(sub))], body)
    }

    #[track_caller]
    pub fn admin(&self, path: &str) -> Reply {
        try_get(&self.admin_url(path)).unwrap()
    }

    /// Asks until the answer has this `X-Cache`.
    #[track_caller]
    pub fn until(&self, cache: &str, path: &str) -> Reply {
        let mut reply = None;
        eventually(&format!("{path} is {cache}"), || reply.insert(self.get(path)).cache() == cache);
        reply.unwrap()
    }

    #[track_caller]
    pub fn warm(&self, path: &str) -> Reply {
        self.until("HIT", path)
    }

    /// The sum of the series that `selector` names: a metric, then any `label=value`, with spaces between.
    #[track_caller]
    pub fn metric(&self, selector: &str) -> f64 {
        let mut words = selector.split(' ');
        let name = words.next().unwrap();
        let labels: Vec<String> = words.map(|label| format!("{}\"", label.replacen('=', "=\"", 1))).collect();
        let metrics = self.admin("/metrics");
        let series = metrics.text().lines().filter(|line| {
            line.strip_prefix(name).is_some_and(|rest| rest.starts_with(['{', ' ']))
                && labels.iter().all(|label| line.contains(label))
        });
        let values = series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.reduce(|sum, value| sum + value).unwrap_or_else(|| panic!("no series: {selector}"))
    }

    pub fn queries(&self) -> f64 {
        self.metric("larder_db_queries_total")
    }

    #[track_caller]
    pub fn await_breaker(&self, state: &str) {
        eventually(&format!("the breaker is {state}"), || {
            self.metric(&format!("larder_cache_breaker_state state={state}")) == 1.0
        });
    }

    #[track_caller]
    pub fn await_log(&self, part: &str) {
        eventually(&format!("the log has {part:?}"), || self.process.log().contains(part));
    }

    /// Sends SIGHUP, and says whether the new routes were taken.
    #[track_caller]
    pub fn reload(&self) -> bool {
        let counts = || {
            ["reloaded the routes", "routes keep serving"].map(|it| self.process.log().matches(it).count())
        };
        let before = counts();
        self.process.signal(Signal::SIGHUP);
        eventually("it has reloaded", || counts() != before);
        counts()[0] > before[0]
    }

    pub fn resident_megabytes(&self) -> f64 {
        let ps = succeeds(Command::new("ps").args(["-o", "rss=", "-p", &self.process.id().to_string()]));
        ps.trim().parse::<f64>().unwrap() / 1024.0
    }
}

impl Drop for App {
    fn drop(&mut self) {
        show_log_on_failure(&self.process);
    }
}

pub fn show_log_on_failure(process: &Process) {
    if std::thread::panicking() {
        let log = process.log();
        eprintln!(
            "--- the end of a server's log\n{}",
            &log[log.floor_char_boundary(log.len().saturating_sub(3000))..]
        );
    }
}
