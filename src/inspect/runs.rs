//! Finds what would fail every request, as far as Postgres can tell without running the statement.

use std::collections::BTreeSet;

use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use super::declaration::{Declaration, Inspection};
use super::error::{RouteError, Stop};
use super::facts::Facts;
use super::inspector::Inspector;
use crate::postgres::base_type;
use crate::postgres::lexer::{self, Kind, Token};

/// The procedures that the name $1 can stand for.
const PROCEDURES: &str = "select case when l.lanname = 'plpgsql' then p.prosrc else '' end, \
       p.prosecdef or p.proconfig is not null, has_function_privilege(p.oid, 'execute') \
     from parse_ident($1) as parts, pg_proc p join pg_language l on l.oid = p.prolang \
     where p.prokind = 'p' and p.proname = parts[cardinality(parts)]::name and case cardinality(parts) \
       when 1 then pg_function_is_visible(p.oid) else p.pronamespace = to_regnamespace(quote_ident(parts[1])) end";
const MAY_TRUNCATE: &str = "select has_table_privilege($1, 'truncate')";
const MAY_REFRESH: &str = "select pg_has_role(relowner, 'usage') or case \
       when current_setting('server_version_num')::int >= 170000 then has_table_privilege(oid, 'maintain') else false end \
     from pg_class where oid = $1::regclass";
const CLOSED_SEQUENCES: &str = "select oid::regclass::text from unnest($1) as oid where not has_sequence_privilege(oid, 'usage, update')";

impl Inspector {
    /// Returns the text of a statement that runs code and has no tree.
    pub(super) async fn check_that_it_runs(
        &self,
        sql: &str,
        declaration: &Declaration,
        facts: &Facts,
        inspection: &mut Inspection,
    ) -> Result<Option<String>, Stop> {
        if facts.is_utility {
            return self.check_utility(sql, declaration, inspection).await;
        }
        self.check_query(sql, declaration, facts, inspection).await.map(|()| None)
    }

    async fn check_query(
        &self,
        sql: &str,
        declaration: &Declaration,
        facts: &Facts,
        inspection: &Inspection,
    ) -> Result<(), Stop> {
        let sequences = Vec::from_iter(facts.sequences.iter().copied());
        if !sequences.is_empty()
            && let Some(row) = self.ask(CLOSED_SEQUENCES, &[(&sequences, Type::OID_ARRAY)]).await?.first()
        {
            return Err(denied(&format!("sequence {}", row.get::<_, &str>(0))));
        }
        let sent = declaration.wrapped.as_deref().filter(|_| !inspection.columns.is_empty()).unwrap_or(sql);
        match self.try_statement(&explain(sent, &inspection.parameters)).await {
            // Other errors may come from the data, or from the nulls that stand in for values. A missing
            // object is a setting, which the serving role may have.
            Err(Stop::Route(RouteError::Sql(error))) if *error.code() == SqlState::UNDEFINED_OBJECT => Ok(()),
            Err(Stop::Route(RouteError::Sql(error))) if ["42", "0A"].contains(&&error.code().code()[..2]) => {
                Err(Stop::Route(RouteError::CannotRun(
                    error.message().to_owned(),
                    error.hint().map(str::to_owned),
                )))
            }
            Err(Stop::Failure(failure)) => Err(Stop::Failure(failure)),
            _ => Ok(()),
        }
    }

    async fn check_utility(
        &self,
        sql: &str,
        declaration: &Declaration,
        inspection: &mut Inspection,
    ) -> Result<Option<String>, Stop> {
        let tokens: Vec<Token<'_>> = lexer::code(sql).collect();
        inspection.writes = !tokens[0].is(&["show", "explain", "call", "do"]);
        inspection.needs_no_transaction = cannot_be_in_a_transaction(&tokens);
        for (keyword, question) in [("truncate", MAY_TRUNCATE), ("refresh", MAY_REFRESH)] {
            const NOT_NAMES: &[&str] = &["table", "only", "materialized", "view", "concurrently"];
            for item in tokens[1..].split(|token| token.is(&[","])).filter(|_| tokens[0].is(&[keyword])) {
                let name = leading_name(&item[item.iter().take_while(|token| token.is(NOT_NAMES)).count()..]);
                let rows = self.ask(question, &[(&name, Type::TEXT)]).await?;
                if rows.iter().any(|row| !row.get::<_, bool>(0)) {
                    return Err(denied(&name));
                }
            }
        }

        let block = tokens.iter().find(|token| token.kind == Kind::String).filter(|_| tokens[0].is(&["do"]));
        let mut sources = vec![(block.map_or(sql, Token::contents).to_owned(), false)];
        let mut seen = BTreeSet::new();
        let own = tokens[0].is(&["call", "do", "explain"]).then(|| sources[0].0.clone());
        while let Some((source, is_atomic)) = sources.pop() {
            let tokens: Vec<Token<'_>> = lexer::code(&source).collect();
            if tokens.windows(2).any(|pair| pair[0].is(&["commit", "rollback"]) && pair[1].is(&[";", "and"]))
            {
                inspection.needs_no_transaction = true;
                if is_atomic {
                    let reason =
                        "a procedure with SECURITY DEFINER or a SET clause cannot commit or roll back";
                    return Err(Stop::Route(RouteError::CannotRun(reason.into(), None)));
                }
            }
            for at in (0..tokens.len()).filter(|&at| tokens[at].is(&["call"])) {
                let name = leading_name(&tokens[at + 1..]);
                if name.is_empty() || !seen.insert(name.clone()) {
                    continue;
                }
                let rows = self.ask(PROCEDURES, &[(&name, Type::TEXT)]).await?;
                if seen.len() == 1 && !rows.is_empty() && rows.iter().all(|row| !row.get::<_, bool>(2)) {
                    return Err(denied(&format!("procedure {name}")));
                }
                sources.extend(rows.iter().map(|row| (row.get(0), is_atomic || row.get(1))));
            }
        }
        if inspection.needs_no_transaction && declaration.role.is_some() {
            return Err(Stop::Route(RouteError::CannotRun(
                "this statement cannot run inside a transaction, and a request needs one to take a role"
                    .into(),
                Some("remove its COMMIT, or serve it from an instance with no role settings".into()),
            )));
        } else if inspection.needs_no_transaction && self.wraps_writes {
            return Err(Stop::Route(RouteError::CannotRun(
                "this statement cannot run inside a transaction, and behind a pooler or a login trigger each request needs one".into(),
                Some("remove its COMMIT, or serve it from an instance that connects directly".into()),
            )));
        }
        Ok(own)
    }
}

fn denied(object: &str) -> Stop {
    Stop::Route(RouteError::CannotRun(format!("permission denied for {object}"), None))
}

/// Plans the statement and checks its rights. The plan is generic, so the nulls fold nothing away.
fn explain(sql: &str, parameters: &[Type]) -> String {
    let name = format!("larder_{:x}", fastrand::u64(..));
    let list = |item: fn(&Type) -> String| match parameters {
        [] => String::new(),
        _ => format!("({})", parameters.iter().map(base_type).map(item).collect::<Vec<_>>().join(", ")),
    };
    // The role may have no right to name a type of another schema.
    let types =
        list(
            |kind| {
                if kind.schema() == "pg_catalog" { escape_identifier(kind.name()) } else { "unknown".into() }
            },
        );
    let [prepare, explain] = [
        format!("prepare {name}{types} as {sql}"),
        format!("explain execute {name}{}", list(|_| "null".into())),
    ]
    .map(|statement| escape_literal(&statement));
    // In a block, because Supavisor refuses PREPARE.
    format!("do {}", escape_literal(&format!("begin execute {prepare}; execute {explain}; end")))
}

fn cannot_be_in_a_transaction(tokens: &[Token<'_>]) -> bool {
    tokens[0].is(&["vacuum"])
        || !tokens[0].is(&["refresh"]) && tokens.iter().any(|token| token.is(&["concurrently"]))
        || tokens.get(1).is_some_and(|object| object.is(&["database", "tablespace", "system"]))
}

/// The name, with any schema, that the tokens begin with.
fn leading_name(tokens: &[Token<'_>]) -> String {
    let fits = |&(place, token): &(usize, &Token<'_>)| {
        if place % 2 == 0 { token.name().is_some() } else { token.is(&["."]) }
    };
    tokens.iter().enumerate().take_while(fits).map(|(_, token)| token.text).collect()
}
