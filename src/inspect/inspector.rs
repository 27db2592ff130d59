//! The connection on which statements are parsed and the catalog is read. Many inspections share it at
//! once, so their round trips overlap.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::rc::Rc;

use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::de::DeserializeOwned;
use tokio::sync::{OnceCell, mpsc};
use tokio_postgres::error::DbError;
use tokio_postgres::types::{Oid, ToSql, Type};
use tokio_postgres::{Row, Statement};

use super::error::Stop;
use super::facts::Facts;
use crate::dependencies::catalog::{Catalog, DataType, Function, Operator, Table};
use crate::dependencies::tree::{self, Node};
use crate::postgres::{Connector, Failure, Session, pipelined, release_all};

/// One snapshot for every look at the catalog. Parsing sees the latest catalog instead, so DDL
/// in between leaves old versions in the inspection, and the feed's next poll rejects it.
const BEGIN: &str = "begin isolation level repeatable read, read only; deallocate all; \
     set local lock_timeout = '1s'; set local jit = off; set local plan_cache_mode = force_generic_plan; \
     select pg_current_snapshot(); savepoint step";
/// Also lets go of the locks that parsing took.
const UNDO: &str = "rollback to step";
const MARKER: &str = "larder parses ";
const MOST_NOTICES: usize = 8192;
const ENVIRONMENT: &str = "select array(select oid from pg_collation where not collisdeterministic), \
     getdatabaseencoding() = 'UTF8', current_schemas(true)::text[]";

/// Routes ask about the same few objects again and again.
pub struct Memo<K, V>(RefCell<HashMap<K, Rc<OnceCell<V>>>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<K: Eq + Hash, V: Clone> Memo<K, V> {
    pub async fn get(&self, key: K, fetch: impl Future<Output = Result<V, Stop>>) -> Result<V, Stop> {
        let cell = self.0.borrow_mut().entry(key).or_default().clone();
        cell.get_or_try_init(|| fetch).await.cloned()
    }
}

type Objects<T> = Memo<Oid, Option<Rc<T>>>;

pub struct Inspector {
    pub session: Session,
    /// Whether every write runs between BEGIN and COMMIT.
    pub wraps_writes: bool,
    /// What may be the names of settings that the declarations read.
    pub setting_names: RefCell<BTreeSet<String>>,
    pub search_path: Vec<String>,
    pub bodies: Objects<Node>,
    loose_collations: BTreeSet<Oid>,
    is_utf8: bool,
    understands_trees: bool,
    notices: RefCell<mpsc::Receiver<DbError>>,
    /// What was printed after each parse's marker, and the last marker.
    printed: RefCell<(HashMap<u64, Vec<DbError>>, u64)>,
    parses: Cell<u64>,
    answers: Memo<String, Rc<Vec<Row>>>,
    tables: Objects<Table>,
    types: Objects<DataType>,
    operators: Objects<Operator>,
    functions: Objects<Function>,
}

impl Inspector {
    pub async fn begin(connector: &Connector, role: Option<&str>) -> Result<Self, Failure> {
        let (sender, notices) = mpsc::channel(MOST_NOTICES);
        let session = connector.session(Some(sender)).await?;
        let set_role = role.map(|role| format!("set local role {}; savepoint step", escape_identifier(role)));
        let begin = format!("{BEGIN}; {}", set_role.unwrap_or_default());
        let environment = pipelined(&session, &begin, session.query_typed_one(ENVIRONMENT, &[]), "").await?;
        let mut inspector = Self {
            session,
            wraps_writes: connector.is_preset(),
            setting_names: BTreeSet::from_iter(connector.preset_names()).into(),
            loose_collations: environment.get::<_, Vec<Oid>>(0).into_iter().collect(),
            is_utf8: environment.get(1),
            search_path: environment.get(2),
            understands_trees: true,
            notices: notices.into(),
            printed: RefCell::default(),
            parses: fastrand::u64(..1 << 60).into(),
            bodies: Memo::default(),
            answers: Memo::default(),
            tables: Memo::default(),
            types: Memo::default(),
            operators: Memo::default(),
            functions: Memo::default(),
        };
        // The tree is a debugging format, so it is first tried on a statement whose answer is known.
        let known = inspector.parse(Facts::SAMPLE, &[]).await;
        inspector.understands_trees =
            known.is_ok_and(|(_, tree)| tree.is_some_and(|tree| Facts::is_sample(&tree)));
        Ok(inspector)
    }

    /// Behind a pooler, the driver's own named statements would stay for the next client. So would
    /// what an IMMUTABLE function left while a statement was planned.
    pub async fn end(&self) -> Result<(), Failure> {
        Ok(self.session.batch_execute(&format!("deallocate all; {}; rollback", release_all())).await?)
    }

    /// Has Postgres parse `sql`, and catches the tree that it prints after applying views and policies.
    pub async fn parse(&self, sql: &str, types: &[Type]) -> Result<(Statement, Option<Vec<Node>>), Stop> {
        self.parse_under(None, sql, types).await
    }

    pub async fn parse_under(
        &self,
        search_path: Option<&str>,
        sql: &str,
        types: &[Type],
    ) -> Result<(Statement, Option<Vec<Node>>), Stop> {
        let number = self.parses.replace(self.parses.get() + 1);
        let path = search_path
            .map(|path| format!("select set_config('search_path', {}, true);", escape_literal(path)));
        let before = format!(
            "set local client_min_messages = log; do $$ begin raise notice '{MARKER}{number}'; end $$; {} \
             set local debug_pretty_print = off; set local debug_print_rewritten = on",
            path.unwrap_or_default()
        );
        // A pooler that has seen this text before would answer by itself, and no tree would come.
        let sql = format!("{sql}\n/* {number} */");
        // The driver's look-ups of types come after the undoing, and so print no tree.
        let statement =
            pipelined(&self.session, &before, self.session.prepare_typed(&sql, types), UNDO).await;
        // The second is that of the undoing.
        let tree = match &self.take_printed(number)[..] {
            [ours, _] if self.understands_trees => ours.detail().and_then(tree::read),
            _ => None,
        };
        Ok((statement?, tree))
    }

    fn take_printed(&self, number: u64) -> Vec<DbError> {
        let (printed, current) = &mut *self.printed.borrow_mut();
        while let Ok(notice) = self.notices.borrow_mut().try_recv() {
            match notice.message().strip_prefix(MARKER).and_then(|marker| marker.parse().ok()) {
                Some(marker) => *current = marker,
                None if notice.detail().is_some_and(|it| it.starts_with(['(', '<'])) => {
                    printed.entry(*current).or_default().push(notice)
                }
                None => {}
            }
        }
        printed.remove(&number).unwrap_or_default()
    }

    pub async fn try_statement(&self, sql: &str) -> Result<(), Stop> {
        Ok(pipelined(&self.session, "", self.session.batch_execute(sql), UNDO).await?)
    }

    /// Runs a catalog query, or repeats its answer.
    pub async fn ask(&self, sql: &str, values: &[(&(dyn ToSql + Sync), Type)]) -> Result<Rc<Vec<Row>>, Stop> {
        self.answers
            .get(format!("{sql}{values:?}"), async { Ok(Rc::new(self.query(sql, values).await?)) })
            .await
    }

    async fn query(&self, sql: &str, values: &[(&(dyn ToSql + Sync), Type)]) -> Result<Vec<Row>, Stop> {
        Ok(pipelined(&self.session, "", self.session.query_typed(sql, values), UNDO).await?)
    }

    pub fn empty_catalog(&self) -> Catalog {
        Catalog {
            loose_collations: self.loose_collations.clone(),
            is_utf8: self.is_utf8,
            ..Catalog::default()
        }
    }

    pub async fn tables(&self, oids: impl Iterator<Item = Oid>) -> Result<Vec<(Oid, Rc<Table>)>, Stop> {
        self.objects(&self.tables, include_str!("../../sql/catalog/table.sql"), oids).await
    }

    pub async fn types(&self, oids: impl Iterator<Item = Oid>) -> Result<Vec<(Oid, Rc<DataType>)>, Stop> {
        self.objects(&self.types, include_str!("../../sql/catalog/type.sql"), oids).await
    }

    pub async fn operators(&self, oids: impl Iterator<Item = Oid>) -> Result<Vec<(Oid, Rc<Operator>)>, Stop> {
        self.objects(&self.operators, include_str!("../../sql/catalog/operator.sql"), oids).await
    }

    pub async fn functions(&self, oids: impl Iterator<Item = Oid>) -> Result<Vec<(Oid, Rc<Function>)>, Stop> {
        self.objects(&self.functions, include_str!("../../sql/catalog/function.sql"), oids).await
    }

    /// Those that exist. One that was made after the snapshot does not.
    async fn objects<T: DeserializeOwned>(
        &self,
        memo: &Objects<T>,
        sql: &str,
        oids: impl Iterator<Item = Oid>,
    ) -> Result<Vec<(Oid, Rc<T>)>, Stop> {
        let fetch = async |oid: Oid| {
            let rows = self.query(sql, &[(&oid, Type::OID)]).await?;
            let object = rows.first().map(|row| serde_json::from_str(row.get(0)).map(Rc::new)).transpose();
            object.map_err(|error| {
                Stop::Failure(Failure::Internal(format!("the catalog cannot be read: {error}").into()))
            })
        };
        let found =
            oids.map(async |oid| Ok::<_, Stop>(memo.get(oid, fetch(oid)).await?.map(|object| (oid, object))));
        Ok(futures_util::future::try_join_all(found).await?.into_iter().flatten().collect())
    }
}
