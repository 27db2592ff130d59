//! Connections to the app. Each worker keeps its own.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use actix_web::http::StatusCode;
use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::stream::LocalBoxStream;
use http_body_util::{Either, Empty, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::HeaderValue;
use hyper::{Request, Response, Uri};
use hyper_util::rt::TokioIo;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::either::Either::{Left, Right};

use crate::clock::Moment;
use crate::http::Problem;
use crate::metrics::Metrics;

/// Below any usual server's own limit. A request that meets a closing connection cannot be sent again.
const LONGEST_IDLE: Duration = Duration::from_secs(1);
const CONNECTING: Duration = Duration::from_secs(3);

pub type RequestBody = Either<Empty<Bytes>, StreamBody<LocalBoxStream<'static, io::Result<Frame<Bytes>>>>>;

thread_local! {
    /// The last to be used is at the back.
    static IDLE: RefCell<VecDeque<(SendRequest<RequestBody>, Moment)>> = RefCell::default();
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    #[error("too many answers are being asked of the app")]
    Shed,
    #[error("{0}")]
    Unreachable(String),
    #[error("the app did not answer in time")]
    Timeout,
}

impl Fault {
    pub fn of(error: &dyn Error) -> Self {
        Self::Unreachable(
            error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}")),
        )
    }

    pub fn problem(&self) -> Problem {
        let problem = match self {
            Self::Shed => Problem::overloaded("The app is busy."),
            Self::Unreachable(_) => {
                Problem::new(StatusCode::BAD_GATEWAY, "upstream_unavailable", "The app gave no answer.")
            }
            Self::Timeout => Problem::new(
                StatusCode::GATEWAY_TIMEOUT,
                "upstream_timeout",
                "The app did not answer in time.",
            ),
        };
        problem.because(self.to_string())
    }
}

/// A connection while a response is read from it. Unless it is released, it closes.
pub struct Lease(SendRequest<RequestBody>);

impl Lease {
    pub fn release(self) {
        IDLE.with_borrow_mut(|idle| idle.push_back((self.0, Moment::now())));
    }
}

pub struct Client {
    /// For a request that has no `Host`.
    pub authority: HeaderValue,
    address: (String, u16),
    tls: Option<(TlsConnector, ServerName<'static>)>,
    metrics: Arc<Metrics>,
}

impl Client {
    pub fn new(url: &str, metrics: Arc<Metrics>) -> Result<Self> {
        let url: Uri = url.parse()?;
        let (is_secure, authority) =
            (url.scheme_str() == Some("https"), url.authority().map_or("", |it| it.as_str()));
        ensure!(
            (is_secure || url.scheme_str() == Some("http"))
                && url.path() == "/"
                && url.query().is_none()
                && !authority.contains('@'),
            "write it like http://127.0.0.1:3000, with no path"
        );
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let tls = is_secure.then(|| -> Result<_> {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            let config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()?
                .with_root_certificates(roots)
                .with_no_client_auth();
            Ok((Arc::new(config).into(), host.clone().try_into()?))
        });
        for kind in ["load", "pass"] {
            for result in ["answered", "unreachable", "timeout", "shed"] {
                metrics.upstream_requests.with_label_values(&[kind, result]);
            }
        }
        let address = (host, url.port_u16().unwrap_or(if is_secure { 443 } else { 80 }));
        Ok(Self { authority: authority.try_into()?, address, tls: tls.transpose()?, metrics })
    }

    /// The caller sets the deadline. A request is tried again only if none of it was sent.
    pub async fn send(
        &self,
        mut request: Request<RequestBody>,
    ) -> Result<(Response<Incoming>, Lease), Fault> {
        loop {
            let idle = IDLE.with_borrow_mut(|idle| {
                while idle.pop_front_if(|(_, since)| since.elapsed() > LONGEST_IDLE).is_some() {}
                idle.remove(idle.iter().rposition(|(sender, _)| sender.is_ready())?)
            });
            let is_reused = idle.is_some();
            let mut sender = match idle {
                Some((sender, _)) => sender,
                None => {
                    let connected = (Moment::now() + CONNECTING).limit(Box::pin(self.connect())).await;
                    connected
                        .unwrap_or(Err(io::ErrorKind::TimedOut.into()))
                        .map_err(|error| Fault::of(&error))?
                }
            };
            match sender.try_send_request(request).await {
                Ok(response) => return Ok((response, Lease(sender))),
                Err(mut error) => {
                    request = error
                        .take_message()
                        .filter(|_| is_reused)
                        .ok_or_else(|| Fault::of(&error.into_error()))?
                }
            }
        }
    }

    async fn connect(&self) -> io::Result<SendRequest<RequestBody>> {
        let socket = TcpStream::connect(&self.address).await?;
        socket.set_nodelay(true)?;
        let stream = match &self.tls {
            Some((tls, name)) => Right(tls.connect(name.clone(), socket).await?),
            None => Left(socket),
        };
        let (sender, connection) = handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        actix::spawn(connection.with_upgrades());
        Ok(sender)
    }

    /// Counts one request of a `kind` that began then.
    pub fn count<T>(&self, kind: &str, began: Moment, result: &Result<T, Fault>) {
        let label = match result {
            Ok(_) => "answered",
            Err(Fault::Shed) => "shed",
            Err(Fault::Unreachable(_)) => "unreachable",
            Err(Fault::Timeout) => "timeout",
        };
        self.metrics.upstream_requests.with_label_values(&[kind, label]).inc();
        self.metrics.upstream_seconds.with_label_values(&[kind]).observe(began.elapsed().as_secs_f64());
    }
}
