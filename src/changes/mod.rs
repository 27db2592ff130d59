//! What changed in Postgres, and when. `docs/freshness.md` says why this is enough.

mod actor;
mod feed;
pub mod install;
mod marks;
mod poll;
mod schema;
mod upkeep;

pub use feed::Feed;
pub use marks::{Dependencies, Era, LogState, Tags};
pub use poll::installed_version;
pub use schema::{SchemaWatch, Versions};
pub use upkeep::keep_up;
