//! Room for long messages, over all peers. A long message is admitted whole, or waits.

use std::collections::VecDeque;

use crate::sequence::ChunkNumber;
use crate::{Channel, DropReason, Nanos, PeerId, Time};

/// While others wait, an admitted peer that sends nothing for this long loses its admissions.
pub(crate) const STALL: Nanos = Nanos::from_millis(250);
const MIN_BUDGET: u64 = 256 << 20;
/// A peer with this much waiting for the application gains nothing by sending more.
const UNREAD_PER_PEER: u64 = 4 << 20;
const MAX_WAITING: usize = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub peer: PeerId,
    pub channel: Channel,
    pub chunk: ChunkNumber,
    pub len: u32,
}

/// What the asking peer already has.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Standing {
    /// The message can be delivered as soon as it is whole.
    pub is_next: bool,
    pub filling_bytes: u64,
    pub unread_bytes: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    Admit,
    /// It must wait, but those behind it need not.
    Pass,
    /// It must wait for room, and so must those behind it, or it might wait for ever.
    Block,
}

#[derive(Debug)]
pub(crate) struct Admissions {
    budget: u64,
    max_message: u64,
    used: u64,
    waiting: VecDeque<Request>,
    /// Something has happened that may let a waiting request in.
    changed: bool,
    stall_check: Time,
}

impl Admissions {
    pub fn new(max_message: usize) -> Self {
        let max_message = max_message as u64;
        let budget = MIN_BUDGET.max(3 * max_message);
        Self {
            budget,
            max_message,
            used: 0,
            waiting: VecDeque::new(),
            changed: false,
            stall_check: Time::NEVER,
        }
    }

    pub fn check_room_to_wait(&self) -> Result<(), DropReason> {
        if self.waiting.len() < MAX_WAITING { Ok(()) } else { Err(DropReason::NoRoom) }
    }

    pub fn enqueue(&mut self, request: Request) {
        self.waiting.push_back(request);
        self.changed = true;
    }

    /// Admitted bytes have been read or given up; with none, a peer's standing has improved.
    #[inline]
    pub fn release(&mut self, bytes: u64) {
        self.used -= bytes;
        self.changed |= !self.waiting.is_empty();
    }

    pub fn has_changed(&self) -> bool {
        self.changed
    }

    /// Goes through the waiting requests in order. `consider` looks up the standing of each,
    /// asks [`Self::decide`], and acts on the answer.
    pub fn review(&mut self, now: Time, mut consider: impl FnMut(&Self, &Request) -> Decision) {
        let mut place = 0;
        while let Some(&request) = self.waiting.get(place) {
            match consider(self, &request) {
                Decision::Admit => {
                    self.used += u64::from(request.len);
                    self.waiting.remove(place);
                }
                Decision::Pass => place += 1,
                Decision::Block => break,
            }
        }
        self.changed = false;
        self.stall_check = if self.waiting.is_empty() {
            Time::NEVER
        } else {
            self.stall_check.min(now + STALL / 2)
        };
    }

    pub fn decide(&self, len: u32, standing: Standing) -> Decision {
        let len = u64::from(len);
        let over_its_share = standing.filling_bytes + len > self.budget / 2;
        // Messages that wait for an earlier one leave room for it, so one can always be finished.
        let reserve = if standing.is_next { 0 } else { self.max_message };
        if over_its_share || standing.unread_bytes >= UNREAD_PER_PEER {
            Decision::Pass
        } else if self.used + len + reserve <= self.budget {
            Decision::Admit
        } else if standing.is_next {
            Decision::Block
        } else {
            Decision::Pass
        }
    }

    /// When to look for stalled admissions.
    pub fn deadline(&self) -> Time {
        self.stall_check
    }

    pub fn on_stall_check(&mut self) {
        (self.stall_check, self.changed) = (Time::NEVER, true);
    }

    /// Sends a peer that has wasted its turn to the back of the queue.
    pub fn demote(&mut self, peer: PeerId) {
        self.waiting.make_contiguous().sort_by_key(|request| request.peer == peer);
    }

    pub fn forget(&mut self, peer: PeerId) {
        self.waiting.retain(|request| request.peer != peer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESSAGE: u32 = 64 << 20;
    const NEXT: Standing = Standing { is_next: true, filling_bytes: 0, unread_bytes: 0 };

    #[test]
    fn messages_out_of_turn_leave_room_for_one_that_is_next() {
        let admissions =
            Admissions { used: 3 * u64::from(MESSAGE), ..Admissions::new(MESSAGE as usize) };
        assert_eq!(admissions.decide(1, Standing::default()), Decision::Pass);
        assert_eq!(admissions.decide(MESSAGE, NEXT), Decision::Admit);
        assert_eq!(admissions.decide(MESSAGE + 1, NEXT), Decision::Block);
    }

    #[test]
    fn one_peer_gets_half_the_budget_at_most_and_holds_up_nobody() {
        let greedy = Standing { filling_bytes: 2 * u64::from(MESSAGE), ..NEXT };
        assert_eq!(Admissions::new(MESSAGE as usize).decide(1, greedy), Decision::Pass);
    }
}
