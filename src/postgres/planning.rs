//! Whether a statement may keep its plan. After five runs Postgres can settle on one that ignores the
//! values, and that can be far slower than the plan that psql gets.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio_postgres::types::{Oid, Type};

use super::Connection;
use crate::clock::{AtomicMoment, Moment};

/// Statistics change with no DDL, so they are read again this often.
const INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Planning {
    #[default]
    EachTime,
    /// Its parameters choose rows only by equalling unique columns, or these columns of these tables.
    OnceUnlessSkewed(Vec<(Oid, i16)>),
}

/// Follows the statistics for one statement.
pub struct PlanKeeping {
    planning: Planning,
    is_even: AtomicBool,
    next_look: AtomicMoment,
}

impl PlanKeeping {
    pub fn new(planning: Planning) -> Self {
        Self { planning, is_even: false.into(), next_look: AtomicMoment::new(Moment::EARLIEST) }
    }

    pub async fn is_safe(&self, connection: &Connection) -> bool {
        let Planning::OnceUnlessSkewed(columns) = &self.planning else { return false };
        if !columns.is_empty() && !connection.is_pooled() && self.next_look.take_turn(Moment::now(), INTERVAL)
        {
            let (tables, numbers): (Vec<Oid>, Vec<i16>) = columns.iter().copied().unzip();
            let values = [(&tables as _, Type::OID_ARRAY), (&numbers as _, Type::INT2_ARRAY)];
            let skewed =
                Box::pin(connection.query_typed(include_str!("../../sql/catalog/skew.sql"), &values)).await;
            self.is_even.store(skewed.is_ok_and(|rows| rows.is_empty()), Relaxed);
        }
        columns.is_empty() || self.is_even.load(Relaxed)
    }
}
