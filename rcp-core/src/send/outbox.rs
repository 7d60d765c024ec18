//! Everything that waits to go to one peer. Its channels take turns, a frame each.

use std::collections::VecDeque;
use std::mem;

use super::lane::Lane;
use super::ticket::Ending;
use super::{Allowance, Content, Extent, Fate, Next, Ticket, bundle_limit};
use crate::crypto::Payload;
use crate::limits::{CHUNK_WINDOW, MAX_BUNDLE_BYTES};
use crate::wire::{Admission, ChunkName, FragmentHead};
use crate::{Addr, Cause, Channel, Failure, Message, Pool, Work};

/// How soon a message should leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendMode {
    /// A short message may wait for company, until the held ones are released.
    Cork,
    /// As soon as the window allows.
    Now,
    /// The same, and the peer is asked to acknowledge it without delay.
    AckNow,
}

#[derive(Debug)]
pub(crate) struct Outbox {
    lanes: Vec<Lane>,
    /// The lanes that have unsent bytes, in the order of their turns.
    turns: VecDeque<u16>,
    resends: VecDeque<Extent>,
    next_serial: u64,
    unacked_bytes: usize,
    /// How many bytes a fragment has in a full frame.
    fragment_room: usize,
    bundle_limit: usize,
    mode: SendMode,
    /// Some of what is queued has been offered to a session, and can go to no other.
    committed: bool,
    fate: Fate,
}

impl Default for Outbox {
    fn default() -> Self {
        Self {
            lanes: Vec::new(),
            turns: VecDeque::new(),
            resends: VecDeque::new(),
            next_serial: 0,
            unacked_bytes: 0,
            fragment_room: 0,
            bundle_limit: MAX_BUNDLE_BYTES,
            mode: SendMode::Now,
            committed: false,
            fate: Fate::default(),
        }
    }
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.unacked_bytes == 0
    }

    pub fn unacked_bytes(&self) -> usize {
        self.unacked_bytes
    }

    pub fn has_unsent(&self) -> bool {
        !self.turns.is_empty() || !self.resends.is_empty()
    }

    pub fn fate(&self) -> &Fate {
        &self.fate
    }

    /// Whether the channel has less than `limit` queued, and not too many chunks.
    #[inline]
    pub fn has_room(&self, channel: Channel, limit: usize) -> bool {
        self.lane(channel).is_none_or(|lane| {
            lane.unacked_bytes() < limit && lane.chunk_count() < 2 * CHUNK_WINDOW
        })
    }

    /// How many bytes of a stream fill the open bundle, or else a new one.
    pub fn stream_piece_len(&self) -> usize {
        const PREFIX_LEN: usize = 2;
        let open = self.lane(Channel::DEFAULT).and_then(Lane::open_bundle_len);
        let left = open.map_or(0, |len| self.bundle_limit.saturating_sub(len));
        (if left > PREFIX_LEN { left } else { self.bundle_limit }) - PREFIX_LEN
    }

    /// Adds a short message to the channel's last bundle, if that is held for company and has room.
    #[inline(always)]
    pub fn append_corked(&mut self, channel: Channel, message: &Message<'_>, pool: &Pool) -> bool {
        self.mode == SendMode::Cork
            && self.index_of(channel).is_some_and(|index| self.append(index, message, pool))
    }

    #[inline]
    pub fn push(
        &mut self,
        channel: Channel,
        message: Message<'_>,
        bundled: bool,
        mode: SendMode,
        pool: &Pool,
    ) -> Work {
        let index = self.index_of(channel).unwrap_or_else(|| {
            self.lanes.reserve_exact(1);
            self.lanes.push(Lane::new(self.lanes.len() as u16, channel));
            self.lanes.len() - 1
        });
        let was_held = mem::replace(&mut self.mode, mode) == SendMode::Cork;
        if bundled && self.append(index, &message, pool) {
            return if was_held && mode == SendMode::Cork { Work::None } else { Work::Transmit };
        }
        let lane = &mut self.lanes[index];
        if !lane.has_unsent() {
            self.turns.push_back(index as u16);
        }
        let content = Content::new(message, bundled, pool);
        self.unacked_bytes += content.len() as usize;
        lane.push(self.next_serial, content);
        self.next_serial += 1;
        if self.turns.len() == 1 { Work::TransmitAndCorkAnew } else { Work::Transmit }
    }

    /// Ends any holding.
    pub fn hasten(&mut self, mode: SendMode) {
        if self.mode != SendMode::AckNow {
            self.mode = mode;
        }
    }

    /// Whether somebody waits for the answer to the frame that has just emptied the queue.
    pub fn is_awaited(&self) -> bool {
        self.mode == SendMode::AckNow && !self.has_unsent()
    }

    /// Says how many bytes a fragment has in a full frame, so that bundles end with a frame.
    #[inline]
    pub fn fit_bundles_to(&mut self, room: usize) {
        if room != self.fragment_room {
            (self.fragment_room, self.bundle_limit) = (room, bundle_limit(room));
        }
    }

    /// What to put in a frame that has `room` bytes for a fragment. Resends go first.
    #[inline]
    pub fn next(&mut self, room: u32, allowance: &mut Allowance) -> Option<Next> {
        self.committed |= !self.is_empty();
        while let Some(mut extent) = self.resends.pop_front() {
            if self.fragment(&extent).is_some() {
                if let Some(rest) = extent.split_off(room) {
                    self.resends.push_front(rest);
                }
                return Some(Next::Resent(extent));
            }
        }
        for _ in 0..self.turns.len() {
            let index = self.turns.pop_front()?;
            let lane = &mut self.lanes[usize::from(index)];
            let next = lane.next(room, allowance, self.mode == SendMode::Cork);
            if lane.has_unsent() {
                self.turns.push_back(index);
            }
            if next.is_some() {
                return next;
            }
        }
        None
    }

    /// Up to `frames` more full fragments of one chunk, if nothing else waits for a turn.
    #[inline]
    pub fn next_run(&mut self, room: u32, frames: u32) -> Option<Extent> {
        let only =
            self.turns.front().filter(|_| self.turns.len() == 1 && self.resends.is_empty())?;
        self.lanes[usize::from(*only)].next_run(room, frames)
    }

    #[inline]
    pub fn fragment(&self, extent: &Extent) -> Option<(FragmentHead, Payload<'_>)> {
        self.lanes[usize::from(extent.lane)].fragment(extent)
    }

    #[inline]
    pub fn on_arrived(&mut self, extent: &Extent) {
        self.change_lane(extent.lane.into(), |lane| lane.on_arrived(extent));
    }

    pub fn on_lost(&mut self, extent: Extent) {
        self.resends.push_back(extent);
    }

    pub fn on_admission(&mut self, admission: &Admission) {
        let Some(index) = self.index_of(admission.chunk.channel()) else { return };
        let had_unsent = self.lanes[index].has_unsent();
        self.change_lane(index, |lane| lane.on_admission(admission));
        if !had_unsent && self.lanes[index].has_unsent() {
            self.turns.push_back(index as u16);
        }
    }

    pub fn on_watermark(&mut self, first_missing: ChunkName) {
        if let Some(index) = self.index_of(first_missing.channel()) {
            self.change_lane(index, |lane| lane.on_watermark(first_missing.number()));
        }
    }

    /// A ticket for the newest message of the channel.
    pub fn ticket(&self, peer: Addr, channel: Channel) -> Option<Ticket> {
        let (_, serial) = self.lane(channel)?.serials()?;
        Some(Ticket { peer, channel, serial, fate: self.fate.clone() })
    }

    /// Tickets that between them stand for everything queued.
    pub fn tickets(&self, peer: Addr) -> impl Iterator<Item = Ticket> {
        self.lanes.iter().filter_map(move |lane| self.ticket(peer, lane.channel()))
    }

    pub fn is_pending(&self, ticket: &Ticket) -> bool {
        self.lane(ticket.channel)
            .and_then(Lane::serials)
            .is_some_and(|(oldest, _)| oldest <= ticket.serial)
    }

    pub fn longest_chunk(&self) -> usize {
        self.lanes.iter().map(Lane::longest_chunk).max().unwrap_or(0)
    }

    /// Takes the queue for a new session with the same address, if none of it was meant for the old.
    pub fn carry_over(&mut self) -> Option<Self> {
        let mut carried = (!self.committed).then(|| mem::take(self))?;
        carried.lanes.iter_mut().for_each(Lane::renumber);
        carried.resends.clear();
        Some(carried)
    }

    /// Gives up whatever is queued, and settles all tickets.
    pub fn end(&mut self, peer: Addr, cause: Cause) -> (Failure, Fate) {
        let Self { lanes, fate, .. } = mem::take(self);
        let remainders: Vec<_> = lanes.iter().filter_map(Lane::remainder).collect();
        let in_doubt = remainders.iter().any(|left| left.first < left.first_undelivered);
        let failure = Failure { peer, cause, in_doubt };
        fate.0.get_or_init(|| Ending { failure, remainders });
        (failure, fate)
    }

    pub fn shrink(&mut self) {
        self.lanes.iter_mut().for_each(Lane::shrink);
        self.resends.shrink_to_fit();
    }

    #[inline(always)]
    fn append(&mut self, lane: usize, message: &Message<'_>, pool: &Pool) -> bool {
        let added = self.lanes[lane].append(message, self.bundle_limit, pool);
        added.inspect(|added| self.unacked_bytes += added).is_some()
    }

    #[inline]
    fn change_lane(&mut self, index: usize, change: impl FnOnce(&mut Lane)) {
        let lane = &mut self.lanes[index];
        self.unacked_bytes -= lane.unacked_bytes();
        change(lane);
        self.unacked_bytes += lane.unacked_bytes();
        self.committed &= self.unacked_bytes > 0;
    }

    #[inline]
    fn index_of(&self, channel: Channel) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.channel() == channel)
    }

    #[inline]
    fn lane(&self, channel: Channel) -> Option<&Lane> {
        self.index_of(channel).map(|index| &self.lanes[index])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Outcome;
    use crate::testing::addr;

    fn queue(outbox: &mut Outbox, channel: u8, len: usize, mode: SendMode) -> Ticket {
        let (channel, bytes) = (Channel::ordered(channel), vec![channel; len]);
        let message = Message::Slice(&bytes);
        let bundled = message.is_bundled();
        outbox.push(channel, message, bundled, mode, &Pool::default());
        outbox.ticket(addr(1), channel).unwrap()
    }

    fn next_extent(outbox: &mut Outbox, allowance: &mut Allowance) -> Option<Extent> {
        match outbox.next(1000, allowance)? {
            Next::New(extent) | Next::Resent(extent) => Some(extent),
            Next::Ask(ask) => panic!("unexpected {ask:?}"),
        }
    }

    #[test]
    fn held_messages_share_a_fragment_once_released() {
        let (mut outbox, mut allowance) = (Outbox::default(), Allowance::default());
        (0..10).for_each(|_| drop(queue(&mut outbox, 0, 64, SendMode::Cork)));
        assert!(next_extent(&mut outbox, &mut allowance).is_none());
        outbox.hasten(SendMode::Now);
        let extent = next_extent(&mut outbox, &mut allowance).unwrap();
        assert_eq!(outbox.fragment(&extent).unwrap().1.bytes().len(), 650);
    }

    #[test]
    fn a_short_message_overtakes_a_long_one_on_another_channel() {
        let (mut outbox, mut allowance) = (Outbox::default(), Allowance::default());
        queue(&mut outbox, 1, 20_000, SendMode::Now);
        queue(&mut outbox, 2, 10, SendMode::Now);
        let extents = [(); 3].map(|()| next_extent(&mut outbox, &mut allowance).unwrap());
        assert_eq!(
            extents.map(|extent| outbox.fragment(&extent).unwrap().0.channel.number().unwrap()),
            [1, 2, 1]
        );
    }

    #[test]
    fn an_ending_tells_the_three_outcomes_apart() {
        let (mut outbox, mut allowance) = (Outbox::default(), Allowance::default());
        let mut send = |outbox: &mut Outbox| {
            (queue(outbox, 0, 10, SendMode::Now), next_extent(outbox, &mut allowance).unwrap())
        };
        let [(first, first_extent), (second, _), (third, third_extent)] =
            [(); 3].map(|()| send(&mut outbox));
        let fourth = queue(&mut outbox, 0, 10, SendMode::Now);
        outbox.on_arrived(&first_extent);
        outbox.on_arrived(&third_extent);
        assert!(outbox.carry_over().is_none());
        assert!(outbox.end(addr(1), Cause::Silent).0.in_doubt);
        assert_eq!(
            [first, second, third, fourth].map(|ticket| ticket.final_outcome().unwrap()),
            [Outcome::Acknowledged, Outcome::InDoubt, Outcome::InDoubt, Outcome::NotDelivered]
        );
    }

    #[test]
    fn a_revoked_message_starts_again_and_old_acknowledgements_do_not_count() {
        let (mut outbox, mut allowance) = (Outbox::default(), Allowance::default());
        queue(&mut outbox, 0, 300_000, SendMode::Now);
        let Some(Next::Ask(ask)) = outbox.next(1000, &mut allowance) else { panic!("no request") };
        outbox.on_admission(&Admission { chunk: ask.chunk, attempt: 0, granted: true });
        let extent = next_extent(&mut outbox, &mut allowance).unwrap();
        outbox.on_admission(&Admission { chunk: ask.chunk, attempt: 1, granted: false });
        outbox.on_arrived(&extent);
        assert_eq!(outbox.unacked_bytes(), 300_000);
        assert!(
            matches!(outbox.next(1000, &mut allowance), Some(Next::Ask(again)) if again.attempt == 1)
        );
        assert!(
            outbox.end(addr(1), Cause::Silent).0.in_doubt,
            "late fragments may yet complete it"
        );
    }
}
