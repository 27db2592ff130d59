//! The HTTP server around a folder of routes.

mod admin;
mod body;
mod call;
mod caller;
mod cors;
mod handler;
mod jwks;
mod listen;
mod settings;
mod signing;
mod status;
mod tokens;

use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use actix_web::http::{Method, StatusCode};
use anyhow::{Context, Result, anyhow, bail};
use arc_swap::ArcSwapOption;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

pub use self::caller::Claims;
pub use self::listen::{Listeners, Running};
pub use self::settings::{ServerSettings, TokenSettings};
pub use self::signing::sign;
use self::{cors::Cors, status::History, tokens::Tokens};
use crate::endpoint::{Endpoint, Meter, Policy};
use crate::engine::Engine;
use crate::routes::{Roles, RouteFile, RouteTable, read_folder};
use crate::upstream::Upstream;

/// What every worker shares.
pub struct Service {
    engine: Engine,
    /// Absent until Postgres has been reached once.
    table: ArcSwapOption<RouteTable>,
    tokens: Tokens,
    roles: Roles,
    cors: Option<Cors>,
    upstream: Option<Upstream>,
    /// For requests that belong to no route.
    unmatched: Meter,
    history: Mutex<History>,
    /// The start of the last reload's error, if it had one.
    pub refused_reload: Mutex<Option<String>>,
    is_draining: AtomicBool,
    /// Each request that has to wait holds a token.
    under_way: TaskTracker,
}

impl Service {
    /// It lives as long as the process, so that a request pays for no reference count.
    pub async fn start(settings: &ServerSettings) -> Result<&'static Self> {
        let (tokens, cors) =
            (Tokens::new(&settings.tokens, &settings.roles)?, Cors::new(&settings.cors_origins)?);
        let engine = Engine::start(settings.cache.clone(), false).await?;
        let upstream = Upstream::new(&settings.app, cors.is_some(), &engine.feed, &engine.metrics)?;
        let usual = if upstream.is_some() { StatusCode::OK } else { StatusCode::NOT_FOUND };
        let unmatched = Meter::new("unmatched", Method::GET, usual, &engine.metrics);
        let table = ArcSwapOption::empty();
        let service: &Self = Box::leak(Box::new(Self {
            engine,
            table,
            tokens,
            roles: settings.roles.clone(),
            cors,
            upstream,
            unmatched,
            history: Mutex::default(),
            refused_reload: Mutex::default(),
            is_draining: false.into(),
            under_way: TaskTracker::new(),
        }));
        service.tokens.fetch_keys_in_background();
        Ok(service)
    }

    pub fn endpoints(&self) -> Vec<Endpoint> {
        self.engine.planner.endpoints()
    }

    /// Reads a folder's routes, without the database.
    pub fn read_routes(&self, folder: &Path) -> Result<Vec<RouteFile>> {
        let (mut files, diagnostics) = read_folder(folder);
        if !diagnostics.is_empty() {
            bail!(diagnostics);
        }
        for file in files.iter_mut().filter(|file| file.directives.policy.upstream.is_some()) {
            let unset =
                || format!("{} has `@upstream`, and LARDER_UPSTREAM is not set", file.source.path.display());
            self.upstream.as_ref().with_context(unset)?.adjust(&mut file.directives.policy);
        }
        let needs_a_key = |policy: &Policy| !policy.is_public && policy.upstream.is_none();
        if let Some(file) =
            files.iter().find(|file| needs_a_key(&file.directives.policy) && !self.tokens.has_a_key())
        {
            bail!(
                "{} needs a token, and neither LARDER_JWT_SECRET nor LARDER_JWKS_URL is set. Set one, or mark the route `@public`",
                file.source.path.display()
            );
        }
        let signs = |file: &&RouteFile| file.directives.token.is_some() && file.method != Method::GET;
        if let Some(file) =
            files.iter().find(signs).filter(|_| self.tokens.settings.secret().is_ok_and(|it| it.is_none()))
        {
            bail!("{} signs tokens, and LARDER_JWT_SECRET is not set", file.source.path.display());
        }
        Ok(files)
    }

    /// Serves these routes from now on. On an error the earlier ones stay.
    pub async fn load_routes(&self, files: Vec<RouteFile>) -> Result<usize> {
        let loaded =
            AssertUnwindSafe(RouteTable::load(&self.engine.planner, files, &self.roles)).catch_unwind().await;
        let table =
            loaded.map_err(|_| anyhow!("reading the routes failed, which is a fault in Larder"))??;
        let count = table.routes.len();
        self.table.store(Some(Arc::new(table)));
        Ok(count)
    }
}
