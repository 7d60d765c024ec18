//! `rcp-cast`: files, trees, disk images and pipes to many nodes at once.
//!
//! A sender announces itself to a group. Each receiver opens a *control stream* to it, gets the
//! *manifest*, and says which *pieces* it lacks. Those go out once, in one *pass*: by multicast,
//! or down a chain of receivers. Each then fetches what it missed over its control stream.
//! `docs/cast-format.md` has the details.

mod acl;
mod anchor;
mod args;
mod batch;
mod blocks;
mod control;
mod doomed;
mod exclude;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod manifest;
mod packing;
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
use crate::output;

/// Runs `rcp-cast`.
pub fn run(cli: Cli) -> Result<Status> {
    match cli.action {
        Action::Send(args) => send::run(args),
        Action::Recv(args) => recv::run(args),
        Action::Push(args) => push::run(args),
        Action::Protocol => output::line(protocol::protocol_line()).map(|()| Status::Success),
    }
}
