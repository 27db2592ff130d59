//! Inspects each shape of statement once, and keeps a bounded number of them.

use std::sync::Arc;
use std::time::Duration;

use quick_cache::Weighter;
use quick_cache::sync::Cache;
use tokio::sync::{SetOnce, mpsc};

use super::fold::Form;
use crate::admission::{Access, Queue};
use crate::changes::{Epoch, Feed, SchemaCheck};
use crate::clock::Moment;
use crate::inspect::{Declaration, Inspection, RouteError, inspect};
use crate::postgres::{Database, Prepared, Query, lexer, type_by_oid};

const KEPT_BYTES: u64 = 32 << 20;
const MOST_WAITING: usize = 1000;
/// A statement that Postgres refused is tried again after this.
const RETRY: Duration = Duration::from_secs(10);
/// Each batch opens a connection, so an app with endless new statements must not cause them back to back.
const PAUSE: Duration = Duration::from_millis(50);

pub struct Shape {
    pub inspection: Inspection,
    pub check: Arc<SchemaCheck>,
    /// The statement for its tags if it has any, and the indexes of the values that this uses.
    pub tags: Option<(Prepared, Vec<usize>)>,
}

/// A shape, once it has been inspected, or why it cannot be.
pub struct Learning {
    form: Form,
    epoch: Arc<Epoch>,
    began: Moment,
    pub result: SetOnce<Result<Arc<Shape>, String>>,
}

#[derive(Clone)]
struct BySize;

impl Weighter<Form, Arc<Learning>> for BySize {
    fn weight(&self, form: &Form, _: &Arc<Learning>) -> u64 {
        // The inspection, and a prepared statement on each connection.
        form.sql.len() as u64 * 4 + (8 << 10)
    }
}

pub struct Shapes {
    known: Cache<Form, Arc<Learning>, BySize>,
    waiting: mpsc::Sender<Arc<Learning>>,
    pub(super) database: Arc<Database>,
    pub(super) queue: Queue,
}

impl Shapes {
    /// The future inspects new shapes for ever. It needs a deep stack.
    pub fn new(database: Arc<Database>, feed: Arc<Feed>) -> (Arc<Self>, impl Future<Output = ()>) {
        let (waiting, mut receiver) = mpsc::channel(MOST_WAITING);
        let known = Cache::with_weighter(4096, KEPT_BYTES, BySize);
        let shapes =
            Arc::new(Self { known, waiting, database: database.clone(), queue: Queue::new(Access::Read) });
        let learn_for_ever = async move {
            let mut batch = Vec::new();
            while receiver.recv_many(&mut batch, MOST_WAITING).await > 0 {
                learn(&std::mem::take(&mut batch), &database, &feed).await;
                tokio::time::sleep(PAUSE).await;
            }
        };
        (shapes, learn_for_ever)
    }

    /// `None` if too many are waiting to be inspected.
    pub(super) fn find(&self, form: &Form, epoch: &Arc<Epoch>) -> Option<Arc<Learning>> {
        let is_current = |known: &Arc<Learning>| {
            Arc::ptr_eq(&known.epoch, epoch)
                && match known.result.get() {
                    Some(Ok(shape)) => shape.check.broken_at().is_none(),
                    Some(Err(_)) => known.began.elapsed() < RETRY,
                    None => true,
                }
        };
        self.known.get(form).filter(is_current).or_else(|| {
            let new = Arc::new(Learning {
                form: form.clone(),
                epoch: epoch.clone(),
                began: Moment::now(),
                result: SetOnce::new(),
            });
            self.waiting.try_send(new.clone()).ok()?;
            self.known.insert(form.clone(), new.clone());
            Some(new)
        })
    }
}

async fn learn(batch: &[Arc<Learning>], database: &Database, feed: &Arc<Feed>) {
    let declare = |Learning { form, .. }: &Learning| Declaration {
        sql: Some(form.sql.clone()),
        recorded_types: Some(form.types.iter().copied().map(type_by_oid).collect()),
        parameters: (1..=form.types.len()).map(|number| number.to_string()).collect(),
        wants_cache: true,
        ..Declaration::default()
    };
    let declarations: Vec<Declaration> = batch.iter().map(|learning| declare(learning)).collect();
    let shapes: Vec<_> = match inspect(&database.connector, None, &Vec::from_iter(&declarations)).await {
        Ok(all) => all.into_iter().map(|it| it.map(Shape::new).map_err(why_refused)).collect(),
        Err(failure) => vec![Err(format!("Postgres could not be asked about it: {failure}")); batch.len()],
    };
    let checks = || shapes.iter().flatten().map(|shape| &shape.check);
    feed.register(checks().map(Arc::downgrade).collect()).await;
    if let Some(epoch) = feed.epoch() {
        epoch.add_checks(checks());
        epoch.name_tables(shapes.iter().flatten().flat_map(|shape| shape.inspection.derived.names()));
    }
    let now = Moment::now();
    feed.catch_up(now, now).await;
    for (learning, shape) in batch.iter().zip(shapes) {
        let _ = learning.result.set(shape);
    }
}

impl Shape {
    fn new(inspection: Inspection) -> Arc<Self> {
        let check = Arc::new(SchemaCheck::new(inspection.objects.clone(), inspection.versions.clone()));
        let tags = inspection.derived.sql_for_tags().map(|sql| {
            let tokens: Vec<_> = lexer::code(&sql).collect();
            let numbers = tokens
                .windows(2)
                .filter(|pair| pair[0].is(&["$"]))
                .filter_map(|pair| pair[1].text.parse().ok());
            let used = numbers.map(|number: usize| number - 1).collect();
            (Prepared::new(Query { sql: sql.clone(), types: inspection.parameters.clone() }), used)
        });
        Arc::new(Self { inspection, check, tags })
    }
}

/// A folded statement has no values, so Postgres's words repeat none.
fn why_refused(error: RouteError) -> String {
    format!("Larder's own connection cannot read one of its statements: {error}")
}
