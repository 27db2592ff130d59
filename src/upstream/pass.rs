//! Passes a request that has no route to the app, as a reverse proxy does.

use std::cell::Cell;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::body::{BodySize, MessageBody};
use actix_web::dev::{Payload, RequestHead};
use actix_web::http::StatusCode;
use actix_web::http::header::{CONTENT_LENGTH, TRANSFER_ENCODING, UPGRADE};
use futures_util::{StreamExt, stream};
use http_body_util::{Either, Empty, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::Upstream;
use super::client::Fault;
use super::headers::{add_client, from_app, is_for_this_hop, to_app};
use super::relay::Relay;
use crate::changes::{Feed, TableSet};
use crate::clock::Moment;
use crate::http::Problem;

/// A WebSocket on which the app says nothing for this long is closed.
const LONGEST_SILENCE: Duration = Duration::from_secs(600);

/// Makes a write show in the next read however its request ends, even if its client has left.
struct Writing(Option<Arc<Feed>>);

impl Drop for Writing {
    fn drop(&mut self) {
        self.0.as_deref().map(Feed::note_own_write);
    }
}

impl Upstream {
    /// `target` is the path and the query.
    pub async fn pass(
        &self,
        head: &RequestHead,
        target: &str,
        payload: Payload,
    ) -> Result<HttpResponse, Problem> {
        let mut writing = Writing((!head.method.is_safe()).then(|| self.feed.clone()));
        let (began, mut payload) = (Moment::now(), Some(payload));
        let progress = Rc::new(Cell::new(began));
        let is_websocket = head.upgrade()
            && head.headers().get(UPGRADE).is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"));
        let has_body = !is_websocket
            && [CONTENT_LENGTH, TRANSFER_ENCODING].iter().any(|name| head.headers().contains_key(name));
        let body = payload.take_if(|_| has_body).map_or(Either::Left(Empty::new()), |payload| {
            let progress = progress.clone();
            let frames = payload.map(move |piece| {
                progress.set(Moment::now());
                piece.map(Frame::data).map_err(io::Error::other)
            });
            Either::Right(StreamBody::new(frames.boxed_local()))
        });
        let request = Request::builder().method(head.method.as_str()).uri(target).body(body);
        let request = request.ok().filter(|_| target.starts_with(['/', '*']));
        let mut request = request.ok_or_else(|| {
            Problem::new(StatusCode::BAD_REQUEST, "invalid_url", "The URL cannot be passed on.")
        })?;
        let headers = request.headers_mut();
        *headers = to_app(head, &self.client.authority, |name| !is_for_this_hop(head, name));
        head.peer_addr.inspect(|address| add_client(headers, address.ip()));
        if is_websocket {
            headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
            headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
        } else if head.headers().contains_key(TRANSFER_ENCODING) {
            headers.remove(header::CONTENT_LENGTH);
            headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }

        let mut sending = pin!(self.client.send(request));
        let sent = loop {
            match (progress.get() + self.timeout).limit(&mut sending).await {
                Some(sent) => break sent,
                None if progress.get().elapsed() >= self.timeout => break Err(Fault::Timeout),
                None => {}
            }
        };
        self.client.count("pass", began, &sent);
        let (response, lease) = sent.map_err(|fault| fault.problem())?;
        if let Some(payload) = payload.filter(|_| is_websocket && response.status() == 101) {
            return Box::pin(tunnel(response, payload)).await.map_err(|fault| fault.problem());
        }
        let (answer, mut relay) = Relay::new(response, lease, self.timeout);
        relay.upload = Some(progress);
        if writing.0.is_some() {
            self.feed.see_own_write(TableSet::ALL, Duration::ZERO).await;
            // An app that streams its answer may commit at the end of it.
            writing.0.take_if(|_| relay.size() != BodySize::Stream);
            relay.guard = Some(Box::new(writing));
        }
        Ok(relay.respond(answer.status, from_app(&answer.headers, self.has_cors)))
    }
}

async fn tunnel(mut response: Response<Incoming>, mut payload: Payload) -> Result<HttpResponse, Fault> {
    let socket = hyper::upgrade::on(&mut response).await.map_err(|error| Fault::of(&error))?;
    let (from_app_socket, mut to_app_socket) = tokio::io::split(TokioIo::new(socket));
    actix::spawn(async move {
        while let Some(Ok(piece)) = payload.next().await {
            (Moment::now() + LONGEST_SILENCE).limit(to_app_socket.write_all(&piece)).await?.ok()?;
        }
        to_app_socket.shutdown().await.ok()
    });
    let pieces = stream::unfold(ReaderStream::new(from_app_socket), async |mut pieces| {
        Some(((Moment::now() + LONGEST_SILENCE).limit(pieces.next()).await??, pieces))
    });
    let mut switching = HttpResponse::SwitchingProtocols();
    for header in from_app(response.headers(), false) {
        switching.append_header(header);
    }
    Ok(switching.upgrade("websocket").streaming(pieces))
}
