//! Answers a hand-written handler's request with its own loader.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt::Display;
use std::panic::AssertUnwindSafe;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix_web::http::Method;
use actix_web::{HttpRequest, HttpResponse};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use serde::Serialize;
use tokio_postgres::Client;

use super::answer::Input;
use super::plan::Plan;
use super::state::Endpoint;
use super::statement::{LARGEST_RESPONSE, Output};
use crate::cache::{Load, Loaded, Reuse, Source, SourceError};
use crate::clock::Moment;
use crate::http::Problem;
use crate::postgres::{Connection, Failure, Mode, Recording, Run, Text, pipelined};
use crate::recorded::Objection;

/// Any error that a loader returns. Those of `tokio_postgres` get their usual status; others are a 500.
pub type LoadError = Box<dyn std::error::Error + Send + Sync>;

/// Everything that a value depends on, apart from the database. Requests with equal keys share a value.
///
/// ```
/// let menu = larder::Key::new().with("id", 7).with("language", "fr");
/// let my_orders = larder::Key::new().caller(1);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Key {
    /// Names and values in turn.
    parts: Vec<Text>,
    caller: Option<String>,
}

impl Key {
    /// A key with no parts.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a part.
    pub fn with(mut self, name: impl Into<Cow<'static, str>>, value: impl Display) -> Self {
        self.parts.extend([name.into().into_owned(), value.to_string()].map(|text| Text(Some(text))));
        self
    }

    /// Who is asking. A private endpoint caches a value only if its key has this, and then for that
    /// caller alone. A public endpoint refuses such a key.
    pub fn caller(mut self, id: impl Display) -> Self {
        self.caller = Some(id.to_string());
        self
    }
}

impl Endpoint {
    /// Answers a GET or HEAD request from the cache, or with what `load` returns, as JSON.
    /// `None` is a 404.
    ///
    /// `load` runs in a read-only transaction on the primary, under the query timeout. It may also
    /// run in the background, to refresh or audit an entry. It must depend only on `key` and on what
    /// it reads through its argument, which Larder records.
    ///
    /// ```no_run
    /// use actix_web::{HttpRequest, HttpResponse, web};
    /// use larder::{Endpoint, Key};
    ///
    /// async fn name(request: HttpRequest, id: web::Path<i64>, names: web::Data<Endpoint>) -> HttpResponse {
    ///     let id = id.into_inner();
    ///     names
    ///         .respond(&request, Key::new().with("id", id), async move |db| {
    ///             let row = db.query_opt("select name from kitchens where id = $1", &[&id]).await?;
    ///             Ok(row.map(|row| row.get::<_, String>(0)))
    ///         })
    ///         .await
    /// }
    /// ```
    pub async fn respond<T, F>(&self, request: &HttpRequest, key: Key, load: F) -> HttpResponse
    where
        T: Serialize,
        F: AsyncFn(&Client) -> Result<Option<T>, LoadError> + 'static,
    {
        let (request, arrived, definition) = (request.head(), Moment::now(), &self.0.definition);
        let misuse = if request.method != Method::GET && request.method != Method::HEAD {
            Some("only GET and HEAD can be answered from the cache")
        } else {
            (definition.policy.is_public && key.caller.is_some())
                .then_some("a public endpoint was given a key with a caller")
        };
        if let Some(misuse) = misuse {
            return self.refuse(request, arrived, Problem::from_failure(&internal(misuse), &[], true));
        }
        let (caller, values, mut load) = (key.caller.as_deref(), &key.parts, Some(load));
        let mut source = |plan: &Arc<Plan>| -> Rc<dyn Source> {
            Rc::new(Loader {
                endpoint: self.clone(),
                plan: plan.clone(),
                load: load.take().expect("a hit ends the request"),
            })
        };
        if let Some(plan) = &*self.plan()
            && let Some(response) =
                self.answer_at_once(&Input::new(request, arrived, plan, caller, values), || source(plan))
        {
            return response;
        }
        let answer = async {
            let plan = &self.current_plan(arrived).await;
            self.answer(&Input::new(request, arrived, plan, caller, values), source(plan)).await
        };
        Box::pin(answer).await
    }
}

struct Loader<F> {
    endpoint: Endpoint,
    plan: Arc<Plan>,
    load: F,
}

impl<T: Serialize, F: AsyncFn(&Client) -> Result<Option<T>, LoadError>> Loader<F> {
    /// Also gives what the loader ran, if that is all known.
    async fn run(&self, connection: &Connection) -> Result<(Output, Option<Vec<Run>>), Failure> {
        let (statement, recording) = (&self.plan.statement, Recording::new());
        let work = async {
            let (begin, server) = (connection.begin(Mode::ReadOnly), statement.send(connection, &[]).await?);
            let rows = pipelined(connection, &begin, server, &recording.marked("")).await;
            let mut output = statement.read(connection, rows).await?;
            let value = AssertUnwindSafe((self.load)(connection)).catch_unwind().await;
            let value = value.unwrap_or_else(|_| Err("the loader panicked".into())).map_err(|error| {
                error.downcast::<tokio_postgres::Error>().map_or_else(internal, |error| Failure::from(*error))
            })?;
            if let Some(value) = value {
                let json = serde_json::to_vec(&value).map_err(internal)?;
                if json.len() > LARGEST_RESPONSE {
                    return Err(Failure::TooLarge);
                }
                output.json = Some(json.into_boxed_slice().into());
            }
            Ok((output, recording.finish()))
        };
        let output = work.await;
        connection.roll_back_after(async { output }).await
    }
}

impl<T: Serialize, F: AsyncFn(&Client) -> Result<Option<T>, LoadError>> Source for Loader<F> {
    fn load<'a>(&'a self, load: Load<'a>) -> LocalBoxFuture<'a, Result<Loaded, SourceError>> {
        Box::pin(async move {
            let (endpoint, plan, stamp) = (&self.endpoint, &*self.plan, Cell::new(0));
            let starting = || {
                stamp.set(plan.epoch.position());
                (load.starting)();
            };
            let work = async |connection: &Connection| self.run(connection).await;
            let (mut loaded, runs) =
                endpoint.load_with(plan, Load { starting: &starting, ..load }, work).await?;
            if loaded.basis.reuse == Reuse::Kept {
                let finding = match runs {
                    Some(runs) => endpoint.examine(plan, &runs, None, stamp.get()).await,
                    None => Objection::never("its loader runs over 5,000 statements").into(),
                };
                loaded.basis = endpoint.note(finding);
                // A loader cannot write, so time can stand in for anything.
                if loaded.basis.reuse == Reuse::Never && endpoint.definition().policy.allows_age() {
                    loaded.basis.reuse = Reuse::Timed;
                }
            }
            Ok(loaded)
        })
    }

    fn has_room(&self) -> bool {
        self.endpoint.has_room()
    }

    fn timeout(&self) -> Duration {
        self.endpoint.0.database.timeout
    }
}

fn internal(error: impl Display) -> Failure {
    Failure::Internal(error.to_string().into())
}
