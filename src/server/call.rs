//! One request to one route: who may make it, and with which values.

use std::rc::Rc;
use std::sync::Arc;

use actix_web::dev::RequestHead;
use matchit::Params;

use super::caller::Caller;
use crate::cache::Source;
use crate::clock::Moment;
use crate::endpoint::{Input, Plan};
use crate::http::Problem;
use crate::postgres::Text;
use crate::routes::{Route, Sources};

/// A request whose caller meets the route's requirements.
pub struct Call<'a> {
    pub route: &'a Route,
    pub arrived: Moment,
    path: Params<'a, 'a>,
    request: &'a RequestHead,
    caller: Option<Arc<Caller>>,
}

/// A call with its values.
pub struct Bound<'a> {
    call: &'a Call<'a>,
    plan: &'a Arc<Plan>,
    values: Vec<Text>,
}

impl<'a> Call<'a> {
    /// `caller` is absent only for a public route.
    pub fn new(
        (route, path): (&'a Arc<Route>, Params<'a, 'a>),
        request: &'a RequestHead,
        caller: Option<Arc<Caller>>,
        arrived: Moment,
    ) -> Result<Self, Problem> {
        caller.iter().try_for_each(|caller| caller.check(&route.file.directives.requirements))?;
        Ok(Self { route, arrived, path, request, caller })
    }

    pub fn bind(&'a self, plan: &'a Arc<Plan>, body: &[u8]) -> Result<Bound<'a>, Problem> {
        let sources = Sources {
            path: &self.path,
            query: self.request.uri.query().unwrap_or_default(),
            body,
            claim: &|name| self.caller.as_ref()?.claim(name),
        };
        Ok(Bound { call: self, plan, values: sources.bind(&self.route.file, &plan.inspection)? })
    }
}

impl Bound<'_> {
    pub fn input(&self) -> Input<'_> {
        let Call { request, arrived, caller, .. } = self.call;
        let caller = caller.as_deref().map(Caller::identity);
        Input { request, arrived: *arrived, plan: self.plan, caller, values: &self.values }
    }

    pub fn source(&self) -> Rc<dyn Source> {
        self.call.route.endpoint.statement_source(self.plan, &self.values)
    }
}
