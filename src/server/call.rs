//! One request to one route: who may make it, and with which values.

use std::rc::Rc;
use std::sync::Arc;

use actix_web::dev::RequestHead;
use matchit::Params;

use super::caller::Caller;
use super::signing::fill_in;
use super::tokens::{Tokens, bearer};
use crate::cache::Source;
use crate::clock::Moment;
use crate::endpoint::{Amendment, Endpoint, Input, Plan};
use crate::http::Problem;
use crate::postgres::{Failure, Text};
use crate::routes::{Route, Sources};

/// A request whose caller meets the route's requirements.
pub struct Call<'a> {
    pub endpoint: &'a Endpoint,
    route: &'a Route,
    pub arrived: Moment,
    path: Params<'a, 'a>,
    request: &'a RequestHead,
    caller: Option<Arc<Caller>>,
    tokens: &'a Tokens,
}

/// A call with its values.
pub struct Bound<'a> {
    call: &'a Call<'a>,
    plan: &'a Arc<Plan>,
    values: Vec<Text>,
}

impl<'a> Call<'a> {
    pub fn new(
        (route, path): (&'a Arc<Route>, Params<'a, 'a>),
        request: &'a RequestHead,
        caller: Option<Arc<Caller>>,
        tokens: &'a Tokens,
        arrived: Moment,
    ) -> Result<Self, Problem> {
        let caller = caller.filter(|caller| !caller.is_nobody);
        let policy = &route.file.directives.policy;
        if caller.is_none() && !policy.is_public && !policy.has_optional_token {
            return Err(Problem::token("invalid_token", "is for the public role, so it names no caller"));
        }
        caller.iter().try_for_each(|caller| caller.check(&route.file.directives.requirements))?;
        Ok(Self { endpoint: route.endpoint(caller.is_some()), route, arrived, path, request, caller, tokens })
    }

    pub fn bind(&'a self, plan: &'a Arc<Plan>, body: &[u8]) -> Result<Bound<'a>, Problem> {
        let claim = |name: &str| self.caller.as_ref()?.claim(name);
        let sources = Sources {
            path: &self.path,
            query: self.request.uri.query().unwrap_or_default(),
            body,
            claim: self.caller.is_some().then_some(&claim),
        };
        Ok(Bound { call: self, plan, values: sources.bind(&self.route.file, &plan.inspection)? })
    }
}

impl Bound<'_> {
    pub fn input(&self) -> Input<'_> {
        let Call { request, arrived, caller, route, .. } = self.call;
        let identity = caller.as_ref().map(|caller| caller.identity(self.plan.inspection.sees_claims));
        Input {
            claims: caller.as_ref().map(|caller| &caller.json),
            amendment: route.file.directives.token.is_some().then_some(self.call),
            ..Input::new(request, *arrived, self.plan, identity, &self.values)
        }
    }

    pub fn source(&self) -> Rc<dyn Source> {
        self.call.endpoint.statement_source(&self.input())
    }
}

impl Amendment for Call<'_> {
    fn apply(&self, json: &[u8]) -> Result<Vec<u8>, Failure> {
        let field = self.route.file.directives.token.as_ref().expect("only such a route is amended");
        let own = self.caller.as_ref().and_then(|_| str::from_utf8(bearer(self.request.headers())?).ok());
        let signer = (!self.endpoint.definition().is_read()).then_some(&self.tokens.settings);
        fill_in(json, field, own, signer).map_err(|error| Failure::Internal(error.to_string().into()))
    }
}
