//! How frames have been arriving at a port, which tells a waiting thread how to wait.
//!
//! Bulk on a link that is much slower than this host comes too often to sleep between frames, and
//! too seldom to be worth a core of spinning. A waiter then coalesces, as a NIC does with its
//! interrupts: it sleeps for a fixed time, and takes what has gathered.

use std::ops::Range;

use rcp_core::{Nanos, Time};

const LONG_FRAME_BYTES: usize = 1024;
/// The pace is judged over this many long frames in a row.
const RUN_FRAMES: u64 = 16;
/// The time from one frame to the next: about 2 Gb/s to 400 Mb/s at MTU 1500.
const SLOW_GAP: Range<Nanos> = Nanos::from_micros(6)..Nanos::from_micros(30);
/// Short, since the sender may be waiting for acknowledgements.
const SLOW_LINK_DELAY: Nanos = Nanos::from_micros(50);
/// For a member of a group, where each frame would otherwise wake every member.
const GROUP_DELAY: Nanos = Nanos::from_micros(400);
/// This much takes about as long to arrive as that delay.
const GROUP_BULK_BYTES: u64 = 128 << 10;

#[derive(Debug, Default)]
pub(crate) struct Arrivals {
    frames: u64,
    latest: Time,
    run_began: Time,
    run_frames: u64,
    slow_until: Time,
}

impl Arrivals {
    /// How many frames have come so far.
    #[inline]
    pub fn frames(&self) -> u64 {
        self.frames
    }

    /// When the latest reached this host, which is earlier than a sleeper saw it.
    #[inline]
    pub fn latest(&self) -> Time {
        self.latest
    }

    #[inline]
    pub(super) fn on_frame(&mut self, now: Time, arrived: Time, len: usize) {
        (self.frames, self.latest) = (self.frames + 1, arrived);
        // A short frame ends a message, or is one that somebody may be waiting for.
        if len < LONG_FRAME_BYTES {
            (self.run_began, self.run_frames, self.slow_until) = (now, 0, Time(0));
            return;
        }
        self.run_frames += 1;
        if self.run_frames == RUN_FRAMES {
            let length = now - self.run_began;
            if SLOW_GAP.contains(&(length / RUN_FRAMES)) {
                self.slow_until = now + length * 3;
            }
            (self.run_began, self.run_frames) = (now, 0);
        }
    }

    /// `unhurried_bytes` of a group's message are still to come, at a pace that others set.
    #[inline]
    pub(super) fn coalescing_delay(&self, now: Time, unhurried_bytes: u64) -> Option<Nanos> {
        if unhurried_bytes >= GROUP_BULK_BYTES {
            Some(GROUP_DELAY)
        } else {
            (now < self.slow_until).then_some(SLOW_LINK_DELAY)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn coalesces_after(gap_micros: u64, lengths: impl IntoIterator<Item = usize>) -> bool {
        let (mut arrivals, mut now) = (Arrivals::default(), Time(0));
        for len in lengths {
            now = now + Nanos::from_micros(gap_micros);
            arrivals.on_frame(now, now, len);
        }
        arrivals.coalescing_delay(now, 0).is_some()
    }

    #[test]
    fn only_long_frames_at_a_middling_pace_are_coalesced() {
        assert_eq!([2, 12, 120].map(|gap| coalesces_after(gap, [1500; 40])), [false, true, false]);
        assert!(!coalesces_after(12, [1500; 40].into_iter().chain([64])));
    }
}
