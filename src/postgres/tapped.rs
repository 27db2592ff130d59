//! A connection whose outgoing bytes pass a [`Tap`], inside any TLS. The driver offers no place for
//! that on a socket that it opens itself.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::TryFutureExt;
use futures_util::future::BoxFuture;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::Config;
use tokio_postgres::config::Host;
use tokio_postgres::tls::{ChannelBinding, MakeTlsConnect, TlsConnect, TlsStream};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::either::Either;

use super::tap::Tap;

type Socket = Either<TcpStream, UnixStream>;
type Rustls = <MakeRustlsConnect as MakeTlsConnect<Socket>>::TlsConnect;

/// A socket that could not be opened fails when it is used, which the driver then reports as its own error.
pub struct Tapped<S>(io::Result<S>, Tap);

pub struct TappedTls(Rustls);

/// For the one host of `config`.
pub async fn open(config: &Config, tls: &MakeRustlsConnect) -> (Tapped<Socket>, TappedTls) {
    let (host, port) = (&config.get_hosts()[0], config.get_ports()[0]);
    let name = if let Host::Tcp(name) = host { name } else { "localhost" };
    let connect = async {
        let stream = match (config.get_hostaddrs().first(), host) {
            (Some(&address), _) => TcpStream::connect((address, port)).await?,
            (_, Host::Tcp(_)) => TcpStream::connect((name, port)).await?,
            (_, Host::Unix(folder)) => {
                return UnixStream::connect(folder.join(format!(".s.PGSQL.{port}"))).await.map(Either::Right);
            }
        };
        stream.set_nodelay(true)?;
        SockRef::from(&stream)
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(config.get_keepalives_idle()))?;
        Ok(Either::Left(stream))
    };
    let Ok(rustls) = MakeTlsConnect::<Socket>::make_tls_connect(&mut tls.clone(), name);
    (Tapped(connect.await, Tap::default()), TappedTls(rustls))
}

impl TlsConnect<Tapped<Socket>> for TappedTls {
    type Stream = Tapped<<Rustls as TlsConnect<Socket>>::Stream>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Stream>>;

    fn connect(self, Tapped(socket, tap): Tapped<Socket>) -> Self::Future {
        Box::pin(async { self.0.connect(socket?).map_ok(|stream| Tapped(Ok(stream), tap)).await })
    }
}

impl<S: Unpin> Tapped<S> {
    fn stream(&mut self) -> io::Result<Pin<&mut S>> {
        self.0.as_mut().map(Pin::new).map_err(|error| io::Error::new(error.kind(), error.to_string()))
    }
}

impl<S: TlsStream + Unpin> TlsStream for Tapped<S> {
    fn channel_binding(&self) -> ChannelBinding {
        self.0.as_ref().map_or(ChannelBinding::none(), S::channel_binding)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Tapped<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream()?.poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Tapped<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(self.stream()?.poll_write(context, bytes))?;
        self.1.take(&bytes[..written]);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream()?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream()?.poll_shutdown(context)
    }
}
