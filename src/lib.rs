//! Larder serves JSON from Postgres through a Redis cache that is allowed to fail.
//!
//! The `larder` binary serves a folder of SQL files. This library gives hand-written actix-web
//! handlers the same cache: answers reflect every commit older than 100 ms, whoever wrote it, and
//! requests succeed whatever happens to Redis.
//!
//! ```no_run
//! use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};
//! use larder::{Endpoint, Key, Larder, Settings};
//!
//! async fn count(request: HttpRequest, endpoint: web::Data<Endpoint>) -> HttpResponse {
//!     endpoint
//!         .respond(&request, Key::new(), async |db| {
//!             let row = db.query_one("select count(*) from kitchens", &[]).await?;
//!             Ok(Some(row.get::<_, i64>(0)))
//!         })
//!         .await
//! }
//!
//! # async fn serve() -> Result<(), Box<dyn std::error::Error>> {
//! let larder = Larder::start(Settings::from_env()?).await?;
//! let endpoint = web::Data::new(larder.endpoint("/count").public().reads("kitchens").build().await?);
//! larder.install().await?;
//! HttpServer::new(move || App::new().app_data(endpoint.clone()).route("/count", web::get().to(count)))
//!     .bind("127.0.0.1:8080")?
//!     .run()
//!     .await?;
//! # Ok(()) }
//! ```
//!
//! `docs/code-map.md` describes the modules.

#![warn(missing_docs)]

mod activity;
mod admission;
mod body;
mod cache;
mod changes;
mod clock;
mod compare;
mod dependencies;
#[cfg(test)]
mod differential;
mod endpoint;
mod engine;
mod error;
mod forecast;
mod head;
mod http;
mod inspect;
mod install;
mod library;
mod metrics;
mod openapi;
mod outline;
mod postgres;
mod recorded;
mod redis;
mod routes;
mod server;
mod settings;
mod upstream;
mod url;

// For the binary, the tests and the benchmark. They are not part of the API.
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod local;

pub use endpoint::{Endpoint, EndpointBuilder, Key, LoadError};
pub use error::Error;
pub use library::Larder;
pub use settings::Settings;
pub use tokio_postgres;

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

#[cfg(test)]
async fn eventually(condition: impl Fn() -> bool) {
    let poll = async {
        while !condition() {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(std::time::Duration::from_secs(10), poll).await.expect("the condition never held");
}
