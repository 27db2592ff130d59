//! The other servers and programs that tests start.

use std::fs::{self, Permissions};
use std::net::TcpStream;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use larder::local::unprivileged;
use tempfile::TempDir;

use super::*;

/// A server with a folder of its own, which is ready once its port accepts connections.
pub struct Tool {
    pub process: Process,
    pub port: u16,
    _folder: TempDir,
}

impl Tool {
    /// In `files` and `arguments`, `{port}` and `{folder}` are filled in.
    pub fn start(program: &str, files: &[(&str, &str)], arguments: &[&str]) -> Self {
        let (port, folder) = (free_port().unwrap(), shared_folder());
        let fill = |text: &str| {
            text.replace("{port}", &port.to_string()).replace("{folder}", folder.path().to_str().unwrap())
        };
        for (name, text) in files {
            fs::write(folder.path().join(name), fill(text)).unwrap();
        }
        let mut command = Command::new(find_program(program).unwrap());
        command.args(arguments.iter().map(|argument| fill(argument))).current_dir(folder.path());
        if let Some(account) = unprivileged().unwrap().filter(|_| program == "pgbouncer") {
            command.uid(account.uid.as_raw()).gid(account.gid.as_raw());
        }
        let signal = if ["nginx", "varnishd"].contains(&program) { Signal::SIGTERM } else { Signal::SIGKILL };
        let mut process = Process::spawn(&mut command, &folder.path().join("output.log"), signal).unwrap();
        process.wait_until(|_| TcpStream::connect(("127.0.0.1", port)).is_ok()).unwrap();
        Self { process, port, _folder: folder }
    }

    /// `http` is the inside of the `http` block.
    pub fn nginx(http: &str) -> Self {
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {{folder}}/{kind};"));
        let config = format!(
            "daemon off; pid {{folder}}/pid; events {{}} http {{ access_log off; {} {http} }}",
            temporary.join(" ")
        );
        Self::start("nginx", &[("nginx.conf", &config)], &["-e", "stderr", "-c", "{folder}/nginx.conf"])
    }

    /// In transaction mode, before `postgres`. `database` ends the database's line, and `settings` the file.
    pub fn pgbouncer(postgres: &Postgres, database: &str, settings: &str) -> Self {
        let config = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} {database}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {{port}}\nunix_socket_dir =\nauth_type = plain\nauth_file = users\npool_mode = transaction\n{settings}\n",
            postgres.port()
        );
        let users = format!("\"postgres\" \"{}\"\n\"api\" \"secret\"\n", postgres.password());
        Self::start("pgbouncer", &[("pgbouncer.ini", &config), ("users", &users)], &["pgbouncer.ini"])
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }
}

impl Drop for Tool {
    fn drop(&mut self) {
        show_log_on_failure(&self.process);
    }
}

/// A folder that a server under another account can use.
pub fn shared_folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(folder.path(), Permissions::from_mode(0o777)).unwrap();
    folder
}

#[track_caller]
pub fn openssl(folder: &Path, arguments: &str) -> String {
    succeeds(Command::new("openssl").args(arguments.split(' ')).current_dir(folder))
}

/// A private authority `ca.crt`, its `server.crt` and `server.key` for localhost, and an unrelated `other.crt`.
pub struct Certificates(TempDir);

impl Certificates {
    pub fn new() -> Self {
        let folder = shared_folder();
        let new = |name: &str, rest: &str| {
            let key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes";
            openssl(
                folder.path(),
                &format!("req -x509 -days 2 {key} -keyout {name}.key -out {name}.crt {rest}"),
            );
            if let Some(account) = unprivileged().unwrap() {
                chown(folder.path().join(format!("{name}.key")), Some(account.uid.as_raw()), None).unwrap();
            }
        };
        new("ca", "-subj /CN=authority");
        new("other", "-subj /CN=localhost");
        new(
            "server",
            "-subj /CN=server -CA ca.crt -CAkey ca.key -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE",
        );
        Self(folder)
    }

    pub fn path(&self, name: &str) -> String {
        PathBuf::from(self.0.path()).join(name).to_str().unwrap().to_owned()
    }
}

/// Sends a signal to the postmaster and to all of its children.
pub fn signal_postgres(postgres: &Postgres, signal: &str) {
    let postmaster = postgres.process().unwrap().id().to_string();
    succeeds(Command::new("kill").args([signal, &postmaster]));
    Command::new("pkill").args([signal, "-P", &postmaster]).status().unwrap();
}

/// Keeps a Postgres frozen until it is dropped.
pub struct Frozen<'a>(&'a Postgres);

pub fn freeze(postgres: &Postgres) -> Frozen<'_> {
    signal_postgres(postgres, "-STOP");
    Frozen(postgres)
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        signal_postgres(self.0, "-CONT");
    }
}
