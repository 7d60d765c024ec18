//! `rcp-cast`: files, trees, disk images and pipes to many nodes at once.
//!
//! A sender announces itself to a group. Each receiver calls back on a stream of its own (its
//! *line*), gets the *manifest*, and says which *pieces* it lacks. The sender multicasts those
//! once, in one *pass*, and each receiver then fetches what it missed over its line.
//! `docs/cast-format.md` has the details.

mod acl;
mod args;
mod batch;
mod line;
mod manifest;
mod pieces;
mod progress;
mod protocol;
mod push;
mod recv;
mod send;
mod stamp;
mod xattrs;

use std::fmt::Display;
use std::thread;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use self::args::Action;
pub use self::args::Cli;
use crate::command::Status;
use crate::output::{self, printable};

const CANNOT_SPAWN: &str = "cannot start a thread; raise `ulimit -u`";

/// Runs `rcp-cast`.
pub fn run(cli: Cli) -> Result<Status> {
    match cli.action {
        Action::Send(args) => send::run(args),
        Action::Recv(args) => recv::run(args),
        Action::Push(args) => push::run(args),
    }
}

/// Prints a line on standard error that may hold names from files or peers.
fn note(text: impl Display) {
    output::note(printable(&text.to_string()));
}

/// Calls `react` on another thread at Ctrl-C or SIGTERM, which no longer end the process.
fn on_interrupt(react: impl FnOnce() + Send + 'static) -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM]).context("cannot handle signals")?;
    spawn("signals", move || {
        signals.forever().next();
        react();
    })
}

/// Starts a thread that nobody joins, because it may be stuck in a pipe or a disk at exit.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let started = thread::Builder::new().name(name.to_owned()).spawn(work);
    started.map(drop).context(CANNOT_SPAWN)
}
