//! What a statement takes and returns.

use std::rc::Rc;

use tokio_postgres::types::{Oid, Type};

use super::declaration::{Declaration, Inspection};
use super::error::{RouteError, Stop, unless_refused};
use super::facts::Facts;
use super::inspector::Inspector;
use super::reach::Reach;
use super::uses;
use crate::dependencies::catalog::{Catalog, Table};
use crate::dependencies::tree::Node;
use crate::outline;
use crate::postgres::{FIRST_USER_OID, Text, base_type, lexer, type_by_oid};

impl Inspector {
    /// Finds the statement's parameters and columns, and returns its tree.
    pub(super) async fn describe(
        &self,
        sql: &str,
        declaration: &Declaration,
        inspection: &mut Inspection,
    ) -> Result<Option<Vec<Node>>, Stop> {
        let given =
            declaration.json_parameter.map(|index| [vec![Type::UNKNOWN; index], vec![Type::JSONB]].concat());
        let parsed = self.parse(sql, &given.or(declaration.recorded_types.clone()).unwrap_or_default()).await;
        // Postgres turns jsonb into text without a word. Left to itself, it says what the place needs.
        if let Some(index) = declaration.json_parameter {
            let as_text = parsed
                .as_ref()
                .ok()
                .map(|(_, tree)| uses::as_text(tree.as_deref().unwrap_or_default(), index));
            if as_text == Some(uses::AsText::Silently) {
                return Err(Stop::Route(RouteError::NotJson(index, Type::TEXT)));
            } else if as_text != Some(uses::AsText::Never)
                && let Ok((inferred, _)) = self.parse(sql, &[]).await
                && let Some(kind) = inferred.params().get(index).map(base_type)
                && ![Type::JSON, Type::JSONB].contains(kind)
            {
                return Err(Stop::Route(RouteError::NotJson(index, kind.clone())));
            }
        }
        let (statement, tree) = parsed?;
        (inspection.parameters, inspection.columns) = (
            statement.params().to_vec(),
            statement
                .columns()
                .iter()
                .map(|column| (column.name().to_owned(), column.type_().clone()))
                .collect(),
        );
        let is_deaf = Facts::of(tree.as_deref()).is_utility
            && !lexer::code(sql).take(1).all(|first| {
                first.is(&["call", "explain", "select", "with"])
                    || first.is(&["create"]) && lexer::code(sql).any(|it| it.is(&["select"]))
            });
        if inspection.parameters.len() != declaration.parameters.len()
            || is_deaf && !declaration.parameters.is_empty()
        {
            let help = "pass the value to a function that builds the statement".to_owned();
            return Err(Stop::Route(RouteError::CannotRun(
                "this kind of statement takes no parameters".into(),
                Some(help),
            )));
        }
        Ok(tree)
    }

    /// For the API description.
    pub(super) async fn describe_answer(
        &self,
        queries: &[Node],
        catalog: &Catalog,
        inspection: &mut Inspection,
    ) -> Result<(), Stop> {
        let own: Vec<Type> = catalog
            .types
            .keys()
            .filter(|&&oid| Type::from_oid(oid).is_none())
            .copied()
            .map(type_by_oid)
            .collect();
        // The driver looks up the types of a statement's parameters.
        let parsed = if own.is_empty() { None } else { unless_refused(self.parse("select", &own).await)? };
        let types = parsed.iter().flat_map(|(it, _)| it.params()).map(|it| (it.oid(), it.clone())).collect();
        inspection.outlines = outline::columns(queries, &inspection.columns, catalog, &types);
        let codes = catalog.functions.values().flat_map(|function| function.source.split("'PT").skip(1));
        let statuses = codes.filter_map(|rest| rest.split_once('\'')?.0.parse().ok());
        inspection.raises = statuses.filter(|status| (400..600).contains(status)).collect();
        Ok(())
    }

    /// Another program's search path is not known, so a name with no schema must have one meaning.
    pub(super) async fn ambiguous_names(
        &self,
        sql: &str,
        reach: &mut Reach<'_>,
    ) -> Result<Vec<String>, Stop> {
        const AMBIGUOUS: &str = "select name from unnest($1) as name, lateral (
              select relnamespace, oid = any($2) from pg_class where relname = name::name and relpersistence <> 't'
              union all select pronamespace, oid = any($2) from pg_proc where proname = name::name and oid >= 16384
            ) as namesakes (namespace, is_used) group by name having bool_or(is_used) and count(distinct namespace) > 1";
        let catalog = &reach.catalog;
        // A function's text is read under its caller's path too.
        let sources = catalog.functions.values().filter(|it| !it.is_parsed && it.search_path.is_none());
        let texts = [sql].into_iter().chain(sources.map(|function| &*function.source));
        let tokens: Vec<_> = texts.flat_map(lexer::code).collect();
        let is_bare =
            |at: &usize| !tokens[at - 1].is(&["."]) && tokens.get(at + 1).is_none_or(|next| !next.is(&["."]));
        let is_reached = |name: &String| {
            let is_table = |table: &Rc<Table>| {
                lexer::code(&table.full_name).last().and_then(|it| it.name()).as_ref() == Some(name)
            };
            catalog.tables.values().any(is_table)
                || catalog.functions.iter().any(|(&oid, it)| oid >= FIRST_USER_OID && it.name == *name)
        };
        let names: Vec<String> =
            (1..tokens.len()).filter(is_bare).filter_map(|at| tokens[at].name()).filter(is_reached).collect();
        let oids: Vec<Oid> = catalog.tables.keys().chain(catalog.functions.keys()).copied().collect();
        let rows = self.ask(AMBIGUOUS, &[(&names, Type::TEXT_ARRAY), (&oids, Type::OID_ARRAY)]).await?;
        reach.objects.names.extend(names);
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    pub(super) async fn check_defaults(&self, declaration: &Declaration, types: &[Type]) -> Result<(), Stop> {
        for (index, default) in &declaration.defaults {
            let parsed =
                self.ask("select $1 is null", &[(&Text(Some(default.clone())), types[*index].clone())]).await;
            parsed.map_err(|stop| stop.blame(|reason| RouteError::Default(*index, reason)))?;
        }
        Ok(())
    }
}
