//! Receives a request's body, within limits on its size, its time, and the memory of all of them.

use std::time::Duration;

use actix_web::dev::{Payload, RequestHead};
use actix_web::http::StatusCode;
use actix_web::http::header::CONTENT_LENGTH;
use futures_util::StreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::http::Problem;

const LARGEST: usize = 1 << 20;
const DEADLINE: Duration = Duration::from_secs(10);
/// Bodies up to this size are always taken, so that large uploads cannot crowd out orders.
const FREE: usize = 4 << 10;
static BUDGET: Semaphore = Semaphore::const_new(16 << 20);

#[derive(Default)]
pub struct Received {
    pub bytes: Vec<u8>,
    room: Vec<SemaphorePermit<'static>>,
}

pub async fn receive(request: &RequestHead, mut payload: Payload) -> Result<Received, Problem> {
    let too_large =
        || Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", "The body is larger than 1 MiB.");
    let declared =
        request.headers().get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
    if declared.is_some_and(|length| length > LARGEST) {
        return Err(too_large());
    }
    let read = async {
        let (mut received, mut granted) = (Received::default(), FREE);
        while let Some(piece) = payload.next().await {
            let piece = piece.map_err(|_| {
                Problem::new(StatusCode::BAD_REQUEST, "invalid_json", "The body was cut off.")
            })?;
            let size = received.bytes.len() + piece.len();
            if size > LARGEST {
                return Err(too_large());
            } else if size > granted {
                let more = size.next_power_of_two() - granted;
                let room = BUDGET.try_acquire_many(more as u32);
                received.room.push(
                    room.map_err(|_| Problem::overloaded("Too many large bodies are being received."))?,
                );
                granted += more;
            }
            received.bytes.extend_from_slice(&piece);
        }
        Ok(received)
    };
    let too_slow = |_| {
        Err(Problem::new(
            StatusCode::REQUEST_TIMEOUT,
            "body_timeout",
            "The body took more than 10 s to arrive.",
        ))
    };
    tokio::time::timeout(DEADLINE, read).await.unwrap_or_else(too_slow)
}
