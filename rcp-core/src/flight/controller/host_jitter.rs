//! The queue that keeps a short, lossy path busy through the delays of its hosts.
//!
//! Below a millisecond, wake-ups and batching vary the round trip by as much as the path itself
//! takes. On a clean path CUBIC's window keeps a queue that bridges this. Under random loss that
//! window is tiny, and a surplus that gave way to every rise of the delay would leave the link idle.
//! So it may then double the round trip, as BBR's window of two bandwidth-delay products does.
//!
//! Many flows in one shallow queue also see steady loss, and would overflow it if they all did this.
//! They find out by the congestion events that follow.

use crate::Nanos;

/// The most frames that one flow may keep queued for this purpose.
pub(super) const MAX_QUEUED_FRAMES: f64 = 48.0;
/// A path that is shorter than this ends at hosts that poll, through switches with little buffer.
const MIN_BASE_DELAY: Nanos = Nanos::from_micros(100);
const MAX_ROUND_TRIP: Nanos = Nanos::from_millis(1);
/// A congestion event is held against the allowance for this many rounds, one event after another.
const ROUNDS_PER_EVENT: u32 = 2048;
/// One overflow can cause several events, so those within this many rounds count as one.
const EVENT_SPACING: u32 = 32;
/// A lone flow has this many by chance, as slow start ends and while it learns the path's loss.
const TOLERATED_EVENTS: u32 = 2;

/// A leaky bucket of congestion events.
#[derive(Debug, Default)]
pub(super) struct JitterAllowance {
    penalty_rounds: u32,
    spacing_rounds: u32,
}

impl JitterAllowance {
    #[inline]
    pub fn on_round(&mut self) {
        self.penalty_rounds = self.penalty_rounds.saturating_sub(1);
        self.spacing_rounds = self.spacing_rounds.saturating_sub(1);
    }

    pub fn on_congestion(&mut self) {
        if self.spacing_rounds == 0 {
            let tolerated = self.penalty_rounds.min(TOLERATED_EVENTS * ROUNDS_PER_EVENT);
            *self = Self {
                penalty_rounds: tolerated + ROUNDS_PER_EVENT,
                spacing_rounds: EVENT_SPACING,
            };
        }
    }

    /// Whether congestion keeps recurring.
    pub fn is_suspended(&self) -> bool {
        self.penalty_rounds > TOLERATED_EVENTS * ROUNDS_PER_EVENT
    }

    /// For how long frames may queue on a lossy path with this base delay.
    pub fn queue_delay(&self, base: Nanos) -> Nanos {
        if base < MIN_BASE_DELAY || self.is_suspended() {
            return Nanos::ZERO;
        }
        base.min(MAX_ROUND_TRIP - base)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_round_trip_may_double_up_to_a_millisecond() {
        let allowed = |base| JitterAllowance::default().queue_delay(Nanos::from_micros(base));
        assert_eq!([20, 200, 700, 2_000].map(allowed), [0, 200, 300, 0].map(Nanos::from_micros));
    }

    #[test]
    fn repeated_congestion_suspends_the_allowance_for_a_bounded_time() {
        let (mut allowance, base) = (JitterAllowance::default(), Nanos::from_micros(200));
        let congest = |allowance: &mut JitterAllowance, rounds| {
            for _ in 0..rounds {
                allowance.on_congestion();
                allowance.on_round();
            }
        };
        congest(&mut allowance, TOLERATED_EVENTS * EVENT_SPACING);
        assert_eq!(allowance.queue_delay(base), base);
        congest(&mut allowance, 1000);
        assert_eq!(allowance.queue_delay(base), Nanos::ZERO);
        (0..ROUNDS_PER_EVENT).for_each(|_| allowance.on_round());
        assert_eq!(allowance.queue_delay(base), base);
    }
}
