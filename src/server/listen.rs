//! The two listening sockets, their actix-web servers, and the orderly end of both.

use std::net::{Shutdown, SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use actix_web::dev::{ServerHandle, fn_service};
use actix_web::{App, HttpServer};
use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

use super::{ServerSettings, Service, admin};

/// Longer than the 60 s after which most load balancers drop an idle connection, so that they close first.
const KEEP_ALIVE: Duration = Duration::from_secs(75);
/// How long answers that are ready may take to leave, at shutdown.
const LAST_WRITES: Duration = Duration::from_secs(5);
const BACKLOG: i32 = 4096;

/// Bound before anything else starts, so that a taken port fails at once.
pub struct Listeners {
    routes: TcpListener,
    admin: TcpListener,
}

pub struct Running {
    pub routes: SocketAddr,
    pub admin: SocketAddr,
    handles: [ServerHandle; 2],
    listener: Socket,
    service: &'static Service,
}

impl Listeners {
    pub fn bind(settings: &ServerSettings) -> Result<Self> {
        // The usual soft limit of 1,024 files is far below the connection limit.
        if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, hard.min(1 << 20), hard);
        }
        let named = |name: &str, address: &str| {
            bind(address).with_context(|| format!("{name}: cannot listen on {address}"))
        };
        Ok(Self {
            routes: named("LARDER_LISTEN", &settings.listen)?,
            admin: named("LARDER_ADMIN_LISTEN", &settings.admin_listen)?,
        })
    }

    pub fn serve(self, service: &'static Service, settings: &ServerSettings) -> Result<Running> {
        let (routes, admin) = (self.routes.local_addr()?, self.admin.local_addr()?);
        let listener = self.routes.try_clone()?.into();
        let workers = settings
            .workers
            .map_or_else(|| thread::available_parallelism().map_or(1, usize::from), usize::from);
        // One service for every path, because actix-web's router is a linear scan and cannot be replaced.
        let routes_server = HttpServer::new(move || {
            App::new().default_service(fn_service(move |request| service.handle(request)))
        })
        .workers(workers)
        .worker_max_blocking_threads(2)
        .max_connections((settings.max_connections as usize).div_ceil(workers))
        .keep_alive(KEEP_ALIVE)
        .tcp_nodelay(true)
        // So that a client who leaves drops its request, which cancels its query.
        .h1_allow_half_closed(false)
        .disable_signals()
        .shutdown_timeout(LAST_WRITES.as_secs())
        .listen(self.routes)?
        .run();
        let admin_server =
            HttpServer::new(move || App::new().configure(|app| admin::configure(app, service, routes)))
                .workers(1)
                .max_connections(256)
                .disable_signals()
                .listen(self.admin)?
                .run();
        actix::spawn(service.keep_history());
        let handles = [routes_server.handle(), admin_server.handle()];
        actix::spawn(async { drop(tokio::join!(routes_server, admin_server)) });
        Ok(Running { routes, admin, handles, listener, service })
    }
}

impl Running {
    /// Fails readiness, keeps serving for `drain` so that load balancers notice, then finishes
    /// the requests that are under way.
    pub async fn stop(self, drain: Duration) {
        self.service.is_draining.store(true, Relaxed);
        tokio::time::sleep(drain).await;
        let [routes, admin] = self.handles;
        #[cfg(target_os = "linux")]
        empty_the_queue(&self.listener).await;
        // actix-web would end each idle worker at once, and with it the Postgres connections that it
        // opened and that other workers are using. So only the socket closes until all are idle.
        routes.pause().await;
        let _ = self.listener.shutdown(Shutdown::Read);
        let Service { under_way, engine, upstream, .. } = self.service;
        let longest = upstream.iter().fold(engine.database.timeout, |longest, it| longest.max(it.timeout));
        under_way.close();
        let _ = tokio::time::timeout(longest + LAST_WRITES, under_way.wait()).await;
        drop(self.listener);
        routes.stop(true).await;
        admin.stop(false).await;
    }
}

/// Closing a socket resets the connections that wait in its queue, and a proxy will not send a POST
/// twice. So the socket first ignores new handshakes, while its queue is taken. Those clients try
/// again, are refused, and can safely go elsewhere.
#[cfg(target_os = "linux")]
async fn empty_the_queue(listener: &Socket) {
    use socket2::SockFilter;
    const LOAD_BYTE: u16 = 0x30;
    const JUMP_IF_SET: u16 = 0x45;
    const KEEP_BYTES: u16 = 0x06;
    const TCP_FLAGS: u32 = 13;
    const SYN: u32 = 0x02;
    let drop_handshakes = [
        SockFilter::new(LOAD_BYTE, 0, 0, TCP_FLAGS),
        SockFilter::new(JUMP_IF_SET, 0, 1, SYN),
        SockFilter::new(KEEP_BYTES, 0, 0, 0),
        SockFilter::new(KEEP_BYTES, 0, 0, u32::MAX),
    ];
    if listener.attach_filter(&drop_handshakes).is_ok() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

fn bind(address: &str) -> Result<TcpListener> {
    let address = address.to_socket_addrs()?.next().context("it names no address")?;
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    // actix-web has no write timeout. Connections inherit this one, for clients that stop reading.
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(Duration::from_secs(30)))?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}
