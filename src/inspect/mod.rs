//! Asks Postgres what a statement takes, returns and reads. When in doubt, it is not cached.

mod builtins;
mod dates;
mod declaration;
mod describe;
mod error;
mod facts;
mod functions;
mod inspector;
mod order;
mod planning;
mod reach;
mod runs;
mod source;
mod tables;
mod uses;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio_postgres::types::{Oid, Type};

pub use self::declaration::{Declaration, Inspection, Watch};
pub use self::error::RouteError;
use self::{error::Stop, facts::Facts, inspector::Inspector, reach::Reach};
use crate::changes::{Objects, Versions};
use crate::clock::Moment;
use crate::compare::Picks;
use crate::postgres::{Connector, Failure, Uses, holds_a_date, lexer, pipelined};

/// For the next declaration to be done. Parsing waits for a table's lock for a second at most.
const DEADLINE: Duration = Duration::from_secs(10);
const AT_ONCE: usize = 64;

/// Inspects the declarations on a new connection. `role` stands in for the connection's own.
pub async fn inspect(
    connector: &Connector,
    role: Option<&str>,
    declarations: &[&Declaration],
) -> Result<Vec<Result<Inspection, RouteError>>, Failure> {
    let deadline = || Moment::now() + DEADLINE;
    let begun = (deadline() + connector.deadline()).limit(Inspector::begin(connector, role)).await;
    let (mut inspector, mut done) = (begun.ok_or(Failure::Timeout)??, Vec::new());
    // Those with no role of their own come first.
    let mut by_role = BTreeMap::<Option<&str>, Vec<usize>>::new();
    for (index, declaration) in declarations.iter().enumerate() {
        by_role.entry(declaration.role.as_deref()).or_default().push(index);
    }
    for (role, indexes) in by_role {
        let taken = match role {
            Some(role) => {
                deadline().limit(inspector.take_role(role)).await.ok_or(Failure::Timeout)?.map(Some)
            }
            None => Ok(None),
        };
        let oid = match taken {
            Ok(oid) => oid,
            Err(Stop::Failure(failure)) => return Err(failure),
            Err(Stop::Route(error)) => {
                done.extend(
                    indexes.into_iter().map(|index| (index, Err(RouteError::Role(error.to_string())))),
                );
                continue;
            }
        };
        let all =
            indexes.into_iter().map(async |index| (index, inspector.inspect(declarations[index], oid).await));
        let mut pending = stream::iter(all).buffer_unordered(AT_ONCE);
        while let Some((index, result)) = deadline().limit(pending.next()).await.ok_or(Failure::Timeout)? {
            done.push(match result {
                Ok(inspection) => (index, Ok(inspection)),
                Err(Stop::Route(error)) => (index, Err(error)),
                Err(Stop::Failure(failure)) => return Err(failure),
            });
        }
    }
    done.sort_by_key(|(index, _)| *index);
    let mut inspections: Vec<_> = done.into_iter().map(|(_, result)| result).collect();
    deadline().limit(inspector.finish(connector, &mut inspections)).await.ok_or(Failure::Timeout)??;
    Ok(inspections)
}

impl Inspector {
    async fn inspect(&self, declaration: &Declaration, role: Option<Oid>) -> Result<Inspection, Stop> {
        let (mut inspection, mut reach) = (Inspection::default(), Reach::new(self));
        reach.objects.roles.extend(role);
        let (mut facts, mut queries, mut has_clock_literal) = (Facts::default(), Vec::new(), false);
        if let Some(sql) = &declaration.sql {
            let tree = self.describe(sql, declaration, &mut inspection).await?;
            facts = Facts::of(tree.as_deref());
            (queries, inspection.writes) = (tree.unwrap_or_default(), facts.writes);
            // Postgres has made a date of such a literal by now, so only the text shows it.
            has_clock_literal = (facts.has_date_literal || !facts.is_understood())
                && lexer::code(sql).any(|token| {
                    token.kind == lexer::Kind::String && lexer::names_the_clock(token.contents())
                });
            if declaration.recorded_types.is_none()
                && let Some(block) =
                    self.check_that_it_runs(sql, declaration, &facts, &mut inspection).await?
            {
                reach.follow_block(&block).await?;
            }
            self.check_defaults(declaration, &inspection.parameters).await?;
        }
        reach.follow_statement(facts).await?;
        if let Some(sql) = declaration.sql.as_ref().filter(|_| declaration.recorded_types.is_some()) {
            inspection.ambiguous_names = self.ambiguous_names(sql, &mut reach).await?;
        }
        let unseen = self.apply_declarations(declaration, &mut reach, &mut inspection).await?;
        if declaration.wants_cache && !inspection.writes {
            self.derive(declaration, &queries, unseen, &mut reach, &mut inspection).await?;
        }

        if declaration.recorded_types.is_none() {
            self.describe_answer(&queries, &reach.catalog, &mut inspection).await?;
        }

        let (facts, builtins, count) = (&reach.facts, reach.builtins(), inspection.parameters.len());
        let parses_the_clock =
            facts.parses_text && facts.texts.iter().any(|text| lexer::names_the_clock(text));
        let reasons = [
            (
                !facts.is_understood(),
                "Postgres does not say, in a form that this release knows, what it reads",
            ),
            (facts.reads_the_clock || has_clock_literal || parses_the_clock, "it reads the clock"),
            (facts.samples, "it uses TABLESAMPLE"),
        ];
        inspection.unwatchable = reach.unwatchable(declaration.reads.is_some());
        inspection
            .unwatchable
            .extend(reasons.into_iter().filter(|(is_so, _)| *is_so).map(|(_, reason)| reason.to_owned()));
        let members = reach.catalog.tables.values().flat_map(|table| &table.members);
        inspection.tables = members.map(|member| member.oid).collect();
        // A kept plan would freeze a literal such as 'now', or a function that is called IMMUTABLE and is not.
        if !has_clock_literal && !reach.would_freeze() {
            inspection.planning = planning::of(&queries, &reach.catalog);
        }
        inspection.is_contained = self.is_contained(&reach).await?;
        inspection.sees_claims = declaration.sql.is_some()
            && if declaration.wants_cache { reach.may_read_claims() } else { !inspection.is_contained };
        inspection.is_volatile =
            !facts.is_understood() || reach.catalog.functions.values().any(|it| it.volatility == 'v');
        inspection.has_row_security = reach.catalog.tables.values().any(|table| table.has_row_security);
        inspection.bypassed = reach.bypassed.iter().filter(|_| declaration.sql.is_some()).cloned().collect();
        inspection.leeway = order::leeway(&queries, &reach.catalog, &builtins);
        if matches!(inspection.leeway.picks, Picks::Rows(_)) && declaration.wants_cache {
            let note = "its LIMIT may choose among ties, so a cached answer can be another right one; end ORDER BY with a unique column";
            inspection.notes.push(note.into());
        }
        if inspection.derived.reads.iter().any(|read| read.advice.is_some()) {
            let unnamed = reach.catalog.functions.values().filter(|function| function.full_name.is_none());
            inspection.notes.extend(unnamed.map(|function| {
                format!("{}() narrows nothing until the role has USAGE on its schema", function.name)
            }));
        }
        if reach.takes_an_order {
            inspection.leeway.picks = Picks::Anything;
        }
        inspection.date_fields = self.date_fields(&queries, &builtins).await?;
        inspection.uses = match facts.is_understood() && declaration.sql.is_some() {
            true => uses::parameter_uses(&queries, &builtins, count),
            false => vec![Uses::PASSED; count],
        };
        inspection.date_parameters = (0..count)
            .filter(|&index| facts.parses_text || holds_a_date(&inspection.parameters[index]))
            .collect();
        let may_be_a_setting = |text: &&String| text.contains('.') && !text.contains(' ');
        self.setting_names.borrow_mut().extend(facts.texts.iter().filter(may_be_a_setting).cloned());
        inspection.objects = reach.objects;
        Ok(inspection)
    }

    async fn finish(
        &self,
        connector: &Connector,
        inspections: &mut [Result<Inspection, RouteError>],
    ) -> Result<(), Failure> {
        let mut objects = Objects::default();
        inspections.iter().flatten().for_each(|inspection| objects.extend(&inspection.objects));
        let lists = objects.to_lists();
        let values = [
            (&lists.oids as _, Type::OID_ARRAY),
            (&lists.names as _, Type::TEXT_ARRAY),
            (&lists.members as _, Type::OID_ARRAY),
        ];
        // As the feed will read them, which has the connection's role.
        let sql = format!(
            "select {}, current_user::text, pg_snapshot_xmax(s)::text::bigint - (select count(*) from pg_snapshot_xip(s)) \
             from pg_current_snapshot() as s",
            Versions::SQL
        );
        let row = pipelined(
            &self.session,
            "rollback to connected",
            self.session.query_typed_one(&sql, &values),
            "",
        )
        .await?;
        let versions = Versions::from_array(&row.get::<_, Vec<i64>>(0));
        self.end().await?;
        let settings = self.read_settings(connector).await?;
        for inspection in inspections.iter_mut().flatten() {
            inspection.versions = versions.subset(&inspection.objects);
            (inspection.role, inspection.position) = (row.get(1), row.get(2));
            inspection.settings = settings.clone();
        }
        Ok(())
    }

    /// Outside any transaction of ours, whose own settings would be among them.
    async fn read_settings(&self, connector: &Connector) -> Result<Arc<[String]>, Failure> {
        let (is_preset, names) = (connector.is_preset(), Vec::from_iter(self.setting_names.take()));
        let values = [(&is_preset as _, Type::BOOL), (&names as _, Type::TEXT_ARRAY)];
        let rows = self.session.query_typed(include_str!("../../sql/catalog/settings.sql"), &values).await?;
        let names = rows.iter().map(|row| row.get::<_, String>(0));
        connector.add_preset_names(
            names.filter(|name| !["session_authorization", "role"].contains(&name.as_str())),
        );
        let found = rows.iter().flat_map(|row| [row.get(0), row.get(1)]);
        Ok(connector.startup().iter().cloned().chain(found).collect())
    }
}
