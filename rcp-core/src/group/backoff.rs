//! A repeating timer with exponential backoff.

use crate::{Nanos, Time};

#[derive(Debug)]
pub(super) struct Backoff {
    due: Time,
    interval: Nanos,
    repeats: u32,
}

impl Backoff {
    pub const STOPPED: Self = Self { due: Time::NEVER, interval: Nanos::ZERO, repeats: 0 };

    /// First due at `due`, and next after `interval`.
    pub fn new(due: Time, interval: Nanos) -> Self {
        Self { due, interval, repeats: 0 }
    }

    pub fn deadline(&self) -> Time {
        self.due
    }

    /// If it is due, doubles the interval up to `longest` and returns how often it has fired before.
    pub fn fire(&mut self, now: Time, longest: Nanos) -> Option<u32> {
        let repeats = (self.due <= now).then_some(self.repeats)?;
        let interval = self.interval.min(longest);
        *self = Self {
            due: now + interval,
            interval: interval * 2,
            repeats: repeats.saturating_add(1),
        };
        Some(repeats)
    }
}
