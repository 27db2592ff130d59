//! Answers a hand-written handler's request with its own loader.

use std::borrow::Cow;
use std::fmt::Display;
use std::panic::AssertUnwindSafe;

use actix_web::http::Method;
use actix_web::{HttpRequest, HttpResponse};
use futures_util::FutureExt;
use serde::Serialize;
use tokio_postgres::Client;

use super::answer::Input;
use super::plan::Plan;
use super::source::Work;
use super::state::Endpoint;
use super::statement::{LARGEST_RESPONSE, Output};
use crate::clock::Moment;
use crate::http::Problem;
use crate::postgres::{Connection, Failure, Mode, Text, pipelined};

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
    parts: Vec<(Cow<'static, str>, String)>,
    caller: Option<String>,
}

impl Key {
    /// A key with no parts.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a part. One that is [watched](crate::EndpointBuilder::watch) must print as Postgres reads it.
    pub fn with(mut self, name: impl Into<Cow<'static, str>>, value: impl Display) -> Self {
        self.parts.push((name.into(), value.to_string()));
        self
    }

    /// Who is asking. A private endpoint caches a value only if its key has this, and then for that
    /// caller alone. A public endpoint refuses such a key.
    pub fn caller(mut self, id: impl Display) -> Self {
        self.caller = Some(id.to_string());
        self
    }

    /// The watched parts in the statement's order, then the others with their names.
    fn take_values(&mut self, watched: &[String]) -> Result<Vec<Text>, String> {
        let mut values = Vec::with_capacity(self.parts.len() * 2);
        for (index, name) in watched.iter().enumerate() {
            // Two columns can be watched by one part.
            let value = match watched[..index].iter().position(|earlier| earlier == name) {
                Some(earlier) => values.get(earlier).cloned(),
                None => self
                    .parts
                    .extract_if(.., |(part, _)| part == name)
                    .next()
                    .map(|(_, value)| Text(Some(value))),
            };
            values.push(value.ok_or_else(|| format!("the key has no part named `{name}`"))?);
        }
        for (name, value) in self.parts.drain(..) {
            values.extend([Text(Some(name.into_owned())), Text(Some(value))]);
        }
        Ok(values)
    }
}

impl Endpoint {
    /// Answers a GET or HEAD request from the cache, or with what `load` returns, as JSON.
    /// `None` is a 404.
    ///
    /// `load` runs in a read-only transaction on the primary, under the query timeout. It may also
    /// run in the background, to refresh or audit an entry. It must depend only on `key` and on the
    /// tables that the endpoint declares.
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
    pub async fn respond<T, F>(&self, request: &HttpRequest, mut key: Key, load: F) -> HttpResponse
    where
        T: Serialize,
        F: AsyncFn(&Client) -> Result<Option<T>, LoadError> + 'static,
    {
        let (request, arrived, definition) = (request.head(), Moment::now(), &self.0.definition);
        let values = if request.method != Method::GET && request.method != Method::HEAD {
            Err("only GET and HEAD can be answered from the cache".to_owned())
        } else if definition.policy.is_public && key.caller.is_some() {
            Err("a public endpoint was given a key with a caller".to_owned())
        } else {
            key.take_values(&definition.declaration.parameters)
        };
        let values = match values {
            Ok(values) => values,
            Err(misuse) => {
                return self.refuse(
                    request,
                    arrived,
                    Problem::from_failure(&Failure::Internal(misuse.into()), &[], true),
                );
            }
        };
        let (caller, mut load) = (key.caller.as_deref(), Some(load));
        let mut source = |plan: &_| {
            let watched = values[..definition.declaration.parameters.len()].to_vec();
            self.source(plan, Loader { watched, load: load.take().expect("a hit ends the request") })
        };
        if let Some(plan) = &*self.plan()
            && let Some(response) =
                self.answer_at_once(&Input::new(request, arrived, plan, caller, &values), || source(plan))
        {
            return response;
        }
        let answer = async {
            let plan = &self.current_plan(arrived).await;
            self.answer(&Input::new(request, arrived, plan, caller, &values), source(plan)).await
        };
        Box::pin(answer).await
    }
}

struct Loader<F> {
    /// The values of the plan's statement, which gives only the server and the tags.
    watched: Vec<Text>,
    load: F,
}

impl<T: Serialize, F: AsyncFn(&Client) -> Result<Option<T>, LoadError> + 'static> Work for Loader<F> {
    async fn run(&self, plan: &Plan, connection: &Connection) -> Result<Output, Failure> {
        let work = async {
            let (begin, tags) =
                (connection.begin(Mode::ReadOnly), plan.statement.send(connection, &self.watched).await?);
            let mut output =
                plan.statement.read(connection, pipelined(connection, &begin, tags, "").await).await?;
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
            Ok(output)
        };
        let output = work.await;
        connection.roll_back_after(async { output }).await
    }

    fn values(&self) -> &[Text] {
        &self.watched
    }
}

fn internal(error: impl Display) -> Failure {
    Failure::Internal(error.to_string().into())
}
