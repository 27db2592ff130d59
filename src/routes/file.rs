//! One route file, read and checked as far as is possible without a database.

use std::ops::Range;

use actix_web::http::Method;

use super::diagnostic::{Complaint, SourceFile, closest};
use super::directives::Directives;
use super::header::{Header, RouteLine};
use super::json::DEEPEST;
use super::parameters::Sql;
use crate::endpoint::{Definition, wrapped};
use crate::inspect::{Declaration, Watch};
use crate::postgres::lexer;

/// Where a parameter's value comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    /// The index among the path's parameters.
    Path(usize),
    /// The claim's name, or the names that lead to it.
    Claim(String),
    WholeBody,
    /// The names that lead to a field of the body.
    Field {
        path: Vec<String>,
        default: Option<Option<String>>,
    },
    /// The query string or the body.
    Named {
        default: Option<Option<String>>,
    },
}

impl Origin {
    /// What `@param` gives when the request has no value, where `None` is null.
    pub fn default(&self) -> Option<&Option<String>> {
        match self {
            Self::Field { default, .. } | Self::Named { default } => default.as_ref(),
            _ => None,
        }
    }
}

pub struct RouteFile {
    pub source: SourceFile,
    pub method: Method,
    pub path: String,
    /// The path as the router takes it: escaped, and with its parameters numbered.
    pub shape: String,
    pub description: String,
    pub directives: Directives,
    pub sql: Sql,
    /// One for each of the statement's parameters.
    pub origins: Vec<Origin>,
    pub(super) first_line: Range<usize>,
}

impl RouteFile {
    /// Gives the source back with everything that is wrong with it, if anything is.
    pub fn parse(source: SourceFile) -> Result<Self, (SourceFile, Vec<Complaint>)> {
        let mut complaints = Vec::new();
        let header = Header::read(&source.text, &mut complaints);
        let sql = Sql::read(&source.text).map_err(|complaint| complaints.push(complaint));
        let (Some(route), Ok(sql)) = (header.route, sql) else { return Err((source, complaints)) };

        let origins = sql
            .parameters
            .iter()
            .map(|(name, _)| origin(name, &route.variables, &header.directives))
            .collect();
        let RouteLine { method, path, shape, variables, span } = route;
        let description = header.description.join("\n");
        let file = Self {
            source,
            method,
            path,
            shape,
            description,
            directives: header.directives,
            sql,
            origins,
            first_line: span,
        };
        file.check_parameters(&variables, &mut complaints);
        file.check_directives(&mut complaints);
        if complaints.is_empty() { Ok(file) } else { Err((file.source, complaints)) }
    }

    pub fn parameter_names(&self) -> impl Iterator<Item = &str> {
        self.sql.parameters.iter().map(|(name, _)| name.as_str())
    }

    /// Who may call it, in words.
    pub fn audience(&self) -> String {
        let claims: Vec<String> = self
            .directives
            .requirements
            .iter()
            .map(|need| format!("{} = {}", need.claim, need.value))
            .collect();
        match (self.directives.policy.is_public, claims.is_empty()) {
            (true, _) => "public".into(),
            (false, true) => "any token".into(),
            (false, false) => format!("a token with {}", claims.join(" and ")),
        }
    }

    pub fn definition(&self) -> Definition {
        let directives = &self.directives;
        let watches = directives.watches.iter().map(|(watch, _)| Watch {
            table: watch.table.clone(),
            column: watch.column.clone(),
            parameter: self
                .parameter_names()
                .position(|name| name == watch.parameter)
                .expect("it was checked"),
        });
        let default = |(index, origin): (usize, &Origin)| Some((index, origin.default()?.clone()?));
        Definition {
            method: self.method.clone(),
            pattern: self.path.clone(),
            policy: directives.policy.clone(),
            declaration: Declaration {
                sql: Some(self.sql.text.clone()),
                wrapped: wrapped(
                    &self.sql.text,
                    directives.policy.one.is_some(),
                    self.method == Method::GET,
                    ["", ""],
                ),
                parameters: self.parameter_names().map(|name| name.replace('"', "")).collect(),
                wants_cache: self.method == Method::GET
                    && directives.policy.cache.unwrap_or(directives.policy.is_public),
                ignored_rule: None,
                json_parameter: self.origins.iter().position(|origin| *origin == Origin::WholeBody),
                defaults: self.origins.iter().enumerate().filter_map(default).collect(),
                reads: directives
                    .reads
                    .as_ref()
                    .map(|reads| reads.iter().map(|(name, _)| name.clone()).collect()),
                watches: watches.collect(),
            },
        }
    }

    fn check_parameters(&self, variables: &[(String, Range<usize>)], complaints: &mut Vec<Complaint>) {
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

    fn check_directives(&self, complaints: &mut Vec<Complaint>) {
        let directives = &self.directives;
        if let Some(span) = directives.place_of("require").filter(|_| directives.policy.is_public) {
            complaints.push(
                Complaint::new(span, "a public route cannot require a claim")
                    .help("remove `@public`, or this line"),
            );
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

fn origin(name: &str, variables: &[(String, Range<usize>)], directives: &Directives) -> Origin {
    let default = directives.defaults.iter().find(|((given, _), _)| given == name);
    let default = default.map(|((_, value), _)| value.clone());
    if let Some(claim) = name.strip_prefix("auth.") {
        Origin::Claim(claim.replace('"', ""))
    } else if let Some(index) = variables.iter().position(|(variable, _)| variable == name) {
        Origin::Path(index)
    } else if let Some(path) = name.strip_prefix("body.") {
        Origin::Field { path: lexer::tokens(path).step_by(2).map(|name| name.unquoted()).collect(), default }
    } else if name == "body" {
        Origin::WholeBody
    } else {
        Origin::Named { default }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::Diagnostics;
    use super::*;

    const CLEAN: &str = "-- GET /v1/k/{id}\n-- A menu.\n-- @public\n-- @one 409\n-- @max-age 30\n\
        -- @param q = 'it''s'\n-- @watch app.\"Menu.items\".k = :id\n-- @reads a, b.c\nselect :id, :q;\n";

    fn parse(text: &str) -> Result<RouteFile, (SourceFile, Vec<Complaint>)> {
        RouteFile::parse(SourceFile { path: "r.sql".into(), text: text.into() })
    }

    fn meaning(text: &str) -> String {
        let file = parse(text).map_err(|(_, complaints)| complaints).unwrap();
        let Definition { method, pattern, policy, declaration, .. } = file.definition();
        format!(
            "{:?}",
            (
                method,
                pattern,
                policy,
                declaration.sql,
                declaration.reads,
                declaration.watches,
                file.origins,
                file.description
            )
        )
    }

    #[test]
    fn a_clean_file_says_what_it_seems_to() {
        let file = parse(CLEAN).ok().unwrap();
        let declaration = file.definition().declaration;
        assert_eq!((file.shape.as_str(), file.description.as_str()), ("/v1/k/{p0}", "A menu."));
        assert_eq!(file.origins, [Origin::Path(0), Origin::Named { default: Some(Some("it's".into())) }]);
        assert_eq!(
            declaration.watches,
            [Watch { table: "app.\"Menu.items\"".into(), column: "k".into(), parameter: 0 }]
        );
        assert_eq!(declaration.reads.unwrap(), ["a", "b.c"]);
    }

    #[test]
    fn files_as_people_save_them_mean_the_same() {
        for variant in [
            CLEAN.replace('\n', "\r\n"),
            CLEAN.replace('\n', "  \n\n"),
            CLEAN.replace("GET", "get").replace("@public", "@Public"),
            CLEAN.replace("-- ", "\t--"),
            CLEAN.replace(";\n", ""),
            CLEAN.replace("@one 409", "@one 409 -- taken"),
            format!("\n/* licence */\n-- Copyright\n{CLEAN}-- the end"),
        ] {
            assert_eq!(meaning(&variant), meaning(CLEAN), "{variant}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_damaged_file_is_read_or_explained(cut: prop::sample::Index, length in 0..6usize, patch in "[-@{}/:=é \n\r'.]{0,3}") {
            let at = cut.index(CLEAN.len() - 6);
            match parse(&format!("{}{patch}{}", &CLEAN[..at], &CLEAN[at + length..])) {
                Ok(file) => prop_assert_eq!(file.definition().declaration.parameters.len(), file.origins.len()),
                Err((source, complaints)) => {
                    let mut diagnostics = Diagnostics::default();
                    complaints.into_iter().for_each(|complaint| diagnostics.add(&source, complaint));
                    prop_assert!(diagnostics.to_string().contains("--> r.sql:"));
                }
            }
        }
    }
}
