//! What changed in Postgres, and when. `docs/freshness.md` says why this is enough.

mod actor;
mod epoch;
mod feed;
mod poll;
mod schema;
mod upkeep;

pub use actor::start_feed;
pub use epoch::{Dependencies, Epoch, LogState, Tags};
#[cfg(test)]
pub use feed::Command;
pub use feed::Feed;
pub use poll::installed_version;
pub use schema::{SchemaCheck, Versions};
pub use upkeep::keep_up;
