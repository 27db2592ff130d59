//! Private Postgres and Redis servers on loopback, for `larder dev`, the tests and the benchmark.

mod postgres;
mod process;
mod redis;

pub use self::redis::Redis;
pub use postgres::Postgres;
pub use process::{Process, Signal, find_program, free_port, unprivileged};
