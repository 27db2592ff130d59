use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// Nothing listens, and open connections are reset.
    Refuse,
    /// Connections are accepted, then reset.
    Reset,
    /// Bytes are held until the fault ends.
    Stall,
    /// Replies are late by this many milliseconds.
    Delay(u64),
}

struct Shared {
    upstream: AtomicU16,
    accepted: AtomicUsize,
    /// Connections with a lower number silently drop their bytes.
    silenced: AtomicUsize,
    requests: parking_lot::Mutex<Vec<u8>>,
}

/// A TCP proxy on loopback that misbehaves on demand.
pub struct Proxy {
    pub port: u16,
    fault: watch::Sender<Fault>,
    shared: Arc<Shared>,
    _runtime: Runtime,
}

impl Proxy {
    pub fn to(upstream: u16) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let (port, (fault, faults)) = (super::free_port().unwrap(), watch::channel(Fault::None));
        let shared = Arc::new(Shared {
            upstream: upstream.into(),
            accepted: 0.into(),
            silenced: 0.into(),
            requests: Default::default(),
        });
        let listener = runtime.block_on(TcpListener::bind(("127.0.0.1", port))).unwrap();
        runtime.spawn(accept(listener, faults, shared.clone()));
        Self { port, fault, shared, _runtime: runtime }
    }

    pub fn set(&self, fault: Fault) {
        self.fault.send_replace(fault);
    }

    /// The connections that are open now drop their bytes from here on. New ones work.
    pub fn silence_open_connections(&self) {
        self.shared.silenced.store(self.shared.accepted.load(SeqCst), SeqCst);
    }

    /// New connections go to another server.
    pub fn redirect(&self, upstream: u16) {
        self.shared.upstream.store(upstream, SeqCst);
    }

    /// What clients have sent since this was last called.
    pub fn take_requests(&self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut *self.shared.requests.lock())).into_owned()
    }
}

async fn accept(
    mut listener: TcpListener,
    mut faults: watch::Receiver<Fault>,
    shared: Arc<Shared>,
) -> Option<()> {
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted.ok(),
            _ = faults.wait_for(|fault| *fault == Fault::Refuse) => None,
        };
        if let Some((client, _)) = accepted {
            tokio::spawn(serve(client, shared.accepted.fetch_add(1, SeqCst), faults.clone(), shared.clone()));
        } else {
            let address = listener.local_addr().unwrap();
            drop(listener);
            faults.wait_for(|fault| *fault != Fault::Refuse).await.ok()?;
            listener = TcpListener::bind(address).await.unwrap();
        }
    }
}

async fn serve(
    mut client: TcpStream,
    number: usize,
    mut faults: watch::Receiver<Fault>,
    shared: Arc<Shared>,
) -> Option<()> {
    let mut server = TcpStream::connect(("127.0.0.1", shared.upstream.load(SeqCst))).await.ok()?;
    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let (up, down) = (faults.clone(), faults.clone());
    tokio::select! {
        biased;
        _ = faults.wait_for(|fault| matches!(fault, Fault::Refuse | Fault::Reset)) => {}
        _ = pump(from_client, to_server, true, number, up, &shared) => return None,
        _ = pump(from_server, to_client, false, number, down, &shared) => return None,
    }
    socket2::SockRef::from(&client).set_linger(Some(Duration::ZERO)).ok()
}

async fn pump(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    is_request: bool,
    number: usize,
    mut faults: watch::Receiver<Fault>,
    shared: &Shared,
) -> Option<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let length = from.read(&mut buffer).await.ok().filter(|&length| length > 0)?;
        let bytes = &buffer[..length];
        if is_request && shared.requests.lock().len() < 1 << 20 {
            shared.requests.lock().extend(bytes);
        }
        let fault = *faults.wait_for(|fault| *fault != Fault::Stall).await.ok()?;
        if let (Fault::Delay(millis), false) = (fault, is_request) {
            tokio::time::sleep(Duration::from_millis(millis)).await;
        }
        if number >= shared.silenced.load(SeqCst) {
            to.write_all(bytes).await.ok()?;
        }
    }
}
