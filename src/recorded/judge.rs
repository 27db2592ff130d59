//! What one shape allows of an answer that used it.

use super::shapes::Shape;
use crate::cache::Reuse;

/// Why an answer cannot simply be kept, and the most that may be done with it.
#[derive(Clone, Debug, PartialEq)]
pub struct Objection {
    pub reuse: Reuse,
    pub reason: String,
    /// The table whose trigger would remove it.
    pub unlogged: Option<String>,
}

impl Objection {
    pub fn new(reuse: Reuse, reason: impl Into<String>) -> Self {
        Self { reuse, reason: reason.into(), unlogged: None }
    }

    pub fn never(reason: impl Into<String>) -> Self {
        Self::new(Reuse::Never, reason)
    }
}

/// How a load's statements were run.
#[derive(Clone, Copy)]
pub struct Circumstances<'a> {
    /// Absent if it was Larder's own connection, in a read-only transaction.
    pub role: Option<&'a str>,
    /// A position from before the first of them.
    pub stamp: i64,
    /// Whether the route lets time stand in for what cannot be watched.
    pub allows_age: bool,
}

pub fn objection(
    Shape { inspection, check, .. }: &Shape,
    Circumstances { role, stamp, allows_age }: Circumstances<'_>,
) -> Option<Objection> {
    let by_time = |otherwise: Reuse| if allows_age { Reuse::Timed } else { otherwise };
    let unlogged =
        inspection.derived.reads.iter().find_map(|read| Some((read, read.watched.as_ref().err()?)));
    Some(if inspection.writes {
        Objection::never("it writes or locks rows")
    } else if let Some(reason) =
        inspection.unwatchable.first().filter(|_| inspection.is_volatile && role.is_some())
    {
        Objection::never(reason)
    } else if let Some(name) = inspection.ambiguous_names.first().filter(|_| role.is_some()) {
        Objection::never(format!("several schemas have a `{name}`, and the app's search path is not known"))
    } else if role.is_some_and(|role| inspection.has_row_security && role != inspection.role) {
        Objection::never(format!("it meets row security, and the app's role is not {}", inspection.role))
    } else if let Some(reason) = inspection.unwatchable.first() {
        Objection::new(by_time(Reuse::Never), reason)
    } else if inspection.sees_claims && role.is_some() {
        Objection::never("it reads a setting of the app's session")
    } else if let Some((read, reason)) = unlogged {
        let reason = format!("{reason}; run `larder install --table {}`", read.trigger.table);
        let reuse = if inspection.has_row_security { Reuse::Shared } else { by_time(Reuse::Shared) };
        Objection { unlogged: Some(read.table.clone()), ..Objection::new(reuse, reason) }
    } else if !check.holds() || stamp < inspection.position {
        // DDL may have come between the load and the inspection. The next load begins after both.
        Objection::new(by_time(Reuse::Shared), "one of its statements was new; the next answer is kept")
    } else {
        return None;
    })
}
