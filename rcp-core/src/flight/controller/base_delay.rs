//! The round trip of the path with empty queues: the base RTT of TCP Vegas.
//!
//! It must rise when the route gets longer. BBR lets it expire and then empties the pipe to measure
//! it anew. Here it rises on evidence, and falls back if that proves to have been a queue.

use super::round::Round;
use crate::Nanos;

/// Less extra delay than this comes from batching and scheduling as readily as from a queue.
const MIN_QUEUE_DELAY: Nanos = Nanos::from_micros(20);
/// A delay that varies by no more than its `STEADY_SPREAD`th part for this many rounds is the path's.
/// Flows that share a queue move it by more than that.
const STEADY_ROUNDS: u32 = 32;
const STEADY_SPREAD: u64 = 16;
/// For this long after a rise has proved wrong, the delay is taken to be other flows' queue.
const SHARED_ROUNDS: u32 = 128;

/// How much extra delay is not taken for a queue, as the number that divides the base.
#[derive(Clone, Copy, Debug)]
pub(super) enum Tolerance {
    Tight = 16,
    /// Enough to keep the link busy through jitter.
    Loose = 6,
}

/// What the base was before it rose, in case that proves wrong.
#[derive(Clone, Copy, Debug)]
struct Fallback {
    before_last_rise: Nanos,
    before_first_rise: Nanos,
}

/// The least of the rounds' mean round trips. Using means makes it include the usual jitter.
#[derive(Debug)]
pub(super) struct BaseDelay {
    base: Nanos,
    fallback: Option<Fallback>,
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
        if round.is_window_limited && round.has_kept_pace && is_far_below(mean, self.base) {
            self.fall_back(mean);
        }
        self.base = self.base.min(mean);
        let (least, most) = (self.steady.0.min(latest), self.steady.1.max(latest));
        let is_steady = most - least <= least / STEADY_SPREAD;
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
        let lowest = self.fallback.map_or(self.base, |old| old.before_first_rise.min(self.base));
        self.fallback = Some(Fallback { before_last_rise: self.base, before_first_rise: lowest });
        self.base = delay;
    }

    /// Undoes the last rise. The earlier ones stay unless the dip to `delay` disproves them too,
    /// since the route may really have become longer.
    fn fall_back(&mut self, delay: Nanos) {
        let Some(Fallback { before_last_rise, before_first_rise }) = self.fallback.take() else {
            return;
        };
        self.shared_rounds_left = SHARED_ROUNDS;
        let base = if is_far_below(delay, before_last_rise) {
            before_first_rise
        } else {
            before_last_rise
        };
        self.base = self.base.min(base);
        self.fallback = (before_first_rise < self.base)
            .then_some(Fallback { before_last_rise: before_first_rise, before_first_rise });
    }
}

fn is_far_below(delay: Nanos, base: Nanos) -> bool {
    delay < base - base / 8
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
    fn a_dip_takes_back_only_the_rises_that_it_disproves() {
        let two_rises = || [100; 40].into_iter().chain([130; 40]);
        assert_eq!(base_after(two_rises().chain([102])), Nanos::from_millis(100));
        assert_eq!(base_after(two_rises().chain([102, 80])), Nanos::from_millis(20));
        assert_eq!(base_after(two_rises().chain([80])), Nanos::from_millis(20));
    }

    #[test]
    fn a_queue_that_moves_by_a_tenth_is_not_steady() {
        assert_eq!(base_after((100..110).cycle().take(1000)), Nanos::from_millis(20));
    }

    #[test]
    fn a_rise_is_taken_back_when_the_delay_dips() {
        assert_eq!(base_after([100; 40].into_iter().chain([80])), Nanos::from_millis(20));
    }
}
