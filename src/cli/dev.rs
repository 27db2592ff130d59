//! `larder dev`.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::value::to_raw_value;
use tokio::time::sleep;
use tracing::warn;

use super::database::{Connection, Extent, Target};
use super::project;
use super::serve::report_reload;
use super::signals::Signals;
use crate::local::{Postgres, Process, Redis, Signal, free_port};
use crate::routes::fingerprint;
use crate::server::{Listeners, Running, ServerSettings, Service, sign};
use crate::settings::given;

const SAVE_CHECK: Duration = Duration::from_millis(200);
const TOKEN_LIFE: Duration = Duration::from_secs(7 * 86_400);

#[derive(Args)]
pub struct Options {
    /// A project, with schema.sql and routes/ [default: the built-in kitchens API]
    dir: Option<PathBuf>,

    /// Where the database is kept between runs [default: DIR/.larder; without DIR it is not kept]
    #[arg(long, value_name = "FOLDER")]
    data: Option<PathBuf>,

    #[command(flatten)]
    settings: ServerSettings,

    /// An app to start as the upstream. It is given DATABASE_URL, PORT, LARDER_UPSTREAM_KEY and LARDER_JWT_SECRET
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<String>,
}

pub async fn run(Options { dir, data, mut settings, command }: Options) -> Result<()> {
    // First, so that no signal ends this process while its servers run on.
    let mut signals = Signals::new()?;
    let listeners = Listeners::bind(&settings)?;
    let scratch = tempfile::Builder::new().prefix("larder-dev-").tempdir()?;
    let project = dir.clone().unwrap_or_else(|| scratch.path().join("kitchens"));
    if dir.is_none() {
        project::write_kitchens(&project)?;
    }
    let routes = project.join("routes");
    ensure!(
        routes.is_dir(),
        "{} is not a folder. `larder init` writes a project to start from",
        routes.display()
    );
    if given(&settings.cache.database_url).or(given(&settings.cache.redis_url)).is_some() {
        warn!("`dev` uses its own Postgres and Redis, not DATABASE_URL or REDIS_URL; `serve` uses those");
    }

    let data = data.map_or_else(|| unversioned(project.join(".larder")), Ok)?;
    let postgres = Postgres::start(&data.join("postgres"), &[])?;
    let redis = Redis::start(&scratch.path().join("redis"), &[])?;
    apply_schema(&postgres, &project.join("schema.sql"))?;
    (settings.cache.database_url, settings.cache.redis_url) = (Some(postgres.url()), Some(redis.url()));
    settings.cache.feed_url = None;
    if given(&settings.tokens.jwt_secret).is_none() {
        settings.tokens.jwt_secret = Some(secret()?);
    }
    let log = data.join("app.log");
    let app = command.split_first().map(|command| start_app(command, &mut settings, &log)).transpose()?;
    let mut extent = Extent::default();
    extent.schema.extend(given(&settings.app.upstream).map(|_| "public".to_owned()));

    let service = Service::start(&settings).await?;
    let target = Target {
        routes: Some(routes.clone()),
        role: None,
        roles: settings.roles.clone(),
        connection: Connection { database_url: Some(postgres.url()) },
    };
    let load = async || {
        target.install(&extent).await?;
        service.load_routes(service.read_routes(&routes)?).await
    };
    let mut saved = fingerprint(&routes);
    load().await?;
    let running = listeners.serve(service, &settings)?;
    let token = sign(&settings.tokens, [("sub".to_owned(), to_raw_value("1")?)].into(), TOKEN_LIFE)?;
    print_welcome(service, &running, &token, &postgres, &redis);
    app.as_ref().inspect(|_| println!("The app's log: {}\n", log.display()));

    let reload_on_save = async {
        loop {
            sleep(SAVE_CHECK).await;
            if std::mem::replace(&mut saved, fingerprint(&routes)) != saved {
                report_reload(service, load().await);
            }
        }
    };
    // A hangup means that the terminal has gone, so it stops too.
    tokio::select! {
        () = reload_on_save => {}
        _ = signals.next() => {}
    }
    running.stop(Duration::from_millis(settings.drain_ms.unwrap_or(0).into())).await;
    // Otherwise the feed would report the end of its own Postgres.
    super::logging::silence();
    Ok(())
}

fn secret() -> Result<String> {
    Ok(format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?))
}

/// Starts the app on a port of its own, and points the settings at it.
fn start_app(
    (program, arguments): (&String, &[String]),
    settings: &mut ServerSettings,
    log: &Path,
) -> Result<Process> {
    let (port, key) = (free_port()?, secret()?);
    let mut command = Command::new(program);
    command.args(arguments).env("PORT", port.to_string()).env("LARDER_UPSTREAM_KEY", &key);
    for (name, value) in
        [("DATABASE_URL", &settings.cache.database_url), ("LARDER_JWT_SECRET", &settings.tokens.jwt_secret)]
    {
        command.env(name, value.as_deref().unwrap_or_default());
    }
    let mut app = Process::spawn(&mut command, log, Signal::SIGTERM)?;
    app.wait_until(|_| TcpStream::connect(("127.0.0.1", port)).is_ok())
        .context("the app must listen on 127.0.0.1:$PORT")?;
    (settings.app.upstream, settings.app.upstream_key) =
        (Some(format!("http://127.0.0.1:{port}")), Some(key));
    Ok(app)
}

/// Creates a folder that git ignores.
fn unversioned(folder: PathBuf) -> Result<PathBuf> {
    let created = fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(".gitignore"), "*\n"));
    created.with_context(|| {
        format!("cannot write to {}; choose another folder with --data", folder.display())
    })?;
    Ok(folder)
}

/// Applies the file once, whole or not at all. psql runs it, so the output of pg_dump works too.
/// The database's comment records which file it was.
fn apply_schema(postgres: &Postgres, schema: &Path) -> Result<()> {
    if !schema.exists() {
        return Ok(());
    }
    let psql = |arguments: &[&str]| -> Result<String> {
        let output = Command::new(Postgres::program("psql")?)
            .args([
                "--no-psqlrc",
                "--quiet",
                "-At",
                "--single-transaction",
                "--set=ON_ERROR_STOP=1",
                "--dbname",
                &postgres.url(),
            ])
            .args(arguments)
            .env("PGCLIENTENCODING", "UTF8")
            .output()?;
        ensure!(
            output.status.success(),
            "{} was not applied:\n{}",
            schema.display(),
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    let record = format!("schema.sql {}", blake3::hash(&fs::read(schema)?));
    let applied = psql(&[
        "-c",
        "select shobj_description(oid, 'pg_database') from pg_database where datname = 'postgres'",
    ])?;
    if !applied.starts_with("schema.sql ") {
        psql(&[
            "-f",
            &schema.to_string_lossy(),
            "-c",
            &format!("comment on database postgres is '{record}'"),
        ])?;
    } else if applied != record {
        warn!(
            "schema.sql has changed since it was applied. Make the change in psql, or delete the data folder to start again"
        );
    }
    Ok(())
}

fn print_welcome(service: &Service, running: &Running, token: &str, postgres: &Postgres, redis: &Redis) {
    let (url, admin) = (format!("http://{}", running.routes), format!("http://{}", running.admin));
    let authorization = "-H \"Authorization: Bearer $TOKEN\"";
    let mut examples = Vec::new();
    let endpoints = service.endpoints();
    let definitions = || endpoints.iter().map(|endpoint| endpoint.definition());
    if definitions().any(|definition| definition.pattern == "/v1/kitchens/{id}/menu") {
        examples.push(format!("-i {url}/v1/kitchens/7/menu"));
        examples.push(format!("-i {url}/v1/me/orders {authorization}"));
        examples.push(format!(
            "-X PATCH {url}/v1/kitchens/7/menu/71 {authorization} -d '{{\"price_cents\": 1550}}'"
        ));
        examples.extend(definitions().any(|definition| definition.pattern == "/v1/orders").then(|| format!(
            "{url}/v1/orders {authorization} \\\n    -d '{{\"request_id\": \"first\", \"kitchen_id\": 7, \"items\": [{{\"item_id\": 71, \"quantity\": 2}}]}}'"
        )));
    } else {
        for read in definitions()
            .filter(|it| it.is_read() && (it.policy.is_public || !it.policy.has_optional_token))
            .take(5)
        {
            examples.push(format!(
                "-i {url}{} {}",
                read.pattern,
                if read.policy.is_public { "" } else { authorization }
            ));
        }
    }
    println!(
        "\nLarder is serving at {url}. Ctrl-C stops it, with its Postgres and Redis.\n\
         Status page: {admin}/    API page: {admin}/docs\n\n\
         Try it in another terminal. The token's `sub` is 1.\n  \
         TOKEN={token}\n  \
         curl {}\n  \
         curl -s {admin}/metrics | grep larder_cache_errors_total\n\n\
         Stop Redis:   {}\n\
         Start Redis:  {}\n\
         Postgres:     psql {}\n",
        examples.join("\n  curl "),
        redis.stop_command(),
        redis.start_command(),
        postgres.url(),
    );
}
