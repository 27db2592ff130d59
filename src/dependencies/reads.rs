//! Puts it together: for each table that is read, what a trigger must log and how an entry is judged.

use std::collections::BTreeSet;

use tokio_postgres::types::Oid;

use super::catalog::{Catalog, Log, Table};
use super::choose::Choices;
use super::explain;
use super::graph::{Arm, Binding, Obstacle, Occurrence, Rule, Source, Value};
use super::tags::TagsSql;
use super::values::{parameter, test_of};
pub use super::walk::occurrences as statement_occurrences;
use crate::changes::mask;
use crate::install::Trigger;

const XMIN: i16 = -2;
const TABLEOID: i16 = -6;

#[derive(Default)]
pub struct Derived {
    pub reads: Vec<Read>,
    /// The FROM items that the expressions for tags refer to, each after a comma.
    pub from_items: String,
    /// Whether those expressions may fail where the statement alone would not.
    pub can_fail: bool,
}

/// Some rows and columns of one table.
pub struct Read {
    pub table: String,
    /// Which rows, in words.
    rows: String,
    /// What would narrow it.
    pub advice: Option<String>,
    pub trigger: Trigger,
    /// Or why its changes are not in the log.
    pub watched: Result<Watched, String>,
}

pub struct Watched {
    /// The table in the log.
    pub id: i32,
    pub mask: i64,
    /// SQL for an array of its tags, which is null when every row matters. Absent if that is always so.
    pub tags: Option<String>,
    /// Whether it would be narrower after `install`.
    pub lacks_a_key: bool,
}

/// A table that is read by code that cannot be looked into.
pub struct Unseen {
    pub table: Oid,
    pub reader: String,
    /// The author's word that only some rows matter: a column, and a parameter's index, name and type.
    pub watches: Vec<(i16, usize, String, Oid)>,
}

/// `ignored` is for the test that shows each rule to be needed.
pub fn derive(
    mut occurrences: Vec<Occurrence>,
    unseen: &[Unseen],
    catalog: &Catalog,
    ignored: Option<Rule>,
) -> Derived {
    occurrences.extend(unseen.iter().map(|unseen| of_unseen(unseen, catalog)));
    let table = |index: usize| &*catalog.tables[&occurrences[index].table];
    let columns: Vec<_> =
        (0..occurrences.len()).map(|index| column_names(table(index), &occurrences[index])).collect();
    let logs: Vec<_> =
        (0..occurrences.len()).map(|index| log_for(table(index), columns[index].as_ref())).collect();
    let seed = |index: usize, column: &str| logs[index].as_ref().ok()?.keys.get(column).copied();

    // The best choice tells `install` what to log. Until it has, the best of what is logged serves.
    let wanted = Choices::new(&occurrences, catalog, ignored, |_, _| true);
    let usable =
        Choices::new(&occurrences, catalog, ignored, |index, column| seed(index, &column.name).is_some());
    let mut sql = TagsSql::new(&usable);
    let mut reads = Vec::<Read>::new();
    for index in 0..occurrences.len() {
        let (table, (rows, advice)) = (table(index), explain::rows(&wanted, index));
        let arms = wanted.chosen[index].iter().flat_map(|choice| &choice.arms);
        let keys: BTreeSet<String> = arms.map(|arm| wanted.column(index, arm.column).name.clone()).collect();
        let tags = sql.tags(index, |column| seed(index, column));
        let watched = logs[index].clone().map(|log| Watched {
            id: log.id,
            mask: mask::of_columns(&log.bits, columns[index].as_ref()),
            tags: tags.clone(),
            lacks_a_key: tags.is_none() && !keys.is_empty(),
        });
        let trigger = Trigger {
            table: table.full_name.clone(),
            keys,
            keys_on_indexes: false,
            columns: columns[index].clone(),
        };
        let read = Read { table: table.name.clone(), rows, advice, trigger, watched };
        let rows_of = |read: &Read| read.watched.as_ref().map(|it| (it.id, it.tags.clone())).ok();
        match reads
            .iter_mut()
            .find(|it| (&it.table, &it.rows, rows_of(it)) == (&read.table, &read.rows, rows_of(&read)))
        {
            Some(same) => same.absorb(read),
            None => reads.push(read),
        }
    }
    Derived { reads, from_items: sql.lateral_items(), can_fail: sql.can_fail }
}

impl Derived {
    /// The tables in the log, each with the SQL for its tags.
    pub fn watched(&self) -> impl Iterator<Item = (&Read, &Watched)> {
        self.reads.iter().filter_map(|read| Some((read, read.watched.as_ref().ok()?)))
    }

    /// The name behind the id of each of those.
    pub fn names(&self) -> impl Iterator<Item = (i32, String)> {
        self.watched().map(|(read, watched)| (watched.id, read.table.clone()))
    }

    /// A column for each expression for tags, after a comma.
    pub fn tag_columns(&self) -> String {
        self.watched()
            .filter_map(|(_, watched)| watched.tags.as_ref())
            .map(|tags| format!(",\n{tags}"))
            .collect()
    }

    /// A statement that gives only the tags, if there are any.
    pub fn sql_for_tags(&self) -> Option<String> {
        let columns = self.tag_columns();
        Some(format!("select {} from (select) as larder_json{}", columns.strip_prefix(',')?, self.from_items))
    }
}

impl Read {
    fn absorb(&mut self, other: Self) {
        self.trigger.widen(other.trigger);
        if let (Ok(own), Ok(other)) = (&mut self.watched, other.watched) {
            own.mask |= other.mask;
        }
    }

    /// Such as `track: rows where album_id = :id; columns name, unit_price`.
    pub fn describe(&self) -> String {
        let Trigger { keys, columns, .. } = &self.trigger;
        let columns =
            match columns.as_ref().map(|all| all.difference(keys).map(String::as_str).collect::<Vec<_>>()) {
                None => "; all columns".into(),
                Some(others) if others.is_empty() => String::new(),
                Some(others) => {
                    format!("; column{} {}", if others.len() == 1 { "" } else { "s" }, others.join(", "))
                }
            };
        let lacks_a_key = self.watched.as_ref().is_ok_and(|watched| watched.lacks_a_key);
        let for_now = if lacks_a_key { "; any row for now: run `larder install`" } else { "" };
        format!("{}: {}{columns}{for_now}", self.table, self.rows)
    }
}

fn of_unseen(Unseen { table, reader, watches }: &Unseen, catalog: &Catalog) -> Occurrence {
    let mut binding = Binding::default();
    for (number, index, name, kind) in watches {
        let Some(column) = catalog.tables[table].column(*number).filter(|it| it.made_from.is_none()) else {
            binding.obstacles.push(Obstacle(Rule::Types, "a watched column".into()));
            continue;
        };
        let (value, element) =
            (parameter(*index, name, *kind), catalog.types.get(kind).map_or(0, |it| it.element));
        let family = catalog.family(if element == 0 { *kind } else { element });
        if family.is_none() || family != catalog.family(column.kind) {
            binding.obstacles.push(Obstacle(Rule::Types, column.name.clone()));
        } else if catalog.loose_collations.contains(&column.collation) {
            binding.obstacles.push(Obstacle(Rule::Collation, column.name.clone()));
        }
        // A null usually means "no filter".
        binding.unless.push(test_of(&value, "is null"));
        let source =
            if element == 0 { Source::One(value) } else { Source::Many(Value { kind: element, ..value }) };
        binding.arms.push(Arm { column: *number, source, operator: String::new() });
    }
    let bindings = Vec::from_iter((!watches.is_empty()).then_some(binding));
    Occurrence { columns: [XMIN].into(), bindings, reader: Some(reader.clone()), ..Occurrence::new(*table) }
}

/// `None` if every update matters, whatever it changes.
fn column_names(table: &Table, occurrence: &Occurrence) -> Option<BTreeSet<String>> {
    let numbers = &occurrence.columns;
    let used = table.columns.iter().filter(|it| numbers.contains(&it.number) || numbers.contains(&0));
    let stored = used.flat_map(|it| it.made_from.clone().unwrap_or(vec![it.number]));
    let names = stored.filter_map(|number| Some(table.column(number)?.name.clone()));
    numbers.iter().all(|&number| number >= 0 || number == TABLEOID).then(|| names.collect())
}

fn log_for<'a>(table: &'a Table, columns: Option<&BTreeSet<String>>) -> Result<&'a Log, String> {
    let skipped =
        |log: &'a Log| log.skipped.iter().find(|&name| columns.is_none_or(|columns| columns.contains(name)));
    table.logs.iter().find(|log| skipped(log).is_none()).ok_or_else(|| {
        match table.logs.first().and_then(skipped) {
            Some(column) => format!("the trigger on {} skips the column {column}", table.name),
            None if table.trigger_states.contains(&'D') => {
                format!("the triggers on {} are disabled", table.name)
            }
            None if table.trigger_states.iter().any(|&state| state != 'A') => {
                format!("the triggers on {} no longer fire ALWAYS, as after ENABLE TRIGGER ALL", table.name)
            }
            None if let Some(extension) = &table.extension => {
                format!("{}, which belongs to the extension {extension}, has no working trigger", table.name)
            }
            None => format!("{} has no working trigger", table.name),
        }
    })
}
