//! What goes on the wire: validators, encodings, cache headers and errors.

mod blame;
mod database;
pub mod names;
mod negotiate;
mod precondition;
mod problem;
mod respond;
mod sending;
mod template;

pub use blame::Parameter;
pub use negotiate::{demands_current, members, preferred_encoding};
pub use precondition::Precondition;
pub use problem::{Cause, Problem};
pub use respond::{RouteHeaders, label_outcome, success};
pub use template::HeaderTemplate;
