//! A private Postgres server.

use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::unistd::User;

use super::process::{Process, Signal, find_program, free_port, unprivileged};

/// A Postgres server on a free loopback port, with the superuser `postgres`. Dropping it stops it.
pub struct Postgres {
    process: Option<Process>,
    folder: PathBuf,
    handle: File,
    account: Option<User>,
    port: u16,
    password: String,
    settings: Vec<String>,
}

impl Postgres {
    /// Starts the server whose files are in `folder`, creating them the first time.
    /// Each of `settings` is `name=value`.
    pub fn start(folder: &Path, settings: &[&str]) -> Result<Self> {
        let mut server = Self::prepare(folder, settings)?;
        if !server.data().join("PG_VERSION").exists() {
            server.run(
                server
                    .command("initdb")?
                    .args([
                        "--username=postgres",
                        "--auth=password",
                        "--encoding=UTF8",
                        "--locale=C",
                        "--no-sync",
                    ])
                    .arg("--pwfile")
                    .arg(server.folder_for_server().join("password"))
                    .arg(server.folder_for_server().join("data")),
            )?;
        }
        server.start_again()?;
        Ok(server)
    }

    /// Starts a streaming standby of this server, with its files in `folder`.
    pub fn standby(&self, folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder)?;
        fs::write(folder.join("password"), &self.password)?;
        let settings: Vec<&str> = self.settings.iter().map(String::as_str).collect();
        let mut standby = Self::prepare(folder, &settings)?;
        standby.run(
            standby
                .command("pg_basebackup")?
                .args([
                    "--write-recovery-conf",
                    "--checkpoint=fast",
                    "--no-sync",
                    "--dbname",
                    &self.url(),
                    "--pgdata",
                ])
                .arg(standby.folder_for_server().join("data")),
        )?;
        standby.start_again()?;
        Ok(standby)
    }

    fn prepare(folder: &Path, settings: &[&str]) -> Result<Self> {
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        let folder = folder.canonicalize()?;
        let password_file = folder.join("password");
        if !password_file.exists() {
            fs::write(&password_file, format!("{:016x}", getrandom::u64()?))?;
        }
        let handle = File::open(&folder)?;
        let account = unprivileged()?;
        if let Some(account) = &account {
            for path in [&folder, &password_file] {
                chown(path, Some(account.uid.as_raw()), Some(account.gid.as_raw()))?;
            }
            fcntl(&handle, FcntlArg::F_SETFD(FdFlag::empty()))?;
        }
        Ok(Self {
            process: None,
            password: fs::read_to_string(password_file)?,
            folder,
            handle,
            account,
            port: free_port()?,
            settings: settings.iter().map(|&setting| setting.to_owned()).collect(),
        })
    }

    /// Starts the server on its old port, and waits until it accepts connections.
    pub fn start_again(&mut self) -> Result<()> {
        let mut command = self.command("postgres")?;
        command.arg("-D").arg(self.folder_for_server().join("data"));
        command.args(["-h", "127.0.0.1", "-k", "", "-p", &self.port.to_string()]);
        command.args(self.settings.iter().flat_map(|setting| ["-c", setting]));
        let mut process = Process::spawn(&mut command, &self.folder.join("postgres.log"), Signal::SIGINT)?;
        let pid_file = self.data().join("postmaster.pid");
        process.wait_until(|process| {
            let state = fs::read_to_string(&pid_file).unwrap_or_default();
            state.starts_with(&format!("{}\n", process.id())) && state.trim_end().ends_with("\nready")
        })?;
        self.process = Some(process);
        Ok(())
    }

    /// Shuts the server down cleanly.
    pub fn stop(&mut self) {
        self.process = None;
    }

    /// Ends the server with no checkpoint, so that it starts again through crash recovery.
    pub fn crash(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.stop(Signal::SIGQUIT);
        }
    }

    /// The postmaster, while it runs.
    pub fn process(&self) -> Option<&Process> {
        self.process.as_ref()
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn password(&self) -> &str {
        &self.password
    }

    /// The URL of the database `postgres`, as the superuser.
    pub fn url(&self) -> String {
        format!("postgres://postgres:{}@127.0.0.1:{}/postgres", self.password, self.port)
    }

    /// The data directory.
    pub fn data(&self) -> PathBuf {
        self.folder.join("data")
    }

    /// One of the programs that came with the server, such as `psql` or `pgbench`.
    pub fn program(name: &str) -> Result<PathBuf> {
        Ok(find_program("initdb")?.canonicalize()?.with_file_name(name))
    }

    /// The server's account may not pass through the folder's parents, such as `/root`. On Linux
    /// it reaches the folder through a handle that it inherits.
    fn folder_for_server(&self) -> PathBuf {
        if self.account.is_some() && cfg!(target_os = "linux") {
            format!("/proc/self/fd/{}", self.handle.as_raw_fd()).into()
        } else {
            self.folder.clone()
        }
    }

    fn command(&self, program: &str) -> Result<Command> {
        let mut command = Command::new(Self::program(program)?);
        command.current_dir("/").env("LC_ALL", "C");
        if let Some(account) = &self.account {
            command.uid(account.uid.as_raw()).gid(account.gid.as_raw());
        }
        Ok(command)
    }

    fn run(&self, command: &mut Command) -> Result<()> {
        let output = command.output()?;
        ensure!(
            output.status.success(),
            "cannot create a database in {}:\n{}",
            self.folder.display(),
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(())
    }
}
