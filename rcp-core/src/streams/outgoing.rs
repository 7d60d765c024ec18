//! What has been written to one stream, until its session has delivered it.

use std::collections::VecDeque;

use super::channels::{Channels, Priority};
use super::segment::{HEADER_LEN, Header, SHORT_HEADER_LEN};
use crate::send::SendCredit;
use crate::wire::Flags;
use crate::{Buffer, Message, SendMode, Work};

/// A short write goes ahead of other streams' bulk unless more chunks than this have done so.
const MAX_EXPRESS_CHUNKS: usize = 2;

#[derive(Debug)]
pub(super) struct Outgoing {
    /// The stream's number in its session.
    number: u32,
    credit: SendCredit,
    /// Segments that wait for credit or for their turn. Each begins with room for its header.
    queue: VecDeque<Buffer>,
    queued_bytes: usize,
    /// The last segment waits for further writes.
    is_corked: bool,
    /// How much the session has been given.
    offset: u32,
    /// For each channel, the serial number of the last chunk that has some of that.
    serials: [Option<u64>; 2],
    /// The offset when the stream began to be watched for idleness, if it is.
    watched_from: Option<u32>,
}

impl Outgoing {
    pub fn new(number: u32) -> Self {
        let (credit, queue, queued_bytes, is_corked, offset, serials) = Default::default();
        Self { number, credit, queue, queued_bytes, is_corked, offset, serials, watched_from: None }
    }

    #[inline]
    pub fn number(&self) -> u32 {
        self.number
    }

    pub fn offset(&self) -> u32 {
        self.offset
    }

    /// How much the session has yet to be given.
    #[inline]
    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    pub fn is_blocked(&self) -> bool {
        self.credit.is_blocked()
    }

    /// Whether a segment waits only for its turn, as far as is known.
    #[inline]
    pub fn has_segment(&self) -> bool {
        self.queue.len() > usize::from(self.is_corked)
    }

    /// The last chunk with data on each channel that has had any.
    pub fn last_chunks(&self) -> impl Iterator<Item = (Priority, u64)> + use<> {
        Priority::BOTH.into_iter().zip(self.serials).filter_map(|(it, serial)| Some((it, serial?)))
    }

    /// Whether some of it may be on its way on the bulk channel, and so could be overtaken.
    #[inline]
    pub fn has_bulk_in_flight(&mut self, channels: &mut Channels<'_>) -> bool {
        let serial = &mut self.serials[Priority::Bulk as usize];
        serial.take_if(|serial| channels.is_acked(Priority::Bulk, *serial));
        serial.is_some()
    }

    /// Gives a short write straight to the session, if nothing is in its way.
    #[inline(always)]
    pub fn send_express(
        &mut self,
        data: &[u8],
        mode: SendMode,
        channels: &mut Channels<'_>,
    ) -> Option<Work> {
        let is_clear = self.queue.is_empty()
            && Message::Slice(data).is_bundled()
            && !self.has_bulk_in_flight(channels)
            && channels.unsent_chunks(Priority::Express) <= MAX_EXPRESS_CHUNKS;
        let is_low = is_clear.then(|| self.spend(Priority::Express, data.len()))??;
        let header = Header::Data { offset: None, is_low }.to_bytes(self.number);
        let work = channels.send_express(&header[..SHORT_HEADER_LEN], data, mode);
        self.serials[Priority::Express as usize] = Some(channels.newest(Priority::Express));
        Some(work)
    }

    /// Copies data to the queue.
    pub fn push(&mut self, mut data: &[u8], mode: SendMode, channels: &Channels<'_>) -> Work {
        let (limit, pool) = (channels.outbox().bundle_limit(), channels.pool());
        let (was_corked, segments) = (self.is_corked, self.queue.len());
        (self.is_corked, self.queued_bytes) =
            (mode == SendMode::Cork, self.queued_bytes + data.len());
        while !data.is_empty() {
            if self.queue.back().is_none_or(|last| last.len() >= limit) {
                let mut segment = pool.take(limit.min(HEADER_LEN + data.len()));
                segment.truncate(HEADER_LEN);
                self.queue.push_back(segment);
            }
            let last = self.queue.back_mut().expect("there is one with room");
            let (piece, rest) = data.split_at(data.len().min(limit - last.len()));
            last.grow(piece.len(), limit, pool).copy_from_slice(piece);
            data = rest;
        }
        let has_joined = was_corked && self.is_corked && self.queue.len() == segments;
        if has_joined { Work::None } else { Work::Transmit }
    }

    pub fn uncork(&mut self) {
        self.is_corked = false;
    }

    /// Gives the next segment to the session, and returns its length, unless it must wait.
    pub fn send_segment(
        &mut self,
        priority: Priority,
        channels: &mut Channels<'_>,
    ) -> Option<usize> {
        let len = self.queue.front().filter(|_| self.has_segment())?.len() - HEADER_LEN;
        let offset = Some(self.offset);
        let Some(is_low) = self.spend(priority, len) else {
            if self.credit.announce_blocked() {
                channels.signal(self.number, Header::Blocked, SendMode::Now);
            }
            return None;
        };
        let mut segment = self.queue.pop_front()?;
        segment[..HEADER_LEN]
            .copy_from_slice(&Header::Data { offset, is_low }.to_bytes(self.number));
        channels.send_segment(priority, segment);
        self.serials[priority as usize] = Some(channels.newest(priority));
        self.queued_bytes -= len;
        Some(len)
    }

    /// Returns whether to start calling [`Self::shrink_if_idle`].
    pub fn on_credit(&mut self, limit: u32) -> bool {
        self.credit.raise(limit);
        let is_due = self.credit.has_surplus() && self.watched_from.is_none();
        is_due && self.watched_from.replace(self.offset).is_none()
    }

    /// Gives back memory and credit if nothing has been sent since the last call, and says so.
    pub fn shrink_if_idle(&mut self, channels: &mut Channels<'_>) -> bool {
        if self.watched_from.replace(self.offset) != Some(self.offset) || !self.queue.is_empty() {
            return false;
        }
        self.watched_from = None;
        self.queue.shrink_to_fit();
        let total = self.credit.release_surplus();
        channels.signal(self.number, Header::Release(total), SendMode::Now);
        true
    }

    /// Takes out what is queued, which will never be sent.
    pub fn give_up(&mut self) -> VecDeque<Buffer> {
        (self.queued_bytes, self.is_corked) = (0, false);
        std::mem::take(&mut self.queue)
    }

    /// Pays for the next `len` bytes, and returns whether that leaves little credit.
    #[inline(always)]
    fn spend(&mut self, priority: Priority, len: usize) -> Option<bool> {
        self.credit.spend(priority.cost(len)).then(|| {
            self.offset = self.offset.wrapping_add(len as u32);
            self.credit.flag().has(Flags::BLOCKED)
        })
    }
}
