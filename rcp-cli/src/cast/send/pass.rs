//! The one pass over the data that goes to the whole group.

use std::collections::HashSet;
use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;

use super::pipe::Pipe;
use super::shared::{Payload, Phase, Shared};
use super::source::Source;
use crate::cast::batch::Batch;
use crate::cast::pieces::numbers_from;

/// How long the pass waits in an empty group, before it leaves the rest to be fetched.
const EMPTY_GROUP_TIMEOUT: Duration = Duration::from_secs(30);

pub fn cast(shared: &Shared) -> Result<()> {
    match &shared.payload {
        Payload::Files(source) => cast_files(shared, source)?,
        Payload::Pipe(pipe) => cast_pipe(shared, pipe)?,
    }
    shared.state().phase = Phase::CatchingUp;
    shared.next_phase.notify_all();
    shared.announce()
}

/// Sends the wanted pieces in order. A late receiver's pieces count from the current position.
fn cast_files(shared: &Shared, source: &Source) -> Result<()> {
    let mut reader = source.reader();
    let mut next = 0;
    loop {
        let numbers = source.next_batch(numbers_from(&shared.state().wanted, next));
        let Some(&last) = numbers.last() else { return Ok(()) };
        // If every disk stalls at once, all members are dropped. Each would have to fetch whatever
        // was multicast meanwhile, so the pass waits for one to rejoin.
        if shared.group.wait_for_count(1, EMPTY_GROUP_TIMEOUT).is_err() {
            return Ok(());
        }
        send(shared, reader.batch(shared.transfer, &numbers)?, source.layout.bytes_of(numbers))?;
        next = last + 1;
    }
}

/// The empty batch that ends a pipe goes out only if the pipe was complete.
fn cast_pipe(shared: &Shared, pipe: &Pipe) -> Result<()> {
    evict_unadmitted(shared);
    let mut number = 0;
    let mut send_next = |mut data: &[u8]| {
        let len = data.len();
        let batch =
            Batch::build(shared.transfer, &[number], len, |room| Ok(data.read_exact(room)?))?;
        number += 1;
        send(shared, batch, len as u64)
    };
    pipe.drain(&mut send_next)?;
    send_next(&[])
}

/// A pipe waits for every member, even one that is busy with another sender.
fn evict_unadmitted(shared: &Shared) {
    let admitted: HashSet<_> = shared.state().connected.values().map(|it| it.member).collect();
    let members = shared.group.members().into_iter().map(|member| member.addr);
    members.filter(|addr| !admitted.contains(addr)).for_each(|addr| shared.group.evict(addr));
}

fn send(shared: &Shared, batch: Vec<u8>, data_bytes: u64) -> Result<()> {
    shared.state().multicast_bytes += data_bytes;
    shared.group.send(Bytes::from(batch)).context("cannot send to the group")?;
    Ok(())
}
