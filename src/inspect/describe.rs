//! What a statement takes and returns.

use tokio_postgres::types::Type;

use super::declaration::{Declaration, Inspection};
use super::error::{RouteError, Stop};
use super::facts::Facts;
use super::inspector::Inspector;
use super::uses;
use crate::dependencies::tree::Node;
use crate::postgres::{Text, base_type, lexer};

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
        let parsed = self.parse(sql, &given.unwrap_or_default()).await;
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

    pub(super) async fn check_defaults(&self, declaration: &Declaration, types: &[Type]) -> Result<(), Stop> {
        for (index, default) in &declaration.defaults {
            let parsed =
                self.ask("select $1 is null", &[(&Text(Some(default.clone())), types[*index].clone())]).await;
            parsed.map_err(|stop| stop.blame(|reason| RouteError::Default(*index, reason)))?;
        }
        Ok(())
    }
}
