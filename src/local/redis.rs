//! A private Redis server.

use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use nix::sys::signal::kill;
use nix::unistd::Pid;

use super::process::{Process, Signal, find_program, free_port};

/// A Redis server on a free loopback port. Dropping it stops it.
pub struct Redis {
    process: Option<Process>,
    program: PathBuf,
    folder: PathBuf,
    port: u16,
}

impl Redis {
    /// Starts a server whose files are in `folder`. `settings` are lines of `redis.conf`, in which
    /// `{port}` stands for the server's port.
    pub fn start(folder: &Path, settings: &[&str]) -> Result<Self> {
        fs::create_dir_all(folder)?;
        let mut server = Self {
            process: None,
            program: find_program("redis-server")
                .or_else(|error| find_program("valkey-server").or(Err(error)))?,
            folder: folder.canonicalize()?,
            port: free_port()?,
        };
        let config = format!(
            "bind 127.0.0.1\nport {{port}}\ndir \"{0}\"\npidfile \"{0}/redis.pid\"\nsave \"\"\n{1}\n",
            server.folder.display(),
            settings.join("\n"),
        );
        fs::write(server.config(), config.replace("{port}", &server.port.to_string()))?;
        server.start_again()?;
        Ok(server)
    }

    /// Starts the server on its old port, from its last dump if there is one.
    pub fn start_again(&mut self) -> Result<()> {
        let mut command = Command::new(&self.program);
        command.arg(self.config());
        let mut process = Process::spawn(&mut command, &self.folder.join("redis.log"), Signal::SIGKILL)?;
        process.wait_until(|_| self.is_listening())?;
        self.process = Some(process);
        Ok(())
    }

    /// Ends the server at once, with no dump.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// The server's process, while it runs.
    pub fn process(&self) -> Option<&Process> {
        self.process.as_ref()
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// A shell command that stops the server and leaves a dump.
    pub fn stop_command(&self) -> String {
        let server = self.program.file_name().unwrap_or_default().to_string_lossy();
        let client = self.program.with_file_name(server.replace("server", "cli"));
        format!("'{}' -p {} shutdown save", client.display(), self.port)
    }

    /// A shell command that starts the server again.
    pub fn start_command(&self) -> String {
        format!("'{}' '{}' --daemonize yes", self.program.display(), self.config().display())
    }

    fn config(&self) -> PathBuf {
        self.folder.join("redis.conf")
    }

    fn is_listening(&self) -> bool {
        TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).is_ok()
    }
}

impl Drop for Redis {
    /// Also ends a server that the user started with [`Redis::start_command`].
    fn drop(&mut self) {
        let own = self.process.take().map(|process| process.id().cast_signed());
        let recorded =
            fs::read_to_string(self.folder.join("redis.pid")).ok().and_then(|pid| pid.trim().parse().ok());
        if let Some(pid) = recorded.filter(|_| recorded != own && self.is_listening()) {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
    }
}
