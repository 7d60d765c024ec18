//! One channel's queue of chunks.

use std::collections::VecDeque;

use super::ticket::Remainder;
use super::{Content, Extent, Framing, SendCredit};
use crate::crypto::Payload;
use crate::limits::{BASE_CREDIT, CHUNK_WINDOW, MAX_EAGER_BYTES, credit_cost};
use crate::pool::Spare;
use crate::sequence::ChunkNumber;
use crate::wire::{Attempt, ChunkName, Control, FragmentHead, bundle};
use crate::{Channel, Message, Pool, SendMode};

/// A rendezvous is requested this many chunks ahead, so that its round trip costs no time.
const REQUEST_AHEAD: usize = 256;

/// Whether the receiver has room for a chunk, and by which of the two protocols.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Queued,
    /// Credit has been spent on it.
    Eager,
    /// It waits for the answer to its request to send.
    Requested,
    /// That answer has come.
    Cleared,
}

#[derive(Debug)]
struct Chunk {
    serial: u64,
    content: Content,
    stage: Stage,
    attempt: u16,
    sent: u32,
    /// A count is enough, since each byte is in one frame, or in the resend queue, at a time.
    acked: u32,
}

/// What an outbox wants in the next frame.
#[derive(Debug)]
pub(crate) enum Next {
    New(Extent),
    Resent(Extent),
    Request(Control),
}

#[derive(Debug)]
pub(super) struct ChannelQueue {
    index: u16,
    channel: Channel,
    chunks: VecDeque<Chunk>,
    first: ChunkNumber,
    /// The place of the first chunk that has unsent bytes.
    cursor: usize,
    /// No chunk before this one still needs a request to send ahead of its turn.
    next_to_request: ChunkNumber,
    unacked_bytes: usize,
    spare: Spare,
}

impl ChannelQueue {
    pub fn new(index: u16, channel: Channel) -> Self {
        let (chunks, first) = (VecDeque::new(), ChunkNumber::FIRST);
        Self {
            index,
            channel,
            chunks,
            first,
            cursor: 0,
            next_to_request: first,
            unacked_bytes: 0,
            spare: Spare::default(),
        }
    }

    pub fn channel(&self) -> Channel {
        self.channel
    }

    pub fn unacked_bytes(&self) -> usize {
        self.unacked_bytes
    }

    pub fn chunk_count(&self) -> usize {
        self.chunks.len()
    }

    pub fn has_unsent(&self) -> bool {
        self.cursor < self.chunks.len()
    }

    /// The serial numbers of the oldest and the newest unacknowledged chunk.
    pub fn serials(&self) -> Option<(u64, u64)> {
        Some((self.chunks.front()?.serial, self.chunks.back()?.serial))
    }

    pub fn longest_chunk(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.content.len() as usize).max().unwrap_or(0)
    }

    pub fn unsent_chunks(&self) -> usize {
        self.chunks.len() - self.cursor
    }

    /// Adds the message to the last bundle if that is open and has room. Returns the bytes added.
    #[inline(always)]
    pub fn append(
        &mut self,
        message: &Message<'_>,
        bundle_limit: usize,
        pool: &Pool,
    ) -> Option<usize> {
        let last = self.chunks.back_mut().filter(|last| last.stage == Stage::Queued)?;
        let added = bundle::bundled_len(message.len());
        last.content.append(message, bundle_limit, pool).then_some(())?;
        self.unacked_bytes += added;
        Some(added)
    }

    /// Begins a chunk with the message. Returns the bytes added.
    #[inline(always)]
    pub fn push(
        &mut self,
        serial: u64,
        message: &Message<'_>,
        framing: Framing,
        pool: &Pool,
    ) -> usize {
        let content = Content::new(message, framing, &mut self.spare, pool);
        let added = content.len() as usize;
        self.unacked_bytes += added;
        self.chunks.push_back(Chunk {
            serial,
            content,
            stage: Stage::Queued,
            attempt: 0,
            sent: 0,
            acked: 0,
        });
        added
    }

    /// The next thing to send, if flow control allows. A corked bundle stays while it is the last.
    #[inline]
    pub fn next(&mut self, room: u32, credit: &mut SendCredit, mode: SendMode) -> Option<Next> {
        while let Some(place) = self.place_to_request() {
            self.next_to_request = self.first + place as u64 + 1;
            if self.chunks[place].needs_rendezvous() {
                return Some(self.request(place));
            }
        }
        let (place, is_last) = (self.cursor, self.cursor + 1 == self.chunks.len());
        let chunk = self.chunks.get_mut(place).filter(|_| place < CHUNK_WINDOW)?;
        let len = chunk.content.len();
        match chunk.stage {
            Stage::Eager | Stage::Cleared => {}
            Stage::Requested => return None,
            Stage::Queued if mode == SendMode::Cork && is_last && chunk.content.is_bundle() => {
                return None;
            }
            Stage::Queued if credit.spend(credit_cost(len)) => chunk.stage = Stage::Eager,
            // Credit above the base may never come, so such a chunk does not wait for it.
            Stage::Queued if credit_cost(len) > BASE_CREDIT => return Some(self.request(place)),
            Stage::Queued => return None,
        }
        let len = room.min(len - chunk.sent);
        Some(Next::New(self.cut(len)))
    }

    /// Takes the only unsent chunk whole, if it is a bundle of at most `room` bytes and has credit.
    #[inline(always)]
    pub fn take_lone(
        &mut self,
        room: usize,
        credit: &mut SendCredit,
    ) -> Option<(Extent, FragmentHead, &[u8])> {
        let is_last = self.cursor + 1 == self.chunks.len() && self.cursor < CHUNK_WINDOW;
        let chunk = self.chunks.back_mut().filter(|it| is_last && it.stage == Stage::Queued)?;
        let Content::Bundle(bytes) = &chunk.content else { return None };
        let (number, len) = (self.first + self.cursor as u64, bytes.len() as u32);
        if bytes.len() > room || !credit.spend(credit_cost(len)) {
            return None;
        }
        (chunk.stage, chunk.sent) = (Stage::Eager, len);
        self.cursor += 1;
        let extent =
            Extent { queue: self.index, attempt: chunk.attempt, chunk: number, offset: 0, len };
        Some((extent, chunk.head(self.channel, &extent), bytes))
    }

    /// Up to `frames` times `room` bytes from the middle of the chunk that is under way.
    #[inline]
    pub fn next_run(&mut self, room: u32, frames: u32) -> Option<Extent> {
        let chunk = self.chunks.get(self.cursor).filter(|chunk| chunk.sent > 0)?;
        let frames = frames.min((chunk.content.len() - chunk.sent - 1) / room);
        (frames > 0 && self.place_to_request().is_none()).then(|| self.cut(frames * room))
    }

    /// The head and the bytes of an extent, unless its chunk is acknowledged or revoked.
    #[inline]
    pub fn fragment(&self, extent: &Extent) -> Option<(FragmentHead, Payload<'_>)> {
        let chunk = &self.chunks[self.place_of(extent)?];
        Some((chunk.head(self.channel, extent), chunk.content.payload(extent.range())))
    }

    #[inline]
    pub fn on_acked(&mut self, extent: &Extent) {
        let Some(place) = self.place_of(extent) else { return };
        self.chunks[place].acked += extent.len;
        self.unacked_bytes -= extent.len as usize;
        // A later chunk is of no use to the receiver until the earlier ones are there too.
        while self.chunks.front().is_some_and(|oldest| oldest.acked == oldest.content.len()) {
            self.pop_oldest();
        }
    }

    /// The receiver has every chunk below this one.
    pub fn on_watermark(&mut self, wire_number: u32) {
        let watermark = self.first.expand(wire_number);
        while self.first < watermark && self.chunks.front().is_some_and(Chunk::is_sent) {
            self.pop_oldest();
        }
    }

    pub fn on_cleared(&mut self, attempt: Attempt) {
        let Some(place) = self.place_named(attempt.chunk) else { return };
        let chunk = &mut self.chunks[place];
        if chunk.stage == Stage::Requested && chunk.attempt == attempt.number {
            chunk.stage = Stage::Cleared;
        }
    }

    /// The receiver has thrown away what it had of the chunk, so it starts again.
    pub fn on_revoked(&mut self, next: Attempt) {
        let Some(place) = self.place_named(next.chunk) else { return };
        let chunk = &mut self.chunks[place];
        if matches!(chunk.stage, Stage::Requested | Stage::Cleared)
            && next.number == chunk.attempt.wrapping_add(1)
        {
            self.unacked_bytes += chunk.acked as usize;
            (chunk.stage, chunk.attempt) = (Stage::Queued, next.number);
            (chunk.sent, chunk.acked) = (0, 0);
            self.cursor = self.cursor.min(place);
            self.next_to_request = self.next_to_request.min(self.first + place as u64);
        }
    }

    /// Numbers the chunks for a new session. None of them may have been offered to the old one.
    pub fn renumber(&mut self) {
        (self.first, self.next_to_request) = (ChunkNumber::FIRST, ChunkNumber::FIRST);
    }

    pub fn remainder(&self) -> Option<Remainder> {
        let first = self.chunks.front()?.serial;
        let last_sent = self.chunks.iter().rfind(|chunk| chunk.may_have_arrived());
        Some(Remainder {
            channel: self.channel,
            first,
            first_undelivered: last_sent.map_or(first, |last| last.serial + 1),
        })
    }

    pub fn shrink(&mut self) {
        self.chunks.shrink_to_fit();
        self.spare = Spare::default();
    }

    /// The next chunk to look at, if it is near enough to its turn to be requested.
    #[inline]
    fn place_to_request(&self) -> Option<usize> {
        let end = self.chunks.len().min(self.cursor + REQUEST_AHEAD).min(CHUNK_WINDOW);
        Some((self.next_to_request - self.first) as usize).filter(|place| *place < end)
    }

    fn request(&mut self, place: usize) -> Next {
        let chunk = &mut self.chunks[place];
        chunk.stage = Stage::Requested;
        let name = ChunkName::new(self.channel, (self.first + place as u64).wire());
        let attempt = Attempt { chunk: name, number: chunk.attempt };
        Next::Request(Control::RequestToSend(attempt, chunk.content.len()))
    }

    /// The next `len` unsent bytes, of a chunk for which the receiver has room.
    #[inline]
    fn cut(&mut self, len: u32) -> Extent {
        let (chunk, number) = (&mut self.chunks[self.cursor], self.first + self.cursor as u64);
        let extent = Extent {
            queue: self.index,
            attempt: chunk.attempt,
            chunk: number,
            offset: chunk.sent,
            len,
        };
        chunk.sent += len;
        if chunk.is_sent() {
            self.skip_sent();
        }
        extent
    }

    fn skip_sent(&mut self) {
        while self.chunks.get(self.cursor).is_some_and(Chunk::is_sent) {
            self.cursor += 1;
        }
    }

    fn pop_oldest(&mut self) {
        if let Some(oldest) = self.chunks.pop_front() {
            self.unacked_bytes -= (oldest.content.len() - oldest.acked) as usize;
            self.first = self.first + 1;
            self.cursor -= 1;
            if let Content::Bundle(buffer) = oldest.content {
                self.spare.keep(buffer);
            }
        }
    }

    fn place_named(&self, name: ChunkName) -> Option<usize> {
        let place = self.first.expand(name.number()).0.checked_sub(self.first.0)? as usize;
        (place < self.chunks.len()).then_some(place)
    }

    #[inline]
    fn place_of(&self, extent: &Extent) -> Option<usize> {
        let place = extent.chunk.0.checked_sub(self.first.0)? as usize;
        (self.chunks.get(place)?.attempt == extent.attempt).then_some(place)
    }
}

impl Chunk {
    #[inline(always)]
    fn head(&self, channel: Channel, extent: &Extent) -> FragmentHead {
        FragmentHead {
            channel,
            chunk: extent.chunk.wire(),
            len: self.content.len(),
            offset: extent.offset,
            bundled: self.content.is_bundle(),
            rendezvous: self.stage == Stage::Cleared,
        }
    }

    fn is_sent(&self) -> bool {
        self.sent == self.content.len()
    }

    /// Fragments do not name their attempt, so late ones can complete a later attempt.
    fn may_have_arrived(&self) -> bool {
        self.is_sent() || self.attempt > 0
    }

    fn needs_rendezvous(&self) -> bool {
        self.stage == Stage::Queued && (self.content.len() > MAX_EAGER_BYTES || self.attempt > 0)
    }
}
