//! An endpoint's latest streak of server errors, for the status page.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::http::StatusCode;
use parking_lot::Mutex;

use crate::clock::Moment;
use crate::http::Cause;

/// A streak ends this long after its last error, if a request has succeeded since.
const AFTER_A_SUCCESS: Duration = Duration::from_secs(10);
/// A route that is seldom called must not look well between two errors.
const WITH_NO_SUCCESS: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Streak {
    pub since: Moment,
    pub count: u64,
    /// Of the last error.
    pub status: u16,
    pub cause: String,
    pub last: Moment,
}

#[derive(Default)]
pub struct Failures {
    streak: Mutex<Option<Streak>>,
    awaits_a_success: AtomicBool,
}

impl Failures {
    pub fn note(&self, response: &HttpResponse, arrived: Moment) {
        let status = response.status();
        if status.is_server_error() {
            let cause =
                response.extensions().get::<Cause>().map_or("the app's own answer".into(), |it| it.0.clone());
            let mut streak = self.streak.lock();
            let (since, count) = streak
                .as_ref()
                .filter(|streak| self.goes_on(streak))
                .map_or((arrived, 0), |it| (it.since, it.count));
            *streak =
                Some(Streak { since, count: count + 1, status: status.as_u16(), cause, last: Moment::now() });
            // An outage or an overload is not the route's own, and has a trouble of its own while it lasts.
            self.awaits_a_success.store(status != StatusCode::SERVICE_UNAVAILABLE, Relaxed);
        } else if !status.is_client_error() && self.awaits_a_success.load(Relaxed) {
            self.let_end();
        }
    }

    /// For when the cause may have gone.
    pub fn let_end(&self) {
        self.awaits_a_success.store(false, Relaxed);
    }

    pub fn current(&self) -> Option<Streak> {
        self.streak.lock().clone().filter(|streak| self.goes_on(streak))
    }

    fn goes_on(&self, streak: &Streak) -> bool {
        streak.last.elapsed()
            < if self.awaits_a_success.load(Relaxed) { WITH_NO_SUCCESS } else { AFTER_A_SUCCESS }
    }
}
