//! Sends large bodies under a budget and a deadline, so that slow clients cannot pin memory.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use actix_web::body::{BodySize, BoxBody, MessageBody};
use bytes::Bytes;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::body::Body;
use crate::clock::Moment;

/// Bodies up to this size are always sent.
const FREE: usize = 32 << 10;
/// The deadline is checked between pieces. actix-web writes each without copying it.
const PIECE: usize = 1 << 20;
/// For the whole process. A body counts once, however many clients are being sent it.
static BUDGET: Semaphore = Semaphore::const_new(64 << 20);
const DEADLINE: Duration = Duration::from_secs(120);

/// `form` is one of the forms of `body`. `None` means that the budget is used up.
pub fn send(body: &Body, form: &Bytes) -> Option<BoxBody> {
    if form.len() <= FREE {
        return Some(BoxBody::new(form.clone()));
    }
    let mut shared = body.sending.lock();
    let room = match shared.upgrade() {
        Some(room) => room,
        None => Arc::new(BUDGET.try_acquire_many(body.size() as u32).ok()?),
    };
    *shared = Arc::downgrade(&room);
    Some(BoxBody::new(Pieces { rest: form.clone(), deadline: Moment::now() + DEADLINE, _room: room }))
}

struct Pieces {
    rest: Bytes,
    deadline: Moment,
    _room: Arc<SemaphorePermit<'static>>,
}

impl MessageBody for Pieces {
    type Error = io::Error;

    fn size(&self) -> BodySize {
        BodySize::Sized(self.rest.len() as u64)
    }

    fn poll_next(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> {
        let length = self.rest.len().min(PIECE);
        Poll::Ready(match length {
            0 => None,
            _ if Moment::now() > self.deadline => Some(Err(io::ErrorKind::TimedOut.into())),
            _ => Some(Ok(self.rest.split_to(length))),
        })
    }
}
