//! Putting one session's chunks together, and releasing them in each channel's order.

use std::collections::VecDeque;
use std::mem;

use super::{Chunk, Grant, Partial};
use crate::limits::{CHUNK_WINDOW, MAX_BUNDLE_BYTES, MAX_CREDITED_BYTES, credit_cost};
use crate::sequence::ChunkNumber;
use crate::wire::{Admission, Ask, ChunkName, FragmentHead};
use crate::{Channel, DropReason, Pool};

/// How many of a session's chunks may wait for admission, so that no peer can fill the queue.
/// An honest sender asks for what it has queued, which is about 1,000 at most.
const MAX_ASKED: usize = 4096;

#[derive(Debug)]
enum Stage {
    /// It waits for admission.
    Asked,
    /// Its admission was taken back, and must be asked for again.
    Revoked,
    Filling(Partial),
    /// It waits for an earlier chunk.
    Whole(Chunk),
    /// It is unordered, and went ahead of an earlier chunk.
    Delivered,
}

#[derive(Debug)]
struct Slot {
    number: ChunkNumber,
    len: u32,
    /// Which try at admission this is; `None` for a chunk that spends credit.
    attempt: Option<u16>,
    stage: Stage,
}

#[derive(Debug)]
struct Lane {
    channel: Channel,
    /// Everything below this has been delivered.
    next: ChunkNumber,
    /// Sorted by number.
    slots: VecDeque<Slot>,
}

impl Lane {
    /// The chunk's full number, or `None` if it is done with.
    #[inline]
    fn locate(&self, wire_number: u32) -> Result<Option<ChunkNumber>, DropReason> {
        let number = self.next.expand(wire_number);
        if number - self.next >= CHUNK_WINDOW as u64 {
            return Err(DropReason::Violation);
        }
        Ok((number >= self.next).then_some(number))
    }

    #[inline]
    fn find(&self, number: ChunkNumber) -> Result<usize, usize> {
        match self.slots.front() {
            Some(oldest) if oldest.number == number => Ok(0),
            None => Err(0),
            Some(_) => self.slots.binary_search_by_key(&number, |slot| slot.number),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Reassembly {
    lanes: Vec<Lane>,
    /// The lengths of the admitted chunks that are not whole yet.
    filling_bytes: u64,
    /// How many chunks are asked for or revoked.
    unadmitted: usize,
}

impl Reassembly {
    pub fn filling_bytes(&self) -> u64 {
        self.filling_bytes
    }

    /// Stores a fragment, and hands the chunks that it makes deliverable to `deliver`.
    #[inline]
    pub fn on_fragment(
        &mut self,
        head: &FragmentHead,
        bytes: &[u8],
        grant: &mut Grant,
        pool: &Pool,
        mut deliver: impl FnMut(Chunk),
    ) -> Result<(), DropReason> {
        let lane = lane(&mut self.lanes, head.channel);
        let Some(number) = lane.locate(head.chunk)? else { return Ok(()) };
        let longest = if head.bundled { MAX_BUNDLE_BYTES as u32 } else { MAX_CREDITED_BYTES };
        let place = match lane.find(number) {
            Ok(place) => place,
            Err(_) if head.admitted || head.len > longest => return Err(DropReason::Violation),
            Err(place) => {
                grant.charge(credit_cost(head.len))?;
                // A lone short message, which is whole and next, needs no slot.
                if bytes.len() == head.len as usize && number == lane.next && lane.slots.is_empty()
                {
                    let mut buffer = pool.take(bytes.len());
                    buffer.copy_from_slice(bytes);
                    deliver(Chunk::new(head.channel, buffer, head.bundled, false)?);
                    lane.next = number + 1;
                    return Ok(());
                }
                let stage = Stage::Filling(Partial::new(head.len, pool));
                lane.slots.insert(place, Slot { number, len: head.len, attempt: None, stage });
                place
            }
        };
        let slot = &mut lane.slots[place];
        if slot.len != head.len || slot.attempt.is_some() != head.admitted {
            return Err(DropReason::Violation);
        }
        match &mut slot.stage {
            Stage::Asked | Stage::Revoked => return Err(DropReason::NotAdmitted),
            Stage::Whole(_) | Stage::Delivered => return Ok(()),
            Stage::Filling(partial) => {
                partial.write(head.offset, bytes)?;
                if !partial.is_whole() {
                    return Ok(());
                }
            }
        }
        if let Stage::Filling(partial) = mem::replace(&mut slot.stage, Stage::Delivered) {
            let chunk =
                Chunk::new(head.channel, partial.into_buffer(), head.bundled, head.admitted)?;
            self.filling_bytes -= if head.admitted { head.len.into() } else { 0 };
            if number == lane.next || lane.channel == Channel::UNORDERED {
                deliver(chunk);
            } else {
                slot.stage = Stage::Whole(chunk);
            }
        }
        let is_done = |slot: &Slot| matches!(slot.stage, Stage::Whole(_) | Stage::Delivered);
        while lane.slots.front().is_some_and(|slot| slot.number == lane.next && is_done(slot)) {
            lane.next = lane.next + 1;
            if let Some(Slot { stage: Stage::Whole(chunk), .. }) = lane.slots.pop_front() {
                deliver(chunk);
            }
        }
        Ok(())
    }

    /// Notes a request for admission. Returns the chunk's number unless the request is a repeat.
    pub fn on_ask(&mut self, ask: &Ask) -> Result<Option<ChunkNumber>, DropReason> {
        let lane = lane(&mut self.lanes, ask.chunk.channel());
        let Some(number) = lane.locate(ask.chunk.number())? else { return Ok(None) };
        let asked = Slot { number, len: ask.len, attempt: Some(ask.attempt), stage: Stage::Asked };
        match lane.find(number) {
            Err(_) if self.unadmitted >= MAX_ASKED => return Err(DropReason::NoRoom),
            Err(place) => {
                self.unadmitted += 1;
                lane.slots.insert(place, asked);
            }
            Ok(place) => match &mut lane.slots[place] {
                slot @ Slot { stage: Stage::Revoked, .. } if slot.attempt == asked.attempt => {
                    *slot = asked
                }
                _ => return Ok(None),
            },
        }
        Ok(Some(number))
    }

    /// Whether the chunk can be delivered as soon as it is whole.
    pub fn is_next(&self, channel: Channel, number: ChunkNumber) -> bool {
        channel == Channel::UNORDERED
            || self.lanes.iter().any(|lane| lane.channel == channel && lane.next == number)
    }

    /// Makes room for a chunk that was asked for, and returns the answer to send.
    pub fn admit(
        &mut self,
        channel: Channel,
        number: ChunkNumber,
        pool: &Pool,
    ) -> Option<Admission> {
        let lane = lane(&mut self.lanes, channel);
        let place = lane.find(number).ok()?;
        let slot = &mut lane.slots[place];
        slot.stage = Stage::Filling(Partial::new(slot.len, pool));
        self.filling_bytes += u64::from(slot.len);
        self.unadmitted -= 1;
        Some(Admission {
            chunk: ChunkName::new(channel, number.wire()),
            attempt: slot.attempt?,
            granted: true,
        })
    }

    /// Throws away every admitted chunk that is not whole. Returns the bytes that this frees.
    pub fn revoke(&mut self, mut notify: impl FnMut(Admission)) -> u64 {
        for lane in &mut self.lanes {
            for slot in &mut lane.slots {
                if let (Stage::Filling(_), Some(attempt)) = (&slot.stage, &mut slot.attempt) {
                    *attempt = attempt.wrapping_add(1);
                    let chunk = ChunkName::new(lane.channel, slot.number.wire());
                    notify(Admission { chunk, attempt: *attempt, granted: false });
                    slot.stage = Stage::Revoked;
                    self.unadmitted += 1;
                }
            }
        }
        mem::take(&mut self.filling_bytes)
    }

    /// Throws everything away. Returns the admitted bytes that this frees.
    pub fn clear(&mut self) -> u64 {
        let Self { lanes, filling_bytes, .. } = mem::take(self);
        let slots = lanes.iter().flat_map(|lane| &lane.slots);
        let whole =
            slots.filter(|slot| slot.attempt.is_some() && matches!(slot.stage, Stage::Whole(_)));
        filling_bytes + whole.map(|slot| u64::from(slot.len)).sum::<u64>()
    }

    /// Each channel's first chunk that has not been delivered.
    pub fn watermarks(&self) -> impl Iterator<Item = ChunkName> {
        self.lanes.iter().map(|lane| ChunkName::new(lane.channel, lane.next.wire()))
    }

    pub fn shrink(&mut self) {
        self.lanes.iter_mut().for_each(|lane| lane.slots.shrink_to_fit());
    }
}

#[inline]
fn lane(lanes: &mut Vec<Lane>, channel: Channel) -> &mut Lane {
    let index = lanes.iter().position(|lane| lane.channel == channel).unwrap_or_else(|| {
        lanes.reserve_exact(1);
        lanes.push(Lane { channel, next: ChunkNumber::FIRST, slots: VecDeque::new() });
        lanes.len() - 1
    });
    &mut lanes[index]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Receiver {
        reassembly: Reassembly,
        grant: Grant,
    }

    impl Receiver {
        /// Feeds the first `have` bytes of a chunk, and returns the lengths of those delivered.
        fn feed(
            &mut self,
            channel: Channel,
            chunk: u64,
            (have, len): (u32, u32),
            admitted: bool,
        ) -> Result<Vec<u32>, DropReason> {
            let chunk = (ChunkNumber::FIRST + chunk).wire();
            let head = FragmentHead { channel, chunk, len, offset: 0, bundled: false, admitted };
            let mut delivered = Vec::new();
            let deliver = |chunk: Chunk| delivered.push(chunk.receipt.len);
            self.reassembly.on_fragment(
                &head,
                &vec![0; have as usize],
                &mut self.grant,
                &Pool::default(),
                deliver,
            )?;
            Ok(delivered)
        }

        fn whole(&mut self, channel: Channel, chunk: u64) -> Vec<u32> {
            let len = chunk as u32 + 100;
            self.feed(channel, chunk, (len, len), false).unwrap()
        }
    }

    #[test]
    fn future_chunks_wait_and_old_and_repeated_ones_are_ignored() {
        let mut receiver = Receiver::default();
        let delivered = [1, 1, 0, 0, 1, 2].map(|chunk| receiver.whole(Channel::DEFAULT, chunk));
        assert_eq!(delivered, [vec![], vec![], vec![100, 101], vec![], vec![], vec![102]]);
    }

    #[test]
    fn unordered_chunks_wait_for_nothing_and_come_once() {
        let mut receiver = Receiver::default();
        let delivered = [1, 1, 0, 1].map(|chunk| receiver.whole(Channel::UNORDERED, chunk));
        assert_eq!(delivered, [vec![101], vec![], vec![100], vec![]]);
    }

    #[test]
    fn what_is_not_paid_for_is_a_violation() {
        let refused = |chunk, len, admitted| {
            Receiver::default().feed(Channel::DEFAULT, chunk, (1, len), admitted)
        };
        for outcome in
            [refused(0, 40_000, false), refused(0, 1 << 30, true), refused(5_000, 1, false)]
        {
            assert_eq!(outcome, Err(DropReason::Violation));
        }
    }

    #[test]
    fn a_stale_request_does_not_revive_a_revoked_chunk() {
        let (mut receiver, first) = (Receiver::default(), ChunkNumber::FIRST);
        let ask =
            Ask { chunk: ChunkName::new(Channel::DEFAULT, first.wire()), attempt: 0, len: 500 };
        receiver.reassembly.on_ask(&ask).unwrap();
        receiver.reassembly.admit(Channel::DEFAULT, first, &Pool::default()).unwrap();
        assert_eq!(receiver.reassembly.revoke(|notice| assert_eq!(notice.attempt, 1)), 500);
        assert_eq!(receiver.reassembly.on_ask(&ask), Ok(None));
        assert_eq!(
            receiver.feed(Channel::DEFAULT, 0, (500, 500), true),
            Err(DropReason::NotAdmitted)
        );
        assert_eq!(receiver.reassembly.on_ask(&Ask { attempt: 1, ..ask }), Ok(Some(first)));
    }
}
