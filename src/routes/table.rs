//! The routes that are being served. A reload builds a new table and swaps it in.

use std::sync::Arc;

use actix_web::http::Method;
use matchit::{Params, Router};

use super::diagnostic::{Complaint, Diagnostics};
use super::file::RouteFile;
use super::header::METHODS;
use super::{Roles, verify};
use crate::endpoint::{Endpoint, Planner};
use crate::postgres::Failure;

pub struct Route {
    pub file: RouteFile,
    /// One for each of the file's [definitions](RouteFile::definitions).
    pub endpoints: Vec<Endpoint>,
}

impl Route {
    pub fn endpoint(&self, has_caller: bool) -> &Endpoint {
        &self.endpoints[if has_caller { 0 } else { self.endpoints.len() - 1 }]
    }
}

#[derive(Default)]
pub struct RouteTable {
    pub routes: Vec<Arc<Route>>,
    /// One for each method, so that `POST /films/new` does not hide `GET /films/{id}`.
    routers: [Router<Arc<Route>>; METHODS.len()],
}

#[derive(Debug, thiserror::Error)]
pub enum LoadFailure {
    #[error("{0}")]
    Files(Diagnostics),
    #[error("{0}")]
    Database(Failure),
}

impl RouteTable {
    /// Checks the files against the database, and plans them.
    pub async fn load(planner: &Planner, files: Vec<RouteFile>, roles: &Roles) -> Result<Self, LoadFailure> {
        let declare = |file: RouteFile| {
            let endpoints = file.definitions(roles).into_iter().map(|it| planner.declare(it)).collect();
            Arc::new(Route { file, endpoints })
        };
        let routes: Vec<Arc<Route>> = files.into_iter().map(declare).collect();
        let endpoints: Vec<Endpoint> = routes.iter().flat_map(|route| route.endpoints.clone()).collect();
        let errors = planner.adopt(&endpoints).await.map_err(LoadFailure::Database)?;
        if errors.iter().flatten().any(|error| error.is_passing()) {
            return Err(LoadFailure::Database(Failure::Unavailable(
                "a table that a route reads is locked".into(),
            )));
        }

        let (mut table, mut diagnostics) = (Self::default(), Diagnostics::default());
        let mut errors = errors.iter();
        for route in routes {
            for (endpoint, error) in route.endpoints.iter().zip(&mut errors) {
                let plan = endpoint.plan();
                let inspection = error
                    .as_ref()
                    .map_or_else(|| Ok(&*plan.as_ref().expect("it has no error").inspection), Err);
                verify(&route.file, endpoint.definition(), inspection, &mut diagnostics);
            }
            let RouteFile { method, shape, source, first_line, .. } = &route.file;
            let index = METHODS.iter().position(|known| known == method).expect("it was checked");
            if let Err(error) = table.routers[index].insert(shape, route.clone()) {
                diagnostics.add(source, Complaint::new(first_line.clone(), error.to_string()));
            }
            table.routes.push(route);
        }
        if diagnostics.is_empty() { Ok(table) } else { Err(LoadFailure::Files(diagnostics)) }
    }

    pub fn find<'a>(&'a self, method: &Method, path: &'a str) -> Option<(&'a Arc<Route>, Params<'a, 'a>)> {
        let index =
            if method == Method::HEAD { 0 } else { METHODS.iter().position(|known| known == method)? };
        self.routers[index].at(path).ok().map(|found| (found.value, found.params))
    }

    /// The value of `Allow` for this path, if it has a route at all.
    pub fn methods_at(&self, path: &str) -> Option<String> {
        let all = [Method::HEAD].into_iter().chain(METHODS);
        let mut methods: Vec<String> =
            all.filter(|method| self.find(method, path).is_some()).map(|method| method.to_string()).collect();
        methods.sort();
        (!methods.is_empty()).then(|| format!("{}, OPTIONS", methods.join(", ")))
    }
}
