//! Joins what was found to what the author has declared, and derives the rows and columns that matter.

use std::collections::BTreeMap;

use tokio_postgres::types::{Oid, Type};

use super::declaration::{Declaration, Inspection, Watch};
use super::error::{RouteError, Stop, unless_refused};
use super::facts::Facts;
use super::inspector::Inspector;
use super::reach::{Reach, Reader, Via};
use crate::dependencies::tree::Node;
use crate::dependencies::{Unseen, derive, statement_occurrences};
use crate::postgres::base_type;

/// xmax, cmin and cmax.
const UNLOGGED_COLUMNS: [i16; 3] = [-3, -4, -5];

impl Inspector {
    /// Adds `@reads` to the reach, and returns all that is read out of sight, with the watches that count.
    pub(super) async fn apply_declarations(
        &self,
        declaration: &Declaration,
        reach: &mut Reach<'_>,
        inspection: &mut Inspection,
    ) -> Result<Vec<Unseen>, Stop> {
        let is_needed = declaration.sql.is_none() || !reach.doubts.is_empty() || !reach.facts.is_understood();
        let (mut times_declared, mut adds_a_table) = (BTreeMap::<Oid, usize>::new(), false);
        for (index, name) in declaration.reads.iter().flatten().enumerate() {
            let parsed = self.parse(&format!("select * from {name}"), &[]).await;
            let mut facts = Facts::of(
                parsed.map_err(|stop| stop.blame(|reason| RouteError::Reads(index, reason)))?.1.as_deref(),
            );
            // It does not say which function reads it, or as whom.
            if reach.catalog.functions.values().any(|function| function.definer.is_some()) {
                facts.direct.clear();
            }
            facts.relations.iter().for_each(|&relation| *times_declared.entry(relation).or_default() += 1);
            if is_needed || !facts.relations.is_subset(&reach.facts.relations) {
                let name =
                    if declaration.sql.is_some() { "`@reads` says that a function" } else { "the loader" }
                        .into();
                reach
                    .follow(
                        facts,
                        Via { reader: Some(Reader { name, takes_watches: true }), ..Via::default() },
                    )
                    .await?;
                adds_a_table = true;
            }
        }
        if declaration.reads.is_some() && !is_needed && !adds_a_table {
            inspection.notes.push("@reads is not needed, and can go".into());
        }

        let unseen = reach.unseen.iter().map(|(&table, reader)| Unseen {
            table,
            reader: reader.name.clone(),
            watches: Vec::new(),
        });
        let mut unseen: Vec<Unseen> = unseen.collect();
        for (index, watch @ Watch { table, parameter, .. }) in declaration.watches.iter().enumerate() {
            let resolved = self.resolve(watch).await;
            let (relation, column, kind) =
                resolved.map_err(|stop| stop.blame(|reason| RouteError::Watch(index, reason)))?;
            if reach.facts.is_understood() && !reach.facts.relations.contains(&relation) {
                let reason = format!("the statement does not read {table}; if a function does, add `@reads`");
                return Err(Stop::Route(RouteError::Watch(index, reason)));
            }
            // A loader's parameters take their columns' types.
            inspection.parameters.extend(declaration.sql.is_none().then(|| base_type(&kind).clone()));
            let given = inspection.parameters[*parameter].oid();
            reach.follow_statement(Facts { types: [kind.oid(), given].into(), ..Facts::default() }).await?;
            let is_trusted = reach.unseen.get(&relation).is_some_and(|reader| reader.takes_watches)
                && !reach.seen.contains(&relation)
                && times_declared.get(&relation).is_none_or(|&times| times == 1);
            match unseen.iter_mut().find(|it| it.table == relation) {
                Some(read) if is_trusted => {
                    read.watches.push((column, *parameter, declaration.parameters[*parameter].clone(), given))
                }
                _ => inspection.notes.push(format!("the @watch on {table} is not used, and can go")),
            }
        }
        inspection.notes.dedup();
        Ok(unseen)
    }

    async fn resolve(&self, Watch { table, column, .. }: &Watch) -> Result<(Oid, i16, Type), Stop> {
        let (statement, _) = self.parse(&format!("select {column} from {table}"), &[]).await?;
        let found = &statement.columns()[0];
        Ok((
            found.table_oid().unwrap_or_default(),
            found.column_id().unwrap_or_default(),
            found.type_().clone(),
        ))
    }

    pub(super) async fn derive(
        &self,
        declaration: &Declaration,
        queries: &[Node],
        mut unseen: Vec<Unseen>,
        reach: &mut Reach<'_>,
        inspection: &mut Inspection,
    ) -> Result<(), Stop> {
        let catalog = &reach.catalog;
        let walked = match queries {
            [query] if reach.facts.is_understood() => statement_occurrences(
                query,
                catalog,
                &declaration.parameters,
                declaration.recorded_types.is_some(),
            ),
            _ => None,
        };
        if let Some(occurrences) = walked.or(queries.is_empty().then(Vec::new)) {
            if occurrences.iter().any(|it| UNLOGGED_COLUMNS.iter().any(|column| it.columns.contains(column)))
            {
                reach.unsettled.push("it reads xmax, cmin or cmax, which a lock changes".into());
            }
            inspection.derived = derive(occurrences, &unseen, catalog, declaration.ignored_rule);
            if declaration.sql.is_none() {
                inspection.derived.reads.iter_mut().for_each(|read| read.trigger.keys_on_indexes = true);
                return Ok(());
            }
            let Some(sql) = inspection.derived.sql_for_tags() else { return Ok(()) };
            if unless_refused(self.parse(&sql, &inspection.parameters).await)?.is_some() {
                return Ok(());
            }
        }
        let reader = "a statement that cannot be narrowed";
        unseen.extend(reach.seen.iter().map(|&table| Unseen {
            table,
            reader: reader.into(),
            watches: Vec::new(),
        }));
        unseen.iter_mut().for_each(|read| read.watches.clear());
        inspection.derived = derive(Vec::new(), &unseen, catalog, None);
        Ok(())
    }

    /// Whether it runs no code that could leave anything in the session.
    pub(super) async fn is_contained(
        &self,
        Reach { facts, catalog, objects, .. }: &Reach<'_>,
    ) -> Result<bool, Stop> {
        // Another trigger, or a cascade to a table that has one, can do anything.
        if !facts.is_understood()
            || facts.fills_an_identity
            || facts.writes && catalog.tables.values().any(|table| table.runs_code)
            || !catalog.functions.values().all(|function| function.is_contained)
        {
            return Ok(false);
        }
        let values = [
            (&Vec::from_iter(objects.oids.union(&objects.members)) as _, Type::OID_ARRAY),
            (&facts.writes as _, Type::BOOL),
        ];
        let rows = self.ask(include_str!("../../sql/catalog/expressions.sql"), &values).await?;
        let Some(called) = rows.iter().map(|row| row.get(0)).collect::<Option<Vec<Oid>>>() else {
            return Ok(false);
        };
        Ok(self.functions(called.into_iter()).await?.iter().all(|(_, function)| function.is_contained))
    }
}
