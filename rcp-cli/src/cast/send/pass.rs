//! The one pass over the data that goes to the whole group.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use nix::fcntl::{FcntlArg, fcntl};

use super::shared::{Payload, Phase, Shared};
use super::source::Source;
use crate::cast::batch::Batch;
use crate::cast::pieces::{PIECE_BYTES, numbers_from};

/// How long the pass waits in an empty group, before it leaves the rest to be fetched.
const DESERTED_PATIENCE: Duration = Duration::from_secs(30);

pub fn cast(shared: &Shared) -> Result<()> {
    match &shared.payload {
        Payload::Files(source) => cast_files(shared, source)?,
        Payload::Pipe => cast_pipe(shared)?,
    }
    shared.board().phase = Phase::CatchingUp;
    shared.next_phase.notify_all();
    shared.announce()
}

/// Sends the wanted pieces in order. A latecomer's wishes count from where the pass is.
fn cast_files(shared: &Shared, source: &Source) -> Result<()> {
    let mut reader = source.reader();
    let mut next = 0;
    loop {
        let numbers = source.next_batch(numbers_from(&shared.board().wanted, next));
        let Some(&last) = numbers.last() else { return Ok(()) };
        // When every disk stalls at once, all fall behind. What went out now, each would fetch.
        if shared.group.wait_for_count(1, DESERTED_PATIENCE).is_err() {
            return Ok(());
        }
        send(shared, reader.batch(shared.transfer, &numbers)?, source.layout.bytes_of(numbers))?;
        next = last + 1;
    }
}

/// Sends whatever can be read at once, so that a trickle is not held up.
fn cast_pipe(shared: &Shared) -> Result<()> {
    const CANNOT_READ: &str = "cannot read standard input";
    evict_bystanders(shared);
    let mut stdin = File::from(io::stdin().as_fd().try_clone_to_owned().context(CANNOT_READ)?);
    // A larger pipe gives fuller batches. Other kinds of input refuse, and need none.
    let _ = fcntl(&stdin, FcntlArg::F_SETPIPE_SZ(PIECE_BYTES as i32));
    let mut buffer = vec![0; PIECE_BYTES];
    for number in 0.. {
        let len = stdin.read(&mut buffer).context(CANNOT_READ)?;
        let copy = |room: &mut [u8]| Ok((&buffer[..]).read_exact(room)?);
        send(shared, Batch::build(shared.transfer, &[number], len, copy)?, len as u64)?;
        if len == 0 {
            break;
        }
    }
    Ok(())
}

/// A pipe waits for every member, even one that is busy with another sender.
fn evict_bystanders(shared: &Shared) {
    let admitted: HashSet<_> = shared.board().connected.values().map(|it| it.member).collect();
    let members = shared.group.members().into_iter().map(|member| member.addr);
    members.filter(|addr| !admitted.contains(addr)).for_each(|addr| shared.group.evict(addr));
}

fn send(shared: &Shared, batch: Vec<u8>, data_bytes: u64) -> Result<()> {
    shared.board().multicast_bytes += data_bytes;
    shared.group.send(Bytes::from(batch)).context("cannot send to the group")?;
    Ok(())
}
