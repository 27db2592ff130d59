use tempfile::TempDir;

use super::*;

/// A master, two replicas and a sentinel, all with passwords, and a second sentinel that never answers.
pub struct SentinelGroup {
    nodes: Vec<Redis>,
    sentinel: Tool,
    silent: Proxy,
    _folder: TempDir,
}

impl SentinelGroup {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let node = |name: &str, role: &str| {
            Redis::start(
                &folder.path().join(name),
                &["requirepass pw", "masterauth pw", "repl-diskless-sync-delay 0", role],
            )
            .unwrap()
        };
        let mut nodes = vec![node("a", "")];
        let master = nodes[0].port();
        nodes.extend(["b", "c"].map(|name| node(name, &format!("replicaof 127.0.0.1 {master}"))));
        eventually("the replicas follow", || {
            Self::command(master, "info replication").matches("state=online").count() == 2
        });

        let config = format!(
            "bind 127.0.0.1\nport {{port}}\nrequirepass pw\nsentinel monitor main 127.0.0.1 {master} 1\nsentinel auth-pass main pw\n\
             sentinel down-after-milliseconds main 500\nsentinel failover-timeout main 1500\n"
        );
        let sentinel = Tool::start(
            "redis-server",
            &[("sentinel.conf", &config)],
            &["{folder}/sentinel.conf", "--sentinel"],
        );
        let silent = Proxy::to(sentinel.port);
        silent.set(Fault::Stall);
        Self { nodes, sentinel, silent, _folder: folder }
    }

    /// With the silent sentinel first, and database 2.
    pub fn url(&self) -> String {
        format!(
            "redis+sentinel://:pw@127.0.0.1:{},127.0.0.1:{}/main/2?sentinel_password=pw",
            self.silent.port, self.sentinel.port
        )
    }

    pub fn command(port: u16, command: &str) -> String {
        redis_command(port, &format!("-a pw --no-auth-warning {command}"))
    }

    pub fn ask_sentinel(&self, question: &str) -> String {
        Self::command(self.sentinel.port, &format!("sentinel {question} main"))
    }

    /// Its port.
    pub fn master(&self) -> u16 {
        self.ask_sentinel("get-master-addr-by-name").lines().last().unwrap().parse().unwrap()
    }

    pub fn node(&mut self, port: u16) -> &mut Redis {
        self.nodes.iter_mut().find(|node| node.port() == port).unwrap()
    }
}
