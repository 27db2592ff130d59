//! An endpoint: the cache, the headers and the metrics around one statement or loader.
//! Route files and hand-written handlers both answer through it.

mod answer;
mod builder;
mod caching;
mod conditional;
mod definition;
mod failures;
mod health;
mod loader;
mod meter;
mod plan;
mod planner;
mod recording;
mod retries;
mod source;
mod state;
mod statement;

pub use self::answer::{Amendment, Input};
pub use self::builder::EndpointBuilder;
pub use self::caching::{Caching, needed_triggers};
pub use self::definition::{Definition, Policy};
pub use self::health::Health;
pub use self::loader::{Key, LoadError};
pub use self::meter::Meter;
pub use self::plan::Plan;
pub use self::planner::Planner;
pub use self::state::{Endpoint, Parts};
pub use self::statement::wrapped;
