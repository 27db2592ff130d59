//! Streams the app's response to the client, in bounded memory.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::body::{BodySize, BoxBody, MessageBody};
use actix_web::http::StatusCode;
use bytes::Bytes;
use hyper::Response;
use hyper::body::{Body, Incoming};
use hyper::header::CONTENT_LENGTH;
use tokio::time::{Sleep, sleep};

use super::client::Lease;
use super::headers::Header;
use crate::clock::Moment;

/// The body of a response, from where reading has got to.
pub struct Relay {
    /// What has been read and not passed on.
    start: Bytes,
    rest: Incoming,
    size: BodySize,
    lease: Option<Lease>,
    timeout: Duration,
    /// Present while it waits for the app.
    deadline: Option<Pin<Box<Sleep>>>,
    /// When the request's own body last moved. An app may wait for all of it after sending its head.
    pub upload: Option<Rc<Cell<Moment>>>,
    /// Dropped when the body ends.
    pub guard: Option<Box<dyn std::any::Any>>,
}

impl Relay {
    pub fn new(
        response: Response<Incoming>,
        lease: Lease,
        timeout: Duration,
    ) -> (hyper::http::response::Parts, Self) {
        let (head, rest) = response.into_parts();
        // The answer to HEAD has a length and no body.
        let declared = head.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        let size = match rest.size_hint().exact().and(declared) {
            _ if [204, 304].contains(&head.status.as_u16()) => BodySize::None,
            length => length.map_or(BodySize::Stream, BodySize::Sized),
        };
        let mut relay = Self {
            start: Bytes::new(),
            rest,
            size,
            lease: Some(lease),
            timeout,
            deadline: None,
            upload: None,
            guard: None,
        };
        relay.release_if_done();
        (head, relay)
    }

    /// All of it, or `None` if it has more than `most` bytes. Either way it can still be passed on.
    pub async fn read_ahead(&mut self, most: usize) -> io::Result<Option<Bytes>> {
        let (mut all, mut has_ended) = (Vec::new(), false);
        while !has_ended && all.len() <= most {
            match std::future::poll_fn(|context| self.poll_rest(context)).await.transpose()? {
                Some(piece) => all.extend_from_slice(&piece),
                None => has_ended = true,
            }
        }
        self.start = all.into_boxed_slice().into();
        Ok(has_ended.then(|| self.start.clone()))
    }

    pub fn respond(self, status: hyper::StatusCode, headers: impl Iterator<Item = Header>) -> HttpResponse {
        let status = StatusCode::from_u16(status.as_u16()).expect("both take the same range");
        let mut response = HttpResponse::with_body(status, BoxBody::new(self));
        headers.for_each(|(name, value)| response.headers_mut().append(name, value));
        response
    }

    fn release_if_done(&mut self) {
        self.lease.take_if(|_| self.rest.is_end_stream()).into_iter().for_each(Lease::release);
    }

    fn poll_rest(&mut self, context: &mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> {
        while self.lease.is_some() {
            let Poll::Ready(frame) = Pin::new(&mut self.rest).poll_frame(context) else {
                ready!(
                    self.deadline.get_or_insert_with(|| Box::pin(sleep(self.timeout))).as_mut().poll(context)
                );
                if self.upload.as_ref().is_some_and(|moved| moved.get().elapsed() < self.timeout) {
                    self.deadline = None;
                    continue;
                }
                return Poll::Ready(Some(Err(io::ErrorKind::TimedOut.into())));
            };
            self.deadline = None;
            match frame.transpose().map_err(io::Error::other)?.map(|frame| frame.into_data()) {
                None => self.lease.take().into_iter().for_each(Lease::release),
                Some(Ok(piece)) if !piece.is_empty() => {
                    self.release_if_done();
                    return Poll::Ready(Some(Ok(piece)));
                }
                Some(_) => {}
            }
        }
        self.guard = None;
        Poll::Ready(None)
    }
}

impl MessageBody for Relay {
    type Error = io::Error;

    fn size(&self) -> BodySize {
        self.size
    }

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> {
        if self.start.is_empty() {
            self.poll_rest(context)
        } else {
            Poll::Ready(Some(Ok(std::mem::take(&mut self.start))))
        }
    }
}
