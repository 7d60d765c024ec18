//! Noticing bulk on a link that is much slower than this host.
//!
//! Its frames come too often to sleep between, and too seldom to be worth a whole core of spinning.

use std::ops::Range;

use rcp_core::{Nanos, Time};

const LONG_FRAME_BYTES: usize = 1024;
/// The pace is judged over this many long frames in a row.
const RUN_FRAMES: u64 = 16;
/// The time from one frame to the next: about 2 Gb/s to 400 Mb/s at MTU 1500.
const SLOW_GAP: Range<Nanos> = Nanos::from_micros(6)..Nanos::from_micros(30);

#[derive(Debug, Default)]
pub(super) struct Cadence {
    run_began: Time,
    run_frames: u64,
    slow_until: Time,
}

impl Cadence {
    #[inline]
    pub fn on_frame(&mut self, now: Time, len: usize) {
        // A short frame ends a message, or is one that somebody may be waiting for.
        if len < LONG_FRAME_BYTES {
            *self = Self { run_began: now, run_frames: 0, slow_until: Time(0) };
            return;
        }
        self.run_frames += 1;
        if self.run_frames == RUN_FRAMES {
            let length = now - self.run_began;
            let is_slow = SLOW_GAP.contains(&(length / RUN_FRAMES));
            let slow_until = if is_slow { now + length * 3 } else { self.slow_until };
            *self = Self { run_began: now, run_frames: 0, slow_until };
        }
    }

    #[inline]
    pub fn is_slow_bulk(&self, now: Time) -> bool {
        now < self.slow_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_slow_after(gap_micros: u64, lengths: impl IntoIterator<Item = usize>) -> bool {
        let (mut cadence, mut now) = (Cadence::default(), Time(0));
        for len in lengths {
            now = now + Nanos::from_micros(gap_micros);
            cadence.on_frame(now, len);
        }
        cadence.is_slow_bulk(now)
    }

    #[test]
    fn only_long_frames_at_a_middling_pace_are_slow_bulk() {
        assert_eq!([2, 12, 120].map(|gap| is_slow_after(gap, [1500; 40])), [false, true, false]);
        assert!(!is_slow_after(12, [1500; 40].into_iter().chain([64])));
    }
}
