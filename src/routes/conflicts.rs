//! Finds the parts of a route file that do not go together.

use std::ops::Range;

use actix_web::http::Method;
use actix_web::http::header::{AUTHORIZATION, COOKIE, HeaderName};

use super::diagnostic::{Complaint, closest};
use super::file::{Origin, RouteFile};
use super::json::DEEPEST;
use crate::http::names::is_hop_by_hop;

impl RouteFile {
    pub(super) fn check_parameters(
        &self,
        variables: &[(String, Range<usize>)],
        complaints: &mut Vec<Complaint>,
    ) {
        let mut must_be_used = |name: &str, span: &Range<usize>| {
            if !self.parameter_names().any(|used| used == name) {
                let help = match closest(name, self.parameter_names()) {
                    Some(meant) => format!("the SQL has `:{meant}`; spell both alike"),
                    None => format!("use `:{name}` in the SQL, or remove this"),
                };
                complaints.push(
                    Complaint::new(span.clone(), format!("the statement does not use `:{name}`")).help(help),
                );
            }
        };
        variables.iter().for_each(|(name, span)| must_be_used(name, span));
        self.directives.defaults.iter().for_each(|((name, _), span)| must_be_used(name, span));
        self.directives.watches.iter().for_each(|(watch, span)| must_be_used(&watch.parameter, span));

        for ((name, span), origin) in self.sql.parameters.iter().zip(&self.origins) {
            let mut defaults =
                self.directives.defaults.iter().filter(|((given, _), _)| given == name).map(|(_, span)| span);
            let (message, help, span) = match (origin, defaults.next(), defaults.next()) {
                (Origin::Claim(_), ..) if self.directives.policy.is_public => {
                    ("a public route cannot use a claim", "remove `@public`, or the claim", span)
                }
                (Origin::WholeBody | Origin::Field { .. }, ..) if self.method == Method::GET => {
                    ("a GET request has no body", "use query parameters", span)
                }
                (Origin::Field { path, .. }, ..) if path.len() > DEEPEST => {
                    ("no body may be nested this deeply", "use fewer dots", span)
                }
                (Origin::Named { .. }, ..) if name == "auth" => {
                    ("`:auth` needs a claim's name", "write `:auth.sub`", span)
                }
                (Origin::Named { .. } | Origin::Field { .. }, _, Some(second)) => {
                    ("this parameter has a default already", "keep one", second)
                }
                (Origin::Path(_) | Origin::Claim(_) | Origin::WholeBody, Some(default), _) => (
                    "only a parameter from the query string or the body can have a default",
                    "remove this line",
                    default,
                ),
                _ => continue,
            };
            complaints.push(Complaint::new(span.clone(), message).help(help));
        }
    }

    pub(super) fn check_upstream(&self, complaints: &mut Vec<Complaint>) {
        let policy = &self.directives.policy;
        let is_own = |name: &&HeaderName| {
            is_hop_by_hop(name.as_str())
                || name.as_str().starts_with("if-")
                || ["accept-encoding", "content-length", "range"].contains(&name.as_str())
                || policy.is_public && [AUTHORIZATION, COOKIE].contains(name)
        };
        for (name, span) in self.directives.all() {
            let (message, help) = match *name {
                "upstream" if self.method != Method::GET => (
                    "`@upstream` is only for GET routes".into(),
                    "delete the file: a request with no route passes through",
                ),
                "vary" if let Some(header) = policy.vary.iter().find(is_own) => (
                    format!("an answer cannot vary by `{header}`"),
                    "remove it; without `@public`, Authorization and Cookie are in the key",
                ),
                "cache" if policy.cache == Some(true) => continue,
                "upstream" | "vary" | "public" | "max-age" | "fresh-within" | "stale-if-error" => continue,
                _ => (format!("`@{name}` is not for a route that the app answers"), "remove this line"),
            };
            complaints.push(Complaint::new(span.clone(), message).help(help));
        }
    }

    pub(super) fn check_directives(&self, complaints: &mut Vec<Complaint>) {
        let directives = &self.directives;
        let policy = &directives.policy;
        let is_open = policy.is_public || policy.has_optional_token;
        let is_redirect = policy.status.is_some_and(|status| status.is_redirection());
        for (name, conflicts, message, help) in [
            ("vary", true, "`@vary` is only for a route that an app answers", "remove this line"),
            (
                "require",
                policy.is_public,
                "a public route cannot require a claim",
                "remove `@public`, or this line",
            ),
            (
                "require",
                policy.has_optional_token,
                "a route that anyone may call cannot require a claim",
                "remove `@optional-token`, or this line",
            ),
            (
                "optional-token",
                policy.is_public,
                "a public route never looks at a token",
                "remove `@public`, or this line",
            ),
            (
                "status",
                is_redirect && policy.headers.iter().all(|it| it.name != "location"),
                "a redirect needs a Location",
                "add `@header Location: /where/{id}`",
            ),
            ("token", policy.one.is_none(), "`@token` needs a single row", "add `@one`"),
            (
                "token",
                policy.is_public && self.method == Method::GET,
                "a GET gives back the caller's own token, and a public route has no caller",
                "sign in with a POST route",
            ),
        ] {
            complaints.extend(
                directives
                    .place_of(name)
                    .filter(|_| conflicts)
                    .map(|span| Complaint::new(span, message).help(help)),
            );
        }
        for (header, span) in directives.headers() {
            let (message, help) = if header.is_reserved() {
                (
                    format!("only Larder may set `{}`", header.name),
                    "`@public` and `@max-age` say who may keep an answer, and LARDER_CORS_ORIGINS who may read it",
                )
            } else if header.name == "set-cookie" && is_open && self.method == Method::GET {
                (
                    "this answer is shared, so all callers would get one cookie".into(),
                    "set it in a POST route",
                )
            } else if header.columns().next().is_some() && policy.one.is_none() {
                ("a header can name a column only if there is a single row".into(), "add `@one`")
            } else {
                continue;
            };
            complaints.push(Complaint::new(span, message).help(help));
        }
        for name in ["max-age", "cache", "watch", "fresh-within", "stale-if-error"] {
            let is_harmless = name == "cache" && directives.policy.cache == Some(false);
            if let Some(span) =
                directives.place_of(name).filter(|_| self.method != Method::GET && !is_harmless)
            {
                complaints.push(
                    Complaint::new(span, format!("`@{name}` is only for GET routes"))
                        .help("remove this line"),
                );
            }
        }
    }
}
