//! Whether a gap in the block that is being filled should wait for its end, where parity can mend it.

use crate::{Nanos, Time};

/// With more segments to send, a gap waits this long at most.
const PATIENCE: Nanos = Nanos::from_millis(25);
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

    pub fn is_worth_waiting_for(&self, now: Time, is_flowing: bool, is_flushing: bool) -> bool {
        let age = now - self.opened;
        if is_flowing {
            age < PATIENCE
        } else {
            self.was_last_busy && !is_flushing && age < BUSY_BLOCK
        }
    }
}
