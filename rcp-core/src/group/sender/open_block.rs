//! Whether a gap in the block that is being filled should wait for the block's end.
//!
//! Until then a lost segment can only be resent, which takes a frame for each segment that any member
//! has lost. Parity takes only as many frames as one member has lost.

use crate::{Nanos, Time};

/// A gap waits at most until its block is this old.
const MAX_WAIT: Nanos = Nanos::from_millis(25);
/// If blocks fill faster than this, a gap waits even if the messages are short and come one by one.
const FAST_BLOCK: Nanos = Nanos::from_millis(1);

#[derive(Debug, Default)]
pub(super) struct OpenBlock {
    opened: Time,
    /// When the sender first ran out of segments in this block.
    paused: Option<Time>,
    was_last_fast: bool,
    /// How long the last block took, if it was sent without a pause.
    last_bulk_time: Option<Nanos>,
}

impl OpenBlock {
    /// A block is full, and the next opens.
    pub fn on_filled(&mut self, now: Time) {
        let took = now - self.opened;
        *self = Self {
            opened: now,
            paused: None,
            was_last_fast: took < FAST_BLOCK,
            last_bulk_time: (self.paused.is_none() && took < MAX_WAIT).then_some(took),
        };
    }

    /// The sender has run out of segments.
    pub fn on_pause(&mut self, now: Time) {
        self.paused.get_or_insert(now);
    }

    /// Until when a gap should wait while more segments are ready to be sent.
    pub fn wait_while_sending(&self) -> Time {
        self.opened + MAX_WAIT
    }

    /// Until when it should wait while the sender has paused. An application that sends bulk is
    /// given the time of one block to come up with its next message.
    pub fn wait_while_paused(&self) -> Time {
        let if_fast = if self.was_last_fast { self.opened + FAST_BLOCK } else { self.opened };
        let if_bulk = self.paused.zip(self.last_bulk_time).map(|(paused, took)| paused + took);
        if_bulk.map_or(if_fast, |until| until.clamp(if_fast, self.wait_while_sending()))
    }
}
