//! The round trip of the path with empty queues.

use super::round::Round;
use crate::Nanos;

/// Less extra delay than this comes from batching and scheduling as readily as from a queue.
const MIN_QUEUE_DELAY: Nanos = Nanos::from_micros(20);
/// Flows that share a queue keep it moving, so a delay that is steady for this long is the path's.
const STEADY_ROUNDS: u32 = 32;
/// For this long after a rise has proved wrong, the delay is taken to be other flows' queue.
const SHARED_ROUNDS: u32 = 128;

/// How much extra delay is not taken for a queue, as the number that divides the base.
#[derive(Clone, Copy, Debug)]
pub(super) enum Tolerance {
    Tight = 16,
    /// Enough to keep the link busy through jitter and the hiccups of the hosts.
    Loose = 6,
}

/// The least of the rounds' mean round trips. By going by means it includes the jitter.
#[derive(Debug)]
pub(super) struct BaseDelay {
    base: Nanos,
    /// The base before it last rose, in case that proves wrong.
    fallback: Option<Nanos>,
    shared_rounds_left: u32,
    /// The range of the last rounds' least round trips, which have been about alike.
    steady: (Nanos, Nanos),
    steady_rounds: u32,
}

impl BaseDelay {
    pub const UNKNOWN: Self = Self {
        base: Nanos(u64::MAX),
        fallback: None,
        shared_rounds_left: 0,
        steady: (Nanos::ZERO, Nanos::ZERO),
        steady_rounds: 0,
    };

    #[inline]
    pub fn get(&self) -> Nanos {
        self.base
    }

    #[inline]
    pub fn is_exceeded_by(&self, delay: Nanos, tolerance: Tolerance) -> bool {
        delay - self.base > MIN_QUEUE_DELAY.max(self.base / tolerance as u64)
    }

    #[inline]
    pub fn on_round(&mut self, round: &Round) {
        let (latest, mean) = (round.least_delay, round.mean_delay);
        self.shared_rounds_left = self.shared_rounds_left.saturating_sub(1);
        // A path does not get shorter for a moment. If the delay dips though this flow sends as
        // much as before, other flows have let their queue drain.
        let has_dipped =
            round.is_window_limited && round.has_kept_pace && mean < self.base - self.base / 8;
        if let Some(fallback) = self.fallback.take_if(|_| has_dipped) {
            (self.base, self.shared_rounds_left) = (fallback.min(self.base), SHARED_ROUNDS);
        }
        self.base = self.base.min(mean);
        let (least, most) = (self.steady.0.min(latest), self.steady.1.max(latest));
        let is_steady = most - least <= least / 8;
        if is_steady && self.steady_rounds == STEADY_ROUNDS {
            self.raise(least.max(self.base));
        }
        (self.steady, self.steady_rounds) = if is_steady && self.steady_rounds < STEADY_ROUNDS {
            ((least, most), self.steady_rounds + 1)
        } else {
            ((latest, latest), 1)
        };
    }

    /// A queue that keeps overflowing is steady too.
    pub fn on_congestion(&mut self) {
        self.steady_rounds = 0;
    }

    /// Whether other flows have lately been seen to keep a queue.
    pub fn is_shared(&self) -> bool {
        self.shared_rounds_left > 0
    }

    /// This delay seems to be the path's own.
    pub fn raise(&mut self, delay: Nanos) {
        self.fallback = Some(self.fallback.map_or(self.base, |lower| lower.min(self.base)));
        self.base = delay;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn base_after(millis: impl IntoIterator<Item = u64>) -> Nanos {
        let mut base = BaseDelay::UNKNOWN;
        for mean in [20].into_iter().chain(millis).map(Nanos::from_millis) {
            base.on_round(&Round {
                length: mean,
                delivered: 100,
                is_window_limited: true,
                has_kept_pace: true,
                least_delay: mean,
                mean_delay: mean,
            });
        }
        base.get()
    }

    #[test]
    fn the_least_round_trip_expires_for_a_steady_delay_and_not_for_a_sawtooth() {
        assert_eq!(base_after([100; 40]), Nanos::from_millis(100));
        assert_eq!(base_after((80..100).cycle().take(1000)), Nanos::from_millis(20));
    }

    #[test]
    fn a_rise_is_taken_back_when_the_delay_dips() {
        assert_eq!(base_after([100; 40].into_iter().chain([80])), Nanos::from_millis(20));
    }
}
