//! A timer for things that are repeated ever more rarely.

use crate::{Nanos, Time};

#[derive(Debug)]
pub(super) struct Backoff {
    due: Time,
    pause: Nanos,
    repeats: u32,
}

impl Backoff {
    pub const STOPPED: Self = Self { due: Time::NEVER, pause: Nanos::ZERO, repeats: 0 };

    /// First due at `due`, and next after `pause`.
    pub fn new(due: Time, pause: Nanos) -> Self {
        Self { due, pause, repeats: 0 }
    }

    pub fn deadline(&self) -> Time {
        self.due
    }

    /// If it is due, doubles the pause up to `longest` and returns how often it has fired before.
    pub fn fire(&mut self, now: Time, longest: Nanos) -> Option<u32> {
        let repeats = (self.due <= now).then_some(self.repeats)?;
        let pause = self.pause.min(longest);
        *self = Self { due: now + pause, pause: pause * 2, repeats: repeats.saturating_add(1) };
        Some(repeats)
    }
}
