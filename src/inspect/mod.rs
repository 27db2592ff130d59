//! Asks Postgres what a statement takes, returns and reads. When in doubt, it is not cached.

mod functions;
mod tables;
mod tree;

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio_postgres::error::{DbError, SqlState};
use tokio_postgres::types::{Oid, ToSql, Type};
use tokio_postgres::{Row, Statement};

pub use self::tables::TableUse;
use self::tree::Tree;
use crate::changes::Versions;
use crate::clock::Moment;
use crate::postgres::lexer::{self, quote_name};
use crate::postgres::{Connector, Failure, Session, Text, holds_a_date, pipelined};

/// For each subject. Parsing waits for a table's lock for a second at most.
const DEADLINE: Duration = Duration::from_secs(5);

/// One snapshot for every look at the catalog. Parsing sees the latest catalog instead, so DDL
/// in between leaves old versions in the finding, and the feed's next poll rejects it.
const BEGIN: &str = "begin isolation level repeatable read, read only; deallocate all; \
     set local lock_timeout = '1s'; set local jit = off; set local plan_cache_mode = force_generic_plan; \
     select pg_current_snapshot(); savepoint step";
const SHOW_TREES: &str = "set local client_min_messages = log; set local debug_pretty_print = off; \
     set local debug_print_rewritten = on";
/// Also lets go of the locks that parsing took.
const UNDO: &str = "rollback to step";

/// A statement, and what its author says about it.
#[derive(Default)]
pub struct Subject {
    /// Absent for a hand-written loader, which has only `reads` and `watches`.
    pub sql: Option<String>,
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
pub struct Finding {
    pub parameters: Vec<Type>,
    pub columns: Vec<(String, Type)>,
    /// Whether it inserts, updates, deletes or locks rows, other than through a function.
    pub writes: bool,
    /// Whether it calls nothing that could write or change a setting.
    pub self_contained: bool,
    /// Whether a prepared statement would freeze a value: a literal such as `'now'`, or the result of
    /// a function that is called IMMUTABLE and is not.
    pub would_freeze: bool,
    /// The parameters that may be read as a date, and so could be `today`.
    pub date_parameters: Vec<usize>,
    pub tables: Vec<TableUse>,
    /// Why the answer can change with no write to `tables`.
    pub unwatchable: Vec<String>,
    /// Which watches were ignored, and why.
    pub notes: Vec<String>,
    pub versions: Versions,
    objects: BTreeSet<Oid>,
}

/// What is wrong with a subject.
#[derive(Debug)]
pub enum Flaw {
    Sql(Box<DbError>),
    /// The index of the parameter, and the reason.
    Default(usize, String),
    /// The index in `reads`, and the reason.
    Reads(usize, String),
    /// The index in `watches`, and the reason.
    Watch(usize, String),
}

impl std::fmt::Display for Flaw {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Sql(error) => formatter.write_str(error.message()),
            Self::Default(_, reason) | Self::Reads(_, reason) | Self::Watch(_, reason) => {
                formatter.write_str(reason)
            }
        }
    }
}

/// A flaw is about one subject. A failure, which may pass, is about the database.
enum Stop {
    Flaw(Flaw),
    Failure(Failure),
}

impl From<tokio_postgres::Error> for Stop {
    fn from(error: tokio_postgres::Error) -> Self {
        match Failure::from(error) {
            Failure::Rejected(error) => Self::Flaw(Flaw::Sql(Box::new((*error).clone()))),
            failure => Self::Failure(failure),
        }
    }
}

impl Stop {
    /// Blames a line of the author's for an error that Postgres gave.
    fn blame(self, flaw: impl FnOnce(String) -> Flaw) -> Self {
        match self {
            Self::Flaw(Flaw::Sql(error)) if *error.code() != SqlState::LOCK_NOT_AVAILABLE => {
                Self::Flaw(flaw(error.message().to_owned()))
            }
            other => other,
        }
    }
}

impl Flaw {
    /// Whether it is only that a table was locked, as during a migration.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::Sql(error) if *error.code() == SqlState::LOCK_NOT_AVAILABLE)
    }
}

/// Inspects the subjects on a new connection, as `role` if one is given.
pub async fn inspect(
    connector: &Connector,
    role: Option<&str>,
    subjects: &[&Subject],
) -> Result<Vec<Result<Finding, Flaw>>, Failure> {
    let (sender, notices) = mpsc::channel(64);
    let session = connector.session(Some(sender)).await?;
    let mut inspector = Inspector { session, notices, understands_trees: true, answers: HashMap::new() };
    let deadline = || Moment::now() + DEADLINE;
    deadline().limit(inspector.begin(role)).await.ok_or(Failure::Timeout)??;

    let mut findings = Vec::new();
    for subject in subjects {
        findings.push(match deadline().limit(inspector.inspect(subject)).await.ok_or(Failure::Timeout)? {
            Ok(finding) => Ok(finding),
            Err(Stop::Flaw(flaw)) => Err(flaw),
            Err(Stop::Failure(failure)) => return Err(failure),
        });
    }
    deadline().limit(inspector.finish(&mut findings)).await.ok_or(Failure::Timeout)??;
    Ok(findings)
}

struct Inspector {
    session: Session,
    notices: mpsc::Receiver<DbError>,
    understands_trees: bool,
    /// Routes ask about the same few tables and functions again and again.
    answers: HashMap<String, Rc<Vec<Row>>>,
}

impl Inspector {
    async fn begin(&mut self, role: Option<&str>) -> Result<(), Failure> {
        let set_role = role.map(|role| format!("set local role {}; savepoint step", quote_name(role)));
        self.session.batch_execute(&format!("{BEGIN}; {}", set_role.unwrap_or_default())).await?;
        // The tree is a debugging format, so it is first tried on a statement whose answer is known.
        let known = self.parse(Tree::SAMPLE, None).await;
        self.understands_trees = matches!(known, Ok((_, Some(tree))) if tree.is_of_sample());
        Ok(())
    }

    async fn finish(&self, findings: &mut [Result<Finding, Flaw>]) -> Result<(), Failure> {
        let objects: BTreeSet<Oid> =
            findings.iter().flatten().flat_map(|finding| finding.objects.clone()).collect();
        let objects = Vec::from_iter(objects);
        let versions = Versions::from_rows(&Versions::query().rows(&self.session, None, &[&objects]).await?);
        for finding in findings.iter_mut().flatten() {
            finding.versions = versions.subset(finding.objects.iter().copied());
        }
        // Behind a pooler, the driver's own named statements would stay for the next client.
        Ok(self.session.batch_execute("deallocate all; rollback").await?)
    }

    async fn inspect(&mut self, subject: &Subject) -> Result<Finding, Stop> {
        let mut finding = Finding::default();
        let (mut trees, mut has_clock_literal) = (Vec::new(), false);
        if let Some(sql) = &subject.sql {
            let (statement, tree) = self.parse(sql, subject.json_parameter).await?;
            finding.parameters = statement.params().to_vec();
            finding.columns = statement
                .columns()
                .iter()
                .map(|column| (column.name().to_owned(), column.type_().clone()))
                .collect();
            finding.writes = tree.as_ref().is_some_and(|tree| tree.writes);
            has_clock_literal = tree.as_ref().is_none_or(|tree| tree.has_date_literal || tree.parses_text)
                && lexer::code(sql)
                    .any(|token| token.kind == lexer::Kind::String && lexer::names_the_clock(token.text));
            trees.push(tree);
        }
        for (index, default) in &subject.defaults {
            let value = (&Text(Some(default.clone())) as _, finding.parameters[*index].clone());
            let parsed = self.ask("select $1 is null", &[value]).await;
            parsed.map_err(|stop| stop.blame(|reason| Flaw::Default(*index, reason)))?;
        }
        for (index, name) in subject.reads.iter().flatten().enumerate() {
            let parsed = self.parse(&format!("select * from {name}"), None).await;
            trees.push(parsed.map_err(|stop| stop.blame(|reason| Flaw::Reads(index, reason)))?.1);
        }

        let understood = trees.iter().all(|tree| tree.as_ref().is_some_and(|tree| !tree.is_utility));
        if !understood {
            finding.unwatchable.push("Postgres does not say what this kind of statement reads".into());
        }
        let mut tree = trees.into_iter().flatten().fold(Tree::default(), Tree::merge);
        finding.self_contained = self.judge_functions(&mut tree, subject, &mut finding).await? && understood;
        finding.would_freeze |= has_clock_literal;
        if tree.reads_the_clock || has_clock_literal {
            finding.unwatchable.push("it reads the clock".into());
        }
        if tree.samples {
            finding.unwatchable.push("it uses TABLESAMPLE".into());
        }
        if subject.sql.is_none() && tree.relations.is_empty() {
            finding.unwatchable.push("its loader names no table".into());
        }
        self.judge_tables(&tree, subject, understood, &mut finding).await?;
        self.add_types(&tree, &mut finding).await?;
        finding.date_parameters = (0..finding.parameters.len())
            .filter(|&index| tree.parses_text || holds_a_date(&finding.parameters[index]))
            .collect();
        Ok(finding)
    }

    /// Has Postgres parse `sql`, and catches the tree that it prints after applying views and policies.
    async fn parse(
        &mut self,
        sql: &str,
        json_parameter: Option<usize>,
    ) -> Result<(Statement, Option<Tree>), Stop> {
        while self.notices.try_recv().is_ok() {}
        let types =
            json_parameter.map_or(vec![], |index| [vec![Type::UNKNOWN; index], vec![Type::JSONB]].concat());
        let (shown, statement) = tokio::join!(biased; self.session.batch_execute(SHOW_TREES), self.session.prepare_typed(sql, &types));
        self.session.batch_execute(UNDO).await?;
        let statement = shown.and(statement)?;
        let printed = std::iter::from_fn(|| self.notices.try_recv().ok())
            .find(|notice| notice.detail().is_some_and(|detail| detail.starts_with('(')));
        let tree = printed.and_then(|notice| Tree::read(notice.detail()?)).filter(|_| self.understands_trees);
        Ok((statement, tree))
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
    async fn add_types(&mut self, tree: &Tree, finding: &mut Finding) -> Result<(), Stop> {
        const PARTS: &str = "with recursive used (oid) as (select unnest($1) union \
               select part from used join pg_type t using (oid), lateral ( \
                 select t.typelem union all select t.typbasetype \
                 union all select atttypid from pg_attribute where attrelid = t.typrelid and attnum > 0 \
                 union all select rngsubtype from pg_range where rngtypid = t.oid) parts (part) \
               where part >= 16384) \
             select oid, typrelid from used join pg_type using (oid)";
        if !tree.user_types.is_empty() {
            let types = Vec::from_iter(tree.user_types.iter().copied());
            for row in self.ask(PARTS, &[(&types, Type::OID_ARRAY)]).await?.iter() {
                finding.objects.extend([row.get::<_, Oid>(0), row.get(1)]);
            }
        }
        Ok(())
    }
}
