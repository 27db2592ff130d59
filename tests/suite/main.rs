//! Runs the `larder` binary against real servers, which each test starts for itself.

mod support;

mod audit;
mod blame;
mod browser;
mod callers;
mod cluster;
mod dependencies;
mod deploys;
mod dev;
mod headers;
mod history;
mod identity_providers;
mod install;
mod kitchens;
mod library;
mod limits;
mod monitoring;
mod overload;
mod postgres_faults;
mod postgres_setups;
mod preconditions;
mod recipes;
mod redis_faults;
mod redis_setups;
mod route_errors;
mod route_sql;
mod schema_changes;
mod sentinel;
mod sessions;
mod triggers;
mod upgrades;
mod values;
mod what_is_read;
mod writes;
