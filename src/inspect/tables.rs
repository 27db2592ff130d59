//! Finds the tables under a statement, their triggers, and which of the author's watches hold.

use std::collections::{BTreeMap, BTreeSet};

use tokio_postgres::Row;
use tokio_postgres::types::{Kind, Oid, Type};

use super::facts::Facts;
use super::functions::IS_CONTAINED;
use super::order::UniqueKey;
use super::{Declaration, Inspection, Inspector, RouteError, Stop, Watch};
use crate::install::Trigger;
use crate::postgres::{FIRST_USER_OID, base_type};

/// The column's name must fit in the names of its trigger and function, beside the table's OID.
const LONGEST_COLUMN: usize = 45;

/// The relation $1 and its descendants, each with the Larder triggers that fire for every write.
const FAMILY: &str = r"with recursive family (oid) as (
       select $1 union select inhrelid from pg_inherits join family on inhparent = family.oid)
     select c.oid, c.oid::regclass::text as name, format('%I.%I', n.nspname, c.relname) as full_name,
       c.relkind::text as kind, coalesce(t.loggers, '{}') as loggers, coalesce(t.seeds, '{}') as seeds,
       exists (select from pg_trigger o join pg_proc p on p.oid = o.tgfoid
         where o.tgrelid = c.oid and p.pronamespace is distinct from to_regnamespace('larder')
           and p.proname !~ '^RI_FKey_(check|noaction|restrict)') as runs_code
     from pg_class c join pg_namespace n on n.oid = c.relnamespace, lateral (
       select array_agg(regexp_replace(p.proname::text, '^note_[0-9]+_', 'log_')) as loggers,
         array_agg(substring(encode(t.tgargs, 'escape') from '^[0-9]{1,18}')::bigint) as seeds
       from pg_trigger t join pg_proc p on p.oid = t.tgfoid join pg_namespace s on s.oid = p.pronamespace
       where t.tgrelid = c.oid and s.nspname = 'larder' and t.tgenabled = 'A'
         and p.proname ~ '^note_' and p.prosrc like '%larder.larder_changes%'
         and t.tgtype = 29 and t.tgqual is null and t.tgattr = '') t
     where c.oid = any(array(select oid from family)) order by c.oid <> $1";

const COLUMN: &str = "select attname::text, attgenerated = 'v', \
       case when attcollation <> 0 then ' collate ' || attcollation::regcollation::text else '' end, \
       format_type($3, -1) \
     from pg_attribute where attrelid = $1 and attnum = $2";

/// A table that a statement reads.
pub struct TableUse {
    pub name: String,
    full_name: String,
    /// It and its partitions or children, as far as they hold rows.
    pub members: Vec<Oid>,
    /// Empty when every row matters.
    pub watches: Vec<WatchedColumn>,
    /// Whether every member has the triggers that this use needs.
    pub is_logged: bool,
}

pub struct WatchedColumn {
    pub column: String,
    pub parameter: usize,
    /// For each seed of its triggers, SQL for an array of the tags of the parameter's values.
    pub tags: Vec<String>,
}

impl TableUse {
    pub fn triggers(&self) -> Vec<Trigger> {
        let table = || self.full_name.clone();
        if self.watches.is_empty() {
            return vec![Trigger::Table(table())];
        }
        self.watches
            .iter()
            .map(|watch| Trigger::Column { table: table(), column: watch.column.clone() })
            .collect()
    }
}

/// A watch whose names were found.
struct Resolved {
    table: Oid,
    column: String,
    parameter: usize,
    /// The cast that gives a value the column's type and collation, or why the watch cannot be used.
    cast: Result<String, String>,
    is_array: bool,
}

impl Inspector {
    pub(super) async fn judge_tables(
        &mut self,
        facts: &Facts,
        declaration: &Declaration,
        inspection: &mut Inspection,
    ) -> Result<(), Stop> {
        let mut times_read = BTreeMap::<Oid, usize>::new();
        facts.relations.iter().for_each(|&relation| *times_read.entry(relation).or_default() += 1);

        let mut watches = Vec::new();
        for (index, watch) in declaration.watches.iter().enumerate() {
            let resolved = self.resolve(watch, declaration.sql.is_none(), inspection).await;
            let resolved = resolved.map_err(|stop| stop.blame(|reason| RouteError::Watch(index, reason)))?;
            if facts.is_understood() && !times_read.contains_key(&resolved.table) {
                let reason =
                    format!("the statement does not read {}; if a function does, add `@reads`", watch.table);
                return Err(Stop::Route(RouteError::Watch(index, reason)));
            }
            watches.push(resolved);
        }

        for (relation, times) in times_read {
            let family = self.ask(FAMILY, &[(&relation, Type::OID)]).await?;
            let Some(root) = family.first() else { continue };
            inspection.objects.extend(family.iter().map(|member| member.get::<_, Oid>("oid")));
            // Another trigger, or a cascade to a table that has one, can do anything.
            inspection.is_contained &= !(facts.writes && family.iter().any(|member| member.get("runs_code")));
            let name: String = root.get("name");
            let mut watched: Vec<&Resolved> =
                watches.iter().filter(|watch| watch.table == relation).collect();
            let is_view = root.get::<_, &str>("kind") == "v";
            let objection = if is_view {
                Some("it is a view; watch the table under it".to_owned())
            } else if times > 1 {
                Some(format!("it is read {times} times, and the watch may hold for only one"))
            } else {
                watched.iter().find_map(|watch| watch.cast.clone().err())
            };
            if let Some(objection) = objection.filter(|_| !watched.is_empty()) {
                inspection.notes.push(format!("the @watch on {name} is ignored: {objection}"));
                watched.clear();
            }
            match family.iter().find_map(why_unwatchable) {
                Some(reason) => inspection.unwatchable.push(reason),
                None if is_view => {}
                None => inspection.tables.push(table_use(name, &family, &watched)),
            }
        }
        Ok(())
    }

    /// Whether the constraints, indexes and generated columns of these tables and domains call only
    /// functions that leave nothing in the session. Even a read can run them, while it is planned.
    pub(super) async fn has_contained_expressions(
        &mut self,
        objects: &[Oid],
        writes: bool,
    ) -> Result<bool, Stop> {
        let sql = format!(
            "with recursive types (oid) as (select unnest($1) union select part from types, lateral ( \
                 select unnest(array[typelem, typbasetype, typrelid]) from pg_type t where t.oid = types.oid \
                 union all select atttypid from pg_attribute where attrelid = types.oid and $2) parts (part) \
               where part >= 16384), \
             trees (tree) as ( \
               select conbin::text from pg_constraint where conrelid = any($1) or contypid in (table types) \
               union all select stxexprs::text from pg_statistic_ext where stxrelid = any($1) \
               union all select unnest(array[indexprs::text, indpred::text]) from pg_index where indrelid = any($1) \
               union all select partexprs::text from pg_partitioned_table \
                 where partrelid in (select pg_partition_ancestors(unnest($1))) \
               union all select adbin::text from pg_attrdef join pg_attribute on (attrelid, attnum) = (adrelid, adnum) \
                 where adrelid = any($1) and attgenerated <> '') \
             select from trees where tree like '%{{COERCETODOMAIN %' or exists ( \
               select from regexp_matches(tree, 'funcid ([0-9]+)', 'g') as called join pg_proc p on p.oid = called[1]::oid \
               where not {IS_CONTAINED})"
        );
        Ok(self.ask(&sql, &[(&objects, Type::OID_ARRAY), (&writes, Type::BOOL)]).await?.is_empty())
    }

    pub(super) async fn unique_keys(&mut self, tables: &[Oid]) -> Result<Vec<UniqueKey>, Stop> {
        const KEYS: &str = "select indrelid, (indkey::int2[])[0:indnkeyatts - 1] from pg_index \
             where indrelid = any($1) and indisunique and indisvalid and indpred is null";
        let rows = self.ask(KEYS, &[(&tables, Type::OID_ARRAY)]).await?;
        Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    /// `defines_parameter` is for a loader, whose parameters take their columns' types.
    async fn resolve(
        &mut self,
        watch: &Watch,
        defines_parameter: bool,
        inspection: &mut Inspection,
    ) -> Result<Resolved, Stop> {
        let Watch { table, column, parameter } = watch;
        let (statement, _) = self.parse(&format!("select {column} from {table}"), &[]).await?;
        let found = &statement.columns()[0];
        let (relation, number) =
            (found.table_oid().unwrap_or_default(), found.column_id().unwrap_or_default());
        let kind = base_type(found.type_());
        if defines_parameter {
            inspection.parameters.push(kind.clone());
        }
        let values = [(&relation as _, Type::OID), (&number as _, Type::INT2), (&kind.oid() as _, Type::OID)];
        let rows = self.ask(COLUMN, &values).await?;
        let Some(facts) = rows.first().filter(|_| number > 0) else {
            let cast = Err(format!("{column} is not an ordinary column"));
            return Ok(Resolved {
                table: relation,
                column: column.clone(),
                parameter: *parameter,
                cast,
                is_array: false,
            });
        };
        let (name, is_virtual, collation, type_name): (String, bool, &str, &str) =
            (facts.get(0), facts.get(1), facts.get(2), facts.get(3));

        let given = base_type(&inspection.parameters[*parameter]);
        let (given, is_array) = match given.kind() {
            Kind::Array(element) => (base_type(element), true),
            _ => (given, false),
        };
        let both_in = |family: &[Type]| family.contains(kind) && family.contains(given);
        let has_hash =
            self.ask(&format!("select hash_array_extended(array[null::{type_name}], 0)"), &[]).await;
        let cast = match has_hash {
            Err(Stop::Failure(failure)) => return Err(Stop::Failure(failure)),
            Err(_) => Err(format!("Postgres cannot hash the type {type_name}")),
            _ if is_virtual || name.len() > LONGEST_COLUMN || matches!(kind.kind(), Kind::Array(_)) => {
                Err(format!("{name} is an array, is virtual, or has too long a name"))
            }
            // Integers of all sizes hash alike, and a cast could overflow.
            _ if both_in(&[Type::INT2, Type::INT4, Type::INT8]) => Ok(String::new()),
            _ if kind == given || both_in(&[Type::TEXT, Type::VARCHAR]) => {
                Ok(format!("::{type_name}{collation}"))
            }
            _ => Err(format!("{name} is {type_name} and the parameter is {given}")),
        };
        Ok(Resolved { table: relation, column: name, parameter: *parameter, cast, is_array })
    }
}

fn why_unwatchable(member: &Row) -> Option<String> {
    let what = match member.get("kind") {
        "m" => "a materialized view",
        "f" => "a foreign table",
        "S" => "a sequence",
        "v" => return None,
        _ if member.get::<_, Oid>("oid") < FIRST_USER_OID => "a system catalog",
        "r" | "p" => return None,
        _ => "a kind of relation that this release does not know",
    };
    Some(format!("{} is {what}", member.get::<_, &str>("name")))
}

fn table_use(name: String, family: &[Row], watched: &[&Resolved]) -> TableUse {
    let members: Vec<&Row> = family.iter().filter(|member| member.get::<_, &str>("kind") == "r").collect();
    let mut is_logged = members.iter().all(|member| !member.get::<_, Vec<&str>>("loggers").is_empty());
    let mut watches = Vec::new();
    for Resolved { column, parameter, cast, is_array, .. } in watched {
        let seed_of = |member: &&Row| {
            let index = member
                .get::<_, Vec<&str>>("loggers")
                .iter()
                .position(|logger| *logger == format!("log_{column}"));
            member.get::<_, Vec<Option<i64>>>("seeds")[index?]
        };
        let seeds: Option<BTreeSet<i64>> = members.iter().map(seed_of).collect();
        is_logged &= seeds.is_some();
        let (cast, given) =
            (cast.as_ref().expect("a table with a refused watch has none"), format!("${}", parameter + 1));
        let tags = |seed: i64| {
            let tag = |value: &str| format!("pg_catalog.hash_array_extended(array[{value}{cast}], {seed})");
            let tags = match is_array {
                true => {
                    format!("array(select {} from pg_catalog.unnest({given}) as larder_values (v))", tag("v"))
                }
                false => format!("array[{}]", tag(&given)),
            };
            // A null parameter usually means "no filter", so it gives a null tag: every row.
            format!("case when {given} is null then array[null::bigint] else {tags} end")
        };
        watches.push(WatchedColumn {
            column: column.clone(),
            parameter: *parameter,
            tags: seeds.into_iter().flatten().map(tags).collect(),
        });
    }
    let members = members.iter().map(|member| member.get("oid")).collect();
    TableUse { name, full_name: family[0].get("full_name"), members, watches, is_logged }
}
