//! Threads that run until the process ends.

use std::thread;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

pub const CANNOT_SPAWN: &str = "cannot start a thread; raise `ulimit -u`";

/// Calls `react` on another thread at Ctrl-C or SIGTERM, which no longer end the process.
pub fn on_interrupt(react: impl FnOnce() + Send + 'static) -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM]).context("cannot handle signals")?;
    spawn("signals", move || {
        signals.forever().next();
        react();
    })
}

/// Starts a thread that nobody joins, because it may be stuck in a pipe or a disk at exit.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let started = thread::Builder::new().name(name.to_owned()).spawn(work);
    started.map(drop).context(CANNOT_SPAWN)
}
