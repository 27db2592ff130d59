//! What changed in Postgres, and when. `docs/freshness.md` says why this is enough.

mod actor;
mod epoch;
mod feed;
mod marks;
pub mod mask;
mod own_writes;
mod poll;
mod schema;
mod upkeep;

pub use actor::start_feed;
pub use epoch::{Changed, Epoch, LogState};
#[cfg(test)]
pub use feed::Command;
pub use feed::Feed;
#[cfg(test)]
pub use marks::Change;
pub use marks::Dependency;
pub use own_writes::TableSet;
pub use poll::installed_version;
pub use schema::{Objects, SchemaCheck, Versions};
pub use upkeep::keep_up;
