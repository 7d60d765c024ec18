//! What has come on one stream and waits to be read, and the credit that bounds it.

use std::collections::VecDeque;
use std::mem;

use bytes::BufMut;

use super::channels::{MAX_COPIED, Priority};
use super::deque::pop_front_if;
use crate::limits::{BASE_CREDIT, MAX_BUNDLE_BYTES};
use crate::pool::Spare;
use crate::receive::{CreditBudget, CreditUpdate, ReceiveCredit};
use crate::sequence::CreditMark;
use crate::{Body, Buffer, DropReason, Pool};

/// What the streams of a port share for their unread bytes.
#[derive(Debug)]
pub(super) struct Memory {
    pool: Pool,
    spare: Spare,
    budget: CreditBudget,
}

impl Memory {
    pub fn new(pool: Pool) -> Self {
        Self { pool, spare: Spare::default(), budget: CreditBudget::default() }
    }
}

/// Unread bytes in one buffer.
#[derive(Debug)]
struct Piece {
    buffer: Buffer,
    start: usize,
    /// The credit that comes back once it is read.
    cost: u64,
}

impl Piece {
    #[inline(always)]
    fn new((message, start): (Body<'_>, usize), cost: u64, memory: &mut Memory) -> Self {
        match message {
            Body::Whole(buffer) if buffer.len() > MAX_COPIED => Self { buffer, start, cost },
            short => {
                let mut buffer = memory.spare.take(short.len() - start, &memory.pool);
                buffer.copy_from_slice(&short[start..]);
                Self { buffer, start: 0, cost }
            }
        }
    }

    #[inline]
    fn unread(&self) -> &[u8] {
        &self.buffer[self.start..]
    }
}

/// How much credit the sender has asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Demand {
    /// The base is enough, and news of it can wait for data that goes the other way.
    #[default]
    Base,
    More,
    /// It has given the rest back, which the budget gets once everything is read.
    Released,
}

#[derive(Debug, Default)]
pub(super) struct Incoming {
    pieces: VecDeque<Piece>,
    /// Bulk that has overtaken express data, with its offset.
    early: VecDeque<(u32, Piece)>,
    /// How much has come in order.
    offset: u32,
    end: Option<u32>,
    is_discarding: bool,
    credit: ReceiveCredit,
    demand: Demand,
    /// The limit may have risen enough to tell the sender.
    has_news: bool,
    is_sender_blocked: bool,
    advertised: Option<u32>,
}

impl Incoming {
    pub fn offset(&self) -> u32 {
        self.offset
    }

    /// Whether the finish has come, and all before it.
    #[inline]
    pub fn is_whole(&self) -> bool {
        self.end == Some(self.offset)
    }

    /// The next bytes: `None` if they have yet to come, and empty at the finish.
    #[inline]
    pub fn peek(&self) -> Option<&[u8]> {
        let is_over = || self.is_discarding || self.is_whole();
        self.pieces.front().map(Piece::unread).or_else(|| is_over().then_some(&[]))
    }

    /// Copies the next bytes without taking them, and returns how many that is.
    pub fn copy_to(&self, mut buffer: impl BufMut, limit: usize) -> usize {
        let limit = limit.min(buffer.remaining_mut());
        let mut left = limit;
        for unread in self.pieces.iter().map(Piece::unread) {
            buffer.put_slice(&unread[..unread.len().min(left)]);
            left = left.saturating_sub(unread.len());
            if left == 0 {
                break;
            }
        }
        limit - left
    }

    /// Keeps the bytes of a data message, which begin at `start`.
    #[inline(always)]
    pub fn on_data(
        &mut self,
        (offset, priority): (Option<u32>, Priority),
        (message, start): (Body<'_>, usize),
        memory: &mut Memory,
    ) -> Result<(), DropReason> {
        let offset = offset.unwrap_or(self.offset);
        let (len, is_next) = (message.len() - start, offset == self.offset);
        let cost = priority.cost(len);
        if self.is_whole() || !(is_next || priority == Priority::Bulk) {
            return Err(DropReason::Violation);
        }
        self.credit.charge(cost)?;
        self.credit.on_delivered(cost);
        if !is_next {
            self.early.push_back((offset, Piece::new((message, start), cost, memory)));
            return Ok(());
        }
        self.offset = offset.wrapping_add(len as u32);
        match self.pieces.back_mut() {
            Some(last) if len <= MAX_COPIED && last.buffer.len() + len <= MAX_BUNDLE_BYTES => {
                let room = last.buffer.grow(len, MAX_BUNDLE_BYTES, &memory.pool);
                room.copy_from_slice(&message[start..]);
                last.cost += cost;
            }
            _ => {
                // Most streams never have more than one.
                if self.pieces.capacity() == 0 {
                    self.pieces.reserve_exact(1);
                }
                self.pieces.push_back(Piece::new((message, start), cost, memory));
            }
        }
        if !self.early.is_empty() || self.is_discarding {
            self.sort_out();
        }
        Ok(())
    }

    pub fn on_finish(&mut self, offset: u32) {
        self.end.get_or_insert(offset);
    }

    pub fn on_sender_low(&mut self) {
        self.credit.on_sender_low();
        (self.demand, self.has_news) = (Demand::More, true);
    }

    pub fn on_sender_blocked(&mut self) {
        self.on_sender_low();
        self.is_sender_blocked = true;
    }

    pub fn on_release(&mut self, total: u32) -> Result<(), DropReason> {
        (self.demand, self.is_sender_blocked) = (Demand::Released, false);
        self.credit.on_release(total)
    }

    /// Moves up to `limit` bytes into `buffer`, and returns how many that is.
    #[inline(always)]
    pub fn read(&mut self, mut buffer: impl BufMut, limit: usize, memory: &mut Memory) -> usize {
        let limit = limit.min(buffer.remaining_mut());
        let mut left = limit;
        while left > 0
            && let Some(piece) = self.pieces.front_mut()
        {
            let len = piece.unread().len().min(left);
            buffer.put_slice(&piece.unread()[..len]);
            (piece.start, left) = (piece.start + len, left - len);
            if let Some(read) = pop_front_if(&mut self.pieces, |piece| piece.unread().is_empty()) {
                self.on_consumed(read.cost);
                memory.spare.keep(read.buffer);
            }
        }
        limit - left
    }

    /// Throws away what has come and will come. The sender still gets credit for it.
    pub fn discard(&mut self, memory: &Memory) {
        self.is_discarding = true;
        if !self.pieces.is_empty() {
            let pieces = mem::take(&mut self.pieces);
            self.on_consumed(pieces.iter().map(|piece| piece.cost).sum());
            memory.pool.deferrer().discard(pieces);
        }
    }

    /// The new limit, if it should go in a frame of its own.
    #[inline]
    pub fn poll_credit(&mut self, memory: &mut Memory) -> Option<u32> {
        match self.demand {
            Demand::More => self.poll_piggyback(memory),
            Demand::Released if self.pieces.is_empty() => {
                (self.demand, self.has_news) = (Demand::Base, true);
                self.pieces.shrink_to_fit();
                self.early.shrink_to_fit();
                self.poll_piggyback(memory)
            }
            Demand::Base | Demand::Released => None,
        }
    }

    /// The new limit, if it is worth adding to a frame that leaves anyway.
    #[inline]
    pub fn poll_piggyback(&mut self, memory: &mut Memory) -> Option<u32> {
        mem::take(&mut self.has_news).then(|| self.advertise(memory))?
    }

    /// No more will come. Once all is read, the stream's part of the budget goes back.
    #[inline]
    pub fn repay_if_read(&mut self, memory: &mut Memory) {
        if self.pieces.is_empty() {
            self.early.clear();
            self.credit.repay(&mut memory.budget);
        }
    }

    #[inline(never)]
    fn advertise(&mut self, memory: &mut Memory) -> Option<u32> {
        let first = (CreditMark::FIRST + BASE_CREDIT).wire();
        let limit = self.credit.advertise(&mut memory.budget);
        let has_risen = self.advertised.replace(limit).unwrap_or(first) != limit;
        self.is_sender_blocked &= !has_risen;
        has_risen.then_some(limit)
    }

    #[inline]
    fn on_consumed(&mut self, cost: u64) {
        let is_worthwhile = self.credit.on_consumed(cost) != CreditUpdate::None;
        self.has_news |= is_worthwhile || (self.is_sender_blocked && self.pieces.is_empty());
    }

    /// Moves up the early pieces that are next, and drops what nobody will read.
    #[cold]
    fn sort_out(&mut self) {
        while let Some((_, piece)) = pop_front_if(&mut self.early, |(at, _)| *at == self.offset) {
            self.offset = self.offset.wrapping_add(piece.unread().len() as u32);
            self.pieces.push_back(piece);
        }
        while let Some(piece) = pop_front_if(&mut self.pieces, |_| self.is_discarding) {
            self.on_consumed(piece.cost);
        }
    }
}
