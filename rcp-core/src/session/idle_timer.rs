//! When to give spare memory back: after a while in which no message has moved.

use std::mem;

use crate::{Nanos, Time};

const QUIET: Nanos = Nanos::from_secs(1);

#[derive(Debug)]
pub(crate) struct IdleTimer {
    due: Time,
    was_active: bool,
}

impl IdleTimer {
    pub const STOPPED: Self = Self { due: Time::NEVER, was_active: false };

    pub fn deadline(&self) -> Time {
        self.due
    }

    /// Buffers have been taken, or may have gone back to the pool.
    #[inline]
    pub fn on_activity(&mut self) {
        self.was_active = true;
    }

    /// Starts a wait, if something has moved and none is under way.
    #[inline]
    pub fn start(&mut self, now: Time) {
        if self.due == Time::NEVER && mem::take(&mut self.was_active) {
            self.due = now + QUIET;
        }
    }

    /// Whether a wait has ended in which nothing moved.
    pub fn fire(&mut self, now: Time) -> bool {
        let has_ended = self.due <= now;
        if has_ended {
            self.due = Time::NEVER;
        }
        has_ended && !self.was_active
    }
}
