//! Finds the primary among a URL's hosts and connects to it.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinHandle};
use tokio::time::{sleep, timeout};
use tokio_postgres::error::{DbError, SqlState};
use tokio_postgres::types::Type;
use tokio_postgres::{AsyncMessage, CancelToken, Client, Config, Connection, Error};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::url::Keywords;
use super::{Failure, describe, tapped, tls};

/// The first column fails on a standby. The second is true when this connection's own start-up
/// packet reached the backend, which a pooler such as PgBouncer never passes on. The third is true
/// if there is a login trigger.
const GREETING: &str = "select case when pg_is_in_recovery() then pg_current_xact_id()::text end, source = 'client' and reset_val = $1, \
       exists (select from pg_event_trigger where evtevent = 'login') \
     from pg_settings where name = 'application_name'";

/// Those that PgBouncer sets for each client, and those that decide what a statement means.
const POOLER_SETTINGS: [&str; 8] = [
    "application_name",
    "client_encoding",
    "datestyle",
    "row_security",
    "search_path",
    "standard_conforming_strings",
    "statement_timeout",
    "timezone",
];

type Notices = Option<mpsc::Sender<DbError>>;

pub struct Connector {
    hosts: Vec<Vec<Config>>,
    tls: MakeRustlsConnect,
    /// Whether what its connections run can be [recorded](super::Recording).
    pub is_tapped: bool,
    host_timeout: Duration,
    /// Tried first, so that only one connection pays for a silent host after a failover.
    last_good: AtomicUsize,
    pooled: AtomicBool,
    has_login_trigger: AtomicBool,
    startup: [String; 4],
    preset_names: Mutex<BTreeSet<String>>,
}

impl Connector {
    /// `setting` names the URL in errors.
    pub fn new(setting: &str, url: Option<&str>) -> Result<Self> {
        let url = url.with_context(|| format!("{setting} is not set"))?;
        let build = || -> Result<Self> {
            let keywords = Keywords::parse(url, |name| std::env::var(name).ok())?;
            Ok(Self {
                hosts: keywords.hosts()?,
                tls: tls::connector(&keywords)?,
                is_tapped: false,
                host_timeout: keywords.connect_timeout()?,
                last_good: AtomicUsize::new(0),
                pooled: AtomicBool::new(false),
                has_login_trigger: AtomicBool::new(false),
                startup: ["user", "dbname", "options", "application_name"]
                    .map(|keyword| keywords.get(keyword).unwrap_or_default().to_owned()),
                preset_names: Mutex::new(POOLER_SETTINGS.map(str::to_owned).into()),
            })
        };
        build().with_context(|| format!("{setting} is not valid"))
    }

    /// Whether a pooler may give each transaction to another backend. Then nothing may be left
    /// in the session: no named statement and no setting.
    pub fn is_pooled(&self) -> bool {
        self.pooled.load(Relaxed)
    }

    /// Whether a session may begin with settings that RESET does not bring back.
    pub fn is_preset(&self) -> bool {
        self.is_pooled() || self.has_login_trigger.load(Relaxed)
    }

    /// The settings that a session is known to begin with, if it [is preset](Self::is_preset).
    pub fn preset_names(&self) -> Vec<String> {
        self.preset_names.lock().iter().cloned().collect()
    }

    pub fn add_preset_names(&self, names: impl Iterator<Item = String>) {
        self.preset_names.lock().extend(names);
    }

    /// The parts of the URL that become settings of a session, or choose a pooler's.
    pub fn startup(&self) -> &[String] {
        &self.startup
    }

    /// The longest that connecting takes.
    pub fn deadline(&self) -> Duration {
        self.host_timeout * self.hosts.len() as u32
    }

    /// A connection outside the pool. The server's notices go to `notices`.
    pub async fn session(&self, notices: Notices) -> Result<Session, Failure> {
        match timeout(self.deadline(), self.connect(notices)).await {
            Ok(Ok((client, driver))) => Ok(Session { client, driver: driver.abort_handle() }),
            // These two do not mend themselves, so start-up must tell them from an outage.
            Ok(Err(error)) if error.code().is_some_and(|code| ["28", "3D"].contains(&&code.code()[..2])) => {
                Err(error.into())
            }
            Ok(Err(error)) => Err(Failure::Unavailable(describe(&error).into())),
            Err(_) => Err(Failure::Unavailable("connecting timed out".into())),
        }
    }

    /// The caller sets the deadline for the last host.
    pub(super) async fn connect(&self, notices: Notices) -> Result<(Client, JoinHandle<()>), Error> {
        let first = self.last_good.load(Relaxed);
        let host = |turn: usize| self.connect_host((first + turn) % self.hosts.len(), &notices);
        let last = self.hosts.len() - 1;
        for turn in 0..last {
            if let Ok(Ok(connection)) = timeout(self.host_timeout, host(turn)).await {
                return Ok(connection);
            }
        }
        host(last).await
    }

    async fn connect_host(&self, index: usize, notices: &Notices) -> Result<(Client, JoinHandle<()>), Error> {
        let ways = &self.hosts[index];
        let mut outcome = self.open(&ways[0], notices).await;
        if let (Err(error), Some(fallback)) = (&outcome, ways.get(1))
            && error.code().is_none_or(|code| *code == SqlState::INVALID_AUTHORIZATION_SPECIFICATION)
        {
            outcome = self.open(fallback, notices).await.or(outcome);
        }
        let (client, mut driver) = outcome?;
        // The driver is spawned only afterwards, so that giving up here closes the socket.
        let name = ways[0].get_application_name();
        let arguments = [(&name as _, Type::TEXT)];
        let greeting = tokio::select! {
            biased;
            greeting = client.query_typed_one(GREETING, &arguments) => greeting?,
            () = &mut driver => {
                drop(driver);
                return Err(client.check_connection().await.expect_err("the connection has ended"));
            }
        };
        self.pooled.fetch_or(!greeting.try_get::<_, bool>(1)?, Relaxed);
        self.has_login_trigger.fetch_or(greeting.try_get(2)?, Relaxed);
        self.last_good.store(index, Relaxed);
        Ok((client, tokio::spawn(driver)))
    }

    async fn open(
        &self,
        config: &Config,
        notices: &Notices,
    ) -> Result<(Client, BoxFuture<'static, ()>), Error> {
        if self.is_tapped {
            let (socket, tls) = tapped::open(config, &self.tls).await;
            return config
                .connect_raw(socket, tls)
                .await
                .map(|(client, it)| (client, drive(it, notices.clone())));
        }
        config.connect(self.tls.clone()).await.map(|(client, it)| (client, drive(it, notices.clone())))
    }

    /// Asks Postgres to stop what a connection is running.
    pub(super) async fn cancel(&self, token: CancelToken) {
        let cancel = async {
            if self.is_tapped {
                let (socket, tls) =
                    tapped::open(&self.hosts[self.last_good.load(Relaxed)][0], &self.tls).await;
                return token.cancel_query_raw(socket, tls).await;
            }
            token.cancel_query(self.tls.clone()).await
        };
        // If this fails, the statement timeout still ends the query.
        let _ = timeout(self.host_timeout, cancel).await;
    }
}

fn drive<S, T>(mut connection: Connection<S, T>, notices: Notices) -> BoxFuture<'static, ()>
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    T: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    Box::pin(async move {
        while let Some(Ok(message)) = poll_fn(|context| connection.poll_message(context)).await {
            if let (AsyncMessage::Notice(notice), Some(notices)) = (message, &notices) {
                let _ = notices.try_send(notice);
            }
        }
    })
}

/// A connection that is closed when dropped, even if the server has stopped answering.
pub struct Session {
    client: Client,
    driver: AbortHandle,
}

impl Deref for Session {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let driver = self.driver.clone();
        if let Ok(runtime) = Handle::try_current() {
            // The pause lets the driver say goodbye, which keeps the server's log quiet.
            runtime.spawn(async move {
                sleep(Duration::from_millis(100)).await;
                driver.abort();
            });
        }
    }
}
