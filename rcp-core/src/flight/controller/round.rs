//! What one round trip of a flow has shown.

use crate::sequence::FrameNumber;
use crate::{Nanos, Time};

/// A round ends when a frame that was sent after its beginning is acknowledged.
#[derive(Clone, Copy, Debug)]
pub(super) struct Round {
    pub began: Time,
    /// The first frame that can end it.
    pub ends_with: FrameNumber,
    pub delivered: u32,
    /// Whether the window, and not the application, has limited the flow.
    pub is_window_limited: bool,
    least_delay: Nanos,
    total_delay: Nanos,
    samples: u32,
}

/// The round trips of a round, without the time spent in either host.
#[derive(Clone, Copy, Debug)]
pub(super) struct Delays {
    pub least: Nanos,
    pub mean: Nanos,
}

impl Round {
    pub fn new(began: Time, ends_with: FrameNumber) -> Self {
        Self {
            began,
            ends_with,
            delivered: 0,
            is_window_limited: false,
            least_delay: Nanos(u64::MAX),
            total_delay: Nanos::ZERO,
            samples: 0,
        }
    }

    /// Doubt counts against a queue: the least goes by the lower bound, the mean by the upper.
    #[inline]
    pub fn record(&mut self, at_least: Nanos, at_most: Nanos) {
        self.least_delay = self.least_delay.min(at_least);
        self.total_delay += at_most;
        self.samples = self.samples.saturating_add(1);
    }

    #[inline]
    pub fn delays(&self) -> Option<Delays> {
        let mean = Nanos(self.total_delay.0.checked_div(self.samples.into())?);
        Some(Delays { least: self.least_delay, mean })
    }
}
