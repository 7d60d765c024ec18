//! Everything that waits to go to one peer. Its channels are served round robin, a frame each.

use std::collections::VecDeque;
use std::mem;

use super::channel_queue::ChannelQueue;
use super::{Completion, Extent, Framing, Next, SendCredit, Ticket, bundle_limit};
use crate::crypto::Payload;
use crate::limits::{CHUNK_WINDOW, MAX_BUNDLE_BYTES};
use crate::wire::{Attempt, ChunkName, FragmentHead};
use crate::{Addr, Cause, Channel, Failure, Medium, Message, Pool, SendMode, Work};

#[derive(Debug)]
pub(crate) struct Outbox {
    queues: Vec<ChannelQueue>,
    /// The places of the queues that have unsent bytes, in the order in which they are served.
    active: VecDeque<u16>,
    resends: VecDeque<Extent>,
    next_serial: u64,
    unacked_bytes: usize,
    /// How many bytes a fragment has in a full frame.
    fragment_room: usize,
    bundle_limit: usize,
    /// Whether the link takes a run of frames in one system call.
    has_offload: bool,
    mode: SendMode,
    /// Chunks with lower serial numbers have been offered to a session, and can go to no other.
    offered: u64,
    completion: Completion,
}

impl Default for Outbox {
    fn default() -> Self {
        Self {
            queues: Vec::new(),
            active: VecDeque::new(),
            resends: VecDeque::new(),
            next_serial: 0,
            unacked_bytes: 0,
            fragment_room: 0,
            bundle_limit: MAX_BUNDLE_BYTES,
            has_offload: false,
            mode: SendMode::Now,
            offered: 0,
            completion: Completion::default(),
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
        !self.active.is_empty() || !self.resends.is_empty()
    }

    /// Whether the channel's count of queued bytes `is_within` its limit, and that of chunks too.
    #[inline]
    pub fn has_room(&self, channel: Channel, is_within: impl FnOnce(usize) -> bool) -> bool {
        self.queue(channel).is_none_or(|queue| {
            is_within(queue.unacked_bytes()) && queue.chunk_count() < 2 * CHUNK_WINDOW
        })
    }

    /// The longest bundle. A chunk of this length leaves no frame half empty.
    #[inline]
    pub fn bundle_limit(&self) -> usize {
        self.bundle_limit
    }

    /// How many of the channel's chunks have yet to be sent whole.
    #[inline]
    pub fn unsent_chunks(&self, channel: Channel) -> usize {
        self.queue(channel).map_or(0, ChannelQueue::unsent_chunks)
    }

    /// The serial numbers of the channel's oldest and newest unacknowledged chunk.
    #[inline]
    pub fn serials(&self, channel: Channel) -> Option<(u64, u64)> {
        self.queue(channel)?.serials()
    }

    /// What will tell the fate of each chunk once the outbox has ended.
    pub fn completion(&self) -> &Completion {
        &self.completion
    }

    /// Adds a short message to the channel's last bundle, if that is corked and has room.
    #[inline(always)]
    pub fn append_corked(&mut self, channel: Channel, message: &Message<'_>, pool: &Pool) -> bool {
        self.mode == SendMode::Cork
            && self.index_of(channel).is_some_and(|index| self.append(index, message, pool))
    }

    #[inline(always)]
    pub fn push(
        &mut self,
        channel: Channel,
        message: &Message<'_>,
        framing: Framing,
        mode: SendMode,
        pool: &Pool,
    ) -> Work {
        let index = self.index_of(channel).unwrap_or_else(|| self.add_queue(channel));
        let was_corked = mem::replace(&mut self.mode, mode) == SendMode::Cork;
        if !self.queues[index].has_unsent() {
            self.active.push_back(index as u16);
        } else if framing == Framing::Bundled && self.append(index, message, pool) {
            return if was_corked && mode == SendMode::Cork { Work::None } else { Work::Transmit };
        }
        self.unacked_bytes += self.queues[index].push(self.next_serial, message, framing, pool);
        self.next_serial += 1;
        match self.queues[index].unsent_chunks() {
            _ if self.active.len() > 1 => Work::Transmit,
            2 if was_corked && mode == SendMode::Cork && self.has_offload => Work::KeepCorked,
            _ => Work::TransmitAndCorkAnew,
        }
    }

    /// Lets a corked bundle go, with this mode at least.
    pub fn uncork(&mut self, mode: SendMode) {
        if self.mode != SendMode::AckNow {
            self.mode = mode;
        }
    }

    /// How the newest message was to be sent.
    #[inline]
    pub fn mode(&self) -> SendMode {
        self.mode
    }

    /// Whether somebody waits for the answer to the frame that has just emptied the queue.
    pub fn wants_immediate_ack(&self) -> bool {
        self.mode == SendMode::AckNow && !self.has_unsent()
    }

    /// Says how many bytes a fragment has in a full frame, so that bundles end with a frame, and
    /// what that travels in.
    #[inline]
    pub fn fit_bundles_to(&mut self, room: usize, medium: Medium) {
        self.has_offload = medium == Medium::Ip;
        if room != self.fragment_room {
            (self.fragment_room, self.bundle_limit) = (room, bundle_limit(room));
        }
    }

    /// What to put in a frame that has `room` bytes for a fragment. Resends go first.
    #[inline]
    pub fn next(&mut self, room: u32, credit: &mut SendCredit) -> Option<Next> {
        self.offered = self.next_serial;
        while let Some(mut extent) = self.resends.pop_front() {
            if self.fragment(&extent).is_some() {
                if let Some(rest) = extent.split_off(room) {
                    self.resends.push_front(rest);
                }
                return Some(Next::Resent(extent));
            }
        }
        for _ in 0..self.active.len() {
            let index = self.active.pop_front()?;
            let queue = &mut self.queues[usize::from(index)];
            let next = queue.next(room, credit, self.mode);
            if queue.has_unsent() {
                self.active.push_back(index);
            }
            if next.is_some() {
                return next;
            }
        }
        None
    }

    /// Takes the bundle that is all there is to send, if it has at most `room` bytes and credit.
    #[inline(always)]
    pub fn take_lone(
        &mut self,
        room: usize,
        credit: &mut SendCredit,
    ) -> Option<(Extent, FragmentHead, &[u8])> {
        let is_alone =
            self.active.len() == 1 && self.resends.is_empty() && self.mode != SendMode::Cork;
        let index = *self.active.front().filter(|_| is_alone)?;
        let lone = self.queues[usize::from(index)].take_lone(room, credit)?;
        self.active.clear();
        self.offered = self.next_serial;
        Some(lone)
    }

    /// Up to `frames` more full fragments of one chunk, if nothing else waits to be sent.
    #[inline]
    pub fn next_run(&mut self, room: u32, frames: u32) -> Option<Extent> {
        let only =
            self.active.front().filter(|_| self.active.len() == 1 && self.resends.is_empty())?;
        self.queues[usize::from(*only)].next_run(room, frames)
    }

    #[inline]
    pub fn fragment(&self, extent: &Extent) -> Option<(FragmentHead, Payload<'_>)> {
        self.queues[usize::from(extent.queue)].fragment(extent)
    }

    #[inline]
    pub fn on_acked(&mut self, extent: &Extent) {
        self.change_queue(extent.queue.into(), |queue| queue.on_acked(extent));
    }

    pub fn on_lost(&mut self, extent: Extent) {
        self.resends.push_back(extent);
    }

    pub fn on_cleared(&mut self, attempt: Attempt) {
        if let Some(index) = self.index_of(attempt.chunk.channel()) {
            self.queues[index].on_cleared(attempt);
        }
    }

    pub fn on_revoked(&mut self, next: Attempt) {
        let Some(index) = self.index_of(next.chunk.channel()) else { return };
        let had_unsent = self.queues[index].has_unsent();
        self.change_queue(index, |queue| queue.on_revoked(next));
        if !had_unsent && self.queues[index].has_unsent() {
            self.active.push_back(index as u16);
        }
    }

    pub fn on_watermark(&mut self, first_missing: ChunkName) {
        if let Some(index) = self.index_of(first_missing.channel()) {
            self.change_queue(index, |queue| queue.on_watermark(first_missing.number()));
        }
    }

    /// A ticket for the newest message of the channel.
    pub fn ticket(&self, peer: Addr, channel: Channel) -> Option<Ticket> {
        let (_, serial) = self.serials(channel)?;
        Some(Ticket::new(peer, channel, serial, self.completion.clone()))
    }

    /// Tickets that between them stand for everything queued.
    pub fn tickets(&self, peer: Addr) -> impl Iterator<Item = Ticket> {
        self.queues.iter().filter_map(move |queue| self.ticket(peer, queue.channel()))
    }

    /// Whether the ticket is from this outbox, and its message has been acknowledged.
    pub fn has_delivered(&self, ticket: &Ticket) -> bool {
        let (channel, serial) = ticket.chunk();
        let oldest = self.serials(channel).map(|(oldest, _)| oldest);
        ticket.belongs_to(&self.completion) && oldest.is_none_or(|oldest| oldest > serial)
    }

    pub fn longest_chunk(&self) -> usize {
        self.queues.iter().map(ChannelQueue::longest_chunk).max().unwrap_or(0)
    }

    /// Takes the queue for the peer's new session, if none of it was offered to the old one.
    pub fn carry_over(&mut self) -> Option<Self> {
        let mut serials = self.queues.iter().filter_map(ChannelQueue::serials);
        let mut carried =
            serials.all(|(oldest, _)| oldest >= self.offered).then(|| mem::take(self))?;
        carried.queues.iter_mut().for_each(ChannelQueue::renumber);
        carried.resends.clear();
        Some(carried)
    }

    /// Settles all tickets: what is still queued has failed.
    pub fn fail(&self, peer: Addr, cause: Cause) -> (Failure, Completion) {
        let remainders: Vec<_> = self.queues.iter().filter_map(ChannelQueue::remainder).collect();
        let in_doubt = remainders.iter().any(|left| left.first < left.first_undelivered);
        let failure = Failure { peer, cause, in_doubt };
        self.completion.set(failure, remainders);
        (failure, self.completion.clone())
    }

    pub fn shrink(&mut self) {
        self.queues.iter_mut().for_each(ChannelQueue::shrink);
        self.resends.shrink_to_fit();
    }

    #[cold]
    fn add_queue(&mut self, channel: Channel) -> usize {
        self.queues.reserve_exact(1);
        self.queues.push(ChannelQueue::new(self.queues.len() as u16, channel));
        self.queues.len() - 1
    }

    #[inline(always)]
    fn append(&mut self, queue: usize, message: &Message<'_>, pool: &Pool) -> bool {
        let added = self.queues[queue].append(message, self.bundle_limit, pool);
        added.inspect(|added| self.unacked_bytes += added).is_some()
    }

    #[inline]
    fn change_queue(&mut self, index: usize, change: impl FnOnce(&mut ChannelQueue)) {
        let queue = &mut self.queues[index];
        self.unacked_bytes -= queue.unacked_bytes();
        change(queue);
        self.unacked_bytes += queue.unacked_bytes();
    }

    #[inline(always)]
    fn index_of(&self, channel: Channel) -> Option<usize> {
        self.queues.iter().position(|queue| queue.channel() == channel)
    }

    #[inline]
    fn queue(&self, channel: Channel) -> Option<&ChannelQueue> {
        self.index_of(channel).map(|index| &self.queues[index])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Outcome;
    use crate::testing::addr;
    use crate::wire::Control;

    fn enqueue(outbox: &mut Outbox, channel: u8, len: usize, mode: SendMode) -> Ticket {
        let (channel, bytes) = (Channel::ordered(channel), vec![channel; len]);
        let message = Message::Slice(&bytes);
        outbox.push(channel, &message, Framing::of(&message), mode, &Pool::default());
        outbox.ticket(addr(1), channel).unwrap()
    }

    fn next_extent(outbox: &mut Outbox, credit: &mut SendCredit) -> Option<Extent> {
        match outbox.next(1000, credit)? {
            Next::New(extent) | Next::Resent(extent) => Some(extent),
            Next::Request(request) => panic!("unexpected {request:?}"),
        }
    }

    #[test]
    fn a_full_corked_bundle_waits_for_the_next_on_udp() {
        let (mut outbox, message) = (Outbox::default(), Message::Slice(&[7; 10_000]));
        outbox.fit_bundles_to(1424, Medium::Ip);
        let work = [(); 5].map(|()| {
            let (channel, pool) = (Channel::DEFAULT, Pool::default());
            outbox.push(channel, &message, Framing::Bundled, SendMode::Cork, &pool)
        });
        let anew = Work::TransmitAndCorkAnew;
        assert_eq!(work, [anew, Work::None, Work::KeepCorked, Work::None, anew]);
    }

    #[test]
    fn corked_messages_share_a_fragment_once_released() {
        let (mut outbox, mut credit) = (Outbox::default(), SendCredit::default());
        (0..10).for_each(|_| drop(enqueue(&mut outbox, 0, 64, SendMode::Cork)));
        assert!(next_extent(&mut outbox, &mut credit).is_none());
        outbox.uncork(SendMode::Now);
        let extent = next_extent(&mut outbox, &mut credit).unwrap();
        assert_eq!(outbox.fragment(&extent).unwrap().1.bytes().len(), 650);
    }

    #[test]
    fn a_short_message_overtakes_a_long_one_on_another_channel() {
        let (mut outbox, mut credit) = (Outbox::default(), SendCredit::default());
        enqueue(&mut outbox, 1, 20_000, SendMode::Now);
        enqueue(&mut outbox, 2, 10, SendMode::Now);
        let extents = [(); 3].map(|()| next_extent(&mut outbox, &mut credit).unwrap());
        assert_eq!(
            extents.map(|extent| outbox.fragment(&extent).unwrap().0.channel.number().unwrap()),
            [1, 2, 1]
        );
    }

    #[test]
    fn a_failure_tells_the_three_outcomes_apart() {
        let (mut outbox, mut credit) = (Outbox::default(), SendCredit::default());
        let mut send = |outbox: &mut Outbox| {
            (enqueue(outbox, 0, 10, SendMode::Now), next_extent(outbox, &mut credit).unwrap())
        };
        let [(first, first_extent), (second, _), (third, third_extent)] =
            [(); 3].map(|()| send(&mut outbox));
        let fourth = enqueue(&mut outbox, 0, 10, SendMode::Now);
        outbox.on_acked(&first_extent);
        outbox.on_acked(&third_extent);
        assert!(outbox.carry_over().is_none());
        assert!(outbox.fail(addr(1), Cause::Silent).0.in_doubt);
        assert_eq!(
            [first, second, third, fourth].map(|ticket| ticket.final_outcome().unwrap()),
            [Outcome::Acknowledged, Outcome::InDoubt, Outcome::InDoubt, Outcome::NotDelivered]
        );
    }

    #[test]
    fn a_revoked_message_starts_again_and_old_acknowledgements_do_not_count() {
        let (mut outbox, mut credit) = (Outbox::default(), SendCredit::default());
        enqueue(&mut outbox, 0, 300_000, SendMode::Now);
        let Some(Next::Request(Control::RequestToSend(first, _))) = outbox.next(1000, &mut credit)
        else {
            panic!("no request")
        };
        outbox.on_cleared(first);
        let extent = next_extent(&mut outbox, &mut credit).unwrap();
        outbox.on_revoked(Attempt { number: 1, ..first });
        outbox.on_acked(&extent);
        assert_eq!(outbox.unacked_bytes(), 300_000);
        let Some(Next::Request(Control::RequestToSend(again, _))) = outbox.next(1000, &mut credit)
        else {
            panic!("no second request")
        };
        assert_eq!(again.number, 1);
        assert!(
            outbox.fail(addr(1), Cause::Silent).0.in_doubt,
            "late fragments may yet complete it"
        );
    }
}
