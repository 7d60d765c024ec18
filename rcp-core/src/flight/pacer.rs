//! Spreads frames over time, so that a burst does not overrun a shallow switch buffer.

use crate::{Nanos, Time};

/// What may leave back to back: so many frames, or so much time's worth if that is more.
#[derive(Clone, Copy, Debug)]
struct Burst {
    frames: u64,
    time: Nanos,
}

/// After a pause of the sender's own. A driver's timers are no more precise than this.
const AFTER_PAUSE: Burst = Burst { frames: 32, time: Nanos::from_micros(100) };

impl Burst {
    /// After waiting for the window. The path is then full, and one acknowledgement can free many
    /// frames. A longer burst would overrun a shallow queue, and a shorter cost more system calls.
    fn after_full(window: u32) -> Self {
        Self { frames: (window / 8).clamp(4, 16).into(), time: Nanos::from_micros(5) }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Pacer {
    next: Time,
    /// The window, if the last frame has filled it.
    filled_window: Option<u32>,
}

impl Pacer {
    /// When the next frame may leave.
    pub fn next(&self) -> Time {
        self.next
    }

    /// The last frame has filled the window.
    pub fn on_window_filled(&mut self, window: u32) {
        self.filled_window = Some(window);
    }

    /// Accounts for a frame that should be followed by a pause of `gap`.
    #[inline]
    pub fn on_sent(&mut self, now: Time, gap: Nanos) {
        self.on_run_sent(now, gap, 1);
    }

    /// The same for several frames at once.
    #[inline]
    pub fn on_run_sent(&mut self, now: Time, gap: Nanos, frames: u64) {
        let burst = self.filled_window.take().map_or(AFTER_PAUSE, Burst::after_full);
        self.next = self.next.max(now - burst.time.max(gap * (burst.frames - 1))) + gap * frames;
    }

    /// How many more frames may leave at the time of the last.
    pub fn frames_due(&self, now: Time, gap: Nanos) -> u64 {
        if now < self.next {
            0
        } else {
            (now - self.next).0.checked_div(gap.0).map_or(u64::MAX, |more| more + 1)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::micros;

    #[test]
    fn a_burst_leaves_at_once_and_the_rest_at_the_pace() {
        let (mut pacer, gap) = (Pacer::default(), Nanos::from_micros(10));
        let mut sent_at = |now| {
            let mut frames = 0;
            while pacer.next() <= now {
                pacer.on_sent(now, gap);
                frames += 1;
            }
            frames
        };
        assert_eq!([micros(5_000), micros(5_050), micros(9_000)].map(&mut sent_at), [32, 5, 32]);
    }
}
