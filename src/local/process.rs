//! Child processes that end with their owner.

use std::collections::BTreeSet;
use std::env;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
pub use nix::sys::signal::Signal;
use nix::sys::signal::{kill, killpg};
use nix::unistd::{Pid, Uid, User};
use parking_lot::Mutex;

const START_DEADLINE: Duration = Duration::from_secs(60);
const STOP_DEADLINE: Duration = Duration::from_secs(15);

/// A server process with a log file. Dropping it stops it.
pub struct Process {
    child: Child,
    log: PathBuf,
    stop_signal: Signal,
}

impl Process {
    /// Starts `command` with its output appended to `log`. `stop_signal` is what ends it.
    pub fn spawn(command: &mut Command, log: &Path, stop_signal: Signal) -> Result<Self> {
        let output = File::options().create(true).append(true).open(log)?;
        let child = command
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            // Ctrl-C must reach only the owner, which stops its servers once it has drained.
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(Self { child, log: log.to_owned(), stop_signal })
    }

    /// Polls `ready`. Fails with the end of the log if the process exits or takes too long.
    pub fn wait_until(&mut self, mut ready: impl FnMut(&Self) -> bool) -> Result<()> {
        let deadline = Instant::now() + START_DEADLINE;
        while !ready(self) {
            if self.exit_status().is_some() || Instant::now() > deadline {
                let log = self.log();
                let lines: Vec<&str> = log.lines().collect();
                bail!("a server did not start:\n{}", lines[lines.len().saturating_sub(15)..].join("\n"));
            }
            thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Everything that the process has printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn signal(&self, signal: Signal) {
        // The only failure is a process that has already ended.
        let _ = kill(self.pid(), signal);
    }

    /// `None` while it runs.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Sends `signal` and waits for the process to end, killing it if it takes too long.
    pub fn stop(&mut self, signal: Signal) {
        if self.exit_status().is_some() {
            return;
        }
        self.signal(signal);
        self.signal(Signal::SIGCONT);
        let deadline = Instant::now() + STOP_DEADLINE;
        while self.exit_status().is_none() {
            if Instant::now() > deadline {
                let _ = killpg(self.pid(), Signal::SIGKILL);
                let _ = self.child.wait();
                return;
            }
            thread::sleep(Duration::from_millis(2));
        }
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.id().cast_signed())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop(self.stop_signal);
    }
}

/// A free loopback port. It is below the range that the system gives to outgoing connections,
/// so that it is still free when a stopped server starts again.
pub fn free_port() -> Result<u16> {
    static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    (0..1000)
        .map(|_| fastrand::u16(12_000..32_000))
        .find(|&port| GIVEN.lock().insert(port) && TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
        .context("no free loopback port")
}

/// Looks for a program on `PATH`, then where Debian and Homebrew keep servers that are not on it.
pub fn find_program(name: &str) -> Result<PathBuf> {
    let mut versioned: Vec<PathBuf> = ["/usr/lib/postgresql", "/opt/homebrew/opt", "/usr/local/opt"]
        .into_iter()
        .flat_map(fs::read_dir)
        .flatten()
        .flatten()
        .map(|entry| entry.path().join("bin"))
        .collect();
    versioned.sort_by(|a, b| b.cmp(a));
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain([PathBuf::from("/usr/sbin")])
        .chain(versioned)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
        .with_context(|| {
            format!("`{name}` is not installed. Install it with apt or Homebrew, or add its folder to PATH")
        })
}

/// The account for servers that refuse to run as root, or `None` when this process is not root.
pub fn unprivileged() -> Result<Option<User>> {
    if !Uid::effective().is_root() {
        return Ok(None);
    }
    let user = User::from_name("postgres")?.or(User::from_name("nobody")?);
    user.context("Postgres cannot run as root, and there is no `postgres` or `nobody` account").map(Some)
}
