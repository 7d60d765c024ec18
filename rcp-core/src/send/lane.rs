//! One channel's queue of parcels.

use std::collections::VecDeque;
use std::ops::Range;

use super::ticket::Remainder;
use super::{Allowance, Content};
use crate::crypto::Payload;
use crate::limits::{BASE_CREDIT, MAX_CREDITED_BYTES, PARCEL_WINDOW, credit_cost};
use crate::sequence::ParcelNumber;
use crate::wire::{Admission, Ask, ParcelName, SliceHead, pack};
use crate::{Channel, Message, Pool};

/// Admission is asked for this many parcels ahead, so that its round trip costs no time.
const ASK_AHEAD: usize = 256;

/// What entitles a parcel to the receiver's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Funding {
    Nothing,
    Credit,
    Asked,
    Admitted,
}

#[derive(Debug)]
struct Parcel {
    serial: u64,
    content: Content,
    funding: Funding,
    attempt: u16,
    sent: u32,
    /// A count is enough, since each byte is in one frame, or in the resend queue, at a time.
    acked: u32,
}

/// The part of a parcel that one frame carries, or a run of frames.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Chunk {
    pub(super) lane: u16,
    attempt: u16,
    parcel: ParcelNumber,
    offset: u32,
    len: u32,
}

impl Chunk {
    fn range(&self) -> Range<u32> {
        self.offset..self.offset + self.len
    }

    /// The chunks of `room` bytes that a run is made of.
    #[inline]
    pub fn pieces(self, room: u32) -> impl ExactSizeIterator<Item = Self> {
        (0..self.len / room).map(move |index| Self {
            offset: self.offset + index * room,
            len: room,
            ..self
        })
    }

    /// Takes in a chunk that begins where this one ends. Returns false for any other.
    #[inline]
    pub fn absorb(&mut self, next: &Self) -> bool {
        let follows = (self.parcel, self.lane, self.attempt, self.range().end)
            == (next.parcel, next.lane, next.attempt, next.offset);
        self.len += if follows { next.len } else { 0 };
        follows
    }

    /// Cuts the chunk down to `room`, and returns the rest if there is any.
    pub(super) fn split_off(&mut self, room: u32) -> Option<Self> {
        let rest = self.len.checked_sub(room).filter(|rest| *rest > 0)?;
        self.len = room;
        Some(Self { offset: self.offset + room, len: rest, ..*self })
    }
}

/// What an outbox wants in the next frame.
#[derive(Debug)]
pub(crate) enum Next {
    New(Chunk),
    Resent(Chunk),
    Ask(Ask),
}

#[derive(Debug)]
pub(super) struct Lane {
    index: u16,
    channel: Channel,
    parcels: VecDeque<Parcel>,
    first: ParcelNumber,
    /// The place of the first parcel that has unsent bytes.
    cursor: usize,
    /// No parcel before this one waits to be asked for ahead of its turn.
    next_to_ask: ParcelNumber,
    unacked_bytes: usize,
}

impl Lane {
    pub fn new(index: u16, channel: Channel) -> Self {
        let (parcels, first) = (VecDeque::new(), ParcelNumber::FIRST);
        Self { index, channel, parcels, first, cursor: 0, next_to_ask: first, unacked_bytes: 0 }
    }

    pub fn channel(&self) -> Channel {
        self.channel
    }

    pub fn unacked_bytes(&self) -> usize {
        self.unacked_bytes
    }

    pub fn parcel_count(&self) -> usize {
        self.parcels.len()
    }

    pub fn has_unsent(&self) -> bool {
        self.cursor < self.parcels.len()
    }

    /// The serial numbers of the oldest and the newest unacknowledged parcel.
    pub fn serials(&self) -> Option<(u64, u64)> {
        Some((self.parcels.front()?.serial, self.parcels.back()?.serial))
    }

    pub fn longest_parcel(&self) -> usize {
        self.parcels.iter().map(|parcel| parcel.content.len() as usize).max().unwrap_or(0)
    }

    /// The length of the last pack, if more can still join it.
    pub fn open_pack_len(&self) -> Option<usize> {
        let last = self
            .parcels
            .back()
            .filter(|last| last.funding == Funding::Nothing && last.content.is_pack())?;
        Some(last.content.len() as usize)
    }

    /// Adds the message to the last pack if that is open and has room. Returns the bytes added.
    #[inline(always)]
    pub fn append(
        &mut self,
        message: &Message<'_>,
        pack_limit: usize,
        pool: &Pool,
    ) -> Option<usize> {
        let last = self.parcels.back_mut().filter(|last| last.funding == Funding::Nothing)?;
        let added = last
            .content
            .append(message, pack_limit, pool)
            .then(|| pack::packed_len(message.len()))?;
        self.unacked_bytes += added;
        Some(added)
    }

    #[inline]
    pub fn push(&mut self, serial: u64, content: Content) {
        self.unacked_bytes += content.len() as usize;
        self.parcels.push_back(Parcel {
            serial,
            content,
            funding: Funding::Nothing,
            attempt: 0,
            sent: 0,
            acked: 0,
        });
    }

    /// The next thing to send, if credit and admission allow. An open pack stays while `hold`.
    #[inline]
    pub fn next(&mut self, room: u32, allowance: &mut Allowance, hold: bool) -> Option<Next> {
        while let Some(place) = self.place_to_ask() {
            self.next_to_ask = self.first + place as u64 + 1;
            if self.parcels[place].needs_asking() {
                return Some(self.ask(place));
            }
        }
        let (place, is_last) = (self.cursor, self.cursor + 1 == self.parcels.len());
        let parcel = self.parcels.get_mut(place).filter(|_| place < PARCEL_WINDOW)?;
        let len = parcel.content.len();
        match parcel.funding {
            Funding::Credit | Funding::Admitted => {}
            Funding::Asked => return None,
            Funding::Nothing if hold && is_last && parcel.content.is_pack() => return None,
            Funding::Nothing if allowance.spend(credit_cost(len)) => {
                parcel.funding = Funding::Credit
            }
            // Credit above the base may never come, so such a parcel does not wait for it.
            Funding::Nothing if credit_cost(len) > BASE_CREDIT => return Some(self.ask(place)),
            Funding::Nothing => return None,
        }
        let len = room.min(len - parcel.sent);
        Some(Next::New(self.cut(len)))
    }

    /// Up to `frames` times `room` bytes from the middle of the parcel that is under way.
    #[inline]
    pub fn next_run(&mut self, room: u32, frames: u32) -> Option<Chunk> {
        let parcel = self.parcels.get(self.cursor).filter(|parcel| parcel.sent > 0)?;
        let frames = frames.min((parcel.content.len() - parcel.sent - 1) / room);
        (frames > 0 && self.place_to_ask().is_none()).then(|| self.cut(frames * room))
    }

    /// The head and the bytes of a chunk, unless it has been overtaken by events.
    #[inline]
    pub fn slice(&self, chunk: &Chunk) -> Option<(SliceHead, Payload<'_>)> {
        let parcel = &self.parcels[self.place_of(chunk)?];
        let head = SliceHead {
            channel: self.channel,
            parcel: chunk.parcel.wire(),
            len: parcel.content.len(),
            offset: chunk.offset,
            packed: parcel.content.is_pack(),
            admitted: parcel.funding == Funding::Admitted,
        };
        Some((head, parcel.content.payload(chunk.range())))
    }

    #[inline]
    pub fn on_arrived(&mut self, chunk: &Chunk) {
        let Some(place) = self.place_of(chunk) else { return };
        self.parcels[place].acked += chunk.len;
        self.unacked_bytes -= chunk.len as usize;
        // A later parcel is of no use to the receiver until the earlier ones are there too.
        while self.parcels.front().is_some_and(|oldest| oldest.acked == oldest.content.len()) {
            self.pop_oldest();
        }
    }

    /// The receiver has every parcel below this one.
    pub fn on_watermark(&mut self, wire_number: u32) {
        let watermark = self.first.expand(wire_number);
        while self.first < watermark && self.parcels.front().is_some_and(Parcel::is_sent) {
            self.pop_oldest();
        }
    }

    pub fn on_admission(&mut self, admission: &Admission) {
        let number = self.first.expand(admission.parcel.number());
        let place = (number - self.first) as usize;
        let Some(parcel) = self.parcels.get_mut(place).filter(|_| number >= self.first) else {
            return;
        };
        match (parcel.funding, admission.granted, admission.attempt.wrapping_sub(parcel.attempt)) {
            (Funding::Asked, true, 0) => parcel.funding = Funding::Admitted,
            (Funding::Asked | Funding::Admitted, false, 1) => {
                self.unacked_bytes += parcel.acked as usize;
                (parcel.funding, parcel.attempt) = (Funding::Nothing, admission.attempt);
                (parcel.sent, parcel.acked) = (0, 0);
                self.cursor = self.cursor.min(place);
                self.next_to_ask = self.next_to_ask.min(number);
            }
            _ => {}
        }
    }

    /// Numbers the parcels for a new session. None of them may have been offered to the old one.
    pub fn renumber(&mut self) {
        (self.first, self.next_to_ask) = (ParcelNumber::FIRST, ParcelNumber::FIRST);
    }

    pub fn remainder(&self) -> Option<Remainder> {
        let first = self.parcels.front()?.serial;
        let last_sent = self.parcels.iter().rfind(|parcel| parcel.may_have_arrived());
        Some(Remainder {
            channel: self.channel,
            first,
            first_undelivered: last_sent.map_or(first, |last| last.serial + 1),
        })
    }

    pub fn shrink(&mut self) {
        self.parcels.shrink_to_fit();
    }

    /// The next parcel to look at, if it is near enough to its turn to be asked for.
    #[inline]
    fn place_to_ask(&self) -> Option<usize> {
        let end = self.parcels.len().min(self.cursor + ASK_AHEAD).min(PARCEL_WINDOW);
        Some((self.next_to_ask - self.first) as usize).filter(|place| *place < end)
    }

    fn ask(&mut self, place: usize) -> Next {
        let parcel = &mut self.parcels[place];
        parcel.funding = Funding::Asked;
        let name = ParcelName::new(self.channel, (self.first + place as u64).wire());
        Next::Ask(Ask { parcel: name, attempt: parcel.attempt, len: parcel.content.len() })
    }

    /// The next `len` unsent bytes, of a parcel that is funded.
    #[inline]
    fn cut(&mut self, len: u32) -> Chunk {
        let (parcel, number) = (&mut self.parcels[self.cursor], self.first + self.cursor as u64);
        let chunk = Chunk {
            lane: self.index,
            attempt: parcel.attempt,
            parcel: number,
            offset: parcel.sent,
            len,
        };
        parcel.sent += len;
        if parcel.is_sent() {
            self.skip_sent();
        }
        chunk
    }

    fn skip_sent(&mut self) {
        while self.parcels.get(self.cursor).is_some_and(Parcel::is_sent) {
            self.cursor += 1;
        }
    }

    fn pop_oldest(&mut self) {
        if let Some(oldest) = self.parcels.pop_front() {
            self.unacked_bytes -= (oldest.content.len() - oldest.acked) as usize;
            self.first = self.first + 1;
            self.cursor -= 1;
        }
    }

    #[inline]
    fn place_of(&self, chunk: &Chunk) -> Option<usize> {
        let place = chunk.parcel.0.checked_sub(self.first.0)? as usize;
        (self.parcels.get(place)?.attempt == chunk.attempt).then_some(place)
    }
}

impl Parcel {
    fn is_sent(&self) -> bool {
        self.sent == self.content.len()
    }

    /// Slices do not say which attempt they belong to, so late ones can complete a later attempt.
    fn may_have_arrived(&self) -> bool {
        self.is_sent() || self.attempt > 0
    }

    fn needs_asking(&self) -> bool {
        self.funding == Funding::Nothing
            && (self.content.len() > MAX_CREDITED_BYTES || self.attempt > 0)
    }
}
