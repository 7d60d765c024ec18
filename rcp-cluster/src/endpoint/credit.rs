//! What bounds the payloads that wait at a receiver.

use std::time::{Duration, Instant};

use super::wire::{CREDIT_BYTES, credit_for};

/// A sender that cannot keep its message waits this long for credit. The receiver may want a later
/// message first, so then it goes on with copies for a while.
const STALL: Duration = Duration::from_millis(10);
const COPIES_PER_STALL: u32 = 1024;

/// Both directions, for one peer.
#[derive(Debug)]
pub(super) struct Credit {
    available: usize,
    /// What receives have taken, and the peer has not been told of.
    owed: usize,
    stalled_since: Option<Instant>,
    copies_left: u32,
}

impl Credit {
    pub fn new() -> Self {
        Self { available: CREDIT_BYTES, owed: 0, stalled_since: None, copies_left: 0 }
    }

    /// Whether a message of this length may go with its payload.
    #[inline]
    pub fn spend(&mut self, len: usize) -> bool {
        self.available.checked_sub(credit_for(len)).map(|rest| self.available = rest).is_some()
    }

    /// Whether a message for which there is no credit should be copied and offered.
    pub fn allows_copy(&mut self) -> bool {
        if self.copies_left == 0
            && self.stalled_since.get_or_insert_with(Instant::now).elapsed() >= STALL
        {
            (self.copies_left, self.stalled_since) = (COPIES_PER_STALL, None);
        }
        self.copies_left.checked_sub(1).map(|rest| self.copies_left = rest).is_some()
    }

    pub fn on_granted(&mut self, bytes: usize) {
        self.available = CREDIT_BYTES.min(self.available.saturating_add(bytes));
        (self.stalled_since, self.copies_left) = (None, 0);
    }

    /// One of the peer's eager messages has been taken. Returns what to grant, if that is due.
    #[inline]
    pub fn on_taken(&mut self, len: usize) -> Option<usize> {
        self.owed += credit_for(len);
        (self.owed >= CREDIT_BYTES / 4).then(|| std::mem::take(&mut self.owed))
    }
}
