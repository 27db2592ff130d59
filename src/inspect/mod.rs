//! Asks Postgres what a statement takes, returns and reads. When in doubt, it is not cached.

mod dates;
mod facts;
mod functions;
mod order;
mod runs;
mod tables;
mod tree;
mod uses;

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use postgres_protocol::escape::escape_identifier;
use tokio::sync::mpsc;
use tokio_postgres::error::{DbError, SqlState};
use tokio_postgres::types::{Oid, ToSql, Type};
use tokio_postgres::{Row, Statement};

use self::facts::Facts;
pub use self::tables::TableUse;
use self::tree::Node;
use crate::changes::Versions;
use crate::clock::Moment;
use crate::compare::{Leeway, Picks};
use crate::postgres::lexer::{self};
use crate::postgres::{
    Connector, Failure, Session, Text, Uses, base_type, holds_a_date, pipelined, release_all,
};

/// For each declaration. Parsing waits for a table's lock for a second at most.
const DEADLINE: Duration = Duration::from_secs(5);

/// One snapshot for every look at the catalog. Parsing sees the latest catalog instead, so DDL
/// in between leaves old versions in the inspection, and the feed's next poll rejects it.
const BEGIN: &str = "begin isolation level repeatable read, read only; deallocate all; \
     set local lock_timeout = '1s'; set local jit = off; set local plan_cache_mode = force_generic_plan; \
     select pg_current_snapshot(); savepoint step";
const SHOW_TREES: &str = "set local client_min_messages = log; set local debug_pretty_print = off; \
     set local debug_print_rewritten = on";
/// Also lets go of the locks that parsing took.
const UNDO: &str = "rollback to step";

/// A statement, and what its author says about it.
#[derive(Default)]
pub struct Declaration {
    /// Absent for a hand-written loader, which has only `reads` and `watches`.
    pub sql: Option<String>,
    /// The statement as it is sent if it returns columns.
    pub wrapped: Option<String>,
    /// How many parameters its text has.
    pub parameter_count: usize,
    /// The parameter that is jsonb whatever Postgres would infer.
    pub json_parameter: Option<usize>,
    /// The parameters that have a default, which must be of their type.
    pub defaults: Vec<(usize, String)>,
    /// The tables that its functions or its loader read, if the author has said.
    pub reads: Option<Vec<String>>,
    pub watches: Vec<Watch>,
}

/// Only the rows of `table` whose `column` equals a parameter matter. Names are as SQL writes them.
#[derive(Clone, Debug, PartialEq)]
pub struct Watch {
    pub table: String,
    pub column: String,
    pub parameter: usize,
}

#[derive(Default)]
pub struct Inspection {
    pub parameters: Vec<Type>,
    /// One for each parameter.
    pub uses: Vec<Uses>,
    pub columns: Vec<(String, Type)>,
    /// Whether it inserts, updates, deletes or locks rows, other than through a function.
    pub writes: bool,
    /// Whether it runs no code that could leave anything in the session.
    pub is_contained: bool,
    /// Whether it commits by itself, or is of a kind that Postgres refuses after BEGIN.
    pub needs_no_transaction: bool,
    pub leeway: Leeway,
    /// Whether a prepared statement would freeze a value: a literal such as `'now'`, or the result of
    /// a function that is called IMMUTABLE and is not.
    pub would_freeze: bool,
    /// The parameters that may be read as a date, and so could be `today`.
    pub date_parameters: Vec<usize>,
    /// The names of JSON fields that it reads as dates.
    pub date_fields: Vec<String>,
    pub tables: Vec<TableUse>,
    /// Why the answer can change with no write to `tables`.
    pub unwatchable: Vec<String>,
    /// Which watches were ignored, and why.
    pub notes: Vec<String>,
    pub versions: Versions,
    /// What a connection starts with, beyond the settings of the server, the database and the role.
    pub settings: Arc<[String]>,
    objects: BTreeSet<Oid>,
}

/// What is wrong with a declaration.
#[derive(Debug)]
pub enum RouteError {
    Sql(Box<DbError>),
    /// Every request would fail. The reason, and any advice.
    CannotRun(String, Option<String>),
    /// This parameter is the whole body, and it stands where a single value of this type is needed.
    NotJson(usize, Type),
    /// The index of the parameter, and the reason.
    Default(usize, String),
    /// The index in `reads`, and the reason.
    Reads(usize, String),
    /// The index in `watches`, and the reason.
    Watch(usize, String),
}

impl std::fmt::Display for RouteError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Sql(error) => formatter.write_str(error.message()),
            Self::NotJson(_, kind) => write!(
                formatter,
                "`:body` is the whole JSON body, and it stands for a value of type {}",
                kind.name()
            ),
            Self::CannotRun(reason, _)
            | Self::Default(_, reason)
            | Self::Reads(_, reason)
            | Self::Watch(_, reason) => formatter.write_str(reason),
        }
    }
}

/// A route error is about one declaration. A failure, which may pass, is about the database.
enum Stop {
    Route(RouteError),
    Failure(Failure),
}

impl From<tokio_postgres::Error> for Stop {
    fn from(error: tokio_postgres::Error) -> Self {
        match Failure::from(error) {
            Failure::Rejected(error) => Self::Route(RouteError::Sql(Box::new((*error).clone()))),
            failure => Self::Failure(failure),
        }
    }
}

impl Stop {
    /// Blames a line of the author's for an error that Postgres gave.
    fn blame(self, blamed: impl FnOnce(String) -> RouteError) -> Self {
        match self {
            Self::Route(RouteError::Sql(error)) if *error.code() != SqlState::LOCK_NOT_AVAILABLE => {
                Self::Route(blamed(error.message().to_owned()))
            }
            other => other,
        }
    }
}

impl RouteError {
    /// Whether it is only that a table was locked, as during a migration.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::Sql(error) if *error.code() == SqlState::LOCK_NOT_AVAILABLE)
    }
}

/// Inspects the declarations on a new connection, as `role` if one is given.
pub async fn inspect(
    connector: &Connector,
    role: Option<&str>,
    declarations: &[&Declaration],
) -> Result<Vec<Result<Inspection, RouteError>>, Failure> {
    let (sender, notices) = mpsc::channel(64);
    let session = connector.session(Some(sender)).await?;
    let mut inspector = Inspector {
        session,
        notices,
        understands_trees: true,
        wraps_writes: connector.is_preset(),
        answers: HashMap::new(),
        setting_names: BTreeSet::from_iter(connector.preset_names()),
    };
    let deadline = || Moment::now() + DEADLINE;
    deadline().limit(inspector.begin(role)).await.ok_or(Failure::Timeout)??;

    let mut inspections = Vec::new();
    for declaration in declarations {
        inspections.push(
            match deadline().limit(inspector.inspect(declaration)).await.ok_or(Failure::Timeout)? {
                Ok(inspection) => Ok(inspection),
                Err(Stop::Route(error)) => Err(error),
                Err(Stop::Failure(failure)) => return Err(failure),
            },
        );
    }
    deadline().limit(inspector.finish(connector, &mut inspections)).await.ok_or(Failure::Timeout)??;
    Ok(inspections)
}

struct Inspector {
    session: Session,
    notices: mpsc::Receiver<DbError>,
    understands_trees: bool,
    /// Whether every write runs between BEGIN and COMMIT.
    wraps_writes: bool,
    /// What may be the names of settings that the declarations read.
    setting_names: BTreeSet<String>,
    /// Routes ask about the same few tables and functions again and again.
    answers: HashMap<String, Rc<Vec<Row>>>,
}

impl Inspector {
    async fn begin(&mut self, role: Option<&str>) -> Result<(), Failure> {
        let set_role = role.map(|role| format!("set local role {}; savepoint step", escape_identifier(role)));
        self.session.batch_execute(&format!("{BEGIN}; {}", set_role.unwrap_or_default())).await?;
        // The tree is a debugging format, so it is first tried on a statement whose answer is known.
        let known = self.parse(Facts::SAMPLE, &[]).await;
        self.understands_trees = known.is_ok_and(|(_, tree)| Facts::of(tree.as_deref()).is_of_sample());
        Ok(())
    }

    async fn finish(
        &self,
        connector: &Connector,
        inspections: &mut [Result<Inspection, RouteError>],
    ) -> Result<(), Failure> {
        let objects: BTreeSet<Oid> =
            inspections.iter().flatten().flat_map(|inspection| inspection.objects.clone()).collect();
        let objects = Vec::from_iter(objects);
        let select = format!("select {}", Versions::SQL);
        let row = self.session.query_typed_one(&select, &[(&objects, Type::OID_ARRAY)]).await?;
        let versions = Versions::from_array(&row.get::<_, Vec<i64>>(0));
        // Behind a pooler, the driver's own named statements would stay for the next client. So would
        // what an IMMUTABLE function left while a statement was planned.
        self.session.batch_execute(&format!("deallocate all; {}; rollback", release_all())).await?;
        let settings = self.read_settings(connector).await?;
        for inspection in inspections.iter_mut().flatten() {
            inspection.versions = versions.subset(inspection.objects.iter().copied());
            inspection.settings = settings.clone();
        }
        Ok(())
    }

    /// Outside any transaction of ours, whose own settings would be among them.
    async fn read_settings(&self, connector: &Connector) -> Result<Arc<[String]>, Failure> {
        let (is_preset, names) = (connector.is_preset(), Vec::from_iter(&self.setting_names));
        let values = [(&is_preset as _, Type::BOOL), (&names as _, Type::TEXT_ARRAY)];
        let rows = self.session.query_typed(include_str!("../../sql/larder/settings.sql"), &values).await?;
        let names = rows.iter().map(|row| row.get::<_, String>(0));
        connector.add_preset_names(
            names.filter(|name| !["session_authorization", "role"].contains(&name.as_str())),
        );
        let found = rows.iter().flat_map(|row| [row.get(0), row.get(1)]);
        Ok(connector.startup().iter().cloned().chain(found).collect())
    }

    async fn inspect(&mut self, declaration: &Declaration) -> Result<Inspection, Stop> {
        let mut inspection = Inspection { is_contained: true, ..Inspection::default() };
        let (mut facts, mut queries, mut has_clock_literal) = (Facts::default(), Vec::new(), false);
        if let Some(sql) = &declaration.sql {
            let tree = self.describe(sql, declaration, &mut inspection).await?;
            facts.add(tree.as_deref());
            queries = tree.unwrap_or_default();
            inspection.writes = facts.writes;
            // Postgres has made a date of such a literal by now, so only the text shows it.
            has_clock_literal = (facts.has_date_literal || !facts.is_understood())
                && lexer::code(sql).any(|token| {
                    token.kind == lexer::Kind::String && lexer::names_the_clock(token.contents())
                });
            self.check_that_it_runs(sql, declaration, &facts, &mut inspection).await?;
        }
        for (index, default) in &declaration.defaults {
            let value = (&Text(Some(default.clone())) as _, inspection.parameters[*index].clone());
            let parsed = self.ask("select $1 is null", &[value]).await;
            parsed.map_err(|stop| stop.blame(|reason| RouteError::Default(*index, reason)))?;
        }
        for (index, name) in declaration.reads.iter().flatten().enumerate() {
            let parsed = self.parse(&format!("select * from {name}"), &[]).await;
            facts.add(
                parsed.map_err(|stop| stop.blame(|reason| RouteError::Reads(index, reason)))?.1.as_deref(),
            );
        }

        self.add_types(&mut facts, &mut inspection).await?;
        let builtins = self.judge_functions(&mut facts, declaration, &mut inspection).await?;
        self.add_types(&mut facts, &mut inspection).await?;
        inspection.would_freeze |= has_clock_literal;
        let parses_the_clock =
            facts.parses_text && facts.texts.iter().any(|text| lexer::names_the_clock(text));
        for (is_so, reason) in [
            (
                !facts.is_understood(),
                "Postgres does not say, in a form that this release knows, what it reads",
            ),
            (facts.reads_the_clock || has_clock_literal || parses_the_clock, "it reads the clock"),
            (facts.samples, "it uses TABLESAMPLE"),
            (declaration.sql.is_none() && facts.relations.is_empty(), "its loader names no table"),
        ] {
            inspection.unwatchable.extend(is_so.then(|| reason.to_owned()));
        }
        self.judge_tables(&facts, declaration, &mut inspection).await?;

        let (objects, count) = (
            Vec::from_iter(inspection.objects.iter().copied().filter(|&object| object != 0)),
            inspection.parameters.len(),
        );
        inspection.is_contained = inspection.is_contained
            && facts.is_understood()
            && !facts.fills_an_identity
            && self.has_contained_expressions(&objects, facts.writes).await?;
        if inspection.leeway.picks == Picks::Nothing {
            inspection.leeway =
                order::leeway(&queries, &self.unique_keys(&facts.relations).await?, &builtins);
        }
        inspection.date_fields = self.date_fields(&queries, &builtins).await?;
        inspection.uses = match facts.is_understood() && declaration.sql.is_some() {
            true => uses::parameter_uses(&queries, &builtins, count),
            false => vec![Uses::PASSED; count],
        };
        inspection.date_parameters = (0..count)
            .filter(|&index| facts.parses_text || holds_a_date(&inspection.parameters[index]))
            .collect();
        self.setting_names
            .extend(facts.texts.into_iter().filter(|text| text.contains('.') && !text.contains(' ')));
        Ok(inspection)
    }

    /// Finds the statement's parameters and columns, and returns its tree.
    async fn describe(
        &mut self,
        sql: &str,
        declaration: &Declaration,
        inspection: &mut Inspection,
    ) -> Result<Option<Vec<Node>>, Stop> {
        let columns = |statement: &Statement| -> Vec<(String, Type)> {
            statement
                .columns()
                .iter()
                .map(|column| (column.name().to_owned(), column.type_().clone()))
                .collect()
        };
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
        (inspection.parameters, inspection.columns) = (statement.params().to_vec(), columns(&statement));
        let is_deaf = Facts::of(tree.as_deref()).is_utility
            && !lexer::code(sql).take(1).all(|first| {
                first.is(&["call", "explain", "select", "with"])
                    || first.is(&["create"]) && lexer::code(sql).any(|it| it.is(&["select"]))
            });
        if inspection.parameters.len() != declaration.parameter_count
            || is_deaf && declaration.parameter_count > 0
        {
            let help = "pass the value to a function that builds the statement".to_owned();
            return Err(Stop::Route(RouteError::CannotRun(
                "this kind of statement takes no parameters".into(),
                Some(help),
            )));
        }
        Ok(tree)
    }

    /// Has Postgres parse `sql`, and catches the tree that it prints after applying views and policies.
    async fn parse(&mut self, sql: &str, types: &[Type]) -> Result<(Statement, Option<Vec<Node>>), Stop> {
        while self.notices.try_recv().is_ok() {}
        // A pooler that has seen this text before would answer by itself, and no tree would come.
        let sql = format!("{sql}\n/* {:016x} */", fastrand::u64(..));
        // The driver's look-ups of types come after the undoing, and so print no tree.
        let statement =
            pipelined(&self.session, SHOW_TREES, self.session.prepare_typed(&sql, types), UNDO).await?;
        let printed: Vec<DbError> = std::iter::from_fn(|| self.notices.try_recv().ok())
            .filter(|notice| notice.detail().is_some_and(|detail| detail.starts_with(['(', '<'])))
            .collect();
        // The second is that of the undoing.
        let tree = match &printed[..] {
            [ours, _] if self.understands_trees => ours.detail().and_then(tree::read),
            _ => None,
        };
        Ok((statement, tree))
    }

    async fn try_statement(&self, sql: &str) -> Result<(), Stop> {
        Ok(pipelined(&self.session, "", self.session.batch_execute(sql), UNDO).await?)
    }

    /// Runs a catalog query, or repeats its answer.
    async fn ask(&mut self, sql: &str, values: &[(&(dyn ToSql + Sync), Type)]) -> Result<Rc<Vec<Row>>, Stop> {
        let question = format!("{sql}{values:?}");
        if let Some(rows) = self.answers.get(&question) {
            return Ok(rows.clone());
        }
        let rows = Rc::new(pipelined(&self.session, "", self.session.query_typed(sql, values), UNDO).await?);
        self.answers.insert(question, rows.clone());
        Ok(rows)
    }

    /// Renaming an enum's label or a composite's field changes the JSON.
    async fn add_types(&mut self, facts: &mut Facts, inspection: &mut Inspection) -> Result<(), Stop> {
        const PARTS: &str = "with recursive used (oid) as (select unnest($1) union \
               select part from used join pg_type t using (oid), lateral ( \
                 select t.typelem union all select t.typbasetype \
                 union all select atttypid from pg_attribute where attrelid = t.typrelid and attnum > 0 \
                 union all select rngsubtype from pg_range where rngtypid = t.oid) parts (part) \
               where part >= 16384) \
             select oid, typrelid from used join pg_type using (oid)";
        if !facts.user_types.is_empty() {
            let types = Vec::from_iter(facts.user_types.iter().copied());
            for row in self.ask(PARTS, &[(&types, Type::OID_ARRAY)]).await?.iter() {
                facts.user_types.insert(row.get(0));
                inspection.objects.extend([row.get::<_, Oid>(0), row.get(1)]);
            }
        }
        Ok(())
    }
}
