//! Logs go to standard error: as text on a terminal, otherwise as one JSON object a line.

use std::io::{IsTerminal, stderr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{Targets, dynamic_filter_fn};
use tracing_subscriber::prelude::*;

/// If nothing reads the log, lines past this many are dropped. No request waits for it.
const QUEUED_LINES: usize = 4096;

static IS_SILENT: AtomicBool = AtomicBool::new(false);

pub fn silence() {
    IS_SILENT.store(true, Relaxed);
}

pub fn start(level: Level) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(QUEUED_LINES).finish(stderr());
    let layer = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
    let layer = if stderr().is_terminal() { layer.boxed() } else { layer.json().flatten_event(true).boxed() };
    // Other crates stay silent at any level: the Postgres driver would print parameter values.
    let targets = Targets::new().with_target("larder", level).with_target("actix_server", Level::WARN);
    tracing_subscriber::registry()
        .with(layer)
        .with(targets)
        .with(dynamic_filter_fn(|_, _| !IS_SILENT.load(Relaxed)))
        .init();
    guard
}
