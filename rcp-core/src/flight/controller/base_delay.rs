//! The round trip of the path with empty queues.

use crate::Nanos;

/// Flows that share a queue keep it moving, so a delay that is steady for this long is the path's.
const STEADY_ROUNDS: u32 = 32;

/// How much extra delay is not taken for a queue: a time, or a share of the base if that is more.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tolerance {
    least: Nanos,
    divisor: u64,
}

impl Tolerance {
    /// Less than this comes from batching and scheduling as readily as from a queue.
    pub const TIGHT: Self = Self { least: Nanos::from_micros(30), divisor: 16 };
    /// A short queue keeps the link busy through the hiccups of the hosts.
    pub const LOOSE: Self = Self { least: Nanos::from_micros(200), divisor: 3 };
}

/// The least of the rounds' mean round trips. By going by means it includes the jitter.
#[derive(Debug)]
pub(super) struct BaseDelay {
    base: Nanos,
    /// The time of this many of the flow's own frames is no queue.
    harmless_frames: f64,
    /// The least and the greatest mean of the last rounds, which have been about alike.
    steady: (Nanos, Nanos),
    steady_rounds: u32,
}

impl BaseDelay {
    pub fn new(frames_per_ack: u32) -> Self {
        Self {
            base: Nanos(u64::MAX),
            // Those that leave together queue, and one more, since a ping is quicker than a full frame.
            harmless_frames: f64::from(frames_per_ack + 1),
            steady: (Nanos::ZERO, Nanos::ZERO),
            steady_rounds: 0,
        }
    }

    #[inline]
    pub fn get(&self) -> Nanos {
        self.base
    }

    /// Whether so long a round trip shows a queue, with this many frames in flight.
    #[inline]
    pub fn is_exceeded_by(&self, delay: Nanos, tolerance: Tolerance, window: f64) -> bool {
        let queue = delay - self.base;
        queue > tolerance.least.max(self.base / tolerance.divisor)
            && queue.0 as f64 * window > self.harmless_frames * delay.0 as f64
    }

    #[inline]
    pub fn on_round(&mut self, mean: Nanos) {
        self.base = self.base.min(mean);
        let (least, most) = (self.steady.0.min(mean), self.steady.1.max(mean));
        let is_steady = most - least <= least / 16;
        if is_steady && self.steady_rounds == STEADY_ROUNDS {
            self.base = least;
        }
        (self.steady, self.steady_rounds) = if is_steady && self.steady_rounds < STEADY_ROUNDS {
            ((least, most), self.steady_rounds + 1)
        } else {
            ((mean, mean), 1)
        };
    }

    /// This delay has proved to be the path's own.
    pub fn reset(&mut self, delay: Nanos) {
        self.base = delay;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn base_after(millis: impl IntoIterator<Item = u64>) -> Nanos {
        let mut base = BaseDelay::new(1);
        [20].into_iter().chain(millis).for_each(|mean| base.on_round(Nanos::from_millis(mean)));
        base.get()
    }

    #[test]
    fn the_least_round_trip_expires_for_a_steady_delay_and_not_for_a_sawtooth() {
        assert_eq!(base_after([100; 40]), Nanos::from_millis(100));
        assert_eq!(base_after((85..100).cycle().take(1000)), Nanos::from_millis(20));
    }
}
