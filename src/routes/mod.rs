//! Route files: reading them, checking them against Postgres, and finding a request's route.

mod bind;
mod conflicts;
mod diagnostic;
mod directives;
mod file;
mod folder;
mod header;
mod json;
mod literal;
mod parameters;
mod path;
mod roles;
mod table;
mod verify;

pub use bind::Sources;
pub use diagnostic::Diagnostics;
pub use directives::{Requirement, TokenField};
pub use file::{Origin, RouteFile};
pub use folder::{fingerprint, read_folder};
pub use json::find;
pub use path::normalize;
pub use roles::Roles;
pub use table::{LoadFailure, Route, RouteTable};
pub use verify::verify;
