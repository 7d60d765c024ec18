//! Noticing frames that only queue at a receiver slower than its link.
//!
//! Such a queue loses nothing and gains nothing, but short messages must wait in it too.

use crate::{Nanos, Time};

/// A queue this short, in time or in frames, keeps the receiver busy and harms nobody.
const HARMLESS_WAIT: Nanos = Nanos::from_micros(100);
pub(super) const HARMLESS_FRAMES: u32 = 64;
/// A receiver that was merely away catches up within this time.
const STANDING: Nanos = Nanos::from_millis(1);

#[derive(Debug, Default)]
pub(super) struct Backlog {
    since: Option<Time>,
    was_standing: bool,
}

impl Backlog {
    /// Takes in how long a frame has waited at the receiver, and how many are behind it.
    /// True each time that the queue has stood for another while.
    #[inline]
    pub fn is_standing(&mut self, now: Time, wait: Nanos, in_flight: u32) -> bool {
        if wait < HARMLESS_WAIT || in_flight < HARMLESS_FRAMES / 2 {
            *self = Self::default();
            return false;
        }
        let is_standing = now - *self.since.get_or_insert(now) >= STANDING;
        if is_standing {
            *self = Self { since: Some(now), was_standing: true };
        }
        is_standing
    }

    pub fn was_standing(&self) -> bool {
        self.was_standing
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::micros;

    #[test]
    fn a_queue_stands_only_if_it_never_drains() {
        let (mut backlog, long) = (Backlog::default(), Nanos::from_micros(500));
        let acks = [(0, 900), (900, 0), (1_000, 900), (1_900, 900), (2_000, 900)];
        let standing = acks.map(|(at, behind)| backlog.is_standing(micros(at), long, behind));
        assert_eq!(standing, [false, false, false, false, true]);
    }
}
