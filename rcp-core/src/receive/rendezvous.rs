//! The receiver's side of MPI's rendezvous protocol, for all the sessions of a port: a request to
//! send waits until there is room for its whole message.

use std::collections::VecDeque;

use crate::limits::MIN_RENDEZVOUS_BYTES;
use crate::schedule::RunQueue;
use crate::sequence::ChunkNumber;
use crate::{Channel, DropReason, Nanos, Time};

/// While others wait, a cleared peer that sends nothing for this long loses its room.
pub(crate) const STALL_TIMEOUT: Nanos = Nanos::from_millis(250);
const MIN_BUDGET: u64 = 256 << 20;
/// A peer with this much waiting for the application gains nothing by sending more.
const UNREAD_PER_PEER: u64 = 4 << 20;
const MAX_WAITING: usize = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    /// The session's place in its table.
    pub peer: usize,
    pub channel: Channel,
    pub chunk: ChunkNumber,
    pub len: u32,
}

/// What the requesting peer already has.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    /// The message can be delivered as soon as it is whole.
    pub is_next: bool,
    pub filling_bytes: u64,
    pub unread_bytes: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    Clear,
    /// It must wait, but those behind it need not.
    Skip,
    /// It must wait for room, and so must those behind it, or it might wait for ever.
    Block,
}

/// How far a session has got with the chunks that it was cleared to send.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Finished,
    Filling,
    /// It had stalled, and this many bytes have been taken back.
    Revoked(u64),
}

#[derive(Debug)]
pub(crate) struct RendezvousQueue {
    budget: u64,
    max_message: u64,
    used: u64,
    waiting: VecDeque<Request>,
    /// The sessions that may have cleared chunks to finish.
    cleared: RunQueue<usize>,
    changed: bool,
    stall_check: Time,
}

impl RendezvousQueue {
    /// With a `max_message` of zero, every request is a violation.
    pub fn new(max_message: usize) -> Self {
        let max_message = max_message as u64;
        let budget = MIN_BUDGET.max(3 * max_message);
        Self {
            budget,
            max_message,
            used: 0,
            waiting: VecDeque::new(),
            cleared: RunQueue::default(),
            changed: false,
            stall_check: Time::NEVER,
        }
    }

    /// Whether a request for `len` bytes is valid, and has room to wait.
    pub fn check(&self, len: u32) -> Result<(), DropReason> {
        if !(MIN_RENDEZVOUS_BYTES as u64..=self.max_message).contains(&len.into()) {
            return Err(DropReason::Violation);
        }
        if self.waiting.len() < MAX_WAITING { Ok(()) } else { Err(DropReason::NoRoom) }
    }

    pub fn enqueue(&mut self, request: Request) {
        self.waiting.push_back(request);
        self.changed = true;
    }

    /// Bytes that had been cleared have been read or given up.
    #[inline]
    pub fn release(&mut self, bytes: u64) {
        self.used -= bytes;
        self.on_progress();
    }

    /// Something has happened that may let a waiting request in.
    #[inline]
    pub fn on_progress(&mut self) {
        self.changed |= !self.waiting.is_empty();
    }

    pub fn has_changed(&self) -> bool {
        self.changed
    }

    /// Goes through the waiting requests in order. `consider` looks up the usage of each,
    /// asks [`Self::decide`], and acts on the answer.
    pub fn review(&mut self, now: Time, mut consider: impl FnMut(&Self, &Request) -> Decision) {
        let mut place = 0;
        while let Some(&request) = self.waiting.get(place) {
            match consider(self, &request) {
                Decision::Clear => {
                    self.used += u64::from(request.len);
                    self.cleared.push(request.peer);
                    self.waiting.remove(place);
                }
                Decision::Skip => place += 1,
                Decision::Block => break,
            }
        }
        self.changed = false;
        self.stall_check = if self.waiting.is_empty() {
            Time::NEVER
        } else {
            self.stall_check.min(now + STALL_TIMEOUT / 2)
        };
    }

    pub fn decide(&self, len: u32, usage: Usage) -> Decision {
        let len = u64::from(len);
        let over_its_share = usage.filling_bytes + len > self.budget / 2;
        // Messages that wait for an earlier one leave room for it, so one can always be finished.
        let reserve = if usage.is_next { 0 } else { self.max_message };
        if over_its_share || usage.unread_bytes >= UNREAD_PER_PEER {
            Decision::Skip
        } else if self.used + len + reserve <= self.budget {
            Decision::Clear
        } else if usage.is_next {
            Decision::Block
        } else {
            Decision::Skip
        }
    }

    /// When to look for sessions that have stalled.
    pub fn deadline(&self) -> Time {
        self.stall_check
    }

    /// Lets `check` look at each session that has been cleared to send.
    pub fn check_for_stalls(&mut self, mut check: impl FnMut(usize) -> Progress) {
        (self.stall_check, self.changed) = (Time::NEVER, true);
        for _ in 0..self.cleared.len() {
            let Some(peer) = self.cleared.pop() else { break };
            match check(peer) {
                Progress::Finished => {}
                Progress::Filling => self.cleared.push(peer),
                Progress::Revoked(bytes) => {
                    self.used -= bytes;
                    // It has wasted its turn, and goes to the back.
                    self.waiting.make_contiguous().sort_by_key(|request| request.peer == peer);
                }
            }
        }
    }

    pub fn forget(&mut self, peer: usize) {
        self.waiting.retain(|request| request.peer != peer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESSAGE: u32 = 64 << 20;
    const NEXT: Usage = Usage { is_next: true, filling_bytes: 0, unread_bytes: 0 };

    #[test]
    fn messages_out_of_turn_leave_room_for_one_that_is_next() {
        let queue = RendezvousQueue {
            used: 3 * u64::from(MESSAGE),
            ..RendezvousQueue::new(MESSAGE as usize)
        };
        assert_eq!(queue.decide(1, Usage::default()), Decision::Skip);
        assert_eq!(queue.decide(MESSAGE, NEXT), Decision::Clear);
        assert_eq!(queue.decide(MESSAGE + 1, NEXT), Decision::Block);
    }

    #[test]
    fn one_peer_gets_half_the_budget_at_most_and_holds_up_nobody() {
        let greedy = Usage { filling_bytes: 2 * u64::from(MESSAGE), ..NEXT };
        assert_eq!(RendezvousQueue::new(MESSAGE as usize).decide(1, greedy), Decision::Skip);
    }
}
