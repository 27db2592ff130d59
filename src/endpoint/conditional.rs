//! A write with a precondition: the check and the change are one transaction.

use std::time::Duration;

use actix_web::HttpResponse;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Error, Row};

use super::answer::Input;
use super::state::Endpoint;
use crate::body::{Body, Encoding};
use crate::http::{self, Precondition, Problem};
use crate::postgres::{Connection, Failure, Mode, pipelined};

/// The GET runs read-only as it always does, and leaves no setting for the write. The snapshot
/// is taken first, or Postgres would count the whole transaction as read-only and miss its conflicts.
const BEFORE_THE_READ: &str =
    "select; savepoint larder_read; select pg_catalog.set_config('transaction_read_only', 'on', true)";
const AFTER_THE_READ: &str = "rollback to larder_read; release larder_read";
const MOST_TRIES: u32 = 30;

enum Ending {
    Written(Option<Body>),
    /// The precondition is false, and this is what a GET gives.
    Unmet(Problem, Option<Body>),
    /// The GET fails.
    Unread(Failure),
}

impl Endpoint {
    /// Writes if `precondition` holds for what `read` gives.
    pub(crate) async fn write_if(
        &self,
        input: &Input<'_>,
        precondition: &Precondition<'_>,
        read: &Self,
        read_input: &Input<'_>,
    ) -> Result<HttpResponse, Problem> {
        if input.plan.inspection.needs_no_transaction {
            return Err(Precondition::cannot_be_judged("this route commits by itself"));
        } else if !read_input.plan.statement.has_answer() {
            return Err(Precondition::cannot_be_judged("a GET of this URL has no ETag"));
        }
        let encoding = http::preferred_encoding(input.request.headers());
        let work = async |connection: &Connection| {
            let mut tries = 0;
            loop {
                tries += 1;
                self.0.meter.queries.inc();
                match try_once(connection, input, precondition, read_input, encoding).await {
                    Err(failure) if is_worth_another_try(&failure, tries) => {
                        tokio::time::sleep(Duration::from_micros(fastrand::u64(..1000 * u64::from(tries))))
                            .await
                    }
                    ending => return ending,
                }
            }
        };
        let written = match self.0.database.run(&self.0.queue, input.arrived, work).await {
            Ok(Ending::Written(body)) => Ok(body),
            Err(failure) => Err(failure),
            Ok(Ending::Unread(failure)) => {
                let problem = read.problem(read_input, &failure);
                let refused = || Precondition::cannot_be_judged("a GET of this URL would be refused");
                return Err(if problem.is_server_error() { problem } else { refused() });
            }
            // Otherwise the client would fetch the same old ETag again, and fail again.
            Ok(Ending::Unmet(problem, current)) => {
                if let Some((rules, request)) = read.cache_request(read_input) {
                    let source = read.statement_source(read_input);
                    self.0.cache.replace(rules, &request, source, current.as_ref()).await;
                }
                return Err(problem);
            }
        };
        self.see_write(input.plan, written.as_ref().err()).await;
        Ok(self.finish(input, written.as_ref().map(Option::as_ref), encoding, None))
    }
}

/// REPEATABLE READ would let two writes pass that change different rows of one answer.
async fn try_once(
    connection: &Connection,
    input: &Input<'_>,
    precondition: &Precondition<'_>,
    read_input: &Input<'_>,
    encoding: Encoding,
) -> Result<Ending, Failure> {
    let (read, write) = (&read_input.plan.statement, &input.plan.statement);
    let (reading, writing) = (send(connection, read_input).await?, send(connection, input).await?);
    let begin = format!("{}; {BEFORE_THE_READ}", connection.begin(Mode::Serializable));
    let rows = pipelined(connection, &begin, reading, AFTER_THE_READ).await;
    let json = match read.read(connection, rows).await {
        // A function that raises a 404 says that there is no such thing, as no row does.
        Err(Failure::Rejected(error)) if ["PT404", "PT410"].contains(&error.code().code()) => Ok(None),
        loaded => loaded.map(|loaded| loaded.json),
    };
    let ending = match json {
        Ok(json) => {
            let current = Body::ready(json, Encoding::Identity).await;
            let Err(problem) = precondition.check(current.as_ref()) else {
                let loaded = write.read(connection, connection.commit_after(writing).await).await?;
                return Ok(Ending::Written(Body::ready(loaded.json, encoding).await));
            };
            Ok(Ending::Unmet(problem, current))
        }
        Err(failure) if failure.is_outage() || is_worth_another_try(&failure, 1) => Err(failure),
        Err(failure) => Ok(Ending::Unread(failure)),
    };
    connection.roll_back_after(async { ending }).await
}

/// The future that this gives sends the statement under its role and claims.
async fn send<'a>(
    connection: &'a Connection,
    input: &'a Input<'_>,
) -> Result<impl Future<Output = Result<Vec<Row>, Error>> + 'a, Failure> {
    let locals = input.plan.locals(input.claims.map(|claims| &**claims))?;
    Ok(connection.under(locals, input.plan.statement.send(connection, input.values).await?).await?)
}

/// A duplicate key is a conflict too, if the other row came after the check.
fn is_worth_another_try(failure: &Failure, tries: u32) -> bool {
    let Failure::Rejected(error) = failure else { return false };
    match *error.code() {
        SqlState::T_R_SERIALIZATION_FAILURE | SqlState::T_R_DEADLOCK_DETECTED => tries < MOST_TRIES,
        SqlState::UNIQUE_VIOLATION | SqlState::EXCLUSION_VIOLATION => tries == 1,
        _ => false,
    }
}
