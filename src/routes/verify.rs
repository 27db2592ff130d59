//! Turns what Postgres says about a route into errors with a place and a likely fix.

use actix_web::http::Method;
use tokio_postgres::error::{DbError, ErrorPosition, SqlState};

use super::diagnostic::{Complaint, Diagnostics, closest};
use super::file::RouteFile;
use crate::endpoint::Definition;
use crate::inspect::{Inspection, RouteError};

/// Adds what is wrong with one of the file's definitions, given its inspection. True if nothing is.
pub fn verify(
    file: &RouteFile,
    definition: &Definition,
    inspected: Result<&Inspection, &RouteError>,
    diagnostics: &mut Diagnostics,
) -> bool {
    let mut is_sound = true;
    complain(file, definition, inspected, |complaint| {
        is_sound = false;
        diagnostics.add(&file.source, complaint);
    });
    is_sound
}

fn complain(
    file: &RouteFile,
    definition: &Definition,
    inspected: Result<&Inspection, &RouteError>,
    mut add: impl FnMut(Complaint),
) {
    let statement = file.sql.place(&file.source.text, 1);
    let role_setting = if definition.policy.is_public { "LARDER_PUBLIC_ROLE" } else { "LARDER_TOKEN_ROLE" };
    let inspection = match inspected {
        Ok(inspection) => inspection,
        Err(RouteError::Sql(error)) => return add(explain(file, error)),
        Err(RouteError::CannotRun(reason, help)) => {
            return add(Complaint { span: statement, message: reason.clone(), help: help.clone() });
        }
        Err(RouteError::Role(reason)) => {
            return add(match file.directives.place_of("role") {
                Some(span) => Complaint::new(span, reason),
                None => Complaint::new(file.first_line.clone(), reason)
                    .help(format!("{role_setting} names this role")),
            });
        }
        Err(error @ RouteError::NotJson(index, _)) => {
            let help =
                "for the field named body write `:body.body`; for all of the JSON write `:body::jsonb`";
            return add(Complaint::new(file.sql.parameters[*index].1.clone(), error.to_string()).help(help));
        }
        Err(RouteError::Watch(index, reason)) => {
            let complaint = Complaint::new(file.directives.watches[*index].1.clone(), reason);
            return add(
                complaint.help("name a table that the route reads, not its alias, and one of its columns")
            );
        }
        Err(RouteError::Reads(index, reason)) => {
            let span = file
                .directives
                .reads
                .iter()
                .flatten()
                .nth(*index)
                .map_or(statement, |(_, span)| span.clone());
            return add(Complaint::new(span, reason));
        }
        Err(RouteError::Default(index, reason)) => {
            let name = &file.sql.parameters[*index].0;
            let line = file.directives.defaults.iter().find(|((given, _), _)| given == name);
            return add(Complaint::new(line.map_or(statement, |(_, span)| span.clone()), reason));
        }
    };
    if file.method == Method::GET && (inspection.writes || inspection.needs_no_transaction) {
        add(Complaint::new(
            statement.clone(),
            "a GET route runs read-only, and this statement writes, locks rows or commits",
        )
        .help("use POST, PUT, PATCH or DELETE"));
    }
    if let Some(span) = file.directives.place_of("one").filter(|_| inspection.columns.is_empty()) {
        add(Complaint::new(span, "`@one` needs a row, and the statement returns no columns")
            .help("add a RETURNING clause"));
    }
    if let Some(reason) = definition.forbidden_bypass(inspection) {
        add(Complaint::new(statement.clone(), reason).help(format!(
            "run it as a role that the policies hold for, with {role_setting} or `@role NAME`; or if it may see every row, add `@row-security bypass`"
        )));
    }
    let names = || inspection.columns.iter().map(|(name, _)| name);
    let in_headers = file
        .directives
        .headers()
        .flat_map(|(header, span)| header.columns().map(move |it| (it, span.clone())));
    let for_token =
        file.directives.token.as_ref().map(|token| &*token.path[0]).zip(file.directives.place_of("token"));
    for (column, span) in in_headers.chain(for_token).filter(|(column, _)| names().all(|name| name != column))
    {
        let help =
            closest(column, names().map(String::as_str)).map(|meant| format!("did you mean `{meant}`?"));
        add(Complaint { span, message: format!("the statement has no column `{column}`"), help });
    }
    if let Some((_, name)) =
        names().enumerate().find(|&(index, name)| names().take(index).any(|earlier| earlier == name))
    {
        add(Complaint::new(
            statement,
            format!("two columns are named `{name}`, and a JSON object would lose one"),
        )
        .help("rename one with AS"));
    }
}

fn explain(file: &RouteFile, error: &DbError) -> Complaint {
    let (text, parameters) = (&file.source.text, &file.sql.parameters);
    let mut message = error.message().to_owned();
    let mut culprit = None;
    // From the last, so that `$1` is not found in `$10`.
    for (index, parameter) in parameters.iter().enumerate().rev() {
        let number = format!("${}", index + 1);
        if message.contains(&number) {
            message = message.replace(&number, &format!(":{}", parameter.0));
            culprit = Some(parameter);
        }
    }
    let span = match (error.position(), culprit) {
        (Some(ErrorPosition::Original(position)), _) => file.sql.place(text, *position as usize),
        (_, Some((_, span))) => span.clone(),
        _ => file.sql.place(text, 1),
    };
    // For an operator or a function that cannot be chosen, the parameter beside it is the likely cause.
    let nearest = || {
        parameters
            .iter()
            .min_by_key(|(_, place)| place.end.abs_diff(span.start).min(place.start.abs_diff(span.end)))
    };
    let cast = |(name, _): &(String, _)| {
        format!(
            "Postgres cannot tell the type of `:{name}`; cast its first use, like `:{name}::text` or `:{name}::integer`"
        )
    };
    let help = match *error.code() {
        SqlState::INDETERMINATE_DATATYPE | SqlState::AMBIGUOUS_PARAMETER => culprit.map(cast),
        SqlState::AMBIGUOUS_FUNCTION => nearest().map(cast),
        SqlState::DATATYPE_MISMATCH if message.contains("unknown") => nearest().map(cast),
        SqlState::SYNTAX_ERROR if text[span.clone()].starts_with(':') => {
            Some("a parameter stands for a value, never a name or keyword; for a list write `= any(:ids)`, and for a typed value `:span::interval`".into())
        }
        _ => None,
    };
    Complaint { span, message, help: help.or(error.hint().map(str::to_owned)) }
}
