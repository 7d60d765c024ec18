//! Path MTU discovery by padded probes, with black hole detection, as in RFC 8899. Ethernet drops
//! a frame that is too long without telling the sender.

use crate::wire::MIN_FRAME;
use crate::{Nanos, Time};

/// Sizes to fall back to: plain Ethernet, UDP over it, most tunnels, and anything at all.
const STEPS: [usize; 4] = [1500, 1452, 1200, MIN_FRAME];
/// Long frames must vanish this many times in a row, while shorter ones arrive, to be too long.
const BLACK_HOLE_THRESHOLD: u8 = 4;
const FIRST_RETRY: Nanos = Nanos::from_millis(2);
const SLOWEST_RETRY: Nanos = Nanos::from_secs(10);

#[derive(Debug)]
pub(crate) struct FrameSizer {
    current: usize,
    /// What both ends can handle.
    agreed: usize,
    losses_in_a_row: u8,
    /// The shortest frame among those that have vanished since one as long arrived.
    suspect: usize,
    /// The size to try next; those below it follow, down to the current one.
    next_trial: usize,
    trial_due: Time,
    retry: Nanos,
}

impl FrameSizer {
    pub fn new(usual: usize, agreed: usize) -> Self {
        let agreed = agreed.max(MIN_FRAME);
        Self {
            current: usual.min(agreed),
            agreed,
            losses_in_a_row: 0,
            suspect: usize::MAX,
            next_trial: agreed,
            trial_due: Time(0),
            retry: FIRST_RETRY,
        }
    }

    pub fn current(&self) -> usize {
        self.current
    }

    /// The size to use now. It follows this host's own limit down, which may fall at any time.
    #[inline]
    pub fn within(&mut self, link_limit: usize) -> usize {
        self.current = self.current.min(link_limit);
        self.current
    }

    /// The size of a padded frame to send now, if a longer one than the current might pass.
    #[inline]
    pub fn next_trial(&mut self, now: Time, link_limit: usize) -> Option<usize> {
        if self.current >= self.agreed.min(link_limit) || now < self.trial_due {
            return None;
        }
        let size = self.next_trial.min(link_limit);
        self.next_trial = step_below(size);
        if self.next_trial <= self.current {
            self.next_trial = self.agreed;
            self.trial_due = now + self.retry;
            self.retry = (self.retry * 2).min(SLOWEST_RETRY);
        }
        Some(size)
    }

    #[inline]
    pub fn on_arrived(&mut self, size: usize) {
        self.current = self.current.max(size);
        if size >= self.suspect {
            (self.losses_in_a_row, self.suspect) = (0, usize::MAX);
        }
    }

    /// Some frames were lost together, of which the longest had `size`.
    #[inline]
    pub fn on_lost(&mut self, size: usize) {
        if size <= MIN_FRAME || size > self.current {
            return;
        }
        self.suspect = self.suspect.min(size);
        self.losses_in_a_row += 1;
        if self.losses_in_a_row == BLACK_HOLE_THRESHOLD {
            // If these were random losses, the probe that follows at once restores the size.
            *self = Self::new(step_below(self.suspect), self.agreed);
        }
    }
}

fn step_below(size: usize) -> usize {
    STEPS.into_iter().find(|step| *step < size).unwrap_or(MIN_FRAME)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jumbo_size_is_used_only_once_it_is_proved() {
        let mut sizer = FrameSizer::new(1500, 9000);
        assert_eq!((sizer.current(), sizer.next_trial(Time(0), 9000)), (1500, Some(9000)));
        assert_eq!(sizer.next_trial(Time(1), 9000), None, "the next trial waits");
        sizer.on_arrived(9000);
        assert_eq!((sizer.current(), sizer.next_trial(Time::NEVER, 9000)), (9000, None));
    }

    #[test]
    fn the_size_steps_down_when_only_long_frames_vanish() {
        let mut sizer = FrameSizer::new(9000, 9000);
        for _ in 0..BLACK_HOLE_THRESHOLD {
            sizer.on_arrived(2000);
            sizer.on_lost(9000);
        }
        assert_eq!(sizer.current(), 1500);
    }

    #[test]
    fn ordinary_loss_changes_nothing() {
        let mut sizer = FrameSizer::new(1500, 1500);
        for _ in 0..100 {
            sizer.on_lost(1500);
            sizer.on_arrived(1500);
        }
        assert_eq!(sizer.current(), 1500);
    }
}
