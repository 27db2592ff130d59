//! From a statement to the rows and columns that its answer depends on. It is pure: `inspect/` fetches
//! the tree and the catalog. `docs/dependencies.md` has the rules.

pub mod catalog;
mod choose;
pub mod claims;
mod conditions;
mod explain;
mod graph;
mod reads;
mod sides;
mod tags;
pub mod tree;
mod values;
mod walk;

pub use self::graph::Rule;
pub use self::reads::{Derived, Unseen, derive, statement_occurrences};
pub use self::sides::type_of;
pub use self::walk::{indexes, variable};
