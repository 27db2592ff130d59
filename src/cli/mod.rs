//! The commands.

mod database;
mod dev;
mod logging;
mod project;
mod serve;
mod signals;
mod token;

use std::path::PathBuf;
use std::process::ExitCode;

use actix::System;
use anyhow::Result;
use clap::{Parser, Subcommand};
use tracing::Level;

use crate::routes::{Diagnostics, LoadFailure};

/// Serves JSON from Postgres through a Redis cache that is allowed to fail
#[derive(Parser)]
#[command(name = "larder", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,

    /// error, warn or info
    #[arg(long, global = true, env = "LARDER_LOG", value_name = "LARDER_LOG", default_value = "info")]
    log: Level,
}

#[derive(Subcommand)]
enum Command {
    /// Serves a project on a private Postgres and Redis, and reloads it on save
    Dev(dev::Options),
    /// Serves a folder of routes. It never runs DDL. SIGHUP reloads the routes
    Serve(serve::Options),
    /// Creates the `larder` schema and the triggers that the routes need
    Install(database::InstallOptions),
    /// Removes the triggers and the `larder` schema
    Uninstall(database::Connection),
    /// Checks every route against the database, and says what each watches
    Check(database::CheckOptions),
    /// Prints the API description, as OpenAPI 3.1
    Openapi(database::OpenapiOptions),
    /// Writes the kitchens project as a starting point
    Init {
        /// A new or empty folder
        dir: PathBuf,
    },
    /// Prints a token signed with LARDER_JWT_SECRET
    Token(token::Options),
}

pub fn main() -> ExitCode {
    let Arguments { command, log } = Arguments::parse();
    let flush_on_drop = logging::start(log);
    let result = System::new().block_on(run(command));
    drop(flush_on_drop);
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{}", explain(&error));
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command) -> Result<()> {
    match command {
        Command::Dev(options) => dev::run(options).await,
        Command::Serve(options) => serve::run(options).await,
        Command::Install(options) => database::install(options).await,
        Command::Uninstall(connection) => database::uninstall(connection).await,
        Command::Check(options) => database::check(options).await,
        Command::Openapi(options) => database::openapi(options).await,
        Command::Init { dir } => project::init(&dir),
        Command::Token(options) => token::run(options),
    }
}

fn explain(error: &anyhow::Error) -> String {
    let is_rendered =
        error.is::<Diagnostics>() || matches!(error.downcast_ref(), Some(LoadFailure::Files(_)));
    if is_rendered { error.to_string() } else { format!("error: {error:#}") }
}
