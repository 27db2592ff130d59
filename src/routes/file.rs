//! One route file, read and checked as far as is possible without a database.

use std::ops::Range;

use actix_web::http::Method;

use super::diagnostic::{Complaint, SourceFile};
use super::directives::Directives;
use super::header::{Header, RouteLine};
use super::parameters::Sql;
use super::roles::Roles;
use crate::endpoint::{Definition, Policy, wrapped};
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
        // Also if the line cannot be read, which is then the only error.
        let is_upstream = header.directives.policy.upstream.is_some()
            || complaints.iter().any(|it| it.message.starts_with("`@upstream`"));
        let sql = if is_upstream { Sql::none(&source.text) } else { Sql::read(&source.text) }
            .map_err(|complaint| complaints.push(complaint));
        let (Some(route), Ok(sql)) = (header.route, sql) else { return Err((source, complaints)) };

        let origins = sql
            .parameters
            .iter()
            .map(|(name, _)| origin(name, &route.variables, &header.directives))
            .collect();
        let RouteLine { method, path, shape, variables, span } = route;
        let description = header.description.join("\n").trim().to_owned();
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
        if is_upstream {
            file.check_upstream(&mut complaints);
        } else {
            file.check_parameters(&variables, &mut complaints);
            file.check_directives(&mut complaints);
        }
        if complaints.is_empty() { Ok(file) } else { Err((file.source, complaints)) }
    }

    pub fn parameter_names(&self) -> impl Iterator<Item = &str> {
        self.sql.parameters.iter().map(|(name, _)| name.as_str())
    }

    /// Whom one of its definitions answers, in words.
    pub fn audience(&self, definition: &Definition) -> String {
        let claims: Vec<String> = self
            .directives
            .requirements
            .iter()
            .map(|need| format!("{} = {}", need.claim, need.value))
            .collect();
        let callers = match (definition.policy.is_public, claims.is_empty()) {
            (true, _) if definition.policy.has_optional_token => "no token".into(),
            (true, _) => "public".into(),
            (false, _) if definition.policy.upstream.is_some() => "the app checks the caller".into(),
            (false, true) => "any token".into(),
            (false, false) => format!("a token with {}", claims.join(" and ")),
        };
        definition.declaration.role.iter().fold(callers, |callers, role| format!("{callers}, as {role}"))
    }

    /// Its definition, and for an optional token another for the callers who have none.
    pub fn definitions(&self, roles: &Roles) -> Vec<Definition> {
        let policy = &self.directives.policy;
        let kinds = [policy.is_public].into_iter().chain(policy.has_optional_token.then_some(true));
        kinds.map(|is_public| self.definition(is_public, roles)).collect()
    }

    fn definition(&self, is_public: bool, roles: &Roles) -> Definition {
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
        let (method, pattern, policy) =
            (self.method.clone(), self.path.clone(), Policy { is_public, ..directives.policy.clone() });
        if policy.upstream.is_some() {
            return Definition {
                method,
                pattern,
                policy,
                declaration: Declaration { wants_cache: true, ..Declaration::default() },
            };
        }
        Definition {
            method,
            pattern,
            policy,
            declaration: Declaration {
                sql: Some(self.sql.text.clone()),
                wrapped: wrapped(
                    &self.sql.text,
                    directives.policy.one.is_some(),
                    self.method == Method::GET,
                    ["", ""],
                ),
                parameters: self.parameter_names().map(|name| name.replace('"', "")).collect(),
                wants_cache: self.method == Method::GET && directives.policy.cache.unwrap_or(is_public),
                recorded_types: None,
                role: directives.role.as_deref().or(roles.of(is_public)).map(str::to_owned),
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
        let Definition { method, pattern, policy, declaration, .. } =
            file.definition(true, &Roles::default());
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
        let declaration = file.definition(true, &Roles::default()).declaration;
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
                Ok(file) => prop_assert_eq!(file.definition(true, &Roles::default()).declaration.parameters.len(), file.origins.len()),
                Err((source, complaints)) => {
                    let mut diagnostics = Diagnostics::default();
                    complaints.into_iter().for_each(|complaint| diagnostics.add(&source, complaint));
                    prop_assert!(diagnostics.to_string().contains("--> r.sql:"));
                }
            }
        }
    }
}
