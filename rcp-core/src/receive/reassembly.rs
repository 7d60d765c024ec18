//! Putting one session's chunks together, within its credit and in each channel's order.

use std::collections::VecDeque;
use std::mem;

use super::credit::{CreditUpdate, ReceiveCredit};
use super::inbox::{Charge, Chunk, Inbox};
use super::partial::Partial;
use super::rendezvous::{Progress, Request, STALL_TIMEOUT, Usage};
use crate::limits::{CHUNK_WINDOW, MAX_BUNDLE_BYTES, MAX_EAGER_BYTES, credit_cost};
use crate::sequence::ChunkNumber;
use crate::wire::{Attempt, ChunkName, FragmentHead};
use crate::{Channel, DropReason, Pool, Time};

/// How many of a session's requests to send may wait, so that no peer can fill the port's queue.
/// An honest sender requests what it has queued, which is about 1,000 chunks at most.
const MAX_REQUESTS: usize = 4096;

#[derive(Debug)]
enum Stage {
    /// Its request to send waits for room.
    Requested,
    /// Its room was taken back, and must be requested again.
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
    /// Which try at a rendezvous this is; `None` for an eager chunk.
    attempt: Option<u16>,
    stage: Stage,
}

/// The receive window of one channel.
#[derive(Debug)]
struct Window {
    channel: Channel,
    /// Everything below this has been delivered.
    next: ChunkNumber,
    /// Sorted by number.
    slots: VecDeque<Slot>,
}

impl Window {
    /// The chunk's full number, or `None` if it has been delivered.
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

    /// The chunk in this place has all its bytes. Delivers whatever no longer waits for another.
    #[inline(never)]
    fn complete(
        &mut self,
        place: usize,
        head: &FragmentHead,
        mut deliver: impl FnMut(Chunk),
    ) -> Result<(), DropReason> {
        let slot = &mut self.slots[place];
        if let Stage::Filling(partial) = mem::replace(&mut slot.stage, Stage::Delivered) {
            let chunk = Chunk::new(head, partial.into_buffer())?;
            if slot.number == self.next || self.channel == Channel::UNORDERED {
                deliver(chunk);
            } else {
                slot.stage = Stage::Whole(chunk);
            }
        }
        let is_done = |slot: &Slot| matches!(slot.stage, Stage::Whole(_) | Stage::Delivered);
        while self.slots.front().is_some_and(|slot| slot.number == self.next && is_done(slot)) {
            self.next = self.next + 1;
            if let Some(Slot { stage: Stage::Whole(chunk), .. }) = self.slots.pop_front() {
                deliver(chunk);
            }
        }
        Ok(())
    }
}

#[derive(Debug, Default)]
pub(crate) struct Reassembly {
    windows: Vec<Window>,
    credit: ReceiveCredit,
    /// How many chunks are requested or revoked.
    requests: usize,
    /// The lengths of the cleared chunks that are not whole yet.
    filling_bytes: u64,
    /// The lengths of the cleared chunks that wait for the application.
    unread_bytes: u64,
    /// When a chunk was last cleared, or a cleared one added to.
    last_progress: Time,
}

impl Reassembly {
    #[inline]
    pub fn credit_mut(&mut self) -> &mut ReceiveCredit {
        &mut self.credit
    }

    /// Stores a fragment, and moves the chunks that it makes deliverable to the inbox.
    #[inline(always)]
    pub fn on_fragment<S: Copy>(
        &mut self,
        now: Time,
        head: &FragmentHead,
        bytes: &[u8],
        pool: &Pool,
        (inbox, source): (&mut Inbox<S>, S),
    ) -> Result<(), DropReason> {
        let window = window(&mut self.windows, head.channel);
        let Some(number) = window.locate(head.chunk)? else { return Ok(()) };
        let place = match window.find(number) {
            Ok(place) => place,
            Err(place) => {
                let longest = if head.bundled { MAX_BUNDLE_BYTES as u32 } else { MAX_EAGER_BYTES };
                if head.rendezvous || head.len > longest {
                    return Err(DropReason::Violation);
                }
                self.credit.charge(credit_cost(head.len))?;
                // A chunk that is whole and next needs no slot.
                let is_whole = bytes.len() == head.len as usize;
                if is_whole && number == window.next && window.slots.is_empty() {
                    inbox.push_whole(source, head, bytes, pool)?;
                    self.credit.on_delivered(credit_cost(head.len));
                    window.next = number + 1;
                    return Ok(());
                }
                let stage = Stage::Filling(Partial::new(head.len, pool));
                window.slots.insert(place, Slot { number, len: head.len, attempt: None, stage });
                place
            }
        };
        let slot = &mut window.slots[place];
        if slot.len != head.len || slot.attempt.is_some() != head.rendezvous {
            return Err(DropReason::Violation);
        }
        let partial = match &mut slot.stage {
            Stage::Requested | Stage::Revoked => return Err(DropReason::NotAdmitted),
            Stage::Whole(_) | Stage::Delivered => return Ok(()),
            Stage::Filling(partial) => partial,
        };
        partial.write(head.offset, bytes)?;
        if head.rendezvous {
            self.last_progress = now;
        }
        if !partial.is_whole() {
            return Ok(());
        }
        window.complete(place, head, |chunk| {
            match chunk.charge() {
                Charge { len, rendezvous: true } => self.unread_bytes += u64::from(len),
                Charge { len, rendezvous: false } => self.credit.on_delivered(credit_cost(len)),
            }
            inbox.push(source, chunk);
        })?;
        self.filling_bytes -= if head.rendezvous { head.len.into() } else { 0 };
        Ok(())
    }

    /// A chunk that was delivered has been read or thrown away.
    #[inline]
    pub fn on_consumed(&mut self, Charge { len, rendezvous }: Charge) -> CreditUpdate {
        if rendezvous {
            self.unread_bytes -= u64::from(len);
            return CreditUpdate::None;
        }
        self.credit.on_consumed(credit_cost(len))
    }

    /// Records a request to send. Returns the chunk's number unless the request is a repeat.
    pub fn on_request(
        &mut self,
        attempt: Attempt,
        len: u32,
    ) -> Result<Option<ChunkNumber>, DropReason> {
        let window = window(&mut self.windows, attempt.chunk.channel());
        let Some(number) = window.locate(attempt.chunk.number())? else { return Ok(None) };
        let requested =
            Slot { number, len, attempt: Some(attempt.number), stage: Stage::Requested };
        match window.find(number) {
            Err(_) if self.requests >= MAX_REQUESTS => return Err(DropReason::NoRoom),
            Err(place) => {
                self.requests += 1;
                window.slots.insert(place, requested);
            }
            Ok(place) => match &mut window.slots[place] {
                slot @ Slot { stage: Stage::Revoked, .. } if slot.attempt == requested.attempt => {
                    *slot = requested
                }
                _ => return Ok(None),
            },
        }
        Ok(Some(number))
    }

    pub fn usage(&self, &Request { channel, chunk, .. }: &Request) -> Usage {
        let is_next = |window: &Window| window.channel == channel && window.next == chunk;
        Usage {
            is_next: channel == Channel::UNORDERED || self.windows.iter().any(is_next),
            filling_bytes: self.filling_bytes,
            unread_bytes: self.unread_bytes,
        }
    }

    /// Makes room for a chunk that was requested, and returns the attempt that is clear to send.
    pub fn clear_to_send(&mut self, now: Time, request: &Request, pool: &Pool) -> Option<Attempt> {
        let window = window(&mut self.windows, request.channel);
        let place = window.find(request.chunk).ok()?;
        let slot = &mut window.slots[place];
        slot.stage = Stage::Filling(Partial::new(slot.len, pool));
        self.filling_bytes += u64::from(slot.len);
        self.requests -= 1;
        self.last_progress = now;
        let chunk = ChunkName::new(request.channel, request.chunk.wire());
        Some(Attempt { chunk, number: slot.attempt? })
    }

    /// If the sender has stalled, throws away every cleared chunk that is not whole, and gives
    /// `on_revoked` the next attempt for each.
    pub fn revoke_if_stalled(
        &mut self,
        now: Time,
        pool: &Pool,
        mut on_revoked: impl FnMut(Attempt),
    ) -> Progress {
        if self.filling_bytes == 0 {
            return Progress::Finished;
        }
        if now - self.last_progress < STALL_TIMEOUT {
            return Progress::Filling;
        }
        let mut revoked = Vec::new();
        for window in &mut self.windows {
            for slot in &mut window.slots {
                if let (Stage::Filling(_), Some(attempt)) = (&slot.stage, &mut slot.attempt) {
                    *attempt = attempt.wrapping_add(1);
                    let chunk = ChunkName::new(window.channel, slot.number.wire());
                    on_revoked(Attempt { chunk, number: *attempt });
                    revoked.push(mem::replace(&mut slot.stage, Stage::Revoked));
                }
            }
        }
        self.requests += revoked.len();
        pool.deferrer().discard(revoked);
        Progress::Revoked(mem::take(&mut self.filling_bytes))
    }

    /// The lengths of the cleared chunks that have not been delivered.
    pub fn undelivered_bytes(&self) -> u64 {
        let slots = self.windows.iter().flat_map(|window| &window.slots);
        let whole =
            slots.filter(|slot| slot.attempt.is_some() && matches!(slot.stage, Stage::Whole(_)));
        self.filling_bytes + whole.map(|slot| u64::from(slot.len)).sum::<u64>()
    }

    /// Each channel's first chunk that has not been delivered.
    pub fn watermarks(&self) -> impl Iterator<Item = ChunkName> {
        self.windows.iter().map(|window| ChunkName::new(window.channel, window.next.wire()))
    }

    pub fn shrink(&mut self) {
        self.windows.iter_mut().for_each(|window| window.slots.shrink_to_fit());
    }
}

#[inline(always)]
fn window(windows: &mut Vec<Window>, channel: Channel) -> &mut Window {
    match windows.iter().position(|window| window.channel == channel) {
        Some(index) => &mut windows[index],
        None => add_window(windows, channel),
    }
}

#[cold]
fn add_window(windows: &mut Vec<Window>, channel: Channel) -> &mut Window {
    windows.reserve_exact(1);
    windows.push(Window { channel, next: ChunkNumber::FIRST, slots: VecDeque::new() });
    windows.last_mut().expect("it has just been added")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Receiver {
        reassembly: Reassembly,
    }

    impl Receiver {
        /// Feeds the first `have` bytes of a chunk, and returns the lengths of those delivered.
        fn feed(
            &mut self,
            channel: Channel,
            chunk: u64,
            (have, len): (u32, u32),
            rendezvous: bool,
        ) -> Result<Vec<u32>, DropReason> {
            let chunk = (ChunkNumber::FIRST + chunk).wire();
            let head = FragmentHead { channel, chunk, len, offset: 0, bundled: false, rendezvous };
            let (mut inbox, bytes) = (Inbox::default(), vec![0; have as usize]);
            self.reassembly.on_fragment(
                Time(0),
                &head,
                &bytes,
                &Pool::default(),
                (&mut inbox, ()),
            )?;
            Ok(std::iter::from_fn(|| inbox.pop_chunk())
                .map(|((), chunk)| chunk.charge().len)
                .collect())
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
        let refused = |chunk, len, rendezvous| {
            Receiver::default().feed(Channel::DEFAULT, chunk, (1, len), rendezvous)
        };
        for outcome in
            [refused(0, 40_000, false), refused(0, 1 << 30, true), refused(5_000, 1, false)]
        {
            assert_eq!(outcome, Err(DropReason::Violation));
        }
    }

    #[test]
    fn a_stale_request_does_not_revive_a_revoked_chunk() {
        let (mut receiver, chunk, pool) =
            (Receiver::default(), ChunkNumber::FIRST, Pool::default());
        let (channel, reassembly) = (Channel::DEFAULT, &mut receiver.reassembly);
        let first = Attempt { chunk: ChunkName::new(channel, chunk.wire()), number: 0 };
        let second = Attempt { number: 1, ..first };
        reassembly.on_request(first, 500).unwrap();
        reassembly
            .clear_to_send(Time(0), &Request { peer: 0, channel, chunk, len: 500 }, &pool)
            .unwrap();
        let progress = reassembly
            .revoke_if_stalled(Time(0) + STALL_TIMEOUT, &pool, |next| assert_eq!(next, second));
        assert_eq!(progress, Progress::Revoked(500));
        assert_eq!(reassembly.on_request(first, 500), Ok(None));
        assert_eq!(receiver.feed(channel, 0, (500, 500), true), Err(DropReason::NotAdmitted));
        assert_eq!(receiver.reassembly.on_request(second, 500), Ok(Some(chunk)));
    }
}
