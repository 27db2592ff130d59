//! Sends large bodies in pieces and under a budget, so that slow clients cannot pin memory.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use actix_web::body::{BodySize, BoxBody, MessageBody};
use bytes::Bytes;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::cache::Body;
use crate::clock::Moment;

/// actix-web copies each piece into the connection's buffer, which then keeps that size.
const PIECE: usize = 32 << 10;
/// For the whole process. A body counts once, however many clients are being sent it.
static BUDGET: Semaphore = Semaphore::const_new(64 << 20);
const DEADLINE: Duration = Duration::from_secs(120);

/// `form` is one of the forms of `body`. `None` means that the budget is used up.
pub fn send(body: &Body, form: &Bytes) -> Option<BoxBody> {
    if form.len() <= PIECE {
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
