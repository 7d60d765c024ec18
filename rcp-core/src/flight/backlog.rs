//! Frames that wait in the receiver's ring, which the acknowledgement delay reveals.
//!
//! If the receiver is slower than its link, they form a standing queue that only delays short
//! messages, so the window should shrink. If it was *absent*, that is descheduled, it sent no
//! acknowledgements meanwhile, where TCP's kernel would have. The sender should then go on without them.

use crate::{Nanos, Time};

/// A queue this short, in time or in frames, keeps the receiver busy and harms nobody.
const HARMLESS_WAIT: Nanos = Nanos::from_micros(100);
const HARMLESS_FRAMES: u32 = 32;
/// A receiver that was only absent has begun to catch up within this time.
const STANDING: Nanos = Nanos::from_millis(1);
/// For so long after one absence, another is expected.
const ABSENCE_MEMORY: Nanos = Nanos::from_secs(1);

/// How long a frame had waited at the receiver, and when that was reported.
#[derive(Clone, Copy, Debug, Default)]
struct Wait {
    length: Nanos,
    at: Time,
}

#[derive(Debug, Default)]
pub(super) struct Backlog {
    last_ack: Time,
    /// The first of the long waits that have been reported in a row.
    first: Option<Wait>,
    longest_absence: Wait,
}

impl Backlog {
    /// Takes in how long a frame has waited at the receiver, and how many were waiting behind it.
    /// Returns how many are too many, each time that the queue has stood for another round trip.
    #[inline]
    pub fn on_ack(
        &mut self,
        now: Time,
        length: Nanos,
        round_trip: Nanos,
        count_waiting: impl FnOnce() -> u32,
    ) -> Option<u32> {
        let silence = now - std::mem::replace(&mut self.last_ack, now);
        if length < HARMLESS_WAIT {
            self.first = None;
            return None;
        }
        let absence = length.min(silence);
        if absence >= self.longest_absence.length || !self.expects_absence() {
            self.longest_absence = Wait { length: absence, at: now };
        }
        let Some(excess) = count_waiting().checked_sub(HARMLESS_FRAMES) else {
            self.first = None;
            return None;
        };
        let wait = Wait { length, at: now };
        let first = *self.first.get_or_insert(wait);
        if now - first.at < STANDING.max(round_trip) {
            return None;
        }
        self.first = Some(wait);
        (length >= first.length * 3 / 4).then(|| {
            self.longest_absence = Wait::default();
            excess
        })
    }

    /// The first time from `earliest` on at which silence is best explained by an absence.
    #[inline]
    pub fn presumed_absent(&self, earliest: Time) -> Time {
        let at = earliest.max(self.last_ack + HARMLESS_WAIT / 2);
        let is_plausible = at - self.last_ack < self.longest_absence.length * 2;
        if is_plausible && self.expects_absence() { at } else { Time::NEVER }
    }

    /// The longest recent absence.
    pub fn absence(&self) -> Nanos {
        self.longest_absence.length
    }

    fn expects_absence(&self) -> bool {
        self.last_ack - self.longest_absence.at < ABSENCE_MEMORY
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::micros;

    const LONG: Nanos = Nanos::from_micros(500);

    #[test]
    fn a_queue_stands_only_if_it_never_drains() {
        let mut backlog = Backlog::default();
        let acks = [(0, 900), (900, 0), (1_000, 900), (1_900, 900), (2_000, 900)];
        let excess = acks.map(|(at, behind)| backlog.on_ack(micros(at), LONG, LONG, || behind));
        assert_eq!(excess, [None, None, None, None, Some(868)]);
    }

    #[test]
    fn silence_is_an_absence_only_if_the_receiver_has_lately_been_absent_for_about_as_long() {
        let mut backlog = Backlog::default();
        assert_eq!(backlog.presumed_absent(micros(200)), Time::NEVER);
        backlog.on_ack(micros(1_000), LONG, LONG, || 0);
        let presumed = [1_900, 2_100].map(|at| backlog.presumed_absent(micros(at)));
        assert_eq!(presumed, [micros(1_900), Time::NEVER]);
        backlog.on_ack(micros(2_000_000), Nanos::ZERO, LONG, || 0);
        assert_eq!(backlog.presumed_absent(micros(2_000_200)), Time::NEVER);
    }
}
