//! One channel's queue of chunks.

use std::collections::VecDeque;
use std::ops::Range;

use super::ticket::Remainder;
use super::{Allowance, Content};
use crate::crypto::Payload;
use crate::limits::{BASE_CREDIT, CHUNK_WINDOW, MAX_CREDITED_BYTES, credit_cost};
use crate::sequence::ChunkNumber;
use crate::wire::{Admission, Ask, ChunkName, FragmentHead, bundle};
use crate::{Channel, Message, Pool};

/// Admission is asked for this many chunks ahead, so that its round trip costs no time.
const ASK_AHEAD: usize = 256;

/// What entitles a chunk to the receiver's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Funding {
    Nothing,
    Credit,
    Asked,
    Admitted,
}

#[derive(Debug)]
struct Chunk {
    serial: u64,
    content: Content,
    funding: Funding,
    attempt: u16,
    sent: u32,
    /// A count is enough, since each byte is in one frame, or in the resend queue, at a time.
    acked: u32,
}

/// The part of a chunk that one frame carries, or a run of frames.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub(super) lane: u16,
    attempt: u16,
    chunk: ChunkNumber,
    offset: u32,
    len: u32,
}

impl Extent {
    fn range(&self) -> Range<u32> {
        self.offset..self.offset + self.len
    }

    /// The extents of `room` bytes that a run is made of.
    #[inline]
    pub fn pieces(self, room: u32) -> impl ExactSizeIterator<Item = Self> {
        (0..self.len / room).map(move |index| Self {
            offset: self.offset + index * room,
            len: room,
            ..self
        })
    }

    /// Takes in a extent that begins where this one ends. Returns false for any other.
    #[inline]
    pub fn absorb(&mut self, next: &Self) -> bool {
        let follows = (self.chunk, self.lane, self.attempt, self.range().end)
            == (next.chunk, next.lane, next.attempt, next.offset);
        self.len += if follows { next.len } else { 0 };
        follows
    }

    /// Cuts the extent down to `room`, and returns the rest if there is any.
    pub(super) fn split_off(&mut self, room: u32) -> Option<Self> {
        let rest = self.len.checked_sub(room).filter(|rest| *rest > 0)?;
        self.len = room;
        Some(Self { offset: self.offset + room, len: rest, ..*self })
    }
}

/// What an outbox wants in the next frame.
#[derive(Debug)]
pub(crate) enum Next {
    New(Extent),
    Resent(Extent),
    Ask(Ask),
}

#[derive(Debug)]
pub(super) struct Lane {
    index: u16,
    channel: Channel,
    chunks: VecDeque<Chunk>,
    first: ChunkNumber,
    /// The place of the first chunk that has unsent bytes.
    cursor: usize,
    /// No chunk before this one waits to be asked for ahead of its turn.
    next_to_ask: ChunkNumber,
    unacked_bytes: usize,
}

impl Lane {
    pub fn new(index: u16, channel: Channel) -> Self {
        let (chunks, first) = (VecDeque::new(), ChunkNumber::FIRST);
        Self { index, channel, chunks, first, cursor: 0, next_to_ask: first, unacked_bytes: 0 }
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

    /// The length of the last bundle, if more can still join it.
    pub fn open_bundle_len(&self) -> Option<usize> {
        let last = self
            .chunks
            .back()
            .filter(|last| last.funding == Funding::Nothing && last.content.is_bundle())?;
        Some(last.content.len() as usize)
    }

    /// Adds the message to the last bundle if that is open and has room. Returns the bytes added.
    #[inline(always)]
    pub fn append(
        &mut self,
        message: &Message<'_>,
        bundle_limit: usize,
        pool: &Pool,
    ) -> Option<usize> {
        let last = self.chunks.back_mut().filter(|last| last.funding == Funding::Nothing)?;
        let added = last
            .content
            .append(message, bundle_limit, pool)
            .then(|| bundle::bundled_len(message.len()))?;
        self.unacked_bytes += added;
        Some(added)
    }

    #[inline]
    pub fn push(&mut self, serial: u64, content: Content) {
        self.unacked_bytes += content.len() as usize;
        self.chunks.push_back(Chunk {
            serial,
            content,
            funding: Funding::Nothing,
            attempt: 0,
            sent: 0,
            acked: 0,
        });
    }

    /// The next thing to send, if credit and admission allow. An open bundle stays while `hold`.
    #[inline]
    pub fn next(&mut self, room: u32, allowance: &mut Allowance, hold: bool) -> Option<Next> {
        while let Some(place) = self.place_to_ask() {
            self.next_to_ask = self.first + place as u64 + 1;
            if self.chunks[place].needs_asking() {
                return Some(self.ask(place));
            }
        }
        let (place, is_last) = (self.cursor, self.cursor + 1 == self.chunks.len());
        let chunk = self.chunks.get_mut(place).filter(|_| place < CHUNK_WINDOW)?;
        let len = chunk.content.len();
        match chunk.funding {
            Funding::Credit | Funding::Admitted => {}
            Funding::Asked => return None,
            Funding::Nothing if hold && is_last && chunk.content.is_bundle() => return None,
            Funding::Nothing if allowance.spend(credit_cost(len)) => {
                chunk.funding = Funding::Credit
            }
            // Credit above the base may never come, so such a chunk does not wait for it.
            Funding::Nothing if credit_cost(len) > BASE_CREDIT => return Some(self.ask(place)),
            Funding::Nothing => return None,
        }
        let len = room.min(len - chunk.sent);
        Some(Next::New(self.cut(len)))
    }

    /// Up to `frames` times `room` bytes from the middle of the chunk that is under way.
    #[inline]
    pub fn next_run(&mut self, room: u32, frames: u32) -> Option<Extent> {
        let chunk = self.chunks.get(self.cursor).filter(|chunk| chunk.sent > 0)?;
        let frames = frames.min((chunk.content.len() - chunk.sent - 1) / room);
        (frames > 0 && self.place_to_ask().is_none()).then(|| self.cut(frames * room))
    }

    /// The head and the bytes of a extent, unless it has been overtaken by events.
    #[inline]
    pub fn fragment(&self, extent: &Extent) -> Option<(FragmentHead, Payload<'_>)> {
        let chunk = &self.chunks[self.place_of(extent)?];
        let head = FragmentHead {
            channel: self.channel,
            chunk: extent.chunk.wire(),
            len: chunk.content.len(),
            offset: extent.offset,
            bundled: chunk.content.is_bundle(),
            admitted: chunk.funding == Funding::Admitted,
        };
        Some((head, chunk.content.payload(extent.range())))
    }

    #[inline]
    pub fn on_arrived(&mut self, extent: &Extent) {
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

    pub fn on_admission(&mut self, admission: &Admission) {
        let number = self.first.expand(admission.chunk.number());
        let place = (number - self.first) as usize;
        let Some(chunk) = self.chunks.get_mut(place).filter(|_| number >= self.first) else {
            return;
        };
        match (chunk.funding, admission.granted, admission.attempt.wrapping_sub(chunk.attempt)) {
            (Funding::Asked, true, 0) => chunk.funding = Funding::Admitted,
            (Funding::Asked | Funding::Admitted, false, 1) => {
                self.unacked_bytes += chunk.acked as usize;
                (chunk.funding, chunk.attempt) = (Funding::Nothing, admission.attempt);
                (chunk.sent, chunk.acked) = (0, 0);
                self.cursor = self.cursor.min(place);
                self.next_to_ask = self.next_to_ask.min(number);
            }
            _ => {}
        }
    }

    /// Numbers the chunks for a new session. None of them may have been offered to the old one.
    pub fn renumber(&mut self) {
        (self.first, self.next_to_ask) = (ChunkNumber::FIRST, ChunkNumber::FIRST);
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
    }

    /// The next chunk to look at, if it is near enough to its turn to be asked for.
    #[inline]
    fn place_to_ask(&self) -> Option<usize> {
        let end = self.chunks.len().min(self.cursor + ASK_AHEAD).min(CHUNK_WINDOW);
        Some((self.next_to_ask - self.first) as usize).filter(|place| *place < end)
    }

    fn ask(&mut self, place: usize) -> Next {
        let chunk = &mut self.chunks[place];
        chunk.funding = Funding::Asked;
        let name = ChunkName::new(self.channel, (self.first + place as u64).wire());
        Next::Ask(Ask { chunk: name, attempt: chunk.attempt, len: chunk.content.len() })
    }

    /// The next `len` unsent bytes, of a chunk that is funded.
    #[inline]
    fn cut(&mut self, len: u32) -> Extent {
        let (chunk, number) = (&mut self.chunks[self.cursor], self.first + self.cursor as u64);
        let extent = Extent {
            lane: self.index,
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
        }
    }

    #[inline]
    fn place_of(&self, extent: &Extent) -> Option<usize> {
        let place = extent.chunk.0.checked_sub(self.first.0)? as usize;
        (self.chunks.get(place)?.attempt == extent.attempt).then_some(place)
    }
}

impl Chunk {
    fn is_sent(&self) -> bool {
        self.sent == self.content.len()
    }

    /// Fragments do not say which attempt they belong to, so late ones can complete a later attempt.
    fn may_have_arrived(&self) -> bool {
        self.is_sent() || self.attempt > 0
    }

    fn needs_asking(&self) -> bool {
        self.funding == Funding::Nothing
            && (self.content.len() > MAX_CREDITED_BYTES || self.attempt > 0)
    }
}
