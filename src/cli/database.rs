//! `larder check`, `openapi`, `install` and `uninstall`.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use crate::changes::{LogState, installed_version};
use crate::endpoint::{Caching, Definition, needed_triggers};
use crate::inspect::{Declaration, Inspection, inspect};
use crate::install::{self, Installation};
use crate::postgres::{Connector, Session};
use crate::routes::{Diagnostics, Roles, RouteFile, read_folder, verify};
use crate::settings::given;

const UNREACHABLE: &str = "cannot use the database of DATABASE_URL";

#[derive(Args)]
pub struct Connection {
    /// The Postgres primary, as psql takes it
    #[arg(long, env = "DATABASE_URL", value_name = "DATABASE_URL", hide_env_values = true)]
    pub database_url: Option<String>,
}

#[derive(Args)]
pub struct Target {
    /// The folder of route files
    #[arg(long, env = "LARDER_ROUTES", value_name = "DIR")]
    pub routes: Option<PathBuf>,

    /// The role that `serve` connects as, if it is another one. Routes are read as that role
    #[arg(long)]
    pub role: Option<String>,

    #[command(flatten)]
    pub roles: Roles,

    #[command(flatten)]
    pub connection: Connection,
}

/// What to install beside what the routes need.
#[derive(Args, Default)]
pub struct Extent {
    /// Also watch every table of this schema, for statements that are known only at run time
    #[arg(long, value_name = "NAME")]
    pub schema: Vec<String>,

    /// The same for one table
    #[arg(long, value_name = "NAME")]
    pub table: Vec<String>,

    /// Also narrow or drop triggers to what these routes and flags need
    #[arg(long)]
    pub prune: bool,
}

#[derive(Args)]
#[command(mut_arg("routes", |routes| routes.required(true)))]
pub struct CheckOptions {
    #[command(flatten)]
    target: Target,

    /// Also fail if a route that asks to be cached is not
    #[arg(long)]
    strict: bool,
}

#[derive(Args)]
#[command(mut_arg("routes", |routes| routes.required_unless_present_any(["schema", "table"])))]
pub struct InstallOptions {
    #[command(flatten)]
    target: Target,

    /// Print the SQL for a migration tool, and change nothing
    #[arg(long)]
    print: bool,

    #[command(flatten)]
    extent: Extent,
}

#[derive(Args)]
#[command(mut_arg("routes", |routes| routes.required(true)))]
pub struct OpenapiOptions {
    #[command(flatten)]
    target: Target,

    /// Where clients reach the API
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:8080")]
    server: String,
}

type Checked = Vec<(Rc<RouteFile>, Definition, Inspection)>;

impl Connection {
    async fn session(&self) -> Result<Session> {
        self.connector()?.session(None).await.context(UNREACHABLE)
    }

    fn connector(&self) -> Result<Connector> {
        Connector::new("DATABASE_URL", given(&self.database_url))
    }
}

impl Target {
    /// The routes that are sound, and what is wrong with the others.
    async fn inspect(&self) -> Result<(Checked, Diagnostics)> {
        let (files, mut diagnostics) = self.routes.as_deref().map(read_folder).unwrap_or_default();
        let define =
            |file: Rc<RouteFile>| file.definitions(&self.roles).into_iter().map(move |it| (file.clone(), it));
        let (files, definitions): (Vec<_>, Vec<Definition>) =
            files.into_iter().map(Rc::new).flat_map(define).unzip();
        let declarations: Vec<&Declaration> =
            definitions.iter().map(|definition| &definition.declaration).collect();
        let inspections = async {
            inspect(&self.connection.connector()?, self.role.as_deref(), &declarations)
                .await
                .context(UNREACHABLE)
        };
        let inspections = match inspections.await {
            Err(error) if !diagnostics.is_empty() => bail!("{error:#}\n\n{diagnostics}"),
            inspections => inspections?,
        };
        let mut checked = Vec::new();
        for ((file, definition), inspection) in files.into_iter().zip(definitions).zip(inspections) {
            let is_sound = verify(&file, &definition, inspection.as_ref(), &mut diagnostics);
            checked.extend(
                inspection.ok().filter(|_| is_sound).map(|inspection| (file, definition, inspection)),
            );
        }
        Ok((checked, diagnostics))
    }

    async fn installation(
        &self,
        session: &Session,
        Extent { schema, table, prune }: &Extent,
    ) -> Result<Installation<'_>> {
        let (checked, diagnostics) = self.inspect().await?;
        ensure!(diagnostics.is_empty(), diagnostics);
        ensure!(
            !prune
                || !schema.is_empty()
                || !table.is_empty()
                || checked.iter().all(|(_, it, _)| it.policy.upstream.is_none()),
            "--prune would drop the triggers that the app's answers need; also give --schema or --table"
        );
        let mut installation = Installation::new(self.role.as_deref(), *prune);
        installation.extend(install::triggers_for_any_statement(session, schema, table).await?);
        installation.extend(
            checked.iter().flat_map(|(_, definition, inspection)| needed_triggers(definition, inspection)),
        );
        Ok(installation)
    }

    pub async fn install(&self, extent: &Extent) -> Result<()> {
        let session = self.connection.session().await?;
        let installation = self.installation(&session, extent).await?;
        Ok(installation
            .run(&session)
            .await?
            .iter()
            .try_for_each(|refusal| writeln!(stdout(), "warning: {refusal}"))?)
    }

    /// Prints how each route is cached, and returns how many ask to be and are not.
    async fn report(&self) -> Result<usize> {
        let (checked, diagnostics) = self.inspect().await?;
        let session = self.connection.session().await?;
        let log = LogState::of_version(installed_version(&session, self.role.as_deref()).await?);
        let mut uncached = 0;
        for (file, definition, inspection) in &checked {
            let caching = Caching::new(definition, inspection, log);
            uncached += usize::from(matches!(caching, Caching::Unlogged(_) | Caching::Unwatchable { .. }));
            let explained = caching.explain(definition);
            writeln!(
                stdout(),
                "{} {}  ({})\n    {explained}",
                file.method,
                file.path,
                file.audience(definition)
            )?;
            for read in inspection.derived.reads.iter().filter(|_| caching.is_possible()) {
                writeln!(stdout(), "    {}", read.describe())?;
                read.advice
                    .iter()
                    .try_for_each(|advice| writeln!(stdout(), "        to narrow it: {advice}"))?;
            }
            if inspection.has_row_security && definition.policy.allows_age() {
                writeln!(
                    stdout(),
                    "    note: with @fresh-within, access that a policy ends can last that much longer"
                )?;
            }
            inspection.notes.iter().try_for_each(|note| writeln!(stdout(), "    note: {note}"))?;
        }
        ensure!(diagnostics.is_empty(), diagnostics);
        Ok(uncached)
    }
}

pub async fn check(CheckOptions { target, strict }: CheckOptions) -> Result<()> {
    let uncached = target.report().await?;
    ensure!(!strict || uncached == 0, "routes that ask to be cached and are not: {uncached}");
    Ok(())
}

pub async fn openapi(OpenapiOptions { target, server }: OpenapiOptions) -> Result<()> {
    let (checked, diagnostics) = target.inspect().await?;
    ensure!(diagnostics.is_empty(), diagnostics);
    let routes = checked.iter().map(|(file, _, inspection)| (&**file, inspection));
    Ok(writeln!(stdout(), "{:#}", crate::openapi::describe(routes, &server))?)
}

pub async fn install(InstallOptions { target, print, extent }: InstallOptions) -> Result<()> {
    if print {
        return Ok(write!(
            stdout(),
            "{}",
            target.installation(&target.connection.session().await?, &extent).await?.script()
        )?);
    }
    target.install(&extent).await?;
    target.report().await.map(drop)
}

pub async fn uninstall(connection: Connection) -> Result<()> {
    let session = connection.session().await?;
    install::uninstall(&session).await?;
    Ok(writeln!(stdout(), "The triggers and the larder schema are gone.")?)
}
