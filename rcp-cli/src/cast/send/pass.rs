//! The one pass over the data that goes to all the receivers, by the group or down the chain.

use std::collections::HashSet;
use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;

use super::compression::{Backlogged, Compression};
use super::pipe::Pipe;
use super::shared::{Payload, Phase, Shared};
use super::source::Source;
use crate::cast::batch::{Batch, Encoded};
use crate::cast::packing::{LONG_WINDOW_LOG, Packer};

/// How long the pass waits in an empty group, before it leaves the rest to be fetched.
const EMPTY_GROUP_TIMEOUT: Duration = Duration::from_secs(30);

pub fn cast(shared: &Shared) -> Result<()> {
    let mut pass = Pass { shared, compression: Compression::new(shared.max_rate, LONG_WINDOW_LOG) };
    match &shared.payload {
        Payload::Files(source) => pass.cast_files(source)?,
        Payload::Pipe(pipe) => pass.cast_pipe(pipe)?,
    }
    shared.state().phase = Phase::CatchingUp;
    shared.next_phase.notify_all();
    shared.announce()
}

struct Pass<'a> {
    shared: &'a Shared,
    compression: Compression,
}

impl Pass<'_> {
    /// Sends the wanted pieces in order. A late receiver's pieces count from the current position.
    fn cast_files(&mut self, source: &Source) -> Result<()> {
        let (shared, mut reader, mut next) = (self.shared, source.reader(), 0);
        let is_relayed = shared.chain.get().is_some();
        loop {
            let (numbers, blocks) = shared.state().wanted.next_batch(source, next);
            // If every disk stalls at once, all members are dropped. Each would have to fetch whatever
            // was multicast meanwhile, so the pass waits for one to rejoin.
            if !is_relayed
                && (numbers.is_empty()
                    || shared.group.wait_for_count(1, EMPTY_GROUP_TIMEOUT).is_err())
            {
                return Ok(());
            }
            // Relays have left the group, so a batch with no pieces tells them of the end.
            let bytes = source.layout.bytes_of(numbers.iter().copied());
            match blocks {
                Some(blocks) => self.send(blocks.bytes(bytes as usize) as u64, |packer| {
                    reader.patch(shared.transfer, (numbers[0], blocks), packer)
                }),
                None => self.send(bytes, |it| reader.batch(shared.transfer, &numbers, it)),
            }?;
            let Some(last) = numbers.last() else { return Ok(()) };
            next = last + 1;
        }
    }

    /// The empty batch that ends a pipe goes out only if the pipe was complete.
    fn cast_pipe(&mut self, pipe: &Pipe) -> Result<()> {
        evict_unadmitted(self.shared);
        let (transfer, mut numbers) = (self.shared.transfer, 0..);
        let mut send_next = |mut data: &[u8]| {
            let (len, number) = (data.len(), numbers.next());
            let fill = |room: &mut [u8]| Ok(data.read_exact(room)?);
            self.send(len as u64, |packer| {
                Batch::build(transfer, (number.as_slice(), None), len, packer, fill)
            })
        };
        pipe.drain(&mut send_next)?;
        send_next(&[])
    }

    fn send(
        &mut self,
        data_bytes: u64,
        encode: impl FnOnce(Option<&mut Packer>) -> Result<Encoded>,
    ) -> Result<()> {
        let (shared, chain) = (self.shared, self.shared.chain.get());
        let flows = if chain.is_some() { shared.listener.peers() } else { shared.group.peers() };
        let frame_size = flows.iter().map(|flow| flow.frame_size).max().unwrap_or(0);
        let batch = self.compression.encode(Backlogged::among(flows), encode)?;
        shared.state().pass_bytes += data_bytes;
        if let Some(chain) = chain {
            shared.pace(batch.len());
            chain.send(batch);
            return Ok(());
        }
        let mut state = shared.state();
        state.frame_size = state.frame_size.max(frame_size);
        state.group_bytes += (batch.len() * state.audience.copies().max(1)) as u64;
        drop(state);
        shared.group.send(Bytes::from(batch)).map(drop).context("cannot send to the group")
    }
}

/// A pipe waits for every member, even one that is busy with another sender.
fn evict_unadmitted(shared: &Shared) {
    let admitted: HashSet<_> = shared.state().connected.values().map(|it| it.member).collect();
    let members = shared.group.members().into_iter().map(|member| member.addr);
    members.filter(|addr| !admitted.contains(addr)).for_each(|addr| shared.group.evict(addr));
}
