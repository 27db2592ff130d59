//! Sets of columns, as the trigger in `sql/larder/triggers.sql` writes them.

use std::collections::BTreeSet;

/// An insert, a delete, or a change to anything.
pub const ALL: i64 = -1;
/// Only [`ALL`] has it, so it stands for whether a row exists.
const ROW: i64 = 1 << 62;
const LAST_COLUMN_BIT: usize = 60;

/// The changes that matter to a reader of `columns`, given the column behind each bit.
pub fn of_columns(bits: &[Option<String>], columns: Option<&BTreeSet<String>>) -> i64 {
    let bit =
        |name: &String| Some(1 << bits.iter().position(|it| it.as_ref() == Some(name))?.min(LAST_COLUMN_BIT));
    // A column that was added later has no bit, and can change in any update.
    columns
        .and_then(|columns| columns.iter().try_fold(ROW, |mask, name| Some(mask | bit(name)?)))
        .unwrap_or(ALL)
}
