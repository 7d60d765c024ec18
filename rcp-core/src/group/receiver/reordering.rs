//! How far the path reorders a flow, so that a frame that is only late is not reported as a gap.

use crate::sequence::FrameNumber;

/// A distance is forgotten once no frame has been half as late for this many frames.
const MEMORY_FRAMES: u64 = 8192;

#[derive(Debug)]
pub(super) struct Reordering {
    distance: u64,
    expires: FrameNumber,
}

impl Reordering {
    pub const NONE: Self = Self { distance: 0, expires: FrameNumber(0) };

    /// A frame has come, after others up to `frame_end`.
    #[inline]
    pub fn on_frame(&mut self, number: FrameNumber, frame_end: FrameNumber) {
        if frame_end >= self.expires {
            self.distance = 0;
        }
        let lateness = frame_end - number;
        if lateness > self.distance / 2 {
            self.distance = self.distance.max(lateness + lateness / 8);
            self.expires = frame_end + MEMORY_FRAMES;
        }
    }

    /// How many of the newest frames may still be on their way.
    pub fn distance(&self) -> u64 {
        self.distance
    }
}
