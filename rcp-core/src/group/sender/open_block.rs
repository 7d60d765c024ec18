//! Whether a gap in the block that is being filled should wait for its end, where parity can repair it.

use crate::{Nanos, Time};

/// With more segments to send, a gap waits this long at most.
const MAX_WAIT: Nanos = Nanos::from_millis(25);
/// A stream that fills blocks faster than this is worth waiting for even when its queue is empty.
const BUSY_BLOCK: Nanos = Nanos::from_millis(1);

#[derive(Debug, Default)]
pub(super) struct OpenBlock {
    opened: Time,
    was_last_busy: bool,
}

impl OpenBlock {
    /// A block is full, and the next opens.
    pub fn on_filled(&mut self, now: Time) {
        *self = Self { opened: now, was_last_busy: now - self.opened < BUSY_BLOCK };
    }

    /// Until when a gap should wait while more segments are ready to be sent.
    pub fn wait_while_sending(&self) -> Time {
        self.opened + MAX_WAIT
    }

    /// Until when it should wait while the sender has paused.
    pub fn wait_while_paused(&self) -> Time {
        if self.was_last_busy { self.opened + BUSY_BLOCK } else { self.opened }
    }
}
