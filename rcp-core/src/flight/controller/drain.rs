//! Learning from a drain whether the queue was this flow's.
//!
//! If far fewer frames in flight take as long as before, the delay is jitter, a longer route or
//! interrupt moderation, or else a queue in which this flow hardly counts. The drain is then *futile*.

use super::round::Round;
use crate::Nanos;

/// With up to this share of the frames in flight, the delay must have fallen.
const FEWER_FRAMES: f64 = 0.85;
/// It must do so by this much of what it would in a queue of this flow's alone.
const LEAST_EFFECT: f64 = 0.125;
/// One round can mislead: a stall leaves it only the frames that had queued longest.
const ROUNDS_TO_SHOW: u8 = 2;

#[derive(Clone, Copy, Debug)]
struct Load {
    delivered: u32,
    delay: Nanos,
}

impl Load {
    fn of(round: &Round) -> Self {
        Self { delivered: round.delivered, delay: round.mean_delay }
    }

    /// Whether this round has taken about as long as an earlier one with far more frames.
    fn is_as_slow_as(&self, earlier: &Self) -> bool {
        let share = self.share_of(earlier);
        let expected = earlier.delay.0 as f64 * (1.0 - LEAST_EFFECT * (1.0 - share));
        share <= FEWER_FRAMES && self.delay.0 as f64 >= expected
    }

    fn share_of(&self, earlier: &Self) -> f64 {
        f64::from(self.delivered) / f64::from(earlier.delivered)
    }
}

#[derive(Debug)]
pub(super) struct Drain {
    /// The window when the queue was first seen.
    window: f64,
    first: Load,
    /// A later round to compare with, since part of the first one's delay may have been a queue.
    recent: Load,
    futile_rounds: u8,
}

impl Drain {
    pub fn new(window: f64, round: &Round) -> Self {
        let first = Load::of(round);
        Self { window, first, recent: first, futile_rounds: 0 }
    }

    pub fn window_before(&self) -> f64 {
        self.window
    }

    /// Returns whether the drain has proved futile.
    pub fn on_round(&mut self, round: &Round) -> bool {
        let load = Load::of(round);
        let is_futile = load.is_as_slow_as(&self.first) || load.is_as_slow_as(&self.recent);
        self.futile_rounds = if is_futile { self.futile_rounds + 1 } else { 0 };
        if !is_futile && !(FEWER_FRAMES..=1.0).contains(&load.share_of(&self.recent)) {
            self.recent = load;
        }
        self.futile_rounds == ROUNDS_TO_SHOW
    }
}
