//! What goes on the wire: validators, encodings, cache headers and errors.

mod database;
mod negotiate;
mod problem;
mod respond;
mod sending;

pub use database::Parameter;
pub use negotiate::{demands_current, preferred_encoding};
pub use problem::Problem;
pub use respond::{CacheRules, label_outcome, success};
