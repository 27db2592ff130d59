//! The connection on which statements are parsed and the catalog is read. Many inspections share it at
//! once, so their round trips overlap.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::rc::Rc;

use postgres_protocol::escape::escape_identifier;
use serde::de::DeserializeOwned;
use tokio::sync::{OnceCell, mpsc};
use tokio_postgres::error::DbError;
use tokio_postgres::types::{Oid, ToSql, Type};
use tokio_postgres::{Row, Statement};

use super::error::{RouteError, Stop};
use super::facts::Facts;
use crate::dependencies::catalog::{Catalog, DataType, Function, Operator, Table};
use crate::dependencies::tree::{self, Node};
use crate::postgres::{CLAIMS, Connector, Failure, Session, pipelined, release_all, set_all};

/// One snapshot for every look at the catalog. Parsing sees the latest catalog instead, so DDL
/// in between leaves old versions in the inspection, and the feed's next poll rejects it.
const BEGIN: &str = "begin isolation level repeatable read, read only";
const SETTINGS: [(&str, &str); 4] =
    [(CLAIMS, "{}"), ("lock_timeout", "1s"), ("jit", "off"), ("plan_cache_mode", "force_generic_plan")];
/// Behind a pooler, the driver's own named statements would stay for the next client. Supavisor refuses
/// DEALLOCATE ALL, which would also take the statements that a pooler keeps for itself.
const CLOSE_STATEMENTS: &str = "do $$ declare kept text; begin \
     for kept in select name from pg_prepared_statements where name ~ '^s[0-9]+$' \
     loop execute format('deallocate %I', kept); end loop; end $$";
/// A catalog of an extension, the tables that it lists, and what they are. Their rows are written where
/// the table's triggers do not fire, or cannot reach the log.
const SPREAD: [(&str, &str, &str); 2] = [
    ("pg_dist_partition", "logicalrelid::oid", "distributed by Citus"),
    (
        "_timescaledb_catalog.hypertable",
        "(select c.oid from pg_class c join pg_namespace n on n.oid = relnamespace where (nspname, relname) = (schema_name, table_name))",
        "a TimescaleDB hypertable",
    ),
];
/// Also lets go of the locks that parsing took.
const UNDO: &str = "rollback to step";
const MARKER: &str = "larder parses ";
const MOST_NOTICES: usize = 8192;
const ENVIRONMENT: &str = "select array(select oid from pg_collation where not collisdeterministic), \
     getdatabaseencoding() = 'UTF8', \
     array(select nspname::text from pg_namespace where nspname = 'pg_catalog' \
       or strpos(lower(current_setting('search_path')), lower(replace(nspname, '\"', '\"\"'))) > 0), \
     array(select oid::regclass::text from pg_class where relname in ('pg_dist_partition', 'hypertable'))";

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
    /// The schemas that the setting names, whoever may use them.
    pub search_path: Vec<String>,
    pub bodies: Objects<Node>,
    loose_collations: BTreeSet<Oid>,
    is_utf8: bool,
    spread: Rc<HashMap<Oid, &'static str>>,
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
        let settings =
            set_all(&Vec::from_iter(SETTINGS.into_iter().chain(role.map(|role| ("role", role)))), true);
        let begin = format!("{BEGIN}; {CLOSE_STATEMENTS}; {settings}; savepoint connected; savepoint step");
        let environment = pipelined(&session, &begin, session.query_typed_one(ENVIRONMENT, &[]), "").await?;
        let mut spread = HashMap::new();
        for (catalog, table, how) in
            SPREAD.into_iter().filter(|it| environment.get::<_, Vec<&str>>(3).contains(&it.0))
        {
            let rows = session.query_typed(&format!("select {table} from {catalog}"), &[]).await?;
            spread.extend(rows.iter().filter_map(|row| Some((row.get::<_, Option<Oid>>(0)?, how))));
        }
        let mut inspector = Self {
            spread: spread.into(),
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

    /// From here on all is seen as `role`. Returns its OID.
    pub async fn take_role(&mut self, role: &str) -> Result<Oid, Stop> {
        // SET ROLE asks only whether the login may, and `check` logs in as another than `serve` does.
        const MAY_TAKE: &str = "select oid, pg_has_role(oid, case when current_setting('server_version_num')::int < 160000 \
             then 'member' else 'set' end), current_user::text from pg_roles where rolname = $1";
        self.session.batch_execute("rollback to connected; savepoint step").await?;
        let refused = |reason: String| Stop::Route(RouteError::Role(reason));
        let rows = self.query(MAY_TAKE, &[(&role, Type::TEXT)]).await?;
        let row = rows.first().ok_or_else(|| refused(format!("there is no role \"{role}\"")))?;
        if !row.get::<_, bool>(1) {
            let [role, own] = [role, row.get(2)].map(escape_identifier);
            return Err(refused(format!("{own} may not act as {role}; run `grant {role} to {own}`")));
        }
        self.session.batch_execute(&format!("{}; savepoint step", set_all(&[("role", role)], true))).await?;
        (self.bodies, self.answers, self.tables, self.types, self.operators, self.functions) =
            Default::default();
        Ok(row.get(0))
    }

    /// An IMMUTABLE function may have left something in the session while a statement was planned.
    pub async fn end(&self) -> Result<(), Failure> {
        Ok(self.session.batch_execute(&format!("{CLOSE_STATEMENTS}; {}; rollback", release_all())).await?)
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
        let shown = [("debug_pretty_print", "off"), ("debug_print_rewritten", "on")];
        let before = format!(
            "{}; do $$ begin raise notice '{MARKER}{number}'; end $$; {}",
            set_all(&[("client_min_messages", "log")], true),
            set_all(
                &Vec::from_iter(shown.into_iter().chain(search_path.map(|path| ("search_path", path)))),
                true
            )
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
            spread: self.spread.clone(),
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
