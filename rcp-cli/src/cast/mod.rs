//! `rcp-cast`: files, trees, disk images and pipes to many nodes at once.
//!
//! A sender announces itself to a group. Each receiver opens a *control stream* to it, gets the
//! *manifest*, and says which *pieces* it lacks. The sender multicasts those once, in one *pass*,
//! and each receiver then fetches what it missed over its control stream.
//! `docs/cast-format.md` has the details.

mod acl;
mod anchor;
mod args;
mod batch;
mod control;
mod doomed;
mod exclude;
mod manifest;
mod pieces;
mod progress;
mod protocol;
mod push;
mod recv;
mod relay;
mod send;
mod stamp;
mod threads;
mod xattrs;

use anyhow::Result;

use self::args::Action;
pub use self::args::Cli;
use crate::command::Status;

/// Runs `rcp-cast`.
pub fn run(cli: Cli) -> Result<Status> {
    match cli.action {
        Action::Send(args) => send::run(args),
        Action::Recv(args) => recv::run(args),
        Action::Push(args) => push::run(args),
    }
}
